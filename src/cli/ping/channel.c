/* The control connection, and other questions for the kernel's own network stack. */
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>

#include "cli/ping/protocol.h"
#include "common/util/clock.h"
#include "common/util/sys.h"

_Static_assert(sizeof(struct ping_message) == 64 && sizeof(struct ping_gid) == 112, "no padding");

int ping_await(int fd, short events, uint64_t deadline)
{
    for (;;) {
        uint64_t now = util_now();
        struct timespec left = util_timespec(deadline > now ? deadline - now : 0);
        int ready = ppoll(&(struct pollfd){fd, events, 0}, 1, &left, NULL);

        if (ready >= 0)
            return ready ? 0 : -ETIMEDOUT;
        if (errno != EINTR)
            return -errno;
    }
}

static int transfer(int fd, void *bytes, size_t size, short way, uint64_t deadline)
{
    for (size_t done = 0; done < size;) {
        int error = ping_await(fd, way, deadline);

        if (error)
            return error;
        ssize_t moved = way == POLLIN ? recv(fd, (char *)bytes + done, size - done, 0)
                                      : send(fd, (char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (!moved || (moved < 0 && errno != EAGAIN))
            return moved ? -errno : -ECONNRESET;
        done += UTIL_MAX(moved, 0);
    }
    return 0;
}

/* Turns `size` bytes of 32-bit numbers into network order, or back. */
static void swap_numbers(void *numbers, size_t size)
{
    for (uint32_t *number = numbers; size; size -= sizeof(*number), number++)
        *number = htonl(*number);
}

int ping_send_message(int fd, struct ping_message message, uint64_t deadline)
{
    message.version = PING_VERSION;
    swap_numbers(&message, offsetof(struct ping_message, address));
    return transfer(fd, &message, sizeof(message), POLLOUT, deadline);
}

int ping_receive_message(int fd, struct ping_message *message, uint64_t deadline)
{
    size_t first = sizeof(message->version);
    int error = transfer(fd, message, first, POLLIN, deadline);

    if (!error && ntohl(message->version) != PING_VERSION)
        return -EPROTO;
    if (!error)
        error = transfer(fd, (char *)message + first, sizeof(*message) - first, POLLIN, deadline);
    if (error)
        return error;
    swap_numbers(message, offsetof(struct ping_message, address));
    return message->error > EHWPOISON ? -EPROTO : 0;
}

int ping_send_gids(int fd, const struct ping_gids *gids, uint64_t deadline)
{
    int error = 0;

    for (unsigned i = 0; i < gids->count && !error; i++) {
        struct ping_gid gid = gids->items[i];

        swap_numbers(&gid, offsetof(struct ping_gid, address));
        error = transfer(fd, &gid, sizeof(gid), POLLOUT, deadline);
    }
    return error;
}

/* The name ends up in lines that people paste into a shell. */
static void make_plain(char *name, size_t size)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

    name[size - 1] = '\0';
    while (*(name += strspn(name, plain)))
        *name = '_';
}

int ping_receive_gids(int fd, struct ping_gids *gids, unsigned count, uint64_t deadline)
{
    if (count > PING_MAX_GIDS)
        return -EPROTO;
    for (gids->count = 0; gids->count < count; gids->count++) {
        struct ping_gid *gid = &gids->items[gids->count];
        int error = transfer(fd, gid, sizeof(*gid), POLLIN, deadline);

        if (error)
            return error;
        swap_numbers(gid, offsetof(struct ping_gid, address));
        make_plain(gid->device, sizeof(gid->device));
        if (gid->kind >= PING_KINDS || gid->prefix > 128 || gid->error > EHWPOISON)
            return -EPROTO;
    }
    return 0;
}

static int start_socket(int type, const struct in6_addr *from, const struct sockaddr_storage *to)
{
    struct sockaddr_storage source;
    int fd = socket(to->ss_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd >= 0 &&
        (!from || !bind(fd, (struct sockaddr *)&source, util_socket_address(&source, from, 0))) &&
        (!connect(fd, (const struct sockaddr *)to, sizeof(*to)) || errno == EINPROGRESS))
        return fd;
    int error = -errno;
    util_close(&fd);
    return error;
}

int ping_connect_start(const struct in6_addr *from, const struct sockaddr_storage *to)
{
    int fd = start_socket(SOCK_STREAM, from, to), yes = 1;

    if (fd >= 0)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
    return fd;
}

int ping_connect_finish(int fd, uint64_t deadline)
{
    int error = fd < 0 ? fd : ping_await(fd, POLLOUT, deadline);

    if (error)
        return error;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof(error)}) ? -errno
                                                                                     : -error;
}

int ping_check_route(const struct in6_addr *from, const struct in6_addr *to)
{
    struct sockaddr_storage target;

    util_socket_address(&target, to, 4791);
    int fd = start_socket(SOCK_DGRAM, from, &target), error = fd;
    if (fd >= 0)
        util_close(&fd);
    /* The last two come from prohibit and blackhole routes. Other errors say nothing of routes. */
    return error == -ENETUNREACH || error == -EHOSTUNREACH || error == -EACCES || error == -EINVAL
               ? -ENETUNREACH
               : 0;
}
