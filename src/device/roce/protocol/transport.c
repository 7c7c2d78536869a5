/* The RoCE transport's table of operations: the life of a QP, and its turns at sending. */
#include <stdlib.h>

#include "common/util/random.h"
#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"

/* Programs make and destroy QPs in bursts, so the network stays open a little beyond the last. */
#define LINGER UTIL_SECOND

enum {
    GATHER_BEHIND = 8,
    GATHER_COUNT = 32,
    GATHER_SIZE = 1024
};

#define BIT(number) (1U << (number))

uint64_t roce_epoch = 1;
const struct roce_network *roce_network;
const struct verbena_ib roce_blank = {.migrated = true, .pkey = VERBS_PKEY};

static struct util_list all_qps = {&all_qps, &all_qps};
static bool network_open;
static uint32_t prefix_holds; /* besides those of the QPs */
static uint8_t prefix;
static uint16_t last_number;

enum roce_turn roce_transmit(struct roce_qp *rq, bool its_turn)
{
    struct verbs_qp *qp = rq->qp;
    enum roce_turn turn = ROCE_DONE, requests = ROCE_DONE;

    if (qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR)
        return ROCE_DONE;
    /* Others may be waiting for the same window, and came first. */
    bool queued = !its_turn && roce_is_reliable(rq) && !util_list_empty(&rq->peer->waiters.qps);

    if (rq->peer && rq->peer->link == COUNTERS_LINK_RING && roce_network->express)
        roce_network->express(rq, !queued);
    if (roce_replies_pending(rq))
        turn = roce_send_replies(rq);
    /* In a UDP batch only the last packet may be shorter, so there the ACK follows the requests. */
    if (rq->responder.owes_ack && rq->peer->link == COUNTERS_LINK_RING)
        roce_send_owed_ack(rq);
    if (rq->requester.index != verbs_sq_tail(qp))
        requests = queued ? ROCE_BLOCKED : roce_send_requests(rq);
    if (rq->responder.owes_ack && turn == ROCE_DONE)
        turn = roce_send_owed_ack(rq);

    /* Replies need no window, so they must not wait in line behind requests that do. */
    if (UTIL_UNLIKELY(turn != ROCE_DONE) && qp->state != IBV_QPS_ERR)
        roce_wait_to_reply(rq);
    if (requests != ROCE_DONE && roce_may_send(rq))
        roce_wait_with_peer(rq);
    else
        util_list_remove(&rq->waiting_node);
    return roce_may_send(rq) ? requests : ROCE_DONE;
}

static UTIL_OUT_OF_LINE UTIL_FLAT void send_posted(struct roce_qp *rq)
{
    roce_transmit(rq, false);
    roce_network->flush();
    /* The clock is read after the packets have left. */
    if (!rq->requester.waiting_since)
        roce_retry_start(rq);
}

static void on_gathered(struct engine_task *task)
{
    send_posted(UTIL_CONTAINER(task, struct roce_qp, gathered));
}

/*
 * With many requests under way the peer is busy anyway, so a few small ones may gather, and then
 * share a system call or a cache line. The next ACK sends them at the latest.
 */
static bool may_gather(const struct roce_qp *rq)
{
    return rq->requester.index - verbs_sq_head(rq->qp) >= GATHER_BEHIND &&
           verbs_sq_tail(rq->qp) - rq->requester.index < GATHER_COUNT &&
           verbs_sq_at(rq->qp, verbs_sq_tail(rq->qp) - 1)->length <= GATHER_SIZE;
}

static UTIL_FLAT void kick(struct verbs_qp *qp)
{
    struct roce_qp *rq = roce_qp(qp);

    if (may_gather(rq)) {
        engine_task_when_idle(TEMPORARY_ENGINE, &rq->gathered);
        return;
    }

    /* A request that follows the peer's, with nothing else outstanding, looks like an answer. */
    if (rq->responder.answering && verbs_sq_head(qp) == rq->requester.begun)
        rq->responder.may_defer = !TEMPORARY_DEVICE->strict;
    rq->responder.answering = false;
    send_posted(rq);
}

