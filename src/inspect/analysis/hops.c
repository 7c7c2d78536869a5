/* What the taps that saw a packet say of its way: delay, marks, rewritten fields and damage. */
#include "inspect/analysis/internal.h"

struct inspect_hop *inspect_hop_of(struct inspect_analysis *analysis, struct inspect_path *path,
                                   uint8_t from, uint8_t to)
{
    struct inspect_hop *hop = path->hops;

    while (hop && (hop->from != from || hop->to != to))
        hop = hop->next;
    if (hop)
        return hop;
    hop = util_allocate(sizeof(*hop));
    *hop = (struct inspect_hop){.next = path->hops, .path = path, .from = from, .to = to};
    path->hops = hop;
    if (from != to)
        inspect_list_add(&analysis->hops, hop);
    return hop;
}

void inspect_note_missed(struct inspect_analysis *analysis, struct inspect_flow *flow, uint8_t tap,
                         uint64_t frame)
{
    analysis->tap_counts[tap].missed++;
    inspect_note(analysis,
                 (struct inspect_note){.id = INSPECT_MISSED_BY_TAP,
                                       .flow = flow,
                                       .hop = inspect_hop_of(analysis, flow->path, tap, tap),
                                       .frame = frame});
}

void inspect_keep_tap_frames(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    const struct inspect_transit *transit = analysis->transit;

    if (!analysis->tap_frames)
        return;

    size_t taps = analysis->taps->count;
    uint32_t *frames = analysis->tap_frames + (size_t)(step - analysis->history->steps) * taps;

    memset(frames, 0, taps * sizeof(*frames));
    for (unsigned i = 0; transit && i < transit->count; i++)
        frames[transit->at[i].tap] = transit->at[i].frame;
}

static uint32_t change(enum inspect_rewritten_field field, unsigned from, unsigned to)
{
    return (uint32_t)field << 16 | from << 8 | to;
}

/* The first field that differs and that switches are not expected to change, or 0. */
static uint32_t find_rewrite(const struct inspect_observation *a,
                             const struct inspect_observation *b)
{
    unsigned ecn = b->traffic_class & 3;

    if (a->traffic_class >> 2 != b->traffic_class >> 2)
        return change(INSPECT_FIELD_DSCP, a->traffic_class >> 2, b->traffic_class >> 2);
    if ((a->traffic_class & 3) != ecn && ecn != 3)
        return change(INSPECT_FIELD_ECN, a->traffic_class & 3, ecn);
    if (a->priority != b->priority && a->priority != INSPECT_UNTAGGED &&
        b->priority != INSPECT_UNTAGGED)
        return change(INSPECT_FIELD_PRIORITY, a->priority, b->priority);
    return 0;
}

static void see_hop(struct inspect_analysis *analysis, const struct inspect_step *step,
                    const struct inspect_observation *a, const struct inspect_observation *b)
{
    struct inspect_hop *hop = inspect_hop_of(analysis, step->flow->path, a->tap, b->tap);
    struct inspect_note note = {.flow = step->flow,
                                .hop = hop,
                                .frame = inspect_frame_id_at(step->frame, b),
                                .value = find_rewrite(a, b)};

    hop->packets++;
    inspect_histogram_add(&hop->delays, inspect_elapsed(a->time, b->time));
    if (note.value) {
        hop->rewritten++;
        note.id = INSPECT_REWRITTEN_BETWEEN;
        inspect_note(analysis, note);
    }
    if ((a->traffic_class & 3) != 3 && (b->traffic_class & 3) == 3) {
        hop->marked++;
        note.id = INSPECT_MARKED_BETWEEN;
        inspect_note(analysis, note);
    }
    /* A tap where no ICRC holds is a mirror that rewrites, and so is one that a later tap corrects.
     */
    if (a->icrc == VERBENA_CHECK_GOOD && b->icrc == VERBENA_CHECK_BAD &&
        analysis->taps->taps[b->tap].has_good_icrcs &&
        analysis->transit->at[analysis->transit->count - 1].icrc != VERBENA_CHECK_GOOD) {
        hop->damaged++;
        note.id = INSPECT_CORRUPTION;
        inspect_count(analysis, step->flow, INSPECT_ICRC_ERRORS, 1, 0);
        inspect_note(analysis, note);
    }
}

void inspect_see_hops(struct inspect_analysis *analysis, const struct inspect_event *event,
                      const struct inspect_step *step)
{
    const struct inspect_transit *transit = analysis->transit;

    inspect_keep_tap_frames(analysis, step);
    if (!transit || !transit->route)
        return;
    step->flow->route = transit->route;
    for (unsigned i = 1; i < transit->count; i++)
        see_hop(analysis, step, &transit->at[i - 1], &transit->at[i]);
    for (unsigned i = 0; i < transit->count; i++) {
        if (!transit->at[i].doubled)
            continue;
        inspect_count(analysis, step->flow, INSPECT_CAPTURE_DUPLICATES, 1, 0);
        inspect_note(analysis, (struct inspect_note){
                                   .id = INSPECT_DOUBLED,
                                   .flow = step->flow,
                                   .frame = inspect_frame_id_at(step->frame, &transit->at[i]),
                                   .amount = 1});
    }
    for (unsigned coverage = 0; coverage < INSPECT_COVERAGES; coverage++) {
        for (uint64_t taps = transit->passed[coverage]; taps; taps &= taps - 1) {
            uint8_t tap = (uint8_t)__builtin_ctzll(taps);

            if (coverage == INSPECT_COVERED)
                inspect_note_missed(analysis, step->flow, tap, event->number);
            else
                analysis->tap_counts[tap].bypassed[coverage] = true;
        }
    }
}
