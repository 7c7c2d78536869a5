/* A device's rings: accepting them, and reading. */
#include <stdlib.h>
#include <sys/mman.h>

#include "common/util/sealed.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/broker/client.h"
#include "device/roce/ring/backlog.h"
#include "device/roce/ring/link.h"

enum {
    MOST_FENCES = 256 /* in one catching up */
};

struct ring_reader {
    struct ring_in ring; /* its memory is NULL until the writer's first message has come */
    struct ring_link *rings;
    struct util_list node;
    struct engine_watch watch;
    struct ring_backlog backlog;
    bool ended;      /* the writer has gone; what it sent before still counts */
    bool fence_seen; /* before the other rings were last read */
};

UTIL_OUT_OF_LINE void roce_ring_doorbell(const struct engine_watch *watch)
{
    util_send(watch->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void roce_ring_close_end(struct ring_link *rings, struct engine_watch *watch,
                         struct ring_memory *memory)
{
    int saved = errno;

    engine_unwatch(rings->roce->engine, watch);
    util_close(&watch->fd);
    if (memory)
        munmap(memory, sizeof(*memory));
    errno = saved;
}

static void UTIL_COLD close_reader(struct ring_reader *reader)
{
    util_list_remove(&reader->node);
    roce_backlog_close(&reader->backlog);
    roce_ring_close_end(reader->rings, &reader->watch, reader->ring.memory);
    free(reader);
}

/* It may close the ring. */
static inline void read_some(struct ring_reader *reader)
{
    if (UTIL_UNLIKELY(!roce_ring_read(&reader->ring))) {
        roce_port_counters(reader->ring.roce)->malformed_packets++;
        close_reader(reader);
        return;
    }
    if (UTIL_UNLIKELY(reader->ring.stopped))
        roce_note_stray(reader->ring.roce);
    if (UTIL_UNLIKELY(roce_ring_take_flag(&reader->ring.memory->writer_waits)))
        roce_ring_doorbell(&reader->watch);
}

static bool poll_rings(struct engine_poller *poller)
{
    struct ring_link *rings = UTIL_CONTAINER(poller, struct ring_link, poller);
    bool work = false;

    util_list_for_each (reader, &rings->readers, struct ring_reader, node) {
        if (reader->ring.memory && roce_ring_readable(&reader->ring) && !reader->ring.stopped) {
            read_some(reader);
            work = true;
        }
    }
    if (work)
        roce_receive_done(rings->roce);
    return work;
}

static bool sleep_on_rings(struct engine_poller *poller, bool sleeping)
{
    struct ring_link *rings = UTIL_CONTAINER(poller, struct ring_link, poller);
    bool work = false;

    util_list_for_each (reader, &rings->readers, struct ring_reader, node)
        if (reader->ring.memory)
            __atomic_store_n(&reader->ring.memory->reader_sleeps, sleeping, __ATOMIC_RELAXED);
    if (!sleeping)
        return false;
    util_full_fence(); /* pairs with the one in roce_ring_publish */
    util_list_for_each (reader, &rings->readers, struct ring_reader, node)
        work |= reader->ring.memory && roce_ring_readable(&reader->ring);
    return work;
}

/* Returns whether the reader has its memory. It is closed if the writer has sent something else, or
 * our port is down. */
static bool receive_memory(struct ring_reader *reader)
{
    uint32_t version = 0;
    int fd;

    if (reader->ring.memory)
        return true;
    if (util_receive_files(reader->watch.fd, &version, sizeof(version), &fd, 1, 0) == -EAGAIN)
        return false;
    if (reader->ring.roce->device->port_active && version == RING_VERSION)
        reader->ring.memory =
            util_sealed_map(fd, sizeof(struct ring_memory), PROT_READ | PROT_WRITE);
    util_close(&fd);
    if (reader->ring.memory && roce_ring_settle(reader->ring.memory, RING_ACCEPTED))
        return true;
    close_reader(reader);
    return false;
}

/* Returns false once the writer has closed, and all that it sent has been taken. */
static bool take_doorbell(struct ring_reader *reader)
{
    int fd;
    long result = util_receive_files(reader->watch.fd, &(char){0}, 1, &fd, 1, 0);

    if (UTIL_UNLIKELY(fd >= 0)) {
        roce_backlog_adopt(&reader->backlog, fd);
        util_close(&fd);
    }
    return result > 0 || result == -EAGAIN || result == -EMFILE;
}

static bool on_socket(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct ring_reader *reader = UTIL_CONTAINER(watch, struct ring_reader, watch);
    struct ring_link *rings = reader->rings;

    if (!receive_memory(reader))
        return false;
    if (take_doorbell(reader))
        return poll_rings(&rings->poller);
    reader->ended = true;
    engine_unwatch(rings->roce->engine, watch);
    roce_note_stray(rings->roce); /* its backlog may be for any engine */
    return true;
}

static bool on_connection(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct ring_link *rings = UTIL_CONTAINER(watch, struct ring_link, listener.watch);
    struct engine *engine = rings->roce->engine;
    int fd = broker_accept_prefix(rings->roce->device->broker);
    struct ring_reader *reader = fd < 0 ? NULL : util_malloc_apart(sizeof(*reader));

    if (fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM || fd == -ENOBUFS)
        engine_listener_back_off(engine, &rings->listener);
    if (!reader) {
        util_close(&fd);
        return false;
    }
    *reader = (struct ring_reader){.ring.roce = rings->roce,
                                   .rings = rings,
                                   .watch = {.ready = on_socket, .fd = fd, .own_lock = true}};
    util_list_append(&rings->readers, &reader->node);
    if (engine_watch(engine, &reader->watch, EPOLLIN))
        close_reader(reader);
    else
        on_socket(&reader->watch, EPOLLIN);
    return true;
}

/* Catching up */

/* Gives the ring to the engine that its writer means it for. */
static void hand_over(struct ring_link *root, struct ring_reader *reader)
{
    uint32_t index = __atomic_load_n(&reader->ring.memory->engine, __ATOMIC_RELAXED);
    struct ring_link *to = root;

    while (to && to->roce->engine->index != index)
        to = to->sibling;
    if (!to || to == reader->rings || engine_start(to->roce->engine))
        return;
    if (engine_watch_move(reader->rings->roce->engine, to->roce->engine, &reader->watch)) {
        to = reader->rings;
        reader->ended |= engine_watch(to->roce->engine, &reader->watch, EPOLLIN) != 0;
    }
    util_list_remove(&reader->node);
    util_list_append(&to->readers, &reader->node);
    reader->rings = to;
    reader->ring.roce = to->roce;
    engine_note_pending_work(to->roce->engine);
}

static void redirect(struct ring_reader *reader)
{
    struct ring_memory *memory = reader->ring.memory;

    if (!verbs_has_spare_descriptors())
        return;
    roce_for_each (roce, reader->ring.roce)
        verbs_for_each_lane (lane, ~roce->foreign_lanes)
            __atomic_store_n(&memory->engines[lane], roce->engine->index, __ATOMIC_RELAXED);
    if (!__atomic_exchange_n(&memory->redirects, 1, __ATOMIC_RELEASE))
        roce_ring_doorbell(&reader->watch);
}

/* Lets every ring go on that has not stopped at a fence. */
static void prepare_readers(struct ring_link *root)
{
    for (int round = 0; round < SOMAXCONN && root->listener.watch.fd >= 0; round++)
        if (!on_connection(&root->listener.watch, EPOLLIN))
            break;
    for (struct ring_link *rings = root; rings; rings = rings->sibling) {
        util_list_for_each (reader, &rings->readers, struct ring_reader, node) {
            if (!receive_memory(reader))
                continue;
            if (reader->ring.stopped && !reader->ring.fence) {
                reader->ring.stopped = false;
                redirect(reader);
            }
            if (rings == root)
                hand_over(root, reader);
        }
    }
}

static void note_fences(struct ring_link *root)
{
    for (struct ring_link *rings = root; rings; rings = rings->sibling)
        util_list_for_each (reader, &rings->readers, struct ring_reader, node)
            reader->fence_seen = reader->ring.fence;
}

static struct ring_reader *at_lowest_fence(struct ring_link *root)
{
    struct ring_reader *lowest = NULL;

    for (struct ring_link *rings = root; rings; rings = rings->sibling)
        util_list_for_each (reader, &rings->readers, struct ring_reader, node)
            if (reader->ring.fence && (!lowest || reader->ring.fence < lowest->ring.fence))
                lowest = reader;
    return lowest;
}

static void close_ended(struct ring_link *root)
{
    for (struct ring_link *rings = root; rings; rings = rings->sibling) {
        util_list_for_each (reader, &rings->readers, struct ring_reader, node) {
            if (reader->ended && !reader->ring.stopped) {
                roce_backlog_receive(&reader->backlog, rings->roce);
                close_reader(reader);
            }
        }
    }
}

/*
 * What a fence waits for was published before it, and lies behind lower fences only. So it has been
 * read once every ring has been read after the fence was seen, and no lower fence is left.
 */
void roce_rings_catch_up(struct ring_link *root)
{
    for (int fences = 0; fences < MOST_FENCES; fences++) {
        note_fences(root);
        prepare_readers(root);
        for (struct ring_link *rings = root; rings; rings = rings->sibling)
            for (int round = 0; round < RING_READS_PER_LAP && poll_rings(&rings->poller); round++)
                continue;
        close_ended(root);

        struct ring_reader *lowest = at_lowest_fence(root);

        if (!lowest)
            return;
        if (lowest->fence_seen) {
            lowest->ring.fence = 0;
            lowest->ring.stopped = false;
        }
    }
    roce_note_stray(root->roce);
}

/* Waking the thread is all that it takes: the protocol then asks for room again. */
static void on_room_recheck(struct engine_timer *timer UTIL_UNUSED)
{
}

void roce_rings_init(struct ring_link *rings, struct roce_device *roce)
{
    *rings = (struct ring_link){.roce = roce,
                                .poller = {.poll = poll_rings, .sleep = sleep_on_rings},
                                .listener.watch = {.ready = on_connection, .fd = -1},
                                .room_recheck = {.expired = on_room_recheck, .own_lock = true}};
    util_list_init(&rings->readers);
    util_list_init(&rings->writers);
    util_list_init(&rings->unpublished);
    util_list_init(&rings->poller.node);
}

void roce_rings_open(struct ring_link *rings)
{
    engine_add_poller(rings->roce->engine, &rings->poller);
}

int roce_rings_listen(struct ring_link *root, int prefix_fd)
{
    root->listener.watch.fd = prefix_fd;
    if (listen(prefix_fd, SOMAXCONN))
        return -errno;
    return engine_watch(root->roce->engine, &root->listener.watch, EPOLLIN);
}

void roce_ring_readers_close(struct ring_link *rings)
{
    util_list_for_each (reader, &rings->readers, struct ring_reader, node)
        close_reader(reader);
}

void roce_rings_close(struct ring_link *rings)
{
    struct engine *engine = rings->roce->engine;

    engine_listener_stop(engine, &rings->listener);
    rings->listener.watch.fd = -1;
    engine_remove_poller(engine, &rings->poller);
    roce_ring_readers_close(rings);
    roce_ring_writers_close(rings);
}
