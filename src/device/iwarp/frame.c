/* The sending half of a stream: requests and responses become FPDUs, a whole message at a time. */
#include <string.h>

#include "common/counters/counters.h"
#include "device/crc/crc.h"
#include "device/iwarp/stream.h"

enum {
    /* Below this, a copy is cheaper than one more iovec for the kernel. */
    ZERO_COPY_FROM = 4096,
};

static const struct verbs_iov no_payload;

static void add_iov(struct iwarp_batch *batch, void *bytes, size_t length)
{
    struct iovec *last = batch->count ? &batch->iov[batch->count - 1] : NULL;

    if (last && (uint8_t *)last->iov_base + last->iov_len == bytes)
        last->iov_len += length;
    else
        batch->iov[batch->count++] = (struct iovec){bytes, length};
    batch->length += length;
}

static void add_staged(struct iwarp_batch *batch, size_t length)
{
    add_iov(batch, batch->stage + batch->staged, length);
    batch->staged += length;
}

struct summing {
    uint8_t *to;
    const struct verbs_iov *from;
    uint32_t sum;
};

static void copy_and_sum(void *argument)
{
    struct summing *work = argument;

    for (uint32_t i = 0; i < work->from->count; work->to += work->from->iov[i++].iov_len)
        work->sum = crc_extend(CRC_32C, work->sum, work->to, work->from->iov[i].iov_base,
                               work->from->iov[i].iov_len);
}

/*
 * The CRC is taken over our copy. A program may change memory while it is being sent, as a
 * migrating guest does, and a CRC over the original would then end the connection.
 */
static size_t build(const struct iwarp_stream *stream, uint8_t *out,
                    const struct verbena_ddp *segment, const struct verbs_iov *payload)
{
    size_t head = verbena_fpdu_begin(out, segment), size = head + segment->payload_length;
    struct summing work = {out + head, payload,
                           stream->terms.crc ? verbena_crc32c(0, out, head) : 0};

    if (segment->payload_length &&
        !(stream->terms.crc ? verbs_guarded(copy_and_sum, &work) : verbs_gather(work.to, payload)))
        return 0;
    return size + verbena_fpdu_finish(out + size, size, stream->terms.crc ? &work.sum : NULL);
}

static bool put_copy(struct iwarp_stream *stream, struct iwarp_batch *batch,
                     const struct verbena_ddp *segment, const struct verbs_iov *payload)
{
    uint8_t *out = batch->stage + batch->staged;
    size_t size = build(stream, stream->terms.markers ? batch->unmarked : out, segment, payload);

    if (!size)
        return false;
    if (UTIL_UNLIKELY(stream->terms.markers)) {
        size =
            verbena_fpdu_mark(out, batch->unmarked, size, stream->out.position, stream->terms.crc);
        stream->out.position += (uint32_t)size;
    }
    add_staged(batch, size);
    return true;
}

static void touch(void *argument)
{
    const struct verbs_iov *payload = argument;

    for (uint32_t i = 0; i < payload->count; i++) {
        const volatile uint8_t *bytes = payload->iov[i].iov_base;

        if (payload->iov[i].iov_len) {
            (void)bytes[0];
            (void)bytes[payload->iov[i].iov_len - 1];
        }
    }
}

static bool put_zero_copy(struct iwarp_batch *batch, const struct verbena_ddp *segment,
                          const struct verbs_iov *payload)
{
    /* The kernel would notice too, but could not say whose memory has gone. */
    if (!verbs_guarded(touch, (void *)payload))
        return false;

    size_t head = verbena_fpdu_begin(batch->stage + batch->staged, segment);

    add_staged(batch, head);
    for (uint32_t i = 0; i < payload->count; i++)
        add_iov(batch, payload->iov[i].iov_base, payload->iov[i].iov_len);
    add_staged(batch, verbena_fpdu_finish(batch->stage + batch->staged,
                                          head + segment->payload_length, NULL));
    return true;
}

