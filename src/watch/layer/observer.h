/*
 * How the rules see a program. Any file of libverbena-check.so may define an observer:
 *
 *     WATCH_OBSERVER(fence) = {.room = {[WATCH_QP] = sizeof(struct reads)}, .posting = posting};
 *
 * The linker gathers them, so libverbena-watch.so has none. Every hook is optional, and runs on the
 * thread that made the call, whose stack may be small. The layer keeps errno for it. A hook must
 * not call a verb, block, or reach a cancellation point. objects.h has the order of the locks.
 */
#pragma once

#include "watch/layer/objects.h"

/* The calls other than posting, polling, arming and acknowledging. */
#define WATCH_VERBS(X)            \
    X(ibv_open_device)            \
    X(ibv_import_device)          \
    X(ibv_close_device)           \
    X(ibv_fork_init)              \
    X(ibv_get_async_event)        \
    X(ibv_alloc_pd)               \
    X(ibv_alloc_parent_domain)    \
    X(ibv_import_pd)              \
    X(ibv_unimport_pd)            \
    X(ibv_dealloc_pd)             \
    X(ibv_open_xrcd)              \
    X(ibv_close_xrcd)             \
    X(ibv_reg_mr) /* all forms */ \
    X(ibv_rereg_mr)               \
    X(ibv_import_mr)              \
    X(ibv_unimport_mr)            \
    X(ibv_dereg_mr)               \
    X(ibv_alloc_mw)               \
    X(ibv_dealloc_mw)             \
    X(ibv_create_ah)              \
    X(ibv_destroy_ah)             \
    X(ibv_create_comp_channel)    \
    X(ibv_destroy_comp_channel)   \
    X(ibv_create_cq) /* both */   \
    X(ibv_resize_cq)              \
    X(ibv_destroy_cq)             \
    X(ibv_get_cq_event)           \
    X(ibv_create_srq) /* both */  \
    X(ibv_modify_srq)             \
    X(ibv_destroy_srq)            \
    X(ibv_create_qp) /* both */   \
    X(ibv_open_qp)                \
    X(ibv_modify_qp)              \
    X(ibv_destroy_qp)             \
    X(ibv_attach_mcast)           \
    X(ibv_detach_mcast)           \
    X(rdma_create_event_channel)  \
    X(rdma_destroy_event_channel) \
    X(rdma_create_id)             \
    X(rdma_create_ep)             \
    X(rdma_migrate_id)            \
    X(rdma_destroy_id)            \
    X(rdma_destroy_ep)            \
    X(rdma_bind_addr)             \
    X(rdma_resolve_addr)          \
    X(rdma_resolve_route)         \
    X(rdma_listen)                \
    X(rdma_get_request)           \
    X(rdma_create_qp) /* both */  \
    X(rdma_destroy_qp)            \
    X(rdma_connect)               \
    X(rdma_accept)                \
    X(rdma_reject)                \
    X(rdma_establish)             \
    X(rdma_disconnect)            \
    X(rdma_get_cm_event)

enum watch_verb {
#define WATCH_VERB(name) WATCH_##name,
    WATCH_VERBS(WATCH_VERB)
#undef WATCH_VERB
    WATCH_VERB_COUNT
};

struct watch_call {
    enum watch_verb verb;
    const char *name; /* of the very function, such as "ibv_create_qp_ex" */
    /* What it acts on or waits for; for a call that creates, the context or PD. May be NULL. */
    struct watch_object *object;
    const void *caller; /* the return address */
    uint64_t began;

    /* The arguments, by verb. Those of creation are as the program gave them. */
    union {
        const struct ibv_qp_init_attr_ex *create_qp; /* `pd` is filled in for both forms */
        const struct ibv_srq_init_attr_ex *create_srq;
        const struct ibv_cq_init_attr_ex *create_cq;
        struct {
            const struct watch_mr *reg_mr; /* and ibv_rereg_mr: the region that it is to be */
            int rereg_flags;
        };
        const struct ibv_ah_attr *create_ah;
        const struct rdma_conn_param *connect; /* and rdma_accept; may be NULL */
        const struct sockaddr *address;        /* rdma_bind_addr; rdma_resolve_addr's peer */
        const union ibv_gid *group;
        const struct ibv_async_event *async_event; /* afterwards */
        const struct rdma_cm_event *cm_event;      /* likewise */
        int number; /* ibv_resize_cq's entries, rdma_listen's backlog, ibv_alloc_mw's type */
        struct {
            const struct ibv_qp_attr *attr;
            int mask;
        } modify_qp;
        struct {
            const struct ibv_srq_attr *attr;
            int mask;
        } modify_srq;
    };

    /* Afterwards. */
    uint64_t ended;
    int error; /* 0, or a positive errno */
    int kept_errno;
    struct watch_object *result; /* what it made, or what its event is about; or NULL */
};

