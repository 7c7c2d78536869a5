/* Hands the process's memfd to readers: to those who call, and to the exporters that run. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/counters/counters.h"
#include "common/counters/internal.h"
#include "common/host/user.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/unix.h"

#define READERS_PER_ROUND 16

/* Sends the memfd, if the other end is root or our own user. */
static void offer(struct counters *counters, int connection)
{
    if (host_peer_is_trusted(connection))
        util_send_files(connection, &(char){COUNTERS_VERSION}, 1, &counters->memfd, 1);
}

static void offer_to_exporters(struct counters *counters, uid_t user)
{
    for (unsigned seat = 0; seat < COUNTERS_EXPORT_SEATS; seat++) {
        struct util_unix_name name = util_unix_name(COUNTERS_EXPORT_NAME, user, seat);
        int connection = util_unix_connect(SOCK_SEQPACKET, &name);

        if (connection >= 0)
            offer(counters, connection);
        util_close(&connection);
    }
}

static int create_file(struct counters *counters)
{
    /* The kernel drops this lock when we end or exec, which is how readers know. */
    struct flock alive = {.l_type = F_WRLCK, .l_len = 1};
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < sizeof(struct counters_layout))
        return -EFBIG;
    counters->memfd = memfd_create("verbena-counters", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (counters->memfd < 0 || ftruncate(counters->memfd, sizeof(struct counters_layout)) ||
        fcntl(counters->memfd, F_SETLK, &alive))
        return -errno;
    int error = counters_move_to(counters, counters->memfd);
    if (error)
        return error;
    return fcntl(counters->memfd, F_ADD_SEALS,
                 F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL)
               ? -errno
               : 0;
}

static int start_listening(struct counters *counters, uint64_t id)
{
    struct util_unix_name name =
        util_unix_name(COUNTERS_PROCESS_PREFIX "%016" PRIx64 "-%d", id, counters->memfd);

    counters->listener = util_unix_bind(SOCK_SEQPACKET, &name);
    return counters->listener < 0
               ? counters->listener
               : (int)util_syscall(SYS_listen, counters->listener, SOMAXCONN, 0, 0, 0);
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

int counters_open(struct counters *counters, const char *device_name, const char *transport,
                  const struct in6_addr *address, uint32_t mtu)
{
    if (counters->listener >= 0)
        return 0;
    struct counters_layout *memory = counters_memory(counters);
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

    int error = create_file(counters);
    if (!error)
        error = start_listening(counters, header->id);
    if (error) {
        util_close(&counters->listener);
        util_close(&counters->memfd);
        return error;
    }
    /* An exporter listens before it looks for processes, so one of us finds the other. */
    uid_t root = host_outer_uid(0), user = host_outer_uid(geteuid());
    offer_to_exporters(counters, root);
    if (user != root)
        offer_to_exporters(counters, user);
    return 0;
}

void counters_close(struct counters *counters)
{
    util_close(&counters->listener);
    util_close(&counters->memfd);
    counters_reset(counters);
}

bool counters_serve(struct counters *counters)
{
    for (int i = 0; i < READERS_PER_ROUND; i++) {
        int connection = util_accept(counters->listener);

        if (connection < 0)
            return connection == -EAGAIN;
        offer(counters, connection);
        util_close(&connection);
    }
    return true;
}
