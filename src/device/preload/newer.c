/*
 * The verbs that rdma-core added after release 44, up to release 65. The headers that we are built
 * with may or may not declare them, so each has a name of our own in C, and its real one as a
 * label.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device/preload/context.h"
#include "device/preload/preload.h"
#include "device/verbs/verbs.h"

#define NEWER(type, name, ...)                                    \
    PRELOAD_EXPORT type newer_##name(__VA_ARGS__) __asm__(#name); \
    type newer_##name(__VA_ARGS__)

/* These ignore their arguments, which every calling convention of Linux allows. */
#define NO_OBJECT(name, feature)                                    \
    NEWER(void *, name, void)                                       \
    {                                                               \
        return preload_object(preload_lacks(#name, feature), NULL); \
    }
#define NO_SERVICE(name, feature)                            \
    NEWER(int, name, void)                                   \
    {                                                        \
        return preload_errno(preload_lacks(#name, feature)); \
    }
#define NO_DESCRIPTOR(name, feature)                                  \
    NEWER(int, name, void)                                            \
    {                                                                 \
        return (int)preload_minus_one(preload_lacks(#name, feature)); \
    }

#define COUNTERS "completion counters"

NO_OBJECT(ibv_alloc_dmah, "DMA handles")
NO_SERVICE(ibv_dealloc_dmah, "DMA handles")
NO_DESCRIPTOR(ibv_dm_export_dmabuf_fd, "memory of its own")
NO_DESCRIPTOR(ibv_export_buf_dmabuf_fd, "access to dma-buf memory")
NO_OBJECT(ibv_create_comp_cntr, COUNTERS)
NO_SERVICE(ibv_destroy_comp_cntr, COUNTERS)
NO_SERVICE(ibv_inc_comp_cntr, COUNTERS)
NO_SERVICE(ibv_inc_err_comp_cntr, COUNTERS)
NO_SERVICE(ibv_qp_attach_comp_cntr, COUNTERS)
NO_SERVICE(ibv_read_comp_cntr, COUNTERS)
NO_SERVICE(ibv_read_err_comp_cntr, COUNTERS)
NO_SERVICE(ibv_set_comp_cntr, COUNTERS)
NO_SERVICE(ibv_set_err_comp_cntr, COUNTERS)

NEWER(int, _ibv_query_comp_cntr_caps, struct ibv_context *context UTIL_UNUSED, void *caps,
      size_t size)
{
    memset(caps, 0, size);
    return preload_errno(preload_lacks("ibv_query_comp_cntr_caps", COUNTERS));
}

/* In units of 100 Mb/s. */
NEWER(int, ibv_query_port_speed, struct ibv_context *context UTIL_UNUSED, uint32_t port,
      uint64_t *speed)
{
    struct ibv_port_attr attr;
    int error = verbs_query_port(verbs_device(context), port, &attr);

    if (!error)
        *speed = preload_port_rate(&attr) / 100;
    return preload_errno(error);
}

/* A buffer that suits the device: any memory does. */
struct buffer {
    struct ibv_pd *pd;
    char *memory;
    size_t size;
};

NEWER(void *, ibv_alloc_buf, struct ibv_pd *pd, size_t size, struct buffer **out)
{
    struct buffer *buffer = malloc(sizeof(*buffer));
    void *memory = NULL;

    if (!buffer || !size || posix_memalign(&memory, (size_t)getpagesize(), size)) {
        free(buffer);
        return preload_object(
            util_refuse(size ? ENOMEM : EINVAL, "ibv_alloc_buf: cannot allocate %zu bytes", size),
            NULL);
    }
    *buffer = (struct buffer){pd, memset(memory, 0, size), size};
    *out = buffer;
    return memory;
}

NEWER(void, ibv_free_buf, struct buffer *buffer)
{
    if (buffer)
        free(buffer->memory);
    free(buffer);
}

static int check_buffer(const char *verb, const struct buffer *buffer, const struct ibv_pd *pd,
                        const void *address, size_t length)
{
    size_t offset = (uintptr_t)address - (uintptr_t)buffer->memory;

    if (buffer->pd != pd)
        return util_refuse(EINVAL, "%s: the buffer was allocated in another PD", verb);
    if (offset > buffer->size || length > buffer->size - offset)
        return util_refuse(EINVAL, "%s: %zu bytes at %p are not inside the buffer's %zu at %p",
                           verb, length, address, buffer->size, (void *)buffer->memory);
    return 0;
}

NEWER(struct ibv_mr *, ibv_reg_buf_mr, struct ibv_pd *pd, struct buffer *buffer, void *address,
      size_t length, int access)
{
    if (preload_errno(check_buffer("ibv_reg_buf_mr", buffer, pd, address, length)))
        return NULL;
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

/* struct ibv_mr_init_attr. A member is only there if its bit is set. */
struct registration {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *address;
    int fd;
    uint64_t fd_offset;
    void *dma_handle;
    struct buffer *buffer;
};

enum {
    HAS_IOVA = 1 << 0,
    HAS_ADDRESS = 1 << 1,
    HAS_BUFFER = 1 << 5,
};

NEWER(struct ibv_mr *, ibv_reg_mr_ex, struct ibv_pd *pd, struct registration *attr)
{
    int error = 0;

    if (attr->comp_mask & ~(uint64_t)(HAS_IOVA | HAS_ADDRESS | HAS_BUFFER))
        error = preload_lacks("ibv_reg_mr_ex", "access to dma-buf memory, and no DMA handles");
    else if (!(attr->comp_mask & HAS_ADDRESS))
        error =
            util_refuse(EINVAL, "ibv_reg_mr_ex: comp_mask %#" PRIx64 " lacks IBV_REG_MR_MASK_ADDR",
                        attr->comp_mask);
    else if (attr->comp_mask & HAS_BUFFER)
        error = check_buffer("ibv_reg_mr_ex", attr->buffer, pd, attr->address, attr->length);
    if (preload_errno(error))
        return NULL;
    return ibv_reg_mr_iova2(pd, attr->address, attr->length,
                            attr->comp_mask & HAS_IOVA ? attr->iova : (uintptr_t)attr->address,
                            (unsigned)attr->access);
}
