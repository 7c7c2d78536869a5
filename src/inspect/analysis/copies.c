/*
 * Tells a mirror's second copy of a packet from a packet that was really sent again. The bytes can
 * be the same, so the evidence is the IPv4 identification, the time between the two, whether
 * anything has happened that calls for a resend, and whether the path's other packets are doubled.
 */
#include "common/util/clock.h"
#include "inspect/analysis/internal.h"

#define COPY_WINDOW (2 * UTIL_MS)
#define PROVEN_COPY_WINDOW (10 * UTIL_MS)
#define FASTEST_RESEND (10 * UTIL_US) /* without a NAK */
#define FASTEST_CNP (2 * UTIL_US)

enum {
    SEARCH_MAX = 32,
    BATCH_IDS = 128, /* segmentation offload numbers every batch from 0, so these ids recur */
    SAMPLE_ENOUGH = 32,
    SAMPLE_MAX = 256,
    SPARSE_COPIES = 8, /* fewer than one in so many are no pattern */
};

static bool is_doubled(const struct inspect_doubling *doubling, uint64_t least)
{
    return doubling->originals >= least && 4 * doubling->copies >= 3 * doubling->originals;
}

static void describe(const struct inspect_event *event, struct inspect_step *step, uint16_t id)
{
    const struct verbena_frame *frame = event->frame;
    uint32_t checksum = event->packet ? event->packet->ib.icrc ^ event->packet->ib.msn : 0;
    uint64_t place = (uint64_t)frame->route.hop_limit << 56 | (uint64_t)frame->vlan << 40 |
                     (uint64_t)frame->tunnel << 32;

    step->content = (uint32_t)util_mix((uint64_t)checksum << 32 | step->length,
                                       (uint64_t)id << 32 | step->opcode << 16 | step->detail);
    step->place = (uint8_t)util_mix(place, frame->tunnel_id);
}

static struct inspect_step *find_twin(struct inspect_history *history, uint64_t key,
                                      const struct inspect_step *step)
{
    struct inspect_step *twin = inspect_history_find(history, key);

    for (unsigned i = 0; twin && i < SEARCH_MAX; i++) {
        if (twin->flow == step->flow && twin->content == step->content)
            return twin;
        twin = inspect_history_at(history, twin->earlier);
    }
    return NULL;
}

static void count_original(struct inspect_analysis *analysis, struct inspect_path *path,
                           uint16_t id)
{
    analysis->doubling.originals++;
    if (++path->doubling.originals == SAMPLE_MAX)
        path->doubling = (struct inspect_doubling){SAMPLE_MAX / 2, path->doubling.copies / 2};
    path->ids_vary |= path->has_id && id != path->last_id;
    path->has_id = true;
    path->last_id = id;
}

/* A switch marks a packet between the two copies that its mirror makes. */
static enum inspect_copy keep_mark(struct inspect_analysis *analysis,
                                   const struct inspect_event *event, struct inspect_step *original,
                                   const struct inspect_step *copy, enum inspect_copy verdict)
{
    if (copy->marked && !original->marked && !copy->damaged) {
        original->marked = true;
        inspect_count_mark(analysis, copy->flow, event);
    }
    return verdict;
}

/*
 * After a NAK or a resend, any repeat could be a resend. It is still taken for a copy if it is the
 * packet's first, and comes as soon as the repeats that nothing had called for.
 */
static bool has_usual_lag(const struct inspect_path *path, const struct inspect_step *twin,
                          uint64_t apart)
{
    uint64_t lag = UTIL_MAX(path->copy_lag, path->reverse->copy_lag);
    uint64_t copies = path->doubling.copies + path->reverse->doubling.copies;

    return !twin->copied && copies >= 2 && apart <= lag + lag / 2 &&
           SPARSE_COPIES * copies >= path->doubling.originals + path->reverse->doubling.originals;
}

/* A copy passes the mirror before the responder can miss the packet, so what follows a NAK is none.
 */
static bool is_asked_for(const struct inspect_step *twin)
{
    const struct inspect_requests *requests = &twin->flow->requests;

    return requests->nak_pending && requests->nak_time > twin->time &&
           (requests->nak & VERBENA_PSN_MASK) == twin->sequence &&
           verbena_opcodes[twin->opcode].flags & VERBENA_REQUEST;
}

/* A requester that finds a response missing asks again at once, and needs no NAK for that. */
static bool is_read_asked_again(const struct inspect_analysis *analysis,
                                const struct inspect_step *twin)
{
    if (twin->kind != INSPECT_STEP_PACKET || analysis->doubling.copies)
        return false;
    if (verbena_opcodes[twin->opcode].kind == VERBENA_KIND_READ_RESPONSE)
        return twin->flow->responses.replaying;
    return verbena_opcodes[twin->opcode].kind == VERBENA_KIND_READ &&
           twin->flow->path->reverse->read_response_frame > twin->frame;
}

enum inspect_copy inspect_judge_copy(struct inspect_analysis *analysis,
                                     const struct inspect_event *event, uint64_t key,
                                     struct inspect_step *step)
{
    struct inspect_path *path = step->flow->path;
    const struct verbena_opcode *opcode = event->packet ? &verbena_opcodes[step->opcode] : NULL;
    bool cnp = opcode && opcode->kind == VERBENA_KIND_CNP; /* these are all alike anyway */
    uint16_t id = event->frame->ip_id + (event->packet ? event->packet->index : 0);

