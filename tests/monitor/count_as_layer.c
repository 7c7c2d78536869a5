/*
 * Counts as the watch layer would above an adapter that this machine lacks.
 *
 * usage: count_as_layer DEVICE STEP...
 *
 *   qp:NUMBER:PEER                          a new RC QP; PEER is an address, or a LID
 *   send|write|read|receive:COUNT:SIZE      operations on it
 *   latency:COUNT:NANOSECONDS, fail:STATUS, unseen, destroy
 *   cgroup:PATH                             what the record says of its cgroup
 *   damage, release                         spoils the record, or gives it the next version
 *   hold[:SIZE]                             prints "ready" and stays, writing SIZE bytes every 10
 * ms
 */
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/counters/traced.h"
#include "common/util/endpoint.h"

#define HOLD_ROUNDS 30000

static struct counters counters;

static struct counters_qp *new_qp(uint32_t number, const char *peer)
{
    struct counters_qp *qp = counters_qp_acquire(&counters, number, IBV_QPT_RC);
    struct in6_addr address;

    if (!util_address_parse(peer, &address))
        address = counters_lid_address((uint16_t)strtoul(peer, NULL, 0));
    counters_qp_connect(&counters, qp, &address, number + 1);
    qp->state = IBV_QPS_RTS;
    qp->port = 1;
    return qp;
}

static void operate(struct counters_qp *qp, const char *name, uint64_t amount)
{
    if (!strcmp(name, "send")) {
        counters_posted(qp, COUNTERS_SEND, amount);
    } else if (!strcmp(name, "write")) {
        counters_posted(qp, COUNTERS_WRITE, amount);
    } else if (!strcmp(name, "read")) {
        counters_posted(qp, COUNTERS_READ, 0);
        counters_read_completed(qp, amount);
    } else if (!strcmp(name, "receive")) {
        counters_received(qp, amount);
    } else if (!strcmp(name, "latency")) {
        counters_latency(qp, amount);
    } else {
        abort();
    }
}

static void hold(struct counters_qp *qp, uint64_t size)
{
    puts("ready");
    fflush(stdout);
    for (int i = 0; i < HOLD_ROUNDS; i++) {
        if (poll(&(struct pollfd){counters.record.listener, POLLIN, 0}, 1, 10) > 0)
            record_serve(&counters.record);
        if (size) {
            counters_posted(qp, COUNTERS_WRITE, size);
            counters_latency(qp, 3000);
        }
    }
}

int main(int argc, char **argv)
{
    struct counters_qp *qp = &counters.unseen_qp;

    counters_init(&counters);
    if (argc < 2 || counters_open_traced(&counters, argv[1], false))
        return 1;
    for (int i = 2; i < argc; i++) {
        char *rest = argv[i], *name = strsep(&rest, ":"), *second = "";
        uint64_t first = rest ? strtoull(rest, &second, 0) : 0;

        second += *second == ':';
        if (!strcmp(name, "qp"))
            qp = new_qp((uint32_t)first, second);
        else if (!strcmp(name, "fail"))
            counters_failed(qp, (unsigned)first);
        else if (!strcmp(name, "unseen"))
            qp->unseen = true;
        else if (!strcmp(name, "destroy"))
            counters_qp_release(&counters, qp);
        else if (!strcmp(name, "cgroup"))
            snprintf(counters.memory->cgroup, COUNTERS_CGROUP_SIZE, "0::%s\n", second);
        else if (!strcmp(name, "damage"))
            counters.memory->retired.values[0] = UINT64_MAX;
        else if (!strcmp(name, "release"))
            counters.memory->header.record.version++;
        else if (!strcmp(name, "hold"))
            hold(qp, first);
        else
            while (first--)
                operate(qp, name, strtoull(second, NULL, 0));
    }
    return 0;
}
