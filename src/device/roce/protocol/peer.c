/*
 * Destinations. All QPs that send to one share a congestion window, since what overflows is that
 * process's socket, and take turns when the window or the link is full.
 */
#include <stdlib.h>

#include "common/host/host.h"
#include "common/util/table.h"
#include "device/fault/fault.h"
#include "device/roce/protocol/protocol.h"

enum {
    WINDOW_START = 256 * 1024,
    WINDOW_STEP = 8 * 1024, /* the growth in a round trip, once there has been loss */
    /* A NAK shows that the path is alive. Only silence takes the window below one batch. */
    WINDOW_AFTER_NAK = 48 * 1024,
    WINDOW_LEAST = 2 * ROCE_MAX_MTU,
    WINDOW_BY_RING = 2 * 1024 * 1024, /* more than a core's own cache: see ring.c */
    WORTHWHILE_BURST = ROCE_TURN / 4,
    WHOLE_TURN = 2 * ROCE_TURN,
    SPARE_PEERS = 4096, /* with no users, kept for datagrams */
};

#define LOSS_MEMORY (10 * UTIL_SECOND)
#define STALL (100 * UTIL_MS)

struct util_list roce_peers = {&roce_peers, &roce_peers};

uint32_t roce_local_capacity = UINT32_MAX;

static struct util_table by_hash;
static struct util_list busy = {&busy, &busy}; /* peers that may have waiters */
static uint32_t peer_count, prune_at = SPARE_PEERS;

static bool poll_peers(struct engine_poller *poller);
static bool sleep_on_peers(struct engine_poller *poller, bool sleeping);
static struct engine_poller poller = {poll_peers, sleep_on_peers, {&poller.node, &poller.node}};

static uint64_t hash_of(const struct in6_addr *address, uint8_t prefix)
{
    uint64_t halves[2];

    memcpy(halves, address, sizeof(halves));
    return halves[0] * UINT64_C(0x9e3779b97f4a7c15) + halves[1] + prefix;
}

static uint32_t largest_window(const struct roce_peer *peer)
{
    return peer->local ? UTIL_MAX(UTIL_MIN(ROCE_WINDOW_MOST, roce_local_capacity), WINDOW_LEAST)
                       : ROCE_WINDOW_MOST;
}

struct roce_peer *roce_peer_get(const struct in6_addr *address, uint32_t qp_number)
{
    uint8_t prefix = (uint8_t)(qp_number >> 16);
    uint64_t hash = hash_of(address, prefix);

    for (struct roce_peer *peer = util_table_get(&by_hash, hash); peer; peer = peer->same_hash)
        if (peer->prefix == prefix && util_address_equal(&peer->address, address))
            return peer;
    if (peer_count >= prune_at)
        roce_peers_prune();

    int saved = errno;
    struct roce_peer *next = util_table_get(&by_hash, hash), *peer = calloc(1, sizeof(*peer));
    bool failed = !peer || util_table_put(&by_hash, hash, peer);
    errno = saved;
    if (failed) {
        free(peer);
        return NULL;
    }
    peer->address = *address;
    peer->prefix = prefix;
    peer->outer_bytes = (uint8_t)roce_outer_bytes(address);
    peer->local = host_is_local(address);
    peer->window = UTIL_MIN(WINDOW_START, largest_window(peer));
    peer->same_hash = next;
    util_list_init(&peer->waiters.qps);
    util_list_init(&peer->repliers.qps);
    util_list_init(&peer->busy_node);
    util_list_append(&roce_peers, &peer->node);
    peer_count++;
    return peer;
}

static void free_peer(struct roce_peer *peer)
{
    uint64_t hash = hash_of(&peer->address, peer->prefix);
    struct roce_peer *first = util_table_remove(&by_hash, hash), **link = &first;

    while (*link != peer)
        link = &(*link)->same_hash;
    *link = peer->same_hash;
    if (first)
        util_table_put(&by_hash, hash, first);
    util_list_remove(&peer->busy_node);
    util_list_remove(&peer->node);
    peer_count--;
    free(peer);
}

void roce_peers_prune(void)
{
    roce_network->flush();
    util_list_for_each (peer, &roce_peers, struct roce_peer, node) {
        /* A busy one may be in the middle of being resumed. */
        if (peer->users || !util_list_empty(&peer->busy_node))
            continue;
        if (roce_network->drop_peer)
            roce_network->drop_peer(peer);
        free_peer(peer);
    }
    prune_at = peer_count + SPARE_PEERS;
}

