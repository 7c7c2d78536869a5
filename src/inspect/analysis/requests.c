/*
 * A QP's requests: which are new, which are sent again and why, and which PSNs never show.
 */
#include "common/util/clock.h"
#include "inspect/analysis/internal.h"

enum {
    MTU_MIN = 256,
    /* A jump this large, with no handshake, is a QP number that is being used again. */
    JUMP_MAX = 1 << 20,
};

/* Longer than a QP goes on retrying, at any timeout in common use. */
#define SILENCE_BEFORE_REUSE (30 * UTIL_SECOND)

void inspect_start_sequence(struct inspect_flow *flow, uint32_t psn)
{
    struct inspect_requests *requests = &flow->requests;

    requests->started = true;
    requests->first = requests->next = requests->follows = requests->acked = psn;
}

void inspect_close_read(struct inspect_flow *flow)
{
    struct inspect_requests *requests = &flow->requests;

    if (!requests->read_length || !inspect_known_mtu(flow))
        return;

    int64_t end =
        requests->read + inspect_packets_for(requests->read_length, inspect_known_mtu(flow));

    requests->next = UTIL_MAX(requests->next, end);
    requests->read_length = 0;
}

static void confirm_reordering(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    struct inspect_requests *requests = &flow->requests;

    if (UTIL_LIKELY(!requests->late))
        return;
    inspect_count(analysis, flow, INSPECT_REORDERED, requests->late, 0);
    inspect_note(analysis, (struct inspect_note){.id = INSPECT_REORDERING,
                                                 .flow = flow,
                                                 .frame = requests->late_frame,
                                                 .earlier_frame = requests->late_overtaker,
                                                 .amount = requests->late,
                                                 .value = requests->late_psn});
    requests->late = 0;
}

void inspect_end_requests(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    struct inspect_requests *requests = &flow->requests;
    const struct inspect_flow *peer = flow->peer;

    confirm_reordering(analysis, flow);
    if (requests->started && peer && peer->responses.started && !flow->sampled) {
        int64_t answered = inspect_unwrap((uint32_t)peer->responses.next, requests->next);

        inspect_close_read(flow);
        if (answered - requests->next < JUMP_MAX)
            requests->acked = UTIL_MAX(requests->acked, answered);
        if (requests->acked > requests->next && !requests->read_length && !requests->unsized)
            inspect_add_hole(analysis, flow, requests->next, requests->acked, peer->responses.frame,
                             false);
    }
    inspect_judge_delivery(analysis, flow);
    if (requests->attempts >= INSPECT_ATTEMPTS_TO_ALARM && requests->acked <= requests->run &&
        flow->path->reverse->packets && !flow->path->reverse->unpaired_responses)
        inspect_note(analysis,
                     (struct inspect_note){.id = INSPECT_NO_ANSWER,
                                           .flow = flow,
                                           .frame = requests->run_frame,
                                           .value = (uint32_t)requests->run & VERBENA_PSN_MASK,
                                           .other = requests->attempts + 1U});
    inspect_ranges_clear(&requests->holes);
    inspect_ranges_clear(&requests->indirect);
    requests->timers.count = 0;
    *requests = (struct inspect_requests){.timers = requests->timers};
}

static bool is_a_new_connection(const struct inspect_flow *flow, int64_t psn, uint64_t time)
{
    const struct inspect_requests *requests = &flow->requests;
    int64_t silence = (int64_t)(time - requests->last_time);
    int64_t reach = requests->read_length ? inspect_packets_for(requests->read_length, MTU_MIN) : 0;

    if (psn >= requests->next)
        return psn - requests->next - reach > JUMP_MAX &&
               (flow->pairing != INSPECT_BY_HANDSHAKE || !requests->last_time);
    if (psn < requests->acked - JUMP_MAX || psn < requests->first - JUMP_MAX / 16)
        return true;
    /* Captures that were joined end to end go back in time. */
    return requests->last_time &&
           (silence < -(int64_t)UTIL_SECOND * 2 ||
            (silence > (int64_t)SILENCE_BEFORE_REUSE && psn < requests->acked));
}

