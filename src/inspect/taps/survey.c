/* The first pass over the files. */
#include "inspect/taps/survey.h"

#include <stdio.h>

#include "common/util/clock.h"
#include "inspect/taps/packets.h"
#include "inspect/taps/routes.h"

enum {
    SAMPLES_MAX = 1 << 19,
    POINTS_MAX = UINT16_MAX,
    DOUBLING_SAMPLES = 4,
    FILE_NAME_SHOWN = 120,
};

/* Repeats of a packet that are further apart than this give no one time for it. */
#define REPEAT_SPREAD (10 * UTIL_MS)
#define FASTEST_RESEND (10 * UTIL_US)

/* One tap in one file. */
struct point {
    unsigned file;
    uint32_t interface;
    uint64_t key;
    bool has_rdma; /* and not only TCP, which may be anything */
    bool has_good_icrcs;
    struct inspect_tap_text text;
    struct inspect_tap *tap;
};

struct span {
    uint64_t first_time, last_time;
};

struct survey {
    struct inspect_taps *taps;
    unsigned file;
    struct point *points;
    size_t point_count;
    struct util_table points_by_key;
    struct util_table spans;        /* by file and interface */
    struct inspect_sample *samples; /* whose owners are points */
    size_t sample_count;
    uint64_t highest_key; /* that is sampled */
};

struct inspect_taps *inspect_taps_new(struct inspect_file *files, unsigned count,
                                      uint16_t roce_port)
{
    struct inspect_taps *taps = util_allocate(sizeof(*taps));

    taps->files = files;
    taps->file_count = count;
    taps->captures = util_allocate(count * sizeof(*taps->captures));
    taps->roce_port = roce_port;
    return taps;
}

void inspect_taps_free(struct inspect_taps *taps)
{
    for (unsigned i = 0; i < taps->count; i++)
        free(taps->taps[i].name);
    for (unsigned i = 0; i < taps->clock_count; i++)
        free(taps->clocks[i].segments);
    inspect_routes_free(taps);
    util_table_clear(&taps->doubling);
    free(taps->captures);
    free(taps);
}

static struct point *point_of(struct survey *survey, const struct inspect_event *event)
{
    uint64_t key = inspect_tap_key(event), in_file = util_mix(key, survey->file);
    struct point *found = util_table_get(&survey->points_by_key, in_file);

    if (found || survey->point_count == POINTS_MAX)
        return found;
    found = &survey->points[survey->point_count++];
    *found = (struct point){.file = survey->file,
                            .interface = event->interface,
                            .key = key,
                            .text = inspect_event_tap_text(event)};
    if (key != inspect_event_tap_key(event))
        snprintf(found->text.text + strlen(found->text.text),
                 sizeof(found->text.text) - strlen(found->text.text), "%soutgoing",
                 found->text.text[0] ? " " : "");
    util_put(&survey->points_by_key, in_file, found);
    return found;
}

static void thin_samples(struct survey *survey)
{
    size_t kept = 0;

    survey->highest_key /= 2;
    for (size_t i = 0; i < survey->sample_count; i++)
        if (survey->samples[i].key <= survey->highest_key)
            survey->samples[kept++] = survey->samples[i];
    survey->sample_count = kept;
}

static void add_sample(struct survey *survey, const struct point *point,
                       const struct inspect_event *event, const struct inspect_identity *identity)
{
    uint64_t key = identity->key;

    if (key > survey->highest_key || !survey->highest_key)
        return;
    survey->samples[survey->sample_count++] = (struct inspect_sample){
        .key = key,
        .time = event->time,
        .hosts = inspect_short_hosts(event),
        .owner = (uint16_t)(point - survey->points),
        .ip_id = identity->has_ip_id ? identity->ip_id : 0,
        .hop_limit = event->frame->route.hop_limit,
    };
    while (survey->sample_count == SAMPLES_MAX && survey->highest_key)
        thin_samples(survey);
}

static uint64_t span_key(unsigned file, uint32_t interface)
{
    return (uint64_t)file << 32 | interface;
}

