/*
 * The state of a RoCE QP, and what the protocol's files share. PSNs run freely in 32 bits here, and
 * are cut to 24 on the wire.
 */
#pragma once

#include "common/util/endpoint.h"
#include "device/roce/link.h"
#include "device/verbs/publish.h"

/*
 * A long Read is asked for in parts of this size, so that the window covers its responses too. The
 * parts have fixed bounds, since a responder replays only within a request that it has seen.
 */
#define ROCE_READ_PART (128 * 1024U)

/* The most that one QP sends in one hold of the lock. */
#define ROCE_QUANTUM (256 * 1024U)

/* The syndrome of our ACKs: the responder counts no credits. */
#define ROCE_PLAIN_ACK (VERBENA_AETH_ACK | VERBENA_AETH_NO_CREDITS)

struct roce_requester {
    /* The cursor: the PSN to send now, and the request that it belongs to. It can go back. */
    uint32_t psn, index;
    uint32_t unacked_psn; /* the oldest that is not acknowledged */
    uint32_t next_psn;    /* the first that was never sent */
    uint32_t begun;       /* the requests before this one have been given their first PSN */
    uint32_t rd_atomics;  /* Read and atomic requests between `unacked_psn` and the cursor */
    uint32_t charged;     /* this QP's part of peer->in_flight */

    /* A request that failed locally, and waits for the earlier ones to complete. */
    enum ibv_wc_status failure;
    uint32_t failed_index;

    bool probing;     /* after a timeout: one packet at a time until the peer answers */
    bool short_read;  /* the Read request at `unacked_psn` was first sent as a probe, for one packet
                       */
    bool rewound;     /* the cursor went back, and nothing has been acknowledged since */
    bool ack_skipped; /* the last burst asked for no ACK, since another was to follow at once */
    bool timing;      /* the round trip of `timed_psn` is being measured */
    bool answered;    /* the peer has acknowledged something */
    bool psn_differs; /* before that, it asked for `peer_epsn`, which we never sent */
    uint8_t timeouts, overflows, rnr_naks, backoff;
    uint8_t starved_naks;   /* RNR NAKs that came late, and used up no retry */
    bool found_unread;      /* a try has outlasted its timeout because the peer does not run */
    uint8_t size_probes;    /* see silence.c */
    uint32_t stale_answers; /* ACKs and NAKs that completed nothing */
    uint32_t peer_epsn;
    uint32_t timed_psn;
    uint64_t timed_since;
    uint64_t waiting_since; /* 0 while nothing is outstanding */
    uint64_t resent_time;
    uint64_t probe_time;   /* or 0: see silence.c */
    uint64_t paused_until; /* after an RNR NAK; else 0 */
    uint64_t grace_since;  /* or, if rnr_retry is 7, the time of the first RNR NAK */
    struct engine_timer timer;
};

/*
 * A responder resource: a Read or an atomic, kept so that a duplicate gets the same response. A
 * Flush is answered as an empty Read is.
 */
struct roce_resource {
    uint32_t first_psn, psns;
    uint32_t from_psn, next_psn; /* the response starts at the first, and has come to the second */
    uint32_t rkey, length, msn, srq_number;
    uint64_t value; /* a Read's address, or an atomic's original */
    bool atomic, pending, answered;
    bool continues; /* it is a further part of the Read before it */
};

/* The requests that wait for another process's answer: see stall.c. */
struct roce_stall {
    struct roce_waiting *first, *last;
    size_t bytes;
    uint64_t since;
    bool waits, overflowed;
};

struct roce_responder {
    uint32_t epsn, msn;
    enum verbena_kind message; /* the kind of the message under way, or none */
    uint32_t offset;
    uint32_t rkey, length; /* of the Write under way */
    uint64_t address;

    uint8_t syndrome; /* of the acknowledgement that is owed, or was last sent */
    bool owes_ack;
    bool nak_sent;     /* so the packets that follow the gap get silence */
    bool has_heard;    /* any request at all */
    uint8_t gap_tries; /* until then: how often the peer has begun at `gap_psn` */
    uint32_t gap_psn;
    uint64_t gap_time;
    uint64_t early_time; /* when a packet first came before RTR, or 0 */

    struct roce_resource *resources; /* a ring of attr.max_dest_rd_atomic entries */
    uint32_t resource_slots, resource_count, first_pending;

    /* Where the program replies to each message, the ACK is delayed to share the reply's batch. */
    bool answering, may_defer;
    uint16_t unacked_messages, prompt_acks, penalty;
    uint64_t deferred_time;
    struct engine_task deferred_ack;

    uint64_t cnp_time;
    /* While there are faults: the highest PSN that an ACK or a response has named. */
    uint32_t answered_psn;
    bool has_answered;
    struct roce_stall stall;
};

