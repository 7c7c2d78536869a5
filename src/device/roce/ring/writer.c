/* A ring to one peer: offering it, the link's table, and withdrawing it or giving its pages back.
 */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/util/sealed.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/broker/client.h"
#include "device/roce/ring/backlog.h"
#include "device/roce/ring/link.h"

/* After a refusal, no ring is tried for this long; twice as long after each further one. */
#define CONNECT_PAUSE UTIL_SECOND
enum {
    MOST_DOUBLINGS = 12
};
/* A reader that has not accepted by then is asked whether it has tried. */
#define ACCEPT_TIME (2 * UTIL_MS)
/* A ring that has carried nothing for this long gives its pages back. */
#define IDLE_TIME (500 * UTIL_MS)
/* The reader checks for a waiting writer without a fence, so now and then it misses one. */
#define ROOM_RECHECK UTIL_MS

struct ring_writer {
    struct roce_channel channel;
    struct ring_link *rings;
    struct ring_peer *own;
    struct util_list unpublished_node, node;
    struct engine_watch watch;
    struct ring_backlog backlog;
    bool backlogged;           /* UC and UD bursts go there */
    struct engine_timer check; /* for a ring that is not accepted, or has fallen idle */
    uint64_t offer_time;
    uint32_t cells_at_check;
    struct ring_out ring;
};

static struct ring_writer *writer_of(struct roce_channel *channel)
{
    return UTIL_CONTAINER(channel, struct ring_writer, channel);
}

static void publish(struct ring_writer *writer)
{
    if (UTIL_UNLIKELY(roce_ring_publish(&writer->ring)))
        roce_ring_doorbell(&writer->watch);
}

void roce_rings_flush(struct ring_link *rings)
{
    while (!util_list_empty(&rings->unpublished)) {
        struct ring_writer *writer =
            util_list_first(&rings->unpublished, struct ring_writer, unpublished_node);

        util_list_remove(&writer->unpublished_node);
        publish(writer);
        if (UTIL_UNLIKELY(!writer->check.armed))
            engine_timer_set(rings->roce->engine, &writer->check,
                             engine_now(rings->roce->engine) + IDLE_TIME);
    }
}

static bool write_burst(struct ring_writer *writer, const struct roce_burst *burst)
{
    if (util_list_empty(&writer->unpublished_node))
        util_list_append(&writer->rings->unpublished, &writer->unpublished_node);
    return roce_ring_write(&writer->ring, burst);
}

/* At once, since the burst has left the backlog and the process may be killed. */
static bool write_and_publish(void *writer, const struct roce_burst *burst)
{
    write_burst(writer, burst);
    publish(writer);
    return true;
}

static void ask_for_doorbell(struct ring_writer *writer)
{
    __atomic_store_n(&writer->ring.memory->writer_waits, 1, __ATOMIC_RELAXED);
    util_full_fence();
}

/* Returns whether all of it is in the ring. */
static bool UTIL_COLD drain_backlog(struct ring_writer *writer)
{
    ask_for_doorbell(writer);
    while (!roce_backlog_is_empty(&writer->backlog) && roce_ring_room(&writer->ring) > 0)
        roce_backlog_take(&writer->backlog, write_and_publish, writer);
    writer->backlogged = !roce_backlog_is_empty(&writer->backlog);
    roce_rings_flush(writer->rings);
    return !writer->backlogged;
}

/* The table */

static int32_t room(struct roce_channel *channel)
{
    struct ring_writer *writer = writer_of(channel);

    if (UTIL_UNLIKELY(writer->backlogged) && !drain_backlog(writer))
        return UTIL_MIN(roce_ring_room(&writer->ring), 0);
    return roce_ring_room(&writer->ring);
}

static int32_t backlog_room(struct roce_channel *channel)
{
    struct ring_writer *writer = writer_of(channel);

    if (!roce_backlog_has_room(&writer->backlog, writer->watch.fd))
        return ROCE_NO_ROOM;
    writer->backlogged = true;
    ask_for_doorbell(writer);
    return RING_MAX_BURST;
}

static bool send_burst(struct roce_channel *channel, const struct roce_burst *burst)
{
    struct ring_writer *writer = writer_of(channel);
    uint8_t service = burst->packet.opcode & VERBENA_SERVICE_MASK;

    if ((service == VERBENA_UC || service == VERBENA_UD) && UTIL_UNLIKELY(writer->backlogged))
        return roce_backlog_add(&writer->backlog, burst);
    if (!write_burst(writer, burst))
        return false;
    /* A sleeping reader can start on a long message while the rest is being copied. */
    if (burst->packet.payload_length == RING_MAX_BURST)
        publish(writer);
    return true;
}

static void expect_send(struct roce_channel *channel)
{
    roce_ring_prepare(&writer_of(channel)->ring);
}

