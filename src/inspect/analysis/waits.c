/* What makes a job slow though nothing is lost: late answers, slow peers and slow handshakes. */
#include "common/util/clock.h"
#include "inspect/analysis/internal.h"

#define STALL_CERTAIN UTIL_SECOND
#define CONNECT_SLOW UTIL_SECOND
#define STRAGGLER_MIN (100 * UTIL_US)
/* Where a host has too few peers, all paths are compared, though their distances differ. */
#define STRAGGLER_MIN_OF_ALL UTIL_MS

enum {
    STALL_FACTOR = 1000,
    UNANSWERED_MAX = 8,
    STRAGGLER_FACTOR = 10,
    STRAGGLER_FACTOR_OF_ALL = 100,
    STRAGGLER_ANSWERS = 5,
    PEERS_MIN = 3,
    CONNECTING_MAX = 65536,
};

static bool is_stall(const struct inspect_flow *flow, uint64_t wait)
{
    return wait >= STALL_CERTAIN || (wait >= INSPECT_STALL_MIN && flow->latencies.total &&
                                     wait / STALL_FACTOR >= flow->latencies.minimum);
}

void inspect_see_long_wait(struct inspect_analysis *analysis, struct inspect_flow *requester,
                           const struct inspect_step *answer)
{
    const struct inspect_requests *requests = &requester->requests;
    const struct inspect_timer *timer = inspect_timers_first(&requests->timers);
    uint64_t wait = inspect_elapsed(requests->waiting_since, answer->time);

    if (!timer || requests->untimed || !is_stall(requester, wait))
        return;
    if (requester->protocol != VERBENA_PROTOCOL_TCP) {
        int64_t psn = inspect_unwrap(answer->sequence, requests->next);
        bool goes_on = timer->is_read && !(verbena_opcodes[answer->opcode].flags & VERBENA_FIRST);

        /* An answer to a later request may stand in for one that the capture missed. */
        if (!goes_on && timer->psn < requests->acked)
            return;
        if (psn > (goes_on ? requests->acked : timer->psn))
            wait = UTIL_MIN(wait, inspect_elapsed(requests->last_time, answer->time));
    }
    if (is_stall(requester, wait))
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_STALL,
                                                     .flow = requester,
                                                     .frame = answer->frame,
                                                     .earlier_frame = requests->waiting_frame,
                                                     .cost = wait});
}

/* Until when an answer to the flow would have been captured, and was still of use. */
static uint64_t end_of_watch(const struct inspect_analysis *analysis,
                             const struct inspect_flow *flow)
{
    uint8_t taps[INSPECT_TAPS_MAX];
    unsigned count =
        inspect_route_taps(flow->peer && flow->peer->route ? flow->peer->route : flow->route, taps);
    uint64_t end = count ? 0 : analysis->last_time;

    for (unsigned i = 0; i < count; i++)
        end = UTIL_MAX(end, analysis->taps->taps[taps[i]].last_time);
    if (flow->protocol == VERBENA_PROTOCOL_TCP)
        return flow->close_time ? UTIL_MIN(end, flow->close_time) : end;
    if (flow->path->disconnect_time >= flow->requests.waiting_since)
        return UTIL_MIN(end, flow->path->disconnect_time);
    return end;
}

void inspect_end_wait(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    const struct inspect_requests *requests = &flow->requests;
    const struct inspect_timer *timer = inspect_timers_first(&requests->timers);
    const struct inspect_flow *peer = flow->peer;
    const struct inspect_path *back = flow->path->reverse;

    if (!timer || requests->untimed || requests->attempts > 1 || !back->packets)
        return;
    if (!peer ? back->unpaired_responses || flow->protocol == VERBENA_PROTOCOL_TCP
              : peer->responses.refused)
        return;
    /* A capture that misses packets may well have missed the answer. */
    if (flow->counts[INSPECT_UNCAPTURED] || (peer && peer->uncaptured_bytes) ||
        (requests->holes.count && requests->holes.items[0].end <= requests->acked))
        return;
    if (flow->protocol != VERBENA_PROTOCOL_TCP && timer->psn < requests->acked &&
        !(timer->is_read && peer && peer->responses.in_read))
        return;

    bool answered = flow->latencies.total || (peer && peer->responses.started);
    uint64_t since = requests->waiting_since;

    /* A QP that goes on and on with no answer in sight gets its answers by another route. */
    if (!answered && requests->timers.count > UNANSWERED_MAX)
        return;
    if (!answered)
        since = UTIL_MAX(since, requests->last_time);

    uint64_t wait = inspect_elapsed(since, end_of_watch(analysis, flow));

    if (is_stall(flow, wait))
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_STALL,
                                                     .flow = flow,
                                                     .frame = requests->waiting_frame,
                                                     .amount = 1,
                                                     .cost = wait});
}

struct connecting {
    struct inspect_flow *flow;
    uint64_t time, frame;
    uint16_t port;
};

void inspect_begin_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                           uint32_t id, uint16_t port)
{
    uint64_t key = util_mix(step->flow->path->key, id);

    if (analysis->connecting.count == CONNECTING_MAX || util_table_get(&analysis->connecting, key))
        return;

    struct connecting *connecting = util_allocate(sizeof(*connecting));

    *connecting = (struct connecting){step->flow, step->time, step->frame, port};
    util_put(&analysis->connecting, key, connecting);
}