/* Adds one FPDU. Returns false, having added nothing, if the payload's memory has gone. */
static bool put(struct iwarp_stream *stream, struct iwarp_batch *batch,
                const struct verbena_ddp *segment, const struct verbs_iov *payload)
{
    size_t before = batch->length;
    bool zero_copy = segment->payload_length >= ZERO_COPY_FROM && batch->may_skip_copy &&
                     !stream->terms.crc && !stream->terms.markers;

    if (!(zero_copy ? put_zero_copy(batch, segment, payload)
                    : put_copy(stream, batch, segment, payload)))
        return false;

    size_t bytes = batch->length - before + stream->outer_headers;

    if (stream->qp) {
        VERBS_COUNT(stream->qp, tx_packets, 1);
        VERBS_COUNT(stream->qp, tx_bytes, bytes);
        VERBS_COUNT(stream->qp, tx_payload_bytes, segment->payload_length);
    } else {
        verbs_port_counters(stream->device, stream->engine)->tx_packets++;
        verbs_port_counters(stream->device, stream->engine)->tx_bytes += bytes;
    }
    return true;
}

/* Adds a message that is all header. Returns its MSN. */
static uint32_t put_control(struct iwarp_stream *stream, struct iwarp_batch *batch,
                            struct verbena_ddp *segment)
{
    const struct verbena_rdmap_operation *operation = &verbena_rdmap_operations[segment->opcode];

    segment->last = true;
    if (!operation->tagged)
        segment->msn = ++stream->out.msn[operation->queue];
    put(stream, batch, segment, &no_payload);
    return segment->msn;
}

static void put_rtr(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    struct verbena_ddp segment = {.opcode = VERBENA_RDMAP_SEND};

    if (stream->out.rtr_due == IWARP_RTR_WRITE) {
        segment.opcode = VERBENA_RDMAP_WRITE;
        segment.stag = IWARP_RTR_STAG;
    } else if (stream->out.rtr_due == IWARP_RTR_READ) {
        segment.opcode = VERBENA_RDMAP_READ_REQUEST;
        segment.read.sink_stag = segment.read.source_stag = IWARP_RTR_STAG;
        stream->in.rtr_response_due = true;
        stream->out.rd_atomics++;
    }
    put_control(stream, batch, &segment);
    stream->out.rtr_due = IWARP_RTR_NONE;
}

/* Sizes the next segment of a message. */
static void cut(const struct iwarp_stream *stream, struct verbena_ddp *segment, uint32_t length)
{
    segment->payload_length = UTIL_MIN(length - stream->out.offset, stream->max_payload);
    segment->last = stream->out.offset + segment->payload_length == length;
}

static void step(struct iwarp_stream *stream, const struct verbena_ddp *segment)
{
    stream->out.offset = segment->last ? 0 : stream->out.offset + segment->payload_length;
}

/* Responses */

/* The key is checked again for each segment, since the region may have gone since the request. */
static bool put_read_response(struct iwarp_stream *stream, struct iwarp_batch *batch,
                              const struct iwarp_resource *resource,
                              const struct verbena_ddp *request)
{
    struct verbena_ddp segment = {
        .opcode = VERBENA_RDMAP_READ_RESPONSE,
        .stag = request->read.sink_stag,
        .offset = request->read.sink_offset + stream->out.offset,
    };
    struct verbs_iov payload;
    enum verbs_refusal refusal = VERBS_ALLOWED;

    cut(stream, &segment, request->read.size);
    payload.count = 1;
    payload.iov[0].iov_len = segment.payload_length;
    if (segment.payload_length)
        refusal = verbs_map_remote(
            stream->qp, request->read.source_stag, request->read.source_offset + stream->out.offset,
            segment.payload_length, IBV_ACCESS_REMOTE_READ, &payload.iov[0].iov_base);
    if (!refusal && !put(stream, batch, &segment, &payload)) {
        verbs_qp_explain(stream->qp, "the peer reads memory of key 0x%08x that has been unmapped",
                         request->read.source_stag);
        refusal = VERBS_MEMORY_GONE;
    }
    if (refusal) {
        iwarp_stream_refuse_access(stream, refusal, resource->request, resource->length);
        return false;
    }
    step(stream, &segment);
    return true;
}

static bool put_atomic_response(struct iwarp_stream *stream, struct iwarp_batch *batch,
                                struct iwarp_resource *resource, const struct verbena_ddp *request)
{
    if (!iwarp_stream_execute(stream, resource, request))
        return false;
    put_control(
        stream, batch,
        &(struct verbena_ddp){
            .opcode = VERBENA_RDMAP_ATOMIC_RESPONSE,
            .atomic = {.request_id = request->atomic.request_id, .original = resource->original},
        });
    return true;
}

