/* The RoCE transport's table of operations: the life of a QP, and the order of what it sends. */
#include <stdlib.h>

#include "device/roce/protocol/protocol.h"
#include "device/roce/roce.h"
#include "device/verbs/gids.h"

/* Programs make and destroy QPs in bursts, so the network stays open a little beyond the last. */
#define LINGER UTIL_SECOND

enum {
    COALESCE_BEHIND = 8,
    COALESCE_COUNT = 32,
    COALESCE_BYTES = 60 * 1024 /* about one batch */
};

#define BIT(number) (1U << (number))

enum roce_progress roce_transmit_by(roce_room_op *room, roce_send_op *send,
                                    struct roce_channel *channel, struct roce_qp *qp,
                                    bool scheduled)
{
    enum roce_progress responses = ROCE_DONE, requests = ROCE_DONE;

    if (roce_responses_pending(qp))
        responses = roce_send_responses(qp);
    if (qp->responder.owes_ack && !channel->link->ack_last)
        roce_send_owed_ack(room, send, channel, qp);
    if (qp->requester.index != verbs_sq_tail(qp->verbs)) {
        /* Others may be waiting for the same window, and came first. */
        bool behind =
            !scheduled && roce_is_reliable(qp) && !util_list_empty(&qp->peer->requesters.qps);

        requests = behind ? ROCE_BLOCKED : roce_send_requests(room, send, channel, qp);
    }
    if (qp->responder.owes_ack && responses == ROCE_DONE)
        responses =
            channel->link->ack_last ? roce_send_owed_ack(room, send, channel, qp) : ROCE_BLOCKED;

    /* Responses need no window, so they must not queue behind requests that do. */
    if (UTIL_UNLIKELY(responses != ROCE_DONE) && qp->verbs->state != IBV_QPS_ERR)
        roce_queue_responder(qp);
    if (UTIL_UNLIKELY(requests != ROCE_DONE) && roce_may_send(qp)) {
        roce_queue_requester(qp);
        return requests;
    }
    if (!util_list_empty(&qp->requester_node))
        util_list_remove(&qp->requester_node);
    return ROCE_DONE;
}

static UTIL_OUT_OF_LINE UTIL_FLAT enum roce_progress
transmit_by_any(struct roce_channel *channel, struct roce_qp *qp, bool scheduled)
{
    return roce_transmit_by(channel->link->room, channel->link->send, channel, qp, scheduled);
}

enum roce_progress roce_transmit(struct roce_qp *qp, bool scheduled)
{
    static const struct roce_link not_chosen;

    if (UTIL_UNLIKELY(!roce_may_receive(qp)))
        return ROCE_DONE;
    if (qp->service == VERBENA_UD)
        return transmit_by_any(&(struct roce_channel){&not_chosen}, qp, scheduled);
    struct roce_sender sender = roce_choose(qp);

    return (sender.link->transmit ?: transmit_by_any)(sender.channel, qp, scheduled);
}

static UTIL_OUT_OF_LINE UTIL_FLAT void send_posted(struct roce_qp *qp)
{
    roce_transmit(qp, false);
    roce_flush(qp->roce);
    /* The clock is read after the packets have left. */
    if (!qp->requester.waiting_since)
        roce_retry_start(qp);
}

static void on_coalesced(struct engine_task *task)
{
    send_posted(UTIL_CONTAINER(task, struct roce_qp, coalesced));
}

/*
 * With many requests under way the peer is busy anyway, so a few more may be delayed, to share a
 * system call, or a cache line and a fence. The next ACK sends them at the latest.
 */
static bool may_coalesce(const struct roce_qp *qp)
{
    uint32_t tail = verbs_sq_tail(qp->verbs), waiting = tail - qp->requester.index;

    return qp->requester.index - verbs_sq_head(qp->verbs) >= COALESCE_BEHIND &&
           waiting < COALESCE_COUNT &&
           (uint64_t)waiting * verbs_sq_at(qp->verbs, tail - 1)->length < COALESCE_BYTES;
}

/*
 * Reads that are posted back to back reach an adapter together. Here the first could be answered
 * before the next is posted, and the peer would never see that they exceed its depth.
 */
static bool gathers_reads(const struct roce_qp *qp)
{
    return qp->verbs->attr.max_rd_atomic > 1 &&
           !verbs_accommodates(qp->verbs->device, VERBS_READ_DEPTH);
}

static UTIL_FLAT void kick(struct verbs_qp *verbs)
{
    struct roce_qp *qp = roce_qp(verbs);

    if (may_coalesce(qp) || (verbs_wqe_is_rd_atomic(verbs_sq_at(verbs, verbs_sq_tail(verbs) - 1)) &&
                             gathers_reads(qp))) {
        engine_task_when_idle(qp->engine, &qp->coalesced);
        return;
    }

    /* A request that follows the peer's, with nothing else outstanding, looks like a reply. */
    if (qp->responder.answering && verbs_sq_head(verbs) == qp->requester.begun)
        qp->responder.may_defer = true;
    qp->responder.answering = false;
    send_posted(qp);
}

