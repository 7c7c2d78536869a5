/* What can be said only once the whole capture has been seen. */
#include "inspect/analysis/internal.h"

#define BUSY_BYTES 65536
#define BUSY_PACKETS 32

static uint64_t connection_count(const struct inspect_flow *flow, enum inspect_count what)
{
    return flow->counts[what] + (flow->peer ? flow->peer->counts[what] : 0);
}

/* Of two paired flows, the one that spoke first stands for the connection. */
static bool leads(const struct inspect_flow *flow)
{
    const struct inspect_flow *peer = flow->peer;

    if (!peer)
        return flow->first_frame;
    if (!flow->first_frame || !peer->first_frame)
        return flow->first_frame;
    return flow->first_frame != peer->first_frame ? flow->first_frame < peer->first_frame
                                                  : flow->index < peer->index;
}

static void compare_priorities(struct inspect_analysis *analysis, struct inspect_flow *flow,
                               const struct inspect_flow *peer)
{
    struct inspect_note note = {
        .flow = flow, .frame = peer->first_frame, .earlier_frame = flow->first_frame};

    if (flow->has_dscp && peer->has_dscp && flow->dscp != peer->dscp) {
        note.id = INSPECT_DSCP_MISMATCH;
        note.value = flow->dscp;
        note.other = peer->dscp;
        inspect_note(analysis, note);
    }
    if (flow->has_priority && peer->has_priority && flow->priority != peer->priority) {
        note.id = INSPECT_PRIORITY_MISMATCH;
        note.value = flow->priority;
        note.other = peer->priority;
        inspect_note(analysis, note);
    }
}

static void compare_directions(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    const struct inspect_flow *peer = flow->peer;
    struct inspect_note note = {.flow = flow};

    compare_priorities(analysis, flow, peer);
    /* A packet larger than the other side's full ones shows a larger MTU just as well. */
    if ((flow->mtu && peer->largest > flow->mtu) || (peer->mtu && flow->largest > peer->mtu)) {
        note.id = INSPECT_MTU_MISMATCH;
        note.frame = UTIL_MAX(flow->mtu_frame, peer->mtu_frame);
        note.earlier_frame = UTIL_MIN(flow->mtu_frame, peer->mtu_frame);
        note.value = util_power_of_two(flow->largest);
        note.other = util_power_of_two(peer->largest);
        inspect_note(analysis, note);
    }
}

static bool lacks_peer(const struct inspect_flow *flow)
{
    return !flow->peer && !flow->management && flow->has_service && inspect_flow_is_reliable(flow);
}

/* Where all the QPs that could answer are alike, it does not matter which one does. */
static void compare_unpaired(struct inspect_analysis *analysis)
{
    struct inspect_flow **flows = (struct inspect_flow **)analysis->flows.items;
    struct util_table responders = {0}; /* by path: one of them, and under ~key, one unlike it */

    for (size_t i = 0; i < analysis->flows.count; i++) {
        struct inspect_flow *flow = flows[i];

        if (!lacks_peer(flow) || !flow->ambiguous || !flow->responses.started)
            continue;

        const struct inspect_flow *first = util_table_get(&responders, flow->path->key);

        if (!first)
            util_put(&responders, flow->path->key, flow);
        else if (first->dscp != flow->dscp || first->priority != flow->priority)
            util_put(&responders, ~flow->path->key, flow);
    }
    for (size_t i = 0; responders.count && i < analysis->flows.count; i++) {
        struct inspect_flow *flow = flows[i];
        uint64_t back = flow->path->reverse->key;
        const struct inspect_flow *responder = util_table_get(&responders, back);

        if (responder && lacks_peer(flow) && flow->requests.started &&
            !util_table_get(&responders, ~back))
            compare_priorities(analysis, flow, responder);
    }
    util_table_clear(&responders);
}

static void judge_flow(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    struct inspect_note note = {.flow = flow, .frame = flow->first_frame};

    if (flow->management || !leads(flow))
        return;
    inspect_list_add(&analysis->connections, flow);
    if (flow->peer) {
        compare_directions(analysis, flow);
    } else if (flow->has_service && inspect_flow_is_reliable(flow) && !flow->sampled) {
        note.id = flow->path->reverse->packets ? INSPECT_AMBIGUOUS : INSPECT_ONE_DIRECTION;
        inspect_note(analysis, note)->other |= flow->ambiguous;
    } else if (flow->protocol == VERBENA_PROTOCOL_TCP) {
        note.id = INSPECT_ONE_DIRECTION;
        inspect_note(analysis, note);
    }
}

static bool is_busy(const struct inspect_flow *flow)
{
    return flow->protocol == VERBENA_PROTOCOL_ROCEV2 && flow->path != flow->path->reverse &&
           flow->counts[INSPECT_PAYLOAD_BYTES] >= BUSY_BYTES &&
           flow->counts[INSPECT_PACKETS] >= BUSY_PACKETS &&
           !inspect_finding_on(flow->path, INSPECT_REWRITING_MIRROR);
}

