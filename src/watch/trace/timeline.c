/* Keeps for the timeline about as much as its file can hold, however long the run. */
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/memory.h"
#include "watch/trace/internal.h"

#define FIRST_SAMPLE_PERIOD (8 * UTIL_MS)

enum {
    LEAST_EVENT_SIZE = 120, /* of a request or a call, in the file */
    MOST_TRACKS = 8192,
    MOST_SAMPLES = 1024,   /* of each process */
    BEYOND_PIDS = 4 << 20, /* the kernel's limit */
};

static uint64_t most_requests(const struct trace *trace)
{
    return trace->options.timeline_size / LEAST_EVENT_SIZE;
}

void trace_timeline_begin(struct trace *trace, struct collector_process *source)
{
    struct trace_process *process = source->own;
    struct util_table *pids = &trace->timeline.pids;
    bool usable =
        process->pid && process->pid <= BEYOND_PIDS && !util_table_get(pids, process->pid);

    process->shown_pid = usable ? process->pid : BEYOND_PIDS + source->number;
    util_put(pids, process->shown_pid, process);
    process->sample_period = FIRST_SAMPLE_PERIOD;
}

/* A longer run gets fewer samples a second. They are totals, so any can go. */
static void thin_samples(struct trace_process *process)
{
    process->sample_count /= 2;
    for (size_t i = 0; i < process->sample_count; i++)
        process->samples[i] = process->samples[2 * i];
    process->sample_period *= 2;
}

void trace_timeline_sample(struct trace *trace, struct collector_process *source, bool last)
{
    struct trace_process *process = source->own;
    struct trace_sample sample = {util_now(), process->sent, process->received};
    uint32_t count = process->sample_count;

    journal_limit_timeline(&source->reader, 2 * most_requests(trace) / trace->live);
    if (!last && count && sample.time < process->samples[count - 1].time + process->sample_period)
        return;
    journal_sample(&source->reader, &sample.sent, &sample.received);
    if (count == MOST_SAMPLES)
        thin_samples(process);
    else if (!(count & (count - 1)))
        process->samples = util_resize(process->samples, count ? 2 * count : 1, sizeof(sample));
    process->samples[process->sample_count++] = sample;
}

void trace_timeline_call(struct trace *trace, const struct trace_process *process,
                         const struct journal_call *call, const char *text)
{
    struct trace_timeline *timeline = &trace->timeline;
    size_t size = strlen(text) + 1;

    timeline->call_count++;
    timeline->call_bytes += LEAST_EVENT_SIZE + size;
    if (timeline->call_bytes > trace->options.timeline_size / 4)
        return;
    struct trace_call *kept = util_allocate(sizeof(*kept) + size);

    *kept = (struct trace_call){NULL, process, call->start, call->end, call->thread};
    memcpy(kept->text, text, size);
    *timeline->calls_end = kept;
    timeline->calls_end = &kept->next;
}

static void keep_last(struct trace_queue *queue, const struct journal_endings *endings)
{
    queue->total = endings->recent_count;
    queue->last_count = UTIL_MIN(queue->total, JOURNAL_RECENT);
    for (size_t i = 0; i < queue->last_count; i++)
        queue->last[i] = endings->recent[(queue->total - queue->last_count + i) % JOURNAL_RECENT];
}

void trace_timeline_qp(struct trace *trace, struct trace_process *process,
                       const struct journal_statistics *qp)
{
    struct trace_timeline *timeline = &trace->timeline;
    size_t count = timeline->track_count;

    journal_add_bytes(qp, &process->sent, &process->received);
    timeline->requests += qp->sent.endings.recent_count + qp->received.endings.recent_count;
    if (count == MOST_TRACKS)
        return;
    struct trace_track *track = util_allocate(sizeof(*track));

    track->process = process;
    track->info = qp->info;
    track->created = qp->created;
    track->destroyed = qp->destroyed;
    keep_last(&track->queues[0], &qp->sent.endings);
    keep_last(&track->queues[1], &qp->received.endings);
    if (!(count & (count - 1)))
        timeline->tracks =
            util_resize(timeline->tracks, 2 * count + 1, sizeof(struct trace_track *));
    timeline->tracks[timeline->track_count++] = track;
    util_put(&process->tracks, qp->id, track);
}

/* Shortens the longest queues, so that each QP keeps a fair share. */
static void make_room(struct trace_timeline *timeline, uint64_t most)
{
    while (timeline->kept > most) {
        timeline->queue_room = UTIL_MIN(timeline->queue_room, most) / 4 * 3;
        timeline->kept = 0;
        for (size_t i = 0; i < 2 * timeline->track_count; i++) {
            struct trace_queue *queue = &timeline->tracks[i / 2]->queues[i % 2];

            if (queue->first_count > timeline->queue_room) {
                queue->first_count = timeline->queue_room;
                queue->first =
                    util_resize(queue->first, queue->first_count + 1, sizeof(*queue->first));
                queue->cut = true;
            }
            timeline->kept += queue->first_count;
        }
    }
}

void trace_timeline_block(struct trace *trace, struct trace_process *process,
                          const struct journal_block *block)
{
    struct trace_timeline *timeline = &trace->timeline;
    struct trace_track *track = util_table_get(&process->tracks, block->qp_id);

    if (!track)
        return;
    struct trace_queue *queue = &track->queues[block->receive];
    uint64_t room = UTIL_MIN(queue->total, timeline->queue_room);
    size_t had = queue->first_count;

    if (queue->cut || had >= room)
        return;
    size_t count = UTIL_MIN(block->count, room - had);

    if (!had || util_power_of_two((uint32_t)had) < had + count)
        queue->first = util_resize(queue->first, util_power_of_two((uint32_t)(had + count)),
                                   sizeof(*queue->first));
    memcpy(queue->first + had, block->requests, count * sizeof(*queue->first));
    queue->first_count += count;
    timeline->kept += count;
    make_room(timeline, 2 * most_requests(trace));
}

void trace_timeline_free(struct trace_timeline *timeline)
{
    for (size_t i = 0; i < timeline->track_count; i++) {
        free(timeline->tracks[i]->queues[0].first);
        free(timeline->tracks[i]->queues[1].first);
        free(timeline->tracks[i]);
    }
    free(timeline->tracks);
    while (timeline->calls) {
        struct trace_call *call = timeline->calls;

        timeline->calls = call->next;
        free(call);
    }
    util_table_clear(&timeline->pids);
}
