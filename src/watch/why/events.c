/* Findings about events that are not read or not acknowledged, and about connections in the making.
 */
#include <rdma/rdma_cma.h>

#include "watch/why/internal.h"

#define ABOUT(rank_)     \
    (struct why_subject) \
    {                    \
        .rank = (rank_)  \
    }

static void judge_destroy(struct why_process *process, struct why_subject subject, const char *verb,
                          const char *object, const struct snapshot_events *events,
                          const char *acknowledgement)
{
    uint32_t count = why_unacknowledged(events);

    subject.rank = WHY_UNACKED_EVENT;
    if (count)
        why_find(process, subject,
                 "%s waits for %u event%s of %s that the program has read and not acknowledged; "
                 "call %s for every event before destroying it.",
                 verb, count, why_plural(count), object, acknowledgement);
}

static void judge_destroys(struct why_process *process)
{
    static const char async[] = "ibv_ack_async_event";

    why_for_each (cq, process, cq) {
        if (!cq->now->destroying || !cq->before->destroying)
            continue;
        struct why_text name = why_text("CQ %u", cq->now->number);
        struct why_subject subject = {.cq = cq};

        if (why_unacknowledged(&cq->now->events))
            judge_destroy(process, subject, "ibv_destroy_cq", name.text, &cq->now->events,
                          "ibv_ack_cq_events");
        else
            judge_destroy(process, subject, "ibv_destroy_cq", name.text, &cq->now->async_events,
                          async);
    }
    why_for_each (qp, process, qp)
        if (qp->now->destroying && qp->before->destroying)
            judge_destroy(process, (struct why_subject){.qp = qp}, "ibv_destroy_qp",
                          why_text("QP 0x%06x", qp->now->number).text, &qp->now->async_events,
                          async);
    why_for_each_block (srq, &process->now, SNAPSHOT_SRQ, snapshot_srq)
        if (srq->destroying)
            judge_destroy(process, (struct why_subject){0}, "ibv_destroy_srq",
                          why_text("SRQ %u", srq->number).text, &srq->async_events, async);
    why_for_each_block (id, &process->now, SNAPSHOT_CM_ID, snapshot_cm_id)
        if (id->destroying)
            judge_destroy(process, (struct why_subject){0}, "rdma_destroy_id", "its id",
                          &id->events, "rdma_ack_cm_event");
    if (process->threads.destroying_id)
        why_find(process, ABOUT(WHY_UNACKED_EVENT),
                 "rdma_destroy_id waits for an event of its id that the program has read and not "
                 "acknowledged; call rdma_ack_cm_event for every event before destroying it.");
}

/* The others are news that a program may well put off reading. */
static bool holds_program_up(unsigned event)
{
    return event != RDMA_CM_EVENT_ESTABLISHED && event <= RDMA_CM_EVENT_MULTICAST_ERROR;
}

static void judge_cm_channel(struct why_process *process, const struct why_channel *channel)
{
    const struct snapshot_channel *now = channel->now;

    if (now->type != SNAPSHOT_CM_EVENTS || !now->unread || !channel->before->unread ||
        now->read != channel->before->read || process->busy || !holds_program_up(now->oldest))
        return;
    if (now->oldest == RDMA_CM_EVENT_CONNECT_REQUEST)
        why_find(process, ABOUT(WHY_NOT_ACCEPTED),
                 "A peer's connection request is unread on the CM channel with descriptor %d; call "
                 "rdma_get_cm_event, and then rdma_accept or rdma_reject.",
                 now->fd);
    else
        why_find(process, ABOUT(WHY_UNREAD_CM_EVENT),
                 "The CM's event %s is unread on the channel with descriptor %d%s; call "
                 "rdma_get_cm_event there, and act on it.",
                 why_cm_event_name(now->oldest), now->fd,
                 now->oldest == RDMA_CM_EVENT_DISCONNECTED
                     ? ": that connection is over, so no more messages will come on it"
                     : "");
}

static struct why_text listeners_part(const struct why_process *process,
                                      const struct snapshot_cm_id *id)
{
    struct snapshot_cm_peer peer;

    snapshot_find_cm_peer(&process->peers, id, &peer);
    if (!peer.pid)
        return why_text("check that the server calls rdma_accept, and that packets get through");
    if (peer.stopped)
        return why_text("the server, process %d, is stopped; continue it with kill -CONT",
                        peer.pid);
    if (peer.id.state == SNAPSHOT_CM_REQUESTED || peer.id.state == SNAPSHOT_CM_LISTENING)
        return why_text("the server, process %d, %s; it must call rdma_get_cm_event, and then "
                        "rdma_accept or rdma_reject",
                        peer.pid,
                        peer.id.state == SNAPSHOT_CM_REQUESTED || peer.channel.unread
                            ? "has not accepted it"
                            : "listens, and has not read it");
    return why_text("the server, process %d, has answered; read the CM's events, and check that "
                    "packets get through",
                    peer.pid);
}

static void judge_cm_id(struct why_process *process, const struct snapshot_cm_id *id)
{
    const struct snapshot_cm_id *before =
        why_sample_find(&process->before, SNAPSHOT_CM_ID, id->block.id);
    const struct why_channel *channel = why_channel_of(process, id->channel);
    struct util_endpoint_text peer = util_endpoint_text(&id->peer, id->peer_port);
    struct util_quantity age = util_duration_text(why_age(process, id->state_time));

    if (!before || before->block.serial != id->block.serial || before->state != id->state ||
        id->destroying)
        return;
    if (id->state == SNAPSHOT_CM_REQUESTED && !(channel && channel->now->unread))
        why_find(process, ABOUT(WHY_NOT_ACCEPTED),
                 "The connection request from %s has waited %s; call rdma_accept or rdma_reject.",
                 peer.text, age.text);
    else if (id->state == SNAPSHOT_CM_CONNECTING && !process->stopped)
        why_find(process, ABOUT(WHY_NOT_ACCEPTED),
                 "rdma_connect to %s has had no answer for %s: %s.", peer.text, age.text,
                 listeners_part(process, id).text);
}

void why_judge_events(struct why_process *process)
{
    judge_destroys(process);
    why_for_each_block (port, &process->now, SNAPSHOT_PORT, snapshot_port)
        if (port->fatal)
            why_find(process, ABOUT(WHY_DEVICE_FAILED),
                     "%s has had a fatal error or was removed, so nothing on it completes; watch "
                     "for IBV_EVENT_DEVICE_FATAL, and close the device.",
                     port->device);
    why_for_each (channel, process, channel)
        judge_cm_channel(process, channel);
    why_for_each_block (id, &process->now, SNAPSHOT_CM_ID, snapshot_cm_id)
        judge_cm_id(process, id);
}
