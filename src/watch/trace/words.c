/* The names and phrases that all of a trace's outputs use. */
#include <string.h>

#include "common/util/endpoint.h"
#include "common/util/names.h"
#include "common/util/text.h"
#include "watch/trace/internal.h"

struct trace_text trace_format(const char *format, ...)
{
    struct trace_text out;

    UTIL_FORMAT(out.text, format);
    return out;
}

struct trace_text trace_printable(const char *text)
{
    struct trace_text out;

    util_text_printable(out.text, sizeof(out.text), text, strlen(text));
    return out;
}

const char *trace_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

const char *trace_operation_name(enum journal_operation operation)
{
    static const char *const names[JOURNAL_OPERATIONS] = {
        "Send", "Write", "Read", "Atomic", "Other", "Receive", "Write received"};

    return names[operation];
}

const char *trace_request_name(const struct journal_request *request, bool receive)
{
    static const char *const names[] = {
        [IBV_WR_RDMA_WRITE_WITH_IMM] = "Write with immediate",
        [IBV_WR_SEND_WITH_IMM] = "Send with immediate",
        [IBV_WR_ATOMIC_CMP_AND_SWP] = "Compare and swap",
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = "Fetch and add",
        [IBV_WR_LOCAL_INV] = "Invalidate",
        [IBV_WR_BIND_MW] = "Bind",
        [IBV_WR_SEND_WITH_INV] = "Send with invalidate",
    };

    if (receive)
        return trace_operation_name(request->status ? JOURNAL_RECEIVE
                                                    : journal_receive_operation(request->opcode));
    if (request->opcode < UTIL_COUNT(names) && names[request->opcode])
        return names[request->opcode];
    return trace_operation_name(journal_send_operation(request->opcode));
}

const char *trace_status_name(unsigned status)
{
    if (status == JOURNAL_UNFINISHED)
        return "not seen to complete";
    return status == IBV_WC_WR_FLUSH_ERR ? "flushed" : util_wc_status_name(status);
}

struct trace_text trace_flags_text(const struct journal_request *request)
{
    unsigned flags = request->flags;

    return trace_format("%s%s%s%s", flags & IBV_SEND_SIGNALED ? "signalled" : "unsignalled",
                        flags & IBV_SEND_INLINE ? ", inline" : "",
                        flags & IBV_SEND_FENCE ? ", fenced" : "",
                        flags & IBV_SEND_SOLICITED ? ", solicited" : "");
}

bool trace_has_remote_address(const struct journal_request *request, bool receive)
{
    enum journal_operation operation = journal_send_operation(request->opcode);

    return !receive && operation != JOURNAL_SEND && operation != JOURNAL_OTHER;
}

struct trace_text trace_process_text(const struct trace *trace, const struct trace_process *process)
{
    return trace_format("%s (pid %u%s%s)", process->command, process->pid,
                        trace->other_hosts ? " on " : "", trace->other_hosts ? process->host : "");
}

struct trace_text trace_peer_host(const struct journal_qp_info *info)
{
    if (!IN6_IS_ADDR_UNSPECIFIED(&info->peer))
        return trace_format("%s", util_address_text(&info->peer).text);
    if (!info->iwarp && info->attributes.ah_attr.dlid)
        return trace_format("LID %u", info->attributes.ah_attr.dlid);
    return (struct trace_text){""};
}

uint32_t trace_peer_qp(const struct journal_qp_info *info)
{
    return info->iwarp || info->type == IBV_QPT_UD ? 0 : info->attributes.dest_qp_num;
}

struct trace_text trace_qp_text(const struct journal_qp_info *info)
{
    struct trace_text peer =
        info->peer_port ? trace_format("%s", util_endpoint_text(&info->peer, info->peer_port).text)
                        : trace_peer_host(info);

    if (peer.text[0] && trace_peer_qp(info))
        peer = trace_format("QP 0x%06x at %s", trace_peer_qp(info), peer.text);
    return trace_format("QP 0x%06x (%s) on %s%s%s", info->number, util_qp_type_name(info->type),
                        trace_printable(info->device).text, peer.text[0] ? " to " : "", peer.text);
}
