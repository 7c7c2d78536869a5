#include "inspect/taps/routes.h"

enum {
    ROUTES_MAX = 1 << 19,
    SORT_PERIOD = 64,
    /* After so many matches, the lag is taken from only some. */
    LAGS_DENSE = 64,
    LAGS_PERIOD = 7,
};

static struct inspect_route *add_route(struct inspect_taps *taps, uint64_t key)
{
    struct inspect_route *route = util_table_get(&taps->routes, key);

    if (!route)
        util_put(&taps->routes, key, route = util_allocate(sizeof(*route)));
    return route;
}

struct inspect_route *inspect_route_of(struct inspect_taps *taps, const struct inspect_event *event,
                                       uint64_t flow)
{
    struct inspect_route *route = util_table_get(&taps->routes, flow);

    if (route || taps->routes.count >= ROUTES_MAX)
        return route;
    route = add_route(taps, flow);
    route->hosts = add_route(taps, event->hosts);
    route->hosts->reverse = add_route(taps, inspect_hosts_key(&event->destination, &event->source));
    return route;
}

void inspect_routes_free(struct inspect_taps *taps)
{
    util_table_for_each (slot, &taps->routes) {
        free(((struct inspect_route *)slot->value)->taps);
        free(slot->value);
    }
    util_table_clear(&taps->routes);
}

struct inspect_route_tap *inspect_route_find(const struct inspect_route *route, uint8_t tap)
{
    for (unsigned i = 0; route && i < route->count; i++)
        if (route->taps[i].tap == tap)
            return &route->taps[i];
    return NULL;
}

static struct inspect_route_tap *add_tap(struct inspect_route *route, uint8_t tap)
{
    struct inspect_route_tap *found = inspect_route_find(route, tap);

    if (found)
        return found;
    route->taps = util_resize(route->taps, route->count + 1U, sizeof(*found));
    route->taps[route->count] = (struct inspect_route_tap){.tap = tap};
    route->sorted_for = 0;
    return &route->taps[route->count++];
}

/* A median, so that one packet that was taken for its resend does not turn the route round. */
static void add_lag(struct inspect_route_tap *tap, int64_t lag)
{
    int64_t sorted[INSPECT_LAG_SAMPLES] = {0};
    size_t count = UTIL_MIN(tap->matches + 1, INSPECT_LAG_SAMPLES);

    memmove(tap->lags + 1, tap->lags, sizeof(tap->lags) - sizeof(lag));
    tap->lags[0] = lag;
    for (size_t i = 0; i < count; i++) {
        size_t k = i;

        for (; k && sorted[k - 1] > tap->lags[i]; k--)
            sorted[k] = sorted[k - 1];
        sorted[k] = tap->lags[i];
    }
    tap->lag = sorted[(count - 1) / 2];
}

static bool is_earlier(const struct inspect_observation *a, const struct inspect_observation *b)
{
    return a->time != b->time ? a->time < b->time : a->frame < b->frame;
}

static void widen_span(struct inspect_route_tap *tap, const struct inspect_observation *shared)
{
    if (!tap->matches)
        tap->first_shared = tap->last_shared = *shared;
    else if (shared->tap == tap->last_shared.tap)
        tap->last_shared = *shared;
}

/* Whether the tap saw packets that another saw both before and after this one. */
static bool is_within_span(const struct inspect_route_tap *tap,
                           const struct inspect_transit *transit)
{
    for (unsigned i = 0; tap && tap->matches && i < transit->count; i++)
        if (transit->at[i].tap == tap->first_shared.tap)
            return is_earlier(&tap->first_shared, &transit->at[i]) &&
                   is_earlier(&transit->at[i], &tap->last_shared);
    return false;
}

static void see(struct inspect_route *route, const struct inspect_observation *at, unsigned count)
{
    const struct inspect_observation *last = &at[count - 1];
    struct inspect_route_tap *tap = add_tap(route, last->tap);

    tap->packets++;
    tap->hop_limit = last->hop_limit;
    if (count == 1)
        return;
    for (unsigned i = 0; i + 1 < count; i++) {
        if (tap->shares_with >> at[i].tap & 1)
            continue;
        tap->shares_with |= UINT64_C(1) << at[i].tap;
        inspect_route_find(route, at[i].tap)->shares_with |= UINT64_C(1) << last->tap;
    }
    if (tap->matches < LAGS_DENSE || tap->matches % LAGS_PERIOD == 0)
        add_lag(tap,
                inspect_route_find(route, at[0].tap)->lag + (int64_t)(last->time - at[0].time));
    widen_span(tap, &at[0]);
    tap->matches++;
}

void inspect_route_see(struct inspect_route *route, const struct inspect_observation *at,
                       unsigned count)
{
    see(route, at, count);
    see(route->hosts, at, count);
}

