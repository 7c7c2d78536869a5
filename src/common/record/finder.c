#include "common/record/finder.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/host/user.h"
#include "common/util/clock.h"
#include "common/util/listeners.h"
#include "common/util/sys.h"

#define BATCH 512
#define PATIENCE UTIL_SECOND

struct search {
    const struct record_kind *kind;
    const struct record_finder *finder;
    struct pollfd waiting[BATCH]; /* connections whose processes have yet to send their memfd */
    size_t count;
};

const char *record_problem_text(enum record_problem problem)
{
    static const char *const texts[RECORD_PROBLEMS] = {
        [RECORD_FINE] = "is readable",
        [RECORD_SILENT] = "was not handed over, as the process does not answer",
        [RECORD_DAMAGED] = "is damaged",
        [RECORD_OTHER_RELEASE] = "is from another release of Verbena",
        [RECORD_NO_ROOM] = "cannot be opened, for lack of memory or descriptors",
    };

    return texts[problem];
}

/* The seal rules out SIGBUS. Asking for it first also keeps us from reading a pipe or a device. */
static enum record_problem check_file(const struct record_kind *kind, int fd, uint64_t *id)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct record_header header;
    struct stat file;

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) ||
        pread(fd, &header, sizeof(header), 0) != sizeof(header) || header.magic != kind->magic)
        return RECORD_DAMAGED;
    if (header.version != kind->version)
        return RECORD_OTHER_RELEASE;
    *id = header.id;
    return file.st_size == (off_t)kind->size ? RECORD_FINE : RECORD_DAMAGED;
}

enum record_problem record_view_open(struct record_view *view, const struct record_kind *kind,
                                     int fd)
{
    uint64_t id = 0;
    enum record_problem problem = check_file(kind, fd, &id);

    *view = (struct record_view){.fd = -1};
    if (!problem) {
        void *pages = mmap(NULL, kind->size, PROT_READ, MAP_SHARED, fd, 0);

        if (pages != MAP_FAILED) {
            *view = (struct record_view){.fd = fd, .memory = pages, .size = kind->size, .id = id};
            return RECORD_FINE;
        }
        problem = errno == ENOMEM ? RECORD_NO_ROOM : RECORD_DAMAGED;
    }
    util_close(&fd);
    return problem;
}

void record_view_close(struct record_view *view)
{
    if (view->memory)
        munmap((void *)view->memory, view->size);
    view->memory = NULL;
    util_close(&view->fd);
}

bool record_view_alive(const struct record_view *view)
{
    struct flock lock = {.l_type = F_RDLCK, .l_len = 1};

    return !fcntl(view->fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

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

static bool is_known(const struct record_finder *finder, uint64_t id)
{
    return finder->known && finder->known(finder->context, id);
}

static void miss(const struct record_finder *finder, pid_t pid, enum record_problem problem)
{
    if (finder->missed)
        finder->missed(finder->context, pid, problem);
}

/* Maps `fd` and passes it on, or closes it. */
static void adopt(const struct search *search, int fd, const struct ucred *peer)
{
    struct record_view view;
    enum record_problem problem = record_view_open(&view, search->kind, fd);

    view.pid = peer->pid;
    view.uid = peer->uid;
    if (problem)
        miss(search->finder, peer->pid, problem);
    else if (is_known(search->finder, view.id))
        record_view_close(&view);
    else
        search->finder->found(search->finder->context, &view);
}

static void hear(struct search *search)
{
    uint64_t deadline = util_now() + PATIENCE;

    for (uint64_t now; search->count && (now = util_now()) < deadline;) {
        poll(search->waiting, search->count, (int)((deadline - now) / UTIL_MS) + 1);
        for (size_t i = search->count; i-- > 0;) {
            struct pollfd *caller = &search->waiting[i];
            if (!caller->revents)
                continue;
            struct ucred peer = peer_of(caller->fd);
            int fd;
            if (util_receive_files(caller->fd, &(char){0}, 1, &fd, 1, 0) == -EMFILE)
                miss(search->finder, peer.pid, RECORD_NO_ROOM);
            if (fd >= 0)
                adopt(search, fd, &peer);
            util_close(&caller->fd);
            *caller = search->waiting[--search->count];
        }
    }
    while (search->count) {
        int *connection = &search->waiting[--search->count].fd;

        miss(search->finder, peer_of(*connection).pid, RECORD_SILENT);
        util_close(connection);
    }
}

/* A stopped process cannot answer, but /proc gives its memfd to whoever could trace it. */
static bool copy_descriptor(const struct search *search, const struct ucred *peer, long number)
{
    char path[64], expected[48], target[sizeof(expected)];
    int length = snprintf(expected, sizeof(expected), "/memfd:verbena-%s", search->kind->name);

    snprintf(path, sizeof(path), "/proc/%d/fd/%ld", peer->pid, number);
    if (readlink(path, target, sizeof(target)) < length || memcmp(target, expected, length) != 0)
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd >= 0)
        adopt(search, fd, peer);
    return fd >= 0;
}

/* `numbers` is what follows the prefix in `name`. */
static void call(struct search *search, const struct util_unix_name *name, const char *numbers)
{
    const struct record_finder *finder = search->finder;
    char *end;
    uint64_t id = strtoull(numbers, &end, 16);

    if (*end != '-' || is_known(finder, id))
        return;
    int connection = util_unix_connect(SOCK_SEQPACKET, name);
    if (connection < 0) {
        if (connection != -ECONNREFUSED)
            miss(finder, 0, connection == -EAGAIN ? RECORD_SILENT : RECORD_NO_ROOM);
        return;
    }
    struct ucred peer = peer_of(connection);

    if (may_read(connection) && !copy_descriptor(search, &peer, strtol(end + 1, NULL, 10)))
        search->waiting[search->count++] = (struct pollfd){connection, POLLIN, 0};
    else
        util_close(&connection);
}

int record_find(const struct record_kind *kind, const struct record_finder *finder)
{
    struct search search = {.kind = kind, .finder = finder};
    struct util_unix_name *names;
    char prefix[48];
    int length = snprintf(prefix, sizeof(prefix), RECORD_SOCKET_PREFIX, kind->name);
    int count = util_unix_listeners(prefix, &names);

    if (count < 0)
        return count;
    for (int i = 0; i < count; i++) {
        call(&search, &names[i], names[i].address.sun_path + 1 + length);
        if (search.count == BATCH)
            hear(&search);
    }
    free(names);
    hear(&search);
    return 0;
}

void record_receive(const struct record_kind *kind, int listener,
                    const struct record_finder *finder)
{
    struct search search = {.kind = kind, .finder = finder};

    for (int i = 0; i < BATCH; i++) {
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0)
            break;
        if (may_read(connection))
            search.waiting[search.count++] = (struct pollfd){connection, POLLIN, 0};
        else
            util_close(&connection);
    }
    hear(&search);
}

void record_copy(void *to, const void *from, size_t size)
{
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
        uint64_t word =
            __atomic_load_n((const uint64_t *)((const char *)from + i), __ATOMIC_ACQUIRE);
        memcpy((char *)to + i, &word, sizeof(word));
    }
}

bool record_copy_slot(void *to, const uint32_t *serial, size_t size)
{
    uint32_t before = __atomic_load_n(serial, __ATOMIC_ACQUIRE);

    if (!(before & 1))
        return false;
    record_copy(to, serial, size);
    return __atomic_load_n(serial, __ATOMIC_ACQUIRE) == before;
}
