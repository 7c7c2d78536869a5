/* Slots and peer totals. Readers take no lock, so the order of stores matters where it is noted. */
#include <sys/mman.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define PRIVATE_PAGES (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)
#define RETIRED_SHARD COUNTERS_SHARDS

/* Room is kept for each shard's overflow. */
#define NAMED_PEERS (COUNTERS_MAX_PEERS - COUNTERS_SHARDS - 1)

static void unlock(pthread_mutex_t **lock)
{
    pthread_mutex_unlock(*lock);
}

#define HOLD(counters)                                                          \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &(counters)->lock; \
    pthread_mutex_lock(held)

void counters_init(struct counters *counters)
{
    *counters = (struct counters){.port = &counters->early_port, .lock = PTHREAD_MUTEX_INITIALIZER};
    record_init(&counters->record);
}

struct counters_layout *counters_memory(struct counters *counters)
{
    struct counters_layout *memory = __atomic_load_n(&counters->memory, __ATOMIC_ACQUIRE);

    if (memory)
        return memory;
    HOLD(counters);
    if (counters->memory)
        return counters->memory;
    memory = mmap(NULL, sizeof(*memory), PROT_READ | PROT_WRITE, PRIVATE_PAGES, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    memory->ports[0] = counters->early_port;
    counters->port = &memory->ports[0];
    __atomic_store_n(&counters->memory, memory, __ATOMIC_RELEASE);
    return memory;
}

int counters_move_to_record(struct counters *counters)
{
    static const struct record_kind kind = COUNTERS_KIND;
    HOLD(counters);
    struct counters_layout *memory = counters->memory;
    const struct counters_header *header = &memory->header;
    const struct iovec parts[] = {
        {memory, offsetof(struct counters_layout, qps)},
        {memory->qps, header->qps_used * sizeof(*memory->qps)},
        {memory->endpoints, header->endpoints_used * sizeof(*memory->endpoints)},
        {memory->peers, header->peers_used * sizeof(*memory->peers)},
        {memory->peer_index, header->peers_used ? sizeof(memory->peer_index) : 0},
    };

    return record_create(&counters->record, &kind, memory, parts, UTIL_COUNT(parts));
}

void counters_close(struct counters *counters)
{
    /* Slots that are still held must stay writable, but not in the shared file. */
    record_close(&counters->record);
    if (counters->memory && !counters->held)
        munmap(counters->memory, sizeof(*counters->memory));
    counters_init(counters);
}

void counters_set_port_down(struct counters *counters, bool down)
{
    if (counters_memory(counters))
        counters->memory->header.down = down;
}

void counters_set_address(struct counters *counters, const struct in6_addr *address, uint32_t mtu)
{
    if (!counters_memory(counters))
        return;
    counters->memory->header.address = *address;
    counters->memory->header.mtu = mtu;
}

/* Adds one, after all earlier stores and before all later ones. */
static void publish_increment(uint32_t *number)
{
    __atomic_fetch_add(number, 1, __ATOMIC_ACQ_REL);
}

static bool is_current(struct counters *counters, const void *slot)
{
    return counters->memory &&
           (uintptr_t)slot - (uintptr_t)counters->memory < sizeof(*counters->memory);
}

/* Returns NULL, and the free place in the index, if there is no such entry. It needs no lock. */
static struct counters_set *find_peer(struct counters_layout *memory, unsigned shard,
                                      const struct in6_addr *address, uint16_t **place)
{
    uint64_t halves[2];

    memcpy(halves, address, sizeof(halves));
    halves[0] += shard;
    uint64_t seed = util_seeded(&halves[0]) ^ halves[1];
    for (uint64_t bucket = util_seeded(&seed);; bucket++) {
        *place = &memory->peer_index[bucket % UTIL_COUNT(memory->peer_index)];
        uint16_t number = __atomic_load_n(*place, __ATOMIC_ACQUIRE);
        if (!number)
            return NULL;
        struct counters_peer *peer = &memory->peers[number - 1];
        if (peer->shard == shard && util_address_equal(&peer->address, address))
            return &peer->count;
    }
}

/* The caller holds the lock. */
static struct counters_set *add_peer(struct counters_layout *memory, unsigned shard,
                                     const struct in6_addr *address)
{
    uint32_t index = memory->header.peers_used;
    uint16_t *place;
    struct counters_set *found = find_peer(memory, shard, address, &place);

    if (!found && index >= NAMED_PEERS) {
        address = &in6addr_any;
        found = find_peer(memory, shard, address, &place);
    }
    if (found)
        return found;
    memory->peers[index].address = *address;
    memory->peers[index].shard = shard;
    publish_increment(&memory->header.peers_used);
    __atomic_store_n(place, (uint16_t)(index + 1), __ATOMIC_RELEASE);
    return &memory->peers[index].count;
}

struct counters_set *counters_peer(struct counters *counters, unsigned shard,
                                   const struct in6_addr *address)
{
    struct counters_layout *memory = counters_memory(counters);
    uint16_t *place;

    if (!memory)
        return &counters->unseen_peer;
    struct counters_set *found = find_peer(memory, shard, address, &place);
    if (found)
        return found;
    HOLD(counters);
    return add_peer(memory, shard, address);
}

struct counters_qp *counters_qp_acquire(struct counters *counters, uint32_t number, unsigned type)
{
    struct counters_layout *memory = counters_memory(counters);
    struct counters_qp *qp;

