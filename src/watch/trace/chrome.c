/*
 * The timeline in Chrome's JSON trace format.
 *
 * Slices on one track must nest, and a queue's requests overlap. So a QP's track shows each request
 * while it was the oldest, and requests that waited behind others also get an asynchronous pair of
 * events, which viewers stack.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/trace/internal.h"

#define TIME "%" PRIu64 ".%03u"
#define TIME_OF(nanoseconds) (nanoseconds) / 1000, (unsigned)((nanoseconds) % 1000)
#define WHERE "\"pid\":%u,\"tid\":%u"

enum {
    FOR_THE_END = 512,
    FIRST_QP_THREAD = 5000000, /* above any real thread's id */
    /* A call has its text twice, and JSON may escape every character. */
    MOST_EVENT_SIZE = 4 * JOURNAL_MAX_RECORD + 512,
};

struct writer {
    const struct trace *trace;
    FILE *out;           /* NULL while sizes are only measured */
    uint64_t used, room; /* what would go past `room` is left out */
    uint64_t last_id;
    uint64_t requests;
    bool has_events;
};

/* One queue of a track. */
struct lane {
    const struct trace_track *track;
    uint32_t pid, thread;
    bool receive, overlaps;
    uint64_t free_from; /* the end of its last slice */
};

/* Writes all of one or more events, or returns false. */
static bool UTIL_PRINTF(2, 3) emit(struct writer *writer, const char *format, ...)
{
    char text[MOST_EVENT_SIZE];

    UTIL_FORMAT(text, format);
    size_t size = strlen(text) + 2;

    if (writer->used + size > writer->room)
        return false;
    writer->used += size;
    if (writer->out) {
        fputs(writer->has_events ? ",\n" : "\n", writer->out);
        fputs(text, writer->out);
        writer->has_events = true;
    }
    return true;
}

/* A JSON string, for the caller to free. */
static char *quote(const char *printable, size_t length)
{
    json_t *string = json_stringn(printable, length) ?: json_string("?");
    char *text = util_need(json_dumps(string, JSON_ENCODE_ANY));

    json_decref(string);
    return text;
}

static bool emit_name(struct writer *writer, const char *kind, uint32_t pid, uint32_t thread,
                      const char *name)
{
    char *quoted = quote(name, strlen(name));
    bool done = emit(writer, "{\"ph\":\"M\",\"name\":\"%s\"," WHERE ",\"args\":{\"name\":%s}}",
                     kind, pid, thread, quoted);

    free(quoted);
    return done;
}

/* All processes have one clock. The timeline begins when the program was started. */
static uint64_t since_start(const struct writer *writer, uint64_t time)
{
    const struct trace *trace = writer->trace;

    return UTIL_MIN(UTIL_MAX(time, trace->start), trace->end) - trace->start;
}

static void write_rates(struct writer *writer, const struct trace_process *process, uint32_t step)
{
    const struct trace_sample *samples = process->samples;
    uint32_t count = process->sample_count;

    for (uint32_t i = 0; count > 1 && (process->sent || process->received) && i < count;) {
        uint32_t next = UTIL_MIN(i + step, count - 1);
        const struct trace_sample *from = &samples[i], *to = &samples[next];
        double per_byte = 1000 / (double)UTIL_MAX(to->time - from->time, 1);
        uint64_t time = since_start(writer, from->time);

        emit(writer,
             "{\"ph\":\"C\",\"name\":\"MB/s\",\"ts\":" TIME "," WHERE
             ",\"args\":{\"sent\":%.3f,\"received\":%.3f}}",
             TIME_OF(time), process->shown_pid, process->shown_pid,
             (double)(to->sent - UTIL_MIN(from->sent, to->sent)) * per_byte,
             (double)(to->received - UTIL_MIN(from->received, to->received)) * per_byte);
        i = next == i ? count : next;
    }
}

static void write_processes(struct writer *writer, uint64_t room)
{
    const struct trace *trace = writer->trace;
    uint64_t samples = 0;

    writer->room = writer->used + room / 2;
    for (struct trace_process *process = trace->processes; process; process = process->next) {
        process->shown = emit_name(
            writer, "process_name", process->shown_pid, process->shown_pid,
            trace->other_hosts ? trace_format("%s on %s", process->command, process->host).text
                               : process->command);
        samples += process->sample_count;
    }
    writer->room += room / 2;
    uint32_t step = (uint32_t)(samples * 128 / (writer->room - writer->used)) + 1;

    for (const struct trace_process *process = trace->processes; process; process = process->next)
        if (process->shown)
            write_rates(writer, process, step);
}

