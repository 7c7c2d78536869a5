/* Finding, or making, the path and the flow that an event belongs to. */
#include "inspect/analysis/internal.h"

#define TIMELINES_MAX 256
#define NO_SOURCE UINT32_MAX

void inspect_list_add(struct inspect_list *list, void *item)
{
    if (!(list->count & (list->count - 1)))
        list->items = util_resize(list->items, UTIL_MAX(2 * list->count, 1), sizeof(item));
    list->items[list->count++] = item;
}

static struct inspect_path *add_path(struct inspect_analysis *analysis,
                                     const struct in6_addr *source,
                                     const struct in6_addr *destination)
{
    struct inspect_path *path = util_allocate(sizeof(*path));

    path->source = *source;
    path->destination = *destination;
    path->key = inspect_hosts_key(source, destination);
    path->reverse = path;
    util_put(&analysis->paths_by_key, path->key, path);
    inspect_list_add(&analysis->paths, path);
    return path;
}

struct inspect_path *inspect_path_of(struct inspect_analysis *analysis,
                                     const struct inspect_event *event)
{
    struct inspect_path *path = util_table_get(&analysis->paths_by_key, event->hosts);

    if (path || analysis->paths.count >= INSPECT_FLOWS_MAX)
        return path;
    path = add_path(analysis, &event->source, &event->destination);
    if (memcmp(&event->source, &event->destination, sizeof(event->source)) != 0) {
        path->reverse = add_path(analysis, &event->destination, &event->source);
        path->reverse->reverse = path;
    }
    return path;
}

/* A connected QP's packets do not name their source. */
static uint64_t flow_key(uint64_t hosts, uint32_t source, uint32_t destination, bool tcp)
{
    if (source == NO_SOURCE)
        return util_mix(hosts, destination);
    return util_mix(hosts, (uint64_t)(1 + tcp) << 60 | (uint64_t)source << 32 | destination);
}

static struct inspect_flow *add_flow(struct inspect_analysis *analysis, struct inspect_path *path,
                                     uint8_t protocol, uint32_t source, uint32_t destination)
{
    struct inspect_flow *flow = util_allocate(sizeof(*flow));

    flow->path = path;
    flow->index = (uint32_t)analysis->flows.count;
    flow->protocol = protocol;
    flow->source = source;
    flow->destination = destination;
    flow->management = protocol != VERBENA_PROTOCOL_TCP && destination <= VERBENA_GSI_QP;
    if (source == NO_SOURCE) {
        path->flows++;
        path->last_flow = flow;
    }
    if (analysis->with_pictures && !flow->management && analysis->timelines < TIMELINES_MAX) {
        flow->timeline = util_allocate(sizeof(*flow->timeline));
        analysis->timelines++;
    }
    util_put(&analysis->flows_by_key,
             flow_key(path->key, source, destination, protocol == VERBENA_PROTOCOL_TCP), flow);
    inspect_list_add(&analysis->flows, flow);
    return flow;
}

static uint32_t source_of(const struct inspect_event *event)
{
    if (!event->packet)
        return event->frame->route.source_port;
    return event->packet->ib.headers & VERBENA_DETH ? event->source_qp : NO_SOURCE;
}

static uint32_t destination_of(const struct inspect_event *event)
{
    return event->packet ? event->packet->ib.dest_qp : event->frame->route.destination_port;
}

struct inspect_flow *inspect_known_flow(struct inspect_analysis *analysis,
                                        const struct inspect_event *event)
{
    return util_table_get(&analysis->flows_by_key, flow_key(event->hosts, source_of(event),
                                                            destination_of(event), !event->packet));
}

/* Past a router, which lowers the hop limit from its usual values, the address is the router's. */
static void learn_source_mac(struct inspect_path *path, const struct verbena_frame *frame)
{
    unsigned limit = frame->route.hop_limit;

    if (frame->source_mac &&
        (limit == 64 || limit == 128 || limit == 255 || frame->protocol == VERBENA_PROTOCOL_ROCEV1))
        memcpy(path->source_mac, frame->source_mac, sizeof(path->source_mac));
}

