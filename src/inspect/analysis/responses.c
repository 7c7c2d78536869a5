/* A QP's responses: what they acknowledge, what they refuse, and which Read responses never show.
 */
#include "inspect/analysis/internal.h"

/* A response further than this from what went before belongs to another connection. */
#define JUMP_MAX (1 << 20)

/* A hole is the capture's if the requester went on to something new instead of asking again. */
static void judge_hole(struct inspect_analysis *analysis, struct inspect_flow *flow,
                       struct inspect_range hole)
{
    const struct inspect_requests *requests = flow->peer ? &flow->peer->requests : NULL;
    uint64_t missed = inspect_ranges_lacking(&flow->responses.damaged, hole.start, hole.end);

    if (!missed || !requests || requests->fresh_frame < hole.frame ||
        requests->run_frame > hole.frame)
        return;
    inspect_count(analysis, flow, INSPECT_UNCAPTURED, missed, 0);
    flow->uncaptured_bytes += missed * (flow->mtu ?: flow->largest);
    inspect_note(analysis, (struct inspect_note){.id = INSPECT_CAPTURE_LOSS,
                                                 .flow = flow,
                                                 .frame = hole.frame,
                                                 .amount = missed,
                                                 .value = (uint32_t)hole.start & VERBENA_PSN_MASK});
}

void inspect_judge_responses(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    for (size_t i = 0; i < flow->responses.holes.count; i++)
        judge_hole(analysis, flow, flow->responses.holes.items[i]);
    inspect_ranges_clear(&flow->responses.holes);
}

void inspect_end_responses(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    inspect_judge_responses(analysis, flow);
    inspect_ranges_clear(&flow->responses.damaged);
    flow->responses = (struct inspect_responses){0};
}

/* Only a gap inside a Read is known to be made of Read responses. */
static void find_hole(struct inspect_responses *responses, const struct inspect_step *step,
                      int64_t psn)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[step->opcode];
    bool continues = opcode->kind == VERBENA_KIND_READ_RESPONSE && !(opcode->flags & VERBENA_FIRST);

    if (psn > responses->next && (responses->in_read || continues))
        inspect_ranges_add(&responses->holes,
                           (struct inspect_range){responses->in_read ? responses->next : psn - 1,
                                                  continues ? psn : responses->next + 1,
                                                  step->frame, 0});
}

/* A hole that showed only after the requester had asked again is counted when the replay fills it.
 */
static void count_replayed(struct inspect_analysis *analysis, const struct inspect_step *step,
                           const struct inspect_range *hole, int64_t psn)
{
    struct inspect_flow *flow = step->flow;

    if (!flow->responses.replaying)
        return;
    flow->responses.counted = psn + 1;
    inspect_note(analysis, (struct inspect_note){.id = INSPECT_READ_LOSS,
                                                 .flow = flow,
                                                 .frame = step->frame,
                                                 .earlier_frame = hole->frame});
}

/* Returns whether the packet is the first with its PSN. */
static bool advance(struct inspect_analysis *analysis, const struct inspect_step *step,
                    bool positive)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[step->opcode];
    struct inspect_responses *responses = &step->flow->responses;
    int64_t psn = inspect_unwrap(step->sequence, responses->next);

    if (responses->started && llabs(psn - responses->next) > JUMP_MAX)
        inspect_end_responses(analysis, step->flow);
    if (!responses->started) {
        responses->started = true;
        responses->next = psn;
    }
    while (responses->holes.count >= INSPECT_RANGES_MAX - 1) {
        struct inspect_range oldest = responses->holes.items[0];

        judge_hole(analysis, step->flow, oldest);
        inspect_ranges_remove(&responses->holes, oldest.start, oldest.end);
    }
    if (psn + positive > responses->next) {
        find_hole(responses, step, psn);
        responses->next = psn + positive;
        responses->frame = step->frame;
        responses->replaying = false;
        responses->in_read =
            opcode->kind == VERBENA_KIND_READ_RESPONSE && !(opcode->flags & VERBENA_LAST);
        return true;
    }
    if (!positive)
        return false;

    const struct inspect_range *hole = inspect_ranges_find(&responses->holes, psn);
    bool missing = hole;

    if (hole && responses->counted && psn >= responses->counted)
        count_replayed(analysis, step, hole, psn);
    responses->replaying |= psn < responses->counted;
    inspect_ranges_remove(&responses->holes, psn, psn + 1);
    /* A Read's only response leaves no hole when it is overtaken. */
    return missing || (step->flow->peer && !step->flow->peer->requests.run_frame && step->first);
}

