/* Making and destroying CQs and their channels. */
#include "watch/layer/internal.h"

WATCH_EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    WATCH_REAL(ibv_create_comp_channel, NULL);
    struct watch_call call =
        WATCH_CALL(ibv_create_comp_channel, watch_find(context, WATCH_CONTEXT));

    watch_before(&call);
    struct ibv_comp_channel *handle = real(context);

    watch_returned(&call, watch_error_if_null(handle));
    struct watch_channel *channel = handle ? watch_new(WATCH_CHANNEL, handle, context) : NULL;

    if (channel) {
        channel->fd = handle->fd;
        watch_add(&call, &channel->object);
    }
    watch_after(&call);
    return handle;
}

WATCH_EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *handle)
{
    WATCH_REAL(ibv_destroy_comp_channel, ENOSYS);

    return WATCH_DESTROY(ibv_destroy_comp_channel, WATCH_CHANNEL, handle, real);
}

void watch_cq_created(struct watch_call *call, struct ibv_cq *handle, bool extended)
{
    watch_returned(call, watch_error_if_null(handle));
    bool is_new = handle && !watch_made_inside(call, handle, WATCH_CQ);
    struct watch_cq *cq = is_new ? watch_new(WATCH_CQ, handle, handle->context) : NULL;

    if (cq) {
        WATCH_HOLD(&watch.lock);
        cq->channel = watch_find(call->create_cq->channel, WATCH_CHANNEL);
        cq->asked = call->create_cq->cqe;
        cq->size = (uint32_t)handle->cqe;
        cq->extended = extended;
        cq->has_extras = call->create_cq->wc_flags & ~(uint64_t)IBV_WC_STANDARD_FLAGS;
        cq->real_poll = cq->object.context->real.poll_cq;
        watch_revive((struct watch_object *)cq->channel);
        if (watch_add(call, &cq->object) && extended)
            watch_wrap_polling(cq);
    }
    watch_after(call);
}

WATCH_EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                                          struct ibv_comp_channel *channel, int vector)
{
    WATCH_REAL(ibv_create_cq, NULL);
    struct ibv_cq_init_attr_ex attr = {.cqe = (uint32_t)size,
                                       .cq_context = cq_context,
                                       .channel = channel,
                                       .comp_vector = (uint32_t)vector};
    struct watch_call call =
        WATCH_CALL(ibv_create_cq, watch_find(context, WATCH_CONTEXT), .create_cq = &attr);

    watch_before(&call);
    struct ibv_cq *handle = real(context, size, cq_context, channel, vector);

    watch_cq_created(&call, handle, false);
    return handle;
}

/* An older program's structure ends after the last member that its mask names. */
struct ibv_cq_init_attr_ex watch_cq_attributes(const struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_init_attr_ex copy = {0};

    memcpy(&copy, attr, offsetof(struct ibv_cq_init_attr_ex, flags));
    if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS)
        copy.flags = attr->flags;
    if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD)
        copy.parent_domain = attr->parent_domain;
    copy.wc_flags |= IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_BYTE_LEN;
    return copy;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_init_attr_ex fuller = watch_cq_attributes(attr);
    struct watch_call call =
        WATCH_CALL(ibv_create_cq, watch_find(context, WATCH_CONTEXT), .create_cq = attr);

    call.name = "ibv_create_cq_ex";
    watch_before(&call);
    struct ibv_cq_ex *handle =
        watch_real_ex(context)->create_cq_ex(context, watch_can_copy_cq(attr) ? &fuller : attr);

    watch_cq_created(&call, ibv_cq_ex_to_cq(handle), true);
    return handle;
}

WATCH_EXPORT int ibv_resize_cq(struct ibv_cq *handle, int size)
{
    WATCH_REAL(ibv_resize_cq, ENOSYS);
    struct watch_cq *cq = watch_find(handle, WATCH_CQ);
    struct watch_call call = WATCH_CALL(ibv_resize_cq, cq, .number = size);

    watch_before(&call);
    int result = real(handle, size);

    watch_returned(&call, watch_error(result));
    if (cq && !result) {
        WATCH_HOLD(&watch.lock);
        cq->asked = (uint32_t)size;
        cq->size = (uint32_t)handle->cqe;
        watch_changed(&cq->object);
    }
    watch_after(&call);
    return result;
}

WATCH_EXPORT int ibv_destroy_cq(struct ibv_cq *handle)
{
    WATCH_REAL(ibv_destroy_cq, ENOSYS);

    return WATCH_DESTROY(ibv_destroy_cq, WATCH_CQ, handle, real);
}

void watch_cq_operations(struct watch_context *context)
{
    WATCH_REPLACE_EX(context, create_cq_ex, create_cq_ex);
}
