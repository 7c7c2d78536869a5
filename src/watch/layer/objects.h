/*
 * What the layer knows of a program's objects and requests. Observers only read it.
 *
 * Locks, in the order in which they are taken:
 *
 *   cq->lock, queue->post_lock   held across the real poll or post, and from ibv_start_poll or
 *                                ibv_wr_start to its end; the first only if there are observers,
 *                                who never take either.
 *   watch.lock                   the lists of objects, and every field with no other lock named.
 *   queue->lock                  a queue's outstanding requests. Take one at a time.
 *
 * The layer holds neither of the last two across a call into the device, but observers may hold
 * watch.lock, as for watch_cq_look. So nothing that the device calls may take it.
 *
 * An object's memory is only ever reused for another of its kind. So a pointer that has outlived
 * its object is safe to read, and `serial` tells.
 */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "common/util/list.h"
#include "watch/layer/map.h"

enum watch_kind {
    WATCH_CONTEXT,
    WATCH_PD,
    WATCH_XRCD,
    WATCH_MR,
    WATCH_MW,
    WATCH_AH,
    WATCH_CHANNEL,
    WATCH_CQ,
    WATCH_SRQ,
    WATCH_QP,
    WATCH_CM_CHANNEL,
    WATCH_CM_ID,
    WATCH_KINDS,
    WATCH_REQUEST = WATCH_KINDS, /* no object, but observers have room in it too */
};

/* The first member of every object. */
struct watch_object {
    enum watch_kind kind;
    bool inherited;  /* it is the parent's, from before fork: its use is not followed */
    bool by_library; /* librdmacm made it, inside one of its own calls */
    bool dying;      /* a call that destroys it is under way */
    uint32_t number; /* counts the objects of its kind in this process, from 1 */
    uint64_t serial; /* unique in the process; 0 once it is destroyed */
    uint64_t created;
    void *handle;                  /* the program's struct ibv_qp, and so on */
    struct watch_context *context; /* NULL for the CM's objects */
    struct util_list node;         /* in watch.objects[kind], oldest first */
    char *room;                    /* see watch_room */

    /* Asynchronous events about it, or for a CM id the CM's, that the program has got. */
    uint32_t events_got, events_acked;

    /* Its places in what the process shows. */
    void *counters, *snapshot, *journal;
};

/* As it was when the program last opened the device, or used the port, or read its event. */
struct watch_port {
    struct ibv_port_attr attr;
    struct in6_addr gid; /* the first */
    void *snapshot;
};

/* An adapter or one of Verbena's devices. It stays until the process ends. */
struct watch_device {
    struct watch_device *next;
    char name[IBV_SYSFS_NAME_MAX];
    bool is_verbena, is_iwarp;
    struct ibv_device_attr attr;
    struct watch_port *ports; /* attr.phys_port_cnt of them, from port 1 */
    bool failed;
    _Atomic bool queried; /* the program has asked for `attr` */
    struct watch_map qps; /* by number */
    void *counters;
};

struct watch_context {
    struct watch_object object;
    struct watch_device *device;
    struct ibv_context_ops real;
    struct verbs_context real_ex; /* only the operations that the layer replaces */
};

struct watch_pd {
    struct watch_object object;
    struct watch_pd *protection; /* itself, or the PD that a parent domain stands for */
};

enum watch_memory {
    WATCH_MEMORY_HOST,
    WATCH_MEMORY_DMABUF,
    WATCH_MEMORY_DEVICE,
    WATCH_MEMORY_NULL,
    WATCH_MEMORY_IMPORTED,
};

/* An SGE's address A lies at `address + (A - iova)`, if the memory is the host's. */
struct watch_mr {
    struct watch_object object;
    struct watch_pd *pd; /* never a parent domain; NULL if unknown. The same in all below. */
    enum watch_memory memory;
    uintptr_t address;
    uint64_t length, iova;
    unsigned access;
    uint32_t lkey, rkey;
};

struct watch_ah {
    struct watch_object object;
    struct ibv_ah_attr attr;
    struct in6_addr peer; /* the GID; all zero on a path that has only a LID */
};

struct watch_channel {
    struct watch_object object;
    int fd;
    _Atomic uint32_t waiters;
};

enum watch_arming {
    WATCH_NOT_ARMED,
    WATCH_ARMED_SOLICITED,
    WATCH_ARMED,
};

struct watch_cq {
    struct watch_object object;
    struct watch_channel *channel; /* or NULL */
    uint32_t asked, size;          /* entries: what the program asked for, and what it got */
    bool extended;
    const char *unseen; /* the vendor's function through which it can be polled, or NULL */

    /* Armed from just before ibv_req_notify_cq until the program gets the event. */
    _Atomic(enum watch_arming) arming;
    _Atomic uint64_t arms, events_got, events_acked;

    atomic_bool
        armed_again; /* perhaps after its event was raised, so that one does not disarm it */

