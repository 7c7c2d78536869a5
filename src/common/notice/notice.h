/*
 * The private interface between Verbena's device and the rules of `check`, which are two libraries
 * in one process: the device tells what only it knows, and answers questions.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

/* The one symbol through which the device is found. Its number changes with this file. */
#define NOTICE_DEVICE verbena_private_device_1

enum notice_kind {
    /* The peer of `qp` has more Reads and atomics under way than its max_dest_rd_atomic. */
    NOTICE_READ_DEPTH,
    /* On iWARP, the peer says the same of `qp`. */
    NOTICE_TOO_MANY_READS,
    /* The ends of the connection of `qp` disagree on MTU, PSN or GID. */
    NOTICE_PATH_MISMATCH,
    /* The program sets a path_mtu above the port's. */
    NOTICE_MTU_ABOVE_PORT,
    /* A message of `qp` found no receive at its peer, and may not be sent again. */
    NOTICE_PEER_HAS_NO_RECEIVE,
    /* On iWARP, a message for `qp` found no receive. */
    NOTICE_NO_RECEIVE,
    /* On UC or UD, a message for `qp` was dropped for want of a receive. */
    NOTICE_DROPPED,
    /* The peer of `qp` used `length` bytes of `mr` at our `address`, which have gone. `text`: how.
     */
    NOTICE_STALE_REGION,
    /* The lkey of `mr` was used as an rkey by the peer of `qp`, or its rkey as an lkey by `qp`. */
    NOTICE_SWAPPED_KEY,
    /* `cq` is full with `length` completions, and `qp` had one more. */
    NOTICE_CQ_OVERRUN,
    /* Any other mistake of those that docs/accommodations.md lists as forgiven. */
    NOTICE_FORGIVEN,
    NOTICE_KINDS
};

struct notice {
    enum notice_kind kind;
    /* What it concerns, or NULL. They are alive during the call. */
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    /* A send request of `qp`, numbered as in notice_send_queue. */
    bool has_request;
    uint32_t request;
    uint64_t address, length;
    uint32_t rkey;    /* that the peer used */
    bool in_call;     /* the mistake is in the verb that the calling thread is in */
    const char *text; /* what happened, with the values; valid during the call */
};

/*
 * The device calls these from its own threads and from inside any verb, with its locks held. So
 * they must not call the device, block, or take a lock that is ever held across a call to the
 * device. The same goes for wrappers of free and munmap, which the device calls likewise.
 */
struct notice_listener {
    /* A peer can cause a notice again and again. A QP gives each kind only a few times. */
    void (*notice)(const struct notice *notice);
    /*
     * May be NULL. The worst device is about to read or write these bytes of the program. For a
     * receive or a Read that is, with rare exceptions, inside the poll that gives its completion.
     */
    void (*touching)(const void *address, size_t length);
};

/* A QP's send requests are numbered from 0 as they are accepted, through resets too. It wraps. */
struct notice_send_queue {
    uint32_t posted;
    uint32_t started; /* the device has begun to read the buffers of those before this one */
    uint32_t done;    /* and has finished with those before this one */
};

struct notice_cq {
    uint32_t completions; /* that wait to be polled */
    bool armed, solicited_only;
    /* Its last event came only because it was armed while not empty, as on NVIDIA's adapters. */
    bool late_event;
};

/* Call these only once a context is open. They take the device's lock, and change nothing. */
struct notice_device {
    /* The listener must last as long as the process. */
    void (*listen)(const struct notice_listener *listener);
    /* Whether it is the worst legal device. If not, there is no `touching` and no `peer_wrote`. */
    bool (*is_worst)(void);
    struct notice_send_queue (*send_queue)(struct ibv_qp *qp);
    struct notice_cq (*cq)(struct ibv_cq *cq);
    /*
     * Whether a peer's Write or atomic has touched these bytes through a region that still exists.
     * A region is tracked in 32768 parts, so in a larger one their neighbours count too. The cost
     * grows with the number of regions.
     */
    bool (*peer_wrote)(const void *address, size_t length);
};

/* Verbena's device, or NULL if it is not preloaded. */
const struct notice_device *notice_find_device(void);
