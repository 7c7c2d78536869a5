#include "simulation.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/util/random.h"
#include "device/roce/roce.h"

enum {
    PREFIX = 0x42,
    MAX_BURST = 16 * 1024
};

struct flight {
    struct flight *next;
    uint64_t due;
    struct verbena_route route;
    size_t length, segment_size;
    uint8_t bytes[];
};

struct simulated_peer {
    struct roce_peer peer;
    struct roce_channel packets;
    struct ring_peer ring;
    struct ring_in far_end;
    uint64_t read_time; /* when the far end is next read, or 0 */
};

struct simulation_host simulation_hosts[2];
struct simulation_totals simulation_totals;
uint64_t simulation_time = UTIL_SECOND;
bool (*simulation_filter)(const struct verbena_ib *packet);

static struct simulation_weather weather;
static struct flight *flights, *last_flight; /* in order of arrival */
static uint64_t state;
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
    return simulation_time;
}

static struct simulation_host *host_of(struct roce_device *roce)
{
    return UTIL_CONTAINER(roce, struct simulation_host, roce);
}

static struct simulation_host *host_at(const struct in6_addr *address)
{
    return &simulation_hosts[util_address_equal(address, &simulation_hosts[1].address.address)];
}

/* The packet link */

static void launch(const struct packet_batch *batch, const uint8_t *bytes, size_t length)
{
    struct flight *flight = malloc(sizeof(*flight) + length), **place = &flights;

    *flight = (struct flight){NULL, simulation_time + weather.latency, batch->target.path, length,
                              batch->segment_size};
    memcpy(flight->bytes, bytes, length);
    if (chance(weather.reordering)) {
        flight->due += 1 + simulation_random(4 * weather.latency);
        simulation_totals.reordered++;
    }
    if (chance(weather.corruption)) {
        size_t byte = simulation_random(length);

        /* The ICRC leaves out byte 4, where a switch may set FECN. */
        flight->bytes[byte + (byte % batch->segment_size == 4)] ^= 1 << simulation_random(8);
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

static void send_part(const struct packet_batch *batch, size_t index, size_t packets)
{
    const uint8_t *bytes = batch->bytes + index * batch->segment_size;
    size_t length =
        UTIL_MIN(packets * batch->segment_size, batch->length - index * batch->segment_size);
    struct verbena_ib first;

    if (verbena_ib_parse(&first, bytes, UTIL_MIN(length, batch->segment_size)))
        abort();
    if (simulation_filter && !simulation_filter(&first))
        return;
    if (chance(weather.loss)) {
        simulation_totals.lost++;
        return;
    }
    launch(batch, bytes, length);
    if (chance(weather.duplication)) {
        simulation_totals.duplicated++;
        launch(batch, bytes, length);
    }
}

static void send_batches(struct packet_stage *stage, const struct packet_batch *batches,
                         uint32_t count)
{
    for (const struct packet_batch *batch = batches; batch < batches + count; batch++) {
        bool sliced = chance(weather.slicing);

        for (uint32_t index = 0, part; index < batch->segments; index += part) {
            uint32_t left = batch->segments - index;

            part = sliced ? 1 : chance(500) ? left : 1 + simulation_random(left);
            send_part(batch, index, part);
        }
    }
}

static bool send_burst(struct roce_channel *channel, const struct roce_burst *burst)
{
    struct simulation_host *host =
        host_of(UTIL_CONTAINER(channel, struct simulated_peer, packets)->peer.roce);

    return roce_packets_send(&host->stage, &host->source, burst);
}

static int32_t room(struct roce_channel *channel)
{
    if (chance(weather.no_room)) {
        refused_room = true;
        return ROCE_NO_ROOM;
    }
    return weather.no_room ? ROCE_MAX_MTU + (int32_t)simulation_random(MAX_BURST - ROCE_MAX_MTU)
                           : MAX_BURST;
}

/* The network */

static void add_peer(struct roce_peer *peer)
{
    static const struct roce_link packets = {.shown_as = COUNTERS_LINK_UDP,
                                             .needs_window = true,
                                             .ack_last = true,

                                             .room = room,
                                             .send = send_burst};
    struct simulated_peer *own = (struct simulated_peer *)peer;

    peer->has_final_acks = true; /* no process ends here */
    own->packets.link = peer->link = &packets;
    own->ring = (struct ring_peer){.rings = &host_of(peer->roce)->rings, .peer = peer};
}

static void drop_peer(struct roce_peer *peer)
{
    roce_ring_disconnect(&((struct simulated_peer *)peer)->ring);
}

static struct roce_channel *choose(struct roce_peer *peer)
{
    struct simulated_peer *own = (struct simulated_peer *)peer;

    if (chance(weather.switching)) {
        weather.by_ring = !weather.by_ring;
        simulation_totals.switches++;
    }
    if (weather.by_ring && !own->ring.channel) {
        struct ring_memory *memory =
            mmap(NULL, sizeof(*memory), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

        roce_ring_settle(memory, RING_ACCEPTED);
        own->far_end = (struct ring_in){.memory = memory, .roce = &host_at(&peer->address)->roce};
        roce_ring_start(&own->ring, memory, -1);
    }
    return weather.by_ring ? own->ring.channel : &own->packets;
}

static void flush(struct roce_device *roce)
{
    roce_packets_flush(&host_of(roce)->stage);
    roce_rings_flush(&host_of(roce)->rings);
}

static int open_network(struct roce_device *roce, uint8_t *prefix)
{
    *prefix = PREFIX;
    return 0;
}

static void close_network(struct roce_device *roce)
{
}

static void make_host(struct simulation_host *host)
{
    static const struct roce_network network = {.peer_size = sizeof(struct simulated_peer),
                                                .open = open_network,
                                                .close = close_network,
                                                .add_peer = add_peer,
                                                .choose = choose,
                                                .flush = flush,
                                                .drop_peer = drop_peer};

    host->address.address =
        util_address_from_ipv4((uint8_t[]){192, 0, 2, 1 + (host - simulation_hosts)});
    host->source = (struct packet_source){.port = 50000, .batches = true};
    engine_init(&host->engine, read_clock);
    roce_device_init(&host->roce,
                     verbs_add_device(&(struct verbs_setup){.engine = &host->engine,
                                                            .transport = &roce_transport,
                                                            .gids = &host->address,
                                                            .gid_count = 1}),
                     &network);
    roce_rings_init(&host->rings, &host->roce);
    roce_packets_init(&host->stage, &host->roce, send_batches);
}

static struct flight *land(void)
{
    struct flight *flight = flights;

    flights = flight->next;
    if (!flights)
        last_flight = NULL;
    return flight;
}

static void set_time(uint64_t time)
{
    simulation_time = time;
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++)
        engine_now(&host->engine);
}

void simulation_start(uint64_t seed, const struct simulation_weather *chosen)
{
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++) {
        if (!host->roce.device)
            make_host(host);
        host->roce.device->strict = false;
        roce_peers_prune(&host->roce); /* so that no window or round trip carries over */
    }
    while (flights)
        free(land());
    state = seed;
    weather = *chosen;
    simulation_filter = NULL;
    set_time(simulation_time);
}

/* When the next of the host's rings is to be read. */
static uint64_t next_read(struct simulation_host *host)
{
    uint64_t next = UTIL_NEVER;

    util_list_for_each (own, &host->roce.peers, struct simulated_peer, peer.node) {
        if (!own->read_time && own->ring.channel && roce_ring_readable(&own->far_end))
            own->read_time = simulation_time + weather.latency;
        next = UTIL_MIN(next, own->read_time ?: UTIL_NEVER);
    }
    return next;
}

static void read_rings_of(struct simulation_host *host)
{
    util_list_for_each (own, &host->roce.peers, struct simulated_peer, peer.node) {
        if (!own->read_time || own->read_time > simulation_time)
            continue;
        own->read_time = 0;
        simulation_totals.ring_reads++;
        if (!roce_ring_read(&own->far_end))
            abort();
    }
}

static bool step_until(uint64_t limit)
{
    uint64_t next = refused_room ? simulation_time + UTIL_US : UTIL_NEVER;

    next = UTIL_MIN(next, flights ? flights->due : UTIL_NEVER);
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++) {
        uint64_t read_time = next_read(host);

        next = UTIL_MIN(next, UTIL_MIN(read_time, engine_timers_next(&host->engine)));
    }
    if (next == UTIL_NEVER || next > limit)
        return false;
    refused_room = false;
    set_time(UTIL_MAX(simulation_time, next));
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++)
        engine_enter(&host->engine);
    /* A socket hands over a few datagrams at a time, or all. */
    for (unsigned count = 1 + simulation_random(32);
         count && flights && flights->due <= simulation_time; count--) {
        struct flight *flight = land();

        (*(flight->length > flight->segment_size ? &simulation_totals.merged
                                                 : &simulation_totals.single))++;
        roce_packets_receive(&host_at(&flight->route.destination)->stage, &flight->route,
                             flight->bytes, flight->length, flight->segment_size,
                             roce_packets_deliver);
        free(flight);
    }
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++)
        read_rings_of(host);
    for (struct simulation_host *host = simulation_hosts; host < simulation_hosts + 2; host++) {
        roce_packets_receive_done(&host->stage);
        engine_timers_run(&host->engine);
        engine_leave(&host->engine);
    }
    return true;
}

bool simulation_step(void)
{
    return step_until(UTIL_NEVER);
}

void simulation_run_for(uint64_t duration)
{
    uint64_t end = simulation_time + duration;

    while (step_until(end))
        ;
    set_time(end);
}
