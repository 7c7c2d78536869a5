/*
 * The line between the RoCE protocol and what carries it. The protocol touches no socket, and knows
 * the time only from its engine. A network gives it a link to each peer, and hands in what arrives.
 */
#pragma once

#include <verbena/wire.h>

#include "common/counters/counters.h"
#include "common/util/endpoint.h"
#include "device/verbs/transport.h"

enum {
    ROCE_MIN_MTU = 256,
    ROCE_MAX_MTU = 4096,
    ROCE_MAX_PACKET = VERBENA_IB_HEADERS_MAX + ROCE_MAX_MTU + VERBENA_ICRC_SIZE,
    ROCE_NO_ROOM = -1,
};

struct roce_qp;

/*
 * One set of headers and a payload that covers one or more PSNs, in units of `mtu`. The opcode
 * describes the burst as a whole: it is an Only if the burst is all of its message.
 */
struct roce_burst {
    struct verbena_ib packet;
    const struct verbs_iov *data; /* packet.payload_length bytes; unused if that is 0 */
    const struct verbena_route *path;
    uint32_t mtu;
    uint32_t flow;  /* the sending QP: its bursts must stay in order */
    bool is_inline; /* the data is one piece of the device's own memory, which cannot fault */
};

/* A burst that has arrived whole and undamaged. Its headers and payload are still untrusted. */
struct roce_arrival {
    struct verbena_ib packet;
    const struct verbena_route *route;
    uint32_t psns;
    uint16_t ipv4_id;
};

/* Why a QP has stopped sending. */
enum roce_progress {
    ROCE_DONE,    /* there is nothing more to send for now */
    ROCE_BLOCKED, /* by the window or the link */
    ROCE_YIELDED, /* its quantum is used up */
};

/* A link's way to one peer. The link embeds it in its own state. */
struct roce_channel {
    const struct roce_link *link;
};

typedef int32_t roce_room_op(struct roce_channel *channel);
typedef bool roce_send_op(struct roce_channel *channel, const struct roce_burst *burst);

struct roce_link {
    uint8_t shown_as;  /* enum counters_link */
    bool lossless;     /* so silence is no sign of loss, and the round trip need not be known */
    bool needs_window; /* `room` does not tell when the receiver is full */
    bool ack_last;     /* an ACK shares a batch with requests only if it follows them */

    /* NULL, or a call of roce_transmit_by that the compiler specialises for this link. */
    enum roce_progress (*transmit)(struct roce_channel *channel, struct roce_qp *qp,
                                   bool scheduled);
    /*
     * The most payload that the next burst may have; 0 if only an ACK or NAK may go; or
     * ROCE_NO_ROOM. Call it before each send.
     */
    roce_room_op *room;
    /* Copies the burst. Returns false if its memory has gone. */
    roce_send_op *send;

    /* The rest may be NULL. */
    /*
     * For a UC or UD burst after `room` has had none for long: the most payload that `send` will
     * keep until the peer reads again, or ROCE_NO_ROOM.
     */
    int32_t (*backlog_room)(struct roce_channel *channel);
    /* A burst is likely in a moment. */
    void (*expect_send)(struct roce_channel *channel);
    /* The thread is about to sleep while there is no room: wake it when there may be. */
    void (*await_room)(struct roce_channel *channel);
};

/* QPs that wait to send, in round-robin order. */
struct roce_queue {
    struct util_list qps;
    uint32_t quantum_used; /* the bytes that the first has sent */
};

/*
 * One destination: an address and, for Verbena's own QP numbers, a process there and one of its
 * engines. The network embeds it at the start of its own state, and may read the first group.
 */
struct roce_peer {
    struct roce_device *roce;
    struct in6_addr address;
    uint8_t prefix;       /* the top byte of its QP numbers */
    uint8_t engine;       /* 0 unless the process has said otherwise */
    bool local;           /* it is on this host */
    uint8_t cluster_host; /* if it is on another host of our cluster, which shares our CPUs */
    uint32_t users;       /* QPs */
    struct util_list node;
    /* The network sets these two. */
    bool has_final_acks;  /* it gets them however this process ends, so an ACK may be delayed */
    const char *obstacle; /* NULL, or what keeps this process from sending to it */

    const struct roce_link *link; /* the one that was last chosen */
    uint32_t outer_bytes;         /* roce_outer_bytes of the address */
    uint32_t window, in_flight;   /* these count each PSN as a full packet */
    uint32_t bytes_sent;          /* on the wire; it wraps, and meters the QPs' quanta */
    uint64_t round_trip, round_trip_spread;
    uint64_t heard_time, loss_time, cut_time, full_since; /* 0 for never */
    struct roce_queue requesters, responders;
    struct util_list busy_node;
    struct roce_peer *same_hash;
    uint8_t engines[VERBS_LANES]; /* in the peer for engine 0: the engine of each lane */
};

