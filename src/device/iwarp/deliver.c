/* The receiving half of a stream. Nothing is placed before its FPDU is whole and has passed. */
#include <inttypes.h>
#include <string.h>

#include "common/counters/counters.h"
#include "common/util/text.h"
#include "device/crc/crc.h"
#include "device/iwarp/stream.h"
#include "device/verbs/publish.h"

/* A segment, and the bytes that a Terminate would quote. */
struct arrival {
    struct verbena_ddp segment;
    const uint8_t *ulpdu;
    size_t length;
};

static const char *name_of(const struct arrival *arrival)
{
    const char *name = verbena_rdmap_operations[arrival->segment.opcode].name;

    return name ? name : "message";
}

UTIL_COLD UTIL_PRINTF(4, 5) static void refuse(struct iwarp_stream *stream,
                                               const struct arrival *arrival, uint16_t error,
                                               const char *format, ...)
{
    if (util_explaining) {
        char reason[160];

        UTIL_FORMAT(reason, format);
        verbs_qp_explain(stream->qp, "the peer's %s ends the connection (%s): %s", name_of(arrival),
                         verbena_terminate_name(error), reason);
    }
    iwarp_stream_refuse(stream, error, arrival->ulpdu, arrival->length);
}

/* Tagged messages */

static void on_write(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;

    /* RFC 5041 forbids checking the STag of an empty segment. */
    if (segment->payload_length) {
        enum verbs_refusal refusal = verbs_remote_write(stream->qp, segment->stag, segment->offset,
                                                        segment->payload, segment->payload_length);

        if (refusal) {
            iwarp_stream_refuse_access(stream, refusal, arrival->ulpdu, arrival->length);
            return;
        }
        VERBS_COUNT(stream->qp, rx_payload_bytes, segment->payload_length);
        if (segment->last)
            engine_note_write(stream->engine, false);
    }
    stream->in.written = (stream->in.mid_write ? stream->in.written : 0) + segment->payload_length;
    stream->in.mid_write = !segment->last;
}

/* Responses come in the order of the requests, so one shows that every earlier request was sent. */
static struct verbs_wqe *answered_request(struct iwarp_stream *stream,
                                          const struct arrival *arrival, bool atomic)
{
    struct verbs_qp *qp = stream->qp;

    if (stream->out.rd_atomics == stream->in.rtr_response_due) {
        refuse(stream, arrival, VERBENA_TERM_RDMAP_OPCODE, "no request awaits an answer");
        return NULL;
    }

    uint32_t index = verbs_sq_head(qp);

    while (!verbs_wqe_is_rd_atomic(verbs_sq_at(qp, index)))
        index++;
    iwarp_stream_sent(stream, index + 1);
    if (!stream->qp)
        return NULL;

    struct verbs_wqe *wqe = verbs_sq_at(qp, index);

    if (verbs_wqe_is_atomic(wqe) == atomic)
        return wqe;
    refuse(stream, arrival, VERBENA_TERM_RDMAP_OPCODE, "the oldest request is of another kind");
    return NULL;
}

static void place_response(struct iwarp_stream *stream, struct verbs_wqe *wqe, const void *data,
                           uint32_t length, bool last)
{
    struct verbs_iov iov;
    enum ibv_wc_status status =
        verbs_map_send(stream->qp, wqe, stream->in.read_placed, length, &iov);

    if (!status && !verbs_scatter(&iov, data))
        status = verbs_send_memory_gone(stream->qp, wqe);
    if (status) {
        iwarp_stream_refuse(stream, VERBENA_TERM_RDMAP_CATASTROPHIC, NULL, 0);
        verbs_sq_done(stream->qp, status);
        return;
    }
    stream->in.read_placed = last ? 0 : stream->in.read_placed + length;
    if (last) {
        stream->out.rd_atomics--;
        verbs_sq_done(stream->qp, IBV_WC_SUCCESS);
        iwarp_stream_sent(stream, stream->out.sent);
    }
}

