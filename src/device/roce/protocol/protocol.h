/*
 * The state of a RoCE QP, and what the protocol's files share. PSNs run freely in 32 bits here, and
 * are cut to 24 on the wire.
 */
#pragma once

#include "common/util/endpoint.h"
#include "device/roce/link.h"

/*
 * A long Read is asked for in parts of this size, so that the window covers its responses too. The
 * parts have fixed bounds, since a responder replays only within a request that it has seen.
 */
#define ROCE_READ_PART (128 * 1024U)

/* What one QP may send in one hold of the lock. */
#define ROCE_TURN (256 * 1024U)

/* The largest window. */
#define ROCE_WINDOW_MOST (1024 * 1024U)

/* The syndrome of our ACKs: the responder counts no credits. */
#define ROCE_PLAIN_ACK (VERBENA_AETH_ACK | VERBENA_AETH_NO_CREDITS)

struct roce_requester {
    /* The cursor: the next PSN to send, and the request that it belongs to. It can go back. */
    uint32_t psn, index;
    uint32_t acked;   /* the oldest PSN that is not acknowledged */
    uint32_t sent;    /* the first PSN that was never sent */
    uint32_t begun;   /* the requests before this one have their first PSN in wqe->first_psn */
    uint32_t fetches; /* Read and atomic requests between `acked` and the cursor */
    uint32_t charged; /* this QP's part of peer->in_flight */

    /* A request that failed locally, and waits for the earlier ones to complete. */
    enum ibv_wc_status failure;
    uint32_t failed_index;

    bool probing;    /* after a timeout: one packet at a time until the peer answers */
    bool short_read; /* the Read request at `acked` was first sent as a probe, for one packet */
    bool rewound;    /* the cursor went back, and nothing has been acknowledged since */
    bool unasked;    /* the last burst asked for no ACK, since another was to follow at once */
    bool timing;     /* the round trip of `timed_psn` is being measured */
    bool answered;   /* the peer has acknowledged something */
    bool
        psn_differs; /* before that, it answered that it expects `peer_epsn`, which we never sent */
    uint8_t timeouts, overflows, rnr_naks, backoff;
    uint32_t peer_epsn;
    uint32_t timed_psn;
    uint64_t timed_since;
    uint64_t waiting_since; /* 0 while nothing is outstanding */
    uint64_t resent_time;
    uint64_t paused_until; /* after an RNR NAK; else 0 */
    uint64_t grace_since;  /* or, if rnr_retry is 7, the time of the first RNR NAK */
    struct engine_timer timer;
};

/* A Read or an atomic, kept so that a duplicate request gets the same answer. */
struct roce_reply {
    uint32_t first_psn, psns;
    uint32_t from_psn, next_psn; /* the response starts at the first, and has come to the second */
    uint32_t rkey, length, msn, srq_number;
    uint64_t value; /* a Read's address, or an atomic's original */
    bool atomic, pending, answered;
    bool continues; /* it is a further part of the Read before it */
};

struct roce_responder {
    uint32_t expected, msn;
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

    struct roce_reply *replies; /* a ring of attr.max_dest_rd_atomic entries */
    uint32_t reply_slots, reply_count, first_pending;

    /* A peer that gets an answer to each message gets its ACK together with that answer. */
    bool answering, may_defer;
    uint16_t unacked_messages, prompt_acks, penalty;
    uint64_t deferred_time;
    struct engine_task deferred_ack;
};

struct roce_qp {
    struct verbs_qp *qp;
    struct roce_peer *peer; /* from RTR on; for UD, that of the request being sent */
    uint8_t service;        /* enum verbena_service */
    uint32_t mtu;
    uint32_t final_ack; /* the network's: which record is this QP's, or 0 */
    struct roce_requester requester;
    struct roce_responder responder;
    struct engine_task gathered; /* sends the requests that were held back for company */
    struct util_list waiting_node, replying_node, touched_node, node;
};

static inline struct roce_qp *roce_qp(const struct verbs_qp *qp)
{
    return qp->transport_state;
}

static inline bool roce_is_reliable(const struct roce_qp *rq)
{
    return rq->service == VERBENA_RC || rq->service == VERBENA_XRC;
}

