/* Memory regions. */
#include <sys/mman.h>
#include <unistd.h>

#include "device/verbs/internal.h"

#define KNOWN_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | VERBS_REMOTE_RIGHTS | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | \
     IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB)

/* Flags that a device is free to ignore, such as relaxed ordering. */
#define OPTIONAL_ACCESS (((1U << 30) - 1) & ~(IBV_ACCESS_OPTIONAL_FIRST - 1U))

static int check_access(const char *verb, unsigned access)
{
    unsigned writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);

    if (access & ~KNOWN_ACCESS)
        return util_refuse(EINVAL, "%s: unknown access flags 0x%x", verb, access & ~KNOWN_ACCESS);
    if (writes && !(access & IBV_ACCESS_LOCAL_WRITE))
        return util_refuse(EINVAL, "%s: %s needs IBV_ACCESS_LOCAL_WRITE too", verb,
                           verbs_access_text(writes).text);
    return 0;
}

/* Whether every page is mapped. It touches none. */
static bool is_mapped(uintptr_t start, size_t length)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char resident[2048];

    length += start % page;
    start -= start % page;
    for (size_t step; length; start += step, length -= step) {
        step = UTIL_MIN(length, sizeof(resident) * page);
        if (mincore((void *)start, step, resident) && errno == ENOMEM)
            return false;
    }
    return true;
}

/* The program may be using the byte, and may have rounded the region beyond what it allocated. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread")))

static UNCHECKED void try_reading(void *byte)
{
    (void)*(volatile char *)byte;
}

static UNCHECKED void try_writing(void *byte)
{
    char seen = *(volatile char *)byte;

    __atomic_compare_exchange_n((volatile char *)byte, &seen, seen, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
}

/* An adapter finds bad memory as it pins it. We look at the mapping, and try the region's ends. */
static int check_memory(const char *verb, void *address, size_t length, unsigned access)
{
    void (*probe)(void *) = access & IBV_ACCESS_LOCAL_WRITE ? try_writing : try_reading;

    if (length && (uintptr_t)address + (length - 1) < (uintptr_t)address)
        return util_refuse(EINVAL, "%s: %zu bytes at %p pass the end of memory", verb, length,
                           address);
    verbs_guard_install();
    if (length == 0 || (access & IBV_ACCESS_ON_DEMAND))
        return 0;
    if (!is_mapped((uintptr_t)address, length))
        return util_refuse(EFAULT, "%s: the %zu bytes at %p are not all mapped", verb, length,
                           address);
    if (!verbs_guarded(probe, address) || !verbs_guarded(probe, (char *)address + length - 1))
        return util_refuse(EFAULT, "%s: the %zu bytes at %p cannot be %s", verb, length, address,
                           probe == try_writing ? "written, and IBV_ACCESS_LOCAL_WRITE is set"
                                                : "read");
    return 0;
}

static void describe(struct verbs_mr *mr, struct ibv_pd *pd, void *address, size_t length,
                     uint64_t iova, unsigned access)
{
    if (mr->ibv.pd)
        verbs_pd(mr->ibv.pd)->object.users--;
    verbs_pd(pd)->object.users++;
    mr->ibv.context = pd->context;
    mr->ibv.pd = pd;
    mr->ibv.addr = address;
    mr->ibv.length = length;
    mr->ibv.lkey = mr->ibv.rkey = mr->key.key;
    mr->key.access = access;
    mr->key.iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova;
    mr->key.length = length;
    mr->key.memory = (uintptr_t)address;
    mr->key.domain = verbs_pd(pd)->domain;
    mr->key.valid = true;
    verbs_key_epoch++;
}

static int reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access,
                  struct ibv_mr **out)
{
    int error = check_access("ibv_reg_mr", access);

