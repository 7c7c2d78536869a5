/* Memory regions, in every form of registration. */
#include "watch/layer/internal.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* The thread is inside one form, which libibverbs may carry out with another. */
static WATCH_THREAD_LOCAL bool registering;

void watch_index_region(struct watch_mr *mr, bool present)
{
    for (int remote = 0; remote < 2 && watch.observed; remote++) {
        uint64_t key = watch_key(mr->object.context, remote ? mr->rkey : mr->lkey, remote);

        if (!present)
            watch_map_remove(&watch.keys, key, mr);
        else if (watch_map_put(&watch.keys, key, mr))
            watch_count_lost(&watch.lost_objects, 1);
    }
}

static void describe(struct watch_mr *mr, const struct watch_mr *wanted,
                     const struct ibv_mr *handle)
{
    mr->pd = wanted->pd;
    mr->memory = wanted->memory;
    mr->address = wanted->address;
    mr->length = wanted->memory == WATCH_MEMORY_IMPORTED ? handle->length : wanted->length;
    mr->iova = wanted->iova;
    mr->access = wanted->access;
    mr->lkey = handle->lkey;
    mr->rkey = handle->rkey;
}

static struct ibv_mr *registered(struct watch_call *call, struct ibv_pd *pd, struct ibv_mr *handle)
{
    registering = false;
    watch_returned(call, watch_error_if_null(handle));
    struct watch_mr *mr = handle ? watch_new(WATCH_MR, handle, pd->context) : NULL;

    if (mr) {
        describe(mr, call->reg_mr, handle);
        watch_add(call, &mr->object);
    }
    watch_after(call);
    return handle;
}

/* The whole of a registration in `pd`. The arguments that follow describe the region. */
#define REGISTER(verb, function, real_call, ...)                                                \
    ({                                                                                          \
        if (registering)                                                                        \
            return real_call;                                                                   \
        struct watch_mr wanted = {.pd = watch_protection(pd), __VA_ARGS__};                     \
        struct watch_call call = WATCH_CALL(verb, watch_find(pd, WATCH_PD), .reg_mr = &wanted); \
        call.name = (function);                                                                 \
        watch_before(&call);                                                                    \
        registering = true;                                                                     \
        registered(&call, pd, real_call);                                                       \
    })

#define IN_HOST(start, base) \
    .address = (uintptr_t)(start), .length = length, .iova = (base), .access = (unsigned)access

WATCH_EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    WATCH_REAL(ibv_reg_mr, NULL);

    return REGISTER(ibv_reg_mr, __func__, real(pd, address, length, access),
                    IN_HOST(address, access & IBV_ACCESS_ZERO_BASED ? 0 : (uintptr_t)address));
}

WATCH_EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length,
                                            uint64_t iova, int access)
{
    WATCH_REAL(ibv_reg_mr_iova, NULL);

    return REGISTER(ibv_reg_mr, __func__, real(pd, address, length, iova, access),
                    IN_HOST(address, access & IBV_ACCESS_ZERO_BASED ? 0 : iova));
}

/* What the macro ibv_reg_mr calls when its flags are no constant. */
WATCH_EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                             uint64_t iova, unsigned access)
{
    WATCH_REAL(ibv_reg_mr_iova2, NULL);

    return REGISTER(ibv_reg_mr, iova == (uintptr_t)address ? "ibv_reg_mr" : "ibv_reg_mr_iova",
                    real(pd, address, length, iova, access),
                    IN_HOST(address, access & IBV_ACCESS_ZERO_BASED ? 0 : iova));
}

WATCH_EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                              uint64_t iova, int fd, int access)
{
    WATCH_REAL(ibv_reg_dmabuf_mr, NULL);

    return REGISTER(ibv_reg_mr, __func__, real(pd, offset, length, iova, fd, access),
                    .memory = WATCH_MEMORY_DMABUF, .length = length, .iova = iova,
                    .access = (unsigned)access);
}

WATCH_UNDECLARED(struct ibv_mr *, mlx5dv_reg_dmabuf_mr, struct ibv_pd *pd, uint64_t offset,
                 size_t length, uint64_t iova, int fd, int access, int more)
{
    WATCH_REAL(mlx5dv_reg_dmabuf_mr, NULL);

    return REGISTER(ibv_reg_mr, __func__, real(pd, offset, length, iova, fd, access, more),
                    .memory = WATCH_MEMORY_DMABUF, .length = length, .iova = iova,
                    .access = (unsigned)access);
}

/* The headers that we are built with may or may not declare the next two. */

WATCH_EXPORT struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, void *buffer, void *address,
                                       size_t length, int access) __asm__("ibv_reg_buf_mr");

struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, void *buffer, void *address, size_t length, int access)
{
    WATCH_REAL_AS(reg_buf_mr, "ibv_reg_buf_mr", NULL);

    return REGISTER(ibv_reg_mr, "ibv_reg_buf_mr", real(pd, buffer, address, length, access),
                    IN_HOST(address, (uintptr_t)address));
}

/* The start of struct ibv_mr_init_attr. A member is only there if its bit is set. */
struct registration {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *address;
};

enum {
    HAS_IOVA = 1 << 0,
    HAS_ADDRESS = 1 << 1,
};

WATCH_EXPORT struct ibv_mr *reg_mr_ex(struct ibv_pd *pd,
                                      struct registration *attr) __asm__("ibv_reg_mr_ex");

struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct registration *attr)
{
    WATCH_REAL_AS(reg_mr_ex, "ibv_reg_mr_ex", NULL);
    uintptr_t address = attr->comp_mask & HAS_ADDRESS ? (uintptr_t)attr->address : 0;

    return REGISTER(ibv_reg_mr, "ibv_reg_mr_ex", real(pd, attr),
                    .memory =
                        attr->comp_mask & HAS_ADDRESS ? WATCH_MEMORY_HOST : WATCH_MEMORY_DMABUF,
                    .address = address, .length = attr->length,
                    .iova = attr->comp_mask & HAS_IOVA ? attr->iova : address,
                    .access = (unsigned)attr->access);
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
                                size_t length, unsigned access)
{
    __auto_type real = watch_real_ex(pd->context)->reg_dm_mr;

    return REGISTER(ibv_reg_mr, "ibv_reg_dm_mr", real(pd, dm, offset, length, access),
                    .memory = WATCH_MEMORY_DEVICE, .length = length, .access = access);
}

static struct ibv_mr *alloc_null_mr(struct ibv_pd *pd)
{
    __auto_type real = watch_real_ex(pd->context)->alloc_null_mr;

    return REGISTER(ibv_reg_mr, "ibv_alloc_null_mr", real(pd), .memory = WATCH_MEMORY_NULL);
}

WATCH_EXPORT struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t number)
{
    WATCH_REAL(ibv_import_mr, NULL);

    return REGISTER(ibv_import_mr, __func__, real(pd, number), .memory = WATCH_MEMORY_IMPORTED);
}

WATCH_EXPORT int ibv_rereg_mr(struct ibv_mr *handle, int flags, struct ibv_pd *pd, void *address,
                              size_t length, int access)
{
    WATCH_REAL(ibv_rereg_mr, IBV_REREG_MR_ERR_INPUT);
    struct watch_mr *mr = watch_find(handle, WATCH_MR), wanted = {0};
    struct watch_call call = WATCH_CALL(ibv_rereg_mr, mr, .reg_mr = &wanted, .rereg_flags = flags);

    if (mr)
        describe(&wanted, mr, handle);
    if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
        wanted.iova = wanted.address = (uintptr_t)address;
        wanted.length = length;
    }
    if (flags & IBV_REREG_MR_CHANGE_PD)
        wanted.pd = watch_protection(pd);
    if (flags & IBV_REREG_MR_CHANGE_ACCESS)
        wanted.access = (unsigned)access;
    watch_before(&call);
    int result = real(handle, flags, pd, address, length, access);
    /* With this error the new region is in force, and only madvise of the old one has failed. */
    bool done = !result || result == IBV_REREG_MR_ERR_DO_FORK_OLD;

    watch_returned(&call, done ? 0 : errno ?: EINVAL);
    if (mr && done) {
        WATCH_HOLD(&watch.lock);
        watch_index_region(mr, false);
        describe(mr, &wanted, handle);
        watch_index_region(mr, true);
        watch_changed(&mr->object);
    }
    watch_after(&call);
    return result;
}

WATCH_EXPORT void ibv_unimport_mr(struct ibv_mr *handle)
{
    __auto_type real = WATCH_NEXT(ibv_unimport_mr);
    struct watch_call call = WATCH_CALL(ibv_unimport_mr, watch_find(handle, WATCH_MR));

    watch_before_destroying(&call);
    if (real)
        real(handle);
    watch_after_destroying(&call, 0);
}

WATCH_EXPORT int ibv_dereg_mr(struct ibv_mr *handle)
{
    WATCH_REAL(ibv_dereg_mr, ENOSYS);

    return WATCH_DESTROY(ibv_dereg_mr, WATCH_MR, handle, real);
}

void watch_region_operations(struct watch_context *context)
{
    WATCH_REPLACE_EX(context, reg_dm_mr, reg_dm_mr);
    WATCH_REPLACE_EX(context, alloc_null_mr, alloc_null_mr);
}
