/* What the files of src/device/verbs share. Unless it says otherwise, a function needs the lock. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device/verbs/cq.h"
#include "device/verbs/gids.h"
#include "device/verbs/notice.h"
#include "device/verbs/publish.h"
#include "device/verbs/transport.h"
#include "device/verbs/verbs.h"
#include "device/verbs/worst/worst.h"

#define VERBS_BIT(number) (UINT32_C(1) << (number))
#define VERBS_REMOTE_RIGHTS \
    (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

/* Evaluates an int expression under the lock of a context's engine, off the data path. */
#define VERBS_LOCKED(context, expression)                     \
    ({                                                        \
        struct engine *locked_engine = verbs_engine(context); \
        engine_enter(locked_engine);                          \
        int locked_result = (expression);                     \
        engine_leave(locked_engine);                          \
        locked_result;                                        \
    })

static inline struct engine *verbs_engine(const struct ibv_context *context)
{
    return verbs_device(context)->engine;
}

/* A phrase for an explanation, returned by value so that it can stand in an argument list. */
struct verbs_text {
    char text[384];
};

/* device.c */

int verbs_check_port(const char *verb, uint32_t port);

/* context.c */

void verbs_contexts_init(struct verbs_device *device);
/* Refuses if the process has as many objects of the kind as the device allows. */
int verbs_check_quota(struct ibv_context *context, enum verbs_kind kind);
/* Enters a new object in its context's lists, and returns a handle number for it. */
uint32_t verbs_adopt(struct ibv_context *context, struct verbs_object *object,
                     enum verbs_kind kind);
void verbs_disown(struct verbs_object *object);
/* Refuses with EBUSY while other objects depend on this one; `users` says what those can be. */
int verbs_check_unused(const struct verbs_object *object, const char *verb, const char *users);

/* events.c */

int verbs_queue_open(struct verbs_queue *queue);
/* Without the lock: waits for a count, as read() does. */
int verbs_queue_take_count(struct verbs_queue *queue);
/* With a count, and any engine's lock. Returns -EAGAIN if its event was taken back meanwhile. */
int verbs_take_cq_event(struct verbs_channel *channel, struct ibv_cq **out, void **cq_context);
/* Its device has been removed: it stays readable, and gives EIO once it is empty. */
void verbs_queue_hang_up(struct verbs_queue *queue);
/* In the child after fork: the events so far are the parent's. */
void verbs_async_renew(struct verbs_ucontext *ucontext);
void verbs_channel_renew(struct verbs_channel *channel);
void verbs_async_close(struct verbs_ucontext *ucontext);
/* `object` is what the event is about, or NULL for the port. */
void verbs_raise(struct ibv_context *context, struct verbs_object *object,
                 struct ibv_async_event event);
/* Takes back the events about the object that the program has not read. */
void verbs_withdraw_events(struct ibv_context *context, struct verbs_object *object);
void verbs_notify_channel(struct verbs_cq *cq);
void verbs_leave_channel(struct verbs_cq *cq);
/* Without the lock: waits until the program has acknowledged the events that it has read. */
void verbs_await_acks(const char *verb, pthread_mutex_t *mutex, pthread_cond_t *cond,
                      const uint32_t *acknowledged, uint32_t read);

/* memlock.c */

/* What an adapter would lock for this memory; 0 on a device without a profile. */
uint64_t verbs_bytes_to_lock(const struct verbs_device *device, uintptr_t start, uint64_t length);
/* Refuses if the process may not lock `bytes` more, once it has unlocked `released`. */
int verbs_check_memlock(const struct verbs_device *device, const char *verb, uint64_t bytes,
                        uint64_t released);
void verbs_set_locked(struct verbs_object *object, uint64_t bytes);

/* keys.c */

/* Gives the entry a fresh, unpredictable key and enters it in the table. */
int verbs_key_add(struct verbs_keys *keys, struct verbs_key *key);
void verbs_key_remove(struct verbs_keys *keys, struct verbs_key *key);

