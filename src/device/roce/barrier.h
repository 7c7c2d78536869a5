/*
 * Barriers between the devices of one host or cluster, whatever link carries their packets. A
 * device replies to a barrier request once it has read, and answered, all that reached it before.
 * So silence up to the reply means only that its process is stopped or starved, which no adapter
 * would be.
 */
#pragma once

#include "device/broker/client.h"
#include "device/roce/link.h"

/* What is known of whether one peer has read our packets. It starts zeroed. */
struct roce_barrier {
    uint64_t request_time, repeat_after, check_time;
    uint64_t passed_time;   /* it has read all that was sent before this */
    uint64_t absent_time;   /* it could not be asked then... */
    bool vacant;            /* ...since there is no such process */
    uint64_t overflow_time; /* when `drops` was last seen to change */
    uint32_t drops;
};

/* A device's end of them. */
struct roce_barriers {
    struct roce_device *roce;
    /* Reads and answers what has arrived on every link. */
    void (*catch_up)(struct roce_device *roce);
    struct roce_barrier *(*of_peer)(struct roce_peer *peer);

    /* The rest is barrier.c's. */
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

/* As judge_silence in struct roce_network. It sends requests as needed, and never blocks. */
enum roce_silence roce_barrier_judge(struct roce_barriers *barriers, struct roce_peer *peer,
                                     uint64_t began, uint64_t ended);
