/* The real network: a ring to each process of this host that takes one, and UDP for the rest. */
#include <sys/mman.h>

#include "common/host/cluster.h"
#include "common/host/host.h"
#include "device/capture/capture.h"
#include "device/roce/handover.h"
#include "device/roce/ring/link.h"
#include "device/roce/roce.h"
#include "device/roce/udp/udp.h"

enum {
    MANAGEMENT_QP = 1,
};
#define MANAGEMENT_QKEY 0x80010000U

#define NO_LINK                                                                                   \
    "UDP port 4791 is taken, and this process or the peer's lacks the descriptors or the memory " \
    "for a ring; see `ulimit -a`"

struct network {
    struct roce_device roce;
    bool wire_only;
    const struct broker_lease *lease;
    uint32_t management_psn;
    struct engine_hooks hooks;
    struct roce_barriers barriers;
    struct roce_handovers handovers;
    struct ring_link rings;
    struct udp_link udp;
};

struct network_peer {
    struct roce_peer peer;
    struct ring_peer ring;
    struct udp_peer udp;
    struct roce_barrier barrier;
    struct roce_handover handover;
};

static struct network *network_of(struct roce_device *roce)
{
    return UTIL_CONTAINER(roce, struct network, roce);
}

static struct network_peer *peer_of(struct roce_peer *peer)
{
    return UTIL_CONTAINER(peer, struct network_peer, peer);
}

static void close_network(struct roce_device *roce)
{
    struct network *network = network_of(roce);

    roce_handovers_close(&network->handovers);
    roce_barriers_close(&network->barriers);
    roce_rings_close(&network->rings);
    roce_udp_close(&network->udp);
    broker_release(roce->device->broker);
}

static int open_network(struct roce_device *roce, uint8_t *prefix)
{
    struct network *network = network_of(roce);
    int error = engine_start(roce->engine)
                    ?: broker_hold(roce->device->broker, network->wire_only, &network->lease);

    if (error)
        return error;
    engine_add_hooks(roce->engine, &network->hooks);
    *prefix = network->lease->prefix;
    /* Another thread may have opened the network while broker_hold waited without the lock. */
    if (roce->open) {
        broker_release(roce->device->broker);
        return 0;
    }
    error = roce_udp_open(&network->udp, network->lease->udp_fd)
                ?: roce_barriers_open(&network->barriers, network->lease)
 ?: roce_handovers_open(&network->handovers);
    if (!error && !network->wire_only)
        error = roce_rings_listen(&network->rings, network->lease->prefix_fd);
    if (error)
        close_network(roce);
    return error;
}

static void on_fork(struct engine_hooks *hooks)
{
    struct network *network = UTIL_CONTAINER(hooks, struct network, hooks);

    roce_handovers_close(&network->handovers);
    roce_barriers_close(&network->barriers);
    roce_rings_close(&network->rings);
    roce_udp_forget(&network->udp);
    roce_device_forget(&network->roce);
}

static void on_exit_of_process(struct engine_hooks *hooks)
{
    struct network *network = UTIL_CONTAINER(hooks, struct network, hooks);

    roce_send_final_acks(&network->roce);
    roce_packets_release_delayed(&network->udp.stage);
}

static void add_peer(struct roce_peer *peer)
{
    struct network *network = network_of(peer->roce);
    struct network_peer *own = peer_of(peer);

    own->ring = (struct ring_peer){.rings = &network->rings, .peer = peer};
    own->barrier.process = -1;
    own->handover.peer = peer;
    roce_udp_add_peer(&network->udp, &own->udp, peer);
    peer->local = host_is_local(&peer->address);
    peer->cluster_host = peer->local ? 0 : (uint8_t)host_cluster_port_at(&peer->address).host;
    peer->link = own->udp.channel.link;
}

static void drop_peer(struct roce_peer *peer)
{
    roce_ring_disconnect(&peer_of(peer)->ring);
    roce_handover_end(&peer_of(peer)->handover);
    roce_barrier_forget_process(&peer_of(peer)->barrier);
    roce_udp_drop_peer(&peer_of(peer)->udp);
}

