/* Shared by the files of the layer. */
#pragma once

#include <errno.h>

#include "common/util/clock.h"
#include "watch/layer/next.h"
#include "watch/layer/observer.h"

#pragma GCC visibility push(hidden)

/* process.c */

extern struct watch_observer *__start_watch_observers[] __attribute__((weak)) WATCH_HIDDEN;
extern struct watch_observer *__stop_watch_observers[] __attribute__((weak)) WATCH_HIDDEN;

/* The bytes that all observers have in each kind of object, and in a request. */
extern uint32_t watch_rooms[WATCH_KINDS + 1];

/* Calls a hook of each observer that has it. */
#define WATCH_TELL(hook, ...)                                            \
    do {                                                                 \
        if (UTIL_UNLIKELY(watch.observed)) {                             \
            int told_errno = errno;                                      \
            for (struct watch_observer **told = __start_watch_observers; \
                 told < __stop_watch_observers; told++)                  \
                if ((*told)->hook)                                       \
                    (*told)->hook(__VA_ARGS__);                          \
            errno = told_errno;                                          \
        }                                                                \
    } while (0)

/* The program has asked for RDMA. Call it with no lock. */
void watch_start(void);

/*
 * Observers ask Verbena's device with watch.lock, so this has a fork take the two locks in that
 * order too. Call it once a context is open, with no lock.
 */
void watch_lock_before_the_device(void);

/* Set around a query that the layer makes for itself: see verbena_layer_is_asking. */
extern WATCH_THREAD_LOCAL bool watch_asking;

/* Set around ibv_alloc_pd and ibv_create_qp, to the return address: see verbena_layer_caller. */
extern WATCH_THREAD_LOCAL const void *watch_caller;

#define WATCH_ASK(function, ...)                      \
    ({                                                \
        __auto_type ask = WATCH_NEXT(function);       \
        watch_asking = true;                          \
        int answer = ask ? ask(__VA_ARGS__) : ENOSYS; \
        watch_asking = false;                         \
        answer;                                       \
    })

/* Whether the address lies in LIBRARY.so. It takes no lock. */
bool watch_code_is_in(const void *code, const char *library);
bool watch_code_is_ours(const void *code);

/* thread.c, with watch.lock */

/* Starts the layer's thread, or tells it of a new listener. */
void watch_wake_thread(void);
void watch_forget_thread(void);

/* calls.c. A wrapper calls the first three in this order, with no lock at the start. */

#define WATCH_CALL(verb_, object_, ...)                                     \
    {                                                                       \
        .verb = WATCH_##verb_, .name = #verb_, .object = (void *)(object_), \
        .caller = __builtin_return_address(0), __VA_ARGS__                  \
    }

void watch_before(struct watch_call *call);

/* Straight after the real call, with 0 or its positive errno. */
void watch_returned(struct watch_call *call, int error);

/* Puts errno back as the real call left it. */
void watch_after(struct watch_call *call);

/* watch_before, for a call that can sleep. watch_returned ends the wait. */
void watch_before_waiting(struct watch_call *call);
void watch_forget_waits(void);

/* watch_before and the other two, for a call that destroys `call->object`. */
void watch_before_destroying(struct watch_call *call);
void watch_after_destroying(struct watch_call *call, int error);

/* The whole of such a call, whose function returns an int. */
#define WATCH_DESTROY(verb, kind, handle, function)                          \
    ({                                                                       \
        struct watch_call call = WATCH_CALL(verb, watch_find(handle, kind)); \
        watch_before_destroying(&call);                                      \
        int result = (function)(handle);                                     \
        watch_after_destroying(&call, watch_error(result));                  \
        result;                                                              \
    })

/* The errno of a verb that returns either that or -1. */
static inline int watch_error(int result)
{
    return result == -1 ? errno ?: EINVAL : result < 0 ? -result : result;
}

static inline int watch_error_if_null(const void *made)
{
    return made ? 0 : errno ?: EINVAL;
}

/*
 * Declares `real`, the function behind a wrapper. A program can call one that its libraries lack,
 * since it finds ours: the wrapper then returns `failure`.
 */
