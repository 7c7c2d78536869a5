#include "common/host/user.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/util/proc.h"
#include "common/util/sys.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

enum {
    DEFAULT_OVERFLOW_UID = 65534,
    MAP_LINE_SIZE = 33, /* three numbers, each ten wide */
};

struct extent {
    unsigned long inner, outer, count;
};

/* The line of uid_map that covers the uid. Its count is 0 if there is none, or no /proc. */
static struct extent extent_of(uid_t uid)
{
    int fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)"/proc/self/uid_map",
                               O_RDONLY | O_CLOEXEC, 0, 0);
    char line[MAP_LINE_SIZE + 1] = "", *at;
    struct extent found = {0}, extent;

    /* A kernel without user namespaces has no such file. */
    if (fd == -ENOENT && !util_syscall(SYS_faccessat, AT_FDCWD, (long)"/proc/self", F_OK, 0, 0))
        return (struct extent){.count = UINT32_MAX};
    while (!found.count && util_read(fd, line, MAP_LINE_SIZE) == MAP_LINE_SIZE) {
        extent.inner = strtoul(line, &at, 10);
        extent.outer = strtoul(at, &at, 10);
        extent.count = strtoul(at, &at, 10);
        if (uid >= extent.inner && uid - extent.inner < extent.count)
            found = extent;
    }
    util_close(&fd);
    return found;
}

uid_t host_outer_uid(uid_t uid)
{
    struct extent extent = extent_of(uid);

    return (uid_t)(uid - extent.inner + extent.outer);
}

static uid_t overflow_uid(void)
{
    char text[16];

    return util_read_file(text, sizeof(text), "/proc/sys/kernel/overflowuid")
               ? (uid_t)strtoul(text, NULL, 10)
               : DEFAULT_OVERFLOW_UID;
}

bool host_uid_is_mapped(uid_t uid)
{
    return uid != overflow_uid() || extent_of(uid).count == UINT32_MAX;
}

static long get_option(int socket, int name, void *value, socklen_t size)
{
    return util_syscall(SYS_getsockopt, socket, SOL_SOCKET, name, (long)value, (long)&size);
}

/* Before Linux 6.5 a socket names its peer by pid alone, which is 0 from another PID namespace. */
int host_peer_process(int socket)
{
    struct ucred peer = {0};
    int pidfd = -1;
    long error = get_option(socket, SO_PEERPIDFD, &pidfd, sizeof(pidfd));

    if (error != -ENOPROTOOPT)
        return error == -EINVAL ? -ESRCH : (int)error ?: pidfd;
    get_option(socket, SO_PEERCRED, &peer, sizeof(peer));
    return (int)util_syscall(SYS_pidfd_open, peer.pid, 0, 0, 0, 0);
}

/* The right to signal compares the kernel's own uids, and signal 0 only asks for that right. */
static bool may_signal_peer(int socket, pid_t pid)
{
    int pidfd = host_peer_process(socket);
    long error = pidfd;

    if (pidfd >= 0)
        error = util_syscall(SYS_pidfd_send_signal, pidfd, 0, 0, 0, 0);
    else if (pidfd != -ESRCH && pid > 0)
        error = util_syscall(SYS_kill, pid, 0, 0, 0, 0);
    util_close(&pidfd);
    return !error;
}

static bool peer_is(int socket, uid_t uid)
{
    struct ucred peer = {0};

    return !get_option(socket, SO_PEERCRED, &peer, sizeof(peer)) && peer.uid == uid &&
           (host_uid_is_mapped(uid) || may_signal_peer(socket, peer.pid));
}

bool host_peer_is_own_user(int socket)
{
    return peer_is(socket, geteuid());
}

bool host_peer_is_trusted(int socket)
{
    return peer_is(socket, geteuid()) || peer_is(socket, 0);
}

/* As in /tmp, where anybody can make a file first and then read what is written to it. */
static bool is_in_public_folder(const char *path)
{
    char *copy = strdup(path);
    struct stat folder;
    bool is_private = copy && !stat(dirname(copy), &folder) &&
                      !(folder.st_mode & S_ISVTX && folder.st_mode & S_IWOTH);

    free(copy);
    return !is_private;
}

/* Some file systems keep neither owners nor modes, so elsewhere we only try. */
const char *host_make_private(int fd, const char *path)
{
    struct stat file;

    if (fstat(fd, &file))
        return strerror(errno);
    if (!S_ISREG(file.st_mode) || !strncmp(path, "/dev/std", strlen("/dev/std")))
        return NULL;
    if (file.st_uid != geteuid() && is_in_public_folder(path))
        return "it belongs to another user, who could read it; name another file";
    if (file.st_mode & (S_IRWXG | S_IRWXO))
        fchmod(fd, file.st_mode & S_IRWXU);
    return NULL;
}
