/* Memory regions. */
#include <sys/mman.h>
#include <unistd.h>

#include "common/host/mappings.h"
#include "common/util/sys.h"
#include "device/verbs/internal.h"

#define KNOWN_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | VERBS_REMOTE_RIGHTS | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | \
     IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | VERBS_FLUSH_RIGHTS)

/* Flags that a device is free to ignore, such as relaxed ordering. */
#define OPTIONAL_ACCESS (((1U << 30) - 1) & ~(IBV_ACCESS_OPTIONAL_FIRST - 1U))

static int check_access(const struct verbs_device *device, const char *verb, unsigned access)
{
    unsigned writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);

    if (access & ~KNOWN_ACCESS)
        return util_refuse(EINVAL, "%s: unknown access flags 0x%x", verb, access & ~KNOWN_ACCESS);
    if (((access & IBV_ACCESS_ON_DEMAND) && verbs_check_feature(device, verb, PROFILE_ON_DEMAND)) ||
        ((access & VERBS_FLUSH_RIGHTS) && verbs_check_feature(device, verb, PROFILE_FLUSH)))
        return -EOPNOTSUPP;
    if ((access & VERBS_FLUSH_RIGHTS) && !verbs_has_flush(device))
        return util_refuse(EOPNOTSUPP, "%s: iWARP has no Flush; use --transport roce", verb);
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

struct protection_search {
    uintptr_t end, bad;
    bool writes;
};

static bool check_mapping(const struct host_mapping *mapping, void *context)
{
    struct protection_search *search = context;

    if (mapping->start < search->end && !(search->writes ? mapping->writable : mapping->readable))
        search->bad = mapping->start;
    return !search->bad && mapping->end < search->end;
}

/*
 * The first inner page that lacks the access, or 0. Listing the mappings takes as long as trying
 * a few hundred pages, and touches none.
 */
static uintptr_t find_inaccessible(uintptr_t start, size_t length, bool writes)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    struct protection_search search = {.end = start + length, .writes = writes};

    if (length > 256 * page) {
        host_visit_mappings(start, check_mapping, &search);
        return search.bad;
    }
    for (uintptr_t at = util_align(start + 1, page); at < search.end; at += page)
        if (!verbs_guard_probe((void *)at, writes))
            return at;
    return 0;
}

/*
 * An adapter finds bad memory as it pins it. We look at the mapping, and try the region's ends.
 * That takes long for a large region, so it is done without the lock.
 */
static int check_memory(struct verbs_device *device, const char *verb, void *address, size_t length,
                        unsigned access)
{
    bool writes = access & IBV_ACCESS_LOCAL_WRITE;

    if (length && (uintptr_t)address + (length - 1) < (uintptr_t)address)
        return util_refuse(EINVAL, "%s: %zu bytes at %p pass the end of memory", verb, length,
                           address);
    verbs_guard_install();
    if (length == 0 || (access & IBV_ACCESS_ON_DEMAND))
        return 0;
    if (!is_mapped((uintptr_t)address, length))
        return util_refuse(EFAULT, "%s: the %zu bytes at %p are not all mapped", verb, length,
                           address);
    if (!verbs_guard_probe(address, writes) ||
        !verbs_guard_probe((char *)address + length - 1, writes))
        return util_refuse(EFAULT, "%s: the %zu bytes at %p cannot be %s", verb, length, address,
                           writes ? "written, and IBV_ACCESS_LOCAL_WRITE is set" : "read");
    /* The search is slow, so it is made only where it can change the outcome or be told. */
    bool search = util_explaining || verbs_listener(device) ||
                  !verbs_accommodates(device, VERBS_INACCESSIBLE_PAGES);
    uintptr_t bad = search ? find_inaccessible((uintptr_t)address, length, writes) : 0;

    if (bad && !verbs_accommodate(device, NULL, VERBS_INACCESSIBLE_PAGES,
                                  "%s: of the %zu bytes at %p, the page at %p cannot be %s, so an "
                                  "adapter could not pin it",
                                  verb, length, address, (void *)bad, writes ? "written" : "read"))
        return -EFAULT;
    return 0;
}

static void take_pages(struct verbs_mr *mr, void *address, size_t length, unsigned access,
                       bool in_heap)
{
    verbs_pages_remove(&mr->pages);
    mr->pages =
        (struct verbs_pages){.on_demand = access & IBV_ACCESS_ON_DEMAND, .in_heap = in_heap};
    mr->key.pages = &mr->pages;
    verbs_pages_add(&mr->pages, address, length);
}

/* Without the lock. Sets *in_heap. */
static int prepare(struct ibv_pd *pd, const char *verb, void *address, size_t length,
                   unsigned access, bool *in_heap)
{
    UTIL_KEEP_ERRNO;
    struct verbs_device *device = verbs_device(pd->context);
    int error = check_access(device, verb, access)
                    ?: verbs_check_limit(device, verb, "length", length, PROFILE_MAX_MR_SIZE);

    error = error ?: check_memory(device, verb, address, length, access);

    *in_heap = !error && length && !(access & IBV_ACCESS_ON_DEMAND) && verbs_pages_hold_heap &&
               verbs_pages_hold_heap(address, length);
    return error;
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
    mr->ibv.rkey = mr->key.key;
    mr->ibv.lkey = mr->key.lkey =
        mr->key.key ^ (verbs_device(pd->context)->worst.on ? WORST_LKEY_BITS : 0);
    mr->key.access = access;
    mr->key.iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova;
    mr->key.length = length;
    mr->key.memory = (uintptr_t)address;
    mr->key.pd = verbs_pd(pd)->base;
    mr->key.valid = true;
}

