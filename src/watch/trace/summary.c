/* The summary for people: a few QPs in full, or many as a table, and then the totals. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/names.h"
#include "watch/trace/internal.h"

#define LABEL "  %-15s "

enum {
    QPS_IN_FULL = 4,
    TABLE_LINES = 16,
    TABLE_COLUMNS = 11,
    TEXT_COLUMNS = 4, /* the first ones, which are aligned left */
};

static bool is_active(const struct trace_tally *tally)
{
    return tally->posted || trace_operations(tally, 0, JOURNAL_OPERATIONS).traffic.count ||
           trace_error_count(tally);
}

static void print_operation(FILE *out, enum journal_operation which,
                            const struct trace_operation *operation)
{
    const struct journal_traffic *traffic = &operation->traffic;
    uint32_t least = ~traffic->least_inverted;

    fprintf(out, LABEL "%" PRIu64 " operation%s", trace_operation_name(which), traffic->count,
            trace_plural(traffic->count));
    if (which != JOURNAL_OTHER)
        fprintf(out, ", %" PRIu64 " bytes; %s", traffic->bytes, util_size_text(least).text);
    if (least != traffic->most)
        fprintf(out, " to %s", util_size_text(traffic->most).text);
    fputs(which == JOURNAL_OTHER ? "\n" : " each\n", out);
}

static void print_latency(FILE *out, const struct trace_tally *tally)
{
    struct trace_operation all = trace_operations(tally, 0, JOURNAL_SEND_OPERATIONS);

    if (all.timed)
        fprintf(out, LABEL "p50 %s, p90 %s, p99 %s, max %s, of %" PRIu64 " signalled\n", "latency",
                util_duration_text(trace_percentile(tally, 0.5)).text,
                util_duration_text(trace_percentile(tally, 0.9)).text,
                util_duration_text(trace_percentile(tally, 0.99)).text,
                util_duration_text(all.latency_most).text, all.timed);
}

/* `qp` is NULL for a sum of several. */
static void print_queues(FILE *out, const struct trace_tally *tally,
                         const struct journal_qp_info *qp)
{
    if (tally->posted) {
        fprintf(out, LABEL "mean depth %.1f, at most %" PRIu64, "send queue",
                (double)tally->depth_sum / (double)tally->posted, tally->depth_most);
        if (qp)
            fprintf(out, " of %u", qp->attributes.cap.max_send_wr);
        if (tally->unconfirmed)
            fprintf(out, "; %" PRIu64 " not seen to complete", tally->unconfirmed);
        fputc('\n', out);
    }
    if (tally->left_least_inverted) {
        fprintf(out, LABEL "least depth %" PRIu64, qp && qp->has_srq ? "SRQ" : "receive queue",
                ~tally->left_least_inverted);
        if (qp && !qp->has_srq)
            fprintf(out, " of %u", qp->attributes.cap.max_recv_wr);
        fputc('\n', out);
    }
}

static void print_errors(FILE *out, const struct trace_tally *tally)
{
    uint64_t flushed = tally->errors[IBV_WC_WR_FLUSH_ERR];

    for (unsigned status = 0; status < JOURNAL_STATUSES; status++)
        if (tally->errors[status] && status != IBV_WC_WR_FLUSH_ERR)
            fprintf(out, LABEL "%" PRIu64 " %s (status %u)\n", "errors", tally->errors[status],
                    trace_status_name(status), status);
    if (flushed)
        fprintf(out, LABEL "%" PRIu64 " request%s\n", "flushed", flushed, trace_plural(flushed));
}

static void print_tally(FILE *out, const struct trace_tally *tally,
                        const struct journal_qp_info *qp)
{
    for (enum journal_operation i = 0; i < JOURNAL_OPERATIONS; i++)
        if (tally->operations[i].traffic.count)
            print_operation(out, i, &tally->operations[i]);
    print_latency(out, tally);
    print_queues(out, tally, qp);
    print_errors(out, tally);
}

/* Those with errors first, and then the busiest. */
static int compare_rows(const void *first, const void *second)
{
    const struct trace_tally *a = &(*(struct trace_row *const *)first)->tally;
    const struct trace_tally *b = &(*(struct trace_row *const *)second)->tally;
    uint64_t x = trace_operations(a, 0, JOURNAL_OPERATIONS).traffic.bytes;
    uint64_t y = trace_operations(b, 0, JOURNAL_OPERATIONS).traffic.bytes;

    return !trace_error_count(a) - !trace_error_count(b) ?: (x < y) - (x > y);
}

