/* What a watched process tells the command that started it. None of it is payload. */
#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include "common/util/base.h"

/* What the command asks for, beyond what every journal has. Times are CLOCK_MONOTONIC, in ns. */
enum journal_wish {
    JOURNAL_WANT_CALLS = 1,    /* set-up calls */
    JOURNAL_WANT_TIMELINE = 2, /* each request */
};

/* Each lane has its own room, so that no kind of record can push out another. */
enum journal_lane {
    JOURNAL_CALLS,    /* struct journal_call */
    JOURNAL_FAILURES, /* struct journal_failure */
    JOURNAL_LANES,
};

enum {
    JOURNAL_MAX_RECORD = 2048, /* bytes after the header */
    JOURNAL_RECENT = 16,
    JOURNAL_SIZE_BUCKETS = 33,
    JOURNAL_LATENCY_BUCKETS = 256,
    JOURNAL_STATUSES = 32,
};

struct journal_record {
    uint32_t size; /* of `data` */
    uint32_t spare;
    uint64_t data[];
};

/* A set-up call or an event. `text` is "ibv_alloc_pd(verbena0) = PD 1", with its terminator. */
struct journal_call {
    uint64_t start, end;
    uint32_t thread;
    char text[];
};

enum journal_operation {
    JOURNAL_SEND,
    JOURNAL_WRITE,
    JOURNAL_READ,
    JOURNAL_ATOMIC,
    JOURNAL_OTHER, /* binds, invalidations and the like, which move no bytes */
    JOURNAL_RECEIVE,
    JOURNAL_WRITE_RECEIVED, /* a peer's Write with immediate */
    JOURNAL_OPERATIONS,
    JOURNAL_SEND_OPERATIONS = JOURNAL_RECEIVE,
};

/* The status of a request whose QP was reset or destroyed before a completion was seen. */
#define JOURNAL_UNFINISHED 0xff

/* A request that has left its queue. */
struct journal_request {
    uint64_t wr_id;
    uint64_t posted; /* 0 if it was not timed */
    /* When the program polled its completion, or the later one that covers it; 0 likewise. */
    uint64_t completed;
    uint64_t remote_address;
    uint32_t rkey;
    uint32_t length; /* for a successful receive, the completion's byte_len */
    uint32_t vendor_error;
    uint8_t opcode;   /* enum ibv_wr_opcode; for a receive, enum ibv_wc_opcode */
    uint8_t flags;    /* enum ibv_send_flags, with IBV_SEND_SIGNALED also under sq_sig_all */
    uint8_t status;   /* enum ibv_wc_status, or JOURNAL_UNFINISHED */
    uint8_t in_doubt; /* the failure may be that of a later request with the same wr_id */
};

/* What is unknown is zero. */
struct journal_qp_info {
    char device[64];
    uint32_t number;
    uint8_t type;  /* enum ibv_qp_type */
    uint8_t iwarp; /* so that InfiniBand's attributes mean nothing */
    uint8_t has_srq, signals_all;
    struct in6_addr local, peer;    /* GIDs, or the CM's addresses */
    uint16_t local_port, peer_port; /* the CM's, in host order */
    struct ibv_qp_attr attributes;  /* all that were set so far, with `cap` and `qp_state` */
};

/* A QP's first failed completion other than a flush, or an asynchronous error. */
struct journal_failure {
    uint64_t qp_id;
    struct journal_qp_info qp;
    uint32_t event;       /* enum ibv_event_type, if `count` is 0 */
    uint32_t receive;     /* whether the requests are the receive queue's */
    uint32_t outstanding; /* in that queue, after the one that failed */
    uint32_t count;
    struct journal_request requests[JOURNAL_RECENT]; /* oldest first; the last one failed */
};

struct journal_traffic {
    uint64_t count, bytes;
    uint32_t least_inverted, most; /* sizes; inverted so that zeroed memory is an empty set */
};

/* How the requests of one queue ended. */
struct journal_endings {
    uint64_t count;                    /* which leaves out unfinished requests */
    uint64_t errors[JOURNAL_STATUSES]; /* by enum ibv_wc_status; the last takes all above */
    uint64_t recent_count;             /* which leaves out flushed requests */
    struct journal_request recent[JOURNAL_RECENT];
};