static void see_time(struct survey *survey, uint32_t interface, uint64_t time)
{
    struct inspect_file *file = &survey->taps->files[survey->file];
    struct span *span = util_table_get(&survey->spans, span_key(survey->file, interface));

    if (!span) {
        span = util_allocate(sizeof(*span));
        span->first_time = time;
        util_put(&survey->spans, span_key(survey->file, interface), span);
    }
    span->first_time = UTIL_MIN(span->first_time, time);
    span->last_time = UTIL_MAX(span->last_time, time);
    file->first_time = file->frames++ ? UTIL_MIN(file->first_time, time) : time;
    file->last_time = UTIL_MAX(file->last_time, time);
}

static bool see_record(void *context, const struct inspect_record *record)
{
    struct survey *survey = context;
    const struct inspect_file *file = &survey->taps->files[survey->file];
    struct inspect_identity identity;
    struct inspect_tap_frame frame;

    if (file->frames_before + file->frames == UINT32_MAX)
        return false;

    bool useful = inspect_tap_frame_parse(&frame, record, survey->taps->roce_port);
    struct point *point = useful ? point_of(survey, &frame.event) : NULL;

    if (!useful || frame.frame.protocol > VERBENA_PROTOCOL_IB)
        inspect_census_add(&survey->taps->census, record->link, frame.status, &frame.frame,
                           &frame.extra);
    see_time(survey, record->interface, useful ? frame.event.time : record->time);
    while (point && inspect_tap_frame_next(&frame, &identity)) {
        point->has_rdma |= frame.frame.protocol != VERBENA_PROTOCOL_TCP;
        point->has_good_icrcs |= identity.check == VERBENA_CHECK_GOOD;
        if (identity.flow && frame.frame.protocol != VERBENA_PROTOCOL_PAUSE)
            add_sample(survey, point, &frame.event, &identity);
    }
    return true;
}

static bool read_file(struct survey *survey, struct inspect_problem *problem)
{
    struct inspect_file *file = &survey->taps->files[survey->file];
    bool whole = !file->is_pipe || inspect_file_spool(file, problem);
    struct inspect_source *source = inspect_file_reopen(file, problem);

    if (survey->file)
        file->frames_before = file[-1].frames_before + file[-1].frames;
    whole &= source && inspect_source_run(source, see_record, survey, true, problem);
    if (file->frames_before + file->frames == UINT32_MAX)
        whole =
            inspect_fail(problem, "several taps or files may hold %u frames in all", UINT32_MAX);
    file->partial |= !whole || source->cut;
    if (source)
        source->close(source);
    return whole;
}

static int by_owner_and_key(const void *left, const void *right)
{
    const struct inspect_sample *a = left, *b = right;

    return INSPECT_ORDER(a->owner, b->owner) ?: INSPECT_ORDER(a->key, b->key) ?: INSPECT_ORDER(a->time, b->time);
}

/* Gives the samples to the points' files, or to their clocks. The caller frees what it returns. */
static struct inspect_sample *share_out(const struct survey *survey, bool by_clock,
                                        struct inspect_samples *lists)
{
    struct inspect_sample *all = util_allocate(survey->sample_count * sizeof(*all));
    size_t count = 0, kept = 0;

    for (size_t i = 0; i < survey->sample_count; i++) {
        const struct point *point = &survey->points[survey->samples[i].owner];

        if (by_clock && !point->tap)
            continue;
        all[count] = survey->samples[i];
        all[count++].owner =
            (uint16_t)(by_clock ? point->tap->clock - survey->taps->clocks : point->file);
    }
    qsort(all, count, sizeof(*all), by_owner_and_key);
    for (size_t i = 0, end; i < count; i = end) {
        struct inspect_samples *list = &lists[all[i].owner];

        for (end = i + 1;
             end < count && all[end].owner == all[i].owner && all[end].key == all[i].key;)
            end++;
        if (all[end - 1].time - all[i].time > REPEAT_SPREAD && all[end - 1].ip_id == all[i].ip_id)
            continue;
        if (!list->count++)
            list->items = &all[kept];
        all[i].copies = (uint8_t)UTIL_MIN(end - i, UINT8_MAX);
        all[kept++] = all[i];
    }
    return all;
}

size_t inspect_find_shared(struct inspect_samples first, struct inspect_samples second, bool by_id,
                           struct inspect_shared *out)
{
    size_t count = 0;

