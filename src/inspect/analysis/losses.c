/*
 * A packet that one tap saw and no later one did was either lost between them, or missed by the
 * later one. The transport tells which: what is acknowledged without a resend arrived, and what a
 * sender goes back to did not. Packets with no such evidence count as lost only on a hop that has
 * proven losses, toward a tap that is not known to miss any.
 */
#include "inspect/analysis/internal.h"

enum {
    MISSING_MAX = 4096, /* of one flow */
    RESPONDERS_MAX = 64,
};

struct missing_packet {
    struct inspect_hop *hop;
    uint64_t frame; /* at the hop's first tap */
    uint64_t time;
    uint32_t sequence, length;
    uint8_t coverage; /* enum inspect_coverage */
    uint8_t opcode, detail;
    bool is_response;
    bool resent;
    bool redundant; /* it is no request, or had been acknowledged before it was sent */
};

struct inspect_missing {
    uint32_t count, capacity;
    uint32_t redundant; /* so many at the start are, and no acknowledgment concerns them */
    struct missing_packet items[];
};

static bool is_tcp(const struct inspect_flow *flow)
{
    return flow->protocol == VERBENA_PROTOCOL_TCP;
}

static int32_t distance(const struct inspect_flow *flow, uint32_t a, uint32_t b)
{
    return is_tcp(flow) ? (int32_t)(a - b) : verbena_psn_distance(a, b);
}

static void judge_arrived(struct inspect_analysis *analysis, struct inspect_flow *flow,
                          const struct missing_packet *packet)
{
    struct inspect_hop *hop = packet->hop;

    if (packet->coverage == INSPECT_COVERED)
        inspect_note_missed(analysis, flow, hop->to, packet->frame);
    else if (packet->coverage == INSPECT_OTHER_FLOWS)
        hop->bypassed = true;
    else
        analysis->tap_counts[hop->to].bypassed[packet->coverage] = true;
}

static void judge_absent(struct inspect_analysis *analysis, struct inspect_flow *flow,
                         const struct missing_packet *packet, enum inspect_evidence evidence,
                         uint64_t cost)
{
    struct inspect_hop *hop = packet->hop;
    struct inspect_absences **place = &hop->absences[packet->coverage][evidence];
    struct inspect_absences *absences = *place ?: (*place = util_allocate(sizeof(**place)));

    if (!absences->count)
        absences->flow = flow;
    if (absences->count < INSPECT_FINDING_FRAMES)
        absences->frames[absences->count] = packet->frame;
    absences->count++;
    if (evidence == INSPECT_NO_EVIDENCE && !hop->losses && analysis->tap_counts[hop->to].missed)
        return;
    if (!hop->losses)
        hop->losses = inspect_reserve_ladder(
            analysis, (struct inspect_note){.id = INSPECT_LOST_BETWEEN,
                                            .flow = flow,
                                            .hop = hop,
                                            .frame = packet->frame | UINT32_MAX});
    /* What waits for the end to be confirmed has no part yet. */
    if (packet->coverage == INSPECT_COVERED)
        inspect_add_part(
            hop->losses, flow, 1,
            cost ? inspect_charge_wait(&flow->hop_wait_end, packet->time, packet->time + cost) : 0);
}

/* Whether it must have arrived, though no acknowledgment says so. */
static bool was_not_needed_again(const struct inspect_flow *flow,
                                 const struct missing_packet *packet, bool long_ago)
{
    /* A requester cannot do without a Read's data, but a later ACK stands in for a lost one. */
    if (packet->is_response)
        return packet->length && flow->peer && long_ago && packet->coverage == INSPECT_COVERED;
    return !packet->redundant && !packet->resent && !flow->peer &&
           (is_tcp(flow) || inspect_flow_is_reliable(flow)) &&
           flow->last_time > packet->time + INSPECT_STALL_MIN;
}

static bool is_overdue(const struct inspect_flow *flow, const struct missing_packet *packet)
{
    return flow->peer && flow->requests.timers.count && packet->coverage == INSPECT_COVERED &&
           (flow->peer->responses.started || flow->pairing == INSPECT_BY_HANDSHAKE);
}