struct roce_qp {
    struct verbs_qp *verbs;
    struct roce_device *roce;
    struct engine *engine;
    struct roce_peer *peer; /* from RTR on; for UD, that of the request being sent */
    uint8_t service;        /* enum verbena_service */
    bool by_cm;             /* the CM connects it, so its peer may be in a kernel */
    uint32_t mtu;
    uint32_t final_ack; /* the handle of its record: see record_final_ack */
    /* The peer's address if that is all there is to check of a packet's origin; else all zero. */
    struct in6_addr plain_source;
    struct roce_requester requester;
    struct roce_responder responder;
    struct engine_task coalesced; /* sends the requests that were delayed to share a batch */
    struct util_list requester_node, responder_node, touched_node, node;
};

static inline struct roce_qp *roce_qp(const struct verbs_qp *verbs)
{
    return verbs->transport_state;
}

/* It takes an opcode too. */
static inline bool roce_service_is_reliable(uint8_t service)
{
    service &= VERBENA_SERVICE_MASK;
    return service == VERBENA_RC || service == VERBENA_XRC;
}

static inline bool roce_is_reliable(const struct roce_qp *qp)
{
    return roce_service_is_reliable(qp->service);
}

/* LID 1 names the host and no device, so each end of such a connection sends to its own address. */
static inline bool roce_is_by_own_lid(const struct verbs_qp *qp, const struct verbena_route *route)
{
    return !qp->attr.ah_attr.is_global && qp->attr.ah_attr.dlid == VERBS_LID &&
           util_address_equal(&route->source, &route->destination);
}

static inline bool roce_has_peers_address(const struct verbs_qp *qp,
                                          const struct verbena_route *route)
{
    return util_address_equal(&route->source, &qp->path.destination) ||
           roce_is_by_own_lid(qp, route);
}

static inline bool roce_kind_is_atomic(enum verbena_kind kind)
{
    return kind == VERBENA_KIND_COMPARE_SWAP || kind == VERBENA_KIND_FETCH_ADD;
}

static inline bool roce_may_receive(const struct roce_qp *qp)
{
    return qp->verbs->state >= IBV_QPS_RTR && qp->verbs->state < IBV_QPS_ERR;
}

static inline bool roce_may_send(const struct roce_qp *qp)
{
    return qp->verbs->state == IBV_QPS_RTS || qp->verbs->state == IBV_QPS_SQD;
}

static inline bool roce_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

/* The 32-bit PSN nearest to `near` that a 24-bit one stands for. */
static inline uint32_t roce_widen(uint32_t psn, uint32_t near)
{
    return near + (uint32_t)verbena_psn_distance(psn, near);
}

static inline uint32_t roce_wqe_psns(const struct roce_qp *qp, const struct verbs_wqe *wqe)
{
    return verbs_wqe_is_local(wqe) ? 0 : roce_psns(wqe->length, qp->mtu);
}

/* How many bytes the request for a Read asks for from `offset` on. */
static inline uint32_t roce_read_part(const struct roce_qp *qp, const struct verbs_wqe *wqe,
                                      uint32_t offset)
{
    uint32_t most = qp->requester.short_read ? qp->mtu : ROCE_READ_PART - offset % ROCE_READ_PART;

    return UTIL_MIN(wqe->length - offset, most);
}

/* A channel, with its link's two operations on the data path: see roce_transmit_by. */
struct roce_sender {
    roce_room_op *room;
    roce_send_op *send;
    const struct roce_link *link;
    struct roce_channel *channel;
};

static inline struct roce_sender roce_sender(struct roce_channel *channel)
{
    return (struct roce_sender){channel->link->room, channel->link->send, channel->link, channel};
}

static inline struct roce_sender roce_choose(struct roce_qp *qp)
{
    struct roce_channel *channel = qp->roce->network->choose(qp->peer);

    qp->peer->link = channel->link;
    qp->verbs->counters->link = channel->link->shown_as;
    return roce_sender(channel);
}

static inline void roce_flush(struct roce_device *roce)
{
    roce->network->flush(roce);
}

/* Starts a burst to the QP's connected peer. */
static UTIL_INLINE void roce_burst_init(struct roce_burst *burst, const struct roce_qp *qp,
                                        uint8_t opcode, uint32_t psn)
{
    /* Copying this is faster than what compilers make of an initialiser that is mostly zeros. */
    static const struct verbena_ib blank = {.migrated = true, .pkey = VERBS_PKEY};

    burst->packet = blank;
    burst->packet.opcode = opcode;
    burst->packet.dest_qp = qp->verbs->attr.dest_qp_num;
    burst->packet.psn = psn & VERBENA_PSN_MASK;
    burst->data = NULL;
    burst->path = &qp->verbs->path;
    burst->mtu = qp->mtu;
    burst->flow = qp->verbs->ibv.qp_num;
    burst->is_inline = false;
}

