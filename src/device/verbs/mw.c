/* Memory windows. Type 1 belongs to a PD; type 2, once bound, to one QP of it as well (type 2B). */
#include "device/verbs/internal.h"

int verbs_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type, struct ibv_mw **out)
{
    if (verbs_check_feature(verbs_device(pd->context), "ibv_alloc_mw", PROFILE_WINDOWS))
        return -EOPNOTSUPP;
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return util_refuse(EINVAL, "ibv_alloc_mw: the type is %d, and must be 1 or 2", type);
    ENGINE_HOLD(verbs_engine(pd->context));
    struct verbs_mw *mw = verbs_check_quota(pd->context, VERBS_MW) ? NULL : calloc(1, sizeof(*mw));

    if (!mw || verbs_key_add(&verbs_device(pd->context)->keys, &mw->key)) {
        free(mw);
        return -ENOMEM;
    }
    mw->key.window = true;
    mw->key.pd = verbs_pd(pd)->base;
    mw->ibv = (struct ibv_mw){.context = pd->context, .pd = pd, .rkey = mw->key.key, .type = type};
    mw->ibv.handle = verbs_adopt(pd->context, &mw->object, VERBS_MW);
    verbs_pd(pd)->object.users++;
    *out = &mw->ibv;
    return 0;
}

static void unbind(struct verbs_mw *mw)
{
    if (mw->mr)
        mw->mr->object.users--;
    if (mw->key.qp)
        util_list_remove(&mw->qp_node);
    mw->mr = NULL;
    mw->key.qp = NULL;
    mw->key.valid = false;
}

int verbs_dealloc_mw(struct ibv_mw *handle)
{
    struct verbs_mw *mw = verbs_mw(handle);
    struct verbs_device *device = mw->object.device;

    ENGINE_HOLD(device->engine);
    unbind(mw);
    verbs_key_remove(&device->keys, &mw->key);
    verbs_pd(handle->pd)->object.users--;
    verbs_disown(&mw->object);
    free(mw);
    return 0;
}

void verbs_unbind_windows_of(struct verbs_qp *qp)
{
    util_list_for_each (mw, &qp->windows, struct verbs_mw, qp_node)
        unbind(mw);
}

static struct verbs_mw *find_window(const struct verbs_qp *qp, uint32_t key)
{
    struct verbs_key *entry = verbs_key_find(qp->device, key);

    return entry && entry->window ? UTIL_CONTAINER(entry, struct verbs_mw, key) : NULL;
}

/* Returns NULL, or the rule that the window or the request breaks. */
static const char *check_window(const struct verbs_qp *qp, const struct verbs_mw *mw,
                                const struct verbs_wqe *wqe)
{
    if (!mw)
        return "was deallocated";
    if (mw->key.pd != qp->pd)
        return "belongs to another protection domain than the QP";
    if (mw->ibv.type == IBV_MW_TYPE_1)
        return wqe->bind.access & IBV_ACCESS_ZERO_BASED ? "is of type 1, which cannot be zero-based"
                                                        : NULL;
    if (mw->key.valid)
        return "is of type 2 and still bound; invalidate it first";
    return wqe->bind.length ? NULL : "is of type 2, which cannot be bound to 0 bytes";
}

enum ibv_wc_status verbs_bind_window(struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    struct verbs_mw *mw = find_window(qp, wqe->bind.window_key);
    const char *broken = check_window(qp, mw, wqe);
    unsigned needs = IBV_ACCESS_MW_BIND;
    void *memory = NULL;

    if (broken)
        return verbs_send_failed(qp, wqe, IBV_WC_MW_BIND_ERR, "the window of rkey 0x%08x %s",
                                 wqe->bind.window_key, broken);
    if (wqe->bind.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC))
        needs |= IBV_ACCESS_LOCAL_WRITE;
    enum verbs_refusal refusal =
        wqe->bind.length ? verbs_key_check(wqe->bind.region_key, qp->pd, NULL, wqe->bind.addr,
                                           wqe->bind.length, needs, &memory)
                         : VERBS_ALLOWED;
    if (refusal)
        return verbs_send_failed(qp, wqe, IBV_WC_MW_BIND_ERR, "%s",
                                 verbs_key_reason(refusal, "lkey", wqe->bind.region_key, qp->pd,
                                                  wqe->bind.addr, wqe->bind.length, needs)
                                     .text);
    unbind(mw);
    mw->key.key = (mw->key.key & ~0xffU) | (wqe->bind.new_key & 0xff);
    if (wqe->bind.length == 0)
        return IBV_WC_SUCCESS;

    struct verbs_key *region = verbs_key_find(qp->device, wqe->bind.region_key);
    mw->mr = UTIL_CONTAINER(region, struct verbs_mr, key);
    mw->mr->object.users++;
    mw->key.access = wqe->bind.access;
    mw->key.iova = wqe->bind.access & IBV_ACCESS_ZERO_BASED ? 0 : wqe->bind.addr;
    mw->key.length = wqe->bind.length;
    mw->key.memory = (uintptr_t)memory;
    mw->key.pages = region->pages;
    mw->key.valid = true;
    if (mw->ibv.type == IBV_MW_TYPE_2) {
        mw->key.qp = qp;
        util_list_append(&qp->windows, &mw->qp_node);
    }
    return IBV_WC_SUCCESS;
}

const char *verbs_invalidate(struct verbs_qp *qp, uint32_t rkey)
{
    struct verbs_mw *mw = find_window(qp, rkey);

    if (!mw || mw->ibv.type != IBV_MW_TYPE_2)
        return "is not that of a type 2 memory window, and nothing else can be invalidated";
    if (mw->key.key != rkey)
        return "is not the window's current key";
    if (mw->key.pd != qp->pd)
        return "belongs to another protection domain";
    if (mw->key.qp && mw->key.qp != qp)
        return "names a window that is bound to another QP";
    unbind(mw);
    return NULL;
}
