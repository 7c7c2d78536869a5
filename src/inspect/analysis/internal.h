/* What the files of this folder call in each other. */
#pragma once

#include "inspect/analysis/model.h"

/* analysis.c */
void inspect_count_mark(struct inspect_analysis *analysis, struct inspect_flow *flow,
                        const struct inspect_event *event);

/* flows.c. Past INSPECT_FLOWS_MAX they return NULL for what is new. */
struct inspect_path *inspect_path_of(struct inspect_analysis *analysis,
                                     const struct inspect_event *event);
struct inspect_flow *inspect_flow_of(struct inspect_analysis *analysis,
                                     const struct inspect_event *event);
struct inspect_flow *inspect_known_flow(struct inspect_analysis *analysis,
                                        const struct inspect_event *event);
void inspect_see_handshake(struct inspect_analysis *analysis, const struct inspect_event *event);
void inspect_count(struct inspect_analysis *analysis, struct inspect_flow *flow,
                   enum inspect_count what, uint64_t amount, uint64_t time);

/* pairing.c */
void inspect_pair(struct inspect_flow *a, struct inspect_flow *b, enum inspect_pairing how);
void inspect_pair_by_port(struct inspect_analysis *analysis, struct inspect_flow *flow);
/* Returns the flow that a response answers, or NULL if that is not known. */
struct inspect_flow *inspect_pair_by_sequence(struct inspect_analysis *analysis,
                                              struct inspect_flow *responder, uint32_t psn);
void inspect_pair_by_later_responses(struct inspect_flow *requester, uint32_t psn);
void inspect_pair_by_elimination(struct inspect_path *path);

/* copies.c */
enum inspect_copy {
    INSPECT_ORIGINAL,
    INSPECT_COPY,
    INSPECT_UNDECIDED,
};

/* Fills in the step's `content`, `place` and `first`. */
enum inspect_copy inspect_judge_copy(struct inspect_analysis *analysis,
                                     const struct inspect_event *event, uint64_t key,
                                     struct inspect_step *step);
void inspect_settle_copies(struct inspect_analysis *analysis, struct inspect_flow *flow);

/* requests.c and responses.c: InfiniBand's sequence rules. `step` is in the history. */
void inspect_see_request(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                         struct inspect_step *step);
void inspect_see_response(struct inspect_analysis *analysis, const struct verbena_ib *ib,
                          struct inspect_step *step);
void inspect_count_message(struct inspect_flow *flow, const struct verbena_ib *ib);
void inspect_start_sequence(struct inspect_flow *flow, uint32_t psn);
void inspect_close_read(struct inspect_flow *flow);
void inspect_judge_responses(struct inspect_analysis *analysis, struct inspect_flow *flow);
/* Both judge the holes that are left, and make the flow ready for a new sequence. */
void inspect_end_requests(struct inspect_analysis *analysis, struct inspect_flow *flow);
void inspect_end_responses(struct inspect_analysis *analysis, struct inspect_flow *flow);

/* delivery.c */
#define INSPECT_ATTEMPTS_TO_ALARM 2 /* resends with no answer */
/* `frame` is the first after the hole. */
void inspect_add_hole(struct inspect_analysis *analysis, struct inspect_flow *flow, int64_t start,
                      int64_t end, uint64_t frame, bool ends_in_message);
void inspect_make_room_for_hole(struct inspect_analysis *analysis, struct inspect_flow *flow);
/* At the end of a sequence of requests. */
void inspect_judge_delivery(struct inspect_analysis *analysis, struct inspect_flow *flow);

/* iwarp.c */
void inspect_see_iwarp(struct inspect_analysis *analysis, const struct inspect_event *event,
                       struct inspect_flow *flow);

/* hops.c: what became of a packet between taps. `step` is in the history. */
void inspect_see_hops(struct inspect_analysis *analysis, const struct inspect_event *event,
                      const struct inspect_step *step);
void inspect_keep_tap_frames(struct inspect_analysis *analysis, const struct inspect_step *step);
struct inspect_hop *inspect_hop_of(struct inspect_analysis *analysis, struct inspect_path *path,
                                   uint8_t from, uint8_t to);
void inspect_note_missed(struct inspect_analysis *analysis, struct inspect_flow *flow, uint8_t tap,
                         uint64_t frame);

/* losses.c: whether a packet that the last taps lack was lost, or only missed by them. */
void inspect_add_missing(struct inspect_analysis *analysis, const struct inspect_step *step);
/* A mirror's second copy of the packet may have reached the tap. */
void inspect_missing_copied(struct inspect_analysis *analysis, const struct inspect_step *step);
void inspect_missing_acknowledged(struct inspect_analysis *analysis, struct inspect_flow *flow,
                                  uint32_t before);
void inspect_missing_resent(struct inspect_analysis *analysis, const struct inspect_step *step,
                            bool begins_run);
/* The responder's peer has asked again, with no NAK, from the step's PSN. Returns how many Read
 * responses were lost between taps. */
uint32_t inspect_missing_asked_again(struct inspect_analysis *analysis,
                                     struct inspect_flow *responder,
                                     const struct inspect_step *step);
/* The same for a resend from a QP that is not paired, which any unpaired QP may have answered. */
void inspect_missing_unanswered(struct inspect_analysis *analysis, const struct inspect_step *step);
void inspect_end_missing(struct inspect_analysis *analysis, struct inspect_flow *flow);
void inspect_judge_hops(struct inspect_analysis *analysis);

/* waits.c: what is slow without being lost. */
#define INSPECT_STALL_MIN 100000000 /* nanoseconds */
void inspect_see_long_wait(struct inspect_analysis *analysis, struct inspect_flow *requester,
                           const struct inspect_step *answer);