/* Why a try has had no answer, as far as the network can tell. */
enum roce_silence {
    ROCE_UNANSWERED, /* the peer's device has had its chance, or nothing is known */
    ROCE_UNREAD,     /* it may not have read the packets yet: ask again later */
    ROCE_OVERFLOWED, /* a socket of this host had no room for a packet meanwhile */
    ROCE_PEER_GONE,  /* no process has the peer's QP numbers */
};

struct roce_network {
    size_t peer_size; /* of the struct that starts with a roce_peer */

    /* Called for the first QP, and after the last. `open` gives the top byte of our QP numbers. */
    int (*open)(struct roce_device *roce, uint8_t *prefix);
    void (*close)(struct roce_device *roce);
    /* Sets up the rest of a zeroed peer, and its `local` and `link`. */
    void (*add_peer)(struct roce_peer *peer);
    /* The channel for the next bursts. It is valid until the protocol returns to the engine. */
    struct roce_channel *(*choose)(struct roce_peer *peer);
    /* Sends what the links have staged. Every hold of the lock that sends anything ends with it. */
    void (*flush)(struct roce_device *roce);

    /* The rest may be NULL. */
    /* As in struct verbs_transport. It is called only while the network is open. */
    void (*reconsider)(struct roce_device *roce);
    void (*drop_peer)(struct roce_peer *peer);
    /* The next five serve further engines, ours or a peer's. */
    /* As in struct verbs_transport. The first calls roce_device_add unless it has done so before.
     */
    int (*serve)(struct roce_device *root, struct engine *engine);
    bool (*may_spread)(struct roce_device *root);
    /* Whether there is a link for a peer to which one more ring cannot be made. */
    bool (*has_fallback)(struct roce_device *root);
    /*
     * QPs are changing peers: what `to` sends from now on must not overtake what `from` has sent.
     * While `serve` refuses, all of `from`'s QPs must be going. This may free any unused peer.
     */
    void (*reroute)(struct roce_device *from, struct roce_device *to);
    /* With every lock: takes the arrivals that an engine has had to leave unread. */
    void (*take_strays)(struct roce_device *root);
    /* A QP has been connected to the peer, which may be a new process. */
    void (*renew_peer)(struct roce_peer *peer);
    /* Judges a try that lasted from `began` to `ended`. Call it from a timer. */
    enum roce_silence (*judge_silence)(struct roce_peer *peer, uint64_t began, uint64_t ended);
    /*
     * A QP's final ACK covers all that it has executed, and is sent for it when the process ends.
     * The first sets `*handle` to a new record, or returns false. The second brings that up to
     * date, and returns whether it could. The last sets about making peer->has_final_acks true,
     * where it can be.
     */
    bool (*add_final_ack)(struct roce_device *roce, uint32_t *handle, const struct verbs_qp *qp,
                          uint8_t opcode);
    bool (*record_final_ack)(struct roce_device *roce, uint32_t handle, uint32_t psn, uint32_t msn);
    void (*erase_final_ack)(struct roce_device *roce, uint32_t handle);
    void (*share_final_acks)(struct roce_peer *peer);
    int (*join)(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group);
    void (*leave)(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group);
};

/*
 * The protocol's state for one device on one engine. The network embeds it, and may use the first
 * group.
 */
struct roce_device {
    struct verbs_device *device;
    struct engine *engine;
    struct roce_device *root, *sibling; /* as the engines have them */
    const struct roce_network *network;
    struct util_list peers;
    uint32_t local_capacity; /* what a process of this host takes before its socket overflows */
    uint64_t foreign_lanes;  /* those of the other engines */
    bool catching_up;        /* set in the root, with every lock, while any may hand in anything */
    bool open;               /* set in the root while the network is */

    struct util_list touched; /* QPs to which this round of arrivals may have given work */
    struct util_list busy;    /* peers for which QPs may be waiting */
    struct util_table peers_by_hash;
    uint32_t peer_count, prune_at;
    struct engine_poller poller;
    struct engine_timer strays;

    /* The rest counts in the root alone. */
    struct util_list qps;
    struct engine_timer linger;
    uint8_t prefix;
    uint32_t prefix_holds; /* besides those of the QPs */
};

static inline struct counters_set *roce_port_counters(const struct roce_device *roce)
{
    return verbs_port_counters(roce->device, roce->engine);
}

/* Declares `each`, for the device's state on every engine. */
#define roce_for_each(each, roce) \
    for (struct roce_device * (each) = (roce)->root; each; (each) = (each)->sibling)

/* The device's state on the engine with this index, or NULL. */
static inline struct roce_device *roce_on_engine(const struct roce_device *roce, unsigned index)
{
    roce_for_each (each, roce)
        if (each->engine->index == index)
            return each;
    return NULL;
}

/* What a network calls */

/* Becomes the state of a device whose transport is roce_transport. */
void roce_device_init(struct roce_device *roce, struct verbs_device *device,
                      const struct roce_network *network);

/* Becomes the same device's state on a further engine. */
void roce_device_add(struct roce_device *roce, struct roce_device *root, struct engine *engine);

/* In the child after fork: forgets the peers, in silence, and takes the network for closed. */
void roce_device_forget(struct roce_device *roce);