static bool put_response(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    if (!stream->resource_count)
        return false;

    struct iwarp_resource *resource = &stream->resources[stream->first_resource];
    struct verbena_ddp request;

    verbena_ddp_parse(&request, resource->request, resource->length, resource->length);
    /* An earlier Read's zero-copy response must leave before an atomic changes it. */
    if (request.opcode == VERBENA_RDMAP_ATOMIC_REQUEST && !resource->executed && batch->count > 1) {
        batch->limit = batch->length;
        return false;
    }
    stream->out.responding = true;
    if (!(request.opcode == VERBENA_RDMAP_READ_REQUEST
              ? put_read_response(stream, batch, resource, &request)
              : put_atomic_response(stream, batch, resource, &request))) {
        stream->resource_count = 0;
        return false;
    }
    if (!stream->out.offset) {
        stream->first_resource = (stream->first_resource + 1) % stream->terms.ird;
        stream->resource_count--;
    }
    return true;
}

/* Requests */

/*
 * The sink's STag and offset only name the request: the response is checked against them and goes
 * through the request's own list. So a Read may scatter, and its buffers need no remote right.
 */
static void put_rd_atomic(struct iwarp_stream *stream, struct iwarp_batch *batch,
                          struct verbs_wqe *wqe)
{
    struct verbena_ddp segment = {.opcode = VERBENA_RDMAP_ATOMIC_REQUEST};

    if (wqe->opcode == IBV_WR_RDMA_READ) {
        segment.opcode = VERBENA_RDMAP_READ_REQUEST;
        segment.read.sink_stag = iwarp_sink_stag(wqe);
        segment.read.sink_offset = iwarp_sink_offset(wqe);
        segment.read.size = wqe->length;
        segment.read.source_stag = wqe->rkey;
        segment.read.source_offset = wqe->remote_addr;
    } else {
        bool swaps = wqe->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;

        segment.atomic.operation = swaps ? VERBENA_RDMAP_COMPARE_SWAP : VERBENA_RDMAP_FETCH_ADD;
        segment.atomic.request_id = stream->out.msn[VERBENA_DDP_QUEUE_REQUEST] + 1;
        segment.atomic.stag = wqe->rkey;
        segment.atomic.offset = wqe->remote_addr;
        segment.atomic.swap_add = swaps ? wqe->atomic.swap : wqe->atomic.compare_add;
        segment.atomic.swap_add_mask = swaps ? UINT64_MAX : 0;
        segment.atomic.compare = swaps ? wqe->atomic.compare_add : 0;
        segment.atomic.compare_mask = UINT64_MAX;
        VERBS_COUNT(stream->qp, tx_payload_bytes, sizeof(uint64_t));
    }
    wqe->msn = put_control(stream, batch, &segment);
    stream->out.rd_atomics++;
    stream->out.next++;
}

/* Verbs has four bytes of immediate data and RFC 7306 eight: ours come first. */
static void put_immediate(struct iwarp_stream *stream, struct iwarp_batch *batch,
                          struct verbs_wqe *wqe)
{
    bool solicited = wqe->flags & IBV_SEND_SOLICITED;

    wqe->msn =
        put_control(stream, batch,
                    &(struct verbena_ddp){
                        .opcode = solicited ? VERBENA_RDMAP_IMMEDIATE_SE : VERBENA_RDMAP_IMMEDIATE,
                        .immediate = (uint64_t)wqe->immediate << 32,
                    });
    stream->out.immediate_due = false;
    stream->out.next++;
}

static void address(struct iwarp_stream *stream, struct verbs_wqe *wqe, struct verbena_ddp *segment)
{
    bool solicited = wqe->flags & IBV_SEND_SOLICITED;

    if (wqe->opcode == IBV_WR_RDMA_WRITE || wqe->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        segment->opcode = VERBENA_RDMAP_WRITE;
        segment->stag = wqe->rkey;
        segment->offset = wqe->remote_addr + stream->out.offset;
        return;
    }
    if (wqe->opcode == IBV_WR_SEND_WITH_INV) {
        segment->opcode = solicited ? VERBENA_RDMAP_SEND_SE_INV : VERBENA_RDMAP_SEND_INV;
        segment->stag = wqe->immediate;
    } else {
        segment->opcode = solicited ? VERBENA_RDMAP_SEND_SE : VERBENA_RDMAP_SEND;
    }
    if (!stream->out.offset)
        wqe->msn = ++stream->out.msn[VERBENA_DDP_QUEUE_SEND];
    segment->msn = wqe->msn;
    segment->offset = stream->out.offset;
}

