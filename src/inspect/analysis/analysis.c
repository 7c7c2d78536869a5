/* Takes in events, one by one. */
#include "inspect/analysis/internal.h"

#define TIMER_BUDGET (512 * 1024)
#define MISSING_BUDGET (512 * 1024)
#define PORTS_TO_SOLVE 64

struct inspect_analysis *inspect_analysis_new(bool with_pictures)
{
    struct inspect_analysis *analysis = util_allocate(sizeof(*analysis));

    analysis->with_pictures = with_pictures;
    analysis->timer_budget = TIMER_BUDGET;
    analysis->history = util_allocate(sizeof(*analysis->history));
    analysis->history->mask = INSPECT_HISTORY - 1;
    if (with_pictures)
        analysis->timeline = util_allocate(sizeof(*analysis->timeline));
    return analysis;
}

void inspect_analysis_see_frame(struct inspect_analysis *analysis, uint64_t time)
{
    analysis->first_time = analysis->frames++ ? UTIL_MIN(analysis->first_time, time) : time;
    analysis->last_time = UTIL_MAX(analysis->last_time, time);
}

void inspect_analysis_use_taps(struct inspect_analysis *analysis, const struct inspect_taps *taps)
{
    analysis->taps = taps;
    analysis->missing_budget = MISSING_BUDGET;
    if (analysis->with_pictures && taps->count > 1)
        analysis->tap_frames = util_allocate(sizeof(uint32_t) * INSPECT_HISTORY * taps->count);
}

static void see_any(struct inspect_analysis *analysis, const struct inspect_event *event,
                    struct inspect_flow *flow)
{
    if (!flow->first_frame) {
        flow->first_frame = event->number;
        flow->first_time = event->time;
    }
    flow->first_time = UTIL_MIN(flow->first_time, event->time);
    flow->last_time = UTIL_MAX(flow->last_time, event->time);
    if (event->upper)
        flow->upper = (uint8_t)event->upper->protocol;
    if (UTIL_LIKELY(!event->status && !event->sample))
        return;

    struct inspect_note note = {.flow = flow, .frame = event->number};

    if (event->sample) {
        flow->sampled = true;
        note.id = event->sample->discarded ? INSPECT_SWITCH_DROPS : INSPECT_SAMPLED;
        note.value =
            event->sample->discarded ? event->sample->discard_reason : event->sample->sampling_rate;
        note.other = event->sample->output ? event->sample->output : event->sample->input;
        note.amount =
            event->sample->discarded
                ? event->sample_weight
                : wire_directions_count(&flow->estimates, event->sample, event->sample_weight);
    } else {
        note.id = event->status == VERBENA_CUT ? INSPECT_CUT_FRAMES : INSPECT_MALFORMED;
    }
    inspect_note(analysis, note);
}

void inspect_count_mark(struct inspect_analysis *analysis, struct inspect_flow *flow,
                        const struct inspect_event *event)
{
    inspect_count(analysis, flow, INSPECT_CE_MARKS, 1, event->time);
    inspect_note(analysis, (struct inspect_note){
                               .id = INSPECT_CONGESTION, .flow = flow, .frame = event->number});
}

static void see_route(struct inspect_analysis *analysis, const struct inspect_event *event,
                      struct inspect_flow *flow)
{
    const struct verbena_frame *frame = event->frame;
    const struct inspect_transit *transit = analysis->transit;

    if (UTIL_UNLIKELY(!flow->has_dscp) &&
        (frame->protocol != VERBENA_PROTOCOL_IB || frame->layers & VERBENA_LAYER_GRH)) {
        flow->has_dscp = true;
        flow->dscp = (transit ? transit->at[0].traffic_class : frame->route.traffic_class) >> 2;
    }
    if (frame->layers & (VERBENA_LAYER_VLAN | VERBENA_LAYER_LRH) && !flow->has_priority) {
        flow->has_priority = true;
        flow->priority =
            frame->layers & VERBENA_LAYER_LRH ? frame->lrh.service_level : frame->priority;
    }
    if (inspect_is_marked(analysis, event))
        inspect_count_mark(analysis, flow, event);
}

/* Notes a UDP source port that would make the ICRC hold. Chance gives one in 65,536 damaged
 * packets. */
static void solve_port(struct inspect_path *path, const struct inspect_event *event)
{
    const struct verbena_packet *packet = event->packet;
    int32_t port = verbena_icrc_solve_port(&(struct verbena_icrc_solver){0}, packet->length,
                                           event->frame->route.source_port, packet->expected_icrc,
                                           packet->ib.icrc);

    if (port >= 0 && !path->solved_ports++)
        path->true_port = (uint16_t)port;
}