    struct watch_lock lock;
    _Atomic uint64_t polls, completions; /* calls, and what they returned */
    struct watch_srq *_Atomic last_srq;  /* for a receive whose QP is not known */
    atomic_bool may_be_stale; /* a QP was reset or destroyed since it was last found empty */
    _Atomic uint32_t drains;  /* how often that has been cleared */
    atomic_bool has_guesses;  /* see watch_queue.guessed */
    bool overrun;
    bool has_extras;         /* its completions have more than a struct ibv_wc holds */
    struct watch_held *held; /* see watch_cq_look */
    int (*real_poll)(struct ibv_cq *cq, int count, struct ibv_wc *wc);
    struct ibv_cq_ex real_ex; /* only its functions */
};

/* Opcodes that older headers lack. A receive's is the layer's own. */
enum {
    WATCH_WR_FLUSH = 14,
    WATCH_WR_ATOMIC_WRITE = 15,
    WATCH_WR_RECV = 128,
};

/* A work request, however it was posted. It does not move while it is outstanding. */
struct watch_request {
    struct util_list node;
    struct watch_request *next_in_call, *next_in_bucket;
    uint64_t wr_id;
    uint64_t sequence; /* its place in its queue, from 0 */
    uint64_t posted;   /* see watch_queue_publish */
    uint64_t length;   /* of its data */
    uint8_t opcode;    /* enum ibv_wr_opcode, or one of the above */
    uint8_t flags;     /* enum ibv_send_flags. Signalled on a receive, and under sq_sig_all. */
    uint8_t sge_count;
    bool outstanding;
    uint32_t rkey; /* the peer's key; or the one to invalidate or bind; or on UD the Q_Key */
    uint64_t remote_address;
    struct watch_ah *ah; /* on UD and SRD, or NULL */
    uint32_t room_at;
    /* Kept only for observers. Those of inline data have no meaningful key. */
    struct ibv_sge sges[];
};

enum watch_queue_kind {
    WATCH_SEND_QUEUE,
    WATCH_RECEIVE_QUEUE,
    WATCH_SHARED_QUEUE,
};

/* The requests that were posted and are not known to have ended, in the order of posting. */
struct watch_queue {
    enum watch_queue_kind kind;
    struct watch_qp *qp;   /* NULL in an SRQ */
    struct watch_srq *srq; /* NULL in a QP */
    struct watch_cq *cq;   /* NULL in an SRQ other than XRC's, and in a queue that the QP lacks */
    uint32_t asked, depth; /* requests: what the program asked for, and what it got */
    uint32_t max_sge;
    bool unordered;    /* its requests may complete in any order */
    atomic_bool blind; /* a vendor's interface is in use: each request ends as lost once posted */
    uint32_t slack;    /* in an SRQ, how many completions its CQs can hold */

    /* For the holder of `post_lock`. The requests lie on a circle: outstanding, then free ones. */
    struct watch_request *_Atomic free; /* the first after the outstanding ones */
    _Atomic uint64_t posted;
    struct watch_request *first_in_call, *last_in_call;
    uint32_t in_call, missed_in_call;
    uint32_t capacity, request_size, kept_sges;
    uint8_t flags_in_call; /* those that any of its requests has */
    uint64_t last_post;
    struct watch_chunk *chunks;

    /* Under `lock`. */
    struct watch_request *_Atomic oldest;
    _Atomic uint64_t ended;
    uint32_t ended_at_reset; /* the snapshot counts a QP's receives from there */
    bool open;    /* it is followed: its object is whole, and neither destroyed nor inherited */
    bool guessed; /* equal wr_ids left open which request failed */
    _Atomic uint32_t
        stale_until; /* completions may be from before a reset until cq->drains is this */
    struct watch_bucket *buckets; /* an SRQ's requests by wr_id */
    uint32_t bucket_mask;

    /* Last, since they outlast the object: a poll may take them while it is destroyed. */
    struct watch_lock post_lock, lock;
};

struct watch_srq {
    struct watch_object object;
    struct watch_pd *pd;
    const char *unseen;
    int (*real_post)(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
    struct watch_queue queue;
};

/* struct ibv_qp_ex as rdma-core 65 has it. */
struct watch_qp_ex {
    union {
        struct ibv_qp_ex ex;
        struct {
            char older[offsetof(struct ibv_qp_ex, wr_abort) + sizeof(void *)];
            void (*wr_atomic_write)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
                                    const void *value);
            void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length,
                             uint8_t placement, uint8_t selectivity);
        };
    };
};

struct watch_qp {
    struct watch_object object;
    struct watch_pd *pd;
    struct watch_srq *srq;     /* or NULL */
    struct watch_cm_id *cm_id; /* or NULL */
    uint32_t number;
    enum ibv_qp_type type;
    bool signals_all;
    bool is_srd;       /* EFA's: each request names its peer, and one that fails stops no other */
    uint64_t send_ops; /* its send_ops_flags, or 0 */
    struct ibv_qp_cap asked; /* attr.cap is what it got */
    const char *unseen;      /* the vendor's function through which it can post, or NULL */

