/*
 * The stage that every link of real packets passes. On the way out it slices bursts into packets,
 * applies --fault, adds the ICRC, gathers batches and captures them. On the way in it captures each
 * packet, checks its ICRC and parses it. It touches no socket.
 */
#pragma once

#include "device/crc/ipv4_id.h"
#include "device/roce/link.h"

enum {
    PACKET_MAX_BURST = 120 * 1024, /* two full batches, at any MTU from 1024 up */
    PACKET_DOUBTS = 16,            /* packets with a doubtful IPv4 id, each from another address */
    PACKET_MAX_BATCHES = 128,
    PACKET_BARE_OVERHEAD = VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE,
};

/* A source port. A link embeds it in whatever sends from that port. */
struct packet_source {
    uint16_t port; /* 0 while it is closed */
    bool batches;  /* a datagram may hold several packets */
};

/* Where a packet goes. The path has its ports. */
struct packet_target {
    struct packet_source *source;
    struct verbena_route path;
    uint8_t lane; /* of the destination QP. A batch is steered as one, so it keeps to one lane. */
};

/* A datagram that is cut into packets of one size, bar the last. Packet i gets the IPv4 id i. */
struct packet_batch {
    struct packet_target target;
    uint8_t *bytes;
    uint32_t length, segment_size, segments;
};

struct packet_stage;

/* What gets the good packets: roce_packets_deliver, except on a multicast socket. */
typedef void packet_receiver(struct packet_stage *stage, struct roce_arrival *arrival);

struct packet_stage {
    struct roce_device *roce;
    /* The link's: sends the batches, or copies those that have to wait. */
    void (*send)(struct packet_stage *stage, const struct packet_batch *batches, uint32_t count);

    /* batch.c */
    uint32_t staged_bytes, batch_count;
    struct packet_batch batches[PACKET_MAX_BATCHES];

    /* fault.c */
    struct util_list delayed;      /* in the order in which they will leave */
    struct held_packet *overtaken; /* waits for the next packet to pass it */
    size_t held_bytes;
    struct engine_timer delay_timer;

    /* receive.c */
    struct verbena_icrc_solver solver;
    struct ipv4_ids ids;
    uint32_t doubt_count;

    uint32_t sum_by_id[2][256]; /* icrc.c: what each byte of an IPv4 id adds to the headers' sum */

    /* doubt.c */
    struct packet_doubt {
        packet_receiver *receiver; /* NULL if the slot is free */
        struct verbena_route route;
        uint16_t id;
        bool followed, confirmed; /* by its sender's next packet */
        uint64_t held_until;      /* 0 unless that has been asked for */
        size_t length;
        uint8_t bytes[ROCE_MAX_PACKET];
    } doubts[PACKET_DOUBTS];

    uint8_t unspoiled[ROCE_MAX_PACKET];
    _Alignas(64) uint8_t joined[32 * 1024];
    _Alignas(64) uint8_t staged[256 * 1024];
};

/* The stage must be zeroed. */
void roce_packets_init(struct packet_stage *stage, struct roce_device *roce,
                       void (*send)(struct packet_stage *stage, const struct packet_batch *batches,
                                    uint32_t count));

/* Sending */

/* As `send` in struct roce_link. With no `source` the burst is counted as a send error. */
bool roce_packets_send(struct packet_stage *stage, struct packet_source *source,
                       const struct roce_burst *burst);

/* Hands the staged batches to the link: all, or only if they are worth a system call by now. */
void roce_packets_flush(struct packet_stage *stage);
void roce_packets_flush_if_large(struct packet_stage *stage);

/* Makes packet `index` of a batch a batch of its own, which changes its id and so its ICRC. */
struct packet_batch roce_batch_single_out(const struct packet_batch *batch, uint32_t index);

/* For exit: sends delayed packets at once, since waiting would let the program's threads run on. */
void roce_packets_release_delayed(struct packet_stage *stage);

/* In the child after fork: drops all that is staged, delayed or held. */
void roce_packets_forget(struct packet_stage *stage);

/* Receiving */

packet_receiver roce_packets_deliver;

/* Takes a datagram, made of packets of `segment_size` bytes unless that is 0. */
void roce_packets_receive(struct packet_stage *stage, const struct verbena_route *route,
                          const uint8_t *bytes, size_t length, size_t segment_size,
                          packet_receiver *receiver);

/* Ends a round of datagrams, with roce_receive_done. */
void roce_packets_receive_done(struct packet_stage *stage);