    for (size_t i = 0, k = 0; i < first.count && k < second.count;) {
        const struct inspect_sample *a = &first.items[i], *b = &second.items[k];

        if (a->key == b->key && (!by_id || a->ip_id == b->ip_id))
            out[count++] = (struct inspect_shared){b->time, (int64_t)(b->time - a->time), a->hosts,
                                                   (int16_t)(a->hop_limit - b->hop_limit),
                                                   (int16_t)(a->copies - b->copies)};
        i += a->key <= b->key;
        k += a->key >= b->key;
    }
    return count;
}

static struct inspect_tap_clock *clock_of(struct survey *survey, unsigned capture,
                                          uint32_t interface)
{
    struct inspect_taps *taps = survey->taps;
    struct inspect_tap_clock *clock = taps->clocks;

    for (; clock < taps->clocks + taps->clock_count; clock++)
        if (clock->capture == capture && clock->interface == interface)
            return clock;
    taps->clock_count++;
    *clock = (struct inspect_tap_clock){
        .capture = capture, .interface = interface, .first_time = UINT64_MAX};
    for (unsigned i = 0; i < taps->file_count; i++) {
        const struct span *span = util_table_get(&survey->spans, span_key(i, interface));

        if (span && taps->captures[i] == capture) {
            clock->first_time = UTIL_MIN(clock->first_time, span->first_time);
            clock->last_time = UTIL_MAX(clock->last_time, span->last_time);
        }
    }
    return clock;
}

/* Whether the point's capture has a tap besides it. */
static bool has_siblings(const struct survey *survey, const struct point *point)
{
    const unsigned *captures = survey->taps->captures;

    for (size_t i = 0; i < survey->point_count; i++)
        if (captures[survey->points[i].file] == captures[point->file] &&
            survey->points[i].key != point->key)
            return true;
    return false;
}

static void write_name(char *name, size_t size, const struct inspect_taps *taps, const char *file,
                       const char *inside)
{
    if (taps->file_count > 1)
        snprintf(name, size, "%s (%s)", file, inside);
    else
        snprintf(name, size, "%s", inside);
}

static char *name_tap(const struct survey *survey, const struct point *point)
{
    const struct inspect_taps *taps = survey->taps;
    const char *file = taps->files[taps->captures[point->file]].name, *inside = point->text.text;
    size_t size = FILE_NAME_SHOWN + sizeof(point->text) + 32;
    char *name = util_allocate(size), number[32];

    while (strlen(file) > FILE_NAME_SHOWN || (*file & 0xc0) == 0x80)
        file++;
    if (!has_siblings(survey, point)) {
        snprintf(name, size, "%s", file);
        return name;
    }
    snprintf(number, sizeof(number), "interface %u", point->interface);
    if (!*inside)
        inside = taps->files[point->file].link == VERBENA_LINK_LINUX_SLL ? "incoming" : number;
    write_name(name, size, taps, file, inside);
    /* Files that were merged may each have had an eth0. */
    for (unsigned i = 0; i < taps->count; i++)
        if (!strcmp(taps->taps[i].name, name))
            write_name(name, size, taps, file, number);
    return name;
}

static void place_point(struct survey *survey, struct point *point)
{
    struct inspect_taps *taps = survey->taps;
    unsigned capture = taps->captures[point->file];

    for (unsigned i = 0; i < taps->count && !point->tap; i++)
        if (taps->taps[i].key == point->key && taps->taps[i].clock->capture == capture)
            point->tap = &taps->taps[i];
    if (!point->tap && taps->count < INSPECT_TAPS_MAX) {
        point->tap = &taps->taps[taps->count];
        *point->tap = (struct inspect_tap){.name = name_tap(survey, point),
                                           .key = point->key,
                                           .clock = clock_of(survey, capture, point->interface)};
        taps->count++;
    }
    if (point->tap)
        point->tap->has_good_icrcs |= point->has_good_icrcs;
}

