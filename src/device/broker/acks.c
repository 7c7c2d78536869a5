#include "device/broker/acks.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/util/sys.h"

static void *map(int fd, int protection)
{
    void *memory = mmap(NULL, sizeof(struct broker_acks), protection, MAP_SHARED, fd, 0);

    return memory == MAP_FAILED ? NULL : memory;
}

struct broker_acks *broker_acks_create(int *fd)
{
    struct broker_acks *acks = NULL;
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur < sizeof(*acks))
        return NULL;
    *fd = memfd_create("verbena-acks", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && !ftruncate(*fd, sizeof(*acks)) &&
        !util_syscall(SYS_fcntl, *fd, F_ADD_SEALS, F_SEAL_SHRINK, 0, 0))
        acks = map(*fd, PROT_READ | PROT_WRITE);
    if (!acks)
        util_close(fd);
    return acks;
}

/* The seal rules out SIGBUS. */
const struct broker_acks *broker_acks_map(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) ||
        lseek(fd, 0, SEEK_END) != sizeof(struct broker_acks))
        return NULL;
    return map(fd, PROT_READ);
}

void broker_acks_unmap(const struct broker_acks *acks)
{
    if (acks)
        munmap((void *)acks, sizeof(*acks));
}

uint32_t broker_acks_take(struct broker_acks *acks)
{
    uint32_t entry = acks->first_free;

    if (!entry)
        return acks->used < BROKER_MAX_ACKS ? ++acks->used : 0;
    acks->first_free = acks->entries[entry - 1].next_free;
    return entry;
}

void broker_acks_release(struct broker_acks *acks, uint32_t entry)
{
    __atomic_store_n(&acks->entries[entry - 1].state, 0, __ATOMIC_RELEASE);
    acks->entries[entry - 1].next_free = acks->first_free;
    acks->first_free = entry;
}
