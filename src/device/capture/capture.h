/*
 * The tap: recording what a run sends and receives. A run is the processes that share a file.
 * Unless it says otherwise, a function here needs the engine's lock, leaves errno alone and is not
 * a cancellation point.
 */
#pragma once

#include <netinet/in.h>
#include <verbena/wire/route.h>

#include "common/util/base.h"

/* The file */

/*
 * For the command, before it starts a program: creates the file, or empties an earlier capture
 * unless a running program is recording there. Returns NULL, or a phrase that says what is wrong.
 * It needs no lock.
 */
const char *capture_prepare(const char *path);

/*
 * Starts adding to the file, which is created if need be, in place of any other. Returns NULL or
 * such a phrase. A child after fork must call it again. It never waits, and may change errno.
 */
const char *capture_open(const char *path);

/* For the end of the process: flushes, and removes half a record that a killed process has left. */
void capture_finish(void);

/* In the child after fork, which may close descriptors that it does not know. */
void capture_forget(void);

/* RoCE */

/* Whether a file or a sniffer is listening. While it is, RoCE uses real packets. */
extern bool capture_active;

/*
 * One RoCEv2 packet, from the BTH to the ICRC. Call these only while capture_active. The first
 * needs a source port that no other process sends from; the second leaves out what the sender
 * recorded.
 */
void capture_sent(const struct verbena_route *route, uint16_t ipv4_id, const void *data,
                  size_t length);
void capture_received(const struct verbena_route *route, uint16_t ipv4_id, const void *data,
                      size_t length);

/* Writes out what has been gathered. Call it before the packets go to the kernel or the program. */
void capture_flush(void);

/* Sniffers */

enum {
    CAPTURE_TAP_VERSION = 2,
    CAPTURE_TAP_MESSAGE = 68 * 1024, /* holds the largest datagram */
};

/* What stands before each frame in a tap's message. */
struct capture_tap_frame {
    uint32_t length;
    uint32_t later_device; /* its process has several devices, and the first has no part in it */
    struct in6_addr source, destination;
};

/*
 * From now on RoCE's frames also go to `socket`, until a send there fails. A message holds whole
 * frames, each after a capture_tap_frame. The number of frames that find no room is added to
 * the eventfd `drops`. It takes over both descriptors, and ignores a socket that it has already.
 */
void capture_add_tap(int socket, int drops);

/* iWARP */

enum capture_origin {
    CAPTURE_UNKNOWN,
    CAPTURE_INSIDE, /* a process of the run, which records what it sends */
    CAPTURE_OUTSIDE,
};

/* A TCP connection, shown under made-up headers. A zeroed one records nothing. */
struct capture_stream {
    const struct verbena_route *route; /* of what we send */
    bool open, peer_ended;
    enum capture_origin peer;
    uint32_t sent, received; /* the next sequence numbers */
};

/* Call once the connection is up. The route must last. `active`: we connected. */
void capture_stream_open(struct capture_stream *stream, const struct verbena_route *route,
                         bool active);

/* Each call makes one segment, if it fits in one. The second leaves out what the sender records. */
void capture_stream_sent(struct capture_stream *stream, const void *data, size_t length);
void capture_stream_received(struct capture_stream *stream, const void *data, size_t length);

/* The peer's FIN or reset, and ours. These flush. */
void capture_stream_peer_closed(struct capture_stream *stream, bool reset);
void capture_stream_close(struct capture_stream *stream, bool reset);
