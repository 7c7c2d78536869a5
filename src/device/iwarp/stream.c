/* A stream's life: its start, its completions and its ends. */
#include "device/iwarp/stream.h"

#include <stdlib.h>
#include <string.h>

#include "common/counters/counters.h"
#include "common/util/sys.h"

enum {
    /* A Terminate's layer and error type. */
    RDMAP_PROTECTION = VERBENA_TERM_RDMAP_PROTECTION >> 8,
    RDMAP_OPERATION = VERBENA_TERM_RDMAP_OPERATION >> 8,
    DDP_TAGGED = VERBENA_TERM_DDP_INVALID_STAG >> 8,
    DDP_UNTAGGED = VERBENA_TERM_DDP_INVALID_QUEUE >> 8,
};

int iwarp_stream_start(struct iwarp_stream *stream, struct verbs_qp *qp,
                       const struct iwarp_terms *terms, uint32_t max_payload)
{
    UTIL_KEEP_ERRNO;

    *stream = (struct iwarp_stream){
        .device = qp->device,
        .engine = qp->engine,
        .qp = qp,
        .terms = *terms,
        .max_payload = max_payload,
        .outer_headers = iwarp_outer_headers(&qp->path.destination),
        .out = {.next = verbs_sq_head(qp),
                .sent = verbs_sq_head(qp),
                .rtr_due = terms->initiator ? terms->rtr : IWARP_RTR_NONE},
        .resources = malloc(UTIL_MAX(terms->ird, 1) * sizeof(*stream->resources)),
        .terminate.event = VERBS_NO_EVENT,
    };
    return stream->resources ? 0 : -ENOMEM;
}

void iwarp_stream_detach(struct iwarp_stream *stream)
{
    stream->qp = NULL;
    if (stream->state == IWARP_RUNNING)
        stream->state = IWARP_ENDED;
    free(stream->resources);
    stream->resources = NULL;
    stream->resource_count = 0;
    stream->in.needs_receive = false;
}

void iwarp_stream_sent(struct iwarp_stream *stream, uint32_t next)
{
    struct verbs_qp *qp = stream->qp;

    /* An answer may have shown already that more has left. */
    if ((int32_t)(next - stream->out.sent) > 0)
        stream->out.sent = next;
    while (stream->qp && verbs_sq_head(qp) != stream->out.sent &&
           !verbs_wqe_is_rd_atomic(verbs_sq_at(qp, verbs_sq_head(qp))))
        verbs_sq_done(qp, IBV_WC_SUCCESS);
    if (UTIL_UNLIKELY(stream->out.failure) && stream->qp && verbs_sq_head(qp) == stream->out.next) {
        iwarp_stream_refuse(stream, VERBENA_TERM_RDMAP_CATASTROPHIC, NULL, 0);
        verbs_sq_done(qp, stream->out.failure);
    }
}

static bool is_access_error(uint16_t error)
{
    return error >> 8 == RDMAP_PROTECTION ||
           (error >> 8 == DDP_TAGGED && error != VERBENA_TERM_DDP_TAGGED_VERSION);
}

static bool is_invalid_request(uint16_t error)
{
    return error >> 8 == RDMAP_OPERATION || error >> 8 == DDP_UNTAGGED ||
           error == VERBENA_TERM_DDP_TAGGED_VERSION;
}

static enum ibv_event_type event_for(uint16_t error)
{
    if (is_access_error(error))
        return IBV_EVENT_QP_ACCESS_ERR;
    return is_invalid_request(error) ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_FATAL;
}

/* RFC 5040, figure 10, says which headers go back. */
static void quote(struct iwarp_stream *stream, const uint8_t *ulpdu, size_t length)
{
    struct verbena_ddp segment;

    verbena_ddp_parse(&segment, ulpdu, length, length);
    memcpy(stream->terminate.quoted, ulpdu, UTIL_MIN(length, sizeof(stream->terminate.quoted)));
    stream->terminate.segment_length = (uint16_t)length;
    stream->terminate.has_ddp = segment.header_length > 0;
    stream->terminate.has_rdmap = stream->terminate.error >> 8 == RDMAP_PROTECTION &&
                                  segment.opcode == VERBENA_RDMAP_READ_REQUEST &&
                                  segment.header_length == sizeof(stream->terminate.quoted);
}

