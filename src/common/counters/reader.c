#include "common/counters/reader.h"

#include "common/host/user.h"
#include "common/util/sys.h"

#define TRIES 3
#define IMPOSSIBLE (UINT64_C(1) << 62) /* in bytes, a year at a terabit a second */

static const struct record_kind kind = COUNTERS_KIND;

int counters_find(const struct record_finder *finder)
{
    return record_find(&kind, finder);
}

int counters_seat_open(void)
{
    uid_t user = host_outer_uid(geteuid());
    int seat = -EADDRINUSE;

    for (unsigned i = 0; seat == -EADDRINUSE && i < COUNTERS_EXPORT_SEATS; i++) {
        struct util_unix_name name = util_unix_name(COUNTERS_EXPORT_NAME, user, i);

        seat = util_unix_bind(SOCK_SEQPACKET, &name);
    }
    if (seat < 0 || !listen(seat, SOMAXCONN))
        return seat;
    util_close(&seat);
    return -errno;
}

void counters_seat_receive(int seat, const struct record_finder *finder)
{
    record_receive(&kind, seat, finder);
}

static const struct counters_layout *layout(const struct record_view *view)
{
    return view->memory;
}

bool counters_view_header(const struct record_view *view, struct counters_header *header)
{
    record_copy(header, &layout(view)->header, sizeof(*header));
    header->device[sizeof(header->device) - 1] = '\0';
    header->transport[sizeof(header->transport) - 1] = '\0';
    header->command[sizeof(header->command) - 1] = '\0';
    return header->record.magic == COUNTERS_MAGIC && header->record.id == view->id &&
           *header->device && header->origin < COUNTERS_ORIGINS &&
           header->qps_used <= COUNTERS_MAX_QPS &&
           header->endpoints_used <= COUNTERS_MAX_ENDPOINTS &&
           header->peers_used <= COUNTERS_MAX_PEERS;
}

void counters_view_cgroup(const struct record_view *view, char text[COUNTERS_CGROUP_SIZE])
{
    record_copy(text, layout(view)->cgroup, COUNTERS_CGROUP_SIZE);
    text[COUNTERS_CGROUP_SIZE - 1] = '\0';
}

/* The bits that are set in any count. */
static uint64_t bits_of(const struct counters_set *set)
{
    uint64_t bits = 0;

    for (size_t i = 0; i < COUNTERS_PLACES; i++)
        bits |= set->values[i];
    return bits;
}

static uint64_t add_shared(struct counters_set *sum, const struct counters_set *shared)
{
    struct counters_set copy;

    record_copy(&copy, shared, sizeof(copy));
    counters_add(sum, &copy);
    return bits_of(&copy);
}

static bool sum_once(const struct counters_layout *memory, struct counters_set *total)
{
    uint32_t used = __atomic_load_n(&memory->header.qps_used, __ATOMIC_ACQUIRE);
    struct counters_qp qp;

    *total = (struct counters_set){0};
    uint64_t bits = add_shared(total, &memory->retired);
    bits |= add_shared(total, &memory->surplus.count);
    for (unsigned shard = 0; shard < COUNTERS_SHARDS; shard++)
        bits |= add_shared(total, &memory->ports[shard]);
    for (uint32_t i = 0; i < UTIL_MIN(used, COUNTERS_MAX_QPS); i++) {
        if (record_copy_slot(&qp, &memory->qps[i].serial, sizeof(qp))) {
            counters_add(total, &qp.count);
            bits |= bits_of(&qp.count);
        }
    }
    return bits < IMPOSSIBLE;
}

bool counters_view_total(const struct record_view *view, struct counters_set *total)
{
    const uint32_t *retirements = &layout(view)->header.retirements;

    for (int i = 0; i < TRIES; i++) {
        uint32_t before = __atomic_load_n(retirements, __ATOMIC_ACQUIRE);

        if (!sum_once(layout(view), total))
            return false;
        if (!(before & 1) && __atomic_load_n(retirements, __ATOMIC_ACQUIRE) == before)
            break;
    }
    return true;
}

bool counters_view_peer(const struct record_view *view, uint32_t index, struct counters_peer *peer)
{
    record_copy(peer, &layout(view)->peers[index], sizeof(*peer));
    return bits_of(&peer->count) < IMPOSSIBLE;
}

bool counters_view_qp(const struct record_view *view, uint32_t index, struct counters_qp *qp)
{
    return record_copy_slot(qp, &layout(view)->qps[index].serial, sizeof(*qp)) &&
           bits_of(&qp->count) < IMPOSSIBLE;
}

bool counters_view_endpoint(const struct record_view *view, uint32_t index,
                            struct counters_endpoint *endpoint)
{
    return record_copy_slot(endpoint, &layout(view)->endpoints[index].serial, sizeof(*endpoint));
}