/* Why the device no longer owns a request. */
enum watch_end {
    WATCH_END_COMPLETED, /* its own completion was polled, with any status */
    WATCH_END_IMPLIED,   /* unsignalled, and a later one's completion was polled */
    WATCH_END_REFUSED,   /* the post failed: it never was the device's */
    WATCH_END_FLUSHED,   /* its QP failed, and equal wr_ids hid which completion was its own */
    WATCH_END_RESET,
    WATCH_END_DESTROYED,
    WATCH_END_LOST, /* the layer cannot follow it further: conclude nothing */
};

struct watch_completion {
    struct watch_cq *cq;
    struct watch_qp *qp; /* NULL if it is destroyed, or another process's */
    /*
     * After an error only wr_id, status, vendor_err and qp_num mean anything. From an extended CQ
     * it has those, opcode, and for a receive or Read byte_len, and for a receive wc_flags.
     */
    const struct ibv_wc *wc;
    uint64_t time; /* may be 0 for a receive that has succeeded */
    bool in_doubt; /* it has failed, and may be that of a later send with the same wr_id */
};

struct watch_observer {
    int order; /* the lower is called first */
    /* The bytes that it wants in each kind of object, and in each request: see watch_room. */
    uint32_t room[WATCH_KINDS + 1];

    /* With watch.lock. */

    /* Once, before any other hook; and in the child of a fork when it first makes an object. */
    void (*start)(void);
    void (*before)(const struct watch_call *call);
    void (*after)(const struct watch_call *call); /* after `created`, `changed` and `destroyed` */
    void (*created)(struct watch_object *object);
    /* A QP's state, attributes or peer; a CQ's size; a region; a CM id; `unseen` of any. */
    void (*changed)(struct watch_object *object);
    /* Its requests have been released. Its handle is freed already. Also when its context closes.
     */
    void (*destroyed)(struct watch_object *object);
    /* Each 100 ms, on the layer's own thread. */
    void (*tick)(uint64_t now);
    /* In exit, after the program's handlers and every library's destructors. */
    void (*exiting)(void);
    void (*before_fork)(void);
    void (*after_fork)(bool in_child); /* in the child, every object is `inherited` */

    /* With the queue's lock, so they must not take watch.lock. */

    /* Before the real call, for each request in turn. It is not yet among the outstanding ones. */
    void (*posting)(struct watch_queue *queue, struct watch_request *request);
    /*
     * After it, with 0 or its errno. Refused requests are released after this hook, from `refused`
     * (or NULL) on, and are not among the outstanding ones.
     */
    void (*posted)(struct watch_queue *queue, int error, const struct watch_request *refused);
    /*
     * Once for each `posting`, before the call that shows its end returns to the program. `by` is
     * NULL unless it is completed or implied. The request is no longer among the outstanding ones.
     */
    void (*released)(struct watch_queue *queue, struct watch_request *request, enum watch_end end,
                     const struct watch_completion *by);

    /* With the CQ's lock. They may take the other two. */

    /* For each completion, after `released`. `queue` is NULL if no request was found for it. */
    void (*completed)(const struct watch_completion *completion, struct watch_queue *queue);
    /* After ibv_poll_cq, ibv_start_poll or ibv_next_poll has returned `got` of `wanted`. */
    void (*polled)(struct watch_cq *cq, int wanted, int got);

    /* With no lock. */

    void (*armed)(struct watch_cq *cq, int error);

    uint32_t room_at[WATCH_KINDS + 1]; /* the layer's own */
};

#define WATCH_OBSERVER(name)                                                                       \
    static struct watch_observer name;                                                             \
    static struct watch_observer *name##_entry __attribute__((used, section("watch_observers"))) = \
        &(name);                                                                                   \
    static struct watch_observer name

/* To use an observer's room above its definition. */
#define WATCH_DECLARE_OBSERVER(name) static struct watch_observer name

/* The observer's own bytes, aligned to 8. They are zero before `created` or `posting`. */
static inline void *watch_room(const struct watch_observer *observer,
                               const struct watch_object *object)
{
    return object->room + observer->room_at[object->kind];
}

static inline void *watch_request_room(const struct watch_observer *observer,
                                       const struct watch_request *request)
{
    return (char *)request + request->room_at + observer->room_at[WATCH_REQUEST];
}

/*
 * How many completions wait in a CQ, on any device; or -1 if that cannot be told now, as while
 * another thread polls it, or if it has time stamps or the like. The first `most` are copied to
 * `first`. The layer takes them out of the CQ and hands them to the program's next polls, in order.
 * A device that raises an event when a CQ is armed while not empty cannot do so for these, so look
 * only where the program would otherwise hang. Call it with watch.lock, and no queue's lock.
 */
int watch_cq_look(struct watch_cq *cq, struct ibv_wc *first, int most);

/* A call that a thread is inside, and since when. */
struct watch_wait {
    struct util_list node;
    uint32_t thread;
    const struct watch_call *call; /* without its arguments */
};

/*
 * With watch.lock: the waits of all threads. They are the calls that get an event, that destroy
 * what can have events, and the CM's synchronous ones. A non-blocking descriptor makes them short.
 */
extern WATCH_HIDDEN struct util_list watch_waits;