static void fill_cells(const struct trace *trace, const struct trace_row *row,
                       struct trace_text cells[TABLE_COLUMNS])
{
    const struct trace_tally *tally = &row->tally;
    struct trace_operation sent = trace_operations(tally, 0, JOURNAL_SEND_OPERATIONS);
    struct trace_operation received = trace_operations(tally, JOURNAL_RECEIVE, JOURNAL_OPERATIONS);
    const char *type = util_qp_type_name(row->info.type);
    struct trace_text peer = trace_peer_host(&row->info);

    if (row->level == TRACE_REST) {
        cells[0] = trace_format("others");
        cells[1] = trace_format("%" PRIu64, tally->qps);
        cells[2] = cells[3] = trace_format("-");
    } else {
        cells[0] = row->level == TRACE_BY_COMMAND ? trace_format("%s", row->process->command)
                                                  : trace_process_text(trace, row->process);
        cells[1] = row->level == TRACE_BY_QP ? trace_format("0x%06x %s", row->info.number, type)
                                             : trace_format("%" PRIu64 " %s", tally->qps, type);
        cells[2] = trace_printable(row->info.device);
        cells[3] = peer.text[0] ? peer : trace_format("-");
    }
    cells[4] = trace_format("%" PRIu64, sent.traffic.count);
    cells[5] = trace_format("%" PRIu64, sent.traffic.bytes);
    cells[6] = trace_format("%" PRIu64, received.traffic.count);
    cells[7] = trace_format("%" PRIu64, received.traffic.bytes);
    for (int i = 0; i < 2; i++)
        cells[8 + i] = trace_format(
            "%s",
            sent.timed ? util_duration_text(trace_percentile(tally, i ? 0.99 : 0.5)).text : "-");
    cells[10] = trace_format("%" PRIu64, trace_error_count(tally));
}

static void print_table(const struct trace *trace, const struct trace_rows *rows)
{
    static const char *const titles[TABLE_COLUMNS] = {"process", "QPs",   "device",   "peer",
                                                      "posted",  "bytes", "received", "bytes",
                                                      "p50",     "p99",   "errors"};
    struct trace_text cells[1 + TABLE_LINES][TABLE_COLUMNS];
    size_t count = UTIL_MIN(rows->count, TABLE_LINES);
    struct trace_row rest = {.level = TRACE_REST};
    int widths[TABLE_COLUMNS] = {0};

    for (int column = 0; column < TABLE_COLUMNS; column++)
        cells[0][column] = trace_format("%s", titles[column]);
    for (size_t i = 0; i < count; i++)
        fill_cells(trace, rows->items[i], cells[1 + i]);
    for (size_t i = count - 1; rows->count > count && i < rows->count; i++)
        trace_tally_add(&rest.tally, &rows->items[i]->tally);
    if (rest.tally.qps)
        fill_cells(trace, &rest, cells[count]);
    for (size_t line = 0; line <= count; line++)
        for (int column = 0; column < TABLE_COLUMNS; column++)
            widths[column] = UTIL_MAX(widths[column], (int)strlen(cells[line][column].text));
    for (size_t line = 0; line <= count; line++)
        for (int column = 0; column < TABLE_COLUMNS; column++)
            fprintf(trace->options.lines, "%*s%s",
                    column < TEXT_COLUMNS ? -widths[column] : widths[column],
                    cells[line][column].text, column + 1 < TABLE_COLUMNS ? "  " : "\n");
}

/* The active QPs, summed no more than they must be to fit the table. */
static void group(const struct trace *trace, struct trace_rows *groups)
{
    for (enum trace_level level = TRACE_BY_QP;; level++) {
        for (size_t i = 0; i < trace->rows.count; i++)
            if (is_active(&trace->rows.items[i]->tally) &&
                (groups->count <= TABLE_LINES || level == TRACE_BY_COMMAND))
                trace_rows_add(groups, trace->rows.items[i], level);
        if (groups->count <= TABLE_LINES || level == TRACE_BY_COMMAND)
            return;
        trace_rows_free(groups);
    }
}

