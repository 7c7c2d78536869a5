/* A QP's slot, its failure, and its blocks of the timeline. */
#include <string.h>

#include "common/util/clock.h"
#include "watch/journal/internal.h"

static bool is_inherited(const struct journal_qp *qp)
{
    return qp->memory != qp->journal->memory;
}

/* One that the reader has finished with, or else a new one. The lock is held. */
static struct journal_statistics *take_slot(struct journal *journal)
{
    struct journal_layout *memory = journal->memory;
    struct journal_header *header = &memory->header;
    uint32_t used = header->slots_used;

    if (journal->closed_reused < __atomic_load_n(&header->closed_read, __ATOMIC_ACQUIRE)) {
        uint32_t index = memory->closed[journal->closed_reused++ % JOURNAL_MAX_QPS];

        if (index < used)
            return memset(&memory->slots[index], 0, sizeof(memory->slots[index]));
    }
    if (used >= JOURNAL_MAX_QPS)
        return NULL;
    size_t needed = util_align((used + 1) * sizeof(memory->slots[0]), JOURNAL_PAGE);

    if (needed > journal->slot_bytes_ready) {
        if (!journal_make_ready(memory->slots, needed))
            return NULL;
        journal->slot_bytes_ready = needed;
    }
    __atomic_store_n(&header->slots_used, used + 1, __ATOMIC_RELEASE);
    return &memory->slots[used];
}

void journal_qp_open(struct journal *journal, struct journal_qp *qp,
                     const struct journal_qp_info *info)
{
    bool timeline = journal_wants(journal, JOURNAL_WANT_TIMELINE);

    *qp =
        (struct journal_qp){.journal = journal,
                            .memory = journal->memory,
                            .receive_header = info->type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0,
                            .timeline = {{.wanted = timeline}, {.wanted = timeline}}};
    if (!journal->memory)
        return;
    pthread_mutex_lock(&journal->lock);
    qp->statistics = take_slot(journal);
    if (qp->statistics) {
        qp->statistics->created = util_now();
        qp->statistics->info = *info;
        __atomic_store_n(&qp->statistics->id, ++journal->last_id, __ATOMIC_RELEASE);
    } else {
        journal_add(journal, JOURNAL_QPS_WITHOUT_ROOM, 1);
    }
    pthread_mutex_unlock(&journal->lock);
}

void journal_qp_close(struct journal_qp *qp)
{
    if (qp->statistics && !is_inherited(qp)) {
        struct journal_header *header = &qp->memory->header;

        qp->statistics->destroyed = util_now();
        pthread_mutex_lock(&qp->journal->lock);
        qp->memory->closed[header->closed_written % JOURNAL_MAX_QPS] =
            (uint32_t)(qp->statistics - qp->memory->slots);
        __atomic_store_n(&header->closed_written, header->closed_written + 1, __ATOMIC_RELEASE);
        pthread_mutex_unlock(&qp->journal->lock);
    }
    qp->statistics = NULL;
}

void journal_qp_describe(struct journal_qp *qp, const struct journal_qp_info *info)
{
    if (!qp->statistics)
        return;
    pthread_mutex_lock(&qp->journal->lock);
    qp->statistics->info = *info;
    pthread_mutex_unlock(&qp->journal->lock);
}

/* A failed completion says more than an event, so it is told even after one. */
enum told {
    TOLD_EVENT = 1,
    TOLD_COMPLETION = 2,
};

static void tell(struct journal_qp *qp, struct journal_failure *failure, enum told what)
{
    struct journal_statistics *statistics = qp->statistics;

    if (is_inherited(qp))
        return;
    pthread_mutex_lock(&qp->journal->lock);
    bool is_new = statistics->failure_told < what;

    statistics->failure_told = UTIL_MAX(statistics->failure_told, what);
    failure->qp_id = statistics->id;
    failure->qp = statistics->info;
    pthread_mutex_unlock(&qp->journal->lock);
    if (is_new)
        journal_write(qp->journal, JOURNAL_FAILURES, failure, sizeof(*failure));
}

void journal_qp_event(struct journal_qp *qp, enum ibv_event_type event)
{
    if (qp->statistics && (event == IBV_EVENT_QP_FATAL || event == IBV_EVENT_QP_REQ_ERR ||
                           event == IBV_EVENT_QP_ACCESS_ERR))
        tell(qp, &(struct journal_failure){.event = event}, TOLD_EVENT);
}

static UTIL_OUT_OF_LINE void tell_completion(struct journal_qp *qp,
                                             const struct journal_endings *endings, bool receive,
                                             uint32_t outstanding)
{
    struct journal_failure failure = {.receive = receive, .outstanding = outstanding};

    failure.count = (uint32_t)UTIL_MIN(endings->recent_count, JOURNAL_RECENT);
    for (uint32_t i = 0; i < failure.count; i++)
        failure.requests[i] =
            endings->recent[(endings->recent_count - failure.count + i) % JOURNAL_RECENT];
    tell(qp, &failure, TOLD_COMPLETION);
}

void journal_request_failed(struct journal_qp *qp, bool receive,
                            const struct journal_request *request, uint32_t outstanding)
{
    struct journal_statistics *statistics = qp->statistics;
    struct journal_endings *endings =
        receive ? &statistics->received.endings : &statistics->sent.endings;

    endings->errors[UTIL_MIN(request->status, JOURNAL_STATUSES - 1)]++;
    if (!receive) {
        enum journal_operation operation = journal_send_operation(request->opcode);

        statistics->sent.operations[operation].failed++;
        if (operation != JOURNAL_OTHER)
            statistics->sent.operations[operation].failed_bytes += request->length;
    }
    if (request->status != IBV_WC_WR_FLUSH_ERR)
        tell_completion(qp, endings, receive, outstanding);
}

static struct journal_block *take_block(struct journal_qp *qp, bool receive)
{
    struct journal_header *header = &qp->memory->header;
    uint32_t withheld = __atomic_load_n(&header->blocks_withheld, __ATOMIC_RELAXED);
    uint32_t used = __atomic_load_n(&header->blocks_used, __ATOMIC_RELAXED);

    /* Some are kept for queues that start late. */
    withheld = qp->timeline[receive].block ? UTIL_MAX(withheld, JOURNAL_BLOCKS / 8) : 0;
    do {
        if (is_inherited(qp) || (uint64_t)used + withheld >= JOURNAL_BLOCKS)
            return NULL;
    } while (!__atomic_compare_exchange_n(&header->blocks_used, &used, used + 1, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    struct journal_block *block = &qp->memory->blocks[used];

    block->qp_id = qp->statistics->id;
    block->receive = receive;
    return block;
}

void journal_timeline_add(struct journal_qp *qp, bool receive,
                          const struct journal_request *request)
{
    struct journal_cursor *cursor = &qp->timeline[receive];

    if (!cursor->block || cursor->block->count >= JOURNAL_BLOCK_REQUESTS) {
        cursor->block = take_block(qp, receive);
        cursor->wanted = cursor->block;
    }
    struct journal_block *block = cursor->block;

    if (block) {
        block->requests[block->count] = *request;
        __atomic_store_n(&block->count, block->count + 1, __ATOMIC_RELEASE);
    }
}