void inspect_continue_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                              const struct inspect_path *from_client, uint32_t id, bool ends)
{
    uint64_t key = util_mix(from_client->key, id);
    struct connecting *connecting = util_table_get(&analysis->connecting, key);
    uint64_t took = connecting ? inspect_elapsed(connecting->time, step->time) : 0;

    if (took >= CONNECT_SLOW)
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_SLOW_CONNECT,
                                                     .flow = connecting->flow,
                                                     .frame = step->frame,
                                                     .earlier_frame = connecting->frame,
                                                     .value = connecting->port,
                                                     .other = step->flow->path == from_client,
                                                     .cost = took});
    if (took >= CONNECT_SLOW || ends)
        free(util_table_remove(&analysis->connecting, key));
}

/* How fast a path's destination answers, by the flow with the most answers. */
struct pace {
    struct inspect_flow *flow;
    uint64_t latency, size;
};

static int compare_hosts(const struct in6_addr *a, const struct in6_addr *b)
{
    return memcmp(a, b, sizeof(*a));
}

static int by_latency(const void *left, const void *right)
{
    return INSPECT_ORDER(((const struct pace *)left)->latency,
                         ((const struct pace *)right)->latency);
}

static int by_source_and_latency(const void *left, const void *right)
{
    const struct pace *a = left, *b = right;

    return compare_hosts(&a->flow->path->source, &b->flow->path->source) ?: by_latency(a, b);
}

/* A larger message may take longer in proportion. */
static bool is_slower(const struct pace *pace, const struct pace *usual, unsigned factor,
                      uint64_t least)
{
    double larger = (double)UTIL_MAX(pace->size, usual->size) / (double)UTIL_MAX(usual->size, 1);

    return pace->latency >= usual->latency + least &&
           (double)pace->latency >= factor * UTIL_MAX(larger, 1) * (double)usual->latency;
}

static void note_straggler(struct inspect_analysis *analysis, const struct pace *pace,
                           const struct pace *usual)
{
    struct inspect_flow *flow = pace->flow;

    if (inspect_finding_on(flow->path->reverse, INSPECT_STRAGGLER))
        return;

    /* Requests that wait side by side lose no more time than passes. */
    double sum = (double)flow->latencies.total * (double)(pace->latency - usual->latency);
    uint64_t lasted = UTIL_MAX(flow->last_time, flow->peer->last_time) - flow->first_time;
    struct inspect_finding *finding = inspect_note(
        analysis, (struct inspect_note){.id = INSPECT_STRAGGLER,
                                        .flow = flow,
                                        .path = flow->path->reverse,
                                        .frame = flow->peer->first_frame,
                                        .earlier_frame = flow->first_frame,
                                        .count = flow->latencies.total,
                                        .amount = pace->latency,
                                        .cost = (uint64_t)UTIL_MIN(sum, (double)lasted)});

    finding->value = (uint32_t)UTIL_MIN(usual->latency, UINT32_MAX);
}

/* The paces are in order of latency. */
static void compare_paces(struct inspect_analysis *analysis, const struct pace *paces, size_t count,
                          unsigned factor, uint64_t least)
{
    for (size_t i = count / 2; count >= PEERS_MIN && i < count; i++)
        if (is_slower(&paces[i], &paces[(count - 1) / 2], factor, least))
            note_straggler(analysis, &paces[i], &paces[(count - 1) / 2]);
}

void inspect_find_stragglers(struct inspect_analysis *analysis)
{
    struct pace *paces = util_allocate(analysis->paths.count * sizeof(*paces));
    struct util_table by_path = {0};
    size_t count = 0, few = 0;

    for (size_t i = 0; i < analysis->flows.count; i++) {
        struct inspect_flow *flow = analysis->flows.items[i];

        if (flow->latencies.total < STRAGGLER_ANSWERS || !flow->peer || !flow->sizes.total)
            continue;

        struct pace *pace = util_table_get(&by_path, flow->path->key);

        if (!pace)
            util_put(&by_path, flow->path->key, pace = &paces[count++]);
        if (!pace->flow || flow->latencies.total > pace->flow->latencies.total)
            *pace = (struct pace){flow, inspect_histogram_percentile(&flow->latencies, 50),
                                  inspect_histogram_percentile(&flow->sizes, 50)};
    }
    util_table_clear(&by_path);
    qsort(paces, count, sizeof(*paces), by_source_and_latency);
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count &&
               !compare_hosts(&paces[end].flow->path->source, &paces[start].flow->path->source))
            end++;
        compare_paces(analysis, paces + start, end - start, STRAGGLER_FACTOR, STRAGGLER_MIN);
        for (size_t i = start; end - start < PEERS_MIN && i < end; i++)
            paces[few++] = paces[i];
    }
    qsort(paces, few, sizeof(*paces), by_latency);
    compare_paces(analysis, paces, few, STRAGGLER_FACTOR_OF_ALL, STRAGGLER_MIN_OF_ALL);
    free(paces);
}