    if (!error)
        error = check_memory("ibv_reg_mr", address, length, access);
    if (error)
        return error;
    if (length && iova + (length - 1) < iova)
        return util_refuse(EINVAL, "ibv_reg_mr: %zu bytes at iova 0x%" PRIx64 " wrap around",
                           length, iova);
    struct verbs_mr *mr = verbs_check_quota(VERBS_MR) ? NULL : calloc(1, sizeof(*mr));
    if (!mr || verbs_key_add(&mr->key)) {
        free(mr);
        return -ENOMEM;
    }
    describe(mr, pd, address, length, iova, access);
    mr->ibv.handle = verbs_adopt(pd->context, &mr->object, VERBS_MR);
    *out = &mr->ibv;
    return 0;
}

int verbs_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access,
                 struct ibv_mr **mr)
{
    return VERBS_LOCKED(reg_mr(pd, address, length, iova, access & ~OPTIONAL_ACCESS, mr));
}

static int rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length,
                    unsigned access)
{
    bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
    uint64_t iova = moves ? (uintptr_t)address : mr->key.iova;

    if (!flags || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED))
        return util_refuse(EINVAL, "ibv_rereg_mr: the flags 0x%x name no known change", flags);
    if (moves && (!address || !length))
        return util_refuse(EINVAL, "ibv_rereg_mr: the new address or length is 0");
    if (!(flags & IBV_REREG_MR_CHANGE_PD))
        pd = mr->ibv.pd;
    if (!pd || pd->context != mr->ibv.context)
        return util_refuse(EINVAL, "ibv_rereg_mr: the new PD is not one of the region's context");
    if (!(flags & IBV_REREG_MR_CHANGE_ACCESS))
        access = mr->key.access;
    if (!moves) {
        address = mr->ibv.addr;
        length = mr->ibv.length;
    }
    int error = verbs_check_unused(&mr->object, "ibv_rereg_mr", "bound memory windows");
    if (!error)
        error = check_access("ibv_rereg_mr", access);
    if (!error)
        error = check_memory("ibv_rereg_mr", address, length, access);
    if (!error)
        describe(mr, pd, address, length, iova, access);
    return error;
}

int verbs_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length,
                   unsigned access)
{
    return VERBS_LOCKED(
        rereg_mr(verbs_mr(mr), flags, pd, address, length, access & ~OPTIONAL_ACCESS));
}

static int dereg_mr(struct verbs_mr *mr)
{
    int error = verbs_check_unused(&mr->object, "ibv_dereg_mr", "bound memory windows");

    if (error)
        return error;
    verbs_key_remove(&mr->key);
    verbs_pd(mr->ibv.pd)->object.users--;
    verbs_disown(&mr->object);
    free(mr);
    return 0;
}

int verbs_dereg_mr(struct ibv_mr *mr)
{
    return VERBS_LOCKED(dereg_mr(verbs_mr(mr)));
}

static int advise(struct verbs_pd *domain, unsigned access, const struct ibv_sge *sge)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void *memory;
    enum verbs_refusal refusal =
        verbs_key_check(sge->lkey, domain, NULL, sge->addr, sge->length, access, &memory);

    if (refusal)
        return util_refuse(
            refusal == VERBS_KEY_LACKS_RIGHT || refusal == VERBS_FOREIGN_KEY ? EPERM : EFAULT,
            "ibv_advise_mr: %s",
            verbs_key_reason(refusal, "lkey", sge->lkey, domain, sge->addr, sge->length, access)
                .text);
    size_t slack = (uintptr_t)memory % page;
    if (madvise((char *)memory - slack, sge->length + slack, MADV_WILLNEED) && errno == ENOMEM)
        return util_refuse(EFAULT, "ibv_advise_mr: the %u bytes at %p are not all mapped",
                           sge->length, memory);
    return 0;
}

int verbs_advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                    const struct ibv_sge *list, uint32_t count)
{
    unsigned access = IBV_ACCESS_ON_DEMAND;
    int error = 0;

    if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
        return util_refuse(EOPNOTSUPP, "ibv_advise_mr: unknown advice %u", advice);
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH)
        return util_refuse(EINVAL, "ibv_advise_mr: unknown flags 0x%x", flags);
    if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE)
        access |= IBV_ACCESS_LOCAL_WRITE;
    for (uint32_t i = 0; i < count && !error; i++)
        error = VERBS_LOCKED(advise(verbs_pd(pd)->domain, access, &list[i]));
    return error;
}