/* Stops sending and answering. */
static void stop(struct roce_qp *qp, enum ibv_qp_state from)
{
    if (from >= IBV_QPS_RTR && from != IBV_QPS_ERR)
        roce_send_final_ack(qp);
    if (qp->final_ack)
        qp->roce->network->erase_final_ack(qp->roce, qp->final_ack);
    qp->final_ack = 0;
    roce_requester_reset(qp, qp->requester.next_psn);
    engine_task_cancel(qp->engine, &qp->responder.deferred_ack);
    engine_task_cancel(qp->engine, &qp->coalesced);
    roce_stall_clear(qp);
    qp->responder.owes_ack = false;
    qp->responder.first_pending = qp->responder.resource_count;
    util_list_remove(&qp->requester_node);
    util_list_remove(&qp->responder_node);
    /* Its part of the window may be what others are waiting for. */
    if (qp->peer && !util_list_empty(&qp->peer->requesters.qps))
        engine_note_pending_work(qp->engine);
}

static int take_attributes(struct roce_qp *qp, int mask)
{
    struct verbs_qp *verbs = qp->verbs;

    if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) &&
        roce_resources_size(qp, verbs->attr.max_dest_rd_atomic))
        return -ENOMEM;
    if (mask & IBV_QP_AV) {
        struct roce_peer *peer =
            roce_peer_get(qp->roce, &verbs->path.destination, verbs->attr.dest_qp_num);

        if (!peer)
            return -ENOMEM;
        roce_set_peer(qp, peer);
        qp->plain_source = verbs_has_roce_v1(verbs->device) ? in6addr_any : verbs->path.destination;
        if (qp->roce->network->renew_peer)
            qp->roce->network->renew_peer(peer);
        counters_qp_connect(&verbs->device->counters, verbs->counters, &verbs->path.destination,
                            verbs->attr.dest_qp_num);
    }
    if (mask & IBV_QP_PATH_MTU)
        qp->mtu = 128U << verbs->attr.path_mtu;
    if (mask & IBV_QP_RQ_PSN)
        qp->responder.epsn = verbs->attr.rq_psn;
    if (mask & IBV_QP_SQ_PSN)
        roce_requester_reset(qp, verbs->attr.sq_psn);
    return 0;
}

static int modify(struct verbs_qp *verbs, enum ibv_qp_state from, int mask)
{
    struct roce_qp *qp = roce_qp(verbs);

    if (verbs->state == IBV_QPS_ERR || verbs->state == IBV_QPS_RESET)
        stop(qp, from);
    if (verbs->state == IBV_QPS_RESET) {
        roce_responder_reset(qp);
        roce_set_peer(qp, NULL);
    }
    if (verbs->state == IBV_QPS_SQE || (from == IBV_QPS_SQE && verbs->state == IBV_QPS_RTS))
        roce_requester_reset(qp, qp->requester.next_psn);
    return take_attributes(qp, mask);
}

static void query(struct verbs_qp *verbs, struct ibv_qp_attr *attr)
{
    if (verbs->state >= IBV_QPS_RTR)
        attr->rq_psn = roce_qp(verbs)->responder.epsn & VERBENA_PSN_MASK;
    if (verbs->state >= IBV_QPS_RTS)
        attr->sq_psn = roce_qp(verbs)->requester.next_psn & VERBENA_PSN_MASK;
}

static void note_cm(struct verbs_qp *verbs)
{
    roce_qp(verbs)->by_cm = true;
}

static void on_linger(struct engine_timer *timer)
{
    struct roce_device *root = UTIL_CONTAINER(timer, struct roce_device, linger);

    roce_for_each (roce, root) {
        roce_peers_resume(roce);
        roce_peers_prune(roce);
    }
    root->network->close(root);
    root->open = false;
}

static void on_strays(struct engine_timer *timer)
{
    struct roce_device *root = UTIL_CONTAINER(timer, struct roce_device, strays)->root;

    if (root->open)
        root->network->take_strays(root);
}

static void set_up(struct roce_device *roce, struct verbs_device *device, struct engine *engine,
                   const struct roce_network *network)
{
    *roce = (struct roce_device){.device = device,
                                 .engine = engine,
                                 .root = roce,
                                 .network = network,
                                 .local_capacity = UINT32_MAX,
                                 .strays.expired = on_strays,
                                 .linger.expired = on_linger};
    util_list_init(&roce->qps);
    util_list_init(&roce->touched);
    roce_peers_init(roce);
}

void roce_device_init(struct roce_device *roce, struct verbs_device *device,
                      const struct roce_network *network)
{
    set_up(roce, device, device->engine, network);
    device->transport_state = roce;
}

void roce_device_add(struct roce_device *roce, struct roce_device *root, struct engine *engine)
{
    set_up(roce, root->device, engine, root->network);
    roce->root = root;
    roce->sibling = root->sibling;
    root->sibling = roce;
    roce_lanes_moved(root->device);
}

