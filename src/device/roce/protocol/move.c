/* A QP in mid-stream changes its engine, or follows its peer's QP to another. */
#include "device/roce/protocol/protocol.h"

/* Its PSNs stay as they are, so nothing is sent twice. */
static void change_peer(struct roce_qp *qp, struct roce_peer *peer)
{
    bool has_work = qp->requester.index != verbs_sq_tail(qp->verbs) || qp->responder.owes_ack ||
                    roce_responses_pending(qp);

    roce_set_peer(qp, peer);
    if (!peer || !roce_may_receive(qp))
        return;
    if (roce_is_reliable(qp))
        roce_recharge(qp);
    if (has_work)
        engine_task_when_idle(qp->engine, &qp->coalesced);
}

/* A UC QP gets the peer to which its backlog goes: see roce_rings_take_backlogs. */
static struct roce_peer *same_peer_on(struct roce_device *roce, const struct roce_qp *qp)
{
    return qp->service == VERBENA_UC
               ? roce_peer_get(roce, &qp->peer->address, qp->verbs->attr.dest_qp_num)
               : roce_peer_find(roce, &qp->peer->address, qp->peer->prefix, qp->peer->engine);
}

void roce_move(struct verbs_qp *verbs)
{
    struct roce_qp *qp = roce_qp(verbs);
    struct roce_device *to = roce_on_engine(qp->roce, verbs->engine->index);

    to->network->reroute(qp->roce, to);
    struct roce_peer *peer = qp->peer ? same_peer_on(to, qp) : NULL;

    if (qp->peer && !peer) {
        verbs_qp_explain(verbs, "failed: there is no memory to move it to another engine");
        verbs_qp_fail(verbs, IBV_EVENT_QP_FATAL);
        roce_flush(qp->roce);
    }
    engine_task_cancel(qp->engine, &qp->coalesced);
    engine_task_cancel(qp->engine, &qp->responder.deferred_ack);
    engine_timer_move(qp->engine, to->engine, &qp->requester.timer);
    qp->roce = to;
    qp->engine = to->engine;
    change_peer(qp, peer);
}

void roce_lanes_moved(struct verbs_device *device)
{
    struct roce_device *root = device->transport_state;

    roce_for_each (roce, root)
        roce->foreign_lanes = ~verbs_lanes_on(device, roce->engine);
}

void roce_peer_redirect(struct roce_peer *peer, const uint8_t engines[VERBS_LANES])
{
    struct roce_device *roce = peer->roce;
    struct in6_addr address = peer->address;
    uint8_t prefix = peer->prefix;
    struct roce_peer *first = roce_peer_find(roce, &address, prefix, 0);

    if (!first)
        return;
    memcpy(first->engines, engines, sizeof(first->engines));
    roce->network->reroute(roce, roce);
    util_list_for_each (qp, &roce->root->qps, struct roce_qp, node) {
        /* A UD QP looks its peer up for each request. */
        if (qp->roce != roce || !qp->peer || qp->service == VERBENA_UD ||
            qp->peer->prefix != prefix || !util_address_equal(&qp->peer->address, &address))
            continue;
        struct roce_peer *next = roce_peer_find(
            roce, &address, prefix, engines[verbs_lane_of(qp->verbs->attr.dest_qp_num)]);

        if (next && next != qp->peer)
            change_peer(qp, next);
    }
}