/* Taps with only TCP take the places that are left. */
static bool make_taps(struct survey *survey, struct inspect_problem *problem)
{
    bool all = true;

    for (int rdma = 1; rdma >= 0; rdma--) {
        for (size_t i = 0; i < survey->point_count; i++) {
            struct point *point = &survey->points[i];

            if (point->has_rdma != rdma)
                continue;
            place_point(survey, point);
            all &= point->tap || !rdma;
        }
    }
    return all || inspect_fail(problem, "there are more than %d taps; the rest are left out",
                               INSPECT_TAPS_MAX);
}

/* Under heavy loss most packets are resent soon too, so there must be more to show for it. */
static bool is_doubled(const struct inspect_sample *first, const struct inspect_sample *end)
{
    const struct inspect_sample *second = first + 1, *after = second;

    while (after < end && after->owner == first->owner && after->key == first->key)
        after++;
    if ((after - first) % 2 || second->ip_id != first->ip_id)
        return false;
    return second->time - first->time <=
           (second->hop_limit != first->hop_limit ? INSPECT_DOUBLING_TIME : FASTEST_RESEND);
}

/* Finds where three quarters of a tap's packets from one host to another come twice. */
static void find_doubling(struct survey *survey)
{
    struct tally {
        uint64_t packets, doubled;
    };
    const struct inspect_sample *all = survey->samples, *end = all + survey->sample_count;
    struct inspect_taps *taps = survey->taps;
    struct util_table tallies = {0};

    qsort(survey->samples, survey->sample_count, sizeof(*all), by_owner_and_key);
    for (const struct inspect_sample *at = all; at < end; at++) {
        const struct inspect_tap *tap = survey->points[at->owner].tap;

        if (!tap || (at > all && at[-1].owner == at->owner && at[-1].key == at->key))
            continue;

        uint64_t key = inspect_doubling_key((unsigned)(tap - taps->taps), at->hosts);
        struct tally *tally = util_table_get(&tallies, key);

        if (!tally)
            util_put(&tallies, key, tally = util_allocate(sizeof(*tally)));
        tally->packets++;
        tally->doubled += is_doubled(at, end);
    }
    util_table_for_each (slot, &tallies) {
        struct tally *tally = slot->value;

        if (tally->packets >= DOUBLING_SAMPLES && 4 * tally->doubled >= 3 * tally->packets)
            util_put(&taps->doubling, slot->key, taps);
        free(tally);
    }
    util_table_clear(&tallies);
}

bool inspect_taps_survey(struct inspect_taps *taps, struct inspect_problem *problem)
{
    struct survey survey = {
        .taps = taps,
        .points = util_resize(NULL, POINTS_MAX, sizeof(*survey.points)),
        .samples = util_resize(NULL, SAMPLES_MAX, sizeof(*survey.samples)),
        .highest_key = UINT64_MAX,
    };
    struct inspect_samples *by_file = util_allocate(taps->file_count * sizeof(*by_file));
    struct inspect_samples by_clock[INSPECT_TAPS_MAX] = {0};
    bool whole = true;

    for (; survey.file < taps->file_count; survey.file++)
        whole &= read_file(&survey, problem);

    struct inspect_sample *samples = share_out(&survey, false, by_file);

    inspect_find_rotations(taps, by_file);
    free(samples);
    whole &= make_taps(&survey, problem);
    if (taps->count > 1)
        find_doubling(&survey);
    samples = share_out(&survey, true, by_clock);
    inspect_align_clocks(taps, by_clock);
    free(samples);
    for (struct inspect_tap *tap = taps->taps; tap < taps->taps + taps->count; tap++) {
        tap->first_time = inspect_clock_align(tap->clock, tap->clock->first_time);
        tap->last_time = inspect_clock_align(tap->clock, tap->clock->last_time);
    }
    util_table_for_each (slot, &survey.spans)
        free(slot->value);
    util_table_clear(&survey.spans);
    util_table_clear(&survey.points_by_key);
    free(survey.points);
    free(survey.samples);
    free(by_file);
    return whole;
}

struct inspect_frame_place inspect_frame_place(const struct inspect_taps *taps, uint64_t id)
{
    if (!taps)
        return (struct inspect_frame_place){.number = id};

    const struct inspect_file *file = &taps->files[taps->file_count - 1];
    uint32_t frame = (uint32_t)id;

    while (file > taps->files && file->frames_before >= frame)
        file--;
    return (struct inspect_frame_place){file, frame - file->frames_before};
}
