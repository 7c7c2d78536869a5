#include "common/snapshot/silence.h"

#include <infiniband/verbs.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "common/util/text.h"

enum {
    ETHERNET_PATH_MTU = 1024 /* the largest that fits 1500 bytes */
};

const char *snapshot_cause_name(unsigned cause)
{
    static const char *const names[SNAPSHOT_CAUSES] = {
        [SNAPSHOT_CAUSE_PORT_DOWN] = "port-down",
        [SNAPSHOT_CAUSE_PEER_PORT_DOWN] = "peer-port-down",
        [SNAPSHOT_CAUSE_PEER_GONE] = "peer-gone",
        [SNAPSHOT_CAUSE_PEER_NOT_READY] = "peer-not-ready",
        [SNAPSHOT_CAUSE_PEER_IN_ERROR] = "peer-in-error",
        [SNAPSHOT_CAUSE_PEER_STOPPED] = "peer-stopped",
        [SNAPSHOT_CAUSE_WRONG_TYPE] = "wrong-type",
        [SNAPSHOT_CAUSE_WRONG_QP] = "wrong-qp",
        [SNAPSHOT_CAUSE_WRONG_GID] = "wrong-gid",
        [SNAPSHOT_CAUSE_WRONG_PSN] = "wrong-psn",
        [SNAPSHOT_CAUSE_LARGE_PACKETS] = "large-packets-lost",
        [SNAPSHOT_CAUSE_LOST] = "packets-lost",
        [SNAPSHOT_CAUSE_ANSWERS_LOST] = "answers-lost",
        [SNAPSHOT_CAUSE_UNKNOWN] = "unknown",
    };

    return names[UTIL_MIN(cause, SNAPSHOT_CAUSE_UNKNOWN)];
}

/* Returns true, so that a check can end with it. */
static bool UTIL_PRINTF(3, 4)
    say(struct snapshot_verdict *verdict, enum snapshot_cause cause, const char *format, ...)
{
    verdict->cause = (uint8_t)cause;
    UTIL_FORMAT(verdict->text, format);
    return true;
}

static bool is_found(const struct snapshot_silence *silence)
{
    return silence->peer->sight == SNAPSHOT_FOUND;
}

/* A failure may be judged long afterwards, when the peer has moved on. */
static bool is_in_time(const struct snapshot_silence *silence, uint64_t time)
{
    return !silence->failure_time || time <= silence->failure_time;
}

static bool was_down(const struct snapshot_silence *silence, const struct snapshot_port *port)
{
    if (port->keeps_local && silence->peer->local)
        return false;
    return port->down_time && is_in_time(silence, port->down_time) &&
           (port->down || (silence->failure_time && port->up_time >= silence->failure_time));
}

static bool judge_ports(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_peer *peer = silence->peer;

    if (was_down(silence, silence->port))
        return say(verdict, SNAPSHOT_CAUSE_PORT_DOWN,
                   "our own port is down (%s); check its cable and its interface",
                   silence->port->device);
    return is_found(silence) && was_down(silence, &peer->port) &&
           say(verdict, SNAPSHOT_CAUSE_PEER_PORT_DOWN,
               "the peer's port is down (%s of process %d); check its cable and its interface",
               peer->port.device, peer->pid);
}

static bool judge_absence(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_peer *peer = silence->peer;
    const char *host = peer->local ? "this" : "that";

    /* On an adapter, a peer that is not traced is absent too. */
    if (is_found(silence) || silence->writer != SNAPSHOT_BY_DEVICE ||
        !(silence->evidence.peer_gone || silence->peer->sight == SNAPSHOT_ABSENT))
        return false;
    if (peer->connected_to_us.number)
        return say(verdict, SNAPSHOT_CAUSE_PEER_GONE,
                   "that QP is gone, or never was, and another QP, 0x%06x of process %d, is "
                   "connected to ours; make that our dest_qp_num",
                   peer->connected_to_us.number, peer->connected_to_us.pid);
    if (silence->evidence.answered)
        return say(verdict, SNAPSHOT_CAUSE_PEER_GONE,
                   "that QP is gone: its process has ended, or has destroyed it; look there for "
                   "the reason");
    return say(verdict, SNAPSHOT_CAUSE_PEER_GONE,
               "that QP is gone, or never was: no process on %s host has a QP of that number; "
               "check that the peer still runs, and our dest_qp_num",
               host);
}

static bool judge_readiness(const struct snapshot_silence *silence,
                            struct snapshot_verdict *verdict)
{
    const struct snapshot_peer *peer = silence->peer;

    if (peer->qp.state < IBV_QPS_RTR && is_in_time(silence, peer->qp.state_time))
        return say(
            verdict, SNAPSHOT_CAUSE_PEER_NOT_READY,
            "that QP is in %s, not yet in RTR; process %d must move it to RTR before we send",
            util_qp_state_name(peer->qp.state), peer->pid);
    return !is_in_time(silence, peer->qp.ready_time) &&
           say(verdict, SNAPSHOT_CAUSE_PEER_NOT_READY,
               "that QP was not yet in RTR; process %d must move it to RTR before we send",
               peer->pid);
}

