/* The real network: a ring to each process of this host that takes one, and UDP for the rest. */
#include "device/roce/network.h"

#include <sys/mman.h>

#include "common/host/cluster.h"
#include "common/host/host.h"
#include "device/capture/capture.h"
#include "device/roce/roce.h"

enum {
    MANAGEMENT_QP = 1,
};
#define MANAGEMENT_QKEY 0x80010000U

#define NO_LINK                                                                                   \
    "UDP port 4791 is taken, and this process or the peer's lacks the descriptors or the memory " \
    "for a ring; see `ulimit -a`"

static void close_links(struct network *network)
{
    roce_handovers_close(&network->handovers);
    roce_rings_close(&network->rings);
}

static void close_network(struct roce_device *root)
{
    roce_for_each (roce, root) {
        close_links(network_of(roce));
        roce_udp_close(&network_of(roce)->udp);
    }
    roce_barriers_close(&network_of(root)->barriers);
    network_of(root)->lacks_sockets = false;
    broker_release(root->device->broker);
}

static int open_links(struct network *network, const struct broker_lease *lease)
{
    unsigned index = network->roce.engine->index;

    network->lease = lease;
    if (!network->wire_only)
        roce_rings_open(&network->rings);
    roce_udp_open(&network->udp, lease->udp_fd);
    return roce_udp_listen(&network->udp, index ? lease->further_fds[index] : lease->udp_fd);
}

static int open_network(struct roce_device *root, uint8_t *prefix)
{
    struct network *network = network_of(root);
    int error = engine_start(root->engine)
                    ?: broker_hold(root->device->broker, network->wire_only, &network->lease);

    if (error)
        return error;
    engine_add_hooks(root->engine, &network->hooks);
    *prefix = network->lease->prefix;
    /* Another thread may have opened the network while broker_hold waited without the lock. */
    if (root->open) {
        broker_release(root->device->broker);
        return 0;
    }
    roce_for_each (roce, root)
        error = error ?: open_links(network_of(roce), network->lease);
    error = error ?: roce_barriers_open(&network->barriers, network->lease);
    error = error ?: roce_handovers_open(&network->handovers);
    if (!error && !network->wire_only)
        error = roce_rings_listen(&network->rings, network->lease->prefix_fd);
    if (error)
        close_network(root);
    return error;
}

static void on_fork(struct engine_hooks *hooks)
{
    struct network *root = UTIL_CONTAINER(hooks, struct network, hooks);

    roce_barriers_close(&root->barriers);
    roce_for_each (roce, &root->roce) {
        close_links(network_of(roce));
        roce_udp_forget(&network_of(roce)->udp);
        roce_device_forget(roce);
    }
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
    struct network_peer *own = network_peer_of(peer);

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
    roce_ring_disconnect(&network_peer_of(peer)->ring);
    roce_handover_end(&network_peer_of(peer)->handover);
    roce_barrier_forget_process(&network_peer_of(peer)->barrier);
    roce_udp_drop_peer(&network_peer_of(peer)->udp);
}

static void renew_peer(struct roce_peer *peer)
{
    network_peer_of(peer)->ring.retry_time = network_peer_of(peer)->handover.retry_time = 0;
    roce_handover_check(&network_peer_of(peer)->handover);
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
        (capture_active && network->lease->udp_fd >= 0))
        return &own->udp.channel;
    if (!own->ring.channel) {
        roce_ring_connect(&own->ring);
        own->udp.holder.was_own |= own->ring.channel != NULL;
        if (network->lease->udp_fd < 0)
            own->peer.obstacle = own->ring.shortage ? NO_LINK : NULL;
    }
    return own->ring.channel ?: &own->udp.channel;
}

static struct roce_channel *choose(struct roce_peer *peer)
{
    struct network_peer *own = network_peer_of(peer);

    return own->ring.channel && !capture_active ? own->ring.channel : choose_afresh(own);
}

static UTIL_OUT_OF_LINE UTIL_FLAT void flush_links(struct network *network)
{
    roce_packets_flush(&network->udp.stage);
    roce_rings_flush(&network->rings);
}

/* A round of arrivals often sends nothing. */
static void flush(struct roce_device *roce)
{
    struct network *network = network_of(roce);

    if (!util_list_empty(&network->rings.unpublished) || network->udp.stage.batch_count)
        flush_links(network);
}

/* Closing the rings, and refusing new ones, spares their data path a check. */
static void reconsider(struct roce_device *root)
{
    if (!needs_packets(root->device))
        return;
    roce_for_each (roce, root) {
        flush(roce);
        roce_ring_writers_close(&network_of(roce)->rings);
        if (!roce->device->port_active)
            roce_ring_readers_close(&network_of(roce)->rings);
        engine_note_pending_work(roce->engine); /* QPs may be waiting for room in a ring */
    }
}

