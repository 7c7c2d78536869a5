/*
 * The vendors' own interfaces. What they make is followed like any other object. But some hand the
 * program a queue's memory, or other ways to post, and the layer then says that it cannot see all.
 *
 * Their headers are not needed: what follows the standard arguments is passed on unread.
 */
#include "common/util/sys.h"
#include "watch/layer/queue.h"

static void mark_qp(struct watch_qp *qp, const char *function)
{
    if (qp->unseen)
        return;
    qp->unseen = function;
    qp->send.blind = true;
    qp->receive.blind = true;
    watch_queue_end_all(&qp->send, WATCH_END_LOST);
    watch_queue_end_all(&qp->receive, WATCH_END_LOST);
    watch_changed(&qp->object);
}

static void mark_srq(struct watch_srq *srq, const char *function)
{
    if (srq->unseen)
        return;
    srq->unseen = function;
    srq->queue.blind = true;
    watch_queue_end_all(&srq->queue, WATCH_END_LOST);
    watch_changed(&srq->object);
}

void watch_mark_unseen(struct watch_object *object, const char *function)
{
    UTIL_KEEP_ERRNO;

    watch_start();
    WATCH_HOLD(&watch.lock);
    watch.unseen = watch.unseen ?: function;
    journal_add(&watch_journal, JOURNAL_VENDOR_CALLS, 1);
    if (!object || object->inherited)
        return;
    if (object->kind == WATCH_QP) {
        struct watch_qp *qp = (struct watch_qp *)object;

        mark_qp(qp, function);
        /* Its receives may complete where the layer does not see it. */
        if (qp->srq && qp->receive.cq && qp->receive.cq->unseen)
            mark_srq(qp->srq, function);
        return;
    }
    if (object->kind == WATCH_SRQ) {
        mark_srq((struct watch_srq *)object, function);
    } else {
        ((struct watch_cq *)object)->unseen = function;
        watch_changed(object);
        watch_for_each (srq, WATCH_SRQ, struct watch_srq)
            if ((void *)srq->queue.cq == object)
                mark_srq(srq, function);
    }
    watch_for_each (qp, WATCH_QP, struct watch_qp) {
        if ((void *)qp->send.cq == object || (void *)qp->receive.cq == object ||
            (void *)qp->srq == object)
            mark_qp(qp, function);
        if (qp->srq && (void *)qp->receive.cq == object)
            mark_srq(qp->srq, function);
    }
}

WATCH_UNDECLARED(struct ibv_context *, mlx5dv_open_device, struct ibv_device *device, void *attr)
{
    WATCH_REAL(mlx5dv_open_device, NULL);
    struct watch_call call = WATCH_CALL(ibv_open_device, NULL);

    call.name = __func__;
    watch_before(&call);
    return watch_opened(&call, real(device, attr));
}

/* QPs and CQs */

static struct ibv_qp *qp_made(struct watch_call *call, struct ibv_qp *handle,
                              const struct ibv_qp_cap *cap)
{
    struct watch_qp *qp = watch_qp_created(call, handle, cap);

    /* EFA's SRD delivers in any order. */
    if (qp && qp->type == IBV_QPT_DRIVER && !strncmp(call->name, "efadv", strlen("efadv")))
        qp->is_srd = qp->send.unordered = qp->receive.unordered = true;
    watch_after(call);
    return handle;
}

#define CREATE_QP(attributes, real_call)                                                        \
    ({                                                                                          \
        struct ibv_qp_init_attr_ex asked = (attributes);                                        \
        struct watch_call call =                                                                \
            WATCH_CALL(ibv_create_qp, watch_find(context, WATCH_CONTEXT), .create_qp = &asked); \
        call.name = __func__;                                                                   \
        watch_before(&call);                                                                    \
        qp_made(&call, real_call, &attr->cap);                                                  \
    })

#define QP_CREATOR(name)                                                           \
    WATCH_UNDECLARED(struct ibv_qp *, name, struct ibv_context *context,           \
                     struct ibv_qp_init_attr_ex *attr, void *more)                 \
    {                                                                              \
        WATCH_REAL(name, NULL);                                                    \
        return CREATE_QP(watch_qp_attributes_ex(attr), real(context, attr, more)); \
    }

QP_CREATOR(mlx5dv_create_qp)
QP_CREATOR(mlx4dv_create_qp)
QP_CREATOR(hnsdv_create_qp)