static void await_room(struct roce_channel *channel)
{
    struct ring_link *rings = writer_of(channel)->rings;
    struct engine *engine = rings->roce->engine;

    ask_for_doorbell(writer_of(channel));
    if (!rings->room_recheck.armed)
        engine_timer_set(engine, &rings->room_recheck, engine->time + ROOM_RECHECK);
}

static UTIL_FLAT enum roce_progress transmit(struct roce_channel *channel, struct roce_qp *qp,
                                             bool scheduled)
{
    return roce_transmit_by(room, send_burst, channel, qp, scheduled);
}

static const struct roce_link table = {
    .shown_as = COUNTERS_LINK_RING,
    .lossless = true,
    .transmit = transmit,
    .room = room,
    .send = send_burst,
    .backlog_room = backlog_room,
    .expect_send = expect_send,
    .await_room = await_room,
};

/* A ring's life */

static void close_writer(struct ring_writer *writer)
{
    writer->own->channel = NULL;
    engine_timer_cancel(writer->rings->roce->engine, &writer->check);
    roce_backlog_close(&writer->backlog);
    util_list_remove(&writer->unpublished_node);
    util_list_remove(&writer->node);
    roce_ring_close_end(writer->rings, &writer->watch, writer->ring.memory);
    free(writer);
}

void roce_ring_disconnect(struct ring_peer *own)
{
    if (own->channel)
        close_writer(writer_of(own->channel));
}

void roce_ring_writers_close(struct ring_link *rings)
{
    util_list_for_each (writer, &rings->writers, struct ring_writer, node)
        close_writer(writer);
}

void roce_rings_fence(struct ring_link *rings, uint32_t number)
{
    rings->fence = number;
    util_list_for_each (writer, &rings->writers, struct ring_writer, node)
        roce_ring_fence(&writer->ring, number);
}

bool roce_rings_are_backlogged(struct ring_link *rings)
{
    util_list_for_each (writer, &rings->writers, struct ring_writer, node)
        if (writer->backlogged)
            return true;
    return false;
}

/* It may close the ring. One that goes unheeded is repeated at the next stray. */
static void take_redirection(struct ring_writer *writer)
{
    struct ring_memory *memory = writer->ring.memory;
    struct roce_device *root = writer->rings->roce->root;
    uint8_t engines[VERBS_LANES];

    /* Pairs with the reader's release, which follows the engines. */
    if (!__atomic_exchange_n(&memory->redirects, 0, __ATOMIC_ACQUIRE) ||
        !root->network->has_fallback(root) || roce_rings_are_backlogged(writer->rings) ||
        !verbs_has_spare_descriptors())
        return;
    for (unsigned lane = 0; lane < VERBS_LANES; lane++)
        engines[lane] = __atomic_load_n(&memory->engines[lane], __ATOMIC_RELAXED) % ENGINE_MAX;
    roce_peer_redirect(writer->own->peer, engines);
}

static bool reroute(void *context, const struct roce_burst *burst)
{
    struct roce_peer *peer = context;
    struct roce_channel *other = peer->roce->network->choose(peer);

    if (other->link->room(other) == ROCE_NO_ROOM)
        roce_port_counters(peer->roce)->send_errors++;
    else
        other->link->send(other, burst);
    return true;
}

static bool add_to_backlog_on(void *context, const struct roce_burst *burst)
{
    struct roce_device *roce = context;
    struct roce_peer *peer = roce_peer_get(roce, &burst->path->destination, burst->packet.dest_qp);
    struct roce_channel *channel = peer ? roce->network->choose(peer) : NULL;

    if (channel && channel->link != &table)
        return reroute(peer, burst);
    if (channel && backlog_room(channel) != ROCE_NO_ROOM)
        return send_burst(channel, burst);
    roce_port_counters(roce)->send_errors++;
    return true;
}

void UTIL_COLD roce_rings_take_backlogs(struct ring_link *to, struct ring_link *from)
{
    util_list_for_each (writer, &from->writers, struct ring_writer, node) {
        while (!roce_backlog_is_empty(&writer->backlog))
            roce_backlog_take(&writer->backlog, add_to_backlog_on, to->roce);
        writer->backlogged = false;
    }
    util_list_for_each (writer, &to->writers, struct ring_writer, node)
        if (writer->backlogged)
            drain_backlog(writer);
    to->roce->network->flush(to->roce);
}

/* Closes a ring unless it has been accepted, and sends what it holds by the peer's other link. */
static bool withdraw(struct ring_writer *writer)
{
    struct ring_peer *own = writer->own;
    struct roce_device *roce = writer->rings->roce;
    struct ring_in contents = {
        .memory = writer->ring.memory, .divert = reroute, .context = own->peer};

    if (!roce_ring_settle(writer->ring.memory, RING_WITHDRAWN))
        return false;
    own->channel = NULL;
    own->retry_time = UTIL_NEVER;
    own->shortage = true;
    for (int round = 0; round < RING_READS_PER_LAP && roce_ring_readable(&contents); round++)
        if (!roce_ring_read(&contents))
            break;
    while (!roce_backlog_is_empty(&writer->backlog))
        roce_backlog_take(&writer->backlog, reroute, own->peer);
    own->retry_time = roce->engine->time + (CONNECT_PAUSE << own->refusals);
    own->refusals += own->refusals < MOST_DOUBLINGS;
    close_writer(writer);
    roce->network->flush(roce);
    engine_note_pending_work(roce->engine); /* QPs may be waiting for room */
    return true;
}