static struct roce_barrier *barrier_of(struct roce_peer *peer)
{
    return &network_peer_of(peer)->barrier;
}

static bool is_another_users(struct roce_peer *peer)
{
    const struct broker_holder *holder = &network_peer_of(peer)->udp.holder;

    return holder->foreign && !holder->verdict;
}

static enum roce_silence judge_silence(struct roce_peer *peer, uint64_t began, uint64_t ended)
{
    return roce_barrier_judge(&network_of(peer->roce->root)->barriers, peer, began, ended);
}

static bool UTIL_COLD add_final_ack(struct roce_device *roce, uint32_t *handle,
                                    const struct verbs_qp *qp, uint8_t opcode)
{
    struct broker_acks *acks = network_of(roce)->lease->acks;

    pthread_mutex_lock(&network_of(roce->root)->acks_lock);
    *handle = acks ? broker_acks_take(acks) : 0;
    pthread_mutex_unlock(&network_of(roce->root)->acks_lock);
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
    roce_handover_begin(&network_of(peer->roce)->handovers, &network_peer_of(peer)->handover);
}

static void erase_final_ack(struct roce_device *roce, uint32_t handle)
{
    pthread_mutex_lock(&network_of(roce->root)->acks_lock);
    if (network_of(roce)->lease->acks)
        broker_acks_release(network_of(roce)->lease->acks, handle);
    pthread_mutex_unlock(&network_of(roce->root)->acks_lock);
}

static int join(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group)
{
    return roce_udp_join(&network_of(roce)->udp, qp, group);
}

static void leave(struct roce_device *roce, struct verbs_qp *qp, const struct in6_addr *group)
{
    roce_udp_leave(&network_of(roce)->udp, qp, group);
}

static bool has_fallback(struct roce_device *root)
{
    return !roce_lacks_port(root->device);
}

/* The capture has one buffer and one order. */
static bool may_spread(struct roce_device *root)
{
    return !capture_active && has_fallback(root) && !network_of(root)->lacks_sockets;
}

/* UDP needs nothing: the packets of any two sockets are in order once the kernel has them. */
static void reroute(struct roce_device *from, struct roce_device *to)
{
    flush(from);
    roce_rings_fence(&network_of(to)->rings,
                     __atomic_add_fetch(&network_of(to->root)->last_fence, 1, __ATOMIC_RELAXED));
    if (from != to && roce_rings_are_backlogged(&network_of(from)->rings))
        roce_rings_take_backlogs(&network_of(to)->rings, &network_of(from)->rings);
}

static struct network *new_network(void)
{
    /* Most of it is UDP's buffers, which take no memory until they are used. */
    struct network *network =
        mmap(NULL, sizeof(*network), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (network == MAP_FAILED)
        return NULL;
    madvise(network, sizeof(*network), MADV_NOHUGEPAGE);
    return network;
}

static void set_up_links(struct network *network, const struct roce_settings *settings)
{
    network->wire_only = settings->wire;
    roce_handovers_init(&network->handovers, &network_of(network->roce.root)->barriers);
    roce_rings_init(&network->rings, &network->roce);
    roce_udp_init(&network->udp, &network->roce, settings->unbatched);
}

static int serve(struct roce_device *root, struct engine *engine)
{
    struct network *first = network_of(root);

    roce_for_each (roce, root)
        if (roce_rings_are_backlogged(&network_of(roce)->rings))
            return -EBUSY;
    if (roce_on_engine(root, engine->index))
        return 0;
    struct network *network = new_network();

    if (!network)
        return -ENOMEM;
    roce_device_add(&network->roce, root, engine);
    set_up_links(network, &(struct roce_settings){first->wire_only, first->udp.unbatched});
    network->rings.sibling = first->rings.sibling;
    first->rings.sibling = &network->rings;
    return root->open ? open_links(network, first->lease) : 0;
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
        .serve = serve,
        .may_spread = may_spread,
        .has_fallback = has_fallback,
        .reroute = reroute,
        .take_strays = roce_take_strays,
        .renew_peer = renew_peer,
        .judge_silence = judge_silence,
        .add_final_ack = add_final_ack,
        .record_final_ack = record_final_ack,
        .erase_final_ack = erase_final_ack,
        .share_final_acks = share_final_acks,
        .join = join,
        .leave = leave,
    };
    struct network *network = new_network();

    if (!network)
        return -ENOMEM;
    roce_device_init(&network->roce, device, &table);
    pthread_mutex_init(&network->acks_lock, NULL);
    network->hooks = (struct engine_hooks){.forked = on_fork, .exiting = on_exit_of_process};
    network->barriers = (struct roce_barriers){.roce = &network->roce,
                                               .catch_up = roce_catch_up,
                                               .of_peer = barrier_of,
                                               .is_another_users = is_another_users};
    set_up_links(network, settings);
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
    struct udp_peer *udp = &network_peer_of(peer)->udp;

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
