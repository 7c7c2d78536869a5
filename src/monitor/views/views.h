/* The tables that `stat` and `top` show. */
#pragma once

#include "monitor/views/table.h"

enum monitor_view {
    MONITOR_VIEW_SUSPECTS,
    MONITOR_VIEW_HOSTS,
    MONITOR_VIEW_PORTS,
    MONITOR_VIEW_PAIRS,
    MONITOR_VIEW_PROCESSES,
    MONITOR_VIEW_QPS,
    MONITOR_VIEW_ENDPOINTS,
    MONITOR_VIEW_JOBS,
    MONITOR_VIEWS,
};

extern const char *const monitor_view_names[MONITOR_VIEWS];

/* The last few rates of every row. A zeroed history is empty. */
struct monitor_history {
    struct util_table rows;
};

/* Adds a snapshot's rates, and forgets the rows that it does not have. NULL forgets all. */
void monitor_history_record(struct monitor_history *history,
                            const struct monitor_snapshot *snapshot);

/* Draws a row's history into `out`, and returns its mean. */
#define MONITOR_HISTORY_LENGTH 10
double monitor_history_draw(const struct monitor_history *history, uint64_t key,
                            char out[4 * MONITOR_HISTORY_LENGTH]);

/* What a view is narrowed to, and what it adds. A zeroed scope shows all. */
struct monitor_scope {
    const struct monitor_host *host;
    const struct monitor_owner *process;
    const struct monitor_owner *job;
    const struct monitor_history *history;
};

/* Fills an empty table: with rates if the snapshot has them, and else with totals. */
void monitor_view_build(struct monitor_table *table, enum monitor_view view,
                        const struct monitor_snapshot *snapshot, const struct monitor_scope *scope);

/*
 * Prints a view under its name, unless it is empty, and after the suspects what was not seen.
 * Returns whether the view had lines.
 */
bool monitor_view_print(enum monitor_view view, const struct monitor_snapshot *snapshot, FILE *out);

/* As monitor_port_label, or "*" for the whole cluster. */
const char *monitor_suspect_label(const struct monitor_suspect *suspect, char *out, size_t size);

/* Names the errors and congestion signs that a row has. The caller frees the text. */
char *monitor_view_trouble(const struct monitor_snapshot *snapshot, const struct monitor_row *row);
