/*
 * The line between the RoCE protocol and what carries it. The protocol touches no socket, and knows
 * the time only from the engine. A network is UDP together with the rings, or a simulation.
 */
#pragma once

#include <verbena/wire.h>

#include "common/counters/counters.h"
#include "common/util/endpoint.h"
#include "device/broker/holder.h"
#include "device/verbs/transport.h"

enum {
    ROCE_MAX_MTU = 4096,
    ROCE_MAX_PACKET = VERBENA_IB_HEADERS_MAX + ROCE_MAX_MTU + VERBENA_ICRC_SIZE,
    ROCE_NO_ROOM = -1,
    ROCE_LANES = 8,
};

struct ring_writer;
struct roce_qp;

/* QPs that wait for a turn at sending. */
struct roce_queue {
    struct util_list qps;
    uint32_t turn_used; /* the bytes that the first has sent */
};

/* What is known of whether a peer on this host has read our packets: see barrier.h. */
struct roce_barrier {
    uint64_t request_time, repeat_after, look_time;
    uint64_t passed_time;   /* it has read all that was sent before this */
    uint64_t absent_time;   /* it could not be asked then... */
    bool vacant;            /* ...since there is no such process */
    uint64_t overflow_time; /* when `drops` was last seen to change */
    uint32_t drops;
};

/* Why a try has had no answer, as far as the network can tell. */
enum roce_silence {
    ROCE_UNANSWERED, /* the peer's device has had its chance, or nothing is known */
    ROCE_UNREAD,     /* it may not have read the packets yet: ask again later */
    ROCE_OVERFLOWED, /* a socket of this host had no room for a packet meanwhile */
    ROCE_PEER_GONE,  /* no process has the peer's QP numbers */
};

/* One destination: an address and, for Verbena's own QP numbers, a process there. */
struct roce_peer {
    struct in6_addr address;
    uint8_t prefix;      /* the top byte of its QP numbers */
    uint8_t outer_bytes; /* roce_outer_bytes of the address */
    bool local;
    enum counters_link link; /* the one that `room` last chose */

    /* The protocol's. Sizes count each PSN as a full packet. */
    uint32_t window, in_flight;
    uint64_t round_trip, round_trip_spread;
    uint64_t heard_time, loss_time, cut_time, full_since; /* 0 for never */
    uint32_t users;
    struct roce_queue waiters, repliers; /* with requests, and with replies */
    struct util_list busy_node, node;
    struct roce_peer *same_hash;

    /* The network's. */
    struct ring_writer *ring;
    uint64_t ring_retry_time;
    uint8_t ring_refusals; /* in a row */
    struct roce_barrier barrier;
    struct broker_holder holder; /* of a local peer's port */
    uint64_t udp_time;           /* when it was last sent a packet */
    uint16_t lanes[ROCE_LANES];  /* 1 + the index of a sending socket, or 0 */
};

/*
 * One set of headers and a payload that covers one or more PSNs, in units of `mtu`. The opcode
 * describes the burst as a whole: it is an Only if the burst is all of its message.
 */
struct roce_burst {
    struct verbena_ib packet;
    const struct verbs_iov *data; /* packet.payload_length bytes; unused if that is 0 */
    const struct verbena_route *path;
    uint32_t mtu;
    uint32_t flow; /* the sending QP: its bursts must stay in order */
};

struct roce_network {
    /* Called for the first QP, and after the last. `open` gives the top byte of our QP numbers. */
    int (*open)(uint8_t *prefix);
    void (*close)(void);
    /*
     * The most payload that the next burst may have; 0 if only an ACK or NAK may go; or
     * ROCE_NO_ROOM. Call it before each send.
     */
    int32_t (*room)(struct roce_peer *peer);
    /* Copies the burst. Returns false if its memory has gone. */
    bool (*send)(struct roce_peer *peer, const struct roce_burst *burst);
    /* Sends what has gathered. Every hold of the lock that sends anything ends with it. */
    void (*flush)(void);