/* Returns how many were written. */
static uint64_t write_calls(struct writer *writer, uint64_t room)
{
    struct util_table named = {0};
    uint64_t count = 0;

    writer->room = writer->used + room;
    for (const struct trace_call *call = writer->trace->timeline.calls; call; call = call->next) {
        if (!call->process->shown)
            continue;
        uint32_t pid = call->process->shown_pid, thread = call->thread % FIRST_QP_THREAD;
        uint64_t start = since_start(writer, call->start), key = (uint64_t)pid << 32 | thread;
        uint64_t took = UTIL_MAX(since_start(writer, call->end), start) - start;
        char *name = quote(call->text, strcspn(call->text, "("));
        char *text = quote(call->text, strlen(call->text));

        if (!util_table_get(&named, key) && emit_name(writer, "thread_name", pid, thread, "calls"))
            util_put(&named, key, writer);
        count += util_table_get(&named, key) &&
                 emit(writer,
                      "{\"ph\":\"X\",\"cat\":\"call\",\"name\":%s,\"ts\":" TIME ",\"dur\":" TIME
                      "," WHERE ",\"args\":{\"call\":%s}}",
                      name, TIME_OF(start), TIME_OF(took), pid, thread, text);
        free(name);
        free(text);
    }
    util_table_clear(&named);
    return count;
}

static struct trace_text arguments_of(const struct journal_request *request, bool receive)
{
    struct trace_text text =
        trace_format("\"wr_id\":\"0x%" PRIx64 "\",\"bytes\":%u", request->wr_id, request->length);
    uint64_t latency = request->completed - UTIL_MIN(request->posted, request->completed);

    if (!receive)
        text = trace_format("%s,\"flags\":\"%s\"", text.text, trace_flags_text(request).text);
    if (!receive && request->posted && request->status != JOURNAL_UNFINISHED)
        text = trace_format("%s,\"latency_us\":" TIME, text.text, TIME_OF(latency));
    if (request->status && trace_has_remote_address(request, receive))
        text = trace_format("%s,\"address\":\"0x%" PRIx64 "\",\"rkey\":\"0x%x\"", text.text,
                            request->remote_address, request->rkey);
    if (request->status)
        text = trace_format("%s,\"status\":\"%s\"", text.text, trace_status_name(request->status));
    return text;
}

/* The events that show a request from its posting, with a comma before each. */
static struct trace_text whole_life(struct writer *writer, const struct lane *lane,
                                    const struct journal_request *request, uint64_t start,
                                    uint64_t end)
{
    struct trace_text common =
        trace_format("\"cat\":\"queue\",\"name\":\"%s, QP 0x%06x\",\"id\":%" PRIu64 "," WHERE,
                     trace_operation_name(journal_send_operation(request->opcode)),
                     lane->track->info.number, ++writer->last_id, lane->pid, lane->thread);

    return trace_format(",\n{\"ph\":\"b\",%s,\"ts\":" TIME ",\"args\":{\"wr_id\":\"0x%" PRIx64
                        "\",\"bytes\":%u}},\n{\"ph\":\"e\",%s,\"ts\":" TIME "}",
                        common.text, TIME_OF(start), request->wr_id, request->length, common.text,
                        TIME_OF(end));
}

static bool write_request(struct writer *writer, struct lane *lane,
                          const struct journal_request *request)
{
    bool failed = request->status && request->status != JOURNAL_UNFINISHED;
    struct trace_text name =
        trace_format("%s%s", trace_request_name(request, lane->receive), failed ? " failed" : "");
    uint64_t end = since_start(writer, request->completed);
    uint64_t posted = request->posted ? UTIL_MIN(since_start(writer, request->posted), end) : end;

    if (lane->receive)
        return emit(writer,
                    "{\"ph\":\"i\",\"s\":\"t\",\"cat\":\"request\",\"name\":\"%s\",\"ts\":" TIME
                    "," WHERE ",\"args\":{%s}}",
                    name.text, TIME_OF(end), lane->pid, lane->thread,
                    arguments_of(request, true).text);
    /* A nanosecond lies between slices, so that no rounding makes them overlap. */
    uint64_t start = UTIL_MAX(posted, lane->free_from + 1);
    uint64_t took = UTIL_MAX(end, start + 1) - start;

    lane->free_from = start + took;
    return emit(writer,
                "{\"ph\":\"X\",\"cat\":\"request\",\"name\":\"%s\",\"ts\":" TIME ",\"dur\":" TIME
                "," WHERE "%s,\"args\":{%s}}%s",
                name.text, TIME_OF(start), TIME_OF(took), lane->pid, lane->thread,
                failed ? ",\"cname\":\"terrible\"" : "", arguments_of(request, false).text,
                lane->overlaps && posted < end ? whole_life(writer, lane, request, posted, end).text
                                               : "");
}

static bool any_overlap(const struct journal_request *requests, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (requests[i].posted && requests[i].posted < requests[i - 1].completed)
            return true;
    return false;
}

static void write_gap(struct writer *writer, const struct lane *lane, uint64_t count, uint64_t time)
{
    time = since_start(writer, time);
    emit(writer,
         "{\"ph\":\"i\",\"s\":\"t\",\"cat\":\"note\",\"name\":\"%" PRIu64
         " %s left out\",\"ts\":" TIME "," WHERE "}",
         count, lane->receive ? "receives" : "requests", TIME_OF(time), lane->pid, lane->thread);
}