void inspect_end_wait(struct inspect_analysis *analysis, struct inspect_flow *flow);
/* `id` tells a handshake from the hosts' others. On iWARP, `step` is before the request. */
void inspect_begin_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                           uint32_t id, uint16_t port, uint64_t request_time);
void inspect_continue_connect(struct inspect_analysis *analysis, const struct inspect_step *step,
                              const struct inspect_path *from_client, uint32_t id, bool ends);

/* stragglers.c */
void inspect_find_stragglers(struct inspect_analysis *analysis);

/* pauses.c */
void inspect_see_pause(struct inspect_analysis *analysis, const struct inspect_event *event);
void inspect_judge_pauses(struct inspect_analysis *analysis);

/* harm.c: gives each finding its share, its worst flows and its severity. */
void inspect_weigh_findings(struct inspect_analysis *analysis);

/* findings.c */
struct inspect_note {
    enum inspect_finding_id id;
    struct inspect_flow *flow; /* or NULL */
    struct inspect_path *path; /* the flow's, if NULL */
    struct inspect_hop *hop;   /* or NULL */
    uint64_t frame;            /* where it shows */
    uint64_t earlier_frame;    /* of the packet at fault, or 0 */
    uint64_t answer_frame;     /* of an answer that did not arrive, or 0 */
    uint64_t count;            /* of occurrences, if not 1 */
    uint64_t amount, cost;
    uint32_t value, other;
};

struct inspect_finding *inspect_note(struct inspect_analysis *analysis, struct inspect_note note);
/* Takes the ladder now, for a finding that only the end of the capture can confirm. */
struct inspect_finding *inspect_reserve_ladder(struct inspect_analysis *analysis,
                                               struct inspect_note note);
/* Adds to the flow's part in the finding, and to the finding's cost. */
void inspect_add_part(struct inspect_finding *finding, struct inspect_flow *flow,
                      uint64_t occurrences, uint64_t cost);
void inspect_add_frame(struct inspect_finding *finding, uint64_t frame);
struct inspect_finding *inspect_finding_on(const struct inspect_path *path,
                                           enum inspect_finding_id id);
void inspect_extend_ladders(struct inspect_analysis *analysis, const struct inspect_step *step);

/* The low half picks the place in the history: a request, its answer and the next lie together. */
static inline uint64_t inspect_step_key(const struct inspect_path *path, uint32_t sequence,
                                        bool response)
{
    uint64_t tag = util_mix(path->key, (uint64_t)sequence << 1 | response) >> 32;

    return tag << 32 | (uint32_t)(path->key + path->reverse->key + sequence);
}

/* The frame in which the flow last sent that request, or response, before `frame`; else 0. */
uint64_t inspect_frame_of(struct inspect_analysis *analysis, const struct inspect_flow *flow,
                          uint32_t sequence, bool response, uint64_t frame);

/* The same packet's step, or NULL. */
const struct inspect_step *inspect_step_of(struct inspect_analysis *analysis,
                                           const struct inspect_flow *flow, uint32_t sequence,
                                           bool response, uint64_t frame);

/* A round trip is timed at the tap nearest the requester: the first for a request, */
static inline uint64_t inspect_departure(const struct inspect_analysis *analysis, uint64_t time)
{
    return analysis->transit ? analysis->transit->at[0].time : time;
}

/* and the last for its answer; 0 if that did not get so far. */
static inline uint64_t inspect_arrival(const struct inspect_analysis *analysis, uint64_t time)
{
    const struct inspect_transit *transit = analysis->transit;

    if (!transit)
        return time;
    if (transit->next_tap != INSPECT_NO_TAP && transit->coverage == INSPECT_COVERED)
        return 0;
    return transit->at[transit->count - 1].time;
}

/* At any tap. */
static inline bool inspect_is_marked(const struct inspect_analysis *analysis,
                                     const struct inspect_event *event)
{
    const struct inspect_transit *transit = analysis->transit;

    for (unsigned i = 0; transit && i < transit->count; i++)
        if ((transit->at[i].traffic_class & 3) == 3)
            return true;
    return (event->frame->route.traffic_class & 3) == 3 ||
           (event->packet && event->packet->ib.fecn);
}

/* 0 if the capture is out of order. */
static inline uint64_t inspect_elapsed(uint64_t from, uint64_t to)
{
    return to - UTIL_MIN(from, to);
}

/* Losses that are repaired together cost their time once. `*end` is that of the last wait. */
static inline uint64_t inspect_charge_wait(uint64_t *end, uint64_t from, uint64_t to)
{
    uint64_t cost = inspect_elapsed(UTIL_MAX(from, *end), to);

    *end = UTIL_MAX(*end, to);
    return cost;
}

/* The unwrapped PSN that is nearest to `near`. */
static inline int64_t inspect_unwrap(uint32_t psn, int64_t near)
{
    return near + verbena_psn_distance(psn, (uint32_t)near);
}

/* 0 if nothing shows it. */
static inline uint32_t inspect_known_mtu(const struct inspect_flow *flow)
{
    if (flow->peer && flow->peer->mtu)
        return flow->peer->mtu;
    return flow->agreed_mtu ? flow->agreed_mtu : flow->mtu;
}

static inline int64_t inspect_packets_for(uint32_t length, uint32_t mtu)
{
    return length ? ((int64_t)length + mtu - 1) / mtu : 1;
}

static inline bool inspect_flow_is_reliable(const struct inspect_flow *flow)
{
    return flow->protocol != VERBENA_PROTOCOL_TCP &&
           (flow->service == VERBENA_RC || flow->service == VERBENA_XRC);
}