/*
 * A receiver ignores a damaged packet, and so does the analysis, since any field may be wrong.
 * Where no packet passes, the fault is the mirror's, and they are all there is to go by.
 */
static bool is_damaged(struct inspect_path *path, const struct inspect_event *event)
{
    if (event->packet->icrc != VERBENA_CHECK_BAD)
        return false;
    if (event->frame->protocol == VERBENA_PROTOCOL_ROCEV2 && path->bad_icrcs < PORTS_TO_SOLVE)
        solve_port(path, event);
    path->bad_icrcs++;
    return path->good_icrcs;
}

static void remember_damaged(struct inspect_flow *flow, const struct verbena_ib *ib)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];

    if (opcode->flags & VERBENA_REQUEST && flow->requests.started)
        inspect_ranges_remember(&flow->requests.indirect,
                                inspect_unwrap(ib->psn, flow->requests.next));
    else if (opcode->kind == VERBENA_KIND_READ_RESPONSE && flow->responses.started)
        inspect_ranges_remember(&flow->responses.damaged,
                                inspect_unwrap(ib->psn, flow->responses.next));
}

static void see_damaged(struct inspect_analysis *analysis, const struct inspect_event *event,
                        struct inspect_path *path)
{
    struct inspect_flow *flow = inspect_known_flow(analysis, event);
    const struct verbena_ib *ib = &event->packet->ib;
    struct inspect_step step = {.flow = flow,
                                .frame = event->number,
                                .time = event->time,
                                .sequence = ib->psn,
                                .length = ib->payload_length,
                                .opcode = ib->opcode,
                                .damaged = true};

    if (flow) {
        uint64_t key = ~inspect_step_key(path, ib->psn, false); /* apart from sound packets */

        if (inspect_judge_copy(analysis, event, key, &step) == INSPECT_COPY) {
            inspect_count(analysis, flow, INSPECT_CAPTURE_DUPLICATES, 1, 0);
            return;
        }
        step.causes = path->causes;
        flow->counts[INSPECT_PACKETS]++;
        flow->counts[INSPECT_ICRC_ERRORS] += !event->trimmed;
        remember_damaged(flow, ib);

        const struct inspect_step *kept = inspect_history_add(analysis->history, key, &step);

        if (analysis->taps)
            inspect_see_hops(analysis, event, kept);
        inspect_extend_ladders(analysis, kept);
    }
    analysis->totals[INSPECT_ICRC_ERRORS] += !event->trimmed;
    inspect_note(analysis,
                 (struct inspect_note){.id = event->trimmed ? INSPECT_TRIMMED : INSPECT_CORRUPTION,
                                       .flow = flow,
                                       .path = path,
                                       .frame = event->number});
}

static uint16_t port_of(const struct verbena_cm *cm)
{
    return verbena_cm_service_is_ip(cm->service_id) ? (uint16_t)cm->service_id : 0;
}

static void time_handshake(struct inspect_analysis *analysis, const struct verbena_cm *cm,
                           const struct inspect_step *step)
{
    struct inspect_path *path = step->flow->path;

    if (cm->mad.attribute == VERBENA_CM_REQ)
        inspect_begin_connect(analysis, step, cm->local_id, port_of(cm), step->time);
    else if (cm->mad.attribute == VERBENA_CM_REP)
        inspect_continue_connect(analysis, step, path->reverse, cm->remote_id, false);
    else if (cm->mad.attribute == VERBENA_CM_RTU)
        inspect_continue_connect(analysis, step, path, cm->local_id, true);
    else if (cm->mad.attribute == VERBENA_CM_DREQ)
        path->disconnect_time = path->reverse->disconnect_time = step->time;
}

static void see_cm(struct inspect_analysis *analysis, const struct inspect_event *event,
                   struct inspect_step *step)
{
    const struct verbena_cm *cm = event->mad;
    struct inspect_note note = {.flow = step->flow, .frame = event->number};

    if (event->handshake)
        inspect_see_handshake(analysis, event);
    if (!event->sample)
        time_handshake(analysis, cm, step);
    if (cm->mad.attribute == VERBENA_CM_REJ) {
        note.id = INSPECT_REJECTED;
        note.value = cm->reason;
        inspect_note(analysis, note);
    } else if (event->repeats_request && !event->sample) {
        step->resent = true;
        if (step->flow->missing)
            inspect_missing_resent(analysis, step, true);
        note.id = INSPECT_CM_REPEATED;
        note.value = port_of(cm);
        inspect_note(analysis, note);
    }
}

