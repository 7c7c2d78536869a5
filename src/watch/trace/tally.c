/* Sums of QPs' statistics. */
#include <stdlib.h>
#include <string.h>

#include "common/util/hash.h"
#include "common/util/memory.h"
#include "watch/trace/internal.h"

static uint64_t less(uint64_t from, uint64_t amount)
{
    return from - UTIL_MIN(from, amount);
}

static void add_all(uint64_t *sums, const uint64_t *more, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += more[i];
}

void trace_tally_of(struct trace_tally *tally, const struct journal_statistics *qp)
{
    *tally = (struct trace_tally){.qps = 1,
                                  .depth_sum = qp->posted.depth_sum,
                                  .depth_most = qp->posted.depth_most,
                                  .left_least_inverted = qp->received.left_least_inverted};
    for (unsigned i = 0; i < JOURNAL_SEND_OPERATIONS; i++) {
        struct journal_traffic traffic = qp->posted.traffic[i];
        __auto_type ended = &qp->sent.operations[i];

        tally->posted += traffic.count;
        traffic.count = less(traffic.count, ended->failed);
        traffic.bytes = less(traffic.bytes, ended->failed_bytes);
        tally->operations[i] = (struct trace_operation){traffic, ended->timed, ended->latency_sum,
                                                        ended->latency_most};
    }
    for (unsigned i = JOURNAL_RECEIVE; i < JOURNAL_OPERATIONS; i++)
        tally->operations[i].traffic = qp->received.traffic[i - JOURNAL_RECEIVE];
    tally->unconfirmed = less(tally->posted, qp->sent.endings.count);
    add_all(tally->errors, qp->sent.endings.errors, JOURNAL_STATUSES);
    add_all(tally->errors, qp->received.endings.errors, JOURNAL_STATUSES);
    memcpy(tally->sizes[0], qp->posted.sizes, sizeof(tally->sizes[0]));
    memcpy(tally->sizes[1], qp->received.sizes, sizeof(tally->sizes[1]));
    memcpy(tally->latencies, qp->sent.latencies, sizeof(tally->latencies));
}

static void add_operation(struct trace_operation *sum, const struct trace_operation *more)
{
    if (!more->traffic.count)
        return;
    sum->traffic.count += more->traffic.count;
    sum->traffic.bytes += more->traffic.bytes;
    sum->traffic.least_inverted =
        UTIL_MAX(sum->traffic.least_inverted, more->traffic.least_inverted);
    sum->traffic.most = UTIL_MAX(sum->traffic.most, more->traffic.most);
    sum->timed += more->timed;
    sum->latency_sum += more->latency_sum;
    sum->latency_most = UTIL_MAX(sum->latency_most, more->latency_most);
}

void trace_tally_add(struct trace_tally *sum, const struct trace_tally *more)
{
    sum->qps += more->qps;
    for (unsigned i = 0; i < JOURNAL_OPERATIONS; i++)
        add_operation(&sum->operations[i], &more->operations[i]);
    sum->posted += more->posted;
    sum->unconfirmed += more->unconfirmed;
    sum->depth_sum += more->depth_sum;
    sum->depth_most = UTIL_MAX(sum->depth_most, more->depth_most);
    sum->left_least_inverted = UTIL_MAX(sum->left_least_inverted, more->left_least_inverted);
    add_all(sum->errors, more->errors, JOURNAL_STATUSES);
    add_all(sum->sizes[0], more->sizes[0], JOURNAL_SIZE_BUCKETS);
    add_all(sum->sizes[1], more->sizes[1], JOURNAL_SIZE_BUCKETS);
    add_all(sum->latencies, more->latencies, JOURNAL_LATENCY_BUCKETS);
}

uint64_t trace_error_count(const struct trace_tally *tally)
{
    uint64_t count = 0;

    for (unsigned status = 0; status < JOURNAL_STATUSES; status++)
        count += status == IBV_WC_WR_FLUSH_ERR ? 0 : tally->errors[status];
    return count;
}

struct trace_operation trace_operations(const struct trace_tally *tally, unsigned first,
                                        unsigned end)
{
    struct trace_operation sum = {0};

    for (unsigned i = first; i < end; i++)
        add_operation(&sum, &tally->operations[i]);
    return sum;
}

uint64_t trace_percentile(const struct trace_tally *tally, double share)
{
    struct trace_operation all = trace_operations(tally, 0, JOURNAL_SEND_OPERATIONS);
    uint64_t seen = 0;

    for (unsigned bucket = 0; bucket + 1 < JOURNAL_LATENCY_BUCKETS; bucket++) {
        uint64_t middle = (journal_latency_floor(bucket) + journal_latency_floor(bucket + 1)) / 2;

        seen += tally->latencies[bucket];
        if ((double)seen >= share * (double)all.timed)
            return UTIL_MIN(middle, all.latency_most);
    }
    return all.latency_most;
}

static uint64_t key_of(const struct trace_row *row, enum trace_level level)
{
    const struct journal_qp_info *info = &row->info;
    uint64_t key = util_mix(UTIL_HASH_START, level);

    if (level == TRACE_REST)
        return key;
    struct trace_text peer = trace_peer_host(info);

    key = level == TRACE_BY_PROCESS
              ? util_mix(key, (uintptr_t)row->process)
              : util_hash(key, row->process->command, strlen(row->process->command) + 1);
    key = util_hash(key, info->device, strlen(info->device) + 1);
    return util_mix(util_hash(key, peer.text, strlen(peer.text)), info->type);
}

bool trace_rows_have(const struct trace_rows *rows, const struct trace_row *row,
                     enum trace_level level)
{
    return util_table_get(&rows->by_key, key_of(row, level));
}

void trace_rows_add(struct trace_rows *rows, const struct trace_row *row, enum trace_level level)
{
    level = UTIL_MAX(level, row->level);
    struct trace_row *like =
        level == TRACE_BY_QP ? NULL : util_table_get(&rows->by_key, key_of(row, level));

    if (like) {
        trace_tally_add(&like->tally, &row->tally);
        return;
    }
    if (!(rows->count & (rows->count - 1)))
        rows->items = util_resize(rows->items, 2 * rows->count + 1, sizeof(struct trace_row *));
    like = rows->items[rows->count++] = util_allocate(sizeof(*like));
    *like = *row;
    like->level = level;
    if (level != TRACE_BY_QP)
        util_put(&rows->by_key, key_of(row, level), like);
}

void trace_rows_free(struct trace_rows *rows)
{
    for (size_t i = 0; i < rows->count; i++)
        free(rows->items[i]);
    free(rows->items);
    util_table_clear(&rows->by_key);
    *rows = (struct trace_rows){0};
}