/* Returns whether it printed one QP in full, and nothing else. */
static bool print_connections(const struct trace *trace)
{
    FILE *out = trace->options.lines;
    struct trace_rows groups = {0};
    uint64_t active = 0;
    bool in_full = true;

    group(trace, &groups);
    for (size_t i = 0; i < groups.count; i++) {
        active += groups.items[i]->tally.qps;
        in_full &= i < QPS_IN_FULL && groups.items[i]->level == TRACE_BY_QP;
    }
    if (!in_full) {
        qsort(groups.items, groups.count, sizeof(struct trace_row *), compare_rows);
        print_table(trace, &groups);
    }
    for (size_t i = 0; in_full && i < groups.count; i++) {
        const struct trace_row *row = groups.items[i];

        fprintf(out, "%s: %s\n", trace_process_text(trace, row->process).text,
                trace_qp_text(&row->info).text);
        print_tally(out, &row->tally, &row->info);
    }
    uint64_t quiet = trace->all.qps - active;

    for (size_t i = 0; trace->all.qps <= QPS_IN_FULL && i < trace->rows.count; i++) {
        const struct trace_row *row = trace->rows.items[i];

        if (is_active(&row->tally))
            continue;
        fprintf(out, "%s: %s\n  no requests; a peer's Writes and Reads count at the peer\n",
                trace_process_text(trace, row->process).text, trace_qp_text(&row->info).text);
        quiet--;
    }
    if (quiet)
        fprintf(out,
                "%" PRIu64 " QP%s had no requests; a peer's Writes and Reads count at the peer\n",
                quiet, trace_plural(quiet));
    trace_rows_free(&groups);
    return in_full && active <= 1;
}

static void print_registrations(FILE *out, const uint64_t *totals)
{
    uint64_t made = totals[JOURNAL_REGISTRATIONS], ended = totals[JOURNAL_DEREGISTRATIONS];

    fprintf(out, LABEL "%" PRIu64 " region%s, %s, in %s", "registered", made, trace_plural(made),
            util_size_text((double)totals[JOURNAL_REGISTERED_BYTES]).text,
            util_duration_text(totals[JOURNAL_REGISTERING_TIME]).text);
    if (totals[JOURNAL_FAILED_REGISTRATIONS])
        fprintf(out, "; %" PRIu64 " failed", totals[JOURNAL_FAILED_REGISTRATIONS]);
    if (ended)
        fprintf(out, "; deregistered %" PRIu64 " in %s", ended,
                util_duration_text(totals[JOURNAL_DEREGISTERING_TIME]).text);
    fputc('\n', out);
}

static void print_gaps(const struct trace *trace)
{
    const uint64_t *totals = trace->totals;
    const struct {
        const char *label, *what;
        uint64_t count;
    } gaps[] = {
        {"refused", "calls to post, whose requests are not counted", totals[JOURNAL_REFUSED_POSTS]},
        {"not seen", "uses of a vendor's own interface, such as mlx5dv, whose requests are missing",
         totals[JOURNAL_VENDOR_CALLS]},
        {"not seen", "completions with no known request", totals[JOURNAL_UNPAIRED]},
        {"not seen", "objects or requests, for lack of memory", totals[JOURNAL_UNFOLLOWED]},
        {"not seen", "QPs beyond the 65536 that a process may have at once",
         totals[JOURNAL_QPS_WITHOUT_ROOM]},
        {"not seen", "processes whose record could not be read", trace->collector->unreadable},
        {"dropped", "calls, which came faster than they were read",
         totals[JOURNAL_DROPPED + JOURNAL_CALLS]},
        {"dropped", "accounts of failures, whose errors are still counted",
         totals[JOURNAL_DROPPED + JOURNAL_FAILURES]},
    };

    for (size_t i = 0; i < UTIL_COUNT(gaps); i++)
        if (gaps[i].count)
            fprintf(trace->options.lines, LABEL "%s: %" PRIu64 "\n", gaps[i].label, gaps[i].what,
                    gaps[i].count);
}

void trace_print_summary(struct trace *trace)
{
    FILE *out = trace->options.lines;
    unsigned processes = trace->collector->processes;

    if (!processes)
        return;
    fprintf(out, "verbena: traced %u process%s with %" PRIu64 " QP%s for %s\n", processes,
            processes == 1 ? "" : "es", trace->all.qps, trace_plural(trace->all.qps),
            util_duration_text(util_now() - trace->start).text);
    bool said_all = print_connections(trace);

    fputs("total\n", out);
    if (!said_all)
        print_tally(out, &trace->all, NULL);
    print_registrations(out, trace->totals);
    print_gaps(trace);
    fflush(out);
}
