/* What the parts of the tap share. */
#pragma once

#include <verbena/wire/route.h>

#include "common/util/endpoint.h"
#include "common/util/table.h"
#include "device/capture/capture.h"

enum {
    CAPTURE_MAX_TAPS = 16,
};

/* A capture file and the sniffers see all of a process's devices, so there is one of these. */
extern struct capture {
    bool recording;
    struct {
        int fd;      /* while recording */
        off_t whole; /* a place where a record is known to end */
        bool shared; /* we are known to hold the in-use lock, which capture_prepare takes briefly */
        bool blocked; /* the last wait for the append lock ran out */
        size_t used;
        uint8_t *buffer;
    } file;
    struct util_table claimed, heard; /* by flow */
    unsigned tap_count;
    struct capture_tap {
        int socket, drops;
        ino_t inode;
    } taps[CAPTURE_MAX_TAPS];
    struct {
        size_t used;
        uint64_t frames;
        uint8_t bytes[CAPTURE_TAP_MESSAGE];
    } message; /* for the taps */
} capture;

/* file.c */

void capture_file_stop(void);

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

/* taps.c */

void capture_taps_close(void);
void capture_taps_add(const struct verbena_route *route, const void *headers, size_t header_length,
                      const void *data, size_t length);
void capture_taps_flush(void);

/* capture.c */

/* Sets capture_active from its sources. */
void capture_update_active(void);
