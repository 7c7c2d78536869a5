/* What the parts of the tap share. */
#pragma once

#include <verbena/wire/route.h>

#include "device/capture/capture.h"

/* file.c */

/* Gathers one frame for the next flush. */
void capture_file_add(const void *headers, size_t header_length, const void *data, size_t length);
void capture_file_flush(void);

/* Whether these bytes stand near the end of the file. */
bool capture_file_recalls(const void *bytes, size_t length);

/* A mark is a lock on a byte far past the end of the file, which other processes can test for. */
void capture_file_mark(uint64_t key, bool on);
bool capture_file_marked(uint64_t key);

/* members.c: which senders belong to the run */

/* A number for one direction of a flow. */
uint64_t capture_flow(const struct verbena_route *route, uint8_t protocol);

/* Tells the run that we record this flow as its sender, or no longer do. */
void capture_claim(uint64_t flow);
void capture_unclaim(uint64_t flow);

/*
 * Whether the flow's sender records it. One that has just ended holds no claim, so it is known by
 * `evidence`: bytes that it would have recorded.
 */
bool capture_is_claimed(uint64_t flow, const void *evidence, size_t length);

/* The same for each datagram of a flow; it remembers the answer. */
bool capture_is_inside(uint64_t flow, const void *evidence, size_t length);

void capture_forget_members(void);

/* taps.c */

extern unsigned capture_tap_count;

void capture_taps_add(const void *headers, size_t header_length, const void *data, size_t length);
void capture_taps_flush(void);

/* capture.c */

/* Sets capture_active from its sources. */
void capture_update_active(void);