static void restart(struct inspect_analysis *analysis, struct inspect_flow *flow, uint32_t psn)
{
    if (flow->peer)
        inspect_judge_responses(analysis, flow->peer);
    if (flow->requests.last_time)
        inspect_end_requests(analysis, flow);
    if (flow->peer)
        inspect_end_responses(analysis, flow->peer);
    if (flow->peer && flow->pairing != INSPECT_BY_HANDSHAKE)
        flow->votes = flow->peer->votes = 1;
    inspect_start_sequence(flow, psn);
}

void inspect_count_message(struct inspect_flow *flow, const struct verbena_ib *ib)
{
    static const uint8_t operations[] = {
        [VERBENA_KIND_SEND] = INSPECT_SENDS,
        [VERBENA_KIND_WRITE] = INSPECT_WRITES,
        [VERBENA_KIND_READ] = INSPECT_READS,
        [VERBENA_KIND_COMPARE_SWAP] = INSPECT_ATOMICS,
        [VERBENA_KIND_FETCH_ADD] = INSPECT_ATOMICS,
        [VERBENA_KIND_FLUSH] = INSPECT_FLUSHES,
        [VERBENA_KIND_ATOMIC_WRITE] = INSPECT_ATOMICS,
    };
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];

    if (!(opcode->flags & VERBENA_FIRST) || opcode->kind >= UTIL_COUNT(operations))
        return;
    flow->operations[operations[opcode->kind]]++;
    if (ib->headers & VERBENA_RETH && opcode->kind != VERBENA_KIND_FLUSH)
        inspect_histogram_add(&flow->sizes, ib->dma_length);
    else if (opcode->headers & VERBENA_ATOMIC_ETH)
        inspect_histogram_add(&flow->sizes, sizeof(uint64_t));
    else if (opcode->kind == VERBENA_KIND_SEND && opcode->flags & VERBENA_LAST &&
             opcode->service != VERBENA_RD)
        inspect_histogram_add(&flow->sizes, ib->payload_length);
}

/* Follows a message from its first packet to its last, for its size and its latency. */
static void follow_message(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                           const struct inspect_step *step, int64_t psn)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];
    struct inspect_flow *flow = step->flow;
    struct inspect_requests *requests = &flow->requests;

    if (opcode->flags & VERBENA_FIRST) {
        requests->in_message = true;
        requests->message_time = inspect_departure(analysis, step->time);
        requests->message_bytes = 0;
        requests->message_left = opcode->kind == VERBENA_KIND_WRITE ? ib->dma_length : 0;
    }
    requests->open = !(opcode->flags & VERBENA_LAST);
    requests->message_left -= requests->open ? UTIL_MIN(requests->message_left, ib->payload_length)
                                             : requests->message_left;
    requests->message_bytes += ib->payload_length;
    if (!(opcode->flags & VERBENA_LAST) || !requests->in_message)
        return;
    requests->in_message = false;
    if (opcode->kind == VERBENA_KIND_SEND && !(opcode->flags & VERBENA_FIRST))
        inspect_histogram_add(&flow->sizes, requests->message_bytes);

    /* An ACK that was not asked for comes whenever the responder likes. */
    bool awaited = ib->ack_request || !(opcode->flags & VERBENA_PAYLOAD);

    if (!awaited || !inspect_flow_is_reliable(flow) || psn < requests->acked)
        return;
    if (!requests->timers.count) {
        requests->waiting_since = step->time;
        requests->waiting_frame = step->frame;
    }
    inspect_timers_push(
        &requests->timers,
        (struct inspect_timer){requests->message_time, psn, opcode->kind == VERBENA_KIND_READ},
        &analysis->timer_budget);
}

