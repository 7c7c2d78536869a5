/* The real network: a ring to each process of this host that takes one, and UDP for the rest. */
#include "device/broker/client.h"
#include "device/capture/capture.h"
#include "device/roce/barrier.h"
#include "device/roce/final_ack.h"
#include "device/roce/protocol/express.h"
#include "device/roce/protocol/protocol.h"
#include "device/roce/ring/link.h"
#include "device/roce/roce.h"
#include "device/roce/udp/udp.h"

enum {
    MANAGEMENT_QP = 1,
    ROUNDS_PER_SOCKET = 512, /* enough to read a full one */
};
#define MANAGEMENT_QKEY 0x80010000U

static bool wire_only, is_open;
static const struct broker_lease *lease;

static bool on_udp(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    return roce_udp_receive(watch->fd, roce_receive);
}

static struct engine_watch udp_watch = {.ready = on_udp, .data = true};

static void catch_up(void)
{
    for (int round = 0; round < ROUNDS_PER_SOCKET && udp_watch.fd >= 0; round++)
        if (!on_udp(&udp_watch, EPOLLIN))
            break;
    roce_ring_link_catch_up();
    engine_run_idle_tasks(TEMPORARY_ENGINE);
    roce_receive_done();
}

static void on_fork(struct engine_hooks *unused UTIL_UNUSED)
{
    roce_barrier_close();
    roce_ring_link_close();
    roce_udp_groups_forget();
    roce_udp_fault_forget();
    roce_udp_send_forget();
    roce_udp_sources_close();
    roce_udp_set_last_resort(-1);
    roce_peers_forget();
    is_open = false;
}

static void on_exit_of_process(struct engine_hooks *unused UTIL_UNUSED)
{
    roce_say_farewells();
    roce_udp_release_held();
}

static struct engine_hooks hooks = {.forked = on_fork, .exiting = on_exit_of_process};

static void close_network(void)
{
    is_open = false;
    roce_barrier_close();
    engine_unwatch(TEMPORARY_ENGINE, &udp_watch);
    roce_ring_link_close();
    if (!roce_udp_holds_packets() && !roce_udp_has_backlog())
        roce_udp_sources_close();
    roce_udp_set_last_resort(-1);
    broker_release(TEMPORARY_DEVICE->broker);
}

static void send_by_udp(struct roce_peer *peer, const struct roce_burst *burst)
{
    if (roce_udp_room(peer) == ROCE_NO_ROOM)
        TEMPORARY_DEVICE->counters.port->send_errors++;
    else
        roce_udp_send(peer, burst);
}

static int open_network(uint8_t *prefix)
{
    int error =
        engine_start(TEMPORARY_ENGINE) ?: broker_hold(TEMPORARY_DEVICE->broker, wire_only, &lease);

    if (error)
        return error;
    engine_add_hooks(TEMPORARY_ENGINE, &hooks);
    *prefix = lease->prefix;
    /* Another thread may have opened the network while broker_hold waited without the lock. */
    if (is_open) {
        broker_release(TEMPORARY_DEVICE->broker);
        return 0;
    }
    is_open = true;
    udp_watch.fd = lease->udp_fd;
    roce_udp_set_last_resort(lease->udp_fd);
    if (udp_watch.fd >= 0) {
        roce_udp_prepare_receiver(udp_watch.fd);
        roce_local_capacity = roce_udp_capacity(udp_watch.fd);
        error = engine_watch(TEMPORARY_ENGINE, &udp_watch, EPOLLIN);
    }
    if (!error)
        error = roce_barrier_open(lease, catch_up);
    if (!error && !wire_only)
        error = roce_ring_link_listen(lease->prefix_fd, send_by_udp);
    if (error)
        close_network();
    return error;
}

/* A tap sees only real packets. Without the port there can be none, and the ring has to do. */
static bool may_use_ring(const struct roce_peer *peer)
{
    return peer->local && !wire_only && (!capture_active || udp_watch.fd < 0);
}

