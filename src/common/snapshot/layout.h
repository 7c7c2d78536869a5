/*
 * The snapshot of one process, as it lies in its memfd: a header, and then one block for each live
 * object. The device and the watch layer keep it up to date as they go, so it is right even when
 * the process is stopped. It holds no payload and no key.
 *
 * Times are CLOCK_MONOTONIC in nanoseconds, and 0 is "never". Counts and indexes run freely. Blocks
 * name each other by id, and 0 is "none". Only the device can know a field marked (D); the layer
 * leaves it 0. Any change needs a new version.
 */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

#define SNAPSHOT_MAGIC 0x56424e53U
#define SNAPSHOT_VERSION 1
#define SNAPSHOT_FILE_NAME "verbena-snapshot"

/* Blocks are whole cache lines, so that threads with their own objects share none. */
#define SNAPSHOT_LINE 64

/*
 * The writer holds a lock on the file, so that /proc/locks lists every snapshot. It starts at this
 * offset plus the descriptor, and ends the inode of the network namespace further on.
 */
#define SNAPSHOT_LOCK_BASE ((int64_t)SNAPSHOT_MAGIC << 32)

enum snapshot_writer {
    SNAPSHOT_BY_DEVICE = 1,
    SNAPSHOT_BY_LAYER,
};

struct snapshot_header {
    uint32_t magic;
    uint32_t version;
    uint32_t lines;     /* in use, this header included */
    uint8_t writer;     /* enum snapshot_writer */
    uint8_t incomplete; /* the file could not grow, so some objects are not in it */
    uint16_t cluster_host;
    uint64_t net_namespace, pid_namespace; /* their inodes */
};

enum snapshot_kind {
    SNAPSHOT_FREE,
    SNAPSHOT_PORT,
    SNAPSHOT_CHANNEL,
    SNAPSHOT_CQ,
    SNAPSHOT_SRQ,
    SNAPSHOT_QP,
    SNAPSHOT_CM_ID,
    SNAPSHOT_VERDICT,
    SNAPSHOT_KINDS,
};

/* Every block starts with this, which is writer.c's to fill in. */
struct snapshot_block {
    uint32_t serial; /* odd while it is in use */
    uint32_t id;     /* its offset, in lines */
    uint32_t lines;
    uint32_t kind; /* enum snapshot_kind */
};

/* The events about one object: a destroy waits until all that were read are acknowledged. */
struct snapshot_events {
    uint32_t read, acknowledged;
};

enum snapshot_transport {
    SNAPSHOT_ROCE,
    SNAPSHOT_IWARP,
    SNAPSHOT_INFINIBAND,
};

struct snapshot_port {
    struct snapshot_block block;
    char device[64];
    struct in6_addr address;     /* its main GID, or all zeros */
    uint64_t down_time, up_time; /* when it last went down, and last came back */
    uint32_t mtu;                /* active, in bytes */
    uint16_t lid;
    uint8_t number;
    uint8_t transport; /* enum snapshot_transport */
    uint8_t down;
    uint8_t fatal;         /* the device has failed, or was removed */
    uint8_t lossy;         /* (D) faults are injected into its packets */
    uint8_t keeps_local;   /* (D) though it is down, packets within the host get through */
    uint8_t endless_retry; /* retry_cnt 7 means for ever, as on Soft-RoCE */
};

enum snapshot_channel_type {
    SNAPSHOT_COMPLETION_EVENTS,
    SNAPSHOT_ASYNC_EVENTS, /* a context's */
    SNAPSHOT_CM_EVENTS,
};

struct snapshot_channel {
    struct snapshot_block block;
    int32_t fd;
    uint32_t port;    /* any of its device's; none for the CM's */
    uint32_t waiters; /* threads inside the call that reads an event: see snapshot_wait_begin */
    uint32_t calls;   /* of that call */
    uint32_t read;    /* events */
    uint32_t unread;  /* (D) for a completion channel, see its CQs */
    uint16_t oldest;  /* (D) the type of the oldest unread asynchronous or CM event */
    uint8_t type;     /* enum snapshot_channel_type */
    /*
     * (D) librdmacm's address for the id that the last command on a CM channel destroyed, or 0.
     * It may be waiting there for its events to be acknowledged.
     */
    uint64_t destroyed_address;
};

enum snapshot_arming {
    SNAPSHOT_UNARMED,
    SNAPSHOT_ARMED_SOLICITED,
    SNAPSHOT_ARMED,
};

struct snapshot_cq {
    struct snapshot_block block;
    uint32_t polls; /* calls, whether or not they found anything */
    uint32_t taken; /* completions that have left it */
    uint32_t added; /* (D) */
    uint8_t arming; /* enum snapshot_arming; the layer clears it when the event is read */
    uint8_t overrun;
    uint8_t destroying; /* a thread is inside ibv_destroy_cq */
    uint8_t ever_armed;
    uint32_t unread_events; /* (D) */
    uint32_t purged_end;    /* (D) `added` when one of its QPs was last reset or destroyed */
    struct snapshot_events events, async_events;
    uint32_t number; /* counts the process's CQs from 1, and names it in all text */
    uint32_t size;   /* ibv_cq.cqe */
    uint32_t port, channel;
};

/* A QP's own receive queue, or an SRQ's. The layer counts a QP's from RESET. */
struct snapshot_rq {
    uint32_t posted;
    uint32_t done; /* the device: taken by a message, or flushed. The layer: completion polled. */
    uint32_t size;
};

struct snapshot_srq {
    struct snapshot_block block;
    struct snapshot_rq rq;
    struct snapshot_events async_events;
    uint32_t number;   /* as for a CQ */
    uint32_t port, cq; /* only an XRC SRQ has a CQ */
    uint8_t destroying;
};

