#include "common/counters/reader.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/counters/internal.h"
#include "common/host/user.h"
#include "common/util/clock.h"
#include "common/util/listeners.h"
#include "common/util/sys.h"

#define BATCH 512
#define PATIENCE UTIL_SECOND

/* Connections whose processes have yet to send their memfd. */
struct callers {
    struct pollfd waiting[BATCH];
    size_t count;
    int unread;
};

static struct ucred peer_of(int connection)
{
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t size = sizeof(peer);

    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer;
}

static bool may_read(int connection)
{
    return host_peer_is_own_user(connection) ||
           (geteuid() == 0 && host_uid_is_mapped(peer_of(connection).uid));
}

/* Maps `fd` and passes it on, or closes it. The seal rules out SIGBUS. */
static bool adopt(int fd, const struct ucred *peer, const struct counters_finder *finder)
{
    struct counters_view view = {.fd = fd, .pid = peer->pid, .uid = peer->uid};
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat file;
    void *pages = MAP_FAILED;

    if (seals >= 0 && (seals & F_SEAL_SHRINK) && !fstat(fd, &file) &&
        file.st_size == sizeof(*view.memory))
        pages = mmap(NULL, sizeof(*view.memory), PROT_READ, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED) {
        util_close(&fd);
        return false;
    }
    view.memory = pages;
    view.id = view.memory->header.id;
    bool usable = view.memory->header.magic == COUNTERS_MAGIC &&
                  view.memory->header.version == COUNTERS_VERSION;
    if (usable && !finder->known(finder->context, view.id))
        finder->found(finder->context, &view);
    else
        counters_view_close(&view);
    return usable;
}

static void hear(struct callers *callers, const struct counters_finder *finder)
{
    uint64_t deadline = util_now() + PATIENCE;

    for (uint64_t now; callers->count && (now = util_now()) < deadline;) {
        poll(callers->waiting, callers->count, (int)((deadline - now) / UTIL_MS) + 1);
        for (size_t i = callers->count; i-- > 0;) {
            struct pollfd *caller = &callers->waiting[i];
            if (!caller->revents)
                continue;
            struct ucred peer = peer_of(caller->fd);
            int fd;
            util_receive_files(caller->fd, &(char){0}, 1, &fd, 1, 0);
            if (fd >= 0 && !adopt(fd, &peer, finder))
                callers->unread++;
            util_close(&caller->fd);
            *caller = callers->waiting[--callers->count];
        }
    }
    for (; callers->count; callers->unread++)
        util_close(&callers->waiting[--callers->count].fd);
}

/* A stopped process cannot answer, but /proc gives its memfd to whoever could trace it. */
static bool copy_descriptor(const struct ucred *peer, long number,
                            const struct counters_finder *finder)
{
    static const char expected[] = "/memfd:verbena-counters";
    char path[64], target[sizeof(expected) - 1];

    snprintf(path, sizeof(path), "/proc/%d/fd/%ld", peer->pid, number);
    if (readlink(path, target, sizeof(target)) != sizeof(target) ||
        memcmp(target, expected, sizeof(target)) != 0)
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    return fd >= 0 && adopt(fd, peer, finder);
}

static void call(const char *name, struct callers *callers, const struct counters_finder *finder)
{
    char *end;
    uint64_t id = strtoull(name + strlen(COUNTERS_PROCESS_PREFIX), &end, 16);

    if (*end != '-' || finder->known(finder->context, id))
        return;
    struct util_unix_name address = util_unix_name("%s", name);
    int connection = util_unix_connect(SOCK_SEQPACKET, &address);
    if (connection >= 0) {
        struct ucred peer = peer_of(connection);
        if (may_read(connection) && !copy_descriptor(&peer, strtol(end + 1, NULL, 10), finder)) {
            callers->waiting[callers->count++] = (struct pollfd){connection, POLLIN, 0};
            return;
        }
    } else if (connection != -ECONNREFUSED) {
        callers->unread++;
    }
    util_close(&connection);
}

int counters_find(const struct counters_finder *finder)
{
    struct callers callers = {0};
    struct util_unix_name *names;
    int count = util_unix_listeners(COUNTERS_PROCESS_PREFIX, &names);

    if (count < 0)
        return count;
    for (int i = 0; i < count; i++) {
        call(names[i].address.sun_path + 1, &callers, finder);
        if (callers.count == BATCH)
            hear(&callers, finder);
    }
    free(names);
    hear(&callers, finder);
    return callers.unread;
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

void counters_seat_receive(int seat, const struct counters_finder *finder)
{
    struct callers callers = {0};

    for (int i = 0; i < BATCH; i++) {
        int connection = accept4(seat, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0)
            break;
        if (may_read(connection))
            callers.waiting[callers.count++] = (struct pollfd){connection, POLLIN, 0};
        else
            util_close(&connection);
    }
    hear(&callers, finder);
}

void counters_view_close(struct counters_view *view)
{
    munmap((void *)view->memory, sizeof(*view->memory));
    util_close(&view->fd);
}

bool counters_view_alive(const struct counters_view *view)
{
    struct flock lock = {.l_type = F_RDLCK, .l_len = 1};

    return !fcntl(view->fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* Unlike memcpy, it never sees half of an update. */
static void copy_words(void *to, const void *from, size_t size)
{
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        uint64_t word =
            __atomic_load_n((const uint64_t *)((const char *)from + i), __ATOMIC_ACQUIRE);
        memcpy((char *)to + i, &word, sizeof(word));
    }
}

/* A slot starts with its serial. */
static bool copy_slot(void *to, const uint32_t *serial, size_t size)
{
    uint32_t before = __atomic_load_n(serial, __ATOMIC_ACQUIRE);

    if (!(before & 1))
        return false;
    copy_words(to, serial, size);
    return __atomic_load_n(serial, __ATOMIC_ACQUIRE) == before;
}

void counters_view_header(const struct counters_view *view, struct counters_header *header)
{
    copy_words(header, &view->memory->header, sizeof(*header));
    header->device[sizeof(header->device) - 1] = '\0';
    header->transport[sizeof(header->transport) - 1] = '\0';
    header->command[sizeof(header->command) - 1] = '\0';
    header->qps_used = UTIL_MIN(header->qps_used, COUNTERS_MAX_QPS);
    header->endpoints_used = UTIL_MIN(header->endpoints_used, COUNTERS_MAX_ENDPOINTS);
    header->peers_used = UTIL_MIN(header->peers_used, COUNTERS_MAX_PEERS);
}

void counters_view_peer(const struct counters_view *view, uint32_t index,
                        struct counters_peer *peer)
{
    copy_words(peer, &view->memory->peers[index], sizeof(*peer));
}

bool counters_view_qp(const struct counters_view *view, uint32_t index, struct counters_qp *qp)
{
    return copy_slot(qp, &view->memory->qps[index].serial, sizeof(*qp));
}

bool counters_view_endpoint(const struct counters_view *view, uint32_t index,
                            struct counters_endpoint *endpoint)
{
    return copy_slot(endpoint, &view->memory->endpoints[index].serial, sizeof(*endpoint));
}
