/*
 * Destinations. All QPs that send to one share a congestion window, since what overflows is that
 * process's socket, and are served round-robin when the window or the link is full.
 */
#include <stdlib.h>

#include "common/util/sys.h"
#include "device/roce/protocol/protocol.h"

enum {
    WINDOW_START = 256 * 1024,
    WINDOW_STEP = 8 * 1024, /* the growth in a round trip, once there has been loss */
    /* A NAK shows that the path is alive. Only silence takes the window below one batch. */
    WINDOW_AFTER_NAK = 48 * 1024,
    WINDOW_LEAST = 2 * ROCE_MAX_MTU,
    WINDOW_MOST = 1024 * 1024,
    READ_WINDOW = 2 * 1024 * 1024, /* on a link that needs no other */
    WORTHWHILE_BURST = ROCE_QUANTUM / 4,
    QUEUE_QUANTUM = 2 * ROCE_QUANTUM,
    SPARE_PEERS = 4096, /* with no users, kept for datagrams */
};

#define LOSS_MEMORY (10 * UTIL_SECOND)
#define STALL (100 * UTIL_MS)

static uint64_t hash_of(const struct in6_addr *address, uint8_t prefix, uint8_t engine)
{
    uint64_t halves[2];

    memcpy(halves, address, sizeof(halves));
    return halves[0] * UINT64_C(0x9e3779b97f4a7c15) + halves[1] + prefix + (engine << 8);
}

static uint32_t largest_window(const struct roce_peer *peer)
{
    return peer->local || peer->cluster_host
               ? UTIL_MAX(UTIL_MIN(WINDOW_MOST, peer->roce->local_capacity), WINDOW_LEAST)
               : WINDOW_MOST;
}

struct roce_peer *roce_peer_find(struct roce_device *roce, const struct in6_addr *address,
                                 uint8_t prefix, uint8_t engine)
{
    struct util_table *table = &roce->peers_by_hash;
    uint64_t hash = hash_of(address, prefix, engine);

    for (struct roce_peer *peer = util_table_get(table, hash); peer; peer = peer->same_hash)
        if (peer->prefix == prefix && peer->engine == engine &&
            util_address_equal(&peer->address, address))
            return peer;
    if (roce->peer_count >= roce->prune_at)
        roce_peers_prune(roce);

    UTIL_KEEP_ERRNO;
    struct roce_peer *next = util_table_get(table, hash);
    struct roce_peer *peer = util_alloc_apart(roce->network->peer_size);
    if (!peer || util_table_put(table, hash, peer)) {
        free(peer);
        return NULL;
    }
    *peer = (struct roce_peer){.roce = roce,
                               .address = *address,
                               .prefix = prefix,
                               .engine = engine,
                               .outer_bytes = roce_outer_bytes(address),
                               .same_hash = next};
    roce->network->add_peer(peer);
    peer->window = UTIL_MIN(WINDOW_START, largest_window(peer));
    util_list_init(&peer->requesters.qps);
    util_list_init(&peer->responders.qps);
    util_list_init(&peer->busy_node);
    util_list_append(&roce->peers, &peer->node);
    roce->peer_count++;
    return peer;
}

UTIL_OUT_OF_LINE struct roce_peer *roce_peer_get(struct roce_device *roce,
                                                 const struct in6_addr *address, uint32_t qp_number)
{
    uint8_t prefix = (uint8_t)(qp_number >> 16);
    struct roce_peer *peer = roce_peer_find(roce, address, prefix, 0);
    uint8_t engine = peer ? peer->engines[verbs_lane_of(qp_number)] : 0;

    return engine ? roce_peer_find(roce, address, prefix, engine) : peer;
}

static void free_peer(struct roce_device *roce, struct roce_peer *peer)
{
    uint64_t hash = hash_of(&peer->address, peer->prefix, peer->engine);
    struct roce_peer *first = util_table_remove(&roce->peers_by_hash, hash), **place = &first;

    while (*place != peer)
        place = &(*place)->same_hash;
    *place = peer->same_hash;
    if (first)
        util_table_put(&roce->peers_by_hash, hash, first);
    if (roce->network->drop_peer)
        roce->network->drop_peer(peer);
    util_list_remove(&peer->node);
    roce->peer_count--;
    free(peer);
}

