/*
 * Barriers between the devices of one host or cluster, whatever link carries their packets. A
 * device replies to a barrier request once it has read, and answered, all that reached it before.
 * So silence up to the reply means only that its process is stopped or starved, which no adapter
 * would be.
 */
#pragma once

#include "common/util/unix.h"
#include "device/broker/client.h"
#include "device/roce/link.h"

/* What is known of whether one peer has read our packets. It starts zeroed, but for `process`. */
struct roce_barrier {
    uint64_t request_time, repeat_after, check_time;
    uint64_t passed_time;   /* it has read all that was sent before this */
    uint64_t absent_time;   /* it could not be asked then... */
    bool vacant;            /* ...since there is no such process */
    uint64_t overflow_time; /* when `drops` was last seen to change */
    uint32_t drops;
    uint64_t token; /* a secret in its requests, so that nobody else can reply */

    /* While a reply is awaited: */
    uint8_t verified; /* 0, or 1 + which of its possible names it has been seen to hold */
    int process;      /* a pidfd, or negative */
};

/* A device's end of them, for all its engines. But for roce_barrier_connect, it needs every lock.
 */
struct roce_barriers {
    struct roce_device *roce;
    /* Reads and answers what has arrived on every link. */
    void (*catch_up)(struct roce_device *roce);
    struct roce_barrier *(*of_peer)(struct roce_peer *peer);
    bool (*is_another_users)(struct roce_peer *peer);

    /* The rest is barrier.c's. */
    int listener; /* by a connection to it, others learn who we are. It may be -1. */
    struct util_unix_name name;
    const struct broker_lease *lease; /* NULL while it is closed */
    struct engine_watch watch;
    struct engine_timer catch_up_timer;
    uint64_t caught_up_time;
    unsigned cluster_host;    /* ours, or 0 */
    uint32_t inherited_drops; /* the UDP socket has had other holders */
};

/* Starts replying for the lease's prefix. Returns 0 or a negative errno. */
int roce_barriers_open(struct roce_barriers *barriers, const struct broker_lease *lease);

/* It serves after fork too. */
void roce_barriers_close(struct roce_barriers *barriers);

/* Connects to the listener of the peer's process, without blocking. Returns that, or -errno. */
int roce_barrier_connect(struct roce_barriers *barriers, struct roce_peer *peer);

/* Whether the last word on the peer is that it has no process. */
static inline bool roce_barrier_found_gone(const struct roce_barrier *barrier)
{
    return barrier->vacant && barrier->absent_time > barrier->passed_time;
}

void roce_barrier_forget_process(struct roce_barrier *barrier);

/* As judge_silence in struct roce_network. It sends requests as needed, and never blocks. */
enum roce_silence roce_barrier_judge(struct roce_barriers *barriers, struct roce_peer *peer,
                                     uint64_t began, uint64_t ended);
