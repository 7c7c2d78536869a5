/* iWARP connections: their messages, and what TCP had to do for them. */
#include "inspect/analysis/internal.h"

static void see_tcp(struct inspect_analysis *analysis, const struct inspect_event *event,
                    struct inspect_step *step)
{
    const struct inspect_tcp_news *news = event->tcp;
    struct inspect_flow *flow = step->flow;
    struct inspect_note note = {.flow = flow, .frame = event->number, .value = step->sequence};
    uint64_t key = inspect_step_key(flow->path, step->sequence, false);
    enum inspect_copy copy =
        news->missed ? INSPECT_ORIGINAL : inspect_judge_copy(analysis, event, key, step);

    if (news->missed || copy == INSPECT_COPY) {
        note.id = news->missed ? INSPECT_STREAM_GAPS : INSPECT_DOUBLED;
        note.amount = news->missed ? news->missed : 1;
        analysis->tcp_duplicates += !news->missed;
        flow->uncaptured_bytes += news->missed;
        flow->stream_bytes += news->missed;
        if (flow->missing && !news->missed)
            inspect_missing_copied(analysis, step);
        inspect_note(analysis, note);
        return;
    }
    if (copy == INSPECT_UNDECIDED)
        return;
    step->causes = flow->path->causes;
    step->resent = news->repeated || news->after_loss;
    step = inspect_history_add(analysis->history, key, step);
    flow->stream_bytes += news->repeated ? 0 : step->length;
    if (analysis->taps)
        inspect_see_hops(analysis, event, step);
    if (flow->missing && step->resent)
        inspect_missing_resent(analysis, step, true);
    if (analysis->transit)
        inspect_add_missing(analysis, step);
    note.earlier_frame = news->hole_frame;
    if (step->resent) {
        note.id = INSPECT_TCP_LOSS;

        const struct inspect_step *original =
            news->repeated ? inspect_step_of(analysis, flow, step->sequence, false, step->frame)
                           : NULL;

        if (original) {
            note.earlier_frame = original->frame;
            note.cost = inspect_elapsed(original->time, step->time);
        }
        inspect_count(analysis, flow, INSPECT_RETRANSMITTED, 1, step->time);
        inspect_extend_ladders(analysis, step);
        inspect_note(analysis, note);
    } else if (news->reordered) {
        note.id = INSPECT_REORDERING;
        note.amount = 1;
        inspect_count(analysis, flow, INSPECT_REORDERED, 1, 0);
        inspect_note(analysis, note);
    }
}

/* Reads and atomics are answered in order, and nothing else is answered at all. */
static void time_request(struct inspect_analysis *analysis, struct inspect_flow *flow,
                         const struct inspect_event *event)
{
    uint64_t time = inspect_departure(analysis, event->time);

    if (!flow->requests.timers.count) {
        flow->requests.waiting_since = event->time;
        flow->requests.waiting_frame = event->number;
    }
    /* One untimed request would shift every later answer, so timing ends with it. */
    flow->requests.untimed =
        flow->requests.untimed ||
        !inspect_timers_push(&flow->requests.timers, (struct inspect_timer){.started = time},
                             &analysis->timer_budget);
}

static void time_response(struct inspect_flow *requester, uint64_t time)
{
    const struct inspect_timer *timer = inspect_timers_first(&requester->requests.timers);

    if (!timer)
        return;
    if (time >= timer->started)
        inspect_histogram_add(&requester->latencies, time - timer->started);
    inspect_timers_pop(&requester->requests.timers);
}

static void see_message(struct inspect_analysis *analysis, const struct inspect_event *event,
                        struct inspect_flow *flow)
{
    const struct verbena_ddp *segment = event->segment;

    switch (segment->opcode) {
    case VERBENA_RDMAP_WRITE:
        flow->operations[INSPECT_WRITES]++;
        inspect_histogram_add(&flow->sizes, flow->requests.message_bytes);
        break;
    case VERBENA_RDMAP_SEND ... VERBENA_RDMAP_SEND_SE_INV:
        flow->operations[INSPECT_SENDS]++;
        inspect_histogram_add(&flow->sizes, segment->offset + segment->payload_length);
        break;
    case VERBENA_RDMAP_READ_REQUEST:
    case VERBENA_RDMAP_ATOMIC_REQUEST:
        flow->operations[segment->opcode == VERBENA_RDMAP_READ_REQUEST ? INSPECT_READS
                                                                       : INSPECT_ATOMICS]++;
        inspect_histogram_add(&flow->sizes, segment->opcode == VERBENA_RDMAP_READ_REQUEST
                                                ? segment->read.size
                                                : sizeof(uint64_t));
        time_request(analysis, flow, event);
        break;
    case VERBENA_RDMAP_READ_RESPONSE:
    case VERBENA_RDMAP_ATOMIC_RESPONSE:
        if (flow->peer)
            time_response(flow->peer, inspect_arrival(analysis, event->time));
        break;
    case VERBENA_RDMAP_TERMINATE:
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_TERMINATE,
                                                     .flow = flow,
                                                     .frame = event->number,
                                                     .value = segment->terminate.error});
        break;
    default:
        break;
    }
}