static void on_read_response(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;
    uint32_t length = segment->payload_length;

    if (stream->in.rtr_response_due && !length && segment->last) {
        stream->in.rtr_response_due = false;
        stream->out.rd_atomics--;
        return;
    }

    struct verbs_wqe *wqe = answered_request(stream, arrival, false);

    if (!wqe)
        return;

    uint32_t left = wqe->length - stream->in.read_placed;
    uint64_t offset = iwarp_sink_offset(wqe) + stream->in.read_placed;

    if (length && segment->stag != iwarp_sink_stag(wqe)) {
        refuse(stream, arrival, VERBENA_TERM_DDP_INVALID_STAG,
               "it names STag 0x%08x, and the request 0x%08x", segment->stag, iwarp_sink_stag(wqe));
    } else if ((length && segment->offset != offset) || length > left ||
               (segment->last && length < left)) {
        refuse(stream, arrival, VERBENA_TERM_DDP_BOUNDS,
               "it has %u bytes for 0x%" PRIx64 ", and %u are due at 0x%" PRIx64, length,
               segment->offset, left, offset);
    } else {
        VERBS_COUNT(stream->qp, rx_payload_bytes, length);
        place_response(stream, wqe, segment->payload, length, segment->last);
        return;
    }
    verbs_sq_done(stream->qp, IBV_WC_BAD_RESP_ERR);
}

/* Untagged messages */

static void on_atomic_response(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;
    struct verbs_wqe *wqe = answered_request(stream, arrival, true);

    if (!wqe)
        return;
    if (segment->atomic.request_id != wqe->msn) {
        refuse(stream, arrival, VERBENA_TERM_RDMAP_OPERATION,
               "it answers request %u, and %u is due", segment->atomic.request_id, wqe->msn);
        verbs_sq_done(stream->qp, IBV_WC_BAD_RESP_ERR);
        return;
    }
    place_response(stream, wqe, &segment->atomic.original, sizeof(segment->atomic.original), true);
}

static bool admit_read(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;
    void *memory;

    if (!segment->read.size)
        return true;

    enum verbs_refusal refusal =
        verbs_map_remote(stream->qp, segment->read.source_stag, segment->read.source_offset,
                         segment->read.size, IBV_ACCESS_REMOTE_READ, &memory);

    if (refusal)
        iwarp_stream_refuse_access(stream, refusal, arrival->ulpdu, arrival->length);
    return !refusal;
}

/* An atomic runs at once, ahead of later Writes, unless an earlier Read has yet to be answered. */
static bool admit_atomic(struct iwarp_stream *stream, const struct arrival *arrival,
                         struct iwarp_resource *resource)
{
    uint8_t operation = arrival->segment.atomic.operation;
    uint32_t newest = (stream->first_resource + stream->resource_count + stream->terms.ird - 1) %
                      stream->terms.ird;

    if (operation != VERBENA_RDMAP_FETCH_ADD && operation != VERBENA_RDMAP_COMPARE_SWAP) {
        refuse(stream, arrival, VERBENA_TERM_RDMAP_OPCODE, "operation %u is reserved", operation);
        return false;
    }
    if (stream->resource_count && !stream->resources[newest].executed)
        return true;
    return iwarp_stream_execute(stream, resource, &arrival->segment);
}

static void on_request(struct iwarp_stream *stream, const struct arrival *arrival)
{
    if (stream->resource_count == stream->terms.ird) {
        verbs_notice(stream->qp, NULL, NOTICE_READ_DEPTH,
                     "the peer has more Reads and atomics under way than this end's "
                     "responder_resources of %u",
                     stream->terms.ird);
        refuse(stream, arrival, VERBENA_TERM_DDP_NO_BUFFER,
               "it has more Reads and atomics outstanding than our responder_resources, %u",
               stream->terms.ird);
        return;
    }

    struct iwarp_resource *resource =
        &stream->resources[(stream->first_resource + stream->resource_count) % stream->terms.ird];

    memcpy(resource->request, arrival->ulpdu, arrival->length);
    resource->length = (uint8_t)arrival->length;
    resource->executed = false;
    if (arrival->segment.opcode == VERBENA_RDMAP_READ_REQUEST
            ? admit_read(stream, arrival)
            : admit_atomic(stream, arrival, resource))
        stream->resource_count++;
}