static void see_sizes(struct inspect_flow *flow, const struct inspect_event *event)
{
    const struct verbena_ib *ib = &event->packet->ib;
    uint32_t length = ib->payload_length;

    if (length > flow->largest && length <= 4096 && flow->service != VERBENA_RD) {
        flow->largest = length;
        flow->mtu_frame = event->number;
    }
    /* Every packet of a message but the last is full. */
    if (!(verbena_opcodes[ib->opcode].flags & VERBENA_LAST) && length >= 256 && length <= 4096 &&
        !(length & (length - 1)))
        flow->mtu = (uint16_t)length;
}

/* A snap length may end inside the extended headers. The sequence needs only the BTH and AETH. */
static bool shows_enough(const struct inspect_event *event)
{
    const struct verbena_ib *ib = &event->packet->ib;
    unsigned missing = verbena_opcodes[ib->opcode].headers & ~ib->headers;

    return ib->payload ||
           (event->status == VERBENA_CUT && !(missing & (VERBENA_AETH | VERBENA_DETH)));
}

static void see_original(struct inspect_analysis *analysis, const struct inspect_event *event,
                         struct inspect_step *step)
{
    const struct verbena_ib *ib = &event->packet->ib;
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];
    struct inspect_flow *flow = step->flow;

    if (opcode->kind == VERBENA_KIND_CNP || ib->becn) {
        inspect_count(analysis, flow, INSPECT_CNPS, 1, event->time);
        inspect_note(analysis, (struct inspect_note){
                                   .id = INSPECT_CNP, .flow = flow, .frame = event->number});
    }
    if (!(opcode->flags & (VERBENA_REQUEST | VERBENA_RESPONSE)) || !shows_enough(event))
        return;
    if (!analysis->sequence_only)
        see_route(analysis, event, flow);
    if (!flow->has_service) {
        flow->has_service = true;
        flow->service = opcode->service;
        flow->source_port = event->frame->route.source_port;
        if (!flow->pairing && flow->protocol == VERBENA_PROTOCOL_ROCEV2)
            inspect_pair_by_port(analysis, flow);
    }
    if (event->is_cm)
        see_cm(analysis, event, step);
    if (flow->management)
        return;
    see_sizes(flow, event);
    if (opcode->flags & VERBENA_RESPONSE) {
        if (opcode->service != VERBENA_RD)
            inspect_see_response(analysis, ib, step);
    } else if (flow->sampled || opcode->service == VERBENA_UD || opcode->service == VERBENA_RD) {
        inspect_count(analysis, flow, INSPECT_PAYLOAD_BYTES, ib->payload_length, event->time);
        inspect_count_message(flow, ib);
    } else {
        inspect_see_request(analysis, ib, step);
    }
}

static void see_packet(struct inspect_analysis *analysis, const struct inspect_event *event,
                       struct inspect_flow *flow)
{
    const struct verbena_ib *ib = &event->packet->ib;
    uint64_t key =
        inspect_step_key(flow->path, ib->psn, verbena_opcodes[ib->opcode].flags & VERBENA_RESPONSE);
    struct inspect_step step = {
        .flow = flow,
        .frame = event->number,
        .time = event->time,
        .sequence = ib->psn,
        .length = ib->payload_length,
        .opcode = ib->opcode,
        .detail = event->is_cm ? (uint8_t)event->mad->mad.attribute : ib->syndrome,
        .marked = inspect_is_marked(analysis, event),
    };
    enum inspect_copy copy =
        event->sample ? INSPECT_ORIGINAL : inspect_judge_copy(analysis, event, key, &step);

    if (copy == INSPECT_COPY) {
        inspect_count(analysis, flow, INSPECT_CAPTURE_DUPLICATES, 1, 0);
        inspect_note(analysis,
                     (struct inspect_note){
                         .id = INSPECT_DOUBLED, .flow = flow, .frame = event->number, .amount = 1});
    }
    if (copy != INSPECT_ORIGINAL) {
        if (flow->missing)
            inspect_missing_copied(analysis, &step);
        return;
    }

    struct inspect_step *kept = inspect_history_add(analysis->history, key, &step);

    flow->counts[INSPECT_PACKETS]++;
    see_any(analysis, event, flow);
    if (event->packet->icrc == VERBENA_CHECK_BAD) {
        inspect_count(analysis, flow, INSPECT_ICRC_ERRORS, 1, 0);
        inspect_note(analysis, (struct inspect_note){
                                   .id = INSPECT_CORRUPTION, .flow = flow, .frame = event->number});
    }
    if (analysis->taps)
        inspect_see_hops(analysis, event, kept);
    see_original(analysis, event, kept);
    if (analysis->transit)
        inspect_add_missing(analysis, kept);
    kept->causes = flow->path->causes;
    inspect_extend_ladders(analysis, kept);
}