static enum ibv_wc_status put_data(struct iwarp_stream *stream, struct iwarp_batch *batch,
                                   struct verbs_wqe *wqe)
{
    struct verbena_ddp segment = {0};
    struct verbs_iov payload;

    address(stream, wqe, &segment);
    cut(stream, &segment, wqe->length);

    enum ibv_wc_status status =
        verbs_map_send(stream->qp, wqe, stream->out.offset, segment.payload_length, &payload);

    if (status)
        return status;
    if (!put(stream, batch, &segment, &payload))
        return verbs_send_memory_gone(stream->qp, wqe);
    step(stream, &segment);
    if (segment.last && wqe->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        stream->out.immediate_due = true;
    else if (segment.last)
        stream->out.next++;
    return IBV_WC_SUCCESS;
}

static bool must_wait(const struct iwarp_stream *stream, const struct verbs_wqe *wqe)
{
    return stream->out.rd_atomics &&
           (wqe->flags & IBV_SEND_FENCE ||
            (verbs_wqe_is_rd_atomic(wqe) && stream->out.rd_atomics >= stream->terms.ord));
}

static enum ibv_wc_status begin(struct iwarp_stream *stream, struct verbs_wqe *wqe)
{
    wqe->msn = 0;
    if (verbs_wqe_is_rd_atomic(wqe) && !stream->terms.ord)
        return verbs_send_failed(stream->qp, wqe, IBV_WC_LOC_QP_OP_ERR,
                                 "the connection allows no Reads or atomics: our initiator_depth "
                                 "or the peer's responder_resources is 0");
    return verbs_sq_begin(stream->qp, wqe);
}

static bool put_request(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    bool begun = stream->out.offset || stream->out.immediate_due;

    if (stream->out.failure || (stream->state != IWARP_RUNNING && !begun))
        return false;

    struct verbs_wqe *wqe = verbs_sq_next(stream->qp, stream->out.next);

    if (!wqe || (!begun && (must_wait(stream, wqe) || (stream->out.failure = begin(stream, wqe)))))
        return false;
    stream->out.responding = false;
    if (stream->out.immediate_due)
        put_immediate(stream, batch, wqe);
    else if (verbs_wqe_is_local(wqe))
        stream->out.next++;
    else if (verbs_wqe_is_rd_atomic(wqe))
        put_rd_atomic(stream, batch, wqe);
    else
        stream->out.failure = put_data(stream, batch, wqe);
    return !stream->out.failure;
}

/* Responses and requests alternate. */
static bool put_next(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    if (stream->out.offset || stream->out.immediate_due)
        return stream->out.responding ? put_response(stream, batch) : put_request(stream, batch);
    if (UTIL_UNLIKELY(stream->out.rtr_due) && stream->state == IWARP_RUNNING) {
        put_rtr(stream, batch);
        return true;
    }
    if (stream->out.responding)
        return put_request(stream, batch) || put_response(stream, batch);
    return put_response(stream, batch) || put_request(stream, batch);
}

void iwarp_stream_frame(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    if (!stream->qp || stream->state == IWARP_ENDED)
        return;
    while (!iwarp_batch_is_full(batch) && put_next(stream, batch))
        if (batch->ends && batch->first + batch->ended != stream->out.next)
            batch->ends[batch->ended++] = (uint32_t)batch->length;
}

void iwarp_stream_frame_terminate(struct iwarp_stream *stream, struct iwarp_batch *batch)
{
    struct verbena_ddp segment = {.opcode = VERBENA_RDMAP_TERMINATE};

    segment.terminate.error = stream->terminate.error;
    if (stream->terminate.has_ddp) {
        segment.terminate.has_segment_length = true;
        segment.terminate.segment_length = stream->terminate.segment_length;
        segment.terminate.ddp_header = stream->terminate.quoted;
    }
    if (stream->terminate.has_rdmap)
        segment.terminate.rdmap_header = stream->terminate.quoted + VERBENA_DDP_UNTAGGED_SIZE;
    put_control(stream, batch, &segment);
    stream->state = IWARP_ENDED;
}