/* For a packet of which nothing more will be learnt. */
static void judge_finally(struct inspect_analysis *analysis, struct inspect_flow *flow,
                          const struct missing_packet *packet)
{
    bool long_ago = inspect_elapsed(packet->time, analysis->last_rdma_time) > INSPECT_STALL_MIN;
    enum inspect_evidence evidence = INSPECT_NO_EVIDENCE;

    if (was_not_needed_again(flow, packet, long_ago)) {
        judge_arrived(analysis, flow, packet);
        return;
    }
    if (!packet->redundant && !packet->resent && !is_tcp(flow)) {
        if (!inspect_flow_is_reliable(flow))
            evidence = INSPECT_UNACKNOWLEDGED;
        else if (long_ago && is_overdue(flow, packet))
            evidence = INSPECT_RESENT;
    }
    judge_absent(analysis, flow, packet, evidence, 0);
}

static void drop(struct inspect_missing *missing, uint32_t first, uint32_t count)
{
    missing->count -= count;
    missing->redundant = UTIL_MIN(missing->redundant, first);
    memmove(missing->items + first, missing->items + first + count,
            (missing->count - first) * sizeof(*missing->items));
}

static void judge_oldest(struct inspect_analysis *analysis, struct inspect_flow *flow,
                         uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        judge_finally(analysis, flow, &flow->missing->items[i]);
    drop(flow->missing, 0, count);
}

static void make_room(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    struct inspect_missing *missing = flow->missing;
    uint32_t count = missing ? missing->count : 0;

    if (missing && count < missing->capacity)
        return;
    if (count == MISSING_MAX || analysis->missing_budget < count) {
        judge_oldest(analysis, flow, (count + 1) / 2);
        return;
    }
    analysis->missing_budget -= count;

    uint32_t capacity = count ? 2 * count : 1;

    flow->missing = util_resize(missing, sizeof(*missing) + capacity * sizeof(*missing->items), 1);
    flow->missing->count = count;
    flow->missing->capacity = capacity;
    flow->missing->redundant = 0;
}

void inspect_add_missing(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    const struct inspect_transit *transit = analysis->transit;
    const struct inspect_observation *last = &transit->at[transit->count - 1];
    struct inspect_flow *flow = step->flow;

    if (transit->next_tap == INSPECT_NO_TAP ||
        analysis->tap_counts[transit->next_tap].bypassed[transit->coverage])
        return;

    struct inspect_hop *hop = inspect_hop_of(analysis, flow->path, last->tap, transit->next_tap);
    unsigned flags = is_tcp(flow) ? 0 : verbena_opcodes[step->opcode].flags;

    if (transit->coverage == INSPECT_OTHER_FLOWS && hop->bypassed)
        return;
    make_room(analysis, flow);
    flow->missing->items[flow->missing->count++] = (struct missing_packet){
        .hop = hop,
        .frame = inspect_frame_id_at(step->frame, last),
        .time = step->time,
        .sequence = step->sequence,
        .length = is_tcp(flow) || flags & VERBENA_RESPONSE ? step->length : 1,
        .coverage = transit->coverage,
        .opcode = step->opcode,
        .detail = step->detail,
        .is_response = flags & VERBENA_RESPONSE,
        .resent = step->resent,
        .redundant = flow->management || (!is_tcp(flow) && !(flags & VERBENA_REQUEST)) ||
                     (flags & VERBENA_REQUEST && step->resent &&
                      inspect_unwrap(step->sequence, flow->requests.next) < flow->requests.acked),
    };
}

void inspect_missing_copied(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    const struct inspect_transit *transit = analysis->transit;
    struct inspect_missing *missing = step->flow->missing;

    for (uint32_t i = missing->count; transit && i--;) {
        const struct missing_packet *packet = &missing->items[i];

        if (packet->sequence != step->sequence || packet->opcode != step->opcode)
            continue;
        for (unsigned k = 0; k < transit->count; k++) {
            if (transit->at[k].tap == packet->hop->to) {
                drop(missing, i, 1);
                break;
            }
        }
        return;
    }
}

void inspect_missing_acknowledged(struct inspect_analysis *analysis, struct inspect_flow *flow,
                                  uint32_t before)
{
    struct inspect_missing *missing = flow->missing;

    while (missing->redundant < missing->count && missing->items[missing->redundant].redundant)
        missing->redundant++;

    uint32_t kept = missing->redundant;

    for (uint32_t i = kept; i < missing->count; i++) {
        const struct missing_packet *packet = &missing->items[i];

        if (packet->redundant || distance(flow, before, packet->sequence + packet->length) < 0)
            missing->items[kept++] = *packet;
        else if (packet->resent) /* the acknowledgment may be for an earlier copy */
            judge_absent(analysis, flow, packet, INSPECT_NO_EVIDENCE, 0);
        else
            judge_arrived(analysis, flow, packet);
    }
    missing->count = kept;
}