void iwarp_stream_refuse(struct iwarp_stream *stream, uint16_t error, const uint8_t *ulpdu,
                         size_t length)
{
    if (stream->state != IWARP_RUNNING)
        return;
    stream->state = IWARP_REFUSING;
    stream->in.needs_receive = false;
    stream->terminate.error = error;
    stream->terminate.event = event_for(error);
    if (ulpdu)
        quote(stream, ulpdu, length);
    VERBS_COUNT(stream->qp, naks_sent, 1);
    VERBS_COUNT(stream->qp, remote_access_errors, is_access_error(error));
    VERBS_COUNT(stream->qp, invalid_requests,
                is_invalid_request(error) && error != VERBENA_TERM_DDP_NO_BUFFER);
}

void iwarp_stream_refuse_access(struct iwarp_stream *stream, enum verbs_refusal refusal,
                                const uint8_t *ulpdu, size_t length)
{
    /* DDP checks where a tagged segment goes; RDMAP checks rights, and keys inside its headers. */
    static const struct {
        uint16_t tagged, untagged;
    } errors[] = {
        [VERBS_NO_SUCH_KEY] = {VERBENA_TERM_DDP_INVALID_STAG, VERBENA_TERM_RDMAP_INVALID_STAG},
        [VERBS_FOREIGN_KEY] = {VERBENA_TERM_DDP_STAG_STREAM, VERBENA_TERM_RDMAP_STAG_STREAM},
        [VERBS_KEY_LACKS_RIGHT] = {VERBENA_TERM_RDMAP_ACCESS, VERBENA_TERM_RDMAP_ACCESS},
        [VERBS_OUT_OF_BOUNDS] = {VERBENA_TERM_DDP_BOUNDS, VERBENA_TERM_RDMAP_BOUNDS},
        [VERBS_ADDRESS_WRAPS] = {VERBENA_TERM_DDP_OFFSET_WRAP, VERBENA_TERM_RDMAP_OFFSET_WRAP},
        [VERBS_MEMORY_GONE] = {VERBENA_TERM_RDMAP_PROTECTION, VERBENA_TERM_RDMAP_PROTECTION},
        [VERBS_NOT_INVALIDATABLE] = {0, VERBENA_TERM_RDMAP_CANNOT_INVALIDATE},
        [VERBS_QP_LACKS_RIGHT] = {VERBENA_TERM_RDMAP_ACCESS, VERBENA_TERM_RDMAP_ACCESS},
        [VERBS_MISALIGNED] = {0, VERBENA_TERM_RDMAP_STREAM_FAILED},
    };
    struct verbena_ddp segment;

    verbena_ddp_parse(&segment, ulpdu, length, length);
    iwarp_stream_refuse(stream, segment.tagged ? errors[refusal].tagged : errors[refusal].untagged,
                        ulpdu, length);
}

/* Whether a Terminate is about the oldest request. Mostly that has completed long before. */
static bool blames_oldest(const struct iwarp_stream *stream, const uint8_t *header)
{
    const struct verbs_qp *qp = stream->qp;
    struct verbena_ddp quoted;

    if (verbs_sq_head(qp) == stream->out.next && !(stream->out.offset && !stream->out.responding))
        return false;

    const struct verbs_wqe *wqe = verbs_sq_at(qp, verbs_sq_head(qp));

    if (!header)
        return verbs_wqe_is_rd_atomic(wqe);
    /* The T bit says how long the quotation is. */
    verbena_ddp_parse(&quoted, header, VERBENA_DDP_TAGGED_SIZE, UINT16_MAX);
    if (quoted.tagged)
        return quoted.opcode == VERBENA_RDMAP_WRITE && !verbs_wqe_is_rd_atomic(wqe) &&
               quoted.stag == wqe->rkey && quoted.offset - wqe->remote_addr < wqe->length;
    verbena_ddp_parse(&quoted, header, VERBENA_DDP_UNTAGGED_SIZE, UINT16_MAX);
    if (!verbs_wqe_is_rd_atomic(wqe))
        return quoted.queue == VERBENA_DDP_QUEUE_SEND && wqe->msn && quoted.msn == wqe->msn;
    /* siw's quotation is not exact, so it is enough that it names no later request. */
    return quoted.queue == VERBENA_DDP_QUEUE_REQUEST &&
           quoted.msn - wqe->msn - 1 >= stream->out.rd_atomics - 1;
}

