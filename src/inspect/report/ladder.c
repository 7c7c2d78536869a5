/* A message ladder as inline SVG, with a column for each tap that the connection passes. */
#include <inttypes.h>

#include "inspect/report/report.h"

enum {
    WIDTH = 960,
    LEFT = 250,
    RIGHT = 800,
    TOP = 34,
    ROW_HEIGHT = 25,
    /* With taps, the messages are named on the left, and the arrows have the rest. */
    LABEL_LEFT = 100,
    TAPS_LEFT = 440,
    TAPS_RIGHT = 945,
    TAPS_TOP = 54,
    LETTER_WIDTH = 7,
};

struct layout {
    const struct inspect_analysis *analysis;
    const struct inspect_ladder *ladder;
    int left, right, top;
    unsigned count;
    uint8_t taps[INSPECT_TAPS_MAX]; /* from the left */
};

static bool is_refusal(const struct inspect_step *step)
{
    switch (step->kind) {
    case INSPECT_STEP_PACKET:
        if (step->flow->management)
            return step->detail == VERBENA_CM_REJ;
        return step->detail & VERBENA_AETH_TYPE_MASK;
    case INSPECT_STEP_SEGMENT:
        return step->opcode == VERBENA_RDMAP_TERMINATE;
    default:
        return step->detail;
    }
}

static void write_step(struct inspect_out *out, const struct inspect_step *step)
{
    const char *name = step->kind == INSPECT_STEP_SEGMENT
                           ? verbena_rdmap_operations[step->opcode].name
                           : verbena_opcodes[step->opcode].name;

    if (step->kind == INSPECT_STEP_MPA) {
        inspect_out_format(out, "MPA %s%s", step->opcode ? "Reply" : "Request",
                           step->detail ? ", rejected" : "");
        return;
    }
    if (step->flow->management && verbena_cm_type_name(step->detail)) {
        inspect_out_format(out, "CM %s", verbena_cm_type_name(step->detail));
        return;
    }
    if (step->kind == INSPECT_STEP_PACKET && is_refusal(step))
        name = verbena_syndrome_name(step->detail);
    if (step->kind == INSPECT_STEP_TCP)
        inspect_out_format(out, "TCP segment, sequence %u", step->sequence);
    else
        inspect_out_text(out, name ? name : "unknown opcode");
    if (step->kind == INSPECT_STEP_PACKET || (step->kind == INSPECT_STEP_SEGMENT && step->sequence))
        inspect_out_format(out, ", %s %u", step->kind == INSPECT_STEP_PACKET ? "PSN" : "MSN",
                           step->sequence);
    if (step->length)
        inspect_out_format(out, ", %u B", step->length);
}

/* A packet's frame ids at its taps differ only in their low halves. */
static bool is_cited(const struct layout *layout, const struct inspect_finding *finding,
                     uint64_t frame)
{
    unsigned shift = layout->analysis->taps ? 32 : 0;

    for (size_t i = 0; i < finding->frame_count; i++)
        if (finding->frames[i] >> shift == frame >> shift)
            return true;
    return false;
}

/* The taps of the way out, and before each, those that only the way back passes after it. */
static void choose_taps(struct layout *layout)
{
    const struct inspect_flow *flow = layout->ladder->flow;
    uint8_t back[INSPECT_TAPS_MAX];
    unsigned back_count = inspect_route_taps(flow->peer ? flow->peer->route : NULL, back),
             place = 0;

    layout->count = inspect_route_taps(flow->route, layout->taps);
    while (back_count--) {
        const uint8_t *known = memchr(layout->taps, back[back_count], layout->count);

        if (known) {
            place = (unsigned)(known - layout->taps) + 1;
            continue;
        }
        memmove(layout->taps + place + 1, layout->taps + place, layout->count++ - place);
        layout->taps[place++] = back[back_count];
    }
}

static int column_x(const struct layout *layout, unsigned column)
{
    return layout->left +
           (layout->right - layout->left) * (int)(column + 1) / (int)(layout->count + 1);
}

static uint32_t frame_at(const struct layout *layout, unsigned row, unsigned column)
{
    return layout->ladder->tap_frames[row * layout->analysis->taps->count + layout->taps[column]];
}

/* The column of the last tap that saw the packet, if a finding has it lost after that; else -1. */
static int lost_after(const struct layout *layout, unsigned row)
{
    const struct inspect_step *step = &layout->ladder->steps[row];

    for (const struct inspect_hop *hop = step->flow->path->hops; hop; hop = hop->next) {
        const uint8_t *tap = memchr(layout->taps, hop->from, layout->count);

        for (size_t i = 0; tap && hop->losses && i < hop->losses->frame_count; i++) {
            uint64_t lost = hop->losses->frames[i];
            unsigned column = (unsigned)(tap - layout->taps);

            if (lost >> 32 == step->frame >> 32 && (uint32_t)lost == frame_at(layout, row, column))
                return (int)column;
        }
    }
    return -1;
}

static void draw_observations(struct inspect_out *out, const struct layout *layout, unsigned row,
                              int y)
{
    for (unsigned i = 0; i < layout->count; i++) {
        uint32_t frame = frame_at(layout, row, i);
        int x = column_x(layout, i);

        inspect_out_format(out, "<circle class=%s cx=%d cy=%d r=3 />", frame ? "seen" : "unseen", x,
                           y);
        if (frame)
            inspect_out_format(out, "<text class=dim x=%d y=%d>%" PRIu64 "</text>", x + 5, y - 4,
                               inspect_frame_place(layout->analysis->taps, frame).number);
    }
}

