/* What is printed at once when a QP fails. */
#include <inttypes.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "watch/trace/internal.h"

enum {
    WHOLE_STORIES = 4,
    HEADLINES = 16,
};

static const char *const meanings[] = {
    [IBV_WC_LOC_LEN_ERR] = "The message is longer than the receive, or than the port allows.",
    [IBV_WC_LOC_QP_OP_ERR] = "The request does not suit this QP.",
    [IBV_WC_LOC_PROT_ERR] = "Its buffer is outside its lkey's region, or that lacks the access.",
    [IBV_WC_REM_INV_REQ_ERR] =
        "The peer has too short a receive, forbids it, or allows fewer Reads.",
    [IBV_WC_REM_ACCESS_ERR] = "The peer has no region with that rkey, range and access.",
    [IBV_WC_REM_OP_ERR] = "The peer failed on its own side, as when its receive has a bad lkey.",
    [IBV_WC_RETRY_EXC_ERR] = "No answer: the peer's QP is gone or not ready, or packets are lost.",
    [IBV_WC_RNR_RETRY_EXC_ERR] =
        "The peer had no receive posted, for longer than rnr_retry allows.",
};

static void print_path(FILE *out, const struct journal_qp_info *qp)
{
    const struct ibv_qp_attr *attributes = &qp->attributes;
    const struct ibv_ah_attr *path = &attributes->ah_attr;

    fprintf(out, "  path      port %u", attributes->port_num);
    if (path->is_global)
        fprintf(out, ", GID %u (%s), traffic class %u, hop limit %u", path->grh.sgid_index,
                util_address_text(&qp->local).text, path->grh.traffic_class, path->grh.hop_limit);
    fprintf(out, ", SL %u, MTU %u, sq_psn 0x%06x, rq_psn 0x%06x\n", path->sl,
            journal_mtu(attributes->path_mtu), attributes->sq_psn, attributes->rq_psn);
}

static void print_retries(FILE *out, const struct ibv_qp_attr *attributes)
{
    uint64_t timeout = UINT64_C(4096) << (attributes->timeout & 31);

    fprintf(out, "  retries   timeout %u (%s), retry_cnt %u, rnr_retry %u%s, min_rnr_timer %u\n",
            attributes->timeout, attributes->timeout ? util_duration_text(timeout).text : "none",
            attributes->retry_cnt, attributes->rnr_retry,
            attributes->rnr_retry == 7 ? " (endless)" : "", attributes->min_rnr_timer);
}

static void print_attributes(FILE *out, const struct journal_qp_info *qp)
{
    const struct ibv_qp_attr *attributes = &qp->attributes;
    bool reliable = qp->type != IBV_QPT_UD && qp->type != IBV_QPT_UC;
    unsigned access = attributes->qp_access_flags;

    fprintf(out, "  %s\n", trace_qp_text(qp).text);
    if (qp->iwarp)
        fprintf(out, "  path      iWARP from %s\n",
                util_endpoint_text(&qp->local, qp->local_port).text);
    else if (qp->type == IBV_QPT_UD)
        fprintf(out, "  path      port %u, Q_Key 0x%x\n", attributes->port_num, attributes->qkey);
    else
        print_path(out, qp);
    if (reliable && !qp->iwarp)
        print_retries(out, attributes);
    fprintf(out, "  limits    %u sends, %s, %u bytes inline", attributes->cap.max_send_wr,
            qp->has_srq ? "an SRQ" : trace_format("%u receives", attributes->cap.max_recv_wr).text,
            attributes->cap.max_inline_data);
    if (reliable)
        fprintf(out, ", max_rd_atomic %u, max_dest_rd_atomic %u", attributes->max_rd_atomic,
                attributes->max_dest_rd_atomic);
    fputc('\n', out);
    if (qp->type != IBV_QPT_UD && !qp->iwarp)
        fprintf(out, "  peer may  Send%s%s%s\n", access & IBV_ACCESS_REMOTE_WRITE ? ", Write" : "",
                access & IBV_ACCESS_REMOTE_READ ? ", Read" : "",
                access & IBV_ACCESS_REMOTE_ATOMIC ? ", use atomics" : "");
}

static void print_request(FILE *out, const struct journal_request *request, bool receive,
                          uint64_t now)
{
    uint64_t age = now - UTIL_MIN(request->posted, now);

    fprintf(out, "    %8s  wr_id 0x%" PRIx64 ": %s of %u bytes",
            request->posted ? trace_format("-%s", util_duration_text(age).text).text : "",
            request->wr_id, trace_request_name(request, receive), request->length);
    if (trace_has_remote_address(request, receive))
        fprintf(out, " at 0x%" PRIx64 ", rkey 0x%x", request->remote_address, request->rkey);
    if (!receive)
        fprintf(out, ", %s", trace_flags_text(request).text);
    fprintf(out, ": %s\n", trace_status_name(request->status));
}

static void print_requests(FILE *out, const struct journal_failure *failure)
{
    const struct journal_request *failed = &failure->requests[failure->count - 1];

    fprintf(out, "  last requests, by when they were posted%s:\n",
            failure->count == 1 ? " (this was the queue's first)" : "");
    for (const struct journal_request *request = failure->requests; request <= failed; request++)
        print_request(out, request, failure->receive, failed->completed);
    if (failure->outstanding)
        fprintf(out, "              and %u more behind it\n", failure->outstanding);
    if (failed->in_doubt)
        fputs("  A later request has the same wr_id, and may be the one that failed.\n", out);
    if (failed->status < UTIL_COUNT(meanings) && meanings[failed->status])
        fprintf(out, "  %s\n", meanings[failed->status]);
}

static struct trace_text what_failed(const struct journal_failure *failure)
{
    if (!failure->count)
        return trace_format("asynchronous error: %s", util_event_name(failure->event));
    const struct journal_request *failed = &failure->requests[failure->count - 1];

    return trace_format(
        "%s failed: %s (status %u%s)", trace_request_name(failed, failure->receive),
        trace_status_name(failed->status), failed->status,
        failed->vendor_error ? trace_format(", vendor error 0x%x", failed->vendor_error).text : "");
}

void trace_tell_failure(struct trace *trace, const struct trace_process *process,
                        const struct journal_failure *failure)
{
    FILE *out = trace->options.lines;

    if (++trace->failures > HEADLINES)
        return;
    fprintf(out, "verbena: %s: %s: %s\n", trace_process_text(trace, process).text,
            trace->failures <= WHOLE_STORIES ? trace_format("QP 0x%06x", failure->qp.number).text
                                             : trace_qp_text(&failure->qp).text,
            what_failed(failure).text);
    if (trace->failures <= WHOLE_STORIES) {
        print_attributes(out, &failure->qp);
        if (failure->count)
            print_requests(out, failure);
    }
    if (trace->failures == HEADLINES)
        fputs("verbena: further failures are only counted, for the summary\n", out);
    fflush(out);
}