void roce_peers_prune(struct roce_device *roce)
{
    roce_flush(roce);
    /* A busy one may be in the middle of being resumed. */
    util_list_for_each (peer, &roce->peers, struct roce_peer, node)
        if (!peer->users && util_list_empty(&peer->busy_node))
            free_peer(roce, peer);
    roce->prune_at = roce->peer_count + SPARE_PEERS;
}

void roce_set_peer(struct roce_qp *qp, struct roce_peer *peer)
{
    if (qp->peer == peer)
        return;
    if (qp->peer) {
        qp->peer->in_flight -= qp->requester.charged;
        qp->peer->users--;
    }
    qp->requester.charged = 0;
    util_list_remove(&qp->requester_node);
    util_list_remove(&qp->responder_node);
    qp->peer = peer;
    if (peer)
        peer->users++;
}

/* Scheduling */

static UTIL_OUT_OF_LINE void enqueue(struct roce_peer *peer, struct roce_queue *queue,
                                     struct util_list *node)
{
    struct roce_device *roce = peer->roce;

    if (!util_list_empty(node))
        return;
    util_list_append(&queue->qps, node);
    if (util_list_empty(&peer->busy_node))
        util_list_append(&roce->busy, &peer->busy_node);
    if (util_list_empty(&roce->poller.node))
        engine_add_poller(roce->engine, &roce->poller);
    engine_note_pending_work(roce->engine);
}

void roce_queue_requester(struct roce_qp *qp)
{
    enqueue(qp->peer, &qp->peer->requesters, &qp->requester_node);
}

void roce_queue_responder(struct roce_qp *qp)
{
    enqueue(qp->peer, &qp->peer->responders, &qp->responder_node);
}

/*
 * Counts what the first QP of a queue has sent. It keeps its place for a whole quantum, however
 * often the link fills, since the memory of one QP stays in the caches and that of many does not.
 */
static void charge(struct roce_queue *queue, struct util_list *node, uint32_t sent, bool done)
{
    queue->quantum_used += sent;
    if (!done && queue->quantum_used < QUEUE_QUANTUM)
        return;
    queue->quantum_used = 0;
    util_list_remove(node);
    if (!done)
        util_list_append(&queue->qps, node);
}

static bool resume_responders(struct roce_peer *peer)
{
    struct roce_queue *queue = &peer->responders;
    uint32_t before = peer->bytes_sent;

    while (!util_list_empty(&queue->qps) && peer->bytes_sent - before < ROCE_QUANTUM) {
        struct roce_qp *qp = util_list_first(&queue->qps, struct roce_qp, responder_node);
        uint32_t start = peer->bytes_sent;
        enum roce_progress progress = roce_send_responses(qp);

        if (progress == ROCE_DONE) {
            struct roce_sender sender = roce_choose(qp);

            progress = roce_send_owed_ack(sender.room, sender.send, sender.channel, qp);
        }
        charge(queue, &qp->responder_node, peer->bytes_sent - start, progress == ROCE_DONE);
        if (progress == ROCE_BLOCKED)
            break;
    }
    return peer->bytes_sent != before;
}

static bool resume_requesters(struct roce_peer *peer)
{
    struct roce_queue *queue = &peer->requesters;
    uint32_t before = peer->bytes_sent;
    bool any = false;

    /* A full window is left to open by a quarter, so that one batch and one ACK serve many QPs. */
    if (peer->link->needs_window && peer->in_flight > peer->window - peer->window / 4)
        return false;
    while (!util_list_empty(&queue->qps) && peer->bytes_sent - before < ROCE_QUANTUM) {
        struct roce_qp *qp = util_list_first(&queue->qps, struct roce_qp, requester_node);
        uint32_t start = peer->bytes_sent, psn = qp->requester.psn;
        bool was_idle = psn == qp->requester.unacked_psn, first_try = psn == qp->requester.next_psn;
        enum roce_progress progress = roce_transmit(qp, true);
        uint32_t sent = peer->bytes_sent - start;

        any |= sent || progress != ROCE_BLOCKED || qp->peer != peer;
        /* A UD QP may have moved on to another peer's queue. */
        if (qp->peer != peer)
            continue;
        if (was_idle && qp->requester.psn != psn)
            roce_retry_dequeued(qp, first_try);
        charge(queue, &qp->requester_node, sent, progress == ROCE_DONE);
        if (!sent && progress == ROCE_BLOCKED)
            break;
    }
    return any;
}