struct inspect_flow *inspect_flow_of(struct inspect_analysis *analysis,
                                     const struct inspect_event *event)
{
    struct inspect_flow *flow = inspect_known_flow(analysis, event);
    struct inspect_path *path;

    if (flow || analysis->flows.count >= INSPECT_FLOWS_MAX ||
        !(path = inspect_path_of(analysis, event)))
        return flow;

    uint32_t source = source_of(event), destination = destination_of(event);
    bool tcp = !event->packet;

    flow = add_flow(analysis, path, event->frame->protocol, source, destination);
    learn_source_mac(path, event->frame);
    if (source != NO_SOURCE) {
        struct inspect_flow *peer = util_table_get(
            &analysis->flows_by_key, flow_key(path->reverse->key, destination, source, tcp));

        flow->pairing = INSPECT_BY_HEADERS;
        if (peer && peer != flow)
            inspect_pair(flow, peer, INSPECT_BY_HEADERS);
    }
    return flow;
}

static struct inspect_flow *connected_flow(struct inspect_analysis *analysis,
                                           const struct inspect_path *path, uint32_t qp)
{
    return util_table_get(&analysis->flows_by_key, flow_key(path->key, NO_SOURCE, qp, false));
}

/* A flow can be kept for a new handshake unless it belongs to a connection with another QP. */
static bool is_reusable(const struct inspect_flow *flow, const struct inspect_flow *other)
{
    return flow && (!flow->peer || flow->peer == other);
}

static void begin_side(struct inspect_analysis *analysis, struct inspect_flow *flow,
                       struct inspect_flow *other, const struct inspect_handshake *handshake,
                       uint32_t first_psn)
{
    const struct inspect_requests *requests = &flow->requests;

    flow->agreed_mtu = handshake->mtu;
    flow->service_port = handshake->port;
    /* The first data may have overtaken the REP on its way into the capture. */
    if (requests->started && flow->counts[INSPECT_PACKETS] <= 2 &&
        (requests->first & VERBENA_PSN_MASK) == first_psn)
        return;
    inspect_judge_responses(analysis, other);
    inspect_end_requests(analysis, flow);
    inspect_end_responses(analysis, other);
    if (first_psn != INSPECT_NO_PSN)
        inspect_start_sequence(flow, first_psn);
}

void inspect_see_handshake(struct inspect_analysis *analysis, const struct inspect_event *event)
{
    const struct inspect_handshake *handshake = event->handshake;
    struct inspect_path *back = inspect_path_of(analysis, event);

    if (!back || analysis->flows.count + 2 > INSPECT_FLOWS_MAX)
        return;

    struct inspect_flow *active = connected_flow(analysis, back->reverse, handshake->passive.qp);
    struct inspect_flow *passive = connected_flow(analysis, back, handshake->active.qp);
    bool keep_passive = is_reusable(passive, active) && passive != active;

    if (!is_reusable(active, passive))
        active = add_flow(analysis, back->reverse, event->frame->protocol, NO_SOURCE,
                          handshake->passive.qp);
    if (!keep_passive)
        passive = add_flow(analysis, back, event->frame->protocol, NO_SOURCE, handshake->active.qp);
    begin_side(analysis, active, passive, handshake, handshake->active.first_psn);
    begin_side(analysis, passive, active, handshake, handshake->passive.first_psn);
    inspect_pair(active, passive, INSPECT_BY_HANDSHAKE);
    if (!active->first_frame) {
        active->first_frame = event->number;
        active->first_time = active->last_time = event->time;
    }
}

void inspect_count(struct inspect_analysis *analysis, struct inspect_flow *flow,
                   enum inspect_count what, uint64_t amount, uint64_t time)
{
    static const uint8_t series[INSPECT_COUNTS] = {
        [INSPECT_PAYLOAD_BYTES] = 1 + INSPECT_SERIES_BYTES,
        [INSPECT_RETRANSMITTED] = 1 + INSPECT_SERIES_RESENT,
        [INSPECT_NAKS] = 1 + INSPECT_SERIES_NAKS,
        [INSPECT_RNR_NAKS] = 1 + INSPECT_SERIES_NAKS,
        [INSPECT_CNPS] = 1 + INSPECT_SERIES_CONGESTION,
        [INSPECT_CE_MARKS] = 1 + INSPECT_SERIES_CONGESTION,
    };

    flow->counts[what] += amount;
    analysis->totals[what] += amount;
    if (analysis->timeline && series[what]) {
        uint64_t offset = time - UTIL_MIN(time, analysis->origin);

        inspect_timeline_add(analysis->timeline, series[what] - 1, offset, amount);
        inspect_timeline_add(flow->timeline, series[what] - 1, offset, amount);
    }
}