static bool is_known(const struct in6_addr *address)
{
    return !IN6_IS_ADDR_UNSPECIFIED(address);
}

static bool differ(const struct in6_addr *a, const struct in6_addr *b)
{
    return is_known(a) && is_known(b) && !util_address_equal(a, b);
}

static bool judge_gids(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_path *ours = &silence->qp->path, *theirs = &silence->peer->qp.path;

    /* A LID leads to a port, whichever of its addresses the other end uses. */
    if (ours->dlid || theirs->dlid)
        return false;
    if (differ(&theirs->peer, &ours->local))
        return say(verdict, SNAPSHOT_CAUSE_WRONG_GID,
                   "that QP is connected to another GID: its dgid is %s, and we send from %s; give "
                   "process %d the GID of our sgid_index %u",
                   util_address_text(&theirs->peer).text, util_address_text(&ours->local).text,
                   silence->peer->pid, ours->sgid_index);
    if (differ(&ours->peer, &theirs->local))
        return say(verdict, SNAPSHOT_CAUSE_WRONG_GID,
                   "we are connected to another GID than that QP's, which is %s (sgid_index %u in "
                   "process %d); make that our dgid",
                   util_address_text(&theirs->local).text, theirs->sgid_index, silence->peer->pid);
    return ours->roce_v1 != theirs->roce_v1 &&
           say(verdict, SNAPSHOT_CAUSE_WRONG_GID,
               "our GID (sgid_index %u) is RoCE v%d, and that QP's (sgid_index %u) is RoCE v%d; "
               "both ends must choose alike",
               ours->sgid_index, ours->roce_v1 ? 1 : 2, theirs->sgid_index,
               theirs->roce_v1 ? 1 : 2);
}

static bool judge_connection(const struct snapshot_silence *silence,
                             struct snapshot_verdict *verdict)
{
    const struct snapshot_qp *ours = silence->qp, *theirs = &silence->peer->qp;
    unsigned needed = ours->type == IBV_QPT_XRC_SEND   ? IBV_QPT_XRC_RECV
                      : ours->type == IBV_QPT_XRC_RECV ? IBV_QPT_XRC_SEND
                                                       : ours->type;

    if (theirs->type != needed)
        return say(verdict, SNAPSHOT_CAUSE_WRONG_TYPE,
                   "that QP's type is %s, and must be %s; check our dest_qp_num",
                   util_qp_type_name(theirs->type), util_qp_type_name(needed));
    if (!theirs->path.peer_qp)
        return false;
    if (theirs->path.peer_qp != ours->number)
        return say(verdict, SNAPSHOT_CAUSE_WRONG_QP,
                   "that QP is connected to another QP, 0x%06x; its dest_qp_num in process %d must "
                   "be 0x%06x, or ours is wrong",
                   theirs->path.peer_qp, silence->peer->pid, ours->number);
    return judge_gids(silence, verdict) ||
           (ours->state >= IBV_QPS_RTS && ours->type != IBV_QPT_XRC_RECV &&
            ours->type != IBV_QPT_UC && theirs->path.rq_psn != ours->path.sq_psn &&
            say(verdict, SNAPSHOT_CAUSE_WRONG_PSN,
                "it expects PSN %u, and we began at %u; its rq_psn must be our sq_psn",
                theirs->path.rq_psn, ours->path.sq_psn));
}

static bool judge_error(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_peer *peer = silence->peer;
    const struct snapshot_failure *failure = &peer->qp.failure;

    /* A peer whose own retries ran out while ours were under way has met the same cause. */
    if (peer->qp.state != IBV_QPS_ERR || !is_in_time(silence, peer->qp.state_time) ||
        (failure->status == IBV_WC_RETRY_EXC_ERR && silence->request.time &&
         failure->time > silence->request.time))
        return false;
    return say(verdict, SNAPSHOT_CAUSE_PEER_IN_ERROR,
               "that QP is in the error state (ERR), %s%s; look at process %d",
               failure->time ? "after a failure of its own: "
                             : "since it was disconnected or moved there",
               !failure->time    ? ""
               : failure->status ? util_wc_status_name(failure->status)
                                 : util_event_name(failure->event),
               peer->pid);
}

/*
 * A process that is stopped sends no message. An adapter still answers requests for it, but
 * Verbena's device is part of the process.
 */
static bool judge_stop(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    bool awaits_message = !silence->request.time && !silence->failure_time;

    return silence->peer->stopped && (silence->writer == SNAPSHOT_BY_DEVICE || awaits_message) &&
           silence->peer->qp.state != IBV_QPS_ERR &&
           say(verdict, SNAPSHOT_CAUSE_PEER_STOPPED,
               "its process, %d, is stopped; continue it with kill -CONT, or in its debugger",
               silence->peer->pid);
}

