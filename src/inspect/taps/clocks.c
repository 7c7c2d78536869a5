/*
 * Aligning clocks. A packet's two times differ by the clocks' offset plus its delay if it goes one
 * way, and less its delay if it goes the other. So the offset lies in the corridor between the two
 * directions' differences, and the fit is the line along the middle of it, as in NTP.
 */
#include <math.h>

#include "common/util/clock.h"
#include "inspect/taps/survey.h"

#define DRIFT_MAX 2e-3
/* With one direction only, clocks whose least difference is below this are taken to agree. */
#define SAME_CLOCK_DELAY (100 * UTIL_US)

enum {
    BOUNDS_MAX = 16384,
    SEGMENTS_MAX = 64,
    SPLIT_MIN = 16,
    STEP_SIDE = 4, /* bounds on each side of a step that confirm it */
    SEARCH_STEPS = 48,
};

/* The offset at `time` is at most `ahead` if the packet passed the first clock first. */
struct bound {
    double time, ahead; /* from the fit's origin */
    bool upper;
};

struct fit {
    uint64_t origin;
    int64_t base; /* of every `ahead` */
    enum inspect_alignment alignment;
    double error;
    bool ids_differ;
    struct inspect_clock_segment segments[SEGMENTS_MAX];
    unsigned count;
};

static int by_hosts_and_time(const void *left, const void *right)
{
    const struct inspect_shared *a = left, *b = right;

    return INSPECT_ORDER(a->hosts / 2, b->hosts / 2) ?: INSPECT_ORDER(a->time, b->time);
}

static int by_time(const void *left, const void *right)
{
    return INSPECT_ORDER(((const struct bound *)left)->time, ((const struct bound *)right)->time);
}

/*
 * Of the packets between two hosts: positive if those whose `hosts` is odd pass the first clock
 * first, negative if the others do, and 0 if nothing tells.
 */
static long direction_of(const struct inspect_shared *shared, size_t count)
{
    long by_hops = 0, by_times = 0;

    for (size_t i = 0; i < count; i++) {
        int sign = shared[i].hosts & 1 ? 1 : -1;

        by_hops += (long)sign * INSPECT_ORDER(shared[i].hops, 0);
        if (i && shared[i].hosts != shared[i - 1].hosts)
            by_times += (long)sign * INSPECT_ORDER(shared[i].ahead, shared[i - 1].ahead);
    }
    return by_hops ?: by_times;
}

/* Takes the host pairs that were seen both ways, or if `one_way`, all. */
static size_t make_bounds(const struct fit *fit, const struct inspect_shared *shared, size_t count,
                          bool one_way, bool first_leads, struct bound *bounds)
{
    size_t made = 0;

    for (size_t start = 0, end; start < count; start = end) {
        bool both_ways = false;

        for (end = start; end < count && shared[end].hosts / 2 == shared[start].hosts / 2; end++)
            both_ways |= shared[end].hosts != shared[start].hosts;

        long direction = direction_of(shared + start, end - start);

        for (size_t i = start; i < end && (both_ways || one_way); i++)
            bounds[made++] = (struct bound){
                (double)(int64_t)(shared[i].time - fit->origin),
                (double)(int64_t)((uint64_t)shared[i].ahead - (uint64_t)fit->base),
                direction || both_ways ? (direction > 0) == (shared[i].hosts & 1) : first_leads};
    }
    qsort(bounds, made, sizeof(*bounds), by_time);
    return made;
}

/*
 * Drops each bound that is tighter than both its neighbours of the same side. That is how it looks
 * when one tap has only a packet, and the other only its resend.
 */
