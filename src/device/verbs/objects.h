/*
 * The objects behind the handles that programs hold. The lock of its lane's engine guards a QP, CQ
 * or SRQ. The others are read under any engine's, and changed under all.
 */
#pragma once

#include <verbena/wire/route.h>

#include "common/notice/notice.h"
#include "device/verbs/capabilities.h"
#include "device/verbs/pages.h"

/* The device's own limits. A profile may lower them: see verbs_limit. */
enum {
    VERBS_MAX_QP = 65000,
    VERBS_MAX_WR = 32768,
    VERBS_MAX_SGE = 32,
    VERBS_MAX_INLINE = 1024,
    VERBS_MAX_RD_ATOMIC = 128,
    VERBS_MAX_CQE = 1 << 22,
    VERBS_MAX_KEYS = 1 << 20,    /* regions and windows together */
    VERBS_MAX_OBJECTS = 1 << 20, /* of each other kind */
    VERBS_MAX_GROUPS = 256,
    VERBS_PORT = 1,
    VERBS_LID = 1,
    VERBS_PKEY = 0xffff,
    VERBS_GRH_SIZE = 40,
};
#define VERBS_MAX_MESSAGE (UINT32_C(1) << 31)

/* What every object has. */
struct verbs_object {
    struct util_list node; /* in its context's list of that kind */
    struct verbs_device *device;
    enum verbs_kind kind;
    uint32_t number;    /* counts the process's objects of its kind from 1, as the layer does */
    uint32_t users;     /* objects that depend on it */
    uint32_t events;    /* asynchronous events that the program has read about it */
    bool library_owned; /* so it is not the program's leak */
    struct util_list unread_events;
    uint64_t locked_bytes; /* that an adapter would pin for it: see memlock.c */
};

/* A descriptor that is readable while a queue of events is not empty. */
struct verbs_queue {
    struct util_list events;
    pthread_mutex_t lock; /* a leaf: for those who hold one engine's lock */
    int fd;
    bool hung_up;
    struct snapshot_channel *shown;
};

/* A context, by the kernel's name: rdma-core's inline functions have taken verbs_context. */
struct verbs_ucontext {
    struct util_list node;
    struct util_list objects[VERBS_KINDS];
    struct verbs_queue async;
    struct verbs_context ibv;
};

struct verbs_pd {
    struct ibv_pd ibv;
    struct verbs_object object;
    struct verbs_pd *base; /* what keys are checked against: itself, or a parent domain's PD */
    struct verbs_td *td;
};

struct verbs_td {
    struct ibv_td ibv;
    struct verbs_object object;
};

/* One entry of the key table: the memory that a region or a bound window opens. */
struct verbs_key {
    uint32_t key;
    uint32_t access;
    uint64_t iova, length;
    uintptr_t memory;
    struct verbs_pd *pd;
    const struct verbs_pages *pages; /* of the region */
    struct verbs_qp *qp;             /* a bound window of type 2 serves this QP alone */
    uint32_t lkey;                   /* a region's; it is `key` except on the worst device */
    bool window;
    bool valid;
};

struct verbs_mr {
    struct ibv_mr ibv;
    struct verbs_object object;
    struct verbs_key key;
    struct verbs_pages pages;
    uint32_t withheld; /* on the worst device: the pieces of data that wait for it */
};

struct verbs_mw {
    struct ibv_mw ibv;
    struct verbs_object object;
    struct verbs_key key;
    struct verbs_mr *mr;      /* while bound */
    struct util_list qp_node; /* while key.qp is set: in its windows */
};

struct verbs_ah {
    struct ibv_ah ibv;
    struct verbs_object object;
    struct verbena_route path; /* with the source GID index and a bare LID resolved; no ports */
};

struct verbs_channel {
    struct ibv_comp_channel ibv;
    struct verbs_object object;
    struct verbs_queue queue; /* of CQs */
    struct engine *engine;    /* that of the last CQ to raise an event; it is read with no lock */
    uint32_t events;          /* in the queue; this and the next are read with no lock too */
    bool found_empty;         /* the last read of the empty channel failed with EAGAIN */
    unsigned servers;         /* threads that wait for it in engine_sleeper_serve */
    bool destroyed;           /* the last of them frees it */
};

struct verbs_xrcd {
    struct ibv_xrcd ibv;
    struct verbs_object object;
    uint64_t device, inode; /* handles with the same pair are one domain */
    int fd;                 /* holds the mark on its file, or is -1 */
};

struct verbs_recv {
    uint64_t wr_id;
    uint32_t length; /* of all entries together */
    uint32_t num_sge;
    struct ibv_sge sge[];
};

/* A QP's own receive queue, or a shared one. */
struct verbs_rq {
    char *slots;
    uint32_t stride, mask;
    uint32_t max_wr, max_sge;
    uint32_t head, tail;
    struct snapshot_rq *shown;
    struct verbs_pd *pd;
    struct verbs_cq *cq;   /* NULL in a plain SRQ, whose QPs name the CQ */
    struct verbs_srq *srq; /* the SRQ that this is part of, or NULL */
};

