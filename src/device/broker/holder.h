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
};

struct broker_survey broker_survey(const struct in6_addr *scope);

/* What is known of one local destination. Start with a zeroed one. */
struct broker_holder {
    uint64_t check_time; /* when to look again */
    bool allowed;
    bool foreign; /* another user held the port at the last look */
    bool was_own; /* the destination has been our own user's, so no other may stand in for it */
};

/*
 * For a sender that has the port on its own --address alone: whether packets may go to another
 * local address. They may unless another user holds the port there, with one exception: that
 * user's broker serves the address, as when two users talk with an --address each.
 */
bool broker_holder_allows(struct broker_holder *holder, const struct in6_addr *address,
                          uint64_t now);
