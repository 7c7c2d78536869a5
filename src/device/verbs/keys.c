/*
 * The key table that regions and windows share. A key is a random 24-bit index and an 8-bit tag.
 * The index is drawn until its low bits name a free slot, so a look-up never searches.
 */
#include "common/util/random.h"
#include "device/verbs/internal.h"

static struct verbs_key **slot_of(const struct verbs_keys *keys, uint32_t number)
{
    return &keys->slots[number >> 8 & keys->mask];
}

/* Keys that differ in their low bits still do with one bit more. */
static int grow(struct verbs_keys *keys)
{
    struct verbs_keys old = *keys;
    struct verbs_key **slots = calloc(2 * ((size_t)old.mask + 1), sizeof(struct verbs_key *));

    if (!slots)
        return -ENOMEM;
    keys->slots = slots;
    keys->mask = 2 * old.mask + 1;
    for (uint32_t i = 0; i <= old.mask; i++)
        if (old.slots[i])
            *slot_of(keys, old.slots[i]->key) = old.slots[i];
    free(old.slots);
    return 0;
}

int verbs_key_add(struct verbs_keys *keys, struct verbs_key *key)
{
    /* The table is at most half full, so a free slot comes soon. */
    if (2 * keys->count >= keys->mask && grow(keys))
        return -ENOMEM;
    do
        key->key = (uint32_t)util_random();
    while (key->key >> 8 == 0 || key->key >> 8 == 0xffffff || *slot_of(keys, key->key));
    *slot_of(keys, key->key) = key;
    keys->count++;
    return 0;
}

void verbs_key_remove(struct verbs_keys *keys, struct verbs_key *key)
{
    *slot_of(keys, key->key) = NULL;
    keys->count--;
}

struct verbs_key *verbs_key_find(const struct verbs_device *device, uint32_t number)
{
    struct verbs_key *key = *slot_of(&device->keys, number);

    return key && key->key >> 8 == number >> 8 ? key : NULL;
}

static struct verbs_text why_no_key(const char *name, uint32_t number, const struct verbs_key *key)
{
    if (key && key->window && name[0] == 'l')
        return verbs_text("lkey 0x%08x names a memory window, which serves peers alone", number);
    if (key && key->window && !key->valid)
        return verbs_text("rkey 0x%08x names a memory window that is not bound", number);
    if (key)
        return verbs_text("%s 0x%08x is not a valid key; the nearest is 0x%08x", name, number,
                          name[0] == 'l' ? key->lkey : key->key);
    return verbs_text("%s 0x%08x names no memory region: it is wrong, or was deregistered", name,
                      number);
}

struct verbs_text verbs_key_reason(enum verbs_refusal refusal, const char *name, uint32_t number,
                                   const struct verbs_pd *pd, uint64_t address, uint64_t length,
                                   unsigned access)
{
    const struct verbs_key *key = verbs_key_find(pd->object.device, number);

    if (!util_explaining)
        return (struct verbs_text){""};
    if (refusal == VERBS_NO_SUCH_KEY)
        return why_no_key(name, number, key);
    const char *kind = key->window ? "window" : "region";
    if (refusal == VERBS_FOREIGN_KEY && key->pd != pd)
        return verbs_text("%s 0x%08x belongs to another protection domain: its %s is in PD %u, and "
                          "the queue in PD %u",
                          name, number, kind, key->pd->object.number, pd->object.number);
    if (refusal == VERBS_FOREIGN_KEY)
        return verbs_text("%s 0x%08x names a window that is bound to QP 0x%06x", name, number,
                          key->qp->ibv.qp_num);
    if (refusal == VERBS_MEMORY_GONE)
        return verbs_text("the memory of %s 0x%08x has been unmapped or replaced since it was "
                          "registered; an adapter would use the old pages",
                          name, number);
    if (refusal == VERBS_KEY_LACKS_RIGHT)
        return verbs_text("the %s of %s 0x%08x lacks %s; its access is %s", kind, name, number,
                          verbs_access_text(access).text, verbs_access_text(key->access).text);
    return verbs_text("%" PRIu64 " bytes at 0x%" PRIx64 " lie outside the %s of %s 0x%08x, which "
                      "is %" PRIu64 " bytes at 0x%" PRIx64,
                      length, address, kind, name, number, key->length, key->iova);
}
