#include "device/roce/ring/link.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/broker/client.h"
#include "device/roce/barrier.h"

/* After a refusal, UDP carries the traffic for this long; twice as long after each further one. */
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

/* Sealed, so that the writer cannot cut the memory from under the reader. */
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

struct ring_reader {
    struct ring_in ring; /* its memory is NULL until the writer's first message has come */
    struct util_list node;
    struct engine_watch watch;
};

static bool poll_rings(struct engine_poller *unused);
static bool sleep_on_rings(struct engine_poller *unused, bool sleeping);
static bool on_connection(struct engine_watch *watch, uint32_t events);

static struct util_list readers = {&readers, &readers}, writers = {&writers, &writers};
static struct util_list unpublished = {&unpublished, &unpublished};
static struct engine_poller poller = {poll_rings, sleep_on_rings, {&poller.node, &poller.node}};
static struct engine_watch listener = {.ready = on_connection, .fd = -1};
static void (*reroute)(struct roce_peer *peer, const struct roce_burst *burst);

static void ring_bell(const struct engine_watch *watch)
{
    util_send(watch->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Returns false once the other side has closed. */
static bool silence_bell(const struct engine_watch *watch, uint32_t events)
{
    char bell;
    long result = util_recv(watch->fd, &bell, 1, MSG_DONTWAIT);

    return (result > 0 || result == -EAGAIN) && !(events & (EPOLLHUP | EPOLLERR));
}

static struct ring_memory *map_ring(int fd)
{
    void *memory =
        mmap(NULL, sizeof(struct ring_memory), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    return memory == MAP_FAILED ? NULL : memory;
}

static void close_end(struct engine_watch *watch, struct util_list *node,
                      struct ring_memory *memory)
{
    int saved = errno;

    engine_unwatch(TEMPORARY_ENGINE, watch);
    util_close(&watch->fd);
    util_list_remove(node);
    if (memory)
        munmap(memory, sizeof(*memory));
    errno = saved;
}

/* The reader */

static void close_reader(struct ring_reader *reader)
{
    close_end(&reader->watch, &reader->node, reader->ring.memory);
    free(reader);
}

/* Returns false if the ring had to be closed. */
static bool read_some(struct ring_reader *reader)
{
    bool sound = roce_ring_read(&reader->ring);

    if (!sound) {
        TEMPORARY_DEVICE->counters.port->malformed_packets++;
        close_reader(reader);
    } else if (UTIL_UNLIKELY(roce_ring_take_flag(&reader->ring.memory->writer_waits))) {
        ring_bell(&reader->watch);
    }
    return sound;
}

static bool poll_rings(struct engine_poller *unused UTIL_UNUSED)
{
    bool work = false;

    util_list_for_each (reader, &readers, struct ring_reader, node) {
        if (reader->ring.memory && roce_ring_readable(&reader->ring)) {
            read_some(reader);
            work = true;
        }
    }
    if (work)
        roce_receive_done();
    return work;
}

static bool sleep_on_rings(struct engine_poller *unused UTIL_UNUSED, bool sleeping)
{
    bool work = false;

    util_list_for_each (reader, &readers, struct ring_reader, node)
        if (reader->ring.memory)
            __atomic_store_n(&reader->ring.memory->reader_sleeps, sleeping, __ATOMIC_RELAXED);
    if (!sleeping)
        return false;
    util_full_fence(); /* pairs with the one in roce_ring_publish */
    util_list_for_each (reader, &readers, struct ring_reader, node)
        work |= reader->ring.memory && roce_ring_readable(&reader->ring);
    return work;
}

/* Returns 0, -EAGAIN, or another error if the writer sent something else than a ring. */
static int receive_ring(struct ring_reader *reader)
{
    uint32_t version = 0;
    struct stat file;
    int fd;
    long length = util_receive_files(reader->watch.fd, &version, sizeof(version), &fd, 1, 0);

    if (fd < 0)
        return length < 0 ? (int)length : -EPROTO;
    int seals = fcntl(fd, F_GET_SEALS);
    if (version == RING_VERSION && seals >= 0 && (seals & SEALS) == SEALS &&
        fstat(fd, &file) == 0 && file.st_size == sizeof(struct ring_memory))
        reader->ring.memory = map_ring(fd);
    util_close(&fd);
    return reader->ring.memory && roce_ring_settle(reader->ring.memory, RING_ACCEPTED) ? 0
                                                                                       : -EPROTO;
}

static bool on_reader_socket(struct engine_watch *watch, uint32_t events)
{
    struct ring_reader *reader = UTIL_CONTAINER(watch, struct ring_reader, watch);
    int error = reader->ring.memory ? 0 : receive_ring(reader);

    if (error) {
        if (error != -EAGAIN)
            close_reader(reader);
        return false;
    }
    if (silence_bell(watch, events))
        return poll_rings(NULL);
    /* What the writer sent before it went still counts. A ring holds only so many cells. */
    bool open = true;
    for (int round = 0; open && round < RING_CELLS && roce_ring_readable(&reader->ring); round++)
        open = read_some(reader);
    if (open)
        close_reader(reader);
    roce_receive_done();
    return true;
}

static void on_listen_again(struct engine_timer *timer UTIL_UNUSED)
{
    engine_watch(TEMPORARY_ENGINE, &listener, EPOLLIN);
}

static struct engine_timer listen_again = {.expired = on_listen_again};

static bool on_connection(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    int fd = broker_accept_prefix(TEMPORARY_DEVICE->broker);
    struct ring_reader *reader = fd < 0 ? NULL : calloc(1, sizeof(*reader));

    if (fd == -EMFILE || fd == -ENFILE || fd == -ENOMEM || fd == -ENOBUFS) {
        /* The connection stays readable, so look away for a while. */
        engine_unwatch(TEMPORARY_ENGINE, watch);
        engine_timer_set(TEMPORARY_ENGINE, &listen_again, TEMPORARY_ENGINE->time + 100 * UTIL_MS);
    }
    if (!reader) {
        util_close(&fd);
        return false;
    }
    reader->watch = (struct engine_watch){.ready = on_reader_socket, .fd = fd};
    util_list_append(&readers, &reader->node);
    if (engine_watch(TEMPORARY_ENGINE, &reader->watch, EPOLLIN))
        close_reader(reader);
    else
        on_reader_socket(&reader->watch, EPOLLIN);
    return true;
}

void roce_ring_link_catch_up(void)
{
    for (int round = 0; round < SOMAXCONN && listener.fd >= 0; round++)
        if (!on_connection(&listener, EPOLLIN))
            break;
    util_list_for_each (reader, &readers, struct ring_reader, node) {
        int error = reader->ring.memory ? 0 : receive_ring(reader);

        if (error && error != -EAGAIN)
            close_reader(reader);
    }
    for (int round = 0; round < RING_READS_PER_LAP && poll_rings(NULL); round++)
        continue;
}

int roce_ring_link_listen(int prefix_fd, void (*by_other_link)(struct roce_peer *peer,
                                                               const struct roce_burst *burst))
{
    reroute = by_other_link;
    listener.fd = prefix_fd;
    if (listen(prefix_fd, SOMAXCONN))
        return -errno;
    engine_add_poller(TEMPORARY_ENGINE, &poller);
    return engine_watch(TEMPORARY_ENGINE, &listener, EPOLLIN);
}

/* The writer */

void roce_ring_link_disconnect(struct roce_peer *peer)
{
    struct ring_writer *writer = peer->ring;

    if (!writer)
        return;
    peer->ring = NULL;
    engine_timer_cancel(TEMPORARY_ENGINE, &writer->check);
    roce_backlog_clear(&writer->backlog);
    util_list_remove(&writer->unpublished_node);
    close_end(&writer->watch, &writer->node, writer->ring.memory);
    free(writer);
}

static bool write_if_room(void *writer, const struct roce_burst *burst)
{
    struct ring_out *ring = roce_ring_link_use(writer);

    return roce_ring_room(ring) > 0 && roce_ring_write(ring, burst);
}

/* Returns whether all of it is in the ring. */
static bool UTIL_COLD drain_backlog(struct ring_writer *writer)
{
    __atomic_store_n(&writer->ring.memory->writer_waits, 1, __ATOMIC_RELAXED);
    util_full_fence();
    writer->backlogged = !roce_backlog_drain(&writer->backlog, write_if_room, writer);
    roce_ring_link_flush();
    return !writer->backlogged;
}

/* A ring that is read by its own writer. */
struct withdrawal {
    struct ring_in ring;
    struct roce_peer *peer;
};

static void reroute_from_ring(struct ring_in *ring, const struct roce_burst *burst)
{
    reroute(UTIL_CONTAINER(ring, struct withdrawal, ring)->peer, burst);
}

static bool reroute_from_backlog(void *peer, const struct roce_burst *burst)
{
    reroute(peer, burst);
    return true;
}

/* Closes a ring unless it has been accepted, and sends what it holds by the other link. */
static bool withdraw(struct ring_writer *writer)
{
    struct roce_peer *peer = writer->peer;
    struct withdrawal own = {{.memory = writer->ring.memory, .divert = reroute_from_ring}, peer};

    if (!roce_ring_settle(writer->ring.memory, RING_WITHDRAWN))
        return false;
    for (int round = 0; round < RING_READS_PER_LAP && roce_ring_readable(&own.ring); round++)
        if (!roce_ring_read(&own.ring))
            break;
    roce_backlog_drain(&writer->backlog, reroute_from_backlog, peer);
    peer->ring_retry_time = TEMPORARY_ENGINE->time + (CONNECT_PAUSE << peer->ring_refusals);
    peer->ring_refusals += peer->ring_refusals < MOST_DOUBLINGS;
    roce_ring_link_disconnect(peer);
    roce_network->flush();
    engine_note_pending_work(TEMPORARY_ENGINE); /* QPs may be waiting for room */
    return true;
}

static bool on_writer_socket(struct engine_watch *watch, uint32_t events)
{
    struct ring_writer *writer = UTIL_CONTAINER(watch, struct ring_writer, watch);

    if (silence_bell(watch, events)) {
        if (writer->backlogged)
            drain_backlog(writer);
    } else if (!withdraw(writer)) {
        writer->peer->ring_retry_time = 0; /* a new process may follow at once */
        roce_ring_link_disconnect(writer->peer);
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
    uint64_t age = TEMPORARY_ENGINE->time - writer->offer_time;

    /* A reader that is out of descriptors cannot even refuse. It passes a barrier all the same. */
    if (__atomic_load_n(&writer->ring.memory->state, __ATOMIC_RELAXED) == RING_OFFERED) {
        enum roce_silence silence =
            roce_barrier_judge(writer->peer, writer->offer_time, writer->offer_time);

        if (silence == ROCE_UNREAD || silence == ROCE_PEER_GONE || !withdraw(writer))
            engine_timer_set(TEMPORARY_ENGINE, timer,
                             TEMPORARY_ENGINE->time + UTIL_MIN(age / 2, IDLE_TIME));
        return;
    }
    writer->peer->ring_refusals = 0;
    if (writer->backlogged)
        drain_backlog(writer);
    if (writer->ring.cells_written != writer->cells_at_check || !release_pages(writer))
        engine_timer_set(TEMPORARY_ENGINE, timer, TEMPORARY_ENGINE->time + IDLE_TIME);
    writer->cells_at_check = writer->ring.cells_written;
}

static bool send_ring(struct ring_writer *writer)
{
    int fd = memfd_create("verbena-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    uint32_t version = RING_VERSION;

    if (fd >= 0 && ftruncate(fd, sizeof(struct ring_memory)) == 0 &&
        fcntl(fd, F_ADD_SEALS, SEALS) == 0)
        writer->ring.memory = map_ring(fd);
    bool sent = writer->ring.memory &&
                !util_send_files(writer->watch.fd, &version, sizeof(version), &fd, 1);
    util_close(&fd);
    return sent;
}

static void connect_to(struct roce_peer *peer)
{
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof(struct ring_memory))
        return;
    int fd = broker_connect_prefix(TEMPORARY_DEVICE->broker, &peer->address, peer->prefix);
    struct ring_writer *writer =
        fd < 0 ? NULL : aligned_alloc(_Alignof(struct ring_writer), sizeof(*writer));

    if (!writer) {
        util_close(&fd);
        return;
    }
    *writer = (struct ring_writer){.watch = {.ready = on_writer_socket, .fd = fd}};
    writer->peer = peer;
    writer->check.expired = on_check;
    roce_backlog_init(&writer->backlog);
    roce_stores_init(&writer->ring.stores, RING_NARROW_SIZE);
    util_list_init(&writer->unpublished_node);
    util_list_append(&writers, &writer->node);
    peer->ring = writer;
    if (!send_ring(writer) || engine_watch(TEMPORARY_ENGINE, &writer->watch, EPOLLIN)) {
        roce_ring_link_disconnect(peer);
        return;
    }
    writer->offer_time = engine_now(TEMPORARY_ENGINE);
    engine_timer_set(TEMPORARY_ENGINE, &writer->check, TEMPORARY_ENGINE->time + ACCEPT_TIME);
}

void roce_ring_link_connect(struct roce_peer *peer)
{
    int cancel_state, saved = errno;

    if (TEMPORARY_ENGINE->time < peer->ring_retry_time)
        return;
    peer->ring_retry_time = engine_now(TEMPORARY_ENGINE) + CONNECT_PAUSE;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    connect_to(peer);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved;
}

struct ring_out *roce_ring_link_use(struct ring_writer *writer)
{
    if (util_list_empty(&writer->unpublished_node))
        util_list_append(&unpublished, &writer->unpublished_node);
    return &writer->ring;
}

int32_t roce_ring_link_room(struct ring_writer *writer)
{
    if (UTIL_UNLIKELY(writer->backlogged) && !drain_backlog(writer))
        return UTIL_MIN(roce_ring_room(&writer->ring), 0);
    return roce_ring_room(&writer->ring);
}

int32_t roce_ring_backlog_room(struct ring_writer *writer)
{
    if (roce_backlog_is_full(&writer->backlog))
        return ROCE_NO_ROOM;
    writer->backlogged = true;
    __atomic_store_n(&writer->ring.memory->writer_waits, 1, __ATOMIC_RELAXED);
    return RING_MAX_BURST;
}

bool roce_ring_link_send(struct ring_writer *writer, const struct roce_burst *burst)
{
    uint8_t service = burst->packet.opcode & VERBENA_SERVICE_MASK;

    if (UTIL_UNLIKELY(writer->backlogged) && (service == VERBENA_UC || service == VERBENA_UD))
        return roce_backlog_add(&writer->backlog, burst);
    if (!roce_ring_write(roce_ring_link_use(writer), burst))
        return false;
    /* A sleeping reader can start on a long message while the rest is being copied. */
    if (burst->packet.payload_length == RING_MAX_BURST && roce_ring_publish(&writer->ring))
        ring_bell(&writer->watch);
    return true;
}

static UTIL_OUT_OF_LINE void publish_all(void)
{
    while (!util_list_empty(&unpublished)) {
        struct ring_writer *writer =
            util_list_first(&unpublished, struct ring_writer, unpublished_node);

        util_list_remove(&writer->unpublished_node);
        if (UTIL_UNLIKELY(roce_ring_publish(&writer->ring)))
            ring_bell(&writer->watch);
        if (UTIL_UNLIKELY(!writer->check.armed))
            engine_timer_set(TEMPORARY_ENGINE, &writer->check,
                             engine_now(TEMPORARY_ENGINE) + IDLE_TIME);
    }
}

void roce_ring_link_flush(void)
{
    if (!util_list_empty(&unpublished))
        publish_all();
}

/* Waking the thread is all that it takes. */
static void on_room_recheck(struct engine_timer *timer UTIL_UNUSED)
{
}

void roce_ring_link_await_room(struct ring_writer *writer)
{
    static struct engine_timer recheck = {.expired = on_room_recheck};

    __atomic_store_n(&writer->ring.memory->writer_waits, 1, __ATOMIC_RELAXED);
    util_full_fence();
    if (!recheck.armed)
        engine_timer_set(TEMPORARY_ENGINE, &recheck, TEMPORARY_ENGINE->time + ROOM_RECHECK);
}

void roce_ring_link_close(void)
{
    engine_timer_cancel(TEMPORARY_ENGINE, &listen_again);
    engine_unwatch(TEMPORARY_ENGINE, &listener);
    listener.fd = -1;
    engine_remove_poller(TEMPORARY_ENGINE, &poller);
    util_list_for_each (reader, &readers, struct ring_reader, node)
        close_reader(reader);
    util_list_for_each (writer, &writers, struct ring_writer, node)
        roce_ring_link_disconnect(writer->peer);
}
