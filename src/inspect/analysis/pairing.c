/*
 * Pairing QPs without a handshake. A packet names only its destination QP, but a response repeats
 * the PSN of a request. Where several QPs have that PSN outstanding, it proves nothing.
 */
#include "inspect/analysis/internal.h"

enum {
    VOTES_CERTAIN = 8,
    VOTES_FOR_PORT = 3,
    CANDIDATES_MAX = 64,
};

void inspect_pair(struct inspect_flow *a, struct inspect_flow *b, enum inspect_pairing how)
{
    a->peer = b;
    b->peer = a;
    a->pairing = b->pairing = (uint8_t)how;
    a->votes = b->votes = how == INSPECT_BY_SEQUENCE      ? 1
                          : how == INSPECT_BY_SOURCE_PORT ? VOTES_FOR_PORT
                                                          : VOTES_CERTAIN;
}

/* The UDP source port that Linux derives from the two QP numbers when no flow label is given. */
static uint16_t default_port(uint32_t a, uint32_t b)
{
    uint64_t label = (uint64_t)a * b;

    label ^= label >> 20;
    label = (label ^ label >> 40) & 0xfffff;
    return (uint16_t)((label & 0x3fff) ^ label >> 14) | 0xc000;
}

/* Among many QPs with one port, some two would fit the formula by chance. */
void inspect_pair_by_port(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    uint64_t key = util_mix(flow->path->key, flow->source_port);
    struct inspect_flow *same_way = util_table_get(&analysis->flows_by_port, key);
    struct inspect_flow *other = util_table_get(
        &analysis->flows_by_port, util_mix(flow->path->reverse->key, flow->source_port));

    /* Within one host both ways are one path, and `same_way` is `other`. */
    if (other && !other->peer && !other->port_is_shared && (!same_way || same_way == other) &&
        other->service == flow->service &&
        default_port(flow->destination, other->destination) == flow->source_port)
        inspect_pair(flow, other, INSPECT_BY_SOURCE_PORT);
    if (same_way)
        same_way->port_is_shared = true;
    else
        util_put(&analysis->flows_by_port, key, flow);
}

static bool could_be_answered(const struct inspect_flow *flow, const struct inspect_flow *responder,
                              uint32_t psn)
{
    if (flow == responder->peer)
        return true;
    return flow != responder && flow->votes < VOTES_CERTAIN &&
           flow->service == responder->service && flow->pairing != INSPECT_BY_HEADERS &&
           (!flow->peer || verbena_psn_distance(psn, (uint32_t)flow->requests.acked) >= 0);
}

/* Whether a QP that is not paired has answered that PSN too, perhaps ahead of the request. */
static bool has_rival(struct inspect_analysis *analysis, const struct inspect_flow *responder,
                      uint32_t psn)
{
    const struct inspect_step *step =
        inspect_history_find(analysis->history, inspect_step_key(responder->path, psn, true));

    for (unsigned i = 0; step && i < CANDIDATES_MAX; i++) {
        if (step->flow != responder && !step->flow->peer)
            return true;
        step = inspect_history_at(analysis->history, step->earlier);
    }
    return false;
}

/* Takes a vote from the flow's pairing. Returns whether the flow is free now. */
static bool doubt(struct inspect_flow *flow)
{
    struct inspect_flow *both[] = {flow, flow->peer};

    if (!flow->peer)
        return true;
    for (size_t i = 0; i < UTIL_COUNT(both); i++) {
        if (--both[i]->votes)
            continue;
        both[i]->peer = NULL;
        both[i]->pairing = INSPECT_UNPAIRED;
        both[i]->ambiguous = true;
        both[i]->requests.acked = both[i]->requests.first;
    }
    return !flow->peer;
}

struct inspect_flow *inspect_pair_by_sequence(struct inspect_analysis *analysis,
                                              struct inspect_flow *responder, uint32_t psn)
{
    if (responder->votes >= VOTES_CERTAIN)
        return responder->peer;

    const struct inspect_step *step = inspect_history_find(
        analysis->history, inspect_step_key(responder->path->reverse, psn, false));
    struct inspect_flow *candidate = NULL;
    bool several = false;

    for (unsigned i = 0; step && i < CANDIDATES_MAX && !several; i++) {
        if (step->flow != candidate && could_be_answered(step->flow, responder, psn)) {
            several = candidate;
            candidate = step->flow;
        }
        step = inspect_history_at(analysis->history, step->earlier);
    }
    if (candidate && !several && candidate != responder->peer)
        several = has_rival(analysis, responder, psn);
    responder->ambiguous |= several;
    if (!candidate || several)
        return responder->peer;
    if (candidate == responder->peer) {
        candidate->votes = ++responder->votes;
        return candidate;
    }

    bool responder_free = doubt(responder), candidate_free = doubt(candidate);

    if (!responder_free || !candidate_free)
        return NULL;
    inspect_pair(responder, candidate, INSPECT_BY_SEQUENCE);
    return candidate;
}

/* Whether the responses could be to these requests, or there is nothing to compare. */
static bool could_answer(const struct inspect_flow *responder, const struct inspect_flow *requester)
{
    const int64_t slack = 65536;
    const struct inspect_requests *requests = &requester->requests;
    int64_t answered = inspect_unwrap((uint32_t)responder->responses.next, requests->next);

    return !responder->responses.started || !requests->started ||
           (answered > requests->first - slack && answered < requests->next + slack);
}

/* Only a Read's first response has its request's PSN, so its loss leaves the QPs unpaired. */
void inspect_pair_by_later_responses(struct inspect_flow *requester, uint32_t psn)
{
    const struct inspect_path *path = requester->path;
    struct inspect_flow *responder = path->reverse->last_flow;

    if (path->flows == 1 && path->reverse->flows == 1 && responder != requester &&
        !responder->peer && responder->responses.started && could_answer(responder, requester) &&
        verbena_psn_distance((uint32_t)responder->responses.next, psn) > 0)
        inspect_pair(requester, responder, INSPECT_BY_SEQUENCE);
}

void inspect_pair_by_elimination(struct inspect_path *path)
{
    struct inspect_flow *a = path->last_flow, *b = path->reverse->last_flow;

    if (path->flows == 1 && path->reverse->flows == 1 && a != b && !a->peer && !b->peer &&
        a->service == b->service && could_answer(a, b) && could_answer(b, a))
        inspect_pair(a, b, INSPECT_BY_ELIMINATION);
}
