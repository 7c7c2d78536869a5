/*
 * While another process decides on a Send for its XRC SRQ, the Send's last packet and the requests
 * behind it wait here. So the peer sees only a later ACK, and its requests keep their order.
 */
#include <stdlib.h>
#include <string.h>

#include "common/util/sys.h"
#include "device/roce/protocol/protocol.h"

#define LEAST_PATIENCE (100 * UTIL_MS)

enum {
    MOST_BYTES = 16 << 20 /* what does not fit is asked for again */
};

struct roce_waiting {
    struct roce_waiting *next;
    struct roce_arrival arrival;
    uint8_t payload[];
};

static size_t size_for(const struct roce_arrival *arrival)
{
    return sizeof(struct roce_waiting) + arrival->packet.payload_length;
}

static struct roce_waiting *copy(struct roce_stall *stall, const struct roce_arrival *arrival)
{
    UTIL_KEEP_ERRNO;
    struct roce_waiting *waiting = malloc(size_for(arrival));

    if (!waiting)
        return NULL;
    *waiting = (struct roce_waiting){.arrival = *arrival};
    if (arrival->packet.payload_length)
        memcpy(waiting->payload, arrival->packet.payload, arrival->packet.payload_length);
    waiting->arrival.packet.payload = waiting->payload;
    waiting->arrival.route = NULL; /* it has been checked, and does not last */
    stall->bytes += size_for(arrival);
    return waiting;
}

static struct roce_waiting *take_first(struct roce_stall *stall)
{
    struct roce_waiting *waiting = stall->first;

    stall->first = waiting->next;
    stall->bytes -= size_for(&waiting->arrival);
    return waiting;
}

bool roce_stall_begin(struct roce_qp *qp, struct roce_arrival arrival)
{
    struct roce_stall *stall = &qp->responder.stall;
    struct roce_waiting *waiting = copy(stall, &arrival);

    if (!waiting)
        return false;
    waiting->next = stall->first;
    if (!stall->first)
        stall->last = waiting;
    stall->first = waiting;
    stall->waits = true;
    stall->since = qp->engine->time;
    return true;
}

/*
 * A process that takes longer is probably stopped, and RNR NAKs keep the peer from giving up. The
 * two ends of a connection usually have the same timeout.
 */
static uint64_t patience(const struct roce_qp *qp)
{
    return UTIL_MAX(2 * (UINT64_C(4096) << qp->verbs->attr.timeout), LEAST_PATIENCE);
}

void roce_stall_add(struct roce_qp *qp, struct roce_arrival arrival)
{
    struct roce_responder *responder = &qp->responder;
    struct roce_stall *stall = &responder->stall;

    if (!roce_before(responder->epsn, roce_widen(arrival.packet.psn, responder->epsn)) &&
        qp->engine->time - stall->since >= patience(qp)) {
        roce_owe_nak(qp, VERBENA_AETH_RNR | qp->verbs->attr.min_rnr_timer);
        return;
    }
    struct roce_waiting *waiting = stall->bytes < MOST_BYTES ? copy(stall, &arrival) : NULL;

    if (waiting)
        stall->last = stall->last->next = waiting;
    else
        stall->overflowed = true;
}

void roce_stall_run(struct roce_qp *qp)
{
    struct roce_stall *stall = &qp->responder.stall;

    for (stall->waits = false; stall->first && !stall->waits;) {
        struct roce_waiting *waiting = take_first(stall);

        roce_take_request(qp, &waiting->arrival);
        free(waiting);
    }
    if (stall->waits || !stall->overflowed)
        return;
    stall->overflowed = false;
    if (!qp->responder.nak_sent)
        roce_owe_nak(qp, VERBENA_NAK_SEQUENCE);
}

void roce_stall_clear(struct roce_qp *qp)
{
    struct roce_stall *stall = &qp->responder.stall;

    while (stall->first)
        free(take_first(stall));
    *stall = (struct roce_stall){0};
}