/* A packet that names no QP, or that cannot be trusted to. Returns false for any other. */
static bool see_stray(struct inspect_analysis *analysis, const struct inspect_event *event)
{
    struct inspect_path *path = inspect_path_of(analysis, event);

    if (!path)
        return false;
    if (!event->packet->ib.headers) {
        inspect_note(analysis,
                     (struct inspect_note){.id = event->status == VERBENA_CUT ? INSPECT_CUT_FRAMES
                                                                              : INSPECT_MALFORMED,
                                           .path = path,
                                           .frame = event->number});
        return true;
    }
    if (!event->trimmed && !is_damaged(path, event))
        return false;
    see_damaged(analysis, event, path);
    return true;
}

void inspect_analysis_see(struct inspect_analysis *analysis, const struct inspect_event *event)
{
    const struct verbena_packet *packet = event->packet;

    if (!analysis->origin)
        analysis->origin = event->time;
    analysis->last_rdma_time = UTIL_MAX(analysis->last_rdma_time, event->time);
    analysis->totals[INSPECT_PACKETS] += inspect_event_is_rdma(event);
    if (event->type == INSPECT_PAUSE) {
        inspect_see_pause(analysis, event);
        return;
    }
    if (packet && UTIL_UNLIKELY(packet->icrc != VERBENA_CHECK_GOOD)) {
        analysis->crc_unchecked += packet->icrc == VERBENA_CHECK_UNKNOWN && !event->trimmed;
        if (see_stray(analysis, event))
            return;
    }

    struct inspect_flow *flow = inspect_flow_of(analysis, event);

    if (!flow) {
        analysis->untracked += inspect_event_is_rdma(event);
        return;
    }
    flow->path->packets++;
    if (packet) {
        flow->path->good_icrcs += packet->icrc == VERBENA_CHECK_GOOD;
        see_packet(analysis, event, flow);
        return;
    }
    if (!event->tcp)
        see_any(analysis, event, flow);
    else if (event->frame->length && !event->tcp->repeated)
        see_route(analysis, event, flow);
    inspect_see_iwarp(analysis, event, flow);
}

void inspect_analysis_see_transit(struct inspect_analysis *analysis,
                                  const struct inspect_event *event,
                                  const struct inspect_transit *transit)
{
    for (unsigned i = 0; transit && i < transit->count; i++)
        analysis->tap_counts[transit->at[i].tap].packets += inspect_event_is_rdma(event);
    analysis->transit = transit;
    inspect_analysis_see(analysis, event);
    analysis->transit = NULL;
}

static void free_flow(struct inspect_flow *flow)
{
    for (struct inspect_part *part = flow->parts, *next; part; part = next) {
        next = part->next;
        free(part);
    }
    free(flow->missing);
    free(flow->sizes.buckets);
    free(flow->latencies.buckets);
    free(flow->timeline);
    free(flow->requests.timers.items);
    inspect_ranges_clear(&flow->requests.holes);
    inspect_ranges_clear(&flow->responses.holes);
    inspect_ranges_clear(&flow->requests.indirect);
    inspect_ranges_clear(&flow->responses.damaged);
    free(flow);
}

static void free_path(struct inspect_path *path)
{
    for (struct inspect_finding *finding = path->findings, *next; finding; finding = next) {
        next = finding->next;
        free(finding->frames);
        free(finding);
    }
    for (struct inspect_hop *hop = path->hops, *next; hop; hop = next) {
        next = hop->next;
        for (size_t i = 0; i < INSPECT_COVERAGES; i++)
            for (size_t k = 0; k < INSPECT_EVIDENCES; k++)
                free(hop->absences[i][k]);
        free(hop->delays.buckets);
        free(hop);
    }
    free(path->pausing);
    free(path);
}

void inspect_analysis_free(struct inspect_analysis *analysis)
{
    for (size_t i = 0; i < analysis->flows.count; i++)
        free_flow(analysis->flows.items[i]);
    for (size_t i = 0; i < analysis->paths.count; i++)
        free_path(analysis->paths.items[i]);
    for (size_t i = 0; i < analysis->ladders.count; i++)
        free(analysis->ladders.items[i]);
    free(analysis->flows.items);
    free(analysis->paths.items);
    free(analysis->ladders.items);
    free(analysis->connections.items);
    free(analysis->findings.items);
    util_table_clear(&analysis->paths_by_key);
    util_table_clear(&analysis->flows_by_key);
    util_table_clear(&analysis->flows_by_port);
    util_table_for_each (slot, &analysis->connecting)
        free(slot->value);
    util_table_clear(&analysis->connecting);
    free(analysis->hops.items);
    free(analysis->tap_frames);
    free(analysis->history);
    free(analysis->timeline);
    free(analysis);
}