static void see_segment(struct inspect_analysis *analysis, const struct inspect_event *event,
                        struct inspect_flow *flow)
{
    const struct verbena_ddp *segment = event->segment;
    struct inspect_note note = {.flow = flow, .frame = event->number};

    if (event->fpdu->check == VERBENA_CHECK_BAD) {
        note.id = INSPECT_CORRUPTION;
        inspect_count(analysis, flow, INSPECT_ICRC_ERRORS, 1, 0);
        inspect_note(analysis, note);
        return;
    }
    if (segment->opcode != VERBENA_RDMAP_TERMINATE)
        inspect_count(analysis, flow, INSPECT_PAYLOAD_BYTES, segment->payload_length, event->time);
    if (segment->opcode == VERBENA_RDMAP_WRITE)
        flow->requests.message_bytes += segment->payload_length;
    if (segment->last &&
        segment->header_length >= verbena_rdmap_operations[segment->opcode].header_length)
        see_message(analysis, event, flow);
    if (segment->last && segment->opcode == VERBENA_RDMAP_WRITE)
        flow->requests.message_bytes = 0;
}

/* A connection is timed from its first SYN, since a lost one is repeated only after a second. */
static void begin_connect(struct inspect_analysis *analysis, const struct inspect_event *event,
                          struct inspect_step step)
{
    if (event->syn_frame) {
        step.frame = event->syn_frame;
        step.time = event->syn_time;
    }
    inspect_begin_connect(analysis, &step, step.flow->source, step.flow->service_port, event->time);
}

void inspect_see_iwarp(struct inspect_analysis *analysis, const struct inspect_event *event,
                       struct inspect_flow *flow)
{
    struct inspect_step step = {.flow = flow, .frame = event->number, .time = event->time};

    if (event->tcp) {
        step.kind = INSPECT_STEP_TCP;
        step.sequence = event->frame->tcp.sequence;
        step.length = event->frame->length;
        if (event->frame->tcp.flags & (VERBENA_TCP_FIN | VERBENA_TCP_RST) && flow->peer &&
            !flow->close_time)
            flow->close_time = flow->peer->close_time = event->time;
        step.marked = inspect_is_marked(analysis, event);
        if (flow->peer && flow->peer->missing && event->frame->tcp.flags & VERBENA_TCP_ACK &&
            !event->tcp->missed)
            inspect_missing_acknowledged(analysis, flow->peer, event->frame->tcp.acknowledgment);
        if (step.length)
            see_tcp(analysis, event, &step);
        if (event->tcp->missed && flow->peer) /* requests and answers no longer line up */
            flow->requests.timers.count = flow->peer->requests.timers.count = 0;
        return;
    }
    flow->counts[INSPECT_PACKETS]++;
    if (event->mpa) {
        step.kind = INSPECT_STEP_MPA;
        step.opcode = event->mpa->reply;
        step.detail = event->mpa->reply && event->mpa->rejected;
        flow->service_port = event->mpa->reply ? flow->source : flow->destination;
        if (event->mpa->reply)
            inspect_continue_connect(analysis, &step, flow->path->reverse, flow->destination, true);
        else
            begin_connect(analysis, event, step);
    } else {
        step.kind = INSPECT_STEP_SEGMENT;
        step.opcode = event->segment->opcode;
        step.sequence = event->segment->msn;
        step.length = event->segment->payload_length;
        step.damaged = event->fpdu->check == VERBENA_CHECK_BAD;
        analysis->crc_unchecked += event->fpdu->check == VERBENA_CHECK_UNKNOWN;
        if (flow->peer && (step.opcode == VERBENA_RDMAP_READ_RESPONSE ||
                           step.opcode == VERBENA_RDMAP_ATOMIC_RESPONSE)) {
            inspect_see_long_wait(analysis, flow->peer, &step);
            flow->peer->requests.waiting_since = step.time;
        }
    }
    if (analysis->with_pictures) {
        const struct inspect_step *kept = inspect_history_add(analysis->history, 0, &step);

        inspect_keep_tap_frames(analysis, kept);
        inspect_extend_ladders(analysis, kept);
    }
    if (event->segment)
        see_segment(analysis, event, flow);
    else if (step.detail)
        inspect_note(analysis, (struct inspect_note){
                                   .id = INSPECT_REJECTED, .flow = flow, .frame = event->number});
}