    /* As far as calls, completions and events have shown it. */
    _Atomic(enum ibv_qp_state) state;
    _Atomic bool failed; /* a completion has had an error since the last reset */

    /* What ibv_modify_qp has set since the last reset; on iWARP, what the kernel has. */
    struct ibv_qp_attr attr;
    int attr_mask;
    enum ibv_mtu port_mtu; /* the active one, or 0 */
    uint16_t lid;
    /* GIDs, or on iWARP the CM's addresses; all zero where unknown. */
    struct in6_addr local, peer;
    uint32_t peer_qp;               /* 0 if unknown, as on iWARP */
    uint16_t local_port, peer_port; /* the CM's, or 0 */

    int (*real_post_send)(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
    int (*real_post_recv)(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
    struct watch_qp_ex real_ex; /* only its functions */
    struct watch_lock
        query_lock; /* held while the layer queries it, which delays its destruction */
    _Alignas(64) struct watch_queue send;
    _Alignas(64) struct watch_queue receive;
};

struct watch_cm_channel {
    struct watch_object object;
    int fd;
};

enum watch_cm_state {
    WATCH_CM_IDLE,
    WATCH_CM_BOUND,
    WATCH_CM_LISTENING,
    WATCH_CM_RESOLVING,
    WATCH_CM_RESOLVED,
    WATCH_CM_REQUESTED, /* a peer's request awaits rdma_accept or rdma_reject */
    WATCH_CM_CONNECTING,
    WATCH_CM_ESTABLISHED,
    WATCH_CM_DISCONNECTING,
    WATCH_CM_CLOSED,
};

struct watch_cm_id {
    struct watch_object object;
    struct watch_cm_channel *channel; /* NULL if its calls are synchronous */
    struct watch_device *device;      /* or NULL */
    struct watch_qp *qp;              /* or NULL */
    enum watch_cm_state state;
    bool passive;
    enum rdma_port_space port_space;
    struct in6_addr local, peer;
    uint16_t local_port, peer_port;
    /* What each side gave to rdma_connect or rdma_accept, without the private data. */
    struct rdma_conn_param ours, theirs;
    bool has_ours, has_theirs; /* `theirs` is as the event has it: from our point of view */
};

struct watch {
    struct watch_map handles; /* every object, by the program's pointer */
    bool on_verbena;          /* Verbena's device stands behind the layer, and so no adapter does */
    bool observed;            /* the library has observers */

    _Alignas(64) struct watch_map keys; /* regions: see watch_find_mr */

    _Alignas(64) struct watch_lock lock;
    struct util_list objects[WATCH_KINDS];
    struct watch_device *devices;
    const char *unseen; /* the first of a vendor's functions that hides requests, or NULL */

    /* What the layer could not follow. */
    _Atomic uint64_t lost_objects, lost_requests, unpaired_completions;
};

extern WATCH_HIDDEN struct watch watch;

/* With watch.lock. Declares `item`, a pointer to `type`, such as struct watch_qp. */
#define watch_for_each(item, kind, type) \
    util_list_for_each (item, &watch.objects[kind], type, object.node)

/* With the queue's lock. Declares `request`, from the oldest to the newest. */
#define watch_for_each_request(request, queue)                                               \
    for (struct watch_request * (request) = (queue)->oldest, *request##_end = (queue)->free; \
         (request) != request##_end; (request) = watch_next_request(request))

static inline struct watch_request *watch_next_request(const struct watch_request *request)
{
    return UTIL_CONTAINER(request->node.next, struct watch_request, node);
}

static inline uint32_t watch_outstanding(const struct watch_queue *queue)
{
    uint64_t ended = atomic_load_explicit(&queue->ended, memory_order_acquire);

    return (uint32_t)(atomic_load_explicit(&queue->posted, memory_order_relaxed) - ended);
}

/* The look-ups need no lock, and return NULL for what the layer does not know. */

static inline void *watch_find(const void *handle, enum watch_kind kind)
{
    struct watch_object *object = watch_map_get(&watch.handles, (uintptr_t)handle);

    return UTIL_LIKELY(object && object->kind == kind) ? object : NULL;
}

static inline struct watch_qp *watch_find_qp(const struct watch_device *device, uint32_t number)
{
    return watch_map_get(&device->qps, number);
}

static inline uint64_t watch_key(const struct watch_context *context, uint32_t key, bool remote)
{
    return (uint64_t)context->object.number << 33 | (uint64_t)remote << 32 | key;
}

/* A region of the context, by its lkey or, if `remote`, by its rkey. */
static inline struct watch_mr *watch_find_mr(const struct watch_context *context, uint32_t key,
                                             bool remote)
{
    return watch_map_get(&watch.keys, watch_key(context, key, remote));
}