static void erase_final_ack(struct roce_qp *rq)
{
    if (roce_network->erase_final_ack)
        roce_network->erase_final_ack(rq);
}

/* Stops sending and answering. */
static void stop(struct roce_qp *rq, enum ibv_qp_state from)
{
    if (from >= IBV_QPS_RTR && from != IBV_QPS_ERR)
        roce_say_farewell(rq);
    erase_final_ack(rq);
    roce_requester_reset(rq, rq->requester.sent);
    engine_task_cancel(TEMPORARY_ENGINE, &rq->responder.deferred_ack);
    engine_task_cancel(TEMPORARY_ENGINE, &rq->gathered);
    rq->responder.owes_ack = false;
    rq->responder.first_pending = rq->responder.reply_count;
    util_list_remove(&rq->waiting_node);
    util_list_remove(&rq->replying_node);
    /* Its part of the window may be what others are waiting for. */
    if (rq->peer && !util_list_empty(&rq->peer->waiters.qps))
        engine_note_pending_work(TEMPORARY_ENGINE);
}

static int take_attributes(struct roce_qp *rq, int mask)
{
    struct verbs_qp *qp = rq->qp;

    if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) && roce_replies_size(rq, qp->attr.max_dest_rd_atomic))
        return -ENOMEM;
    if (mask & IBV_QP_AV) {
        struct roce_peer *peer = roce_peer_get(&qp->path.destination, qp->attr.dest_qp_num);

        if (!peer)
            return -ENOMEM;
        roce_set_peer(rq, peer);
        peer->ring_retry_time = 0; /* it may be a new process */
        counters_qp_connect(&TEMPORARY_DEVICE->counters, qp->counters, &qp->path.destination,
                            qp->attr.dest_qp_num);
    }
    if (mask & IBV_QP_PATH_MTU)
        rq->mtu = 128U << qp->attr.path_mtu;
    if (mask & IBV_QP_RQ_PSN)
        rq->responder.expected = qp->attr.rq_psn;
    if (mask & IBV_QP_SQ_PSN)
        roce_requester_reset(rq, qp->attr.sq_psn);
    return 0;
}

static int modify(struct verbs_qp *qp, enum ibv_qp_state from, int mask)
{
    struct roce_qp *rq = roce_qp(qp);

    roce_epoch++;
    if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET)
        stop(rq, from);
    if (qp->state == IBV_QPS_RESET) {
        roce_replies_init(rq);
        roce_set_peer(rq, NULL);
    }
    if (qp->state == IBV_QPS_SQE || (from == IBV_QPS_SQE && qp->state == IBV_QPS_RTS))
        roce_requester_reset(rq, rq->requester.sent);
    return take_attributes(rq, mask);
}

static void query(struct verbs_qp *qp, struct ibv_qp_attr *attr)
{
    if (qp->state >= IBV_QPS_RTR)
        attr->rq_psn = roce_qp(qp)->responder.expected & VERBENA_PSN_MASK;
    if (qp->state >= IBV_QPS_RTS)
        attr->sq_psn = roce_qp(qp)->requester.sent & VERBENA_PSN_MASK;
}

static void on_linger(struct engine_timer *timer UTIL_UNUSED)
{
    roce_peers_resume();
    roce_peers_prune();
    roce_network->close();
    network_open = false;
}

static struct engine_timer linger = {.expired = on_linger};

void roce_say_farewells(void)
{
    util_list_for_each (rq, &all_qps, struct roce_qp, node)
        if (rq->qp->state >= IBV_QPS_RTR && rq->qp->state != IBV_QPS_ERR)
            roce_say_farewell(rq);
}

static void on_fork(struct engine_hooks *unused UTIL_UNUSED)
{
    network_open = false;
    prefix_holds = 0;
}