    /* The rest may be NULL. */
    /* Sends what it can of a QP's usual small messages by a shorter way: see express.h. */
    void (*express)(struct roce_qp *rq, bool may_request);
    /* Judges a try that lasted from `began` to `ended`. Call it from a timer. */
    enum roce_silence (*judge_silence)(struct roce_peer *peer, uint64_t began, uint64_t ended);
    /*
     * For a UC or UD burst after `room` has had none for long: the most payload that `send` will
     * keep until the peer reads again, or ROCE_NO_ROOM.
     */
    int32_t (*backlog_room)(struct roce_peer *peer);
    /* A burst to the peer is likely in a moment. */
    void (*expect_send)(struct roce_peer *peer);
    /* The thread is about to sleep while the peer has no room: wake it when there may be. */
    void (*await_room)(struct roce_peer *peer);
    /*
     * Records the ACK for all that the QP has executed, to be sent if the process ends, and returns
     * whether it surely will be. The record lasts until it is erased.
     */
    bool (*record_final_ack)(struct roce_qp *rq);
    void (*erase_final_ack)(struct roce_qp *rq);
    void (*drop_peer)(struct roce_peer *peer);
    int (*join)(struct verbs_qp *qp, const struct in6_addr *group);
    void (*leave)(struct verbs_qp *qp, const struct in6_addr *group);
};

extern const struct roce_network *roce_network;

/* How much a process of this host can take before its socket overflows. The network sets it. */
extern uint32_t roce_local_capacity;

/* A burst that has arrived whole and unharmed. Its headers and payload are still untrusted. */
struct roce_arrival {
    struct verbena_ib packet;
    const struct verbena_route *route;
    uint32_t psns;
    uint16_t ipv4_id;
};

/* Hands in an arrival for its own QP, or for one that is attached to a group. It may change it. */
void roce_receive(struct roce_arrival *arrival);
void roce_receive_for(struct verbs_qp *qp, struct roce_arrival *arrival);

/*
 * For an arrival that may be damaged: has it sent again and returns true, or returns false if its
 * QP is one for which nothing is resent.
 */
bool roce_ask_again(const struct roce_arrival *arrival);

/* Ends a round of arrivals: sends the answers, and whatever the acknowledgements made room for. */
void roce_receive_done(void);

/* The process is exiting: every QP sends what it still owes. */
void roce_say_farewells(void);

/* Peers, for the network */

extern struct util_list roce_peers;

/* Finds or makes the peer, or returns NULL. One without users lasts only until the next call. */
struct roce_peer *roce_peer_get(const struct in6_addr *address, uint32_t qp_number);

/* Drops the peers that have no users; after fork, all of them, in silence. */
void roce_peers_prune(void);
void roce_peers_forget(void);

/* Gives the waiting QPs of every peer a turn. Returns whether any of them sent. */
bool roce_peers_resume(void);

/* Packets */

static inline uint32_t roce_psns(uint32_t length, uint32_t mtu)
{
    return length ? ((length - 1) >> __builtin_ctz(mtu)) + 1 : 1;
}

/* The opcode for a part of a Send, Write or Read response, given the opcode of the whole. */
uint8_t roce_part_opcode(uint8_t whole, bool first, bool last);

/* The headers of `psns` PSNs of a burst, from the one at `index`. The payload is the caller's. */
void roce_slice(const struct roce_burst *burst, uint32_t index, uint32_t psns,
                struct verbena_ib *part);

/* What an Ethernet packet has before its BTH, and its ICRC. */
static inline uint32_t roce_outer_bytes(const struct in6_addr *address)
{
    return 14 + (util_address_is_ipv4(address) ? 20 : 40) + 8 + VERBENA_ICRC_SIZE;
}

/* What the packets of a burst come to on an Ethernet, from its header to the ICRC. */
static inline uint64_t roce_wire_bytes(const struct verbena_ib *packet, uint32_t psns,
                                       const struct in6_addr *address)
{
    uint32_t headers = UTIL_MAX(verbena_opcodes[packet->opcode].header_length, VERBENA_BTH_SIZE);

    return (uint64_t)psns * (roce_outer_bytes(address) + VERBENA_BTH_SIZE) + headers -
           VERBENA_BTH_SIZE + packet->payload_length + verbena_ib_pad(packet->payload_length);
}
