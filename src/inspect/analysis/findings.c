/* Collecting findings, with their frames and ladders. */
#include "inspect/analysis/internal.h"

enum {
    STEPS_BEFORE = 16,
    SEARCH_MAX = 64,
};

const struct inspect_step *inspect_step_of(struct inspect_analysis *analysis,
                                           const struct inspect_flow *flow, uint32_t sequence,
                                           bool response, uint64_t frame)
{
    const struct inspect_step *step =
        inspect_history_find(analysis->history, inspect_step_key(flow->path, sequence, response));

    for (unsigned i = 0; step && i < SEARCH_MAX; i++) {
        if (step->flow == flow && step->frame < frame)
            return step;
        step = inspect_history_at(analysis->history, step->earlier);
    }
    return NULL;
}

uint64_t inspect_frame_of(struct inspect_analysis *analysis, const struct inspect_flow *flow,
                          uint32_t sequence, bool response, uint64_t frame)
{
    const struct inspect_step *step = inspect_step_of(analysis, flow, sequence, response, frame);

    return step ? step->frame : 0;
}

static bool belongs(const struct inspect_ladder *ladder, const struct inspect_step *step)
{
    return step->flow == ladder->flow || step->flow == ladder->flow->peer;
}

/* Plain TCP segments would only repeat the DDP segments in them. */
static bool is_worth_showing(const struct inspect_step *step, const struct inspect_note *note)
{
    return step->kind != INSPECT_STEP_TCP || step->resent || step->frame == note->earlier_frame;
}

static size_t tap_count(const struct inspect_analysis *analysis)
{
    return analysis->tap_frames ? analysis->taps->count : 0;
}

static void add_step(const struct inspect_analysis *analysis, struct inspect_ladder *ladder,
                     const struct inspect_step *step)
{
    size_t taps = tap_count(analysis), place = (size_t)(step - analysis->history->steps);

    if (taps)
        memcpy(ladder->tap_frames + ladder->count * taps, analysis->tap_frames + place * taps,
               taps * sizeof(uint32_t));
    ladder->steps[ladder->count++] = *step;
}

static struct inspect_ladder *take_ladder(struct inspect_analysis *analysis,
                                          const struct inspect_note *note)
{
    struct inspect_history *history = analysis->history;
    struct inspect_ladder *ladder = util_allocate(
        sizeof(*ladder) + INSPECT_LADDER_STEPS * tap_count(analysis) * sizeof(uint32_t));
    const struct inspect_step *step, *before[STEPS_BEFORE + 1];
    uint32_t serial = history->serial, last = 0;
    unsigned count = 0;

    ladder->flow = note->flow;
    for (; (step = inspect_history_at(history, serial)); serial--) {
        if (step->frame > note->frame || !belongs(ladder, step) || !is_worth_showing(step, note))
            continue;
        if (count < STEPS_BEFORE || (count == STEPS_BEFORE && step->frame == note->earlier_frame))
            before[count++] = step;
        else if (count > STEPS_BEFORE || step->frame < note->earlier_frame || !note->earlier_frame)
            break;
        last = last ? last : serial;
    }
    while (count)
        add_step(analysis, ladder, before[--count]);
    while (last && ladder->count < INSPECT_LADDER_STEPS &&
           (step = inspect_history_at(history, ++last)))
        if (belongs(ladder, step) && is_worth_showing(step, note))
            add_step(analysis, ladder, step);
    note->flow->watched = true;
    inspect_list_add(&analysis->ladders, ladder);
    return ladder;
}

void inspect_extend_ladders(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;
    bool open = false;

    if (UTIL_LIKELY(!flow->watched && !(flow->peer && flow->peer->watched)))
        return;
    for (size_t i = 0; i < analysis->ladders.count; i++) {
        struct inspect_ladder *ladder = analysis->ladders.items[i];

        if (ladder->count == INSPECT_LADDER_STEPS || !belongs(ladder, step))
            continue;
        open = true;

        const struct inspect_step *last = ladder->count ? &ladder->steps[ladder->count - 1] : NULL;

        /* A step that has caused a ladder is in it already, but has been judged only since. */
        if (last && last->frame == step->frame && last->sequence == step->sequence &&
            last->kind == step->kind && step->kind == INSPECT_STEP_PACKET)
            ladder->count--;
        add_step(analysis, ladder, step);
    }
    flow->watched = open;
    if (flow->peer)
        flow->peer->watched = open;
}