WATCH_UNDECLARED(struct ibv_qp *, efadv_create_qp_ex, struct ibv_context *context,
                 struct ibv_qp_init_attr_ex *attr, void *more, uint32_t size)
{
    WATCH_REAL(efadv_create_qp_ex, NULL);

    return CREATE_QP(watch_qp_attributes_ex(attr), real(context, attr, more, size));
}

WATCH_UNDECLARED(struct ibv_qp *, efadv_create_driver_qp, struct ibv_pd *pd,
                 struct ibv_qp_init_attr *attr, uint32_t type)
{
    WATCH_REAL(efadv_create_driver_qp, NULL);
    struct ibv_context *context = pd->context;

    return CREATE_QP(watch_qp_attributes(pd, attr), real(pd, attr, type));
}

#define CREATE_CQ(...)                                                                        \
    ({                                                                                        \
        struct ibv_cq_init_attr_ex fuller = watch_cq_attributes(attr);                        \
        struct watch_call call =                                                              \
            WATCH_CALL(ibv_create_cq, watch_find(context, WATCH_CONTEXT), .create_cq = attr); \
        call.name = __func__;                                                                 \
        watch_before(&call);                                                                  \
        struct ibv_cq_ex *handle =                                                            \
            real(context, watch_can_copy_cq(attr) ? &fuller : attr, __VA_ARGS__);             \
        watch_cq_created(&call, ibv_cq_ex_to_cq(handle), true);                               \
        if (call.result)                                                                      \
            ((struct watch_cq *)call.result)->has_extras = true;                              \
        handle;                                                                               \
    })

WATCH_UNDECLARED(struct ibv_cq_ex *, mlx5dv_create_cq, struct ibv_context *context,
                 struct ibv_cq_init_attr_ex *attr, void *more)
{
    WATCH_REAL(mlx5dv_create_cq, NULL);

    return CREATE_CQ(more);
}

WATCH_UNDECLARED(struct ibv_cq_ex *, efadv_create_cq, struct ibv_context *context,
                 struct ibv_cq_init_attr_ex *attr, void *more, uint32_t size)
{
    WATCH_REAL(efadv_create_cq, NULL);

    return CREATE_CQ(more, size);
}

/* Ways round the layer */

static void mark(const void *handle, enum watch_kind kind, const char *function)
{
    watch_mark_unseen(watch_find(handle, kind), function);
}

/* Every vendor's structure begins with the QP and the CQ, and a bit of `which` names each. */
struct exposed {
    struct {
        void *in, *out;
    } objects[3];
};

static int exposed(int result, const struct exposed *objects, uint64_t which, const char *function)
{
    static const enum watch_kind kinds[] = {WATCH_QP, WATCH_CQ, WATCH_SRQ};

    for (size_t i = 0; i < UTIL_COUNT(kinds) && !result; i++)
        if (which & 1U << i)
            mark(objects->objects[i].in, kinds[i], function);
    return result;
}

#define EXPOSER(name)                                                    \
    WATCH_UNDECLARED(int, name, struct exposed *objects, uint64_t which) \
    {                                                                    \
        WATCH_REAL(name, ENOSYS);                                        \
        return exposed(real(objects, which), objects, which, __func__);  \
    }

EXPOSER(mlx5dv_init_obj)
EXPOSER(mlx4dv_init_obj)
EXPOSER(manadv_init_obj)

WATCH_UNDECLARED(void *, mlx5dv_qp_ex_from_ibv_qp_ex, struct ibv_qp_ex *handle)
{
    WATCH_REAL(mlx5dv_qp_ex_from_ibv_qp_ex, NULL);
    void *extension = real(handle);
    const struct watch_qp *qp = watch_find(handle, WATCH_QP);

    /* Programs call it for each request. */
    if (extension && !(qp && qp->unseen))
        mark(handle, WATCH_QP, __func__);
    return extension;
}

WATCH_UNDECLARED(int, efadv_query_qp_wqs, struct ibv_qp *handle, void *send, void *receive,
                 uint32_t size)
{
    WATCH_REAL(efadv_query_qp_wqs, ENOSYS);
    int result = real(handle, send, receive, size);

    if (!result)
        mark(handle, WATCH_QP, __func__);
    return result;
}

WATCH_UNDECLARED(int, efadv_query_cq, struct ibv_cq *handle, void *attr, uint32_t size)
{
    WATCH_REAL(efadv_query_cq, ENOSYS);
    int result = real(handle, attr, size);

    if (!result)
        mark(handle, WATCH_CQ, __func__);
    return result;
}
