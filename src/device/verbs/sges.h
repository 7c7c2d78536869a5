/* Scatter/gather lists, as both queues keep and map them. */
#pragma once

#include "device/verbs/internal.h"

/* Copies a list and returns its total length, or UINT32_MAX if that is more. */
static inline uint32_t verbs_copy_sges(struct ibv_sge *to, const struct ibv_sge *from, size_t count)
{
    uint64_t total = 0;

    if (UTIL_LIKELY(count == 1))
        return (*to = *from).length;

    for (size_t i = 0; i < count; i++) {
        to[i] = from[i];
        total += from[i].length;
    }
    return (uint32_t)UTIL_MIN(total, UINT32_MAX);
}

/* The access that was refused. */
struct verbs_sge_fault {
    enum verbs_refusal refusal;
    struct ibv_sge part;
    const struct verbs_pd *pd;
    unsigned access;
};

static inline struct verbs_text verbs_sge_reason(const struct verbs_sge_fault *fault)
{
    return verbs_key_reason(fault->refusal, "lkey", fault->part.lkey, fault->pd, fault->part.addr,
                            fault->part.length, fault->access);
}

/* Maps `length` bytes from `offset`, which the list must hold. Empty entries need no valid key. */
static UTIL_OUT_OF_LINE UTIL_UNUSED bool verbs_map_many_sges(const struct ibv_sge *sge,
                                                             const struct verbs_pd *pd,
                                                             unsigned access, uint32_t offset,
                                                             uint32_t length, struct verbs_iov *iov,
                                                             struct verbs_sge_fault *fault)
{
    struct iovec *next = iov->iov;

    for (; length; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        struct ibv_sge part = {sge->addr + offset, UTIL_MIN(length, sge->length - offset),
                               sge->lkey};
        enum verbs_refusal refusal =
            verbs_key_check(part.lkey, pd, NULL, part.addr, part.length, access, &next->iov_base);

        if (UTIL_UNLIKELY(refusal)) {
            *fault = (struct verbs_sge_fault){refusal, part, pd, access};
            return false;
        }
        next++->iov_len = part.length;
        length -= part.length;
        offset = 0;
    }
    iov->count = (uint32_t)(next - iov->iov);
    return true;
}

/* The same, but quick where the first entry holds it all. */
static UTIL_INLINE bool verbs_map_sges(const struct ibv_sge *sge, const struct verbs_pd *pd,
                                       unsigned access, uint32_t offset, uint32_t length,
                                       struct verbs_iov *iov, struct verbs_sge_fault *fault)
{
    if (UTIL_UNLIKELY(!length || (uint64_t)offset + length > sge->length ||
                      verbs_key_check(sge->lkey, pd, NULL, sge->addr + offset, length, access,
                                      &iov->iov[0].iov_base)))
        return verbs_map_many_sges(sge, pd, access, offset, length, iov, fault);
    iov->iov[0].iov_len = length;
    iov->count = 1;
    return true;
}