static int32_t room(struct roce_peer *peer)
{
    if (may_use_ring(peer)) {
        if (UTIL_UNLIKELY(!peer->ring)) {
            roce_ring_link_connect(peer);
            peer->holder.was_own |= peer->ring != NULL;
        }
        if (UTIL_LIKELY(peer->ring != NULL)) {
            peer->link = COUNTERS_LINK_RING;
            return roce_ring_link_room(peer->ring);
        }
    }
    peer->link = COUNTERS_LINK_UDP;
    return roce_udp_room(peer);
}

static int32_t backlog_room(struct roce_peer *peer)
{
    return peer->link == COUNTERS_LINK_RING ? roce_ring_backlog_room(peer->ring) : ROCE_NO_ROOM;
}

static UTIL_FLAT bool send_burst(struct roce_peer *peer, const struct roce_burst *burst)
{
    return peer->link == COUNTERS_LINK_RING ? roce_ring_link_send(peer->ring, burst)
                                            : roce_udp_send(peer, burst);
}

static UTIL_FLAT void express(struct roce_qp *rq, bool may_request)
{
    struct ring_writer *writer = rq->peer->ring;

    if (writer && may_use_ring(rq->peer))
        roce_express_send(rq, roce_ring_link_use(writer), may_request);
}

static void expect_send(struct roce_peer *peer)
{
    if (peer->ring)
        roce_ring_prepare(&peer->ring->ring);
}

static void flush(void)
{
    roce_ring_link_flush();
    roce_udp_flush();
}

/* A full UDP socket has a timer of its own. */
static void await_room(struct roce_peer *peer)
{
    if (peer->ring)
        roce_ring_link_await_room(peer->ring);
}

static void drop_peer(struct roce_peer *peer)
{
    roce_ring_link_disconnect(peer);
}

static bool record_final_ack(struct roce_qp *rq)
{
    return roce_final_ack_record(lease, rq);
}

static void erase_final_ack(struct roce_qp *rq)
{
    roce_final_ack_erase(lease, rq);
}

void roce_configure(const struct roce_settings *settings)
{
    static const struct roce_network network = {
        .open = open_network,
        .close = close_network,
        .room = room,
        .send = send_burst,
        .flush = flush,
        .express = express,
        .judge_silence = roce_barrier_judge,
        .backlog_room = backlog_room,
        .expect_send = expect_send,
        .await_room = await_room,
        .record_final_ack = record_final_ack,
        .erase_final_ack = erase_final_ack,
        .drop_peer = drop_peer,
        .join = roce_udp_join,
        .leave = roce_udp_leave,
    };

    wire_only = settings->wire;
    roce_udp_unbatched = settings->unbatched;
    roce_network = &network;
}

int roce_send_mad(const struct verbena_route *path, const void *mad, size_t length)
{
    static uint32_t psn;
    struct roce_peer *peer = roce_peer_get(&path->destination, MANAGEMENT_QP);
    struct verbs_iov data = {1, {{(void *)mad, length}}};
    struct roce_burst burst = {
        .packet = {.opcode = VERBENA_UD | VERBENA_OP_SEND_ONLY,
                   .migrated = true,
                   .pkey = VERBS_PKEY,
                   .dest_qp = MANAGEMENT_QP,
                   .psn = psn++ & VERBENA_PSN_MASK,
                   .qkey = MANAGEMENT_QKEY,
                   .source_qp = MANAGEMENT_QP,
                   .payload_length = (uint32_t)length},
        .data = &data,
        .path = path,
        .mtu = ROCE_MAX_MTU,
    };

    if (!peer)
        return -ENOMEM;
    engine_add_hooks(TEMPORARY_ENGINE, &hooks);
    peer->holder.was_own = false; /* QP 1 belongs to whichever broker serves the address */
    roce_udp_send(peer, &burst);
    roce_udp_flush();
    TEMPORARY_DEVICE->counters.port->tx_packets++;
    TEMPORARY_DEVICE->counters.port->tx_bytes +=
        roce_wire_bytes(&burst.packet, 1, &path->destination);
    return 0;
}