/* Whether a response to this Read is missing, and the requester may yet ask for it. */
static bool awaits_replay(const struct inspect_flow *responder, const struct inspect_timer *timer,
                          const struct inspect_requests *requests)
{
    const struct inspect_ranges *holes = &responder->responses.holes;
    const struct inspect_range *last = holes->count ? &holes->items[holes->count - 1] : NULL;

    return last && verbena_psn_distance((uint32_t)last->end, (uint32_t)timer->psn) > 0 &&
           requests->fresh_frame < last->frame;
}

static void stop_timers(struct inspect_flow *requester, const struct inspect_step *step,
                        int64_t psn, uint64_t time)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[step->opcode];
    struct inspect_requests *requests = &requester->requests;
    const struct inspect_timer *timer;

    while ((timer = inspect_timers_first(&requests->timers)) && timer->psn < requests->acked) {
        bool reading = opcode->kind == VERBENA_KIND_READ_RESPONSE;

        if (timer->is_read && reading &&
            (!(opcode->flags & VERBENA_LAST) || awaits_replay(step->flow, timer, requests)))
            break;
        /* If the answer to the message itself went uncaptured, a later one would overstate it. */
        if (time >= timer->started && (timer->is_read ? reading : !reading || timer->psn == psn))
            inspect_histogram_add(&requester->latencies, time - timer->started);
        inspect_timers_pop(&requests->timers);
    }
}

static void acknowledge(struct inspect_analysis *analysis, struct inspect_flow *requester,
                        const struct inspect_step *step, int64_t psn, bool positive)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[step->opcode];
    struct inspect_requests *requests = &requester->requests;

    if (opcode->kind == VERBENA_KIND_READ_RESPONSE) {
        inspect_close_read(requester);
        if (requests->read_length && psn >= requests->read && opcode->flags & VERBENA_LAST) {
            requests->next = UTIL_MAX(requests->next, psn + 1);
            requests->read_length = 0;
        }
        /* Of a Read's PSNs, only the first has a request. */
        if (!(opcode->flags & VERBENA_FIRST) && requests->holes.count < INSPECT_RANGES_MAX - 1)
            inspect_ranges_remove(&requests->holes, psn, psn + 1);
        /* If that request is missing, its hole is still to come. */
        if (!(opcode->flags & VERBENA_FIRST) && psn >= requests->next && !requests->read_length &&
            !requests->unsized)
            inspect_ranges_remember(&requests->indirect, psn);
    }
    if (UTIL_UNLIKELY(step->time > requests->waiting_since + INSPECT_STALL_MIN))
        inspect_see_long_wait(analysis, requester, step);
    requests->waiting_since = step->time;
    requests->waiting_frame = step->frame;
    requests->acked = UTIL_MAX(requests->acked, psn + positive);
    if (UTIL_UNLIKELY(requester->missing != NULL))
        inspect_missing_acknowledged(analysis, requester, (uint32_t)requests->acked);
    if (requests->nak_pending && requests->acked > requests->nak && requests->nak_is_rnr)
        requests->nak_pending = false;
    if (requests->holes.count && analysis->with_pictures &&
        requests->holes.items[0].end <= requests->acked)
        inspect_reserve_ladder(analysis, (struct inspect_note){.id = INSPECT_CAPTURE_LOSS,
                                                               .flow = requester,
                                                               .frame = step->frame});
    stop_timers(requester, step, psn, inspect_arrival(analysis, step->time));
}

/* Without the requester, any QP's packet with that PSN could be the one. */
static enum inspect_side_of_loss side_of_loss(const struct inspect_flow *requester, uint64_t frame)
{
    if (!requester || !requester->requests.started)
        return INSPECT_SIDE_UNKNOWN;

    const struct inspect_requests *requests = &requester->requests;