static void renew_peer(struct roce_peer *peer)
{
    peer_of(peer)->ring.retry_time = peer_of(peer)->handover.retry_time = 0;
    roce_handover_check(&peer_of(peer)->handover);
}

/* Only real packets pass the faults, and stop at a port that is down. */
static bool needs_packets(const struct verbs_device *device)
{
    return device->faults.spoils_packets || !device->port_active;
}

static UTIL_OUT_OF_LINE struct roce_channel *choose_afresh(struct network_peer *own)
{
    const struct network *network = network_of(own->peer.roce);

    /* A tap sees only real packets. Without the port there can be none, and the ring has to do. */
    if (!own->peer.local || network->wire_only || needs_packets(network->roce.device) ||
        (capture_active && network->udp.watch.fd >= 0))
        return &own->udp.channel;
    if (!own->ring.channel) {
        roce_ring_connect(&own->ring);
        own->udp.holder.was_own |= own->ring.channel != NULL;
        if (network->udp.watch.fd < 0)
            own->peer.obstacle = own->ring.shortage ? NO_LINK : NULL;
    }
    return own->ring.channel ?: &own->udp.channel;
}

static struct roce_channel *choose(struct roce_peer *peer)
{
    struct network_peer *own = peer_of(peer);

    return own->ring.channel && !capture_active ? own->ring.channel : choose_afresh(own);
}

static UTIL_FLAT void flush(struct roce_device *roce)
{
    roce_packets_flush(&network_of(roce)->udp.stage);
    roce_rings_flush(&network_of(roce)->rings);
}

/* Closing the rings, and refusing new ones, spares their data path a check. */
static void reconsider(struct roce_device *roce)
{
    if (!needs_packets(roce->device))
        return;
    flush(roce);
    roce_ring_writers_close(&network_of(roce)->rings);
    if (!roce->device->port_active)
        roce_ring_readers_close(&network_of(roce)->rings);
    engine_note_pending_work(roce->engine); /* QPs may be waiting for room in a ring */
}

static void catch_up(struct roce_device *roce)
{
    roce_udp_catch_up(&network_of(roce)->udp);
    roce_rings_catch_up(&network_of(roce)->rings);
    util_list_for_each (peer, &roce->peers, struct roce_peer, node)
        if (roce_barrier_found_gone(&peer_of(peer)->barrier))
            roce_handovers_take_from(&network_of(roce)->handovers, peer->prefix);
    engine_run_idle_tasks(roce->engine);
    roce_receive_done(roce);
}

static struct roce_barrier *barrier_of(struct roce_peer *peer)
{
    return &peer_of(peer)->barrier;
}

static bool is_another_users(struct roce_peer *peer)
{
    const struct broker_holder *holder = &peer_of(peer)->udp.holder;

    return holder->foreign && !holder->verdict;
}

static enum roce_silence judge_silence(struct roce_peer *peer, uint64_t began, uint64_t ended)
{
    return roce_barrier_judge(&network_of(peer->roce)->barriers, peer, began, ended);
}

static bool UTIL_COLD add_final_ack(struct roce_device *roce, uint32_t *handle,
                                    const struct verbs_qp *qp, uint8_t opcode)
{
    struct broker_acks *acks = network_of(roce)->lease->acks;

    *handle = acks ? broker_acks_take(acks) : 0;
    if (*handle)
        acks->entries[*handle - 1] = (struct broker_ack){
            .local = qp->path.source,
            .remote = qp->path.destination,
            .dest_qp = qp->attr.dest_qp_num,
            .opcode = opcode,
            .traffic_class = qp->path.traffic_class,
        };
    return *handle;
}

/* The broker sends it, and a peer that has the table takes it: see broker/acks.h. */
static bool record_final_ack(struct roce_device *roce, uint32_t handle, uint32_t psn, uint32_t msn)
{
    struct broker_acks *acks = network_of(roce)->lease->acks;

    if (UTIL_UNLIKELY(!acks))
        return false;
    __atomic_store_n(&acks->entries[handle - 1].state, broker_ack_state(psn, msn),
                     __ATOMIC_RELEASE);
    return true;
}

