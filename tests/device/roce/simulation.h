/*
 * Two hosts, each a device with an engine of its own, and a network between them with no sockets
 * and no real clock. It has the device's own rings and packet stage. A seed fixes all that it does.
 */
#pragma once

#include "common/counters/reader.h"
#include "device/roce/packet/packet.h"
#include "device/roce/ring/link.h"

/* Chances are in thousandths. A ring suffers only the latency. */
struct simulation_weather {
    unsigned loss, duplication, reordering, corruption;
    unsigned slicing; /* of a batch arriving as single packets; otherwise as a few datagrams */
    unsigned no_room;
    uint64_t latency;
    bool by_ring;
    unsigned switching; /* to the other kind of link, each time that one is chosen */
};

struct simulation_totals {
    unsigned single, merged; /* datagrams delivered, by their number of packets */
    unsigned ring_reads, switches;
    unsigned lost, duplicated, reordered, corrupted;
};

struct simulation_host {
    struct roce_device roce;
    struct engine engine;
    struct host_address address;
    struct ring_link rings;
    struct packet_source source;
    struct packet_stage stage;
};

extern struct simulation_host simulation_hosts[2];
extern struct simulation_totals simulation_totals;
extern uint64_t simulation_time;

/* Sees the first packet of each datagram, before the weather. False loses it. It may be NULL. */
extern bool (*simulation_filter)(const struct verbena_ib *packet);

/* Makes the hosts if need be, and forgets whatever is in flight. */
void simulation_start(uint64_t seed, const struct simulation_weather *weather);

/* A number below `limit`, from the same seed. */
uint32_t simulation_random(uint32_t limit);

/* Moves time on to the next arrival or timer, and runs it. Returns false if there is neither. */
bool simulation_step(void);

/* Steps until `duration` has passed. */
void simulation_run_for(uint64_t duration);

/* All that a device has counted, as `stat` would show it. */
static inline struct counters_set simulation_counters(const struct verbs_device *device)
{
    struct counters_set total = device->counters.early_port;

    if (device->counters.memory)
        counters_view_total(&(struct record_view){.memory = device->counters.memory}, &total);
    return total;
}