static bool was_asked_for(struct inspect_flow *flow, int64_t psn)
{
    const struct inspect_path *back = flow->path->reverse;

    /* A NAK acknowledges what came before, but a requester may resend from the message's start. */
    return (flow->requests.nak_pending && psn <= flow->requests.nak) ||
           (back->has_nak && back->nak_psn == (psn & VERBENA_PSN_MASK));
}

/* The responses that a Read is asked for again for: each hole once, or else the one that it names.
 */
static uint64_t count_lost_responses(struct inspect_responses *responses, int64_t psn)
{
    int64_t from = responses->counted ? UTIL_MAX(psn, responses->counted) : psn;
    int64_t to = UTIL_MAX(responses->next, from);

    responses->counted = to;
    return (uint64_t)(to - from) - inspect_ranges_lacking(&responses->holes, from, to) ?: 1;
}

/* A resend that no NAK has asked for. */
static void note_own_resend(struct inspect_analysis *analysis, const struct inspect_step *step,
                            int64_t psn, bool is_read)
{
    struct inspect_flow *flow = step->flow, *peer = flow->peer;
    const struct inspect_requests *requests = &flow->requests;
    struct inspect_responses *responses = peer && peer->responses.started ? &peer->responses : NULL;
    int64_t response = responses ? inspect_unwrap(step->sequence, responses->next) : 0;
    struct inspect_note note = {
        .flow = flow,
        .frame = step->frame,
        .earlier_frame = inspect_frame_of(analysis, flow, step->sequence, false, step->frame),
        .answer_frame =
            peer ? inspect_frame_of(analysis, peer, step->sequence, true, step->frame) : 0,
        .value = step->sequence,
    };

    uint32_t lost = peer && peer->missing ? inspect_missing_asked_again(analysis, peer, step) : 0;

    /* The responder had begun the Read, and has spoken since it was last asked: a response is lost.
     */
    if (is_read && responses && responses->last_frame > requests->run_frame &&
        (response < responses->next || (response == responses->next && responses->in_read))) {
        const struct inspect_range *hole = inspect_ranges_find(&responses->holes, response);

        note.id = INSPECT_READ_LOSS;
        note.flow = peer;
        note.count = count_lost_responses(responses, response);
        note.count = UTIL_MAX(note.count, lost);
        note.cost = inspect_elapsed(responses->last_time, step->time);
        note.other = note.answer_frame > requests->run_frame ? INSPECT_SIDE_PASSED
                     : hole || response == responses->next   ? INSPECT_SIDE_ABSENT
                                                             : INSPECT_SIDE_UNKNOWN;
        note.earlier_frame = hole ? hole->frame : note.answer_frame;
    } else {
        note.id = INSPECT_TIMEOUT;
        note.cost = inspect_elapsed(requests->last_time, step->time);
        note.other = psn < requests->acked;
        inspect_count(analysis, flow, INSPECT_TIMEOUTS, 1, 0);
    }
    inspect_note(analysis, note);
}

/* A loss costs the time from the packet to its resend, or if the capture lacks it, from the NAK. */
static void add_cost_of_nak(struct inspect_analysis *analysis, const struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;
    const struct inspect_requests *requests = &flow->requests;
    bool paired = requests->nak_pending, rnr = paired && requests->nak_is_rnr;
    struct inspect_finding *finding = rnr ? inspect_finding_on(flow->path->reverse, INSPECT_RNR)
                                          : inspect_finding_on(flow->path, INSPECT_FABRIC_LOSS);
    const struct inspect_step *original =
        rnr ? NULL : inspect_step_of(analysis, flow, step->sequence, false, step->frame);
    uint64_t since = original ? original->time : paired ? requests->nak_time : step->time;
    uint64_t cost = inspect_charge_wait(&flow->nak_wait_end, since, step->time);

    flow->rnr_wait += rnr ? cost : 0;
    if (finding)
        inspect_add_part(finding, rnr && flow->peer ? flow->peer : flow, !paired, cost);
}

