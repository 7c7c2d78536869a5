/* PDs, XRC domains, windows and address handles. */
#include "watch/layer/internal.h"

struct watch_pd *watch_protection(const struct ibv_pd *handle)
{
    struct watch_pd *pd = watch_find(handle, WATCH_PD);

    return pd ? pd->protection : NULL;
}

static struct ibv_pd *pd_made(struct watch_call *call, struct ibv_pd *handle,
                              struct watch_pd *protection)
{
    watch_returned(call, watch_error_if_null(handle));
    struct watch_pd *pd = handle ? watch_new(WATCH_PD, handle, handle->context) : NULL;

    if (pd) {
        pd->protection = protection ?: pd;
        watch_add(call, &pd->object);
    }
    watch_after(call);
    return handle;
}

WATCH_EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    WATCH_REAL(ibv_alloc_pd, NULL);
    struct watch_call call = WATCH_CALL(ibv_alloc_pd, watch_find(context, WATCH_CONTEXT));

    watch_before(&call);
    watch_caller = call.caller;
    struct ibv_pd *handle = real(context);

    watch_caller = NULL;
    return pd_made(&call, handle, NULL);
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *attr)
{
    struct watch_call call =
        WATCH_CALL(ibv_alloc_parent_domain, watch_find(context, WATCH_CONTEXT));

    watch_before(&call);
    struct ibv_pd *handle = watch_real_ex(context)->alloc_parent_domain(context, attr);

    return pd_made(&call, handle, handle ? watch_protection(attr->pd) : NULL);
}

WATCH_EXPORT struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t number)
{
    WATCH_REAL(ibv_import_pd, NULL);
    struct watch_call call = WATCH_CALL(ibv_import_pd, watch_find(context, WATCH_CONTEXT));

    watch_before(&call);
    return pd_made(&call, real(context, number), NULL);
}

WATCH_EXPORT void ibv_unimport_pd(struct ibv_pd *handle)
{
    __auto_type real = WATCH_NEXT(ibv_unimport_pd);
    struct watch_call call = WATCH_CALL(ibv_unimport_pd, watch_find(handle, WATCH_PD));

    watch_before_destroying(&call);
    if (real)
        real(handle);
    watch_after_destroying(&call, 0);
}

WATCH_EXPORT int ibv_dealloc_pd(struct ibv_pd *handle)
{
    WATCH_REAL(ibv_dealloc_pd, ENOSYS);

    return WATCH_DESTROY(ibv_dealloc_pd, WATCH_PD, handle, real);
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    struct watch_call call = WATCH_CALL(ibv_open_xrcd, watch_find(context, WATCH_CONTEXT));

    watch_before(&call);
    struct ibv_xrcd *handle = watch_real_ex(context)->open_xrcd(context, attr);

    watch_returned(&call, watch_error_if_null(handle));
    struct watch_object *xrcd = handle ? watch_new(WATCH_XRCD, handle, context) : NULL;

    if (xrcd)
        watch_add(&call, xrcd);
    watch_after(&call);
    return handle;
}

static int close_xrcd(struct ibv_xrcd *handle)
{
    return WATCH_DESTROY(ibv_close_xrcd, WATCH_XRCD, handle,
                         watch_real_ex(handle->context)->close_xrcd);
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    struct watch_call call =
        WATCH_CALL(ibv_alloc_mw, watch_find(pd, WATCH_PD), .number = (int)type);

    watch_before(&call);
    struct ibv_mw *handle = watch_real_ops(pd->context)->alloc_mw(pd, type);

    watch_returned(&call, watch_error_if_null(handle));
    struct watch_object *mw = handle ? watch_new(WATCH_MW, handle, pd->context) : NULL;

    if (mw)
        watch_add(&call, mw);
    watch_after(&call);
    return handle;
}

static int dealloc_mw(struct ibv_mw *handle)
{
    return WATCH_DESTROY(ibv_dealloc_mw, WATCH_MW, handle,
                         watch_real_ops(handle->context)->dealloc_mw);
}

static struct ibv_ah *ah_made(struct watch_call *call, struct ibv_ah *handle, struct ibv_pd *pd)
{
    struct watch_ah *ah = handle ? watch_new(WATCH_AH, handle, pd->context) : NULL;

    if (ah) {
        ah->attr = *call->create_ah;
        if (ah->attr.is_global)
            memcpy(&ah->peer, &ah->attr.grh.dgid, sizeof(ah->peer));
        watch_add(call, &ah->object);
    }
    watch_after(call);
    return handle;
}

WATCH_EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    WATCH_REAL(ibv_create_ah, NULL);
    struct watch_call call = WATCH_CALL(ibv_create_ah, watch_find(pd, WATCH_PD), .create_ah = attr);

    watch_before(&call);
    struct ibv_ah *handle = real(pd, attr);

    watch_returned(&call, watch_error_if_null(handle));
    return ah_made(&call, handle, pd);
}

/* Whether the real one comes back through ibv_create_ah depends on how its library was linked. */
WATCH_EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc,
                                                  struct ibv_grh *grh, uint8_t port)
{
    WATCH_REAL(ibv_create_ah_from_wc, NULL);
    struct ibv_ah *handle = real(pd, wc, grh, port);
    struct watch_object *known = watch_find(handle, WATCH_AH);

    if (!handle || (known && !known->dying))
        return handle;
    struct ibv_ah_attr attr = {.dlid = wc->slid, .port_num = port};
    struct watch_call call =
        WATCH_CALL(ibv_create_ah, watch_find(pd, WATCH_PD), .create_ah = &attr);

    call.name = __func__;
    watch_before(&call);
    watch_returned(&call, 0);
    WATCH_ASK(ibv_init_ah_from_wc, pd->context, port, wc, grh, &attr);
    return ah_made(&call, handle, pd);
}

WATCH_EXPORT int ibv_destroy_ah(struct ibv_ah *handle)
{
    WATCH_REAL(ibv_destroy_ah, ENOSYS);

    return WATCH_DESTROY(ibv_destroy_ah, WATCH_AH, handle, real);
}

void watch_memory_operations(struct watch_context *context)
{
    WATCH_REPLACE_EX(context, alloc_parent_domain, alloc_parent_domain);
    WATCH_REPLACE_EX(context, open_xrcd, open_xrcd);
    WATCH_REPLACE_EX(context, close_xrcd, close_xrcd);
    WATCH_REPLACE(context, alloc_mw, alloc_mw);
    WATCH_REPLACE(context, dealloc_mw, dealloc_mw);
    watch_region_operations(context);
}