void roce_peers_forget(void)
{
    /* Inherited QPs may still point at them until they are forgotten in turn, so they stay. */
    util_list_for_each (peer, &roce_peers, struct roce_peer, node)
        util_list_remove(&peer->busy_node);
    util_list_init(&roce_peers);
    util_table_clear(&by_hash);
    peer_count = 0;
}

void roce_set_peer(struct roce_qp *rq, struct roce_peer *peer)
{
    if (rq->peer == peer)
        return;
    if (rq->peer) {
        rq->peer->in_flight -= rq->requester.charged;
        rq->peer->users--;
    }
    rq->requester.charged = 0;
    util_list_remove(&rq->waiting_node);
    util_list_remove(&rq->replying_node);
    rq->peer = peer;
    if (peer)
        peer->users++;
}

/* Turns */

static void enqueue(struct roce_peer *peer, struct util_list *queue, struct util_list *node)
{
    if (!util_list_empty(node))
        return;
    util_list_append(queue, node);
    if (util_list_empty(&peer->busy_node))
        util_list_append(&busy, &peer->busy_node);
    if (util_list_empty(&poller.node))
        engine_add_poller(TEMPORARY_ENGINE, &poller);
    engine_note_pending_work(TEMPORARY_ENGINE);
}

void roce_wait_with_peer(struct roce_qp *rq)
{
    enqueue(rq->peer, &rq->peer->waiters.qps, &rq->waiting_node);
}

void roce_wait_to_reply(struct roce_qp *rq)
{
    enqueue(rq->peer, &rq->peer->repliers.qps, &rq->replying_node);
}

/*
 * Counts what the first QP of a queue has sent. It keeps its place for a whole turn, however often
 * the link fills, since the memory of one QP stays in the caches and that of a thousand does not.
 */
static void charge_turn(struct roce_queue *queue, struct util_list *node, uint64_t sent, bool done)
{
    queue->turn_used += (uint32_t)sent;
    if (!done && queue->turn_used < WHOLE_TURN)
        return;
    queue->turn_used = 0;
    util_list_remove(node);
    if (!done)
        util_list_append(&queue->qps, node);
}

static bool resume_replies(struct roce_peer *peer)
{
    struct roce_queue *queue = &peer->repliers;
    uint64_t before = TEMPORARY_DEVICE->counters.port->tx_bytes;

    while (!util_list_empty(&queue->qps) &&
           TEMPORARY_DEVICE->counters.port->tx_bytes - before < ROCE_TURN) {
        struct roce_qp *rq = util_list_first(&queue->qps, struct roce_qp, replying_node);
        uint64_t start = TEMPORARY_DEVICE->counters.port->tx_bytes;
        enum roce_turn turn = roce_send_replies(rq);

        if (turn == ROCE_DONE)
            turn = roce_send_owed_ack(rq);
        charge_turn(queue, &rq->replying_node, TEMPORARY_DEVICE->counters.port->tx_bytes - start,
                    turn == ROCE_DONE);
        if (turn == ROCE_BLOCKED)
            break;
    }
    return TEMPORARY_DEVICE->counters.port->tx_bytes != before;
}

/* A full window is left to open some way, so that one batch and one answer serve many requests. */
static bool is_worth_resuming(const struct roce_peer *peer)
{
    return peer->link == COUNTERS_LINK_RING || peer->in_flight <= peer->window - peer->window / 4;
}

static bool resume_requests(struct roce_peer *peer)
{
    struct roce_queue *queue = &peer->waiters;
    uint64_t before = TEMPORARY_DEVICE->counters.port->tx_bytes;
    bool any = false;

    if (!is_worth_resuming(peer))
        return false;
    while (!util_list_empty(&queue->qps) &&
           TEMPORARY_DEVICE->counters.port->tx_bytes - before < ROCE_TURN) {
        struct roce_qp *rq = util_list_first(&queue->qps, struct roce_qp, waiting_node);
        uint64_t start = TEMPORARY_DEVICE->counters.port->tx_bytes;
        uint32_t psn = rq->requester.psn;
        bool was_idle = psn == rq->requester.acked, first_try = psn == rq->requester.sent;
        enum roce_turn turn = roce_transmit(rq, true);
        uint64_t sent = TEMPORARY_DEVICE->counters.port->tx_bytes - start;

        any |= sent || turn != ROCE_BLOCKED;
        /* A UD QP may have moved on to another peer's queue. */
        if (rq->peer != peer)
            continue;
        if (was_idle && rq->requester.psn != psn)
            roce_retry_turn_has_come(rq, first_try);
        charge_turn(queue, &rq->waiting_node, sent, turn == ROCE_DONE);
        if (!sent && turn == ROCE_BLOCKED)
            break;
    }
    return any;
}

