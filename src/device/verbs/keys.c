/* The key table that regions and windows share. A key is a random 24-bit index and an 8-bit tag. */
#include "common/util/random.h"
#include "device/verbs/internal.h"

struct util_table verbs_keys;
uint64_t verbs_key_epoch = 1;

int verbs_key_add(struct verbs_key *key)
{
    /* The table is at most a sixteenth full, so a free index comes soon. */
    do
        key->key = (uint32_t)util_random();
    while (key->key >> 8 == 0 || key->key >> 8 == 0xffffff ||
           util_table_get(&verbs_keys, key->key >> 8));
    return util_table_put(&verbs_keys, key->key >> 8, key);
}

void verbs_key_remove(struct verbs_key *key)
{
    util_table_remove(&verbs_keys, key->key >> 8);
    verbs_key_epoch++;
}

UTIL_OUT_OF_LINE void *verbs_key_learn(struct verbs_memo *memo, uint32_t number,
                                       const struct verbs_pd *domain, const struct verbs_qp *qp,
                                       uint64_t address, uint32_t length, unsigned access)
{
    const struct verbs_key *key = util_table_get(&verbs_keys, number >> 8);
    void *memory;

    if (verbs_key_check(number, domain, qp, address, length, access, &memory))
        return NULL;
    if (!key->window && !key->pages->lost_end && key->iova + key->length > key->iova)
        *memo = (struct verbs_memo){verbs_key_epoch, key->iova, key->length, key->memory, number};
    return memory;
}

static struct verbs_text why_no_key(const char *name, uint32_t number, const struct verbs_key *key)
{
    if (key && key->window && name[0] == 'l')
        return verbs_text("lkey 0x%08x names a memory window, which serves peers alone", number);
    if (key && key->window && !key->valid)
        return verbs_text("rkey 0x%08x names a memory window that is not bound", number);
    if (key)
        return verbs_text("%s 0x%08x is not a valid key; the nearest is 0x%08x", name, number,
                          key->key);
    return verbs_text("%s 0x%08x names no memory region: it is wrong, or was deregistered", name,
                      number);
}

struct verbs_text verbs_key_reason(enum verbs_refusal refusal, const char *name, uint32_t number,
                                   const struct verbs_pd *domain, uint64_t address, uint64_t length,
                                   unsigned access)
{
    const struct verbs_key *key = util_table_get(&verbs_keys, number >> 8);

    if (!util_explaining)
        return (struct verbs_text){""};
    if (refusal == VERBS_NO_SUCH_KEY)
        return why_no_key(name, number, key);
    const char *kind = key->window ? "window" : "region";
    if (refusal == VERBS_FOREIGN_KEY && key->domain != domain)
        return verbs_text("%s 0x%08x belongs to another protection domain: its %s is in PD %u, and "
                          "the queue in PD %u",
                          name, number, kind, key->domain->ibv.handle, domain->ibv.handle);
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