static struct engine_hooks hooks = {.forked = on_fork};

static int open_network(void)
{
    engine_timer_cancel(TEMPORARY_ENGINE, &linger);
    if (network_open)
        return 0;
    int error = roce_network->open(&prefix);
    if (error)
        return error;
    engine_add_hooks(TEMPORARY_ENGINE, &hooks);
    network_open = true;
    /* Not where the prefix's last holder began, whose peers may still be sending. */
    last_number = (uint16_t)util_random();
    return 0;
}

static void linger_if_unused(void)
{
    if (util_list_empty(&all_qps) && !prefix_holds)
        engine_timer_set(TEMPORARY_ENGINE, &linger, engine_now(TEMPORARY_ENGINE) + LINGER);
}

static int hold_prefix(struct verbs_device *device UTIL_UNUSED, uint8_t *held)
{
    int error = open_network();

    if (error)
        return error;
    prefix_holds++;
    *held = prefix;
    return 0;
}

static void release_prefix(struct verbs_device *device UTIL_UNUSED)
{
    prefix_holds--;
    linger_if_unused();
}

/* Numbers are not used again until all the others have been. */
static uint32_t next_number(void)
{
    uint32_t number;

    do
        number = (uint32_t)prefix << 16 | ++last_number;
    while (last_number < 2 || verbs_qp_find(TEMPORARY_DEVICE, number));
    return number;
}

static int create(struct verbs_qp *qp)
{
    enum ibv_qp_type type = qp->ibv.qp_type;
    struct roce_qp *rq = calloc(1, sizeof(*rq));
    int error = rq ? open_network() : -ENOMEM;

    if (error) {
        free(rq);
        return error;
    }
    rq->qp = qp;
    rq->service = type == IBV_QPT_RC   ? VERBENA_RC
                  : type == IBV_QPT_UC ? VERBENA_UC
                  : type == IBV_QPT_UD ? VERBENA_UD
                                       : VERBENA_XRC;
    rq->mtu = ROCE_MAX_MTU;
    rq->gathered.run = on_gathered;
    util_list_init(&rq->waiting_node);
    util_list_init(&rq->replying_node);
    util_list_init(&rq->touched_node);
    util_list_append(&all_qps, &rq->node);
    roce_requester_reset(rq, 0);
    roce_replies_init(rq);
    qp->transport_state = rq;
    qp->ibv.qp_num = next_number();
    return 0;
}

static void forget(struct verbs_qp *qp)
{
    struct roce_qp *rq = roce_qp(qp);

    roce_epoch++;
    util_list_remove(&rq->replying_node);
    util_list_remove(&rq->touched_node);
    util_list_remove(&rq->node);
    roce_set_peer(rq, NULL);
    free(rq->responder.replies);
    free(rq);
}

static void destroy(struct verbs_qp *qp)
{
    stop(roce_qp(qp), qp->state);
    forget(qp);
    linger_if_unused();
}

static int attach(struct verbs_qp *qp, const struct in6_addr *group)
{
    return roce_network->join ? roce_network->join(qp, group) : -EOPNOTSUPP;
}

static void detach(struct verbs_qp *qp, const struct in6_addr *group)
{
    roce_network->leave(qp, group);
}

const struct verbs_transport roce_transport = {
    .type = IBV_TRANSPORT_IB,
    .qp_types = BIT(IBV_QPT_RC) | BIT(IBV_QPT_UC) | BIT(IBV_QPT_UD) | BIT(IBV_QPT_XRC_SEND) |
                BIT(IBV_QPT_XRC_RECV),
    .opcodes = UINT32_MAX,
    .create = create,
    .modify = modify,
    .destroy = destroy,
    .kick = kick,
    .query = query,
    .attach = attach,
    .detach = detach,
    .hold_prefix = hold_prefix,
    .release_prefix = release_prefix,
    .forget = forget,
};