struct inspect_finding *inspect_finding_on(const struct inspect_path *path,
                                           enum inspect_finding_id id)
{
    struct inspect_finding *finding = path->findings;

    while (finding && finding->id != id)
        finding = finding->next;
    return finding;
}

static struct inspect_finding *finding_for(struct inspect_analysis *analysis,
                                           const struct inspect_note *note)
{
    struct inspect_path *path = note->path ? note->path : note->flow->path;
    struct inspect_finding *finding = path->findings;
    /* Remarks about the capture may use only some of the ladders. */
    size_t ladders =
        note->id >= INSPECT_MARKED_BETWEEN ? INSPECT_LADDERS_MAX / 2 : INSPECT_LADDERS_MAX;

    while (finding && (finding->id != note->id || finding->hop != note->hop))
        finding = finding->next;
    if (finding)
        return finding;
    finding = util_allocate(sizeof(*finding));
    finding->id = note->id;
    finding->path = path;
    finding->host = &path->source;
    finding->hop = note->hop;
    finding->next = path->findings;
    path->findings = finding;
    if (analysis->with_pictures && note->flow && analysis->ladders.count < ladders)
        finding->ladder = take_ladder(analysis, note);
    return finding;
}

struct inspect_finding *inspect_reserve_ladder(struct inspect_analysis *analysis,
                                               struct inspect_note note)
{
    return finding_for(analysis, &note);
}

void inspect_add_part(struct inspect_finding *finding, struct inspect_flow *flow,
                      uint64_t occurrences, uint64_t cost)
{
    struct inspect_part *part = flow->parts;

    while (part && part->finding != finding)
        part = part->next;
    if (!part) {
        part = util_allocate(sizeof(*part));
        *part = (struct inspect_part){.next = flow->parts, .flow = flow, .finding = finding};
        flow->parts = part;
    }
    part->occurrences += occurrences;
    part->cost += cost;
    finding->cost += cost;
}

/* Keeps the lowest frame numbers, in order. */
void inspect_add_frame(struct inspect_finding *finding, uint64_t frame)
{
    uint32_t count = finding->frame_count, i = count;

    if (!frame || (finding->more_frames && frame >= finding->frames[count - 1]))
        return;
    while (i && finding->frames[i - 1] > frame)
        i--;
    if (i && finding->frames[i - 1] == frame)
        return;
    if (count == INSPECT_FINDING_FRAMES) {
        finding->more_frames = true;
        if (i == count--)
            return;
    } else if (!(count & (count - 1))) {
        finding->frames = util_resize(finding->frames, UTIL_MAX(2 * count, 1), sizeof(frame));
    }
    memmove(finding->frames + i + 1, finding->frames + i, (count - i) * sizeof(frame));
    finding->frames[i] = frame;
    finding->frame_count = count + 1;
}

struct inspect_finding *inspect_note(struct inspect_analysis *analysis, struct inspect_note note)
{
    struct inspect_finding *finding = finding_for(analysis, &note);

    if (!finding->occurrences) {
        finding->flow = note.flow;
        finding->value = note.value;
        finding->other = note.other;
    }
    finding->occurrences += note.count ?: 1;
    finding->amount += note.amount;
    if (note.flow && note.id < INSPECT_SHARED_PORT)
        inspect_add_part(finding, note.flow, note.count ?: 1, note.cost);
    if (note.flow && !(note.flow->findings >> note.id & 1)) {
        note.flow->findings |= UINT64_C(1) << note.id;
        finding->flows++;
    }
    inspect_add_frame(finding, note.earlier_frame);
    inspect_add_frame(finding, note.answer_frame);
    inspect_add_frame(finding, note.frame);
    return finding;
}