static size_t drop_outliers(struct bound *bounds, size_t count)
{
    size_t kept = 0;

    for (int upper = 0; upper < 2; upper++) {
        double sign = upper ? 1 : -1, before = NAN;
        struct bound *middle = NULL;

        for (struct bound *next = bounds; next < bounds + count; next++) {
            if (next->upper != upper)
                continue;
            if (middle) {
                double value = sign * middle->ahead, after = sign * next->ahead;

                if (value < before && value < after)
                    middle->time = NAN;
                before = value;
            }
            middle = next;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (!isnan(bounds[i].time))
            bounds[kept++] = bounds[i];
    return kept;
}

struct corridor {
    double low, high; /* at the middle bound's time; infinite where there is no bound */
};

static struct corridor corridor_at(const struct bound *bounds, size_t count, double drift)
{
    struct corridor corridor = {-INFINITY, INFINITY};

    for (size_t i = 0; i < count; i++) {
        double ahead = bounds[i].ahead - drift * (bounds[i].time - bounds[count / 2].time);

        if (bounds[i].upper)
            corridor.high = UTIL_MIN(corridor.high, ahead);
        else
            corridor.low = UTIL_MAX(corridor.low, ahead);
    }
    return corridor;
}

/* With one side only, this is greatest for the line that lies closest to the bounds. */
static double width_of(struct corridor corridor)
{
    return (isinf(corridor.high) ? 0 : corridor.high) - (isinf(corridor.low) ? 0 : corridor.low);
}

/* The width is a concave function of the drift. */
static double best_drift(const struct bound *bounds, size_t count)
{
    double low = -DRIFT_MAX, high = DRIFT_MAX;

    for (int i = 0; i < SEARCH_STEPS; i++) {
        double a = low + (high - low) / 3, b = high - (high - low) / 3;
        double at_a = width_of(corridor_at(bounds, count, a));
        double at_b = width_of(corridor_at(bounds, count, b));

        if (at_a <= at_b)
            low = a;
        if (at_a >= at_b)
            high = b;
    }
    return (low + high) / 2;
}

static void add_segment(struct fit *fit, const struct bound *bounds, size_t count, double drift,
                        double offset)
{
    double at_start = offset + drift * (bounds[0].time - bounds[count / 2].time);

    fit->segments[fit->count++] = (struct inspect_clock_segment){
        fit->origin + (uint64_t)(int64_t)bounds[0].time,
        (int64_t)((uint64_t)fit->base +
                  (uint64_t)(int64_t)UTIL_MAX(UTIL_MIN(at_start, 9e18), -9e18)),
        drift};
}

/* The bound after a step that explains half of `misfit` or more; 0 if there is none. */
static size_t find_step(const struct bound *bounds, size_t count, double misfit)
{
    double largest = misfit / 2;
    size_t after = 0;

    for (size_t i = 1; i < count; i++) {
        double jump = fabs(bounds[i].ahead - bounds[i - 1].ahead);

        if (jump > largest) {
            largest = jump;
            after = i;
        }
    }
    if (after < STEP_SIDE || count - after < STEP_SIDE)
        return 0;
    /* A delay that jumps comes down again, and in one direction only. */
    for (size_t i = 1; i <= STEP_SIDE; i++)
        if (fabs(bounds[after + i - 1].ahead - bounds[after - i].ahead) < largest / 2)
            return 0;
    return after;
}

/* Where no line fits, a clock was stepped or slewed, and each part gets its own. */
/* NOLINTNEXTLINE(misc-no-recursion): `room` halves each time */
static void fit_bounds(struct fit *fit, const struct bound *bounds, size_t count, unsigned room)
{
    double drift = best_drift(bounds, count), zero = -(double)fit->base;
    struct corridor best = corridor_at(bounds, count, drift), level = corridor_at(bounds, count, 0);

    if (isinf(best.low) || isinf(best.high)) {
        double least = isinf(level.low) ? level.high - zero : zero - level.low;

        if (least >= 0 && least < SAME_CLOCK_DELAY && width_of(best) - width_of(level) < least + 1)
            add_segment(fit, bounds, count, 0, zero);
        else
            add_segment(fit, bounds, count, drift, isinf(best.low) ? best.high : best.low);
        return;
    }
    if (width_of(best) < -(double)UTIL_US && room > 1) {
        size_t split = find_step(bounds, count, -width_of(best));

        if (split || count >= SPLIT_MIN) {
            split = split ?: count / 2;
            fit_bounds(fit, bounds, split, room / 2);
            fit_bounds(fit, bounds + split, count - split, room / 2);
            return;
        }
    }
    /* Noise in a short capture can look like drift, so it counts only where it fits far better. */
    if (width_of(level) >= 0.75 * width_of(best) - 1) {
        best = level;
        drift = 0;
    }

    bool agree = drift == 0 && best.low <= zero && zero <= best.high;
    double offset = agree ? zero : (best.low + best.high) / 2;

    fit->error = UTIL_MAX(fit->error, UTIL_MAX(fabs(best.high - offset), fabs(offset - best.low)));
    add_segment(fit, bounds, count, drift, offset);
}

/* How the second clock differs from the first. */
static void fit_pair(struct fit *fit, struct inspect_samples first, struct inspect_samples second)
{
    struct inspect_shared *shared =
        util_resize(NULL, UTIL_MIN(first.count, second.count), sizeof(*shared));
    /* They come in the order of a hash, so the first ones are a fair sample. */
    size_t alike = inspect_find_shared(first, second, false, shared);
    long surplus = 0;

    for (size_t i = 0; i < alike; i++)
        surplus += shared[i].copies;

    bool by_id = 2 * inspect_find_shared(first, second, true, shared) >= alike;
    size_t all = inspect_find_shared(first, second, by_id, shared),
           count = UTIL_MIN(all, BOUNDS_MAX);

    *fit = (struct fit){.alignment = INSPECT_CLOCK_UNRELATED, .ids_differ = !by_id};
    if (count) {
        struct bound *bounds = util_resize(NULL, count, sizeof(*bounds));
        /* With nothing else to go by, the tap that has more is nearer the sender. */
        bool first_leads = surplus ? surplus > 0 : first.count >= second.count;

        fit->origin = shared[0].time;
        fit->base = shared[0].ahead;
        if ((uint64_t)llabs(fit->base) < SAME_CLOCK_DELAY && fit->base)
            first_leads = fit->base > 0;
        qsort(shared, count, sizeof(*shared), by_hosts_and_time);

        size_t made = make_bounds(fit, shared, count, false, first_leads, bounds);

        fit->alignment = made ? INSPECT_CLOCK_TWO_WAY : INSPECT_CLOCK_ONE_WAY;
        if (!made)
            made = make_bounds(fit, shared, count, true, first_leads, bounds);
        fit_bounds(fit, bounds, drop_outliers(bounds, made), SEGMENTS_MAX);
        free(bounds);
    }
    free(shared);
}

static bool is_better(const struct fit *a, const struct fit *b)
{
    return a->alignment != b->alignment ? a->alignment < b->alignment : a->error < b->error;
}

static void adopt(struct inspect_tap_clock *clock, const struct fit *fit)
{
    size_t size = fit->count * sizeof(*fit->segments);

    clock->alignment = fit->alignment;
    clock->segments = memcpy(util_allocate(size), fit->segments, size);
    clock->segment_count = fit->count;
    if (!clock->parent)
        return;
    clock->error = (uint64_t)UTIL_MIN(fit->error, 1e17) + clock->parent->error;
    if (clock->parent->alignment == INSPECT_CLOCK_ONE_WAY)
        clock->alignment = INSPECT_CLOCK_ONE_WAY;
}

/* Each clock is set by the one that it fits most closely, as a minimum spanning tree has it. */
void inspect_align_clocks(struct inspect_taps *taps, const struct inspect_samples *samples)
{
    struct fit *best = util_allocate(taps->clock_count * sizeof(*best)), fit;
    bool aligned[INSPECT_TAPS_MAX] = {0};

    for (unsigned i = 1; i < taps->clock_count; i++)
        best[i].alignment = INSPECT_CLOCK_UNRELATED;
    for (unsigned round = 0; round < taps->clock_count; round++) {
        unsigned next = 0;

        for (unsigned i = 0; i < taps->clock_count; i++)
            if (!aligned[i] && (aligned[next] || is_better(&best[i], &best[next])))
                next = i;
        aligned[next] = true;
        taps->ids_differ |= best[next].ids_differ;
        adopt(&taps->clocks[next], &best[next]);
        for (unsigned i = 0; i < taps->clock_count; i++) {
            if (aligned[i])
                continue;
            fit_pair(&fit, samples[next], samples[i]);
            if (is_better(&fit, &best[i])) {
                best[i] = fit;
                taps->clocks[i].parent = &taps->clocks[next];
            }
        }
    }
    free(best);
}

uint64_t inspect_clock_align(const struct inspect_tap_clock *clock, uint64_t time)
{
    for (; clock->parent; clock = clock->parent) {
        const struct inspect_clock_segment *segment = &clock->segments[clock->segment_count - 1];

        while (segment > clock->segments && segment->start > time)
            segment--;
        time -= (uint64_t)segment->offset +
                (uint64_t)(int64_t)(segment->drift * (double)(int64_t)(time - segment->start));
    }
    return (int64_t)time < 0 ? 0 : time;
}
