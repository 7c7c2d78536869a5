/*
 * cm_churn server|client ADDRESS PORT ROUNDS WIDTH
 *
 * In each round the client opens WIDTH connections, all at once, proves each with a message, and
 * closes them. Both sides print their descriptors and resident size after a tenth of the rounds,
 * and at the end.
 */
#include <dirent.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/check.h"

enum {
    MAX_WIDTH = 2048
};

static struct rdma_event_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_comp_channel *completions;
static struct rdma_cm_id *ids[MAX_WIDTH];
static struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};

static void report(const char *when)
{
    DIR *directory = opendir("/proc/self/fd");
    FILE *sizes = fopen("/proc/self/statm", "r");
    long descriptors = 0, pages;

    CHECK(directory && sizes && fscanf(sizes, "%*d %ld", &pages) == 1);
    while (readdir(directory))
        descriptors++;
    closedir(directory);
    fclose(sizes);
    printf("%s %ld descriptors %ld KiB\n", when, descriptors, pages * (getpagesize() / 1024));
    fflush(stdout);
}

/* The next event's type, and its id. */
static enum rdma_cm_event_type next_event(struct rdma_cm_id **id)
{
    struct rdma_cm_event *event;

    CHECK(!rdma_get_cm_event(channel, &event));
    enum rdma_cm_event_type type = event->event;
    if (event->status)
        fprintf(stderr, "%s with status %d\n", rdma_event_str(type), event->status);
    CHECK(!event->status);
    *id = event->id;
    rdma_ack_cm_event(event);
    return type;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_recv_wr receive = {0}, *bad;

    if (!pd) {
        CHECK(pd = ibv_alloc_pd(id->verbs));
        CHECK(completions = ibv_create_comp_channel(id->verbs));
        CHECK(cq = ibv_create_cq(id->verbs, 2 * MAX_WIDTH, NULL, completions, 0));
    }
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK(!rdma_create_qp(id, pd, &attr));
    CHECK(!ibv_post_recv(id->qp, &receive, &bad));
}

static void destroy(struct rdma_cm_id *id)
{
    rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

static void await_completions(int count)
{
    struct ibv_cq *woken;
    struct ibv_wc wc;
    void *context;

    while (count) {
        CHECK(!ibv_req_notify_cq(cq, 0));
        int found = ibv_poll_cq(cq, 1, &wc);
        CHECK(found >= 0 && (!found || wc.status == IBV_WC_SUCCESS));
        count -= found;
        if (!found) {
            CHECK(!ibv_get_cq_event(completions, &woken, &context));
            ibv_ack_cq_events(cq, 1);
        }
    }
}

/* Each side sends an empty message on every connection, and waits for the other's. */
static void greet(int width)
{
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;

    for (int i = 0; i < width; i++)
        CHECK(!ibv_post_send(ids[i]->qp, &send, &bad));
    await_completions(2 * width);
}

/* The next round's requests may come among this round's disconnections. */
static void serve(int rounds, int width)
{
    int open = 0, closed = 0, warm = (rounds + 9) / 10 * width;
    struct rdma_cm_id *id;

    while (closed < rounds * width) {
        enum rdma_cm_event_type type = next_event(&id);

        if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            create_qp(id);
            CHECK(!rdma_accept(id, &parameters));
        } else if (type == RDMA_CM_EVENT_ESTABLISHED) {
            ids[open++] = id;
        } else {
            CHECK(type == RDMA_CM_EVENT_DISCONNECTED);
            destroy(id);
            if (++closed == warm)
                report("warm");
        }
        if (open == width) {
            greet(width);
            open = 0;
        }
    }
}

static void open_all(struct sockaddr *address, int width)
{
    struct rdma_cm_id *id;

    for (int i = 0; i < width; i++) {
        CHECK(!rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
        CHECK(!rdma_resolve_addr(ids[i], NULL, address, 20000));
    }
    for (int open = 0; open < width;) {
        enum rdma_cm_event_type type = next_event(&id);

        if (type == RDMA_CM_EVENT_ADDR_RESOLVED) {
            CHECK(!rdma_resolve_route(id, 20000));
        } else if (type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            create_qp(id);
            CHECK(!rdma_connect(id, &parameters));
        } else {
            CHECK(type == RDMA_CM_EVENT_ESTABLISHED);
            open++;
        }
    }
}

static void close_all(int width)
{
    struct rdma_cm_id *id;

    for (int i = 0; i < width; i++)
        CHECK(!rdma_disconnect(ids[i]));
    for (int i = 0; i < width; i++) {
        CHECK(next_event(&id) == RDMA_CM_EVENT_DISCONNECTED);
        destroy(id);
    }
}

int main(int argc, char **argv)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *address;
    struct rdma_cm_id *listener;

    CHECK(argc == 6 && !getaddrinfo(argv[2], argv[3], &hints, &address));
    int rounds = atoi(argv[4]), width = atoi(argv[5]);
    CHECK(width <= MAX_WIDTH && (channel = rdma_create_event_channel()));
    if (!strcmp(argv[1], "server")) {
        CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
        CHECK(!rdma_bind_addr(listener, address->ai_addr) && !rdma_listen(listener, width + 1));
        puts("listening");
        fflush(stdout);
        serve(rounds, width);
    } else {
        for (int round = 1; round <= rounds; round++) {
            open_all(address->ai_addr, width);
            greet(width);
            close_all(width);
            if (round == (rounds + 9) / 10)
                report("warm");
        }
    }
    report("end");
    freeaddrinfo(address);
    return 0;
}
