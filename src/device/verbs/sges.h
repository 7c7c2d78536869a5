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
    const struct verbs_pd *domain;
    unsigned access;
};

static inline struct verbs_text verbs_sge_reason(const struct verbs_sge_fault *fault)
{
    return verbs_key_reason(fault->refusal, "lkey", fault->part.lkey, fault->domain,
                            fault->part.addr, fault->part.length, fault->access);
}

/* Maps `length` bytes from `offset`, which the list must hold. Empty entries need no valid key. */
static inline __attribute__((always_inline)) bool
verbs_map_sges(const struct ibv_sge *sge, const struct verbs_pd *domain, unsigned access,
               uint32_t offset, uint32_t length, struct verbs_pieces *pieces,
               struct verbs_sge_fault *fault)
{
    struct iovec *piece = pieces->piece;

    for (; length; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        struct ibv_sge part = {sge->addr + offset, UTIL_MIN(length, sge->length - offset),
                               sge->lkey};
        enum verbs_refusal refusal = verbs_key_check(part.lkey, domain, NULL, part.addr,
                                                     part.length, access, &piece->iov_base);

        if (UTIL_UNLIKELY(refusal)) {
            *fault = (struct verbs_sge_fault){refusal, part, domain, access};
            return false;
        }
        piece++->iov_len = part.length;
        length -= part.length;
        offset = 0;
    }
    pieces->count = (uint32_t)(piece - pieces->piece);
    return true;
}