static bool is_repeated_by(const struct missing_packet *packet, const struct inspect_step *step)
{
    const struct inspect_flow *flow = step->flow;

    if (flow->management)
        return packet->detail == step->detail;
    if (!is_tcp(flow))
        return !packet->is_response && packet->opcode == step->opcode &&
               packet->sequence == step->sequence;
    return distance(flow, step->sequence + step->length, packet->sequence) > 0 &&
           distance(flow, packet->sequence + packet->length, step->sequence) > 0;
}

/*
 * No NAK follows the loss of a message's end, and after the timeout the sender goes back to the
 * last ACK. Had the packet arrived, the responder would have sent an ACK or a NAK since.
 */
static bool ended_a_silent_message(const struct inspect_flow *flow,
                                   const struct missing_packet *packet)
{
    const struct inspect_requests *requests = &flow->requests;

    /* With no answer in sight, a NAK may have gone unseen; but none can follow the newest packet.
     */
    bool is_newest = inspect_unwrap(packet->sequence, requests->next) + 1 == requests->next;

    return !is_tcp(flow) && !packet->redundant && requests->attempts &&
           (flow->path->reverse->packets || is_newest) &&
           verbena_opcodes[packet->opcode].flags & VERBENA_LAST &&
           verbena_opcodes[packet->opcode].flags & VERBENA_PAYLOAD &&
           inspect_unwrap(packet->sequence, requests->next) >= requests->acked &&
           (!flow->peer || flow->peer->responses.last_time <= packet->time ||
            !flow->peer->responses.refused);
}

/* A sender goes back to the first packet that was lost, and then repeats the rest, lost or not. */
void inspect_missing_resent(struct inspect_analysis *analysis, const struct inspect_step *step,
                            bool begins_run)
{
    struct inspect_flow *flow = step->flow;
    struct inspect_missing *missing = flow->missing;
    bool asked_for = !is_tcp(flow) && (flow->requests.nak & VERBENA_PSN_MASK) == step->sequence &&
                     flow->requests.nak_time;

    for (uint32_t i = 0; i < missing->count; i++) {
        const struct missing_packet *packet = &missing->items[i];

        if (!is_repeated_by(packet, step))
            continue;

        /* An RNR NAK shows that the packet arrived. */
        if (asked_for && flow->requests.nak_is_rnr && flow->requests.nak_time >= packet->time)
            judge_arrived(analysis, flow, packet);
        else if (begins_run || asked_for || ended_a_silent_message(flow, packet))
            judge_absent(analysis, flow, packet, INSPECT_RESENT,
                         inspect_elapsed(packet->time, step->time));
        else
            judge_absent(analysis, flow, packet, INSPECT_NO_EVIDENCE, 0);
        drop(missing, i, 1);
        return;
    }
}

uint32_t inspect_missing_asked_again(struct inspect_analysis *analysis,
                                     struct inspect_flow *responder,
                                     const struct inspect_step *step)
{
    struct inspect_missing *missing = responder->missing;
    uint32_t kept = 0, lost = 0;

    for (uint32_t i = 0; i < missing->count; i++) {
        const struct missing_packet *packet = &missing->items[i];

        if (!packet->is_response || distance(responder, packet->sequence, step->sequence) < 0) {
            missing->items[kept++] = *packet;
            continue;
        }
        lost += packet->length && packet->coverage == INSPECT_COVERED &&
                !analysis->tap_counts[packet->hop->to].missed;
        if (kept == i)
            judge_absent(analysis, responder, packet, INSPECT_RESENT,
                         inspect_elapsed(packet->time, step->time));
        else
            judge_absent(analysis, responder, packet, INSPECT_NO_EVIDENCE, 0);
    }
    missing->count = kept;
    missing->redundant = 0;
    return lost;
}