struct snapshot_request {
    uint64_t wr_id;
    uint8_t opcode; /* enum ibv_wr_opcode */
    uint8_t flags;  /* enum ibv_send_flags; IBV_SEND_SIGNALED includes the QP's sq_sig_all */
    uint8_t unused[2];
    uint32_t length;
    uint64_t time; /* of the post; it may be some milliseconds early */
};

/* freed <= done <= posted. At RESET, move them all up to `posted`. */
struct snapshot_sq {
    uint32_t posted;
    uint32_t done;     /* (D) finished, whether or not with a completion */
    uint32_t freed;    /* its completion, or a later one, has been polled */
    uint32_t refused;  /* posts that failed since the queue was full */
    uint32_t messages; /* the layer's: posts since RESET that need a receive at the peer */
    uint32_t size;     /* max_send_wr */
};

/* The first thing to go wrong with a QP since RESET. Flushes do not count. */
struct snapshot_failure {
    uint64_t time; /* or 0; write it last. The layer's is when the program learnt of it. */
    uint64_t wr_id;
    uint32_t length;
    uint8_t status;  /* enum ibv_wc_status, or 0 if an asynchronous event is all there is */
    uint8_t opcode;  /* enum ibv_wr_opcode */
    uint8_t receive; /* it was a receive that failed */
    uint8_t event;   /* enum ibv_event_type, if the status is 0 */
};

/* What the program has set with ibv_modify_qp, or the CM for it. */
struct snapshot_path {
    struct in6_addr local, peer; /* GIDs; all zeros if unknown */
    uint32_t peer_qp;            /* 0 if unknown, as on iWARP */
    uint32_t sq_psn, rq_psn;     /* as set */
    uint16_t mtu;                /* in bytes */
    uint16_t dlid;               /* 0 if the path has a GID */
    uint8_t timeout, retry_cnt, rnr_retry;
    uint8_t max_rd_atomic, max_dest_rd_atomic;
    uint8_t sgid_index;
    uint8_t roce_v1, peer_is_local; /* (D) */
};

/* (D) How a reliable QP's requests fare. */
struct snapshot_delivery {
    uint64_t rnr_time;     /* of the last RNR NAK */
    uint64_t timeout_time; /* when it last sent again for want of an answer */
    uint32_t rnr_index;    /* the request that got that NAK */
    uint32_t timeout_psn;  /* the oldest that was not acknowledged at that timeout */
    uint32_t verdict;      /* why its retries ran out */
    uint8_t early_posts;   /* a post was refused since it was not yet in RTS */
};

enum snapshot_drop_reason {
    SNAPSHOT_DROP_NONE,
    SNAPSHOT_DROP_NOT_READY, /* the QP was not yet in RTR */
    SNAPSHOT_DROP_NO_RECEIVE,
    SNAPSHOT_DROP_QKEY,
    SNAPSHOT_DROP_STRANGER, /* it came from another address than the peer's */
    SNAPSHOT_DROP_DUPLICATE,
};

/* (D) The last of a peer's packets that reached the QP and was not taken. */
struct snapshot_drop {
    uint64_t time;
    uint32_t received; /* `done` of its receive queue then */
    uint8_t reason;    /* enum snapshot_drop_reason */
};

/* (D) The peer may have changed or gone by when somebody asks, so this is kept as it was found. */
struct snapshot_verdict {
    struct snapshot_block block;
    uint8_t cause; /* enum snapshot_cause */
    char text[367];
};

struct snapshot_qp {
    struct snapshot_block block;
    struct snapshot_sq sq;
    struct snapshot_rq rq; /* of size 0 with an SRQ, where `done` still counts this QP's */
    uint32_t number;
    uint8_t type;  /* enum ibv_qp_type */
    uint8_t state; /* enum ibv_qp_state: see snapshot_set_state */
    uint8_t destroying;
    uint8_t unseen_posts; /* the program posts through a vendor's own interface */
    uint32_t mask;        /* of `requests` */

    uint32_t port, send_cq, recv_cq, srq;
    struct snapshot_events async_events;
    uint64_t state_time; /* when it entered its state */
    uint64_t ready_time; /* when it entered RTR */
    struct snapshot_path path;
    struct snapshot_failure failure;
    struct snapshot_delivery delivery;
    struct snapshot_drop drop;

    /* The send request with index i is at i & mask, from `freed` up to `posted`. */
    struct snapshot_request requests[];
};

enum snapshot_cm_state {
    SNAPSHOT_CM_IDLE, /* or bound, or resolving */
    SNAPSHOT_CM_RESOLVED,
    SNAPSHOT_CM_LISTENING,
    SNAPSHOT_CM_CONNECTING, /* rdma_connect has had no answer */
    SNAPSHOT_CM_REQUESTED,  /* a peer's request, which is neither accepted nor rejected */
    SNAPSHOT_CM_ACCEPTED,
    SNAPSHOT_CM_CONNECTED,
    SNAPSHOT_CM_CLOSED, /* disconnected, rejected or failed */
};

struct snapshot_cm_id {
    struct snapshot_block block;
    struct in6_addr local, peer;    /* all zeros is a wildcard, or unknown */
    uint16_t local_port, peer_port; /* in host order */
    uint32_t channel, port;
    uint32_t qp_number; /* or 0 */
    uint64_t state_time;
    struct snapshot_events events; /* the device sees no acknowledgement */
    uint8_t state;                 /* enum snapshot_cm_state */
    uint8_t destroying;            /* a thread is inside rdma_destroy_id */
};