static void draw_step(struct inspect_out *out, const struct layout *layout, unsigned row)
{
    const struct inspect_analysis *analysis = layout->analysis;
    const struct inspect_step *step = &layout->ladder->steps[row];
    bool rightward = step->flow == layout->ladder->flow;
    int from = rightward ? layout->left : layout->right, to = layout->left + layout->right - from;
    int y = layout->top + ROW_HEIGHT * (int)row + 15, back = rightward ? -8 : 8;
    int lost = lost_after(layout, row);

    inspect_out_format(out, "<g class='step %s'>",
                       is_refusal(step) || step->damaged || lost >= 0 ? "bad"
                       : step->resent || step->marked                 ? "odd"
                                                                      : "");
    if (!layout->count)
        inspect_out_format(out, "<text class='end dim' x=64 y=%d>%" PRIu64 "</text>", y + 2,
                           inspect_frame_place(analysis->taps, step->frame).number);
    inspect_out_format(out, "<text class='end dim' x=%d y=%d>%.6f</text>",
                       layout->count ? LABEL_LEFT - 12 : LEFT - 90, y + 2,
                       (double)(int64_t)(step->time - analysis->origin) / 1e9);
    if (lost >= 0) {
        to = column_x(layout, (unsigned)lost) + (to - from) / (int)(layout->count + 1) * 2 / 3;
        inspect_out_format(out, "<path class=lost d='M%d %dl10 10m0 -10l-10 10'/>", to - 5, y);
    } else {
        inspect_out_format(out, "<polygon points='%d,%d %d,%d %d,%d'/>", to, y + 5, to + back,
                           y + 1, to + back, y + 9);
    }
    inspect_out_format(out, "<path d='M%d %dH%d'/>", from, y + 5, to);
    draw_observations(out, layout, row, y + 5);
    if (layout->count)
        inspect_out_format(out, "<text x=%d y=%d>", LABEL_LEFT, y + 2);
    else
        inspect_out_format(out, "<text class=middle x=%d y=%d>", (from + to) / 2, y);
    write_step(out, step);
    inspect_out_format(out, "%s%s%s%s</text></g>", step->resent ? " (sent again)" : "",
                       step->damaged ? " (bad CRC)" : "", step->marked ? " (CE)" : "",
                       lost >= 0 ? " (lost)" : "");
}

/* A name that is too long for its column gives way to the tap's number in the table of taps. */
static void draw_tap_heads(struct inspect_out *out, const struct layout *layout, int bottom)
{
    size_t room = (size_t)(column_x(layout, 0) - layout->left) / LETTER_WIDTH;

    for (unsigned i = 0; i < layout->count; i++) {
        const char *name = layout->analysis->taps->taps[layout->taps[i]].name;
        int x = column_x(layout, i);

        inspect_out_format(
            out, "<path class=grid d='M%d.5 %dV%d'/><text class='middle tap' x=%d y=%d><title>", x,
            layout->top - 4, bottom, x, layout->top - 12);
        inspect_write_escaped(out, name);
        inspect_out_text(out, "</title>");
        if (strlen(name) <= room)
            inspect_write_escaped(out, name);
        else
            inspect_out_format(out, "tap %u", layout->taps[i] + 1U);
        inspect_out_text(out, "</text>");
    }
}

static void draw_heads(struct inspect_out *out, const struct layout *layout, int bottom)
{
    const struct inspect_flow *flow = layout->ladder->flow;
    bool taps = layout->count;

    if (!taps)
        inspect_out_text(out, "<text class='end head' x=64 y=20>frame</text>");
    inspect_out_format(out,
                       "<text class='end head' x=%d y=20>seconds</text>"
                       "<text class='middle head' x=%d y=20>%s</text>"
                       "<text class='%s head' x=%d y=20>%s</text>"
                       "<path class=rule d='M%d %dV%dM%d %dV%d'/>",
                       taps ? LABEL_LEFT - 12 : LEFT - 90, layout->left + 20,
                       inspect_sender_text(flow).text, taps ? "end" : "middle",
                       taps ? WIDTH - 4 : RIGHT - 20, inspect_receiver_text(flow).text,
                       layout->left, TOP - 4, bottom, layout->right, TOP - 4, bottom);
    draw_tap_heads(out, layout, bottom);
}

void inspect_draw_ladder(struct inspect_out *out, const struct inspect_analysis *analysis,
                         const struct inspect_finding *finding)
{
    const struct inspect_ladder *ladder = finding->ladder;
    struct layout layout = {analysis, ladder, LEFT, RIGHT, TOP, 0, {0}};

    if (analysis->tap_frames)
        choose_taps(&layout);
    if (layout.count) {
        layout.left = TAPS_LEFT;
        layout.right = TAPS_RIGHT;
        layout.top = TAPS_TOP;
    }

    int bottom = layout.top + ROW_HEIGHT * (int)ladder->count + 4;

    inspect_out_format(out,
                       "<div class=scroll><svg class=ladder role=img aria-label='Message ladder' "
                       "viewBox='0 0 %d %d'>",
                       WIDTH, bottom);
    for (unsigned i = 0; i < ladder->count; i++)
        if (is_cited(&layout, finding, ladder->steps[i].frame))
            inspect_out_format(out, "<rect class=cited y=%d width=%d height=%d />",
                               layout.top + ROW_HEIGHT * (int)i + 1, WIDTH, ROW_HEIGHT - 1);
    draw_heads(out, &layout, bottom);
    for (unsigned i = 0; i < ladder->count; i++)
        draw_step(out, &layout, i);
    inspect_out_text(out, "</svg></div>\n");
    if (layout.count)
        inspect_out_text(out, "<p class=note>A filled dot is the packet at a tap, with its frame "
                              "number there. A hollow one is a tap that lacks it.</p>");
}
