#include <langinfo.h>
#include <stdlib.h>
#include <string.h>

#include "monitor/views/views.h"

struct trace {
    double rates[MONITOR_HISTORY_LENGTH]; /* the newest last */
};

static void record_rows(struct util_table *next, struct util_table *previous,
                        const struct monitor_rows *rows)
{
    monitor_each (struct monitor_row, row, rows) {
        double rate = row->rate[monitor_bytes_counter(row, MONITOR_tx_bytes)];

        if (util_table_get(next, row->key))
            continue;
        struct trace *trace = util_table_remove(previous, row->key);
        if (!trace) {
            trace = util_allocate(sizeof(*trace));
            for (int i = 0; i < MONITOR_HISTORY_LENGTH; i++)
                trace->rates[i] = NAN;
        }
        monitor_add_rate(&rate, row->rate[monitor_bytes_counter(row, MONITOR_rx_bytes)]);
        memmove(trace->rates, trace->rates + 1, sizeof(trace->rates) - sizeof(rate));
        trace->rates[MONITOR_HISTORY_LENGTH - 1] = rate;
        util_put(next, row->key, trace);
    }
}

void monitor_history_record(struct monitor_history *history,
                            const struct monitor_snapshot *snapshot)
{
    struct util_table next = {0};

    if (snapshot) {
        record_rows(&next, &history->rows, &snapshot->hosts);
        record_rows(&next, &history->rows, &snapshot->ports);
        record_rows(&next, &history->rows, &snapshot->pairs);
        record_rows(&next, &history->rows, &snapshot->processes);
        record_rows(&next, &history->rows, &snapshot->qps);
        record_rows(&next, &history->rows, &snapshot->jobs);
    }
    util_table_for_each (slot, &history->rows)
        free(slot->value);
    util_table_clear(&history->rows);
    history->rows = next;
}

double monitor_history_draw(const struct monitor_history *history, uint64_t key,
                            char out[4 * MONITOR_HISTORY_LENGTH])
{
    static const char *const bars[2][8] = {{"_", ".", ",", "-", "=", "+", "*", "#"},
                                           {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"}};
    const struct trace *trace = util_table_get(&history->rows, key);
    bool unicode = !strcmp(nl_langinfo(CODESET), "UTF-8");
    double highest = 1, sum = 0;
    int known = 0;

    for (int i = 0; trace && i < MONITOR_HISTORY_LENGTH; i++)
        highest = fmax(highest, trace->rates[i]);
    for (int i = 0; i < MONITOR_HISTORY_LENGTH; i++) {
        double rate = trace ? trace->rates[i] : NAN;

        out = stpcpy(out, rate >= 0 ? bars[unicode][(int)ceil(rate / highest * 7)] : " ");
        sum += rate >= 0 ? rate : 0;
        known += rate >= 0;
    }
    return known ? sum / known : NAN;
}
