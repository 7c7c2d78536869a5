/*
 * The private interface between Verbena's device and the rules of `check`, which are two libraries
 * in one process: the device tells what only it knows, and answers questions.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

/* The one symbol through which the device is found. Its number changes with this file. */
#define NOTICE_DEVICE verbena_private_device_2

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
    /* The calling thread has made a fault that ends the process. It is in the signal's handler. */
    NOTICE_CRASH,
    NOTICE_KINDS
};

struct notice {
    enum notice_kind kind;
    /* What it concerns, or NULL. They are alive during the call. */
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    /* A send request of `qp`, numbered from 0 as they are accepted, through resets too. */
    bool has_request;
    uint32_t request;
    uint64_t address, length;
    uint32_t rkey;    /* that the peer used */
    bool in_call;     /* the mistake is in the verb that the calling thread is in */
    const char *text; /* what happened, with the values; valid during the call */
};

enum notice_touch {
    NOTICE_READS,  /* a send's buffer */
    NOTICE_PLACES, /* the data of a receive, a Read or an atomic */
    NOTICE_PEER_READS,
    NOTICE_PEER_WRITES, /* by a Write or an atomic */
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
     * The worst device is about to use these bytes of the program. It places data, with rare
     * exceptions, inside the poll that gives its completion, and `qp` is then NULL.
     */
    void (*touching)(struct ibv_qp *qp, const void *address, size_t length, enum notice_touch how);
    /* Valgrind would report the device's tries of whether a buffer can be written. */
    bool under_valgrind;
};

struct notice_cq {
    uint32_t completions; /* that wait to be polled */
    bool armed;
    /* Its last event came only because it was armed while not empty, as on NVIDIA's adapters. */
    bool late_event;
};

/* Call these only once a context is open. They change nothing that a program sees. */
struct notice_device {
    /* The listener must last as long as the process. */
    void (*listen)(const struct notice_listener *listener);
    /* Whether it is the worst legal device. If not, there is no `touching`. */
    bool (*is_worst)(void);
    struct notice_cq (*cq)(struct ibv_cq *cq); /* It takes the device's lock. */
    /* Once a region exists: a memcpy that takes no lock, and returns false in place of a fault. */
    bool (*read)(void *to, const void *from, size_t length);
};

/* Verbena's device, or NULL if it is not preloaded. */
const struct notice_device *notice_find_device(void);