/* The entry that has the index of this key, whatever its tag; or NULL. */
struct verbs_key *verbs_key_find(const struct verbs_device *device, uint32_t number);

/* The region of a key that is valid: its own, or the one to which its window is bound. */
static inline struct verbs_mr *verbs_key_region(struct verbs_key *key)
{
    return key->window ? UTIL_CONTAINER(key, struct verbs_mw, key)->mr
                       : UTIL_CONTAINER(key, struct verbs_mr, key);
}

/* Checks an access through a key, and explains nothing. `qp` is NULL for a local access. */
static UTIL_INLINE enum verbs_refusal verbs_key_check(uint32_t number, const struct verbs_pd *pd,
                                                      const struct verbs_qp *qp, uint64_t address,
                                                      uint64_t length, unsigned access,
                                                      void **memory)
{
    const struct verbs_keys *keys = &pd->object.device->keys;
    const struct verbs_key *key = keys->slots[number >> 8 & keys->mask];

    /* Either of a region's keys will do here. The worst device reports the wrong one. */
    if (UTIL_UNLIKELY(!key || key->key != number) && (!key || key->window || key->lkey != number))
        return VERBS_NO_SUCH_KEY;
    if (UTIL_UNLIKELY(key->window)) {
        if (!key->valid || !qp)
            return VERBS_NO_SUCH_KEY;
        if (key->qp && key->qp != qp)
            return VERBS_FOREIGN_KEY;
    }
    if (UTIL_UNLIKELY(key->pd != pd))
        return VERBS_FOREIGN_KEY;
    if (UTIL_UNLIKELY((key->access & access) != access))
        return VERBS_KEY_LACKS_RIGHT;

    uint64_t offset = address - key->iova;
    if (UTIL_UNLIKELY(address < key->iova || offset > key->length || length > key->length - offset))
        return length && address + (length - 1) < address ? VERBS_ADDRESS_WRAPS
                                                          : VERBS_OUT_OF_BOUNDS;
    *memory = (void *)(key->memory + (uintptr_t)offset);
    if (UTIL_UNLIKELY(key->pages->lost_end) &&
        verbs_pages_lost(key->pages, (uintptr_t)*memory, length))
        return VERBS_MEMORY_GONE;
    return VERBS_ALLOWED;
}

/* Why verbs_key_check refused. `name` is "lkey" or "rkey". */
struct verbs_text verbs_key_reason(enum verbs_refusal refusal, const char *name, uint32_t number,
                                   const struct verbs_pd *pd, uint64_t address, uint64_t length,
                                   unsigned access) UTIL_COLD;

/* mw.c */

enum ibv_wc_status verbs_bind_window(struct verbs_qp *qp, const struct verbs_wqe *wqe);
/* Returns NULL, or why the key cannot be invalidated through this QP. */
const char *verbs_invalidate(struct verbs_qp *qp, uint32_t rkey);
void verbs_unbind_windows_of(struct verbs_qp *qp);

/* guard.c */

/* These need no lock. */
void verbs_guard_install(void);
/* Whether the byte can be read, or written. It keeps its value. */
bool verbs_guard_probe(void *byte, bool write);

/* ah.c */

int verbs_resolve_path(struct verbs_device *device, const char *verb,
                       const struct ibv_ah_attr *attr, struct verbena_route *path);
/* The IP group that a multicast GID stands for. Returns false for any other GID. */
bool verbs_group_of(const union ibv_gid *gid, struct in6_addr *group);

/* cq_ex.c, wr.c: fill in the tables of the extended interfaces. */

void verbs_cq_ex_init(struct ibv_cq_ex *cq);
void verbs_wr_init(struct ibv_qp_ex *qp);

/* rq.c */

/* Sizes and allocates a queue, or resizes it and keeps its receives. */
int verbs_rq_size(struct verbs_rq *rq, uint32_t max_wr, uint32_t max_sge);
int verbs_rq_post(struct verbs_rq *rq, const char *verb, struct ibv_recv_wr *wr,
                  struct ibv_recv_wr **bad);