static uint64_t bytes_to_lock(struct ibv_pd *pd, void *address, size_t length, unsigned access)
{
    return access & IBV_ACCESS_ON_DEMAND
               ? 0
               : verbs_bytes_to_lock(verbs_device(pd->context), (uintptr_t)address, length);
}

int verbs_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access,
                 struct ibv_mr **out)
{
    bool in_heap;

    access &= ~OPTIONAL_ACCESS;
    int error = prepare(pd, "ibv_reg_mr", address, length, access, &in_heap);
    if (error)
        return error;
    ENGINE_HOLD(verbs_engine(pd->context));
    if (length && iova + (length - 1) < iova)
        return util_refuse(EINVAL, "ibv_reg_mr: %zu bytes at iova 0x%" PRIx64 " wrap around",
                           length, iova);
    if ((iova ^ (uintptr_t)address) % (size_t)sysconf(_SC_PAGESIZE) &&
        !verbs_accommodate(verbs_device(pd->context), NULL, VERBS_IOVA_OFFSET,
                           "ibv_reg_mr: iova 0x%" PRIx64
                           " and address %p differ in their page offset, which the kernel refuses",
                           iova, address))
        return -EINVAL;
    uint64_t bytes = bytes_to_lock(pd, address, length, access);
    error = verbs_check_memlock(verbs_device(pd->context), "ibv_reg_mr", bytes, 0);

    if (error)
        return error;
    struct verbs_mr *mr = verbs_check_quota(pd->context, VERBS_MR) ? NULL : calloc(1, sizeof(*mr));
    if (!mr || verbs_key_add(&verbs_device(pd->context)->keys, &mr->key)) {
        free(mr);
        return -ENOMEM;
    }
    take_pages(mr, address, length, access, in_heap);
    describe(mr, pd, address, length, iova, access);
    mr->ibv.handle = verbs_adopt(pd->context, &mr->object, VERBS_MR);
    verbs_set_locked(&mr->object, bytes);
    *out = &mr->ibv;
    return 0;
}

/* A region that does not move keeps its pages, so those that it has lost stay lost. */
int verbs_rereg_mr(struct ibv_mr *handle, int flags, struct ibv_pd *pd, void *address,
                   size_t length, unsigned access)
{
    struct verbs_mr *mr = verbs_mr(handle);
    bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
    bool in_heap;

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
    access &= ~OPTIONAL_ACCESS;
    int error = prepare(pd, "ibv_rereg_mr", address, length, access, &in_heap);
    if (error)
        return error;
    ENGINE_HOLD(verbs_engine(pd->context));
    uint64_t bytes = bytes_to_lock(pd, address, length, access);
    error = verbs_check_unused(&mr->object, "ibv_rereg_mr", "bound memory windows")
                ?: verbs_check_memlock(mr->object.device, "ibv_rereg_mr", bytes,
                                       mr->object.locked_bytes);

    if (error)
        return error;
    worst_release_mr(mr);
    verbs_set_locked(&mr->object, bytes);
    if (moves || (access ^ mr->key.access) & IBV_ACCESS_ON_DEMAND)
        take_pages(mr, address, length, access, in_heap);
    describe(mr, pd, address, length, moves ? (uintptr_t)address : mr->key.iova, access);
    return 0;
}

int verbs_dereg_mr(struct ibv_mr *handle)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_mr *mr = verbs_mr(handle);
    int error = verbs_check_unused(&mr->object, "ibv_dereg_mr", "bound memory windows");

    if (error)
        return error;
    worst_release_mr(mr);
    verbs_key_remove(&mr->object.device->keys, &mr->key);
    verbs_pages_remove(&mr->pages);
    verbs_pd(mr->ibv.pd)->object.users--;
    verbs_disown(&mr->object);
    free(mr);
    return 0;
}

static int map_advised(struct verbs_pd *pd, unsigned access, const struct ibv_sge *sge,
                       void **memory)
{
    enum verbs_refusal refusal =
        verbs_key_check(sge->lkey, pd, NULL, sge->addr, sge->length, access, memory);

    if (!refusal)
        return 0;
    return util_refuse(
        refusal == VERBS_KEY_LACKS_RIGHT || refusal == VERBS_FOREIGN_KEY ? EPERM : EFAULT,
        "ibv_advise_mr: %s",
        verbs_key_reason(refusal, "lkey", sge->lkey, pd, sge->addr, sge->length, access).text);
}

/* The kernel may walk the pages and read a file, so that is done without the lock. */
static int advise(struct ibv_pd *pd, unsigned access, const struct ibv_sge *sge)
{
    void *memory = NULL;
    int error = VERBS_LOCKED(pd->context, map_advised(verbs_pd(pd)->base, access, sge, &memory));
    size_t slack = (uintptr_t)memory % (size_t)getpagesize();

    if (!error && util_syscall(SYS_madvise, (long)((uintptr_t)memory - slack),
                               (long)(sge->length + slack), MADV_WILLNEED, 0, 0) == -ENOMEM)
        return util_refuse(EFAULT, "ibv_advise_mr: the %u bytes at %p are not all mapped",
                           sge->length, memory);
    return error;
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
        error = advise(pd, access, &list[i]);
    return error;
}