struct verbs_srq {
    struct ibv_srq ibv;
    struct verbs_object object;
    struct verbs_rq rq;
    struct snapshot_srq *shown;
    struct verbs_lane *lane;
    uint32_t limit;
    struct verbs_xrcd *xrcd; /* an XRC SRQ has a domain and a number */
    uint32_t number;
    struct util_list xrc_qps;  /* those whose last request named it */
    struct verbs_inbox *inbox; /* through which other processes reach it, or NULL */
};

/* A send request, however it was posted. */
struct verbs_wqe {
    uint64_t wr_id;
    uint8_t opcode; /* enum ibv_wr_opcode */
    uint8_t flags;  /* enum ibv_send_flags; IBV_SEND_SIGNALED includes the QP's sq_sig_all */
    uint8_t num_sge;
    uint8_t zero; /* instead of padding, which would reach the snapshot */
    uint32_t length;
    uint32_t immediate; /* in host order; or the key to invalidate */
    union {
        uint32_t rkey;
        uint32_t qkey; /* UD */
    };
    uint64_t remote_addr;
    uint32_t srq_number;
    union { /* the transport's own */
        uint32_t first_psn;
        uint32_t msn;
    };
    union {
        struct {
            uint64_t compare_add, swap;
        } atomic;
        struct {
            struct verbena_route path;
            uint32_t qp;
        } ud;
        struct {
            uint64_t addr, length;
            uint32_t window_key, new_key, region_key, access;
        } bind;
        struct {
            uint32_t length; /* of the remote range; the request itself has no data */
            uint8_t placement, selectivity;
        } flush;
    };
    struct ibv_sge sge[]; /* or `length` bytes of inline data */
};

/* The requests between ibv_wr_start and ibv_wr_complete. */
struct verbs_batch {
    pthread_mutex_t lock;
    struct verbs_wqe *wqe; /* the one being built, or NULL */
    uint32_t count;
    int error;
    bool addressed;
};

struct verbs_qp {
    union {
        struct ibv_qp ibv;
        struct ibv_qp_ex ex;
        struct { /* what ibv_qp_ex has gained since rdma-core 44 */
            char older[offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(void (*)(void))];
            void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
                             size_t length, uint8_t placement, uint8_t selectivity);
        } newer;
    };
    enum ibv_qp_state state; /* ibv.state is only what the program last set or saw */
    struct verbs_device *device;
    struct engine *engine;
    struct verbs_lane *lane;
    const struct verbs_transport *transport;
    void *transport_state;
    struct worst_qp *worst; /* NULL except on the worst device */
    struct counters_qp *counters;
    struct snapshot_qp *shown;
    struct verbs_pd *pd; /* for XRC, that of the SRQ which the current request names */
    struct verbs_sq *sq;
    struct verbs_rq *rq;     /* NULL if it cannot receive */
    struct verbs_recv *recv; /* the claimed receive, or NULL */
    uint32_t opcodes;        /* the bit 1 << opcode for each request that ibv_post_send takes */
    bool signal_all, extended;
    bool draining, drain_event; /* in SQD */
    bool failed;                /* an error, not a request or a disconnect, ended its service */
    bool established;           /* it has told of its first packet in RTR */
    bool was_reset;
    struct ibv_qp_attr attr;
    struct verbena_route path;
    struct verbs_rq own_rq;
    struct verbs_recv *shared_recv; /* room for a receive that was claimed from an SRQ */
    struct verbs_object object;
    struct verbs_batch batch;
    struct verbs_xrcd *xrcd;
    struct util_list xrc_node;     /* in the xrc_qps of the SRQ that `rq` is part of */
    struct verbs_qp *opened;       /* a handle from ibv_open_qp stands for this QP */
    bool closed;                   /* its creator has destroyed it, and other handles remain */
    struct util_list windows;      /* bound to it */
    uint32_t explained;            /* lines that verbs_qp_explain has printed */
    uint8_t notices[NOTICE_KINDS]; /* that it has given */
    uint32_t flushed_sends, flushed_recvs; /* not yet summed up for --explain */
    struct util_list groups;
    struct util_list lane_node;
    bool pinned;                   /* to the root */
    struct verbs_forward *forward; /* a Send on its way to another process's SRQ, or NULL */
    struct engine_timer overrun;   /* fails it after one of its completions was lost */
};

static inline struct verbs_ucontext *verbs_ucontext(struct ibv_context *context)
{
    return UTIL_CONTAINER(context, struct verbs_ucontext, ibv.context);
}

/* The other objects start with their handle. */
#define VERBS_FROM_HANDLE(name, handle)                                 \
    static inline struct verbs_##name *verbs_##name(struct handle *ibv) \
    {                                                                   \
        return (struct verbs_##name *)ibv;                              \
    }

VERBS_FROM_HANDLE(pd, ibv_pd)
VERBS_FROM_HANDLE(td, ibv_td)
VERBS_FROM_HANDLE(mr, ibv_mr)
VERBS_FROM_HANDLE(mw, ibv_mw)
VERBS_FROM_HANDLE(ah, ibv_ah)
VERBS_FROM_HANDLE(channel, ibv_comp_channel)
VERBS_FROM_HANDLE(xrcd, ibv_xrcd)
VERBS_FROM_HANDLE(srq, ibv_srq)
VERBS_FROM_HANDLE(qp, ibv_qp)