/* Routers lower the hop limit. Otherwise time tells, and the way back cancels the clocks' error. */
static bool is_before(const struct inspect_taps *taps, const struct inspect_route *reverse,
                      const struct inspect_route_tap *a, const struct inspect_route_tap *b)
{
    const struct inspect_route_tap *a_back = inspect_route_find(reverse, a->tap);
    const struct inspect_route_tap *b_back = inspect_route_find(reverse, b->tap);
    bool one_clock = taps->taps[a->tap].clock == taps->taps[b->tap].clock;
    int64_t later = b->lag - a->lag;

    if (a->hop_limit != b->hop_limit)
        return a->hop_limit > b->hop_limit;
    if (!one_clock && a_back && b_back && a_back != a && a_back->shares_with >> b->tap & 1)
        later -= b_back->lag - a_back->lag;
    if (later)
        return later > 0;
    /* With equal times: the order within the file, or else the tap that has more. */
    return one_clock ? a->packets - a->matches > b->packets - b->matches : a->packets > b->packets;
}

static void sort(const struct inspect_taps *taps, struct inspect_route *route,
                 const struct inspect_route *reverse)
{
    if (route->sorted_for--)
        return;
    route->sorted_for = SORT_PERIOD;
    for (unsigned i = 1; i < route->count; i++) {
        struct inspect_route_tap moved = route->taps[i];
        unsigned k = i;

        for (; k && is_before(taps, reverse == route ? NULL : reverse, &moved, &route->taps[k - 1]);
             k--)
            route->taps[k] = route->taps[k - 1];
        route->taps[k] = moved;
    }
}

unsigned inspect_route_taps(const struct inspect_route *route, uint8_t taps[INSPECT_TAPS_MAX])
{
    unsigned count = route ? route->count : 0;

    for (unsigned i = 0; i < count; i++)
        taps[i] = route->taps[i].tap;
    return count;
}

/* Whether `tap` was capturing when the packet that `other` saw at `time` was due there. */
static enum inspect_coverage coverage_of(const struct inspect_taps *taps,
                                         const struct inspect_route_tap *tap,
                                         const struct inspect_route_tap *other, uint64_t time)
{
    const struct inspect_tap *whole = &taps->taps[tap->tap];
    int64_t lag = tap->lag - other->lag;

    if ((int64_t)(time - whole->first_time) < -2 * UTIL_MIN(lag, 0))
        return INSPECT_BEFORE_START;
    return (int64_t)(whole->last_time - time) < 2 * UTIL_MAX(lag, 0) ? INSPECT_AFTER_END
                                                                     : INSPECT_COVERED;
}

/* Taps that share no packet are side by side, as a bond's ports are, and not in a row. */
static bool is_in_line(const struct inspect_route_tap *tap, uint64_t seen)
{
    return (tap->shares_with & seen) == seen;
}

/* Takes the first tap after `from` that was capturing, or else the first. */
static void find_next(const struct inspect_taps *taps, const struct inspect_route *route,
                      uint64_t seen, struct inspect_transit *transit)
{
    const struct inspect_observation *last = &transit->at[transit->count - 1];
    const struct inspect_route_tap *from = inspect_route_find(route, last->tap);

    for (const struct inspect_route_tap *tap = from + 1; tap < route->taps + route->count; tap++) {
        if (!is_in_line(tap, seen))
            continue;

        enum inspect_coverage coverage = coverage_of(taps, tap, from, last->time);

        if (coverage != INSPECT_COVERED &&
            (is_within_span(tap, transit) ||
             is_within_span(inspect_route_find(route->hosts, tap->tap), transit)))
            coverage = INSPECT_COVERED;

        if (transit->next_tap == INSPECT_NO_TAP || coverage == INSPECT_COVERED) {
            transit->next_tap = tap->tap;
            transit->coverage = (uint8_t)coverage;
        }
        if (coverage == INSPECT_COVERED)
            return;
    }
}

void inspect_route_judge(const struct inspect_taps *taps, struct inspect_route *route,
                         struct inspect_transit *transit)
{
    uint64_t seen = 0;
    unsigned placed = 0;

    sort(taps, route, route->hosts->reverse);
    for (unsigned i = 0; i < transit->count; i++)
        seen |= UINT64_C(1) << transit->at[i].tap;
    for (const struct inspect_route_tap *tap = route->taps; placed < transit->count; tap++) {
        struct inspect_observation *next = &transit->at[placed], *own = next;

        if (!(seen >> tap->tap & 1)) {
            if (is_in_line(tap, seen))
                transit->passed[coverage_of(taps, tap, inspect_route_find(route, next->tap),
                                            next->time)] |= UINT64_C(1) << tap->tap;
            continue;
        }
        while (own->tap != tap->tap)
            own++;

        struct inspect_observation moved = *own;

        *own = *next;
        *next = moved;
        placed++;
    }
    find_next(taps, route, seen, transit);
    if (transit->next_tap != INSPECT_NO_TAP || route->hosts->count == route->count)
        return;
    sort(taps, route->hosts, route->hosts->reverse);
    find_next(taps, route->hosts, seen, transit);
    if (transit->coverage == INSPECT_COVERED)
        transit->coverage = INSPECT_OTHER_FLOWS;
    if (inspect_route_find(route, transit->next_tap))
        transit->next_tap = INSPECT_NO_TAP;
}
