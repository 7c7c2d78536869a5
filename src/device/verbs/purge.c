/*
 * The completions of QPs that were reset or destroyed. Searching the CQ for each such QP would take
 * quadratic time, so the CQ notes how far it was filled, and drops entries as it comes to them.
 */
#include "device/verbs/internal.h"

/* Indexes of the CQ. Of the QP's entries, those before `all_end` go; before `end`, the failed. */
struct purge {
    uint32_t all_end, end;
};

static bool is_before(uint32_t index, uint32_t end)
{
    return (int32_t)(index - end) < 0;
}

/* Applies a purge, which may be NULL, to an entry of its QP. Returns whether the entry stays. */
static bool survives(struct verbs_cqe *entry, uint32_t index, const struct purge *purge)
{
    if (!purge || !is_before(index, purge->end))
        return true;
    entry->sq = NULL;
    return !is_before(index, purge->all_end) && entry->wc.status == IBV_WC_SUCCESS;
}

void verbs_cq_skip_purged(struct verbs_cq *cq)
{
    for (; is_before(cq->head, cq->purged_end); cq->head++, cq->shown->taken++) {
        struct verbs_cqe *entry = &cq->entries[cq->head & cq->mask];

        if (survives(entry, cq->head, util_table_get(&cq->purges, entry->wc.qp_num)))
            return;
    }
    util_table_free_all(&cq->purges);
}

/* Carries out the noted purges, and `extra` for the QP of that number unless it is NULL. */
static void compact(struct verbs_cq *cq, uint32_t number, const struct purge *extra)
{
    uint32_t kept = cq->head, solicited_end = cq->head;

    for (uint32_t i = cq->head; i != cq->tail; i++) {
        struct verbs_cqe *entry = &cq->entries[i & cq->mask];

        if (survives(entry, i, util_table_get(&cq->purges, entry->wc.qp_num)) &&
            (entry->wc.qp_num != number || survives(entry, i, extra))) {
            if (cq->stamps)
                cq->stamps[kept & cq->mask] = cq->stamps[i & cq->mask];
            cq->entries[kept++ & cq->mask] = *entry;
        }
        if (i + 1 == cq->solicited_end)
            solicited_end = kept;
    }
    cq->shown->taken += cq->tail - kept;
    cq->tail = kept;
    cq->solicited_end = solicited_end;
    util_table_free_all(&cq->purges);
}

void verbs_cq_compact(struct verbs_cq *cq)
{
    if (cq->purges.count)
        compact(cq, 0, NULL);
}

void verbs_cq_purge(struct verbs_cq *cq, const struct verbs_qp *qp, bool only_failed)
{
    if (cq->head == cq->tail)
        return;
    struct purge *noted = util_table_get(&cq->purges, qp->ibv.qp_num);
    struct purge purge = {.all_end = cq->tail, .end = cq->tail};

    cq->shown->purged_end = cq->shown->added;
    if (only_failed)
        purge.all_end = noted ? noted->all_end : cq->head;
    if (!util_table_put_copy(&cq->purges, qp->ibv.qp_num, &purge, sizeof(purge))) {
        compact(cq, qp->ibv.qp_num, &purge);
        return;
    }
    cq->purged_end = cq->tail;
    /* QPs may come and go for ever on a CQ that nobody polls. */
    if (cq->purges.count > cq->tail - cq->head)
        verbs_cq_compact(cq);
}