/* The room in the link for a burst of the QP: whole packets, unless `wanted` bytes fit. */
static UTIL_INLINE int32_t roce_room(struct roce_sender sender, struct roce_qp *qp, uint32_t wanted)
{
    struct roce_peer *peer = qp->peer;
    int32_t room = sender.room(sender.channel);

    if (UTIL_LIKELY(room > 0 && ((uint32_t)room >= wanted || (uint32_t)room >= qp->mtu))) {
        peer->full_since = 0;
        return (uint32_t)room >= wanted ? (int32_t)wanted : room & -(int32_t)qp->mtu;
    }
    if (!peer->full_since)
        peer->full_since = engine_now(qp->engine);
    return ROCE_NO_ROOM;
}

/* Sends and counts a burst, for which the link has room. Returns false if its memory has gone. */
static UTIL_INLINE bool roce_emit(struct roce_sender sender, struct roce_qp *qp,
                                  const struct roce_burst *burst)
{
    uint32_t psns = roce_psns(burst->packet.payload_length, burst->mtu);
    uint32_t bytes = roce_wire_bytes(&burst->packet, psns, qp->peer->outer_bytes);

    if (UTIL_UNLIKELY(!sender.send(sender.channel, burst)))
        return false;
    qp->peer->bytes_sent += bytes;
    VERBS_COUNT(qp->verbs, tx_packets, psns);
    VERBS_COUNT(qp->verbs, tx_bytes, bytes);
    return true;
}

/* transport.c */

/* roce_transmit_by on the link to the QP's peer. If work is left, the QP queues with that peer. */
enum roce_progress roce_transmit(struct roce_qp *qp, bool scheduled);

/* peer.c */

void roce_peers_init(struct roce_device *roce);
/* As roce_peer_get, for one of the process's engines. */
struct roce_peer *roce_peer_find(struct roce_device *roce, const struct in6_addr *address,
                                 uint8_t prefix, uint8_t engine);
/* Lets the queued QPs of every peer send. Returns whether any of them did. */
bool roce_peers_resume(struct roce_device *roce);
void roce_set_peer(struct roce_qp *qp, struct roce_peer *peer);
/* Queues the QP with its peer: for its requests, and for its responses or ACK. */
void roce_queue_requester(struct roce_qp *qp);
void roce_queue_responder(struct roce_qp *qp);
/* Whether the link has been full for so long that datagrams should not wait in the send queue. */
bool roce_peer_is_stalled(const struct roce_peer *peer);
/* How many of `wanted` PSNs the window lets the QP send now: all, a worthwhile part, or none. */
uint32_t roce_window_allows(const struct roce_qp *qp, uint32_t wanted, bool divisible);
void roce_window_grow(struct roce_peer *peer, uint32_t acknowledged);
void roce_window_cut(struct roce_peer *peer, bool timeout);
void roce_note_round_trip(struct roce_peer *peer, uint64_t sample);
bool roce_peer_has_shown_loss(const struct roce_peer *peer);

/* Brings the QP's part of the window up to date. */
static inline void roce_recharge(struct roce_qp *qp)
{
    struct roce_requester *requester = &qp->requester;
    uint32_t charge = requester->probing ? 0 : (requester->psn - requester->unacked_psn) * qp->mtu;

    qp->peer->in_flight += charge - requester->charged;
    requester->charged = charge;
}

/* move.c: as in struct verbs_transport */

void roce_move(struct verbs_qp *verbs);
void roce_lanes_moved(struct verbs_device *device);

/* requester.c */

/* Starts afresh with the requests that are not complete, at `psn`. */
void roce_requester_reset(struct roce_qp *qp, uint32_t psn);
/* A UD QP's channel is not used, since each of its requests has its own. */
enum roce_progress roce_send_requests(roce_room_op *room, roce_send_op *send,
                                      struct roce_channel *channel, struct roce_qp *qp);

/* completer.c */

void roce_take_response(struct roce_qp *qp, struct roce_arrival *arrival);
/* Completes what is acknowledged before `psn`. False if an unanswered Read or atomic is first. */
bool roce_acknowledge(struct roce_qp *qp, uint32_t psn);

/* retry.c */

void roce_retry_init(struct roce_qp *qp);
/* Starts the wait for an answer, unless it is running or nothing is outstanding. */
void roce_retry_start(struct roce_qp *qp);
/* What was to follow a burst that asked for no ACK could not be sent after all. */
void roce_retry_soon(struct roce_qp *qp);
/* The QP had nothing in flight while it queued, and has now sent. That wait is no timeout. */
void roce_retry_dequeued(struct roce_qp *qp, bool first_try);
/* Packets were lost: goes back to the oldest that is not acknowledged. */
void roce_retry_after_loss(struct roce_qp *qp);
void roce_retry_after_rnr(struct roce_qp *qp, uint8_t timer_code);