/* The process is exiting: every QP sends its final ACK. */
void roce_send_final_acks(struct roce_device *roce);

/* Finds or makes the peer, or returns NULL. One without users lasts only until the next call. */
struct roce_peer *roce_peer_get(struct roce_device *roce, const struct in6_addr *address,
                                uint32_t qp_number);

/* The peer's process has told the engine of each of its lanes. This may free any unused peer. */
void roce_peer_redirect(struct roce_peer *peer, const uint8_t engines[VERBS_LANES]);

/* Drops the peers that have no users. */
void roce_peers_prune(struct roce_device *roce);

/* What a link calls */

/* The lane of a packet's destination QP. */
static inline unsigned roce_lane_of(const uint8_t *bth)
{
    return verbs_lane_of((uint32_t)bth[6] << 8);
}

/*
 * Sends what the QP has to send. `scheduled` says that it has waited in its peer's queue. The
 * link's two operations are arguments, since only so can the compiler inline them from another
 * file.
 */
enum roce_progress roce_transmit_by(roce_room_op *room, roce_send_op *send,
                                    struct roce_channel *channel, struct roce_qp *qp,
                                    bool scheduled);

/*
 * A stray is an arrival for another engine's QP. The link must not hand it in, nor what has come
 * after it; it calls roce_note_stray, and the network's `take_strays` follows.
 */
static inline bool roce_is_stray(const struct roce_device *roce, const uint8_t *bth)
{
    return UTIL_UNLIKELY(roce->foreign_lanes) && (roce->foreign_lanes >> roce_lane_of(bth) & 1) &&
           !roce->root->catching_up;
}

static inline void roce_note_stray(struct roce_device *roce)
{
    engine_timer_set(roce->engine, &roce->strays, 0);
}

/* Hands in an arrival for its own QP, or for one that is attached to a group. It may change it. */
void roce_receive(struct roce_device *roce, struct roce_arrival *arrival);
void roce_receive_for(struct verbs_qp *qp, struct roce_arrival *arrival);

/*
 * The same for a burst that is not parsed yet. All the headers that its opcode calls for must be at
 * hand, in memory that the sender cannot change.
 */
void roce_receive_raw(struct roce_device *roce, const struct verbena_route *route,
                      const uint8_t *headers, const uint8_t *payload, uint32_t length,
                      uint32_t mtu);

/*
 * For an arrival that may be damaged: has it sent again and returns true, or returns false if it
 * is to be taken, since it would not come again.
 */
bool roce_ask_again(struct roce_device *roce, const struct roce_arrival *arrival);

/*
 * For the same, where a resend could harm its sender: has that send some other packet, whose IPv4
 * id may confirm the arrival's. Returns whether it did.
 */
bool roce_ask_for_next(struct roce_device *roce, const struct roce_arrival *arrival);

/*
 * Hands in the final ACK, for `psn`, that the process with `prefix` has left for a QP of ours. It
 * was no packet, so nothing counts it.
 */
void roce_receive_final_ack(struct roce_device *roce, const struct verbena_route *route,
                            uint8_t prefix, uint32_t qp_number, uint32_t psn);

/* Ends a round of arrivals: sends the responses, and whatever the ACKs have made room for. */
void roce_receive_done(struct roce_device *roce);

/* Packets */

/* Whether packets on the two have the same IP headers. */
static inline bool roce_same_path(const struct verbena_route *a, const struct verbena_route *b)
{
    return util_address_equal(&a->source, &b->source) &&
           util_address_equal(&a->destination, &b->destination) &&
           a->traffic_class == b->traffic_class && a->hop_limit == b->hop_limit;
}

static inline uint32_t roce_psns(uint32_t length, uint32_t mtu)
{
    return length <= ROCE_MIN_MTU ? 1 : ((length - 1) >> __builtin_ctz(mtu)) + 1;
}

/* The opcode for a part of a Send, Write or Read response, given the opcode of the whole. */
uint8_t roce_part_opcode(uint8_t whole, bool first, bool last);

/* The headers of `psns` PSNs of a burst, from the one at `index`. The payload is the caller's. */
void roce_slice(const struct roce_burst *burst, uint32_t index, uint32_t psns,
                struct verbena_ib *part);

/* What an Ethernet packet has before its BTH, and its ICRC. */
static inline uint32_t roce_outer_bytes(const struct in6_addr *address)
{
    return util_frame_overhead(address) + UTIL_UDP_HEADER_SIZE + VERBENA_ICRC_SIZE;
}

/* What the packets of a burst come to on an Ethernet, from its header to the ICRC. */
static inline uint32_t roce_wire_bytes(const struct verbena_ib *packet, uint32_t psns,
                                       uint32_t outer_bytes)
{
    uint32_t headers = UTIL_MAX(verbena_opcodes[packet->opcode].header_length, VERBENA_BTH_SIZE);

    return psns * (outer_bytes + VERBENA_BTH_SIZE) + headers - VERBENA_BTH_SIZE +
           (uint32_t)util_align(packet->payload_length, 4);
}