static UTIL_OUT_OF_LINE bool resume_busy(struct roce_device *roce)
{
    bool any = false;

    util_list_for_each (peer, &roce->busy, struct roce_peer, busy_node) {
        any |= resume_responders(peer);
        any |= resume_requesters(peer);
        if (util_list_empty(&peer->requesters.qps) && util_list_empty(&peer->responders.qps))
            util_list_remove(&peer->busy_node);
    }
    return any;
}

bool roce_peers_resume(struct roce_device *roce)
{
    return !util_list_empty(&roce->busy) && resume_busy(roce);
}

static bool poll_peers(struct engine_poller *poller)
{
    struct roce_device *roce = UTIL_CONTAINER(poller, struct roce_device, poller);

    if (!roce_peers_resume(roce))
        return false;
    roce_flush(roce);
    return true;
}

static bool sleep_on_peers(struct engine_poller *poller, bool sleeping)
{
    struct roce_device *roce = UTIL_CONTAINER(poller, struct roce_device, poller);

    if (!sleeping)
        return false;
    util_list_for_each (peer, &roce->busy, struct roce_peer, busy_node) {
        struct roce_channel *channel = peer->full_since ? roce->network->choose(peer) : NULL;

        if (channel && channel->link->await_room)
            channel->link->await_room(channel);
    }
    return poll_peers(poller);
}

void roce_peers_init(struct roce_device *roce)
{
    util_list_init(&roce->peers);
    util_list_init(&roce->busy);
    roce->peer_count = 0;
    roce->prune_at = SPARE_PEERS;
    roce->poller = (struct engine_poller){.poll = poll_peers, .sleep = sleep_on_peers};
    util_list_init(&roce->poller.node);
}

bool roce_peer_is_stalled(const struct roce_peer *peer)
{
    return peer->full_since && peer->roce->engine->time - peer->full_since > STALL;
}

/* The window */

uint32_t roce_window_allows(const struct roce_qp *qp, uint32_t wanted, bool divisible)
{
    const struct roce_peer *peer = qp->peer;
    /* Any link's `room` lets Read requests through, whose responses could queue up and time out. */
    uint32_t window = peer->link->needs_window ? peer->window : READ_WINDOW;
    uint32_t open = window - UTIL_MIN(peer->in_flight, window);

    if ((uint64_t)wanted * qp->mtu <= open)
        return wanted;
    if (!divisible)
        return peer->in_flight ? 0 : wanted;
    /* Sending a few packets whenever a few are acknowledged would undo the batching. */
    return open >= UTIL_MIN(WORTHWHILE_BURST, peer->window / 2) ? open / qp->mtu : 0;
}

bool roce_peer_has_shown_loss(const struct roce_peer *peer)
{
    return peer->loss_time && peer->roce->engine->time - peer->loss_time < LOSS_MEMORY;
}

void roce_window_grow(struct roce_peer *peer, uint32_t acknowledged)
{
    if (peer->window >= WINDOW_MOST)
        return;
    uint64_t growth =
        peer->cut_time ? (uint64_t)WINDOW_STEP * acknowledged / peer->window : acknowledged;

    peer->window = (uint32_t)UTIL_MIN(peer->window + growth, largest_window(peer));
}

void roce_window_cut(struct roce_peer *peer, bool timeout)
{
    uint32_t least = timeout ? WINDOW_LEAST : UTIL_MIN(peer->window, WINDOW_AFTER_NAK);

    /* The losses of one round trip, on however many QPs, are one event. */
    if (peer->cut_time && peer->roce->engine->time - peer->cut_time < peer->round_trip)
        return;
    peer->cut_time = peer->roce->engine->time;
    peer->window = UTIL_MAX(peer->window / 2, least);
}

/* The smoothing of RFC 6298. */
UTIL_OUT_OF_LINE void roce_note_round_trip(struct roce_peer *peer, uint64_t sample)
{
    uint64_t mean = peer->round_trip ? peer->round_trip : sample;
    uint64_t error = sample > mean ? sample - mean : mean - sample;

    peer->round_trip_spread =
        peer->round_trip ? (3 * peer->round_trip_spread + error) / 4 : sample / 2;
    peer->round_trip = UTIL_MAX((7 * mean + sample) / 8, 1);
}