static void share_final_acks(struct roce_peer *peer)
{
    roce_handover_begin(&network_of(peer->roce)->handovers, &peer_of(peer)->handover);
}

static void erase_final_ack(struct roce_device *roce, uint32_t handle)
{
    if (network_of(roce)->lease->acks)
        broker_acks_release(network_of(roce)->lease->acks, handle);
}

static int join(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group)
{
    return roce_udp_join(&network_of(roce)->udp, qp, group);
}

static void leave(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group)
{
    roce_udp_leave(&network_of(roce)->udp, qp, group);
}

int roce_attach(struct verbs_device *device, const struct roce_settings *settings)
{
    static const struct roce_network table = {
        .peer_size = sizeof(struct network_peer),
        .open = open_network,
        .close = close_network,
        .add_peer = add_peer,
        .choose = choose,
        .flush = flush,
        .reconsider = reconsider,
        .drop_peer = drop_peer,
        .renew_peer = renew_peer,
        .judge_silence = judge_silence,
        .add_final_ack = add_final_ack,
        .record_final_ack = record_final_ack,
        .erase_final_ack = erase_final_ack,
        .share_final_acks = share_final_acks,
        .join = join,
        .leave = leave,
    };
    /* Most of it is UDP's buffers, which take no memory until they are used. */
    struct network *network =
        mmap(NULL, sizeof(*network), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (network == MAP_FAILED)
        return -ENOMEM;
    madvise(network, sizeof(*network), MADV_NOHUGEPAGE);
    roce_device_init(&network->roce, device, &table);
    network->wire_only = settings->wire;
    network->hooks = (struct engine_hooks){.forked = on_fork, .exiting = on_exit_of_process};
    network->barriers = (struct roce_barriers){.roce = &network->roce,
                                               .catch_up = catch_up,
                                               .of_peer = barrier_of,
                                               .is_another_users = is_another_users};
    roce_handovers_init(&network->handovers, &network->barriers);
    roce_rings_init(&network->rings, &network->roce);
    roce_udp_init(&network->udp, &network->roce, settings->unbatched);
    return 0;
}

int roce_send_mad(struct verbs_device *device, const struct verbena_route *path, const void *mad,
                  size_t length)
{
    struct roce_device *roce = device->transport_state;
    struct network *network = network_of(roce);
    struct roce_peer *peer = roce_peer_get(roce, &path->destination, MANAGEMENT_QP);
    struct verbs_iov data = {1, {{(void *)mad, length}}};
    struct roce_burst burst = {
        .packet = {.opcode = VERBENA_UD | VERBENA_OP_SEND_ONLY,
                   .migrated = true,
                   .pkey = VERBS_PKEY,
                   .dest_qp = MANAGEMENT_QP,
                   .psn = network->management_psn++ & VERBENA_PSN_MASK,
                   .qkey = MANAGEMENT_QKEY,
                   .source_qp = MANAGEMENT_QP,
                   .payload_length = (uint32_t)length},
        .data = &data,
        .path = path,
        .mtu = ROCE_MAX_MTU,
    };

    if (!peer)
        return -ENOMEM;
    struct udp_peer *udp = &peer_of(peer)->udp;

    engine_add_hooks(roce->engine, &network->hooks);
    udp->holder.was_own = false; /* QP 1 belongs to whichever broker serves the address */
    udp->channel.link->send(&udp->channel, &burst);
    flush(roce);
    roce_port_counters(roce)->tx_packets++;
    roce_port_counters(roce)->tx_bytes += roce_wire_bytes(&burst.packet, 1, peer->outer_bytes);
    return 0;
}

bool roce_lacks_port(struct verbs_device *device)
{
    const struct network *network = network_of(device->transport_state);

    return network->roce.open && network->udp.watch.fd < 0;
}
