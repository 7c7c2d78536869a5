/* The second pass: the frames of all clocks, in order of aligned time. */
#include "inspect/taps/matcher.h"

/* Reads one clock's frames. A file with several clocks has a reader for each. */
struct reader {
    const struct inspect_tap_clock *clock; /* NULL for a capture with no tap */
    unsigned capture;
    bool takes_strays; /* the frames of the capture's interfaces that are no tap */
    const struct inspect_file *file;
    struct inspect_source *source;
    struct inspect_record record; /* the next */
    struct inspect_tap_frame frame;
    bool useful;
    uint64_t time; /* aligned */
};

static bool comes_before(const struct inspect_file *a, const struct inspect_file *b)
{
    if (a->first_time != b->first_time)
        return a->first_time < b->first_time;
    return a->last_time != b->last_time ? a->last_time < b->last_time : a < b;
}

static const struct inspect_file *next_file(const struct inspect_taps *taps,
                                            const struct reader *reader)
{
    const struct inspect_file *next = NULL;

    for (unsigned i = 0; i < taps->file_count; i++) {
        const struct inspect_file *file = &taps->files[i];

        if (taps->captures[i] == reader->capture && file->frames &&
            (!reader->file || comes_before(reader->file, file)) &&
            (!next || comes_before(file, next)))
            next = file;
    }
    return next;
}

static bool is_for(const struct inspect_taps *taps, const struct reader *reader)
{
    if (reader->clock && reader->clock->interface == reader->record.interface)
        return true;
    for (unsigned i = 0; i < taps->clock_count; i++)
        if (taps->clocks[i].capture == reader->capture &&
            taps->clocks[i].interface == reader->record.interface)
            return false;
    return reader->takes_strays;
}

static void close_source(struct reader *reader)
{
    if (reader->source)
        reader->source->close(reader->source);
    reader->source = NULL;
}

/* Leaves `source` NULL at the end. It reads just what the first pass did: a file may be growing. */
static bool advance(const struct inspect_taps *taps, struct reader *reader,
                    struct inspect_problem *problem)
{
    do {
        if (!reader->source || reader->source->frames == reader->file->frames) {
            close_source(reader);
            if (!(reader->file = next_file(taps, reader)))
                return true;
            if (!(reader->source = inspect_file_reopen(reader->file, problem)))
                return false;
        }
        if (inspect_source_next(reader->source, &reader->record, problem) != INSPECT_READ_RECORD) {
            close_source(reader);
            return inspect_interrupted ||
                   inspect_fail(problem, "%s changed while it was being read", reader->file->name);
        }
    } while (!is_for(taps, reader));
    reader->useful = inspect_tap_frame_parse(&reader->frame, &reader->record, taps->roce_port);
    reader->time = reader->useful ? reader->frame.event.time : reader->record.time;
    if (reader->clock)
        reader->time = inspect_clock_align(reader->clock, reader->time);
    return true;
}

static void take(const struct inspect_taps *taps, struct reader *reader,
                 struct inspect_matcher *matcher, const struct inspect_merge_handlers *handlers)
{
    uint64_t key = reader->useful ? inspect_tap_key(&reader->frame.event) : 0;

    reader->record.time = reader->time;
    handlers->frame(handlers->context, &reader->record);
    for (unsigned i = 0; reader->useful && i < taps->count; i++) {
        if (taps->taps[i].clock == reader->clock && taps->taps[i].key == key) {
            inspect_matcher_see(matcher, &reader->frame, (uint8_t)i,
                                (uint32_t)(reader->file->frames_before + reader->record.number),
                                reader->time);
            break;
        }
    }
}

static size_t make_readers(const struct inspect_taps *taps, struct reader *readers)
{
    size_t count = 0;

    for (unsigned capture = 0; capture < taps->file_count; capture++) {
        size_t first = count;

        if (taps->captures[capture] != capture)
            continue;
        for (unsigned i = 0; i < taps->clock_count; i++)
            if (taps->clocks[i].capture == capture)
                readers[count++] = (struct reader){.clock = &taps->clocks[i], .capture = capture};
        if (count == first)
            readers[count++] = (struct reader){.capture = capture};
        readers[first].takes_strays = true;
    }
    return count;
}

bool inspect_taps_merge(struct inspect_taps *taps, const struct inspect_merge_handlers *handlers,
                        struct inspect_problem *problem)
{
    struct reader *readers =
        util_allocate((taps->clock_count + taps->file_count) * sizeof(*readers));
    struct inspect_matcher *matcher = inspect_matcher_new(taps, handlers);
    size_t count = make_readers(taps, readers);
    bool whole = true;

    for (size_t i = 0; i < count; i++)
        whole &= advance(taps, &readers[i], problem);
    while (!inspect_interrupted) {
        struct reader *next = NULL;

        for (size_t i = 0; i < count; i++)
            if (readers[i].source && (!next || readers[i].time < next->time))
                next = &readers[i];
        if (!next)
            break;
        take(taps, next, matcher, handlers);
        whole &= advance(taps, next, problem);
    }
    inspect_matcher_finish(matcher);
    for (size_t i = 0; i < count; i++)
        close_source(&readers[i]);
    free(readers);
    return whole;
}