static void begin_run(struct inspect_analysis *analysis, const struct inspect_step *step,
                      int64_t psn, bool is_read)
{
    struct inspect_requests *requests = &step->flow->requests;
    bool asked = was_asked_for(step->flow, psn);

    if (is_read && !step->flow->peer)
        inspect_pair_by_later_responses(step->flow, step->sequence);
    if (asked)
        add_cost_of_nak(analysis, step);
    else
        note_own_resend(analysis, step, psn, is_read);
    requests->attempts = asked ? 0 : psn == requests->run ? requests->attempts + 1 : 1;
    requests->run = psn;
    requests->run_frame = step->frame;
    requests->in_run = true;
    requests->nak_pending = false;
}

static void count_resend(struct inspect_analysis *analysis, struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;

    step->resent = true;
    flow->path->causes++;
    flow->path->reverse->causes = flow->path->causes;
    inspect_count(analysis, flow, INSPECT_RETRANSMITTED, 1, step->time);
}

static void see_repeat(struct inspect_analysis *analysis, struct inspect_step *step, int64_t psn,
                       bool is_read)
{
    struct inspect_flow *flow = step->flow;
    struct inspect_requests *requests = &flow->requests;

    if (!inspect_flow_is_reliable(flow))
        return;
    if (requests->late && psn == requests->follows) {
        struct inspect_step first = {.flow = flow,
                                     .frame = requests->late_frame,
                                     .time = step->time,
                                     .sequence = requests->late_psn};

        begin_run(analysis, &first, inspect_unwrap(requests->late_psn, psn), false);
        inspect_count(analysis, flow, INSPECT_RETRANSMITTED, requests->late, step->time);
        requests->late = 0;
    }
    confirm_reordering(analysis, flow);
    /* A run goes forward, though it may skip what has been acknowledged meanwhile. */
    bool begins = !requests->in_run || psn < requests->follows || psn < requests->run_end ||
                  (requests->nak_pending && psn <= requests->nak);

    if (flow->missing)
        inspect_missing_resent(analysis, step, begins);
    if (begins)
        begin_run(analysis, step, psn, is_read);
    if (analysis->transit && !flow->peer && requests->attempts)
        inspect_missing_unanswered(analysis, step);
    requests->waiting_since = step->time;
    requests->waiting_frame = step->frame;
    count_resend(analysis, step);
}

static void see_late(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                     struct inspect_step *step, int64_t psn, int64_t span)
{
    struct inspect_flow *flow = step->flow;
    struct inspect_requests *requests = &flow->requests;
    const struct inspect_range *hole = inspect_ranges_find(&requests->holes, psn);
    uint64_t overtaker = hole ? hole->frame : requests->fresh_frame;

    inspect_make_room_for_hole(analysis, flow);
    inspect_ranges_remove(&requests->holes, psn, psn + span);
    inspect_count(analysis, flow, INSPECT_PAYLOAD_BYTES, ib->payload_length, step->time);
    inspect_count_message(flow, ib);
    if (was_asked_for(flow, psn) || (requests->in_run && psn >= requests->follows)) {
        see_repeat(analysis, step, psn, false);
        return;
    }
    requests->in_run = false;
    if (psn != requests->follows)
        confirm_reordering(analysis, flow);
    if (!requests->late++) {
        requests->late_frame = step->frame;
        requests->late_overtaker = overtaker;
        requests->late_psn = step->sequence;
    }
}