static inline bool roce_may_send(const struct roce_qp *rq)
{
    return rq->qp->state == IBV_QPS_RTS || rq->qp->state == IBV_QPS_SQD;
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

static inline uint32_t roce_wqe_psns(const struct roce_qp *rq, const struct verbs_wqe *wqe)
{
    return verbs_wqe_is_local(wqe) ? 0 : roce_psns(wqe->length, rq->mtu);
}

/* How many bytes the request for a Read asks for from `offset` on. */
static inline uint32_t roce_read_part(const struct roce_qp *rq, const struct verbs_wqe *wqe,
                                      uint32_t offset)
{
    uint32_t most = rq->requester.short_read ? rq->mtu : ROCE_READ_PART - offset % ROCE_READ_PART;

    return UTIL_MIN(wqe->length - offset, most);
}

/* Copying this is faster than what compilers make of an initialiser that is mostly zeros. */
extern const struct verbena_ib roce_blank;

/* Starts a burst to the QP's connected peer. */
static inline void roce_burst_init(struct roce_burst *burst, const struct roce_qp *rq,
                                   uint8_t operation, uint32_t psn)
{
    burst->packet = roce_blank;
    burst->packet.opcode = rq->service | operation;
    burst->packet.dest_qp = rq->qp->attr.dest_qp_num;
    burst->packet.psn = psn & VERBENA_PSN_MASK;
    burst->path = &rq->qp->path;
    burst->mtu = rq->mtu;
    burst->flow = rq->qp->ibv.qp_num;
}

/* Sends and counts a burst, for which roce_room has found room. False if its memory has gone. */
static inline bool roce_emit(struct roce_qp *rq, const struct roce_burst *burst)
{
    uint32_t psns = roce_psns(burst->packet.payload_length, burst->mtu);

    if (UTIL_UNLIKELY(!roce_network->send(rq->peer, burst)))
        return false;
    rq->qp->counters->link = (uint8_t)rq->peer->link;
    VERBS_COUNT(rq->qp, tx_packets, psns);
    VERBS_COUNT(rq->qp, tx_bytes, roce_wire_bytes(&burst->packet, psns, &rq->peer->address));
    return true;
}

/* How a turn at sending ended. */
enum roce_turn {
    ROCE_DONE,    /* there is nothing more to send for now */
    ROCE_BLOCKED, /* by the window or the link */
    ROCE_YIELDED, /* the turn is used up */
};

/* transport.c */

/* Changes whenever a QP is modified, fails or goes. It is never 0. */
extern uint64_t roce_epoch;

/* Gives the QP a turn: replies, requests and the ACK. If more is left, it waits with its peer. */
enum roce_turn roce_transmit(struct roce_qp *rq, bool its_turn);

/* peer.c */

void roce_set_peer(struct roce_qp *rq, struct roce_peer *peer);
/* Queues the QP for a turn: for its requests, and for its replies or ACK. */
void roce_wait_with_peer(struct roce_qp *rq);
void roce_wait_to_reply(struct roce_qp *rq);
/* The room in the link for a burst of the QP: whole packets, unless `wanted` bytes fit. */
int32_t roce_room(struct roce_qp *rq, uint32_t wanted);
/* Whether the link has been full for so long that datagrams are better dropped than kept. */
bool roce_peer_is_stalled(const struct roce_peer *peer);
/* How many of `wanted` PSNs the window lets the QP send now: all, a worthwhile part, or none. */
uint32_t roce_window_allows(const struct roce_qp *rq, uint32_t wanted, bool divisible);
void roce_window_grow(struct roce_peer *peer, uint32_t acknowledged);
void roce_window_cut(struct roce_peer *peer, bool timeout);
void roce_note_round_trip(struct roce_peer *peer, uint64_t sample);
bool roce_peer_is_lossy(const struct roce_peer *peer);

/* Brings the QP's part of the window up to date. */
static inline void roce_recharge(struct roce_qp *rq)
{
    struct roce_requester *requester = &rq->requester;
    uint32_t charge = requester->probing ? 0 : (requester->psn - requester->acked) * rq->mtu;

    rq->peer->in_flight += charge - requester->charged;
    requester->charged = charge;
}

/* requester.c */

/* Starts afresh with the requests that are not complete, at `psn`. */
void roce_requester_reset(struct roce_qp *rq, uint32_t psn);
enum roce_turn roce_send_requests(struct roce_qp *rq);

/* completer.c */

void roce_take_response(struct roce_qp *rq, struct roce_arrival *arrival);
/* The same for a plain ACK, given its PSN as on the wire. */
void roce_take_ack(struct roce_qp *rq, uint32_t psn);
/* Completes what is acknowledged before `psn`. False if an unanswered fetch stands in the way. */
bool roce_acknowledge(struct roce_qp *rq, uint32_t psn);

/* retry.c */

void roce_retry_init(struct roce_qp *rq);
/* Starts the wait for an answer, unless it is running or nothing is outstanding. */
void roce_retry_start(struct roce_qp *rq);
/* What was to follow a burst that asked for no ACK could not be sent after all. */
void roce_retry_soon(struct roce_qp *rq);
/* The QP had nothing in flight while it queued, and has now sent. That wait is no timeout. */
void roce_retry_turn_has_come(struct roce_qp *rq, bool first_try);
/* Packets were lost: goes back to the oldest that is not acknowledged. */
void roce_retry_after_loss(struct roce_qp *rq);
void roce_retry_after_rnr(struct roce_qp *rq, uint8_t timer_code);

/* responder.c */

void roce_take_request(struct roce_qp *rq, struct roce_arrival *arrival);
/* Answers with a fatal NAK for the request at `psn`, and fails the QP. */
void roce_refuse(struct roce_qp *rq, enum verbs_refusal refusal, uint32_t psn);

/* Tells the engine of a Write that makes no completion. */
void roce_note_write(const struct verbs_qp *qp);

/* A reliable QP has executed a burst, which may be the `last` of its message. */
static inline void roce_note_executed(struct roce_responder *responder, bool last)
{
    responder->msn += last;
    responder->syndrome = ROCE_PLAIN_ACK;
    responder->nak_sent = false;
    responder->has_heard = responder->answering = true;
    responder->unacked_messages += last ? 1 : 2;
}

/* replies.c */

int roce_replies_size(struct roce_qp *rq, uint32_t depth);
/* A slot for a new Read or atomic, or NULL if all are still being answered. */
struct roce_reply *roce_reply_add(struct roce_qp *rq);
/* Whether a request looks like the next part of a long Read: see ROCE_READ_PART. */
bool roce_continues_read(const struct roce_qp *rq, const struct verbena_ib *request);
/* Whether the peer's request is one more than max_dest_rd_atomic lets it have under way. */
bool roce_exceeds_depth(const struct roce_qp *rq, const struct verbena_ib *request);
/* Whether the last request that awaits its reply is an atomic. */
bool roce_last_reply_is_atomic(const struct roce_qp *rq);
void roce_reply_again(struct roce_qp *rq, const struct verbena_ib *request, uint32_t psn);
enum roce_turn roce_send_replies(struct roce_qp *rq);
/* Sends an ACK or NAK for `psn` at once. Returns false if the link has no room. */
bool roce_send_ack(struct roce_qp *rq, uint8_t syndrome, uint32_t psn);
/* Sends the acknowledgement that is owed, if no reply has to go first. */
enum roce_turn roce_send_owed_ack(struct roce_qp *rq);
void roce_ack_is_sent(struct roce_qp *rq);
/* Holds the owed ACK back for the program's answer, if one is likely. Returns whether it did. */
bool roce_defer_ack(struct roce_qp *rq);
void roce_replies_init(struct roce_qp *rq);
/* The QP stops answering: sends what it owes, and repeats its last word where that may be lost. */
void roce_say_farewell(struct roce_qp *rq);

static inline bool roce_replies_pending(const struct roce_qp *rq)
{
    return rq->responder.first_pending != rq->responder.reply_count;
}

/* datagram.c */

void roce_take_datagram(struct roce_qp *rq, const struct roce_arrival *arrival);

/* receive.c */

/* Gives the QP a turn at the end of this round of arrivals. */
void roce_touch(struct roce_qp *rq);

/* Whether a switch has marked the packet CE. */
static inline bool roce_is_congested(const struct verbena_route *route)
{
    return (route->traffic_class & 3) == 3;
}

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
