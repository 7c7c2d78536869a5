/* A peer's access to our memory. */
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"

static const char *operation_name(unsigned access)
{
    return access == IBV_ACCESS_REMOTE_WRITE  ? "RDMA Write"
           : access == IBV_ACCESS_REMOTE_READ ? "RDMA Read"
           : access & VERBS_FLUSH_RIGHTS      ? "Flush"
                                              : "atomic operation";
}

static enum verbs_refusal UTIL_COLD refuse(struct verbs_qp *qp, unsigned access,
                                           enum verbs_refusal refusal, const char *reason)
{
    verbs_qp_explain(qp, "refused the peer's %s: %s", operation_name(access), reason);
    return refusal;
}

static enum verbs_refusal UTIL_COLD memory_gone(struct verbs_qp *qp, unsigned access,
                                                const void *memory)
{
    return refuse(
        qp, access, VERBS_MEMORY_GONE,
        verbs_text("the memory at %p was unmapped or protected while it was registered", memory)
            .text);
}

/* These two are out of line so that their texts take no room in the data path's stack frames. */
static enum verbs_refusal UTIL_COLD qp_lacks_right(struct verbs_qp *qp, unsigned access)
{
    return refuse(qp, access, VERBS_QP_LACKS_RIGHT,
                  verbs_text("this QP's qp_access_flags lack %s; they are %s",
                             verbs_access_text(access).text,
                             verbs_access_text(qp->attr.qp_access_flags).text)
                      .text);
}

static void UTIL_COLD explain_key(struct verbs_qp *qp, enum verbs_refusal refusal, uint32_t rkey,
                                  uint64_t address, uint64_t length, unsigned access)
{
    if (refusal == VERBS_MEMORY_GONE) {
        struct verbs_key *key = verbs_key_find(qp->device, rkey);

        verbs_tell(qp->device, qp, NULL,
                   &(struct notice){.kind = NOTICE_STALE_REGION,
                                    .mr = &verbs_key_region(key)->ibv,
                                    .address = key->memory + (address - key->iova),
                                    .length = length,
                                    .rkey = rkey,
                                    .text = operation_name(access)});
    }
    refuse(qp, access, refusal,
           verbs_key_reason(refusal, "rkey", rkey, qp->pd, address, length, access).text);
}

enum verbs_refusal verbs_map_remote(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                    uint64_t length, unsigned access, void **memory)
{
    if (UTIL_UNLIKELY(!(qp->attr.qp_access_flags & access)))
        return qp_lacks_right(qp, access);
    *memory = NULL;
    if (length == 0)
        return VERBS_ALLOWED;
    enum verbs_refusal refusal = verbs_key_check(rkey, qp->pd, qp, address, length, access, memory);
    if (UTIL_UNLIKELY(refusal))
        explain_key(qp, refusal, rkey, address, length, access);
    else if (UTIL_UNLIKELY(qp->worst != NULL))
        return worst_map_remote(qp, rkey, *memory, length, access);
    return refusal;
}

enum verbs_refusal verbs_remote_write(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                      const void *data, uint32_t length)
{
    void *memory = NULL;
    enum verbs_refusal refusal =
        verbs_map_remote(qp, rkey, address, length, IBV_ACCESS_REMOTE_WRITE, &memory);

    if (refusal || length == 0 ||
        (UTIL_UNLIKELY(qp->worst != NULL) ? worst_place_write(qp, memory, data, length)
                                          : verbs_place(memory, data, length)))
        return refusal;
    return memory_gone(qp, IBV_ACCESS_REMOTE_WRITE, memory);
}

bool verbs_serves(struct verbs_qp *qp, enum profile_feature feature)
{
    if (!profile_lacks(qp->device->profile, feature))
        return true;
    verbs_qp_explain(qp, "refused the peer's request: %s has no %s", verbs_adapter(qp->device).text,
                     profile_feature_name(feature));
    return false;
}

/* Writes the pages of a shared mapping to their file. Other memory has nowhere to persist. */
static enum verbs_refusal persist(struct verbs_qp *qp, const struct verbs_key *key, void *memory,
                                  uint64_t length)
{
    size_t slack = (uintptr_t)memory % (size_t)getpagesize();
    long error = util_syscall(SYS_msync, (long)((uintptr_t)memory - slack),
                              (long)UTIL_MIN(length, (uint64_t)LONG_MAX - slack) + (long)slack,
                              MS_SYNC, 0, 0);

    /* A region that is paged on demand may have holes, and msync has written all around them. */
    if (!error || (error == -ENOMEM && key->pages->on_demand))
        return VERBS_ALLOWED;
    return refuse(qp, VERBS_ACCESS_FLUSH_PERSISTENT, VERBS_MEMORY_GONE,
                  verbs_text("msync of %" PRIu64 " bytes at %p failed: %s", length, memory,
                             strerror((int)-error))
                      .text);
}

