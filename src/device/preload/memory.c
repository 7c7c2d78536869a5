/* PDs, regions, windows and address handles. */
#include "common/util/interpose.h"
#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/verbs/accommodation.h"
#include "device/verbs/verbs.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

PRELOAD_EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = NULL;
    int error = PRELOAD_FAULT(context, ibv_alloc_pd) ?: verbs_alloc_pd(context, &pd);

    if (!error && preload_code_is_in(UTIL_CALLER(), "librdmacm")) {
        verbs_count_accommodation(verbs_device(context), NULL, VERBS_LIBRDMACM_PD);
        verbs_mark_library_pd(pd);
    }
    return preload_object(error, pd);
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
                                          struct ibv_parent_domain_init_attr *attr)
{
    return PRELOAD_MAKE(ibv_pd, PRELOAD_FAULT(context, ibv_alloc_parent_domain)
                                    ?: verbs_alloc_parent_domain(context, attr, &made));
}

PRELOAD_EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return preload_errno(PRELOAD_FAULT(pd->context, ibv_dealloc_pd) ?: verbs_dealloc_pd(pd));
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    return PRELOAD_MAKE(ibv_td, PRELOAD_FAULT(context, ibv_alloc_td)
                                    ?: verbs_alloc_td(context, attr, &made));
}

static int dealloc_td(struct ibv_td *td)
{
    return preload_errno(verbs_dealloc_td(td));
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    return PRELOAD_MAKE(ibv_xrcd, PRELOAD_FAULT(context, ibv_open_xrcd)
                                      ?: verbs_open_xrcd(context, attr, &made));
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
    return preload_errno(PRELOAD_FAULT(xrcd->context, ibv_close_xrcd) ?: verbs_close_xrcd(xrcd));
}

PRELOAD_EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                               uint64_t iova, unsigned access)
{
    return PRELOAD_MAKE(ibv_mr, PRELOAD_FAULT(pd->context, ibv_reg_mr)
                                    ?: verbs_reg_mr(pd, address, length, iova, access, &made));
}

PRELOAD_EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length,
                                              uint64_t iova, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, (unsigned)access);
}

PRELOAD_EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length,
                                         int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

PRELOAD_EXPORT int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address,
                                size_t length, int access)
{
    int error = PRELOAD_FAULT(mr->context, ibv_rereg_mr)
                    ?: verbs_rereg_mr(mr, flags, pd, address, length, (unsigned)access);

    /* The one code which says that the region is still good. */
    return preload_errno(error) ? IBV_REREG_MR_ERR_INPUT : 0;
}

PRELOAD_EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    return preload_errno(PRELOAD_FAULT(mr->context, ibv_dereg_mr) ?: verbs_dereg_mr(mr));
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                     struct ibv_sge *list, uint32_t count)
{
    return preload_errno(PRELOAD_FAULT(pd->context, ibv_advise_mr)
                             ?: verbs_advise_mr(pd, advice, flags, list, count));
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    return PRELOAD_MAKE(ibv_mw, PRELOAD_FAULT(pd->context, ibv_alloc_mw)
                                    ?: verbs_alloc_mw(pd, type, &made));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    return preload_errno(PRELOAD_QP_FAULT(qp, ibv_bind_mw) ?: verbs_bind_mw(qp, mw, bind));
}

static int dealloc_mw(struct ibv_mw *mw)
{
    return preload_errno(PRELOAD_FAULT(mw->context, ibv_dealloc_mw) ?: verbs_dealloc_mw(mw));
}

PRELOAD_EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    return PRELOAD_MAKE(ibv_ah, PRELOAD_FAULT(pd->context, ibv_create_ah)
                                    ?: verbs_create_ah(pd, attr, &made));
}

PRELOAD_EXPORT int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
                                       struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    return (int)preload_minus_one(verbs_init_ah_from_wc(context, port, wc, grh, attr));
}

PRELOAD_EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc,
                                                    struct ibv_grh *grh, uint8_t port)
{
    struct ibv_ah_attr attr;

    return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}

PRELOAD_EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
    return preload_errno(PRELOAD_FAULT(ah->context, ibv_destroy_ah) ?: verbs_destroy_ah(ah));
}

void preload_memory_operations(struct verbs_context *context)
{
    context->alloc_parent_domain = alloc_parent_domain;
    context->alloc_td = alloc_td;
    context->dealloc_td = dealloc_td;
    context->open_xrcd = open_xrcd;
    context->close_xrcd = close_xrcd;
    context->advise_mr = advise_mr;
    context->context.ops.alloc_mw = alloc_mw;
    context->context.ops.bind_mw = bind_mw;
    context->context.ops.dealloc_mw = dealloc_mw;
}