/* One QP's statistics. Each of the three parts has one writer at a time, and its own cache lines.
 */
struct journal_statistics {
    uint64_t id; /* from 1, in the order of creation */
    uint64_t created, destroyed;
    uint32_t failure_told;
    struct journal_qp_info info;

    _Alignas(64) struct {
        uint64_t depth_sum, depth_most;
        struct journal_traffic traffic[JOURNAL_SEND_OPERATIONS];
        uint64_t sizes[JOURNAL_SIZE_BUCKETS];
    } posted;

    _Alignas(64) struct {
        struct {
            uint64_t timed, latency_sum, latency_most;
            uint64_t failed, failed_bytes; /* flushed ones too */
        } operations[JOURNAL_SEND_OPERATIONS];
        struct journal_endings endings;
        uint64_t latencies[JOURNAL_LATENCY_BUCKETS]; /* of signalled requests that succeeded */
    } sent;

    _Alignas(64) struct {
        uint64_t left_least_inverted; /* the fewest receives that a completion left posted */
        struct journal_traffic traffic[JOURNAL_OPERATIONS - JOURNAL_SEND_OPERATIONS];
        uint64_t sizes[JOURNAL_SIZE_BUCKETS];
        struct journal_endings endings;
    } received;
};

/* A process's own counts. */
enum journal_total {
    JOURNAL_REGISTRATIONS,
    JOURNAL_REGISTERED_BYTES,
    JOURNAL_REGISTERING_TIME,
    JOURNAL_FAILED_REGISTRATIONS,
    JOURNAL_DEREGISTRATIONS,
    JOURNAL_DEREGISTERING_TIME,
    JOURNAL_REFUSED_POSTS,    /* calls that returned an error */
    JOURNAL_UNPAIRED,         /* completions for which no request was known */
    JOURNAL_VENDOR_CALLS,     /* which give the program a way to post that cannot be seen */
    JOURNAL_UNFOLLOWED,       /* objects and requests for which the layer had no memory */
    JOURNAL_QPS_WITHOUT_ROOM, /* the journal's own count, as are the next */
    JOURNAL_DROPPED,          /* records that found their lane full: add the lane's number */
    JOURNAL_TOTALS = JOURNAL_DROPPED + JOURNAL_LANES,
};

static inline enum journal_operation journal_send_operation(unsigned opcode)
{
    switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_TSO:
        return JOURNAL_SEND;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_ATOMIC_WRITE:
        return JOURNAL_WRITE;
    case IBV_WR_RDMA_READ:
        return JOURNAL_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return JOURNAL_ATOMIC;
    default:
        return JOURNAL_OTHER;
    }
}

static inline enum journal_operation journal_receive_operation(unsigned opcode)
{
    return opcode == IBV_WC_RECV_RDMA_WITH_IMM ? JOURNAL_WRITE_RECEIVED : JOURNAL_RECEIVE;
}

/* An enum ibv_mtu in bytes, or 0. */
static inline unsigned journal_mtu(unsigned mtu)
{
    return mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096 ? 128U << mtu : 0;
}

/* Bucket N holds the sizes up to 2^N that no earlier one does. */
static inline unsigned journal_size_bucket(uint32_t size)
{
    return size <= 1 ? 0 : 32 - (unsigned)__builtin_clz(size - 1);
}

/* Steps of 16 ns up to 256 ns, and then eight buckets to each doubling, up to 275 s. */
static inline unsigned journal_latency_bucket(uint64_t nanoseconds)
{
    uint64_t steps = nanoseconds >> 4;
    unsigned shift = 60 - (unsigned)__builtin_clzll(steps | 8);

    return (unsigned)UTIL_MIN(shift * UINT64_C(8) + (steps >> shift), JOURNAL_LATENCY_BUCKETS - 1);
}

/* The least latency that belongs in a bucket. */
static inline uint64_t journal_latency_floor(unsigned bucket)
{
    return (bucket < 8 ? bucket : (UINT64_C(8) + bucket % 8) << (bucket / 8 - 1)) << 4;
}
