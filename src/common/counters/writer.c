/* Slots and peer totals. Readers take no lock, so the order of stores matters where it is noted. */
#include <errno.h>
#include <sys/mman.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define PRIVATE_PAGES (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

void counters_init(struct counters *counters)
{
    *counters = (struct counters){.port = &counters->early_port, .listener = -1, .memfd = -1};
}

struct counters_layout *counters_memory(struct counters *counters)
{
    if (counters->memory)
        return counters->memory;
    void *pages =
        mmap(NULL, sizeof(*counters->memory), PROT_READ | PROT_WRITE, PRIVATE_PAGES, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    counters->memory = pages;
    counters->memory->header.peers_used = 1;
    counters->memory->header.port = counters->early_port;
    counters->port = &counters->memory->header.port;
    return counters->memory;
}

static int copy_part(struct counters *counters, int fd, const void *part, size_t size)
{
    off_t offset = (const char *)part - (const char *)counters->memory;

    if (lseek(fd, offset, SEEK_SET) < 0)
        return -errno;
    return util_write(fd, part, size) == (long)size ? 0 : -ENOMEM;
}

int counters_move_to(struct counters *counters, int fd)
{
    struct counters_layout *memory = counters->memory;
    const struct counters_header *header = &memory->header;

    if (copy_part(counters, fd, header, sizeof(*header)) ||
        copy_part(counters, fd, memory->qps, header->qps_used * sizeof(*memory->qps)) ||
        copy_part(counters, fd, memory->endpoints,
                  header->endpoints_used * sizeof(*memory->endpoints)) ||
        copy_part(counters, fd, memory->peers, header->peers_used * sizeof(*memory->peers)))
        return -ENOMEM;
    if (mmap(memory, sizeof(*memory), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
        MAP_FAILED)
        return -errno;
    return 0;
}

void counters_reset(struct counters *counters)
{
    /* Slots that are still held must stay writable, but no longer in the shared file. */
    if (counters->held)
        (void)mmap(counters->memory, sizeof(*counters->memory), PROT_READ | PROT_WRITE,
                   PRIVATE_PAGES | MAP_FIXED, -1, 0);
    else if (counters->memory)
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

struct counters_set *counters_peer(struct counters *counters, const struct in6_addr *address)
{
    struct counters_layout *memory = counters_memory(counters);
    uint64_t halves[2];

    if (!memory)
        return &counters->unseen_peer;
    memcpy(halves, address, sizeof(halves));
    uint64_t seed = util_seeded(&halves[0]) ^ halves[1];
    uint32_t bucket = util_seeded(&seed) % UTIL_COUNT(counters->peer_index);
    for (; counters->peer_index[bucket]; bucket = (bucket + 1) % UTIL_COUNT(counters->peer_index)) {
        struct counters_peer *peer = &memory->peers[counters->peer_index[bucket]];
        if (util_address_equal(&peer->address, address))
            return &peer->count;
    }
    uint32_t index = memory->header.peers_used;
    if (index == COUNTERS_MAX_PEERS)
        return &memory->peers[0].count;
    counters->peer_index[bucket] = (uint16_t)index;
    memory->peers[index].address = *address;
    publish_increment(&memory->header.peers_used);
    return &memory->peers[index].count;
}

struct counters_qp *counters_qp_acquire(struct counters *counters, uint32_t number, unsigned type)
{
    struct counters_layout *memory = counters_memory(counters);
    struct counters_qp *qp;

    if (counters->free_qp) {
        qp = &memory->qps[counters->free_qp - 1];
        counters->free_qp = qp->next_free;
    } else if (memory && memory->header.qps_used < COUNTERS_MAX_QPS) {
        qp = &memory->qps[memory->header.qps_used];
        publish_increment(&memory->header.qps_used);
    } else {
        return &counters->unseen_qp;
    }
    memset(&qp->next_free, 0, sizeof(*qp) - sizeof(qp->serial));
    qp->number = number;
    qp->type = (uint8_t)type;
    publish_increment(&qp->serial);
    counters->held++;
    return qp;
}

/* Hides the slot before its peer gains the counts; readers go the other way, so none sees both. */
static void retire(struct counters *counters, struct counters_qp *qp)
{
    publish_increment(&qp->serial);
    if (IN6_IS_ADDR_UNSPECIFIED(&qp->peer))
        return;
    struct counters_set *total = counters_peer(counters, &qp->peer);
    for (size_t i = 0; i < COUNTERS_PLACES; i++)
        total->values[i] += qp->count.values[i];
    memset(&qp->count, 0, sizeof(qp->count));
}

void counters_qp_connect(struct counters *counters, struct counters_qp *qp,
                         const struct in6_addr *peer, uint32_t peer_qp)
{
    qp->peer_qp = peer_qp;
    if (!is_current(counters, qp) || util_address_equal(&qp->peer, peer))
        return;
    retire(counters, qp);
    qp->peer = *peer;
    publish_increment(&qp->serial);
}

void counters_qp_release(struct counters *counters, struct counters_qp *qp)
{
    if (!is_current(counters, qp))
        return;
    retire(counters, qp);
    qp->next_free = counters->free_qp;
    counters->free_qp = (uint32_t)(qp - counters->memory->qps) + 1;
    counters->held--;
}

struct counters_endpoint *counters_endpoint_acquire(struct counters *counters)
{
    struct counters_layout *memory = counters_memory(counters);
    struct counters_endpoint *endpoint;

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
    if (!is_current(counters, endpoint))
        return;
    publish_increment(&endpoint->serial);
    endpoint->next_free = counters->free_endpoint;
    counters->free_endpoint = (uint32_t)(endpoint - counters->memory->endpoints) + 1;
    counters->held--;
}