    if (!memory)
        return &counters->unseen_qp;
    HOLD(counters);
    counters->held++;
    if (counters->free_qp) {
        qp = &memory->qps[counters->free_qp - 1];
        counters->free_qp = qp->next_free;
    } else if (memory->header.qps_used < COUNTERS_MAX_QPS) {
        qp = &memory->qps[memory->header.qps_used];
        publish_increment(&memory->header.qps_used);
    } else {
        return &memory->surplus;
    }
    memset(&qp->next_free, 0, sizeof(*qp) - sizeof(qp->serial));
    qp->number = number;
    qp->type = (uint8_t)type;
    publish_increment(&qp->serial);
    return qp;
}

static void add_set(struct counters_set *sum, const struct counters_set *set)
{
    for (size_t i = 0; i < COUNTERS_PLACES; i++)
        __atomic_store_n(&sum->values[i], sum->values[i] + set->values[i], __ATOMIC_RELAXED);
}

/* Hides the slot before the totals gain its counts; readers go the other way, so none sees both. */
static void retire(struct counters_layout *memory, struct counters_qp *qp)
{
    publish_increment(&memory->header.retirements);
    publish_increment(&qp->serial);
    add_set(&memory->retired, &qp->count);
    if (!IN6_IS_ADDR_UNSPECIFIED(&qp->peer))
        add_set(add_peer(memory, RETIRED_SHARD, &qp->peer), &qp->count);
    memset(&qp->count, 0, sizeof(qp->count));
    publish_increment(&memory->header.retirements);
}

void counters_qp_connect(struct counters *counters, struct counters_qp *qp,
                         const struct in6_addr *peer, uint32_t peer_qp)
{
    HOLD(counters);
    qp->peer_qp = peer_qp;
    if (!is_current(counters, qp) || qp == &counters->memory->surplus ||
        util_address_equal(&qp->peer, peer))
        return;
    if (IN6_IS_ADDR_UNSPECIFIED(&qp->peer))
        publish_increment(&qp->serial);
    else
        retire(counters->memory, qp);
    qp->peer = *peer;
    publish_increment(&qp->serial);
}

void counters_qp_release(struct counters *counters, struct counters_qp *qp)
{
    HOLD(counters);
    if (!is_current(counters, qp))
        return;
    counters->held--;
    if (qp == &counters->memory->surplus)
        return;
    retire(counters->memory, qp);
    qp->next_free = counters->free_qp;
    counters->free_qp = (uint32_t)(qp - counters->memory->qps) + 1;
}

struct counters_endpoint *counters_endpoint_acquire(struct counters *counters)
{
    struct counters_layout *memory = counters_memory(counters);
    struct counters_endpoint *endpoint;

    HOLD(counters);
    if (counters->free_endpoint) {
        endpoint = &memory->endpoints[counters->free_endpoint - 1];
        counters->free_endpoint = endpoint->next_free;
    } else if (memory && memory->header.endpoints_used < COUNTERS_MAX_ENDPOINTS) {
        endpoint = &memory->endpoints[memory->header.endpoints_used];
        publish_increment(&memory->header.endpoints_used);
    } else {
        return &counters->unseen_endpoint;
    }
    memset(&endpoint->next_free, 0, sizeof(*endpoint) - sizeof(endpoint->serial));
    publish_increment(&endpoint->serial);
    counters->held++;
    return endpoint;
}

void counters_endpoint_release(struct counters *counters, struct counters_endpoint *endpoint)
{
    HOLD(counters);
    if (!is_current(counters, endpoint))
        return;
    publish_increment(&endpoint->serial);
    endpoint->next_free = counters->free_endpoint;
    counters->free_endpoint = (uint32_t)(endpoint - counters->memory->endpoints) + 1;
    counters->held--;
}
