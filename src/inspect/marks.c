#include "inspect/marks.h"

#include "inspect/analysis/model.h"
#include "inspect/decode/cache.h"

/* A live capture has no end, so past this many flows the analysis starts afresh. */
#define FLOWS_MAX 65536
/* Packets among which a mirror's second copy is looked for: 10 ms at 100 Gbit/s and MTU 4096. */
#define HISTORY 32768

struct inspect_marks {
    struct inspect_analysis *analysis;
    struct inspect_cache streams;
};

/* One direction of a TCP connection at one tap. */
struct stream {
    struct inspect_cached cached;
    uint32_t next; /* after the highest sequence number seen */
};

static void start_analysis(struct inspect_marks *marks)
{
    marks->analysis = inspect_analysis_new(false);
    marks->analysis->sequence_only = true;
    marks->analysis->history->mask = HISTORY - 1;
}

struct inspect_marks *inspect_marks_new(void)
{
    struct inspect_marks *marks = util_allocate(sizeof(*marks));

    start_analysis(marks);
    inspect_cache_init(&marks->streams);
    return marks;
}

void inspect_marks_free(struct inspect_marks *marks)
{
    void *stream;

    while ((stream = inspect_cache_evict(&marks->streams, 0)))
        free(stream);
    util_table_clear(&marks->streams.table);
    inspect_analysis_free(marks->analysis);
    free(marks);
}

/* Where a port's requests come in, their answers go out: the two belong together. */
static uint64_t port_key(const struct inspect_event *event)
{
    struct wire_tap tap = *event->tap;
    struct inspect_event undirected = {.tap = &tap, .interface = event->interface};
    unsigned direction = tap.mirror ? tap.mirror_direction : tap.direction;
    bool upward = memcmp(&event->source, &event->destination, sizeof(event->source)) < 0;

    tap.mirror_direction = WIRE_DIRECTION_UNKNOWN;
    return util_mix(inspect_event_tap_key(&undirected),
                    direction ? 1 + (upward ^ (direction == WIRE_EGRESS)) : 0);
}

/* The decoder joins all taps' copies into one stream, and calls all but the first repeated. */
static bool passed_before(struct inspect_marks *marks, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;
    uint64_t key = util_mix(event->hosts, (uint32_t)frame->route.source_port << 16 |
                                              frame->route.destination_port);
    struct stream *stream = inspect_cache_get(&marks->streams, key);
    uint32_t end = frame->tcp.sequence + frame->length;

    if (stream && (int32_t)(end - stream->next) <= 0)
        return true;
    if (!stream) {
        free(inspect_cache_evict(&marks->streams, FLOWS_MAX));
        stream = inspect_cache_add(&marks->streams, key, sizeof(*stream));
    }
    stream->next = end;
    return false;
}

static uint32_t gap_before(const struct inspect_ranges *holes, const struct inspect_step *step)
{
    const struct inspect_range *last = holes->count ? &holes->items[holes->count - 1] : NULL;

    if (!last || last->frame != step->frame ||
        ((uint32_t)last->end & VERBENA_PSN_MASK) != step->sequence)
        return 0;
    return (uint32_t)(last->end - last->start);
}

static void judge(struct inspect_marks *marks, const struct inspect_event *seen,
                  struct inspect_event *event)
{
    struct inspect_analysis *analysis = marks->analysis;
    uint64_t resends = analysis->totals[INSPECT_RETRANSMITTED];
    uint32_t serial = analysis->history->serial;

    inspect_analysis_see(analysis, seen);
    event->resend = analysis->totals[INSPECT_RETRANSMITTED] != resends;
    /* A NAK names a PSN that is missing; it does not follow it. */
    if (event->packet && analysis->history->serial != serial &&
        !(event->packet->ib.syndrome & VERBENA_AETH_TYPE_MASK)) {
        const struct inspect_step *step = inspect_history_at(analysis->history, serial + 1);
        bool response = verbena_opcodes[step->opcode].flags & VERBENA_RESPONSE;

        event->gap =
            gap_before(response ? &step->flow->responses.holes : &step->flow->requests.holes, step);
    }
    if (UTIL_UNLIKELY(analysis->flows.count + analysis->paths.count > FLOWS_MAX)) {
        inspect_analysis_free(analysis);
        start_analysis(marks);
    }
}

void inspect_mark(struct inspect_marks *marks, struct inspect_event *event)
{
    const struct wire_tap *tap = event->tap;

    event->resend = false;
    event->gap = 0;
    if (event->type != INSPECT_PACKET && event->type != INSPECT_TCP)
        return;
    if (event->tcp && (event->gap = event->tcp->missed))
        return;
    if (!(event->interface | tap->ifindex | tap->mirror | tap->direction)) {
        judge(marks, event, event);
        return;
    }

    /* To the analysis, each tap has hosts of its own. */
    struct inspect_event seen = *event;
    struct inspect_tcp_news news;
    uint64_t key = port_key(event);

    for (size_t i = 0; i < 2; i++) {
        seen.source.s6_addr32[i] ^= (uint32_t)(key >> 32 * i);
        seen.destination.s6_addr32[i] ^= (uint32_t)(key >> 32 * i);
    }
    seen.hosts = inspect_hosts_key(&seen.source, &seen.destination);
    if (event->tcp && event->frame->length) {
        news = *event->tcp;
        news.repeated &= passed_before(marks, &seen);
        seen.tcp = &news;
    }
    judge(marks, &seen, event);
}