static void on_immediate(struct iwarp_stream *stream, const struct arrival *arrival)
{
    struct verbs_arrival completion = {
        .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
        .length = stream->in.mid_write ? 0 : stream->in.written,
        .flags = IBV_WC_WITH_IMM,
        .immediate = (uint32_t)(arrival->segment.immediate >> 32),
        .solicited = arrival->segment.opcode == VERBENA_RDMAP_IMMEDIATE_SE,
    };

    stream->in.written = 0;
    verbs_rq_done(stream->qp, &completion);
}

static void finish_send(struct iwarp_stream *stream, const struct arrival *arrival)
{
    uint8_t opcode = arrival->segment.opcode;
    struct verbs_arrival completion = {
        .opcode = IBV_WC_RECV,
        .length = stream->in.received,
        .solicited = opcode == VERBENA_RDMAP_SEND_SE || opcode == VERBENA_RDMAP_SEND_SE_INV,
    };

    if (opcode == VERBENA_RDMAP_SEND_INV || opcode == VERBENA_RDMAP_SEND_SE_INV) {
        enum verbs_refusal refusal = verbs_remote_invalidate(stream->qp, arrival->segment.stag);

        if (refusal) {
            iwarp_stream_refuse_access(stream, refusal, arrival->ulpdu, arrival->length);
            return;
        }
        completion.flags = IBV_WC_WITH_INV;
        completion.immediate = arrival->segment.stag;
    }
    stream->in.received = 0;
    verbs_rq_done(stream->qp, &completion);
}

static void on_send(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;
    struct verbs_iov iov;

    enum ibv_wc_status status = verbs_map_recv(stream->qp, stream->in.received,
                                               segment->payload_length, segment->last, &iov);

    if (!status && !verbs_scatter(&iov, segment->payload))
        status = verbs_recv_memory_gone(stream->qp);
    if (status) {
        iwarp_stream_refuse(stream,
                            status == IBV_WC_LOC_LEN_ERR ? VERBENA_TERM_DDP_TOO_LONG
                                                         : VERBENA_TERM_DDP_CATASTROPHIC,
                            arrival->ulpdu, arrival->length);
        verbs_rq_fail(stream->qp, status);
        return;
    }
    VERBS_COUNT(stream->qp, rx_payload_bytes, segment->payload_length);
    stream->in.received += segment->payload_length;
    if (segment->last)
        finish_send(stream, arrival);
}

static bool is_send(uint8_t opcode)
{
    return opcode >= VERBENA_RDMAP_SEND && opcode <= VERBENA_RDMAP_SEND_SE_INV;
}

/* TCP keeps the order, so each untagged segment must continue its queue. */
static bool is_in_sequence(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;
    uint32_t msn = stream->in.msn[segment->queue] + 1;
    uint32_t offset = segment->queue == VERBENA_DDP_QUEUE_SEND ? stream->in.received : 0;

    if (segment->msn != msn)
        refuse(stream, arrival, VERBENA_TERM_DDP_MSN_RANGE, "its MSN is %u, and %u is due",
               segment->msn, msn);
    else if (segment->offset != offset || (offset && !is_send(segment->opcode)))
        refuse(stream, arrival, VERBENA_TERM_DDP_INVALID_OFFSET,
               "its offset is %" PRIu64 ", and %u bytes of the message have come", segment->offset,
               offset);
    else if (!is_send(segment->opcode) && (segment->payload_length || !segment->last))
        refuse(stream, arrival, VERBENA_TERM_DDP_TOO_LONG, "it goes on after its header");
    return stream->state == IWARP_RUNNING;
}

static bool is_rtr_send(const struct iwarp_stream *stream, const struct verbena_ddp *segment)
{
    return !stream->in.heard && stream->terms.rtr_send && segment->opcode == VERBENA_RDMAP_SEND &&
           segment->last && !segment->payload_length;
}