void roce_device_forget(struct roce_device *roce)
{
    /* Inherited QPs may still point at the peers until they are forgotten in turn, so they stay. */
    util_list_for_each (peer, &roce->peers, struct roce_peer, node)
        util_list_remove(&peer->busy_node);
    util_table_clear(&roce->peers_by_hash);
    roce_peers_init(roce);
    roce->open = false;
    roce->prefix_holds = 0;
    roce->device->numbers.prefix = 0; /* so that no two children count alike */
}

void roce_send_final_acks(struct roce_device *roce)
{
    util_list_for_each (qp, &roce->qps, struct roce_qp, node)
        if (roce_may_receive(qp))
            roce_send_final_ack(qp);
}

static int open_network(struct roce_device *roce)
{
    engine_timer_cancel(roce->engine, &roce->linger);
    if (roce->open)
        return 0;
    int error = roce->network->open(roce, &roce->prefix);

    roce->open |= !error;
    if (!error)
        verbs_numbers_set_prefix(&roce->device->numbers, roce->prefix);
    return error;
}

static void linger_if_unused(struct roce_device *roce)
{
    if (util_list_empty(&roce->qps) && !roce->prefix_holds)
        engine_timer_set(roce->engine, &roce->linger, engine_now(roce->engine) + LINGER);
}

static int hold_prefix(struct verbs_device *device, uint8_t *prefix)
{
    struct roce_device *roce = device->transport_state;
    int error = open_network(roce);

    roce->prefix_holds += !error;
    *prefix = roce->prefix;
    return error;
}

static void release_prefix(struct verbs_device *device)
{
    struct roce_device *roce = device->transport_state;

    roce->prefix_holds--;
    linger_if_unused(roce);
}

static int create(struct verbs_qp *verbs)
{
    enum ibv_qp_type type = verbs->ibv.qp_type;
    struct roce_device *roce = verbs->device->transport_state;
    struct roce_qp *qp = util_alloc_apart(sizeof(*qp));
    int error = qp ? open_network(roce) : -ENOMEM;

    if (error) {
        free(qp);
        return error;
    }
    qp->verbs = verbs;
    qp->roce = roce_on_engine(roce, verbs->engine->index);
    qp->engine = verbs->engine;
    qp->service = type == IBV_QPT_RC   ? VERBENA_RC
                  : type == IBV_QPT_UC ? VERBENA_UC
                  : type == IBV_QPT_UD ? VERBENA_UD
                                       : VERBENA_XRC;
    qp->mtu = ROCE_MAX_MTU;
    qp->coalesced.run = on_coalesced;
    util_list_init(&qp->requester_node);
    util_list_init(&qp->responder_node);
    util_list_init(&qp->touched_node);
    util_list_append(&roce->qps, &qp->node);
    roce_requester_reset(qp, 0);
    roce_responder_reset(qp);
    verbs->transport_state = qp;
    verbs->ibv.qp_num = verbs_numbers_take(&verbs->device->numbers, verbs->lane->index);
    return 0;
}

static void forget(struct verbs_qp *verbs)
{
    struct roce_qp *qp = roce_qp(verbs);

    util_list_remove(&qp->responder_node);
    util_list_remove(&qp->touched_node);
    util_list_remove(&qp->node);
    verbs_numbers_release(&verbs->device->numbers, verbs->ibv.qp_num);
    roce_set_peer(qp, NULL);
    roce_stall_clear(qp);
    free(qp->responder.resources);
    free(qp);
}

static void destroy(struct verbs_qp *verbs)
{
    struct roce_device *roce = verbs->device->transport_state;

    stop(roce_qp(verbs), verbs->state);
    forget(verbs);
    linger_if_unused(roce);
}

static int attach(struct verbs_qp *verbs, const struct in6_addr *group)
{
    struct roce_device *roce = roce_qp(verbs)->roce;

    return roce->network->join ? roce->network->join(roce, verbs, group) : -EOPNOTSUPP;
}

static void detach(struct verbs_qp *verbs, const struct in6_addr *group)
{
    struct roce_device *roce = roce_qp(verbs)->roce;

    roce->network->leave(roce, verbs, group);
}

static void reconsider(struct verbs_device *device)
{
    struct roce_device *roce = device->transport_state;

    if (roce->open && roce->network->reconsider)
        roce->network->reconsider(roce);
}

static int serve(struct verbs_device *device, struct engine *engine)
{
    struct roce_device *root = device->transport_state;

    return root->network->serve(root, engine);
}

static bool may_spread(struct verbs_device *device)
{
    struct roce_device *root = device->transport_state;

    return root->network->may_spread && root->network->may_spread(root);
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
    .resume = roce_resume,
    .query = query,
    .note_cm = note_cm,
    .attach = attach,
    .detach = detach,
    .hold_prefix = hold_prefix,
    .release_prefix = release_prefix,
    .reconsider = reconsider,
    .forget = forget,
    .may_spread = may_spread,
    .serve = serve,
    .move = roce_move,
    .lanes_moved = roce_lanes_moved,
};
