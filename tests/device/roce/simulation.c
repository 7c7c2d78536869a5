#include "simulation.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/random.h"
#include "device/roce/roce.h"
#include "device/verbs/verbs.h"
#include "wire/bytes.h"

enum {
    PREFIX = 0x42,
    MAX_BURST = 16 * 1024
};

/* A burst in flight, as bytes under one ICRC, so that corruption meets the real check and parser.
 */
struct flight {
    struct flight *next;
    uint64_t due;
    struct verbena_route route;
    uint32_t psns;
    size_t length;
    uint8_t bytes[];
};

struct simulation_totals simulation_totals;
bool (*simulation_filter)(const struct verbena_ib *packet, uint32_t psns);

static struct simulation_weather weather;
static struct flight *flights, *last_flight; /* in order of arrival */
static uint64_t state, now = UTIL_SECOND;
static bool refused_room;

uint32_t simulation_random(uint32_t limit)
{
    return (uint32_t)(util_seeded(&state) % limit);
}

static bool chance(unsigned thousandths)
{
    return thousandths && simulation_random(1000) < thousandths;
}

static uint64_t read_clock(void)
{
    return now;
}

static void launch(const struct flight *model)
{
    struct flight *flight =
        memcpy(malloc(sizeof(*model) + model->length), model, sizeof(*model) + model->length);
    struct flight **place = &flights;

    flight->due = now + weather.latency;
    if (chance(weather.reordering)) {
        flight->due += 1 + simulation_random(4 * weather.latency);
        simulation_totals.reordered++;
    }
    if (chance(weather.corruption)) {
        /* The ICRC leaves out byte 4, where a switch may set FECN. */
        size_t byte = simulation_random(flight->length - 1);

        flight->bytes[byte + (byte >= 4)] ^= 1 << simulation_random(8);
        simulation_totals.corrupted++;
    }
    if (last_flight && last_flight->due <= flight->due)
        place = &last_flight->next;
    while (*place && (*place)->due <= flight->due)
        place = &(*place)->next;
    flight->next = *place;
    *place = flight;
    if (!flight->next)
        last_flight = flight;
}

static uint32_t icrc_of(const struct flight *flight)
{
    return verbena_icrc_begin(&flight->route, 0, flight->length, flight->bytes,
                              flight->length - VERBENA_ICRC_SIZE);
}

static void send_part(const struct roce_burst *burst, const uint8_t *payload, uint32_t index,
                      uint32_t psns)
{
    static union {
        struct flight flight;
        uint8_t room[sizeof(struct flight) + MAX_BURST + 64];
    } model;
    struct flight *flight = &model.flight;
    struct verbena_ib part;

    roce_slice(burst, index, psns, &part);
    if (simulation_filter && !simulation_filter(&part, psns))
        return;
    if (chance(weather.loss)) {
        simulation_totals.lost++;
        return;
    }
    uint8_t *end = flight->bytes + verbena_ib_build(flight->bytes, &part);
    end = mempcpy(end, payload + (size_t)index * burst->mtu, part.payload_length);
    memset(end, 0, 4);
    flight->route = (struct verbena_route){.source = burst->path->source,
                                           .destination = burst->path->destination};
    flight->psns = psns;
    flight->length = end - flight->bytes + verbena_ib_pad(part.payload_length) + VERBENA_ICRC_SIZE;
    wire_put32le(flight->bytes + flight->length - VERBENA_ICRC_SIZE, icrc_of(flight));
    launch(flight);
    if (chance(weather.duplication)) {
        simulation_totals.duplicated++;
        launch(flight);
    }
}

static bool send_burst(struct roce_peer *peer, const struct roce_burst *burst)
{
    static uint8_t payload[MAX_BURST];
    uint32_t psns = roce_psns(burst->packet.payload_length, burst->mtu);
    bool sliced = chance(weather.slicing);

    if (burst->packet.payload_length && !verbs_gather(payload, burst->data))
        return false;
    for (uint32_t index = 0, part; index < psns; index += part) {
        part = sliced ? 1 : chance(500) ? psns - index : 1 + simulation_random(psns - index);
        send_part(burst, payload, index, part);
    }
    return true;
}

static int32_t room(struct roce_peer *peer)
{
    peer->link = COUNTERS_LINK_UDP;
    if (chance(weather.no_room)) {
        refused_room = true;
        return ROCE_NO_ROOM;
    }
    return weather.no_room ? ROCE_MAX_MTU + (int32_t)simulation_random(MAX_BURST - ROCE_MAX_MTU)
                           : MAX_BURST;
}

static int open_network(uint8_t *prefix)
{
    *prefix = PREFIX;
    return 0;
}

static void nothing(void)
{
}

static struct flight *land(void)
{
    struct flight *flight = flights;

    flights = flight->next;
    if (!flights)
        last_flight = NULL;
    return flight;
}

void simulation_start(uint64_t seed, const struct simulation_weather *chosen)
{
    static const struct roce_network network = {
        .open = open_network, .close = nothing, .room = room, .send = send_burst, .flush = nothing};

    while (flights)
        free(land());
    state = seed;
    weather = *chosen;
    simulation_filter = NULL;
    if (!verbs_devices) {
        static struct engine engine;

        engine_init(&engine, read_clock);
        verbs_add_device(&(struct verbs_setup){.engine = &engine, .transport = &roce_transport});
    }
    engine_now(TEMPORARY_ENGINE);
    roce_network = &network;
    roce_peers_prune(); /* so that no window or round trip carries over */
    TEMPORARY_DEVICE->strict = false;
}

/* A burst must not count as delivered before it is. An earlier one may, by now. */
static void deliver(const struct flight *flight)
{
    struct roce_arrival arrival = {.route = &flight->route, .psns = flight->psns};

    if (icrc_of(flight) != wire_get32le(flight->bytes + flight->length - VERBENA_ICRC_SIZE))
        return;
    if (verbena_ib_parse(&arrival.packet, flight->bytes, flight->length))
        abort();
    (*(flight->psns > 1 ? &simulation_totals.multiple : &simulation_totals.single))++;
    roce_receive(&arrival);
}

static bool step_until(uint64_t limit)
{
    uint64_t next =
        UTIL_MIN(flights ? flights->due : UTIL_NEVER, engine_timers_next(TEMPORARY_ENGINE));

    if (refused_room)
        next = UTIL_MIN(next, now + UTIL_US);
    if (next == UTIL_NEVER || next > limit)
        return false;
    refused_room = false;
    now = UTIL_MAX(now, next);
    engine_enter(TEMPORARY_ENGINE);
    engine_now(TEMPORARY_ENGINE);
    /* A socket hands over a few packets at a time, or all. */
    for (unsigned count = 1 + simulation_random(32); count && flights && flights->due <= now;
         count--) {
        struct flight *flight = land();

        deliver(flight);
        free(flight);
    }
    roce_receive_done();
    engine_timers_run(TEMPORARY_ENGINE);
    engine_leave(TEMPORARY_ENGINE);
    return true;
}

bool simulation_step(void)
{
    return step_until(UTIL_NEVER);
}

void simulation_run_for(uint64_t duration)
{
    uint64_t end = now + duration;

    while (step_until(end))
        ;
    now = end;
    engine_now(TEMPORARY_ENGINE);
}