/* Completes the claimed receive, and leaves the QP as it is. */
void verbs_rq_complete_in_error(struct verbs_qp *qp, enum ibv_wc_status status);
void verbs_rq_flush(struct verbs_qp *qp);

/* sq.c */

/* Indexes run freely: freed <= done <= started <= rung <= posted. */
struct verbs_sq {
    uint32_t stride, mask;
    uint32_t posted;
    uint32_t rung;    /* the doorbell: the transport knows of the requests before this one */
    uint32_t started; /* the transport has been given the requests before this one */
    uint32_t done;
    uint32_t freed;
    struct snapshot_qp *shown; /* the QP's */
    _Alignas(64) char slots[];
};

/* What every request has. */
struct verbs_request {
    uint64_t wr_id;
    unsigned opcode, flags;
    uint32_t immediate, rkey, srq_number;
    uint64_t remote_addr;
};

/*
 * Posting, in steps that ibv_post_send and ibv_wr_* share. They need no lock. The first starts a
 * request with no data in the slot that lies `ahead` of the tail.
 */
int verbs_sq_add(const struct verbs_qp *qp, uint32_t ahead, const struct verbs_request *request,
                 struct verbs_wqe **wqe);
int verbs_sq_set_sges(struct verbs_qp *qp, struct verbs_wqe *wqe, const struct ibv_sge *list,
                      size_t count);
int verbs_sq_add_inline(const struct verbs_qp *qp, struct verbs_wqe *wqe, const void *data,
                        size_t length);
int verbs_sq_set_address(const struct verbs_qp *qp, struct verbs_wqe *wqe, struct ibv_ah *ah,
                         uint32_t remote_qp, uint32_t qkey);
int verbs_sq_set_bind(const struct verbs_qp *qp, struct verbs_wqe *wqe, const struct ibv_mw *mw,
                      enum ibv_mw_type type, uint32_t new_key, const struct ibv_mw_bind_info *info);
/* Makes a Flush of what was added as a Read: like one, it waits for its response. */
int verbs_sq_set_flush(const struct verbs_qp *qp, struct verbs_wqe *wqe, size_t length,
                       uint8_t placement, uint8_t selectivity);

static inline bool verbs_qp_can_flush(const struct verbs_qp *qp)
{
    return qp->ibv.qp_type == IBV_QPT_RC && verbs_has_flush(qp->device);
}

/* Refuses unless the QP takes requests. If it does, the next call hands over `count` slots. */
int verbs_sq_check_state(const struct verbs_qp *qp);
void verbs_sq_publish(struct verbs_qp *qp, uint32_t count);
void verbs_sq_flush(struct verbs_qp *qp);

/* srq.c */

void verbs_srq_limit_reached(struct verbs_srq *srq) UTIL_COLD;

/* domain.c */

bool verbs_same_xrcd(const struct verbs_xrcd *a, const struct verbs_xrcd *b);

/* qp.c */

/* Cuts a QP off from its transport for good. If `forked`, nothing is sent to its peer. */
void verbs_qp_orphan(struct verbs_qp *qp, bool forked);

/* attach.c */

void verbs_detach_all(struct verbs_qp *qp, bool forked);

/* state.c */

/* Enters a state, and does what the state demands. Returns the transport's error, if any. */
int verbs_qp_enter(struct verbs_qp *qp, enum ibv_qp_state state, int mask);
void verbs_qp_check_drained(struct verbs_qp *qp);
void verbs_qp_sum_up_flushes(struct verbs_qp *qp);
/* Among the QPs that verbs_qp_connected has connected; or NULL. */
struct verbs_qp *verbs_qp_find_by_ports(const struct verbs_device *device, uint16_t source,
                                        uint16_t destination);
void verbs_qp_forget_ports(struct verbs_qp *qp);

/* explain.c */

struct verbs_text verbs_access_text(unsigned access);
struct verbs_text verbs_mask_text(unsigned mask);
struct verbs_text verbs_text(const char *format, ...) UTIL_COLD UTIL_PRINTF(1, 2);