    describe(event, step, id);

    struct inspect_step *twin = find_twin(analysis->history, key, step);

    step->first = !twin && !cnp;
    if (step->first)
        count_original(analysis, path, id);
    step->shared = analysis->transit && analysis->transit->count > 1;
    /* What two taps both saw twice was sent twice. */
    if (!twin || (twin->shared && step->shared && twin->place == step->place))
        return INSPECT_ORIGINAL;

    uint64_t apart = UTIL_MAX(step->time, twin->time) - UTIL_MIN(step->time, twin->time);
    bool caused = twin->causes != path->causes;
    bool proven = twin->place != step->place ||
                  (id >= BATCH_IDS && path->ids_vary && (!caused || apart <= FASTEST_RESEND));

    if (apart > (proven ? PROVEN_COPY_WINDOW : COPY_WINDOW) || (twin->copied && !proven && apart))
        return INSPECT_ORIGINAL;

    bool doubled = is_doubled(&path->doubling, SAMPLE_ENOUGH);

    if (!proven && (is_read_asked_again(analysis, twin) || is_asked_for(twin)))
        return INSPECT_ORIGINAL;
    if (caused && !proven && !doubled && !has_usual_lag(path, twin, apart) &&
        (apart || !is_doubled(&analysis->doubling, 2)))
        return INSPECT_ORIGINAL;
    if (!caused && twin->first)
        path->copy_lag = (uint32_t)UTIL_MAX(apart, path->copy_lag - path->copy_lag / 8);
    if (twin->first && !twin->copied) {
        path->doubling.copies++;
        analysis->doubling.copies++;
    }
    twin->copied = true;

    /* CNPs may follow one another closely, so that alone counts only if nothing speaks against it.
     */
    bool none_doubled = analysis->doubling.originals && !analysis->doubling.copies;

    if (proven || doubled || (cnp && apart <= FASTEST_CNP && !none_doubled) ||
        ((!opcode || opcode->flags & VERBENA_REQUEST) && apart <= FASTEST_RESEND))
        return keep_mark(analysis, event, twin, step, INSPECT_COPY);
    if (step->flow->undecided.packets == UINT8_MAX ||
        (path->doubling.originals >= SAMPLE_ENOUGH &&
         4 * path->doubling.copies < path->doubling.originals))
        return INSPECT_ORIGINAL;

    struct inspect_undecided *undecided = &step->flow->undecided;
    unsigned type =
        opcode && opcode->headers & VERBENA_AETH ? step->detail & VERBENA_AETH_TYPE_MASK : 0;
    bool request =
        !opcode || (opcode->flags & VERBENA_REQUEST && inspect_flow_is_reliable(step->flow));

    if (!undecided->packets++ || (request && !undecided->requests)) {
        undecided->frame = step->frame;
        undecided->sequence = step->sequence;
    }
    undecided->requests += request;
    undecided->naks += type == VERBENA_AETH_NAK;
    undecided->rnr_naks += type == VERBENA_AETH_RNR;
    undecided->cnps += cnp;
    return keep_mark(analysis, event, twin, step, INSPECT_UNDECIDED);
}

/* A repeat joins the finding that its original has made. */
static void add_occurrences(const struct inspect_path *path, enum inspect_finding_id id,
                            unsigned count)
{
    struct inspect_finding *finding = inspect_finding_on(path, id);

    if (finding)
        finding->occurrences += count;
}

void inspect_settle_copies(struct inspect_analysis *analysis, struct inspect_flow *flow)
{
    const struct inspect_undecided *undecided = &flow->undecided;
    struct inspect_note note = {
        .flow = flow, .frame = undecided->frame, .value = undecided->sequence};
    bool tcp = flow->protocol == VERBENA_PROTOCOL_TCP;

    if (!undecided->packets)
        return;
    if (is_doubled(&flow->path->doubling, SAMPLE_ENOUGH / 4) ||
        is_doubled(&analysis->doubling, 2)) {
        if (tcp)
            analysis->tcp_duplicates += undecided->packets;
        else
            inspect_count(analysis, flow, INSPECT_CAPTURE_DUPLICATES, undecided->packets, 0);
        note.id = INSPECT_DOUBLED;
        note.amount = undecided->packets;
        note.count = undecided->packets;
        inspect_note(analysis, note);
        return;
    }
    flow->counts[INSPECT_PACKETS] += tcp ? 0 : undecided->packets;
    inspect_count(analysis, flow, INSPECT_RETRANSMITTED, undecided->requests, flow->first_time);
    inspect_count(analysis, flow, INSPECT_NAKS, undecided->naks, flow->first_time);
    inspect_count(analysis, flow, INSPECT_RNR_NAKS, undecided->rnr_naks, flow->first_time);
    inspect_count(analysis, flow, INSPECT_CNPS, undecided->cnps, flow->first_time);
    add_occurrences(flow->path, INSPECT_CNP, undecided->cnps);
    add_occurrences(flow->path, INSPECT_RNR, undecided->rnr_naks);
    if (undecided->requests) {
        inspect_count(analysis, flow, INSPECT_TIMEOUTS, !tcp, 0);
        note.id = tcp ? INSPECT_TCP_LOSS : INSPECT_TIMEOUT;
        inspect_note(analysis, note);
    }
}