static bool judge_evidence(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_evidence *evidence = &silence->evidence;

    if (evidence->psn_differs)
        return say(verdict, SNAPSHOT_CAUSE_WRONG_PSN,
                   "it expects PSN %u; its rq_psn must be our sq_psn", evidence->peer_psn);
    return !evidence->answered && evidence->v1_off_link &&
           say(verdict, SNAPSHOT_CAUSE_WRONG_GID,
               "sgid_index %u is RoCE v1, which crosses no router and reaches only a peer that "
               "uses "
               "RoCE v1 too; use sgid_index %d at both ends",
               silence->qp->path.sgid_index, evidence->routable_sgid);
}

static uint32_t packet_size(const struct snapshot_silence *silence)
{
    return UTIL_MIN(silence->request.length, silence->qp->path.mtu);
}

/* A path MTU is a power of two, so a link may carry a packet of nearly twice its own. */
static bool exceeds(const struct snapshot_silence *silence, uint32_t mtu)
{
    return mtu && packet_size(silence) > mtu &&
           (packet_size(silence) >= 2 * mtu ||
            silence->evidence.probes == SNAPSHOT_PROBES_ANSWERED);
}

static bool judge_size(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_evidence *evidence = &silence->evidence;
    uint32_t ours = evidence->route_mtu ?: silence->port->mtu, theirs = silence->peer->port.mtu;
    bool here = exceeds(silence, ours);

    if (evidence->probes == SNAPSHOT_PROBES_LOST)
        return false;
    if (!silence->peer->local && (here || exceeds(silence, theirs)))
        return say(verdict, SNAPSHOT_CAUSE_LARGE_PACKETS,
                   "only large packets are lost: these carry %u bytes, and %s takes a path MTU of "
                   "%u; lower path_mtu at both ends, or raise that link's MTU",
                   packet_size(silence), here ? "our own link or route" : "the peer's link",
                   here ? ours : theirs);
    return evidence->probes == SNAPSHOT_PROBES_ANSWERED && !silence->port->lossy &&
           !silence->peer->port.lossy &&
           say(verdict, SNAPSHOT_CAUSE_LARGE_PACKETS,
               "only large packets are lost: it answers small ones, but none that carries %u "
               "bytes, so a hop on the way has too small an MTU; lower path_mtu at both ends, or "
               "raise that hop's MTU",
               packet_size(silence));
}

static void judge_loss(const struct snapshot_silence *silence, struct snapshot_verdict *verdict)
{
    const struct snapshot_peer *peer = silence->peer;
    const char *sizes = silence->evidence.probes == SNAPSHOT_PROBES_LOST ? ", small ones too"
                        : packet_size(silence) > ETHERNET_PATH_MTU && !peer->local
                            ? " (these need a link MTU above 1500)"
                            : "";

    if (peer->qp.drop.reason == SNAPSHOT_DROP_DUPLICATE &&
        peer->qp.drop.time > silence->request.time)
        say(verdict, SNAPSHOT_CAUSE_ANSWERS_LOST,
            "it gets our packets, and its answers are lost on the way back; check %s",
            peer->port.lossy ? "the faults that are injected there" : "its route and our firewall");
    else if (silence->port->lossy || peer->port.lossy)
        say(verdict, SNAPSHOT_CAUSE_LOST,
            "packets are lost on the way, as the faults injected at %s end ask",
            silence->port->lossy ? "this" : "that");
    else if (is_found(silence))
        say(verdict, SNAPSHOT_CAUSE_LOST,
            "both ends are set up alike, so packets are lost on the way%s; check the routes, the "
            "switches and the firewalls, with 'verbena ping'",
            sizes);
    else if (peer->sight == SNAPSHOT_ABSENT)
        say(verdict, SNAPSHOT_CAUSE_UNKNOWN,
            "no traced process on its host has that QP, so it is gone, or its process is not "
            "traced; 'rdma resource show qp' tells which");
    else if (silence->evidence.answered)
        say(verdict, SNAPSHOT_CAUSE_UNKNOWN,
            "it answered earlier, so it has since ended or failed, or packets are lost%s; ask "
            "'verbena why' on its host",
            sizes);
    else
        say(verdict, SNAPSHOT_CAUSE_UNKNOWN,
            "it has never answered, and cannot be seen from here; check that it exists, is in RTR "
            "or RTS, names this QP and %s as its peer, and that packets get through%s",
            util_address_text(&silence->qp->path.local).text, sizes);
}

void snapshot_judge_silence(const struct snapshot_silence *silence,
                            struct snapshot_verdict *verdict)
{
    if (judge_ports(silence, verdict) || judge_absence(silence, verdict) ||
        (is_found(silence) &&
         (judge_readiness(silence, verdict) || judge_connection(silence, verdict) ||
          judge_error(silence, verdict) || judge_stop(silence, verdict))) ||
        judge_evidence(silence, verdict) || judge_size(silence, verdict))
        return;
    judge_loss(silence, verdict);
}
