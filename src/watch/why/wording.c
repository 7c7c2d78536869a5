#include "common/util/text.h"
#include "watch/why/internal.h"

#define NAME_IN(table, index) ((index) < UTIL_COUNT(table) ? (table)[index] : "unknown")

struct why_text why_text(const char *format, ...)
{
    struct why_text out;

    UTIL_FORMAT(out.text, format);
    return out;
}

struct why_text why_peer_text(const struct why_qp *qp)
{
    const struct snapshot_path *path = &qp->now->path;
    struct why_text who =
        qp->peer.number ? why_text("QP 0x%06x", qp->peer.number) : why_text("its peer");

    if (!IN6_IS_ADDR_UNSPECIFIED(&path->peer))
        return why_text("%s at %s", who.text, util_address_text(&path->peer).text);
    return path->dlid ? why_text("%s at LID 0x%04x", who.text, path->dlid) : who;
}

struct why_text why_request_text(unsigned opcode, uint64_t wr_id, uint32_t length)
{
    /* A large wr_id is mostly a pointer, which debuggers show in hexadecimal. */
    struct why_text id =
        wr_id > UINT32_MAX ? why_text("0x%" PRIx64, wr_id) : why_text("%" PRIu64, wr_id);

    return why_text("%s %s (%u byte%s)", util_opcode_name(opcode), id.text, length,
                    why_plural(length));
}

const char *why_arming_name(unsigned arming)
{
    static const char *const names[] = {"no", "solicited", "yes"};

    return NAME_IN(names, arming);
}

const char *why_channel_type_name(unsigned type)
{
    static const char *const names[] = {"completion", "asynchronous", "cm"};

    return NAME_IN(names, type);
}

const char *why_cm_state_name(unsigned state)
{
    static const char *const names[] = {"idle",      "resolved", "listening", "connecting",
                                        "requested", "accepted", "connected", "closed"};

    return NAME_IN(names, state);
}

const char *why_cm_event_name(unsigned event)
{
    static const char *const names[] = {
        "ADDR_RESOLVED",   "ADDR_ERROR",       "ROUTE_RESOLVED", "ROUTE_ERROR",
        "CONNECT_REQUEST", "CONNECT_RESPONSE", "CONNECT_ERROR",  "UNREACHABLE",
        "REJECTED",        "ESTABLISHED",      "DISCONNECTED",   "DEVICE_REMOVAL",
        "MULTICAST_JOIN",  "MULTICAST_ERROR",  "ADDR_CHANGE",    "TIMEWAIT_EXIT"};

    return NAME_IN(names, event);
}

char *why_finding_text(const struct why_finding *finding)
{
    unsigned more = finding->count - 1;
    const char *object = finding->qp ? " QP" : finding->cq ? " CQ" : "";
    char *text;

    if (asprintf(&text, "%s%s", finding->text,
                 more ? why_text(" The same goes for %u more%s%s.", more, object,
                                 object[0] ? why_plural(more) : "")
                            .text
                      : "") < 0)
        text = NULL;
    return util_need(text);
}

/* MPI connects each process to itself too, which leads nowhere. */
static int interest_of_peer(const struct why_process *process, const struct why_qp *qp)
{
    return qp->peer.pid == process->pid ? 0 : !qp->peer.pid ? 1 : qp->peer.stopped ? 3 : 2;
}

/* The QP that best shows what an idle process waits for, or NULL. */
static const struct why_qp *receiver_of(const struct why_process *process)
{
    const struct why_qp *found = NULL;

    why_for_each (qp, process, qp) {
        if (qp->now->state >= IBV_QPS_RTR && qp->now->state != IBV_QPS_ERR &&
            snapshot_receives(qp->rq) &&
            (!found || interest_of_peer(process, qp) > interest_of_peer(process, found)))
            found = qp;
    }
    return found;
}

static struct why_text waits_to_receive(const struct why_process *process, const struct why_qp *qp)
{
    const struct snapshot_sq *sq = &qp->now->sq;
    struct why_text peer = {""};

    if (qp->peer.stopped)
        peer = why_text(", whose process %d is stopped", qp->peer.pid);
    else if (why_awaits_reply(process, qp))
        peer = why_text(", whose process %d has taken its request and is at work", qp->peer.pid);
    else if (qp->peer.idle)
        peer =
            why_text(", which sends nothing; if that is wrong, ask 'verbena why %d'", qp->peer.pid);
    return why_text("is ready for a message%s%s%s%s", qp->now->type == IBV_QPT_UD ? "" : " from ",
                    qp->now->type == IBV_QPT_UD ? "" : why_peer_text(qp).text, peer.text,
                    sq->posted != sq->freed && !qp->signalled
                        ? ". Its last send requests are not signalled, and give no completion"
                        : "");
}

static struct why_text activity_of(const struct why_process *process)
{
    const struct why_qp *receiver = receiver_of(process);

    if (!process->view.memory)
        return why_text("has not opened an RDMA device");
    if (process->busy)
        return why_text("is busy, and its requests complete");
    why_for_each (qp, process, qp) {
        if (qp->now->unseen_posts)
            return why_text("posts through a vendor's own interface, which cannot be seen");
        if (qp->oldest_signalled != qp->now->sq.posted)
            return why_text("has requests under way");
    }
    why_for_each (cq, process, cq) {
        if (why_is_device(process) && cq->held > cq->sends_held)
            return why_text("has yet to poll %u completion%s of CQ %u", cq->held,
                            why_plural(cq->held), cq->now->number);
    }
    if (receiver)
        return waits_to_receive(process, receiver);
    if (process->listener)
        return why_text(
            "listens on %s",
            util_endpoint_text(&process->listener->local, process->listener->local_port).text);
    return why_text("waits for no RDMA request");
}

struct why_text why_all_is_well(const struct why_report *report)
{
    const struct why_process *telling = report->processes;

    for (size_t i = 1; i < report->count; i++) {
        const struct why_process *process = &report->processes[i];

        if (!telling->stopped && (process->stopped || (process->busy && !telling->busy)))
            telling = process;
    }
    return why_text("Nothing is seen to be stuck: process %d %s%s.", telling->pid,
                    telling->stopped ? "is stopped, and " : "", activity_of(telling).text);
}
