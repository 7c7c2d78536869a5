/*
 * An RDMAP stream: a QP's requests and responses out as FPDUs, and the peer's FPDUs in. It touches
 * neither a socket nor a clock.
 *
 * Any completion can fail the QP. Its owner then calls iwarp_stream_detach, from inside whichever
 * function here made the completion.
 */
#pragma once

#include "common/util/endpoint.h"
#include "device/iwarp/negotiate.h"
#include "device/verbs/notice.h"

enum {
    IWARP_MAX_PAYLOAD = 32 * 1024,
    IWARP_MAX_FRAMED = IWARP_MAX_PAYLOAD + 1024, /* with headers and markers */
    IWARP_BATCH_IOVS = 128,
    IWARP_QUEUES = 4,
    IWARP_RTR_STAG = 1, /* no peer may check it, but some adapters treat 0 specially */
};

/* FPDUs on their way to one system call. */
struct iwarp_batch {
    uint8_t *stage;     /* room for limit + IWARP_MAX_FRAMED bytes */
    uint8_t *unmarked;  /* room for IWARP_MAX_FRAMED, in which an FPDU waits for its markers */
    size_t limit;       /* no FPDU starts at or past this length */
    bool may_skip_copy; /* iov may point into the program's memory, while the lock is held */
    size_t staged, length;
    /* If not NULL, room for VERBS_MAX_WR: the length at which each request from `first` on ended.
     */
    uint32_t *ends;
    uint32_t first, ended;
    unsigned count;
    struct iovec iov[IWARP_BATCH_IOVS];
};

static inline bool iwarp_batch_is_full(const struct iwarp_batch *batch)
{
    return batch->length >= batch->limit || batch->count + VERBS_MAX_SGE + 2 > IWARP_BATCH_IOVS;
}

/* The Ethernet, IP and TCP headers that the counters add to each FPDU. */
static inline uint32_t iwarp_outer_headers(const struct in6_addr *peer)
{
    return util_frame_overhead(peer) + UTIL_TCP_HEADER_SIZE;
}

/* A responder resource: a Read or an atomic that the peer has asked for. */
struct iwarp_resource {
    uint8_t request[VERBENA_DDP_HEADERS_MAX]; /* as it came */
    uint8_t length;
    bool executed; /* an atomic */
    uint64_t original;
};

enum iwarp_stream_state {
    IWARP_RUNNING,
    IWARP_REFUSING, /* it owes a Terminate, and until then only answers earlier requests */
    IWARP_ENDED,
};

struct iwarp_stream {
    struct verbs_device *device;
    struct engine *engine;
    struct verbs_qp *qp; /* NULL once detached */
    enum iwarp_stream_state state;
    struct iwarp_terms terms;
    uint32_t max_payload;
    uint32_t outer_headers;

    struct {
        uint32_t msn[IWARP_QUEUES]; /* the last of each queue */
        uint32_t position;          /* for markers */
        enum iwarp_rtr rtr_due;
        bool responding; /* the message being framed, or the last one, is a response */
        uint32_t offset; /* how much of it is framed; 0 between messages */
        uint32_t next;   /* the request to frame */
        uint32_t sent;   /* those before this one have left */
        bool immediate_due;
        enum ibv_wc_status failure; /* of request `next`, once it is the oldest */
        uint32_t rd_atomics;        /* unanswered Reads and atomics */
    } out;

    struct {
        uint32_t msn[IWARP_QUEUES];
        bool heard;         /* an FPDU has come */
        bool needs_receive; /* the next FPDU does */
        bool rtr_response_due;
        uint32_t received;    /* of the current Send */
        uint32_t written;     /* of the current Write, or the last */
        uint32_t read_placed; /* of the oldest Read */
        bool mid_write;
    } in;

    struct iwarp_resource *resources; /* a ring of terms.ird */
    uint32_t first_resource, resource_count;

    struct {
        uint16_t error;
        enum ibv_event_type event;
        uint16_t segment_length;
        uint8_t quoted[VERBENA_DDP_UNTAGGED_SIZE + VERBENA_RDMAP_READ_SIZE];
        bool has_ddp, has_rdmap;
    } terminate;
};

/* How a Read Request names the request's buffers. */
static inline uint32_t iwarp_sink_stag(const struct verbs_wqe *wqe)
{
    return wqe->num_sge ? wqe->sge[0].lkey : IWARP_RTR_STAG;
}

static inline uint64_t iwarp_sink_offset(const struct verbs_wqe *wqe)
{
    return wqe->num_sge ? wqe->sge[0].addr : 0;
}

/* stream.c */

/* For a QP that is connected. Returns 0 or -ENOMEM. */
int iwarp_stream_start(struct iwarp_stream *stream, struct verbs_qp *qp,
                       const struct iwarp_terms *terms, uint32_t max_payload);

/* Lets go of the QP and frees the stream's memory. A Terminate that is owed can still be framed. */
void iwarp_stream_detach(struct iwarp_stream *stream);

/* All that was framed when out.next had this value has left. Completes what needs no answer. */
void iwarp_stream_sent(struct iwarp_stream *stream, uint32_t next);

/* Makes the stream owe a Terminate, which quotes the peer's ULPDU unless that is NULL. */
void iwarp_stream_refuse(struct iwarp_stream *stream, uint16_t error, const uint8_t *ulpdu,
                         size_t length) UTIL_COLD;

/* The same for what verbs has refused to a peer. */
void iwarp_stream_refuse_access(struct iwarp_stream *stream, enum verbs_refusal refusal,
                                const uint8_t *ulpdu, size_t length) UTIL_COLD;

/* The peer's Terminate. */
void iwarp_stream_terminated(struct iwarp_stream *stream, const uint8_t *ulpdu,
                             size_t length) UTIL_COLD;

/* Carries out an atomic request unless that is done. Returns false if it was refused. */
bool iwarp_stream_execute(struct iwarp_stream *stream, struct iwarp_resource *resource,
                          const struct verbena_ddp *request);

/* frame.c */

/* Adds FPDUs until the batch is full or nothing more can go. */
void iwarp_stream_frame(struct iwarp_stream *stream, struct iwarp_batch *batch);

/* Adds the Terminate of a stream that is refusing. */
void iwarp_stream_frame_terminate(struct iwarp_stream *stream, struct iwarp_batch *batch);

/* deliver.c */

/*
 * Acts on the FPDU at the start of `bytes`, in a running stream, and returns its size. Returns 0 if
 * it is not whole, or if it needs a receive: then in.needs_receive is set.
 */
size_t iwarp_stream_deliver(struct iwarp_stream *stream, const uint8_t *bytes, size_t count);

/* Refuses the FPDU that has found no receive. */
void iwarp_stream_give_up(struct iwarp_stream *stream, const uint8_t *fpdu);

/* Whether a message has been received in part. */
static inline bool iwarp_stream_in_mid_message(const struct iwarp_stream *stream)
{
    return stream->in.received || stream->in.mid_write || stream->in.read_placed;
}
