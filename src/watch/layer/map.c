#include "watch/layer/map.h"

#include <stdlib.h>

#include "common/util/sys.h"

void watch_map_wait(void)
{
    util_syscall(SYS_sched_yield, 0, 0, 0, 0, 0);
}

static struct watch_map_slot *find(struct watch_map_slots *slots, uint64_t key)
{
    uint32_t i = watch_map_hash(key) & slots->mask;

    while (slots->slot[i].value && slots->slot[i].key != key)
        i = (i + 1) & slots->mask;
    return &slots->slot[i];
}

/* The key goes first, since a reader takes a slot with a value for a whole one. */
static void fill(struct watch_map_slot *slot, uint64_t key, void *value)
{
    atomic_store_explicit(&slot->key, key, memory_order_release);
    atomic_store_explicit(&slot->value, value, memory_order_release);
}

static int grow(struct watch_map *map)
{
    struct watch_map_slots *old = map->slots;
    uint32_t size = old ? 2 * (old->mask + 1) : 1024;
    struct watch_map_slots *slots = calloc(1, sizeof(*slots) + size * sizeof(slots->slot[0]));

    if (!slots)
        return -ENOMEM;
    slots->smaller = old;
    slots->mask = size - 1;
    for (uint32_t i = 0; old && i <= old->mask; i++)
        if (old->slot[i].value)
            fill(find(slots, old->slot[i].key), old->slot[i].key, old->slot[i].value);
    map->slots = slots;
    return 0;
}

int watch_map_put(struct watch_map *map, uint64_t key, void *value)
{
    if ((!map->slots || map->count > map->slots->mask / 2) && grow(map))
        return -ENOMEM;
    struct watch_map_slot *slot = find(map->slots, key);

    map->count += !slot->value;
    fill(slot, key, value);
    return 0;
}

void watch_map_remove(struct watch_map *map, uint64_t key, const void *value)
{
    struct watch_map_slots *slots = map->slots;
    struct watch_map_slot *hole = slots ? find(slots, key) : NULL;

    if (!hole || hole->value != value)
        return;
    uint32_t mask = slots->mask;

    /* Close the gap, so that no later entry of the run becomes unreachable. */
    map->version++;
    for (uint32_t i = (hole - slots->slot + 1) & mask; slots->slot[i].value; i = (i + 1) & mask) {
        struct watch_map_slot *slot = &slots->slot[i];

        if (((i - watch_map_hash(slot->key)) & mask) >=
            ((i - (uint32_t)(hole - slots->slot)) & mask)) {
            fill(hole, slot->key, slot->value);
            hole = slot;
        }
    }
    hole->value = NULL;
    map->count--;
    map->version++;
}