static bool on_socket(struct engine_watch *watch, uint32_t events)
{
    struct ring_writer *writer = UTIL_CONTAINER(watch, struct ring_writer, watch);
    long result = util_recv(watch->fd, &(char){0}, 1, MSG_DONTWAIT);

    if ((result > 0 || result == -EAGAIN) && !(events & (EPOLLHUP | EPOLLERR))) {
        if (writer->backlogged)
            drain_backlog(writer);
        take_redirection(writer);
    } else if (!withdraw(writer)) {
        writer->own->retry_time = 0; /* a new process may follow at once */
        close_writer(writer);
    }
    return false;
}

/* Returns false if the reader has yet to read some of it. */
static bool release_pages(struct ring_writer *writer)
{
    size_t start = util_align(roce_ring_vacate(&writer->ring), (size_t)getpagesize());

    if (start)
        util_syscall(SYS_madvise, (long)((char *)writer->ring.memory + start),
                     (long)(sizeof(struct ring_memory) - start), MADV_REMOVE, 0, 0);
    return start;
}

static void on_check(struct engine_timer *timer)
{
    struct ring_writer *writer = UTIL_CONTAINER(timer, struct ring_writer, check);
    struct roce_device *roce = writer->rings->roce;
    struct engine *engine = roce->engine;
    uint64_t age = engine->time - writer->offer_time;

    /* A reader that is out of descriptors cannot even refuse. It passes a barrier all the same. */
    if (__atomic_load_n(&writer->ring.memory->state, __ATOMIC_RELAXED) == RING_OFFERED) {
        enum roce_silence silence =
            roce->network->judge_silence(writer->own->peer, writer->offer_time, writer->offer_time);

        if (silence == ROCE_UNREAD || silence == ROCE_PEER_GONE || !withdraw(writer))
            engine_timer_set(engine, timer, engine->time + UTIL_MIN(age / 2, IDLE_TIME));
        return;
    }
    writer->own->refusals = 0;
    if (writer->backlogged)
        drain_backlog(writer);
    if (writer->ring.cells_written != writer->cells_at_check || !release_pages(writer))
        engine_timer_set(engine, timer, engine->time + IDLE_TIME);
    writer->cells_at_check = writer->ring.cells_written;
}

void roce_ring_start(struct ring_peer *own, struct ring_memory *memory, int fd)
{
    struct engine *engine = own->rings->roce->engine;
    struct engine_watch watch = {.ready = on_socket, .fd = fd, .own_lock = true};
    struct ring_writer *writer = util_malloc_apart(sizeof(*writer));

    if (!writer) {
        roce_ring_close_end(own->rings, &watch, memory);
        return;
    }
    *writer = (struct ring_writer){.channel = {&table},
                                   .rings = own->rings,
                                   .own = own,
                                   .watch = watch,
                                   .check.expired = on_check,
                                   .offer_time = engine_now(engine),
                                   .ring.memory = memory};
    if (own->rings->fence)
        roce_ring_fence(&writer->ring, own->rings->fence);
    util_list_init(&writer->unpublished_node);
    util_list_append(&own->rings->writers, &writer->node);
    own->channel = &writer->channel;
    engine_timer_set(engine, &writer->check, engine->time + ACCEPT_TIME);
    if (fd >= 0 && engine_watch(engine, &writer->watch, EPOLLIN))
        close_writer(writer);
}

static void offer(struct ring_peer *own)
{
    const uint32_t version = RING_VERSION;
    int fd = broker_connect_prefix(own->rings->roce->device->broker, &own->peer->address,
                                   own->peer->prefix);
    int file = -1;
    struct ring_memory *memory =
        fd < 0 ? NULL : util_sealed_create("verbena-ring", sizeof(*memory), &file);

    if (memory)
        memory->engine = own->peer->engine;
    if (memory && !util_send_files(fd, &version, sizeof(version), &file, 1))
        roce_ring_start(own, memory, fd);
    else
        roce_ring_close_end(own->rings, &(struct engine_watch){.fd = fd}, memory);
    util_close(&file);
    own->shortage = !own->channel && fd != -ECONNREFUSED && fd != -EACCES;
}

void roce_ring_connect(struct ring_peer *own)
{
    struct engine *engine = own->rings->roce->engine;
    int cancel_state, saved = errno;

    if (engine->time < own->retry_time)
        return;
    own->retry_time = engine_now(engine) + CONNECT_PAUSE;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    offer(own);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved;
}
