/*
 * A batch is a datagram that the kernel cuts into packets of one size, bar the last. It gives
 * packet i the IPv4 id i. slice.c fills batches, and send.c keeps and sends them.
 */
#pragma once

#include "device/roce/udp/udp.h"

struct udp_batch {
    struct udp_target target;
    struct verbena_route route;
    uint8_t *bytes;
    uint32_t length, segment_size, segments;
};

/* The most packets of `length` bytes that a batch holds. */
uint32_t roce_udp_segments(const struct udp_target *target, size_t length);

/* Makes sure of room for one more batch and so many bytes. Call it before the next two. */
void roce_udp_make_space(size_t bytes);

/* The last batch, if a packet of `length` bytes may follow in it; else NULL. */
struct udp_batch *roce_udp_open_batch(const struct udp_target *target, size_t length);

/* Starts a batch. It counts once it has a packet. */
struct udp_batch *roce_udp_new_batch(const struct udp_target *target, size_t length);

/* Adds packets that have been written at the batch's end. */
void roce_udp_add(struct udp_batch *batch, uint32_t packets, uint32_t bytes);

/* Hands one batch to the kernel, or counts it as lost. Returns false if its socket is full. */
bool roce_udp_send_batch(const struct udp_batch *batch);

/* backlog.c */

/* Keeps a copy of a batch until its socket has room. */
void roce_udp_backlog_add(const struct udp_batch *batch);
void roce_udp_backlog_forget(void);
