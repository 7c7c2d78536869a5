/*
 * Who would get what is sent to port 4791 of a local address, and which brokers there are. Both
 * come from /proc. The calls leave errno alone and are not cancellation points.
 */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

struct broker_survey {
    bool own, others; /* whose brokers serve the scope */
    uint64_t label;   /* in the names of our own */
    int error;        /* the survey is incomplete */
};

struct broker_survey broker_survey(const struct in6_addr *scope);

enum {
    BROKER_MAX_HOLDERS = 1024
};

/* The addresses on which the port is held, read once for all destinations. It starts zeroed. */
struct broker_holders {
    uint64_t read_time;
    int error;
    bool uid_is_shared; /* ours stands for every user that the namespace does not map */
    unsigned count;
    struct broker_binding {
        struct in6_addr address;
        bool other_uid, surveyed;
        struct broker_survey survey;
    } bindings[BROKER_MAX_HOLDERS];
};

/* Reads them afresh. Returns 0 or a negative errno. */
int broker_holders_read(struct broker_holders *holders);

/* What is known of one destination. Start with a zeroed one. */
struct broker_holder {
    uint64_t check_time; /* when to look again */
    int verdict;
    bool foreign; /* another user held the port at the last look */
    bool was_own; /* the destination has been our own user's, so no other may stand in for it */
};

/*
 * For a sender that has the port on its own --address alone: whether packets may go to another
 * address. They may unless another user holds the port there, with one exception: that user's
 * broker serves the address, as when two users talk with an --address each. `local` says that the
 * address is known to be this host's; one that is not may still be, through a local route.
 *
 * Returns 0, -EACCES, or another negative errno if it cannot be known.
 */
int broker_holder_check(struct broker_holders *holders, struct broker_holder *holder,
                        const struct in6_addr *address, bool local, uint64_t now);
