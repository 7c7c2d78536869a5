/* Takes in what the collector reads. */
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "common/util/clock.h"
#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/trace/internal.h"

enum {
    SINGLE_ROWS = 4096, /* later QPs are summed by process and peer */
    MOST_ROWS = 8192,   /* and then all together */
};

static void on_began(void *context, struct collector_process *source)
{
    struct trace *trace = context;
    struct trace_process *process = source->own = util_allocate(sizeof(*process));
    struct utsname host;

    process->pid = source->pid;
    util_text_printable(process->command, sizeof(process->command), source->command,
                        strlen(source->command));
    util_text_printable(process->host, sizeof(process->host), source->host, strlen(source->host));
    uname(&host);
    trace->other_hosts |= strcmp(source->host, host.nodename) != 0;
    *trace->processes_end = process;
    trace->processes_end = &process->next;
    trace->live++;
    if (trace->options.timeline_size)
        trace_timeline_begin(trace, source);
}

static void take_call(struct trace *trace, const struct trace_process *process,
                      const struct journal_call *call)
{
    char text[JOURNAL_MAX_RECORD];
    uint64_t took = call->end - UTIL_MIN(call->start, call->end);

    util_text_printable(text, sizeof(text), call->text, strlen(call->text));
    if (trace->options.calls) {
        fprintf(trace->options.lines, "[pid %u] %s <%s>\n", process->pid, text,
                util_duration_text(took).text);
        fflush(trace->options.lines);
    }
    if (trace->options.timeline_size)
        trace_timeline_call(trace, process, call, text);
}

static void on_record(void *context, struct collector_process *source, enum journal_lane lane,
                      const struct journal_record *record)
{
    if (lane == JOURNAL_CALLS)
        take_call(context, source->own, (const struct journal_call *)record->data);
    else
        trace_tell_failure(context, source->own, (const struct journal_failure *)record->data);
}

static void on_qp(void *context, struct collector_process *source,
                  const struct journal_statistics *qp)
{
    struct trace *trace = context;
    struct trace_rows *rows = &trace->rows;
    struct trace_row row = {.process = source->own, .info = qp->info};
    enum trace_level level = rows->count < SINGLE_ROWS ? TRACE_BY_QP : TRACE_BY_PROCESS;

    if (rows->count >= MOST_ROWS && !trace_rows_have(rows, &row, level))
        level = TRACE_REST;
    trace_tally_of(&row.tally, qp);
    trace_tally_add(&trace->all, &row.tally);
    trace_rows_add(rows, &row, level);
    if (trace->options.timeline_size)
        trace_timeline_qp(trace, source->own, qp);
}

static void on_block(void *context, struct collector_process *source,
                     const struct journal_block *block)
{
    trace_timeline_block(context, source->own, block);
}

static void on_tick(void *context, struct collector_process *source)
{
    trace_timeline_sample(context, source, false);
}

static void on_ended(void *context, struct collector_process *source)
{
    struct trace *trace = context;
    struct trace_process *process = source->own;

    if (trace->options.timeline_size)
        trace_timeline_sample(trace, source, true);
    util_table_clear(&process->tracks);
    process->running = source->running;
    for (enum journal_total total = 0; total < JOURNAL_TOTALS; total++) {
        process->totals[total] = journal_total(&source->reader, total);
        trace->totals[total] += process->totals[total];
    }
    trace->live--;
    trace->end = util_now();
}

struct trace *trace_start(const struct trace_options *options, struct collector *collector)
{
    struct trace *trace = util_allocate(sizeof(*trace));

    trace->options = *options;
    trace->collector = collector;
    trace->start = trace->end = util_now();
    trace->processes_end = &trace->processes;
    trace->timeline.calls_end = &trace->timeline.calls;
    trace->timeline.queue_room = UINT64_MAX;

    collector->context = trace;
    collector->began = on_began;
    collector->record = on_record;
    collector->qp = on_qp;
    collector->ended = on_ended;
    collector->wishes = options->calls ? JOURNAL_WANT_CALLS : 0;
    if (options->timeline_size) {
        collector->block = on_block;
        collector->tick = on_tick;
        collector->wishes = JOURNAL_WANT_CALLS | JOURNAL_WANT_TIMELINE;
    }
    return trace;
}

void trace_free(struct trace *trace)
{
    while (trace->processes) {
        struct trace_process *process = trace->processes;

        trace->processes = process->next;
        free(process->samples);
        free(process);
    }
    trace_rows_free(&trace->rows);
    trace_timeline_free(&trace->timeline);
    free(trace);
}