void inspect_missing_unanswered(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    struct inspect_history *history = analysis->history;
    const struct inspect_step *answer = inspect_history_find(
        history, inspect_step_key(step->flow->path->reverse, step->sequence, true));

    for (unsigned i = 0; answer && i < RESPONDERS_MAX;
         i++, answer = inspect_history_at(history, answer->earlier)) {
        struct inspect_missing *missing = answer->flow->peer ? NULL : answer->flow->missing;

        for (uint32_t k = missing ? missing->count : 0; k--;) {
            const struct missing_packet *packet = &missing->items[k];

            if (!packet->is_response || packet->sequence != step->sequence)
                continue;
            judge_absent(analysis, answer->flow, packet, INSPECT_RESENT,
                         inspect_elapsed(packet->time, step->time));
            drop(missing, k, 1);
            return;
        }
    }
}

void inspect_end_missing(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    if (flow->missing)
        judge_oldest(analysis, flow, flow->missing->count);
}

static void note_absences(struct inspect_analysis *analysis, struct inspect_hop *hop,
                          const struct inspect_absences *absences, enum inspect_finding_id id,
                          enum inspect_coverage coverage, enum inspect_evidence evidence)
{
    /* With no flow, the note adds no part: each has been given its own. */
    struct inspect_finding *finding = inspect_note(
        analysis,
        (struct inspect_note){.id = id, .path = hop->path, .hop = hop, .count = absences->count});

    finding->flow = finding->flow ?: absences->flow;
    finding->value |= 1U << evidence;
    finding->other |= 1U << coverage;
    for (size_t i = 0; i < UTIL_MIN(absences->count, INSPECT_FINDING_FRAMES); i++)
        inspect_add_frame(finding, absences->frames[i]);
    finding->more_frames |= absences->count > INSPECT_FINDING_FRAMES;
    hop->lost += id == INSPECT_LOST_BETWEEN ? absences->count : 0;
}

/* A tap cannot be the later one in both directions, so the order came from what it lacks. */
static bool is_order_in_doubt(const struct inspect_hop *hop)
{
    const struct inspect_path *back = hop->path->reverse;

    for (const struct inspect_hop *other = back->hops; other; other = other->next)
        if (other != hop && other->from == hop->from && other->to == hop->to && other->packets)
            return true;
    return false;
}

/* In either direction, since what drops packets one way is suspect on the way back too. */
static bool has_proven_loss(const struct inspect_hop *hop)
{
    for (const struct inspect_hop *back = hop->path->reverse->hops; back; back = back->next)
        if (back->from == hop->to && back->to == hop->from && back->lost)
            return true;
    return hop->lost;
}

static void judge_hop(struct inspect_analysis *analysis, struct inspect_hop *hop,
                      enum inspect_coverage coverage, enum inspect_evidence evidence)
{
    const struct inspect_tap_counts *tap = &analysis->tap_counts[hop->to];
    struct inspect_absences *const *absences = hop->absences[coverage];
    bool covered = coverage == INSPECT_COVERED;

    if (!absences[evidence])
        return;
    /* A tap that gets nothing looks like one that has stopped, unless traffic went on without it.
     */
    if (!covered && (!absences[INSPECT_RESENT] || tap->bypassed[coverage] ||
                     (coverage == INSPECT_OTHER_FLOWS && hop->bypassed)))
        return;

    bool lost = evidence == INSPECT_RESENT ||
                (!tap->missed && (has_proven_loss(hop) ||
                                  (evidence == INSPECT_UNACKNOWLEDGED && !is_order_in_doubt(hop))));

    if (lost || covered)
        note_absences(analysis, hop, absences[evidence],
                      lost ? INSPECT_LOST_BETWEEN : INSPECT_UNSEEN_BETWEEN, coverage, evidence);
}

void inspect_judge_hops(struct inspect_analysis *analysis)
{
    size_t kept = 0;

    /* The weaker evidence leans on the stronger, of any hop. */
    for (unsigned evidence = 0; evidence < INSPECT_EVIDENCES; evidence++)
        for (size_t i = 0; i < analysis->hops.count; i++)
            for (unsigned coverage = 0; coverage < INSPECT_COVERAGES; coverage++)
                judge_hop(analysis, analysis->hops.items[i], coverage, evidence);
    for (size_t i = 0; i < analysis->hops.count; i++) {
        struct inspect_hop *hop = analysis->hops.items[i];

        if (hop->packets || hop->lost)
            analysis->hops.items[kept++] = hop;
    }
    analysis->hops.count = kept;
}
