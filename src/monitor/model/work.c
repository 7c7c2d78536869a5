#include "monitor/model/work.h"

const char *const monitor_operation_names[] = {
    [COUNTERS_SEND] = "send",     [COUNTERS_WRITE] = "write",     [COUNTERS_READ] = "read",
    [COUNTERS_ATOMIC] = "atomic", [COUNTERS_RECEIVE] = "receive",
};

struct monitor_work *monitor_work_of(struct monitor_row *row)
{
    if (row->work)
        return row->work;
    row->work = util_allocate(sizeof(*row->work));
    for (int i = 0; i < MONITOR_WORK_COUNTERS; i++) {
        row->work->total[i] = MONITOR_UNKNOWN;
        row->work->rate[i] = NAN;
    }
    return row->work;
}

static void take_work(uint64_t *total, const struct counters_work *work)
{
    for (int i = 0; i < COUNTERS_OPERATIONS; i++)
        monitor_add_total(&total[i], work->operations[i]);
    monitor_add_total(&total[MONITOR_READ_BYTES], work->read_bytes);
    monitor_add_total(&total[MONITOR_LATENCY_SUM], work->latency_sum);
    for (int i = 0; i < COUNTERS_LATENCY_BUCKETS; i++) {
        monitor_add_total(&total[MONITOR_LATENCY_BUCKET + i], work->latency[i]);
        monitor_add_total(&total[MONITOR_LATENCY_COUNT], work->latency[i]);
    }
}

void monitor_row_take(struct monitor_row *row, enum counters_origin origin,
                      const struct counters_set *counts)
{
    const struct counters_work *work = &counts->work;

    row->starts_at_zero = true;
    if (origin == COUNTERS_FROM_DEVICE) {
        for (int i = 0; i < MONITOR_OWN_COUNTERS; i++)
            monitor_add_total(&row->total[i], counts->values[i]);
        return;
    }
    take_work(monitor_work_of(row)->total, work);
    if (origin == COUNTERS_FROM_LAYER_ON_DEVICE)
        return;
    monitor_add_total(&row->total[MONITOR_tx_payload_bytes], work->sent_bytes);
    monitor_add_total(&row->total[MONITOR_rx_payload_bytes],
                      work->read_bytes + work->received_bytes);
    monitor_add_total(&row->total[MONITOR_completion_errors], work->completion_errors);
    monitor_add_total(&row->total[MONITOR_retries_exceeded], work->retries_exceeded);
    monitor_add_total(&row->total[MONITOR_naks_received], work->naks_received);
    /* A failed completion is all that a program sees of any error. */
    monitor_add_total(&row->total[MONITOR_errors], work->completion_errors);
}

void monitor_work_add(struct monitor_row *sum, const struct monitor_row *row)
{
    for (int i = 0; row->work && i < MONITOR_WORK_COUNTERS; i++) {
        monitor_add_total(&monitor_work_of(sum)->total[i], row->work->total[i]);
        monitor_add_rate(&sum->work->rate[i], row->work->rate[i]);
    }
}

double monitor_work_value(const struct monitor_row *row, int counter, bool rate)
{
    if (!row->work)
        return NAN;
    if (rate)
        return row->work->rate[counter];
    return row->work->total[counter] == MONITOR_UNKNOWN ? NAN : (double)row->work->total[counter];
}

double monitor_work_operations(const struct monitor_row *row, int end, bool rate)
{
    double sum = NAN;

    for (int i = 0; i < end; i++)
        monitor_add_rate(&sum, monitor_work_value(row, i, rate));
    return sum;
}

double monitor_latency_mean(const struct monitor_row *row, bool rate)
{
    double count = monitor_work_value(row, MONITOR_LATENCY_COUNT, rate);

    return count > 0 ? monitor_work_value(row, MONITOR_LATENCY_SUM, rate) / count / 1e9 : NAN;
}

double monitor_latency_bucket_end(int bucket)
{
    return ldexp(COUNTERS_LATENCY_FIRST, bucket) / 1e9;
}

double monitor_latency_quantile(const struct monitor_row *row, double quantile, bool rate)
{
    double rank = quantile * monitor_work_value(row, MONITOR_LATENCY_COUNT, rate);

    for (int i = 0; rank > 0 && i < COUNTERS_LATENCY_BUCKETS; i++) {
        double count = monitor_work_value(row, MONITOR_LATENCY_BUCKET + i, rate);

        if (rank <= count)
            return monitor_latency_bucket_end(i - 1) * exp2(rank / count);
        rank -= count;
    }
    return NAN;
}
