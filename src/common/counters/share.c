/* Hands the process's memfd to readers: to those who call, and to the exporters that run. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/host/user.h"
#include "common/util/random.h"
#include "common/util/sys.h"

#define CALLERS_PER_TURN 16

static int memfd = -1, listener = -1;

socklen_t counters_socket_name(struct sockaddr_un *address, const char *format, ...)
{
    va_list arguments;

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    va_start(arguments, format);
    vsnprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, format, arguments);
    va_end(arguments);
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

int counters_socket(void)
{
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* Sends the memfd, if the other end is root or our own user. */
static void offer(int connection)
{
    union counters_control control = {0};
    char version = COUNTERS_VERSION;
    struct iovec data = {&version, 1};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};

    if (!host_peer_is_trusted(connection))
        return;
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    control.header.cmsg_len = CMSG_LEN(sizeof(memfd));
    memcpy(CMSG_DATA(&control.header), &memfd, sizeof(memfd));
    util_sendmsg(connection, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void offer_to_exporters(uid_t user)
{
    for (unsigned seat = 0; seat < COUNTERS_EXPORT_SEATS; seat++) {
        struct sockaddr_un name;
        socklen_t size = counters_socket_name(&name, COUNTERS_EXPORT_NAME, user, seat);
        int connection = counters_socket();

        if (!util_syscall(SYS_connect, connection, (long)&name, size, 0, 0))
            offer(connection);
        util_close(&connection);
    }
}

static int create_file(void)
{
    /* The kernel drops this lock when we end or exec, which is how readers know. */
    struct flock alive = {.l_type = F_WRLCK, .l_len = 1};
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < sizeof(struct counters_layout))
        return -EFBIG;
    memfd = memfd_create("verbena-counters", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memfd < 0 || ftruncate(memfd, sizeof(struct counters_layout)) ||
        fcntl(memfd, F_SETLK, &alive))
        return -errno;
    int error = counters_move_to(memfd);
    if (error)
        return error;
    return fcntl(memfd, F_ADD_SEALS,
                 F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL)
               ? -errno
               : 0;
}

static int start_listening(uint64_t id)
{
    struct sockaddr_un name;
    socklen_t size =
        counters_socket_name(&name, COUNTERS_PROCESS_PREFIX "%016" PRIx64 "-%d", id, memfd);

    listener = counters_socket();
    if (listener < 0)
        return -errno;
    int error = (int)util_syscall(SYS_bind, listener, (long)&name, size, 0, 0);
    return error ? error : (int)util_syscall(SYS_listen, listener, SOMAXCONN, 0, 0, 0);
}

/* The process's name, which the calling thread's need not be. */
static void read_command(char *command, size_t size)
{
    int fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)"/proc/self/comm", O_RDONLY | O_CLOEXEC,
                               0, 0);
    long length = util_read(fd, command, size);

    command[length > 0 ? length - 1 : 0] = '\0';
    util_close(&fd);
}

int counters_open(const char *device_name, const char *transport, const struct in6_addr *address,
                  uint32_t mtu)
{
    if (listener >= 0)
        return 0;
    struct counters_layout *memory = counters_memory();
    if (!memory)
        return -ENOMEM;

    struct counters_header *header = &memory->header;
    header->magic = COUNTERS_MAGIC;
    header->version = COUNTERS_VERSION;
    header->id = util_random();
    header->address = *address;
    header->mtu = mtu;
    snprintf(header->device, sizeof(header->device), "%s", device_name);
    snprintf(header->transport, sizeof(header->transport), "%s", transport);
    read_command(header->command, sizeof(header->command));

    int error = create_file();
    if (!error)
        error = start_listening(header->id);
    if (error) {
        util_close(&listener);
        util_close(&memfd);
        return error;
    }
    /* An exporter listens before it looks for processes, so one of us finds the other. */
    uid_t root = host_outer_uid(0), user = host_outer_uid(geteuid());
    offer_to_exporters(root);
    if (user != root)
        offer_to_exporters(user);
    return 0;
}

void counters_close(void)
{
    util_close(&listener);
    util_close(&memfd);
    counters_reset();
}

void counters_forget(void)
{
    counters_close();
}

int counters_descriptor(void)
{
    return listener;
}

bool counters_serve(void)
{
    for (int i = 0; i < CALLERS_PER_TURN; i++) {
        int connection = (int)util_syscall(SYS_accept4, listener, 0, 0, SOCK_CLOEXEC, 0);

        if (connection < 0)
            return connection == -EAGAIN;
        offer(connection);
        util_close(&connection);
    }
    return true;
}
