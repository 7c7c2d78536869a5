/* What makes a job slow though nothing is lost: late answers and slow handshakes. */
#include "common/util/clock.h"
#include "inspect/analysis/internal.h"

#define STALL_CERTAIN UTIL_SECOND
#define CONNECT_SLOW UTIL_SECOND

enum {
    STALL_FACTOR = 1000,
    UNANSWERED_MAX = 8,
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

    /* A long message stops short of its end once the sender's window is full. */
    bool unfinished = !timer && requests->open && requests->acked < requests->next && peer &&
                      peer->responses.started && inspect_flow_is_reliable(flow);

    if (!(timer || unfinished) || requests->untimed || requests->attempts > 1 || !back->packets)
        return;
    if (!peer ? back->unpaired_responses || flow->protocol == VERBENA_PROTOCOL_TCP
              : peer->responses.refused)
        return;
    /* A capture that misses packets may well have missed the answer. */
    if (flow->counts[INSPECT_UNCAPTURED] || (peer && peer->uncaptured_bytes) ||
        (requests->holes.count && requests->holes.items[0].end <= requests->acked))
        return;
    if (timer && flow->protocol != VERBENA_PROTOCOL_TCP && timer->psn < requests->acked &&
        !(timer->is_read && peer && peer->responses.in_read))
        return;

    bool answered = flow->latencies.total || (peer && peer->responses.started);
    uint64_t since = requests->waiting_since;

    /* A QP that goes on and on with no answer in sight gets its answers by another route. */
    if (!answered && requests->timers.count > UNANSWERED_MAX)
        return;
    if (!answered || unfinished)
        since = UTIL_MAX(since, requests->last_time);

    uint64_t wait = inspect_elapsed(since, end_of_watch(analysis, flow));

    if (is_stall(flow, wait))
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_STALL,
                                                     .flow = flow,
                                                     .frame = unfinished ? requests->fresh_frame
                                                                         : requests->waiting_frame,
                                                     .amount = 1,
                                                     .cost = wait});
}

struct connecting {
    struct inspect_flow *flow;
    uint64_t time, frame, request_time;
    uint16_t port;
};

void inspect_begin_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                           uint32_t id, uint16_t port, uint64_t request_time)
{
    uint64_t key = util_mix(step->flow->path->key, id);

    if (analysis->connecting.count == CONNECTING_MAX || util_table_get(&analysis->connecting, key))
        return;

    struct connecting *connecting = util_allocate(sizeof(*connecting));

    *connecting = (struct connecting){step->flow, step->time, step->frame, request_time, port};
    util_put(&analysis->connecting, key, connecting);
}

/* What took most of the time. */
static enum inspect_connect_wait awaited(const struct connecting *connecting,
                                         const struct inspect_step *step,
                                         const struct inspect_path *from_client)
{
    if (inspect_elapsed(connecting->time, connecting->request_time) >
        inspect_elapsed(connecting->request_time, step->time))
        return INSPECT_WAIT_TCP;
    return step->flow->path == from_client ? INSPECT_WAIT_RTU : INSPECT_WAIT_REPLY;
}

void inspect_continue_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                              const struct inspect_path *from_client, uint32_t id, bool ends)
{
    uint64_t key = util_mix(from_client->key, id);
    struct connecting *connecting = util_table_get(&analysis->connecting, key);
    uint64_t took = connecting ? inspect_elapsed(connecting->time, step->time) : 0;

    if (took >= CONNECT_SLOW)
        inspect_note(analysis,
                     (struct inspect_note){.id = INSPECT_SLOW_CONNECT,
                                           .flow = connecting->flow,
                                           .frame = step->frame,
                                           .earlier_frame = connecting->frame,
                                           .value = connecting->port,
                                           .other = awaited(connecting, step, from_client),
                                           .cost = took});
    if (took >= CONNECT_SLOW || ends)
        free(util_table_remove(&analysis->connecting, key));
}
