/* A network for the RoCE protocol with no sockets and no real clock. A seed fixes all that it does.
 */
#pragma once

#include "device/roce/link.h"

/* Chances are in thousandths. */
struct simulation_weather {
    unsigned loss, duplication, reordering, corruption;
    unsigned slicing; /* of a burst being cut into single packets; otherwise into a few bursts */
    unsigned no_room;
    uint64_t latency;
};

struct simulation_totals {
    unsigned single, multiple; /* bursts delivered, by their number of PSNs */
    unsigned lost, duplicated, reordered, corrupted;
};

extern struct simulation_totals simulation_totals;

/* Sees each burst as it leaves, before the weather. Returning false loses it. It may be NULL. */
extern bool (*simulation_filter)(const struct verbena_ib *packet, uint32_t psns);

/* Makes the device use this network, and forgets whatever is in flight. */
void simulation_start(uint64_t seed, const struct simulation_weather *weather);

/* A number below `limit`, from the same seed. */
uint32_t simulation_random(uint32_t limit);

/* Moves time on to the next arrival or timer, and runs it. Returns false if there is neither. */
bool simulation_step(void);

/* Steps until `duration` has passed. */
void simulation_run_for(uint64_t duration);
