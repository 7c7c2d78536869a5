/* What the files of the packet stage share. */
#pragma once

#include "device/roce/packet/packet.h"

/* batch.c */

/* The most packets of `length` bytes that a batch holds. */
uint32_t roce_batch_capacity(const struct packet_target *target, size_t length);

/*
 * The batch for up to `count` packets of `length` bytes: the last, if at least one may follow in
 * it, or else a new one, which counts once it has a packet.
 */
struct packet_batch *roce_batch_for(struct packet_stage *stage, const struct packet_target *target,
                                    size_t length, uint32_t count);

/* Adds packets that have been written at the batch's end. */
void roce_batch_add(struct packet_stage *stage, struct packet_batch *batch, uint32_t packets,
                    uint32_t bytes);

/* Adds the one packet that has been written there, and gives it its ICRC. */
void roce_batch_seal(struct packet_stage *stage, struct packet_batch *batch, size_t length);

/* doubt.c */

/* Keeps a copy of a packet of at most ROCE_MAX_PACKET bytes; or, with no room, settles it. */
void roce_doubt_add(struct packet_stage *stage, struct roce_arrival *arrival, const uint8_t *bytes,
                    size_t length, packet_receiver *receiver) UTIL_COLD;
/* Before a packet with that id is handed in: settles what its sender has left in doubt. */
void roce_doubts_follow(struct packet_stage *stage, const struct verbena_route *route,
                        uint16_t id) UTIL_COLD;
/* After a round of arrivals: settles all that cannot wait for their sender's next packet. */
void roce_doubts_review(struct packet_stage *stage) UTIL_COLD;
void roce_doubts_forget(struct packet_stage *stage);

/* fault.c */

void roce_faults_init(struct packet_stage *stage);

/* Does what the faults say to the packet in stage->unspoiled, which lacks only its ICRC: sends it
 * now, later or never. `sender` is its burst's flow. */
void roce_faults_apply(struct packet_stage *stage, struct packet_target target, uint32_t sender,
                       const struct verbena_ib *headers, size_t length);

/* icrc.c */

/* The ICRC that any one packet of `length` bytes should end with. */
uint32_t roce_packet_icrc(const struct verbena_route *route, uint16_t id, const uint8_t *packet,
                          size_t length);

/*
 * A train: packets that have a bare BTH and a full payload, and differ only in PSN and IPv4 id.
 * Long messages are little else, so trains are built and checked without parsing each header.
 */
struct packet_train {
    const struct verbena_route *route;
    const uint8_t *bth; /* the first packet's */
    uint16_t id;        /* likewise */
    uint32_t mtu, count;
};

/*
 * Writes the packets, with their payload from `from`. The ICRC is that of the copy, so it holds
 * even while the program changes the memory.
 */
void roce_train_build(struct packet_stage *stage, const struct packet_train *train, uint8_t *to,
                      const uint8_t *from);

/*
 * Checks up to `count` packets that lie at train->bth, and joins their payloads at `to`. Returns
 * how many belong to the train and have a good ICRC. One that asks for an ACK is the last.
 */
uint32_t roce_train_check(struct packet_stage *stage, const struct packet_train *train,
                          uint8_t *to);

/* receive.c */

void roce_packet_count_dropped(struct packet_stage *stage, const struct verbena_route *route,
                               size_t length) UTIL_COLD;