#define WATCH_REAL_AS(function, name, failure)                       \
    __auto_type real = WATCH_NEXT_AS(__typeof__(&(function)), name); \
    if (UTIL_UNLIKELY(!real))                                        \
    return errno = ENOSYS, (failure)
#define WATCH_REAL(function, failure) WATCH_REAL_AS(function, #function, failure)

/* Begins the wrapper of a function for which we have no header. */
#define WATCH_UNDECLARED(type, name, ...) \
    WATCH_EXPORT type name(__VA_ARGS__);  \
    type name(__VA_ARGS__)

/* objects.c */

/* A zeroed object that nothing finds yet; or NULL, which is counted. Call it with no lock. */
void *watch_new(enum watch_kind kind, void *handle, struct ibv_context *context);

/* The object, if the real function has made it through another one that we replace; or NULL. */
void *watch_made_inside(struct watch_call *call, const void *handle, enum watch_kind kind);

/* Makes it known and shown, as the result of the call. Returns false if it had to be given up. */
bool watch_add(struct watch_call *call, struct watch_object *object);

/* The rest need watch.lock. */

void watch_changed(struct watch_object *object);
void watch_remove(struct watch_object *object);

/* For a new object that is not added after all. */
void watch_discard(struct watch_object *object);

/* Has the child of a fork follow an object that it inherited and uses afresh. It may be NULL. */
void watch_revive(struct watch_object *object);
void watch_inherit_objects(void);

void watch_count_lost(_Atomic uint64_t *count, uint64_t amount) UTIL_COLD;

/* device.c */

/* Follows a context, unless the layer does already. Returns NULL if there is no memory. */
struct watch_context *watch_adopt_context(struct watch_call *call, struct ibv_context *handle);

/* Ends a call that has tried to open a context, and returns that. */
struct ibv_context *watch_opened(struct watch_call *call, struct ibv_context *handle);

/* Asks for the state of a port. Call it without watch.lock. */
void watch_query_port(struct watch_context *context, unsigned number);

/* NULL if there is none of that number. */
static inline struct watch_port *watch_port(const struct watch_device *device, unsigned number)
{
    return number >= 1 && number <= device->attr.phys_port_cnt ? &device->ports[number - 1] : NULL;
}

static inline const struct ibv_context_ops *watch_real_ops(struct ibv_context *handle)
{
    struct watch_context *context = watch_find(handle, WATCH_CONTEXT);

    return context ? &context->real : &handle->ops;
}

static inline const struct verbs_context *watch_real_ex(struct ibv_context *handle)
{
    struct watch_context *context = watch_find(handle, WATCH_CONTEXT);

    return context ? &context->real_ex : verbs_get_ctx(handle);
}

/* Puts a wrapper in place of an operation that the context has. */
#define WATCH_REPLACE(context, operation, wrapper)                                            \
    do {                                                                                      \
        struct ibv_context_ops *ops = &((struct ibv_context *)(context)->object.handle)->ops; \
        if (ops->operation)                                                                   \
            ops->operation = (wrapper);                                                       \
    } while (0)

#define WATCH_REPLACE_EX(context, operation, wrapper)                  \
    do {                                                               \
        struct ibv_context *whole = (context)->object.handle;          \
        struct verbs_context *ex = verbs_get_ctx_op(whole, operation); \
        if (ex) {                                                      \
            (context)->real_ex.operation = ex->operation;              \
            ex->operation = (wrapper);                                 \
        }                                                              \
    } while (0)

/* Each file replaces its own. */
void watch_memory_operations(struct watch_context *context);
void watch_region_operations(struct watch_context *context);
void watch_cq_operations(struct watch_context *context);
void watch_srq_operations(struct watch_context *context);
void watch_qp_operations(struct watch_context *context);
void watch_post_operations(struct watch_context *context);
void watch_poll_operations(struct watch_context *context);
void watch_event_operations(struct watch_context *context);

/* memory.c and regions.c */