/* The bytes that it takes to write the note of a gap, and the last requests from `from` on. */
static uint64_t size_of_end(const struct writer *writer, struct lane lane,
                            const struct trace_queue *queue, size_t from)
{
    struct writer trial = {.trace = writer->trace, .room = UINT64_MAX, .last_id = UINT32_MAX};

    write_gap(&trial, &lane, queue->total, UINT64_MAX);
    for (size_t i = from; i < queue->last_count; i++)
        write_request(&trial, &lane, &queue->last[i]);
    return trial.used;
}

/* The last requests come first for the room, since a failure is among them. */
static void write_queue(struct writer *writer, struct lane *lane, uint64_t room)
{
    const struct trace_queue *queue = &lane->track->queues[lane->receive];
    uint64_t limit = writer->used + room, before_last = queue->total - queue->last_count;
    size_t first = 0, last = 0;

    if (!queue->total)
        return;
    lane->overlaps = any_overlap(queue->first, queue->first_count) ||
                     any_overlap(queue->last, queue->last_count);
    uint64_t for_end = size_of_end(writer, *lane, queue, last);

    while (for_end > room && last < queue->last_count)
        for_end = size_of_end(writer, *lane, queue, ++last);
    writer->room = limit - UTIL_MIN(for_end, room);
    while (first < UTIL_MIN(queue->first_count, before_last) &&
           write_request(writer, lane, &queue->first[first]))
        first++;
    writer->requests += first;
    writer->room = limit;
    if (first < before_last + last)
        write_gap(writer, lane, before_last + last - first,
                  first ? queue->first[first - 1].completed : lane->track->created);
    for (; last < queue->last_count; last++)
        writer->requests += write_request(writer, lane, &queue->last[last]);
}

static uint64_t kept_in(const struct trace_queue *queue)
{
    return queue->first_count + queue->last_count;
}

static int compare_lanes(const void *first, const void *second)
{
    const struct lane *a = first, *b = second;
    uint64_t x = kept_in(&a->track->queues[a->receive]), y = kept_in(&b->track->queues[b->receive]);

    return (x > y) - (x < y);
}

static void write_moment(struct writer *writer, const struct lane *lane, const char *name,
                         uint64_t time)
{
    struct trace_text text = trace_qp_text(&lane->track->info);
    char *quoted = quote(text.text, strlen(text.text));
    uint64_t at = since_start(writer, time);

    if (time)
        emit(writer,
             "{\"ph\":\"i\",\"s\":\"t\",\"cat\":\"qp\",\"name\":\"%s\",\"ts\":" TIME "," WHERE
             ",\"args\":{\"qp\":%s}}",
             name, TIME_OF(at), lane->pid, lane->thread, quoted);
    free(quoted);
}

/* Short enough for a viewer's margin. */
static struct trace_text name_of(const struct trace_track *track)
{
    struct trace_text peer = trace_peer_host(&track->info);

    return trace_format("QP 0x%06x%s%s", track->info.number, peer.text[0] ? " to " : "", peer.text);
}

/* Short queues go first, and leave to the long ones what they do not need of their share. */
static void write_tracks(struct writer *writer, uint64_t limit)
{
    const struct trace_timeline *timeline = &writer->trace->timeline;
    struct lane *lanes = util_resize(NULL, 2 * timeline->track_count + 1, sizeof(*lanes));
    size_t count = 0;

    writer->room = writer->used + (limit - writer->used) / 3;
    for (size_t i = 0; i < timeline->track_count; i++) {
        const struct trace_track *track = timeline->tracks[i];
        struct lane lane = {.track = track,
                            .pid = track->process->shown_pid,
                            .thread = FIRST_QP_THREAD + (uint32_t)i};

        if (!track->process->shown ||
            !emit_name(writer, "thread_name", lane.pid, lane.thread, name_of(track).text))
            continue;
        write_moment(writer, &lane, "created", track->created);
        write_moment(writer, &lane, "destroyed", track->destroyed);
        lanes[count++] = lane;
        lane.receive = true;
        lanes[count++] = lane;
    }
    qsort(lanes, count, sizeof(*lanes), compare_lanes);
    for (size_t i = 0; i < count; i++)
        write_queue(writer, &lanes[i], (limit - writer->used) / (count - i));
    free(lanes);
}

struct trace_timeline_result trace_write_timeline(struct trace *trace, FILE *out)
{
    static const char head[] = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[";
    uint64_t limit = trace->options.timeline_size - FOR_THE_END;
    struct writer writer = {.trace = trace, .out = out, .used = strlen(head)};
    struct trace_timeline_result result;

    fputs(head, out);
    write_processes(&writer, limit / 8);
    result.calls_left_out = trace->timeline.call_count - write_calls(&writer, limit / 4) +
                            trace->totals[JOURNAL_DROPPED + JOURNAL_CALLS];
    write_tracks(&writer, limit);
    result.requests = writer.requests;
    result.requests_left_out = trace->timeline.requests - writer.requests;
    int tail = fprintf(out,
                       "\n],\"otherData\":{\"requests\":%" PRIu64 ",\"requests_left_out\":%" PRIu64
                       ",\"calls_left_out\":%" PRIu64 "}}\n",
                       result.requests, result.requests_left_out, result.calls_left_out);

    result.bytes = writer.used + (uint64_t)UTIL_MAX(tail, 0);
    return result;
}