enum verbs_refusal verbs_remote_flush(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                      uint64_t length, uint8_t placement, uint8_t selectivity)
{
    const struct verbs_key *key = verbs_key_find(qp->device, rkey);
    unsigned access = (placement & VERBS_FLUSH_GLOBAL ? VERBS_ACCESS_FLUSH_GLOBAL : 0) |
                      (placement & VERBS_FLUSH_PERSISTENT ? VERBS_ACCESS_FLUSH_PERSISTENT : 0);
    void *memory = NULL;

    if (!verbs_serves(qp, PROFILE_FLUSH))
        return VERBS_QP_LACKS_RIGHT;
    if (!placement || placement > (VERBS_FLUSH_GLOBAL | VERBS_FLUSH_PERSISTENT) ||
        selectivity > VERBS_FLUSH_REGION)
        return refuse(qp, VERBS_FLUSH_RIGHTS, VERBS_QP_LACKS_RIGHT,
                      verbs_text("placement type 0x%x with selectivity level %u is not defined",
                                 placement, selectivity)
                          .text);
    if (access & ~qp->attr.qp_access_flags)
        return qp_lacks_right(qp, access & ~qp->attr.qp_access_flags);
    if (selectivity == VERBS_FLUSH_REGION) {
        address = key ? key->iova : 0;
        length = key ? key->length : 1; /* not 0, which needs no valid key */
    }
    enum verbs_refusal refusal = verbs_map_remote(qp, rkey, address, length, access, &memory);

    if (refusal || !key || !length)
        return refusal;
    /* Earlier Writes are in memory already, and this makes them visible to every CPU. */
    util_full_fence();
    return placement & VERBS_FLUSH_PERSISTENT ? persist(qp, key, memory, length) : VERBS_ALLOWED;
}

struct atomic_work {
    uint64_t *word;
    const struct verbs_atomic *atomic;
    uint64_t original;
};

static uint64_t atomic_result(const struct verbs_atomic *atomic, uint64_t old)
{
    uint64_t tops = atomic->add_boundaries;

    if (!atomic->compare_swap)
        return ((old & ~tops) + (atomic->swap_add & ~tops)) ^ ((old ^ atomic->swap_add) & tops);
    if ((old ^ atomic->compare) & ~atomic->compare_ignores)
        return old;
    return (old & atomic->swap_keeps) | (atomic->swap_add & ~atomic->swap_keeps);
}

/* Atomic against the CPU too, since other processes may have registered the same shared memory. */
static void apply_atomic(void *argument)
{
    struct atomic_work *work = argument;
    uint64_t old = __atomic_load_n(work->word, __ATOMIC_RELAXED);

    while (!__atomic_compare_exchange_n(work->word, &old, atomic_result(work->atomic, old), true,
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
        ;
    work->original = old;
}

enum verbs_refusal verbs_remote_atomic(struct verbs_qp *qp, uint32_t rkey, uint64_t address,
                                       const struct verbs_atomic *atomic, uint64_t *original)
{
    const unsigned access = IBV_ACCESS_REMOTE_ATOMIC;
    void *memory = NULL;

    if (!verbs_serves(qp, PROFILE_ATOMICS))
        return VERBS_QP_LACKS_RIGHT;
    enum verbs_refusal refusal =
        address % 8 ? VERBS_ALLOWED : verbs_map_remote(qp, rkey, address, 8, access, &memory);

    if (refusal)
        return refusal;
    if (address % 8 || (uintptr_t)memory % 8)
        return refuse(qp, access, VERBS_MISALIGNED,
                      verbs_text("the address 0x%" PRIx64 " is not aligned to 8 bytes",
                                 memory ? (uint64_t)(uintptr_t)memory : address)
                          .text);
    struct atomic_work work = {.word = memory, .atomic = atomic};
    if (!verbs_guarded(apply_atomic, &work))
        return memory_gone(qp, access, memory);
    *original = work.original;
    return VERBS_ALLOWED;
}

enum verbs_refusal verbs_remote_invalidate(struct verbs_qp *qp, uint32_t rkey)
{
    const char *reason = verbs_invalidate(qp, rkey);

    if (!reason)
        return VERBS_ALLOWED;
    verbs_qp_explain(qp, "refused the peer's send with invalidate: rkey 0x%08x %s", rkey, reason);
    return VERBS_NOT_INVALIDATABLE;
}