static enum ibv_wc_status status_for(uint16_t error)
{
    if (is_access_error(error))
        return IBV_WC_REM_ACCESS_ERR;
    return is_invalid_request(error) ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static const char *hint_for(uint16_t error)
{
    switch (error) {
    case VERBENA_TERM_DDP_NO_BUFFER:
        return "; iWARP does not retry, so the peer must post a receive before we send";
    case VERBENA_TERM_RDMAP_OPCODE:
        return "; it may lack RFC 7306's atomics and immediate data, as siw does";
    default:
        return "";
    }
}

/* The peer's Terminate quotes a message that found no buffer. */
static void notice_no_buffer(const struct iwarp_stream *stream, const uint8_t *header)
{
    struct verbs_qp *qp = stream->qp;
    struct verbena_ddp quoted;

    verbena_ddp_parse(&quoted, header, VERBENA_DDP_TAGGED_SIZE, UINT16_MAX);
    if (quoted.tagged)
        return;
    verbena_ddp_parse(&quoted, header, VERBENA_DDP_UNTAGGED_SIZE, UINT16_MAX);

    const struct verbs_wqe *wqe =
        blames_oldest(stream, header) ? verbs_sq_at(qp, verbs_sq_head(qp)) : NULL;

    if (quoted.queue == VERBENA_DDP_QUEUE_SEND) {
        qp->shown->delivery.rnr_time = engine_now(qp->engine);
        verbs_notice(qp, wqe, NOTICE_PEER_HAS_NO_RECEIVE,
                     "message %u found no receive posted, so the peer has ended the connection",
                     quoted.msn);
    } else if (quoted.queue == VERBENA_DDP_QUEUE_REQUEST) {
        verbs_notice(qp, wqe, NOTICE_TOO_MANY_READS,
                     "%u Reads and atomics were under way, and the peer has ended the connection "
                     "for want of responder_resources",
                     stream->out.rd_atomics);
    }
}

void iwarp_stream_terminated(struct iwarp_stream *stream, const uint8_t *ulpdu, size_t length)
{
    struct verbs_qp *qp = stream->qp;
    struct verbena_ddp segment;

    length = UTIL_MIN(length, VERBENA_DDP_HEADERS_MAX);
    verbena_ddp_parse(&segment, ulpdu, length, length);

    uint16_t error = segment.terminate.error;
    const char *name = verbena_terminate_name(error);

    stream->state = IWARP_ENDED;
    stream->terminate.event = event_for(error);
    VERBS_COUNT(qp, naks_received, 1);
    if (error == VERBENA_TERM_DDP_NO_BUFFER && segment.terminate.ddp_header)
        notice_no_buffer(stream, segment.terminate.ddp_header);
    if (!blames_oldest(stream, segment.terminate.ddp_header)) {
        verbs_qp_explain(qp, "the peer terminated the connection with error 0x%04x (%s)%s", error,
                         name, hint_for(error));
        return;
    }

    struct verbs_wqe *wqe = verbs_sq_at(qp, verbs_sq_head(qp));

    verbs_sq_done(qp,
                  verbs_send_failed(qp, wqe, status_for(error),
                                    "the peer terminated the connection with error 0x%04x (%s)%s",
                                    error, name, hint_for(error)));
}

bool iwarp_stream_execute(struct iwarp_stream *stream, struct iwarp_resource *resource,
                          const struct verbena_ddp *request)
{
    struct verbs_atomic atomic = {.swap_add = request->atomic.swap_add};

    if (resource->executed)
        return true;
    if (request->atomic.operation == VERBENA_RDMAP_COMPARE_SWAP) {
        atomic.compare_swap = true;
        atomic.compare = request->atomic.compare;
        atomic.compare_ignores = ~request->atomic.compare_mask;
        atomic.swap_keeps = ~request->atomic.swap_add_mask;
    } else {
        atomic.add_boundaries = request->atomic.swap_add_mask;
    }

    enum verbs_refusal refusal = verbs_remote_atomic(
        stream->qp, request->atomic.stag, request->atomic.offset, &atomic, &resource->original);

    if (refusal) {
        iwarp_stream_refuse_access(stream, refusal, resource->request, resource->length);
        return false;
    }
    VERBS_COUNT(stream->qp, rx_payload_bytes, sizeof(resource->original));
    resource->executed = true;
    return true;
}