/* Flows are in order of their start, so one that overlaps any before it overlaps the last to end.
 */
static void find_shared_ports(struct inspect_analysis *analysis)
{
    struct util_table last_to_end = {0};

    for (size_t i = 0; i < analysis->flows.count; i++) {
        struct inspect_flow *flow = analysis->flows.items[i];

        if (!is_busy(flow))
            continue;

        uint64_t key = util_mix(flow->path->key, flow->source_port);
        struct inspect_flow *other = util_table_get(&last_to_end, key), *both[] = {other, flow};

        for (size_t k = 0; other && other->last_time > flow->first_time && k < 2; k++)
            if (!(both[k]->findings >> INSPECT_SHARED_PORT & 1))
                inspect_note(analysis, (struct inspect_note){.id = INSPECT_SHARED_PORT,
                                                             .flow = both[k],
                                                             .frame = both[k]->mtu_frame,
                                                             .value = flow->source_port});
        if (!other || flow->last_time > other->last_time)
            util_put(&last_to_end, key, flow);
    }
    util_table_clear(&last_to_end);
}

/* A link that damaged every packet would carry no conversation. */
static void suspect_mirror(struct inspect_path *path)
{
    struct inspect_finding *finding = inspect_finding_on(path, INSPECT_CORRUPTION);

    if (finding && path->bad_icrcs && !path->good_icrcs &&
        (path->solved_ports || path->bad_icrcs + path->reverse->bad_icrcs >= 2)) {
        finding->id = INSPECT_REWRITING_MIRROR;
        finding->value = path->true_port;
        finding->other = path->solved_ports > 0;
    }
}

static int by_traffic(const void *left, const void *right)
{
    const struct inspect_flow *a = *(void *const *)left, *b = *(void *const *)right;
    uint64_t a_bytes = connection_count(a, INSPECT_PAYLOAD_BYTES);
    uint64_t b_bytes = connection_count(b, INSPECT_PAYLOAD_BYTES);

    return INSPECT_ORDER(b_bytes, a_bytes) ?: INSPECT_ORDER(a->index, b->index);
}

static int by_badness(const void *left, const void *right)
{
    const struct inspect_finding *a = *(void *const *)left, *b = *(void *const *)right;

    return INSPECT_ORDER(b->severity, a->severity) ?: INSPECT_ORDER(a->id, b->id) ?: INSPECT_ORDER(b->occurrences, a->occurrences) ?: INSPECT_ORDER(a->path->key, b->path->key);
}

static int by_loss(const void *left, const void *right)
{
    const struct inspect_hop *a = *(void *const *)left, *b = *(void *const *)right;

    return INSPECT_ORDER(b->lost, a->lost) ?: INSPECT_ORDER(a->path->key, b->path->key) ?: INSPECT_ORDER(a->from, b->from) ?: INSPECT_ORDER(a->to, b->to);
}

static void sort(struct inspect_list *list, int (*compare)(const void *, const void *))
{
    if (list->count)
        qsort(list->items, list->count, sizeof(*list->items), compare);
}

void inspect_analysis_note_no_rdma(struct inspect_analysis *analysis,
                                   const struct inspect_census *census)
{
    struct inspect_path *nowhere = inspect_path_of(analysis, &(struct inspect_event){0});

    analysis->census = census;
    if (nowhere)
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_NO_RDMA, .path = nowhere})
            ->host = NULL;
}

void inspect_analysis_finish(struct inspect_analysis *analysis)
{
    struct inspect_flow **flows = (struct inspect_flow **)analysis->flows.items;
    struct inspect_path **paths = (struct inspect_path **)analysis->paths.items;

    for (size_t i = 0; i < analysis->paths.count; i++) {
        inspect_pair_by_elimination(paths[i]);
        suspect_mirror(paths[i]);
    }
    compare_unpaired(analysis);
    /* Each direction's judgment reads the other's state, which ending it clears. */
    for (size_t i = 0; i < analysis->flows.count; i++) {
        inspect_end_missing(analysis, flows[i]);
        inspect_end_wait(analysis, flows[i]);
        inspect_judge_responses(analysis, flows[i]);
    }
    for (size_t i = 0; i < analysis->flows.count; i++) {
        inspect_end_requests(analysis, flows[i]);
        inspect_settle_copies(analysis, flows[i]);
        judge_flow(analysis, flows[i]);
    }
    find_shared_ports(analysis);
    inspect_judge_hops(analysis);
    inspect_find_stragglers(analysis);
    inspect_judge_pauses(analysis);
    for (size_t i = 0; i < analysis->paths.count; i++)
        for (struct inspect_finding *finding = paths[i]->findings; finding; finding = finding->next)
            if (finding->occurrences)
                inspect_list_add(&analysis->findings, finding);
    inspect_weigh_findings(analysis);
    sort(&analysis->hops, by_loss);
    sort(&analysis->connections, by_traffic);
    sort(&analysis->findings, by_badness);
}