/* silence.c */

/* Has the peer send an ACK, with no other effect. Returns false if the link cannot. */
bool roce_elicit_ack(struct roce_qp *qp) UTIL_COLD;
/* A try has run out, and the next is about to begin. */
void roce_plan_probe(struct roce_qp *qp, uint64_t try_lasts) UTIL_COLD;
/* Call it once probe_time has come. */
void roce_probe_size(struct roce_qp *qp) UTIL_COLD;
/* Fails the oldest request, whose last try has run out. */
void roce_give_up(struct roce_qp *qp, enum roce_silence silence) UTIL_COLD;

/* responder.c */

void roce_take_request(struct roce_qp *qp, struct roce_arrival *arrival);
/* The next acknowledgement is this RNR or sequence NAK. */
void roce_owe_nak(struct roce_qp *qp, uint8_t syndrome);
/* Answers with a fatal NAK for the request at `psn`, and fails the QP. */
void roce_refuse(struct roce_qp *qp, enum verbs_refusal refusal, uint32_t psn);

/* stall.c. Arrivals come by value, so that the data path's own can stay in registers. */

/* The request at the ePSN waits, ahead of all others. Returns false for want of memory. */
bool roce_stall_begin(struct roce_qp *qp, struct roce_arrival arrival);
/* Takes a request that arrives during the wait. */
void roce_stall_add(struct roce_qp *qp, struct roce_arrival arrival);
/* Ends the wait, and runs requests until one has to wait again. */
void roce_stall_run(struct roce_qp *qp);
void roce_stall_clear(struct roce_qp *qp);
/* The transport's `resume`, in receive.c. */
void roce_resume(struct verbs_qp *verbs);

/* responses.c */

int roce_resources_size(struct roce_qp *qp, uint32_t depth);
/* A resource for a new Read or atomic, or NULL if all are still being answered. */
struct roce_resource *roce_resource_take(struct roce_qp *qp);
/* Whether a request looks like the next part of a long Read: see ROCE_READ_PART. */
bool roce_continues_read(const struct roce_qp *qp, const struct verbena_ib *request);
/* Whether the peer's request is one more than max_dest_rd_atomic lets it have under way. */
bool roce_exceeds_depth(const struct roce_qp *qp, const struct verbena_ib *request);
/* Whether the last request that awaits its response is an atomic. */
bool roce_last_resource_is_atomic(const struct roce_qp *qp);
void roce_respond_again(struct roce_qp *qp, enum verbena_kind kind, uint32_t psn);
enum roce_progress roce_send_responses(struct roce_qp *qp);
/* Sends the responder's syndrome, for its ePSN, at once. Returns false if the link has no room. */
bool roce_send_ack(struct roce_qp *qp);
/* Sends the acknowledgement that is owed, if no response has to go first. */
enum roce_progress roce_send_owed_ack(roce_room_op *room, roce_send_op *send,
                                      struct roce_channel *channel, struct roce_qp *qp);
/* Delays the owed ACK until the program replies, if it is likely to. Returns whether it did. */
bool roce_defer_ack(struct roce_qp *qp);
void roce_responder_reset(struct roce_qp *qp);
/* The QP stops answering: sends the ACK or NAK that it owes, and repeats it if it may get lost. */
void roce_send_final_ack(struct roce_qp *qp);

static inline bool roce_responses_pending(const struct roce_qp *qp)
{
    return qp->responder.first_pending != qp->responder.resource_count;
}

/* congestion.c */

/* Answers an arrival that is marked CE, unless the QP has just done so. `source_qp` is UD's. */
void roce_notify_congestion(struct roce_qp *qp, const struct verbena_route *route,
                            uint32_t source_qp) UTIL_COLD;

/* datagram.c */

void roce_take_datagram(struct roce_qp *qp, const struct roce_arrival *arrival);

/* receive.c */

/* Makes the arrival begin `psns` PSNs later, for a burst whose start is a duplicate. */
void roce_trim(struct roce_arrival *arrival, uint32_t psns, uint32_t mtu);

/* Whether the payload is what the opcode and the number of PSNs call for at this MTU. */
static inline bool roce_length_fits(const struct roce_arrival *arrival, uint32_t mtu)
{
    uint32_t length = arrival->packet.payload_length;
    uint8_t flags = verbena_opcodes[arrival->packet.opcode].flags;

    if (!(flags & VERBENA_PAYLOAD))
        return length == 0;
    if (!(flags & VERBENA_LAST))
        return length == arrival->psns * mtu;
    return roce_psns(length, mtu) == arrival->psns && (length || (flags & VERBENA_FIRST));
}
