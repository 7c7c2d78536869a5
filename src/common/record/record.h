/*
 * A record is what a process shows of itself to readers: a sealed memfd with a fixed layout, which
 * only the process's own user and root can get, and nobody else can change. This is the writer's
 * side; finder.h has the reader's.
 *
 * The calls never block. They may change errno, and only record_create is a cancellation point.
 */
#pragma once

#include <sys/uio.h>

#include "common/util/unix.h"

/* A listening process's abstract socket: the kind's name, the id and the memfd's number. */
#define RECORD_SOCKET_PREFIX "verbena-%s-"

struct record_kind {
    const char *name; /* one word, such as "counters" */
    uint32_t magic, version;
    size_t size;
};

/* Every layout of every release starts with this. */
struct record_header {
    uint32_t magic, version;
    uint64_t id; /* random */
};

struct record_writer {
    const struct record_kind *kind;
    void *memory; /* or NULL */
    int memfd;
    int listener; /* or -1; when it is readable, call record_serve */
};

void record_init(struct record_writer *record);

/*
 * Makes the file, which is sparse, and maps it in place of the private pages at `memory`. Only the
 * `parts` of those are kept, and after a failure they are still there. Nobody sees it until it is
 * offered or listens. Returns 0 or a negative errno.
 */
int record_create(struct record_writer *record, const struct record_kind *kind, void *memory,
                  const struct iovec *parts, size_t count);

/* Lets record_find find it. Returns 0 or a negative errno. */
int record_listen(struct record_writer *record);

/* If it returns false the process is out of descriptors or memory; the listener stays readable. */
bool record_serve(const struct record_writer *record);

/* Brings it to a SOCK_SEQPACKET listener, whose owner calls record_receive. */
int record_offer(const struct record_writer *record, const struct util_unix_name *name);

/*
 * Ends the record; readers keep what it held. A child after fork must call it, so as not to write
 * into its parent's. `memory` stays mapped for those who still point into it, private and zeroed,
 * and is the caller's to unmap.
 */
void record_close(struct record_writer *record);