static void see_new(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                    const struct inspect_step *step, int64_t psn)
{
    struct inspect_flow *flow = step->flow;
    struct inspect_requests *requests = &flow->requests;
    bool is_read = verbena_opcodes[ib->opcode].kind == VERBENA_KIND_READ;

    confirm_reordering(analysis, flow);
    if (requests->read_length) { /* the Read before may have taken any number of PSNs up to this */
        int64_t reach = requests->read + inspect_packets_for(requests->read_length, MTU_MIN);

        requests->next = UTIL_MAX(requests->next, UTIL_MIN(psn, reach));
        requests->guessed = true;
        requests->read_length = 0;
    }
    if (psn > requests->next && !requests->unsized)
        inspect_add_hole(analysis, flow, requests->next, psn, step->frame,
                         !(verbena_opcodes[ib->opcode].flags & VERBENA_FIRST));
    requests->guessed |= requests->unsized;
    requests->unsized = is_read && !(ib->headers & VERBENA_RETH);
    requests->next = psn + 1;
    requests->in_run = false;
    requests->fresh_frame = step->frame;
    if (is_read && ib->dma_length > MTU_MIN) {
        requests->read = psn;
        requests->read_length = ib->dma_length;
    }
    if (analysis->sequence_only)
        return;
    inspect_count(analysis, flow, INSPECT_PAYLOAD_BYTES, ib->payload_length, step->time);
    requests->read_bytes += is_read ? ib->dma_length : 0;
    inspect_count_message(flow, ib);
    follow_message(analysis, ib, step, psn);
}

/* While the MTU is unknown, the PSN of a request that is overtaken may pass for one of a Read's. */
static bool was_taken_for_a_read(struct inspect_analysis *analysis, const struct inspect_step *step,
                                 int64_t psn)
{
    const struct inspect_flow *flow = step->flow;

    return flow->requests.guessed && !inspect_known_mtu(flow) && psn >= flow->requests.acked &&
           !inspect_frame_of(analysis, flow, step->sequence, false, step->frame);
}

/*
 * An empty Write to nowhere at an acknowledged PSN only asks for an ACK. Verbena sends those.
 * Before a flow's first request they all have one PSN, and the flow answers a request between any
 * two. That tells them from a program's keep-alives.
 */
static bool is_probe(struct inspect_flow *flow, const struct verbena_ib *ib, uint64_t frame)
{
    struct inspect_requests *requests = &flow->requests;

    if (UTIL_LIKELY(!(ib->headers & VERBENA_RETH) || ib->dma_length) || ib->rkey || ib->address ||
        verbena_opcodes[ib->opcode].kind != VERBENA_KIND_WRITE)
        return false;
    if (requests->started)
        return inspect_unwrap(ib->psn, requests->next) < requests->acked;
    if (requests->probe_frame &&
        (ib->psn != requests->first || flow->responses.last_frame < requests->probe_frame))
        return false;
    requests->first = ib->psn;
    requests->probe_frame = frame;
    return true;
}

void inspect_see_request(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                         struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;
    struct inspect_requests *requests = &flow->requests;
    bool is_read = verbena_opcodes[ib->opcode].kind == VERBENA_KIND_READ;

    if (is_probe(flow, ib, step->frame))
        return;
    if (!requests->started)
        inspect_start_sequence(flow, ib->psn);
    inspect_close_read(flow);

    int64_t psn = inspect_unwrap(ib->psn, requests->next);
    int64_t span =
        is_read ? inspect_packets_for(ib->dma_length, inspect_known_mtu(flow) ?: MTU_MIN) : 1;

    if (UTIL_UNLIKELY(psn != requests->next) && is_a_new_connection(flow, psn, step->time)) {
        restart(analysis, flow, ib->psn);
        psn = ib->psn;
    }
    if (psn < requests->first) {
        inspect_add_hole(analysis, flow, psn, requests->first, flow->first_frame, false);
        if (requests->acked == requests->first)
            requests->acked = psn;
        requests->first = psn;
    }
    if (psn >= requests->next)
        see_new(analysis, ib, step, psn);
    else if (inspect_ranges_find(&requests->holes, psn) ||
             was_taken_for_a_read(analysis, step, psn))
        see_late(analysis, ib, step, psn, span);
    else
        see_repeat(analysis, step, psn, is_read);
    requests->follows = psn + 1;
    requests->run_end = is_read && inspect_known_mtu(flow) ? psn + span : psn;
    requests->last_time = UTIL_MAX(step->time, 1);
}
