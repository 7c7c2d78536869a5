/* Slots and peer totals. Readers take no lock, so the order of stores matters where it is noted. */
#include <errno.h>
#include <sys/mman.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define PEER_BUCKETS (2 * COUNTERS_MAX_PEERS)
#define PRIVATE_PAGES (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static struct {
    struct counters_layout *memory;
    uint32_t free_qp, free_endpoint; /* an index plus one, or 0 */
    uint32_t held;                   /* slots of `memory` that callers point to */
    uint16_t peer_index[PEER_BUCKETS];
} writer;

static struct counters_set early_port, unseen_peer;
static struct counters_qp unseen_qp;
static struct counters_endpoint unseen_endpoint;

struct counters_set *counters_port = &early_port;

struct counters_layout *counters_memory(void)
{
    if (writer.memory)
        return writer.memory;
    void *pages = mmap(NULL, sizeof(*writer.memory), PROT_READ | PROT_WRITE, PRIVATE_PAGES, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    writer.memory = pages;
    writer.memory->header.peers_used = 1;
    writer.memory->header.port = early_port;
    counters_port = &writer.memory->header.port;
    return writer.memory;
}

static int copy_part(int fd, const void *part, size_t size)
{
    off_t offset = (const char *)part - (const char *)writer.memory;

    if (lseek(fd, offset, SEEK_SET) < 0)
        return -errno;
    return util_write(fd, part, size) == (long)size ? 0 : -ENOMEM;
}

int counters_move_to(int fd)
{
    struct counters_layout *memory = writer.memory;
    const struct counters_header *header = &memory->header;

    if (copy_part(fd, header, sizeof(*header)) ||
        copy_part(fd, memory->qps, header->qps_used * sizeof(*memory->qps)) ||
        copy_part(fd, memory->endpoints, header->endpoints_used * sizeof(*memory->endpoints)) ||
        copy_part(fd, memory->peers, header->peers_used * sizeof(*memory->peers)))
        return -ENOMEM;
    if (mmap(memory, sizeof(*memory), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
        MAP_FAILED)
        return -errno;
    return 0;
}

void counters_reset(void)
{
    /* Slots that are still held must stay writable, but no longer in the shared file. */
    if (writer.held)
        (void)mmap(writer.memory, sizeof(*writer.memory), PROT_READ | PROT_WRITE,
                   PRIVATE_PAGES | MAP_FIXED, -1, 0);
    else if (writer.memory)
        munmap(writer.memory, sizeof(*writer.memory));
    memset(&writer, 0, sizeof(writer));
    memset(&early_port, 0, sizeof(early_port));
    counters_port = &early_port;
}

void counters_set_port_down(bool down)
{
    if (counters_memory())
        writer.memory->header.down = down;
}

/* Adds one, after all earlier stores and before all later ones. */
static void publish_increment(uint32_t *number)
{
    __atomic_fetch_add(number, 1, __ATOMIC_ACQ_REL);
}

static bool is_current(const void *slot)
{
    return writer.memory && (uintptr_t)slot - (uintptr_t)writer.memory < sizeof(*writer.memory);
}

struct counters_set *counters_peer(const struct in6_addr *address)
{
    struct counters_layout *memory = counters_memory();
    uint64_t halves[2];

    if (!memory)
        return &unseen_peer;
    memcpy(halves, address, sizeof(halves));
    uint64_t seed = util_seeded(&halves[0]) ^ halves[1];
    uint32_t bucket = util_seeded(&seed) % PEER_BUCKETS;
    for (; writer.peer_index[bucket]; bucket = (bucket + 1) % PEER_BUCKETS) {
        struct counters_peer *peer = &memory->peers[writer.peer_index[bucket]];
        if (util_address_equal(&peer->address, address))
            return &peer->count;
    }
    uint32_t index = memory->header.peers_used;
    if (index == COUNTERS_MAX_PEERS)
        return &memory->peers[0].count;
    writer.peer_index[bucket] = (uint16_t)index;
    memory->peers[index].address = *address;
    publish_increment(&memory->header.peers_used);
    return &memory->peers[index].count;
}

struct counters_qp *counters_qp_acquire(uint32_t number, unsigned type)
{
    struct counters_layout *memory = counters_memory();
    struct counters_qp *qp;

    if (writer.free_qp) {
        qp = &memory->qps[writer.free_qp - 1];
        writer.free_qp = qp->next_free;
    } else if (memory && memory->header.qps_used < COUNTERS_MAX_QPS) {
        qp = &memory->qps[memory->header.qps_used];
        publish_increment(&memory->header.qps_used);
    } else {
        return &unseen_qp;
    }
    memset(&qp->next_free, 0, sizeof(*qp) - sizeof(qp->serial));
    qp->number = number;
    qp->type = (uint8_t)type;
    publish_increment(&qp->serial);
    writer.held++;
    return qp;
}

/* Hides the slot before its peer gains the counts; readers go the other way, so none sees both. */
static void retire(struct counters_qp *qp)
{
    publish_increment(&qp->serial);
    if (IN6_IS_ADDR_UNSPECIFIED(&qp->peer))
        return;
    struct counters_set *total = counters_peer(&qp->peer);
    for (size_t i = 0; i < COUNTERS_PLACES; i++)
        total->values[i] += qp->count.values[i];
    memset(&qp->count, 0, sizeof(qp->count));
}

void counters_qp_connect(struct counters_qp *qp, const struct in6_addr *peer, uint32_t peer_qp)
{
    qp->peer_qp = peer_qp;
    if (!is_current(qp) || util_address_equal(&qp->peer, peer))
        return;
    retire(qp);
    qp->peer = *peer;
    publish_increment(&qp->serial);
}

void counters_qp_release(struct counters_qp *qp)
{
    if (!is_current(qp))
        return;
    retire(qp);
    qp->next_free = writer.free_qp;
    writer.free_qp = (uint32_t)(qp - writer.memory->qps) + 1;
    writer.held--;
}

struct counters_endpoint *counters_endpoint_acquire(void)
{
    struct counters_layout *memory = counters_memory();
    struct counters_endpoint *endpoint;

    if (writer.free_endpoint) {
        endpoint = &memory->endpoints[writer.free_endpoint - 1];
        writer.free_endpoint = endpoint->next_free;
    } else if (memory && memory->header.endpoints_used < COUNTERS_MAX_ENDPOINTS) {
        endpoint = &memory->endpoints[memory->header.endpoints_used];
        publish_increment(&memory->header.endpoints_used);
    } else {
        return &unseen_endpoint;
    }
    memset(&endpoint->next_free, 0, sizeof(*endpoint) - sizeof(endpoint->serial));
    publish_increment(&endpoint->serial);
    writer.held++;
    return endpoint;
}

void counters_endpoint_release(struct counters_endpoint *endpoint)
{
    if (!is_current(endpoint))
        return;
    publish_increment(&endpoint->serial);
    endpoint->next_free = writer.free_endpoint;
    writer.free_endpoint = (uint32_t)(endpoint - writer.memory->endpoints) + 1;
    writer.held--;
}