/* The PD, or the one that a parent domain stands for; or NULL. */
struct watch_pd *watch_protection(const struct ibv_pd *handle);

/* With watch.lock. */
void watch_index_region(struct watch_mr *mr, bool present);

/* cq.c, poll.c and held.c */

/* The attributes with the fields added that the layer reads of each completion. */
struct ibv_cq_init_attr_ex watch_cq_attributes(const struct ibv_cq_init_attr_ex *attr);

/* Whether that copy is whole. A newer program may have members that we do not know. */
static inline bool watch_can_copy_cq(const struct ibv_cq_init_attr_ex *attr)
{
    return attr->comp_mask < 2 * IBV_CQ_INIT_ATTR_MASK_PD;
}

/* Ends a call that has tried to create a CQ. */
void watch_cq_created(struct watch_call *call, struct ibv_cq *handle, bool extended);

void watch_wrap_polling(struct watch_cq *cq);

/* These serve what watch_cq_look has taken. They need the CQ's lock, and `held` not NULL. */
int watch_held_poll(struct watch_cq *cq, int count, struct ibv_wc *wc);
int watch_held_start(struct watch_cq *cq, struct ibv_poll_cq_attr *attr);
int watch_held_next(struct watch_cq *cq);
void watch_held_end(struct watch_cq *cq);
void watch_wrap_readers(struct watch_cq *cq);

/* qp.c, state.c and batch.c */

struct ibv_qp_init_attr_ex watch_qp_attributes(struct ibv_pd *pd,
                                               const struct ibv_qp_init_attr *attr);
struct ibv_qp_init_attr_ex watch_qp_attributes_ex(const struct ibv_qp_init_attr_ex *attr);

/* watch_returned for a call that has tried to create a QP, and got `cap`. Returns it, or NULL. */
struct watch_qp *watch_qp_created(struct watch_call *call, struct ibv_qp *handle,
                                  const struct ibv_qp_cap *cap);

/* Completions of the requests that it has may still come, though they are ended. */
void watch_expect_stale(struct watch_qp *qp);

void watch_wrap_batches(struct watch_qp *qp);

/* Asks the device, unless the QP with that serial is going. Call it without watch.lock. */
bool watch_query_qp(struct watch_qp *qp, uint64_t serial, struct ibv_qp_attr *attr, int mask);

/* With watch.lock: ends the QP's requests, and cuts it off from what points to it. */
void watch_close_qp(struct watch_qp *qp);

/* cm_ids.c */

/* With watch.lock: reads what the program's id has, unless it is going, and passes it on to its QP.
 */
void watch_sync_id(struct watch_cm_id *id);

/* These two need no lock. The first returns NULL if the id cannot be followed. */
struct watch_cm_id *watch_id_created(struct watch_call *call, struct rdma_cm_id *handle,
                                     enum watch_cm_state state);
void watch_note_cm_event(struct watch_cm_id *id, const struct rdma_cm_event *event);

/* vendor.c: notes that a function gives the program a way round the layer. `object` may be NULL. */
void watch_mark_unseen(struct watch_object *object, const char *function);

/* devx.c, in the child of a fork. */
void watch_forget_devx(void);

/* pairing.c */

/* The opcodes from IBV_WC_TM_ADD on have the bit of IBV_WC_RECV, and few are receives'. */
static inline bool watch_is_receive(enum ibv_wc_opcode opcode)
{
    return opcode & IBV_WC_RECV && (UTIL_LIKELY(opcode <= IBV_WC_RECV_RDMA_WITH_IMM) ||
                                    opcode == IBV_WC_TM_RECV || opcode == IBV_WC_TM_NO_TAG);
}

/* Pairs a completion that the program is about to get. */
void watch_complete(struct watch_cq *cq, const struct ibv_wc *wc, uint64_t now);

/* A poll has found the CQ empty, and `may_be_stale` or `has_guesses` is set. */
void watch_drained(struct watch_cq *cq) UTIL_COLD;

/* describe.c: the call as `trace --calls` prints it. */
void watch_describe(const struct watch_call *call, char *out, size_t size);

#pragma GCC visibility pop
