/* The page's pictures: timelines, as inline SVG. */
#include <inttypes.h>
#include <stdio.h>

#include "inspect/report/report.h"

enum {
    WIDTH = 960,
    PLOT_LEFT = 110,
    PLOT_WIDTH = 830,
    PLOT_TOP = 12,
    PLOT_HEIGHT = 110,
    LANE_HEIGHT = 22,
    TICKS = 4,
};

static void add_timeline(struct inspect_timeline *sum, const struct inspect_timeline *timeline)
{
    for (size_t series = 0; timeline && series < INSPECT_SERIES_COUNT; series++)
        for (uint64_t i = 0; i < INSPECT_BINS; i++)
            if (timeline->bins[series][i])
                inspect_timeline_add(sum, series, i << timeline->shift, timeline->bins[series][i]);
}

struct axis {
    size_t bins;
    unsigned shift;
};

static uint64_t peak_of(const uint64_t *bins)
{
    uint64_t peak = 0;

    for (size_t i = 0; i < INSPECT_BINS; i++)
        peak = UTIL_MAX(peak, bins[i]);
    return peak;
}

static double rate_of(uint64_t bytes, const struct axis *axis)
{
    return 8e9 * (double)bytes / (double)(UINT64_C(1) << axis->shift);
}

/* One row of bars that stand on `base`. */
static void draw_bars(struct inspect_out *out, const struct axis *axis, const uint64_t *bins,
                      size_t series, int base, int height)
{
    double width = (double)PLOT_WIDTH / (double)axis->bins, peak = (double)peak_of(bins);

    inspect_out_format(out, "<path class=rule d='M%d %d.5h%d'/><g class=s%zu>", PLOT_LEFT, base,
                       PLOT_WIDTH, series);
    for (size_t i = 0; i < axis->bins; i++) {
        if (!bins[i])
            continue;

        double bar = UTIL_MAX(height * (double)bins[i] / peak, 2);

        inspect_out_format(
            out, "<rect x=%.1f y=%.1f width=%.1f height=%.1f><title>+%s: %s</title></rect>",
            PLOT_LEFT + (double)i * width, base - bar, width - 0.6, bar,
            inspect_duration_text((uint64_t)i << axis->shift).text,
            series == INSPECT_SERIES_BYTES ? inspect_rate_text(rate_of(bins[i], axis)).text
                                           : inspect_count_text(bins[i], "packet", "packets").text);
    }
    inspect_out_text(out, "</g>");
}

static void draw_label(struct inspect_out *out, int y, const char *text)
{
    inspect_out_format(out, "<text class=end x=%d y=%d>%s</text>", PLOT_LEFT - 8, y, text);
}

void inspect_draw_timeline(struct inspect_out *out, const struct inspect_analysis *analysis,
                           const struct inspect_timeline *one, const struct inspect_timeline *other)
{
    static const char *const lanes[INSPECT_SERIES_COUNT] = {"", "resent", "NAKs", "CE and CNP",
                                                            "pauses"};
    struct inspect_timeline *sum = util_allocate(sizeof(*sum));
    uint64_t span = analysis->last_rdma_time - UTIL_MIN(analysis->origin, analysis->last_rdma_time);
    int base = PLOT_TOP + PLOT_HEIGHT, bottom = base;

    inspect_timeline_add(sum, INSPECT_SERIES_BYTES, span, 0); /* every chart has the same axis */
    add_timeline(sum, one);
    add_timeline(sum, other);

    struct axis axis = {(size_t)(span >> sum->shift) + 1, sum->shift};

    for (size_t series = 1; series < INSPECT_SERIES_COUNT; series++)
        bottom += peak_of(sum->bins[series]) ? LANE_HEIGHT : 0;
    inspect_out_format(
        out,
        "<div class=scroll><svg class=timeline role=img aria-label='Payload and events over time' "
        "viewBox='0 0 %d %d'><path class=grid d='M%d %d.5h%d'/>",
        WIDTH, bottom + 26, PLOT_LEFT, PLOT_TOP, PLOT_WIDTH);
    draw_label(out, PLOT_TOP + 4, inspect_rate_text(rate_of(peak_of(sum->bins[0]), &axis)).text);
    draw_label(out, PLOT_TOP + PLOT_HEIGHT / 2 + 4, "payload");
    draw_label(out, base, "0");
    draw_bars(out, &axis, sum->bins[0], 0, base, PLOT_HEIGHT);
    for (size_t series = 1; series < INSPECT_SERIES_COUNT; series++) {
        if (!peak_of(sum->bins[series]))
            continue;
        base += LANE_HEIGHT;
        draw_label(out, base - 3, lanes[series]);
        draw_bars(out, &axis, sum->bins[series], series, base, LANE_HEIGHT - 7);
    }
    for (int i = 0; i <= TICKS; i++)
        inspect_out_format(
            out, "<text class='%s' x=%d y=%d>%s</text>",
            !i           ? ""
            : i == TICKS ? "end"
                         : "middle",
            PLOT_LEFT + PLOT_WIDTH * i / TICKS, bottom + 18,
            i ? inspect_duration_text((((uint64_t)axis.bins * i) << axis.shift) / TICKS).text
              : "0");
    inspect_out_text(out, "</svg></div>\n");
    free(sum);
}