static void on_untagged(struct iwarp_stream *stream, const struct arrival *arrival)
{
    const struct verbena_ddp *segment = &arrival->segment;

    if (!is_in_sequence(stream, arrival))
        return;

    bool rtr = UTIL_UNLIKELY(is_rtr_send(stream, segment));

    if (segment->queue == VERBENA_DDP_QUEUE_SEND && !rtr && !verbs_rq_claim(stream->qp)) {
        stream->in.needs_receive = true;
        return;
    }
    stream->in.msn[segment->queue] += segment->last;
    if (rtr)
        return;
    if (is_send(segment->opcode))
        on_send(stream, arrival);
    else if (segment->queue == VERBENA_DDP_QUEUE_SEND)
        on_immediate(stream, arrival);
    else if (segment->queue == VERBENA_DDP_QUEUE_REQUEST)
        on_request(stream, arrival);
    else
        on_atomic_response(stream, arrival);
}

static void on_ulpdu(struct iwarp_stream *stream, const uint8_t *ulpdu, size_t length)
{
    struct arrival arrival;
    const struct verbena_ddp *segment = &arrival.segment;
    int status = verbena_ddp_parse(&arrival.segment, ulpdu, length, length);
    uint16_t error = segment->header_length ? verbena_ddp_check(segment) : 0;

    arrival.ulpdu = ulpdu;
    arrival.length = length;
    if (UTIL_UNLIKELY(status || error)) {
        VERBS_COUNT(stream->qp, malformed_packets, 1);
        refuse(stream, &arrival, error ? error : VERBENA_TERM_RDMAP_OPERATION,
               "it has %zu bytes, DDP version %u, RDMAP version %u, opcode %u and queue %u", length,
               segment->ddp_version, segment->rdmap_version, segment->opcode, segment->queue);
    } else if (segment->opcode == VERBENA_RDMAP_WRITE) {
        on_write(stream, &arrival);
    } else if (segment->opcode == VERBENA_RDMAP_READ_RESPONSE) {
        on_read_response(stream, &arrival);
    } else if (segment->opcode == VERBENA_RDMAP_TERMINATE) {
        iwarp_stream_terminated(stream, ulpdu, length);
    } else {
        on_untagged(stream, &arrival);
    }
}

size_t iwarp_stream_deliver(struct iwarp_stream *stream, const uint8_t *bytes, size_t count)
{
    struct counters_qp *counters = stream->qp->counters;
    struct verbena_fpdu fpdu;

    stream->in.needs_receive = false;
    if (verbena_fpdu_parse(&fpdu, bytes, count, false))
        return 0;
    uint32_t sum = stream->terms.crc
                       ? crc_extend(CRC_32C, 0, NULL, bytes, fpdu.size - sizeof(fpdu.crc))
                       : fpdu.crc;

    if (UTIL_UNLIKELY(sum != fpdu.crc)) {
        COUNTERS_ADD(counters, icrc_errors, 1);
        verbs_qp_explain(stream->qp,
                         "a CRC error ends the connection: an FPDU of %zu bytes carries 0x%08x, "
                         "and its bytes give 0x%08x",
                         fpdu.size, fpdu.crc, sum);
        iwarp_stream_refuse(stream, VERBENA_TERM_MPA_CRC, NULL, 0);
    } else {
        on_ulpdu(stream, fpdu.ulpdu, fpdu.ulpdu_length);
    }
    if (stream->in.needs_receive)
        return 0;
    stream->in.heard = true;
    COUNTERS_ADD(counters, rx_packets, 1);
    COUNTERS_ADD(counters, rx_bytes, fpdu.size + stream->outer_headers);
    return fpdu.size;
}

void iwarp_stream_give_up(struct iwarp_stream *stream, const uint8_t *bytes)
{
    struct verbena_fpdu fpdu;
    struct arrival arrival;

    verbena_fpdu_parse(&fpdu, bytes, VERBENA_FPDU_MAX, false);
    verbena_ddp_parse(&arrival.segment, fpdu.ulpdu, fpdu.ulpdu_length, fpdu.ulpdu_length);
    arrival.ulpdu = fpdu.ulpdu;
    arrival.length = fpdu.ulpdu_length;
    VERBS_COUNT(stream->qp, no_receive_drops, 1);
    verbs_publish_drop(stream->qp, SNAPSHOT_DROP_NO_RECEIVE);
    refuse(stream, &arrival, VERBENA_TERM_DDP_NO_BUFFER,
           "no receive is posted for message %u, and iWARP does not retry", arrival.segment.msn);
}