    if (frame)
        return INSPECT_SIDE_PASSED;
    return requests->nak >= requests->next || inspect_ranges_find(&requests->holes, requests->nak)
               ? INSPECT_SIDE_ABSENT
               : INSPECT_SIDE_UNKNOWN;
}

static void see_refusal(struct inspect_analysis *analysis, struct inspect_flow *requester,
                        const struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;
    bool rnr = (step->detail & VERBENA_AETH_TYPE_MASK) == VERBENA_AETH_RNR;
    /* Some responders follow an RNR NAK with a sequence NAK for the rest of the message. */
    bool echo = !rnr && flow->responses.after_rnr && step->detail == VERBENA_NAK_SEQUENCE;
    struct inspect_note note = {.id = rnr ? INSPECT_RNR : INSPECT_REMOTE_ERROR,
                                .flow = flow,
                                .frame = step->frame,
                                .value = step->sequence,
                                .other = step->detail};

    inspect_count(analysis, flow, rnr ? INSPECT_RNR_NAKS : INSPECT_NAKS, 1, step->time);
    flow->path->causes++;
    flow->path->reverse->causes = flow->path->causes;
    if (echo)
        return;
    if (requester) {
        struct inspect_requests *requests = &requester->requests;

        note.earlier_frame =
            inspect_frame_of(analysis, requester, step->sequence, false, step->frame);
        requests->nak = inspect_unwrap(step->sequence, requests->next);
        requests->nak_pending = true;
        requests->nak_is_rnr = rnr;
        requests->nak_time = step->time;
        requests->attempts = 0;
    } else {
        flow->path->has_nak = true;
        flow->path->nak_psn = step->sequence;
    }
    if (step->detail == VERBENA_NAK_SEQUENCE) {
        note.id = INSPECT_FABRIC_LOSS;
        note.path = flow->path->reverse;
        note.flow = requester ? requester : flow;
        note.other = side_of_loss(requester, note.earlier_frame);
    }
    inspect_note(analysis, note);
}

/* Until rxe has had a Send or Write, it answers a duplicate with the highest PSN that there is. */
static bool answers_nothing(const struct inspect_flow *flow, const struct verbena_ib *ib)
{
    const struct inspect_requests *requests = flow->peer ? &flow->peer->requests : NULL;

    if (verbena_opcodes[ib->opcode].kind != VERBENA_KIND_ACK)
        return false;
    if (!requests || !requests->started)
        return true;
    int64_t psn = inspect_unwrap(ib->psn, requests->next);

    return psn < requests->first || psn >= requests->next;
}

void inspect_see_response(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                          struct inspect_step *step)
{
    struct inspect_flow *flow = step->flow;
    unsigned type = ib->syndrome & VERBENA_AETH_TYPE_MASK;
    bool positive = type != VERBENA_AETH_NAK && type != VERBENA_AETH_RNR;

    if (UTIL_UNLIKELY(ib->psn == VERBENA_PSN_MASK) && positive && answers_nothing(flow, ib))
        return;
    /* Later packets of a Read have PSNs that some other QP's request may happen to have. */
    struct inspect_flow *requester = verbena_opcodes[ib->opcode].flags & VERBENA_FIRST
                                         ? inspect_pair_by_sequence(analysis, flow, ib->psn)
                                         : flow->peer;

    if (flow->sampled || advance(analysis, step, positive))
        inspect_count(analysis, flow, INSPECT_PAYLOAD_BYTES, ib->payload_length, step->time);
    else
        step->resent = ib->payload_length;
    flow->path->unpaired_responses = !requester;
    if (requester && requester->requests.started && !flow->sampled) {
        int64_t psn = inspect_unwrap(ib->psn, requester->requests.next);

        if (psn - requester->requests.next < JUMP_MAX)
            acknowledge(analysis, requester, step, psn, positive);
    }
    if (!positive)
        see_refusal(analysis, requester, step);
    if (verbena_opcodes[ib->opcode].kind == VERBENA_KIND_READ_RESPONSE)
        flow->path->read_response_frame = step->frame;
    flow->responses.last_frame = step->frame;
    flow->responses.last_time = step->time;
    flow->responses.refused = !positive;
    flow->responses.after_rnr =
        type == VERBENA_AETH_RNR || (flow->responses.after_rnr && !positive);
}