static UTIL_OUT_OF_LINE bool resume_busy(void)
{
    bool any = false;

    util_list_for_each (peer, &busy, struct roce_peer, busy_node) {
        any |= resume_replies(peer);
        any |= resume_requests(peer);
        if (util_list_empty(&peer->waiters.qps) && util_list_empty(&peer->repliers.qps))
            util_list_remove(&peer->busy_node);
    }
    return any;
}

bool roce_peers_resume(void)
{
    return !util_list_empty(&busy) && resume_busy();
}

static bool poll_peers(struct engine_poller *unused UTIL_UNUSED)
{
    if (!roce_peers_resume())
        return false;
    roce_network->flush();
    return true;
}

static bool sleep_on_peers(struct engine_poller *self, bool sleeping)
{
    if (!sleeping || util_list_empty(&busy))
        return false;
    util_list_for_each (peer, &busy, struct roce_peer, busy_node)
        if (peer->full_since && roce_network->await_room)
            roce_network->await_room(peer);
    return poll_peers(self);
}

int32_t roce_room(struct roce_qp *rq, uint32_t wanted)
{
    struct roce_peer *peer = rq->peer;
    int32_t room = roce_network->room(peer);

    if (UTIL_LIKELY(room > 0 && (uint32_t)room >= UTIL_MIN(wanted, rq->mtu))) {
        peer->full_since = 0;
        return (uint32_t)room >= wanted ? (int32_t)wanted : room & -(int32_t)rq->mtu;
    }
    if (!peer->full_since)
        peer->full_since = engine_now(TEMPORARY_ENGINE);
    return ROCE_NO_ROOM;
}

bool roce_peer_is_stalled(const struct roce_peer *peer)
{
    return peer->full_since && TEMPORARY_ENGINE->time - peer->full_since > STALL;
}

/* The window */

uint32_t roce_window_allows(const struct roce_qp *rq, uint32_t wanted, bool divisible)
{
    const struct roce_peer *peer = rq->peer;
    bool by_ring = peer->link == COUNTERS_LINK_RING;
    uint32_t window = by_ring ? WINDOW_BY_RING : peer->window;
    uint32_t open = window - UTIL_MIN(peer->in_flight, window);

    /* A full ring holds data back, but not Reads, whose responses would queue up and time out. */
    if ((by_ring && divisible) || (uint64_t)wanted * rq->mtu <= open)
        return wanted;
    if (!divisible)
        return peer->in_flight ? 0 : wanted;
    /* Dribbling packets into every gap would undo the batching. */
    return open >= UTIL_MIN(WORTHWHILE_BURST, peer->window / 2) ? open / rq->mtu : 0;
}

bool roce_peer_is_lossy(const struct roce_peer *peer)
{
    return TEMPORARY_DEVICE->faults.spoils_packets ||
           (peer->loss_time && TEMPORARY_ENGINE->time - peer->loss_time < LOSS_MEMORY);
}

void roce_window_grow(struct roce_peer *peer, uint32_t acknowledged)
{
    if (peer->window >= ROCE_WINDOW_MOST)
        return;
    uint64_t growth =
        peer->cut_time ? (uint64_t)WINDOW_STEP * acknowledged / peer->window : acknowledged;

    peer->window = (uint32_t)UTIL_MIN(peer->window + growth, largest_window(peer));
}

void roce_window_cut(struct roce_peer *peer, bool timeout)
{
    uint32_t least = timeout ? WINDOW_LEAST : UTIL_MIN(peer->window, WINDOW_AFTER_NAK);

    /* The losses of one round trip, on however many QPs, are one event. */
    if (peer->cut_time && TEMPORARY_ENGINE->time - peer->cut_time < peer->round_trip)
        return;
    peer->cut_time = TEMPORARY_ENGINE->time;
    peer->window = UTIL_MAX(peer->window / 2, least);
}

/* The smoothing of RFC 6298. */
void roce_note_round_trip(struct roce_peer *peer, uint64_t sample)
{
    uint64_t mean = peer->round_trip ? peer->round_trip : sample;
    uint64_t error = sample > mean ? sample - mean : mean - sample;

    peer->round_trip_spread =
        peer->round_trip ? (3 * peer->round_trip_spread + error) / 4 : sample / 2;
    peer->round_trip = UTIL_MAX((7 * mean + sample) / 8, 1);
}
