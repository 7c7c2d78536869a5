#include "device/broker/acks.h"

#include <sys/mman.h>

#include "common/util/sealed.h"

struct broker_acks *broker_acks_create(int *fd)
{
    return util_sealed_create("verbena-acks", sizeof(struct broker_acks), fd);
}

const struct broker_acks *broker_acks_map(int fd)
{
    return util_sealed_map(fd, sizeof(struct broker_acks), PROT_READ);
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
