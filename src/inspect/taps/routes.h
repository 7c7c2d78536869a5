/* Which taps each flow passes, and in what order, as learnt from the packets that they share. */
#pragma once

#include "inspect/taps/taps.h"

#define INSPECT_LAG_SAMPLES 5

struct inspect_route_tap {
    /* The first and last packets that it shares with an earlier tap, as that one saw them. */
    struct inspect_observation first_shared, last_shared;
    uint64_t packets;
    uint64_t shares_with; /* the taps that have seen a packet that this one has */
    /* How long after the route's other taps it sees a packet. Only differences mean anything. */
    int64_t lag, lags[INSPECT_LAG_SAMPLES];
    uint64_t matches;
    /* The matcher's: the latest packets that this tap was the first to show. */
    uint64_t first_unmatched, last_unmatched;
    uint8_t tap;
    uint8_t hop_limit;
};

/* Of one flow, or of all from one host to another. */
struct inspect_route {
    struct inspect_route *hosts;   /* a flow's */
    struct inspect_route *reverse; /* of a route between hosts */
    struct inspect_route_tap *taps;
    uint8_t count;
    uint8_t sorted_for; /* so many more packets */
};

/* Returns NULL if there are too many. */
struct inspect_route *inspect_route_of(struct inspect_taps *taps, const struct inspect_event *event,
                                       uint64_t flow);
void inspect_routes_free(struct inspect_taps *taps);

/* NULL if the tap has not seen the route. It lasts until the next call of the others. */
struct inspect_route_tap *inspect_route_find(const struct inspect_route *route, uint8_t tap);

/* Counts the last of a packet's observations. The others are those that came before it. */
void inspect_route_see(struct inspect_route *route, const struct inspect_observation *at,
                       unsigned count);

/* Puts the transit's observations in order, and says which taps lack the packet. */
void inspect_route_judge(const struct inspect_taps *taps, struct inspect_route *route,
                         struct inspect_transit *transit);
