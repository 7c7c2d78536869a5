/* The descriptors of the rdma_cm device. */
#include "device/preload/rdma_cm.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/preload/faults.h"
#include "device/preload/rdma_cm_commands.h"
#include "device/verbs/accommodation.h"

enum {
    MAX_DESCRIPTOR = 1 << 20,
    BLOCK = 1 << 10,
};

struct device {
    struct cm_channel channel;
    pid_t opener;
};

static struct {
    struct cm cm;
    struct util_table devices; /* by descriptor */
    /*
     * For readers without the lock: the identity of each descriptor in that table, and 0 for the
     * rest. A block is made when it is first needed, and stays.
     */
    _Atomic uint64_t *_Atomic identities[MAX_DESCRIPTOR / BLOCK];
} node;

void preload_rdma_cm_configure(const struct preload_rdma_cm_settings *settings)
{
    cm_init(&node.cm, settings->iwarp ? &cm_mpa_handshake : &cm_ib_handshake,
            settings->separate_ports);
}

static uint64_t known_identity(int fd)
{
    _Atomic uint64_t *block = (unsigned)fd < MAX_DESCRIPTOR ? node.identities[fd / BLOCK] : NULL;

    return block ? atomic_load_explicit(&block[fd % BLOCK], memory_order_relaxed) : 0;
}

bool preload_rdma_cm_owns(int fd)
{
    return known_identity(fd);
}

bool preload_rdma_cm_is(int fd, mode_t mode, uint64_t inode)
{
    return S_ISSOCK(mode) && inode && inode == known_identity(fd);
}

/* A socket's inode, which tells it from whatever else comes to have its descriptor. */
static uint64_t identity_of(int fd)
{
    struct stat status = {0};

    util_syscall(SYS_fstat, fd, (long)&status, 0, 0, 0);
    return S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/* A child after fork has the descriptor, but the ids are its parent's. */
static bool is_inherited(const struct device *device)
{
    return device->opener != getpid();
}

static void remove_device(int fd)
{
    struct device *device = util_table_remove(&node.devices, fd);

    node.identities[fd / BLOCK][fd % BLOCK] = 0;
    if (device && !is_inherited(device))
        cm_channel_close(&device->channel);
    free(device);
}

static int remember(int fd, struct device *device)
{
    if (fd >= MAX_DESCRIPTOR)
        return -EMFILE;
    if (!node.identities[fd / BLOCK])
        node.identities[fd / BLOCK] = calloc(BLOCK, sizeof(uint64_t));
    if (!node.identities[fd / BLOCK] || util_table_put(&node.devices, fd, device))
        return -ENOMEM;
    device->opener = getpid();
    node.identities[fd / BLOCK][fd % BLOCK] = identity_of(fd);
    return 0;
}

static int add_device(struct device *device, int flags)
{
    int error = cm_channel_open(&node.cm, &device->channel,
                                (flags & O_NONBLOCK ? SOCK_NONBLOCK : 0) |
                                    (flags & O_CLOEXEC ? SOCK_CLOEXEC : 0));
    if (error)
        return error;
    int fd = device->channel.fd;
    if (preload_rdma_cm_owns(fd))
        remove_device(fd);
    error = remember(fd, device);
    if (error) {
        cm_channel_close(&device->channel);
        util_close(&fd);
        return error;
    }
    return fd;
}

int preload_rdma_cm_open(int flags)
{
    cm_enter(&node.cm);
    /* The channel that comes before the first id is librdmacm's own: see call_of. */
    int error = node.cm.last_id
                    ? fault_count_call(&verbs_devices->faults, FAULT_rdma_create_event_channel, 0)
                    : 0;
    cm_leave(&node.cm);
    if (error)
        return error;
    preload_faults_start(NULL);
    cm_enter(&node.cm);
    struct device *device = malloc(sizeof(*device));
    int fd = device ? add_device(device, flags) : -ENOMEM;
    if (fd < 0) {
        free(device);
        util_refuse(-fd, "rdma_create_event_channel: %s", strerror(-fd));
    }
    cm_leave(&node.cm);
    return fd;
}

struct cm_channel *preload_rdma_cm_channel(int fd)
{
    struct device *device = util_table_get(&node.devices, fd);

    return device && !is_inherited(device) ? &device->channel : NULL;
}

static int run_command(int fd, const void *buffer, size_t size)
{
    struct device *device = util_table_get(&node.devices, fd);

    if (!device || known_identity(fd) != identity_of(fd)) {
        remove_device(fd);
        return -ENOTTY;
    }
    if (is_inherited(device))
        return util_refuse(EACCES,
                           "this event channel belongs to process %d: after fork, a child "
                           "must create its own",
                           device->opener);
    device->channel.shown->destroyed_address = 0;
    return preload_rdma_cm_command(&device->channel, buffer, size);
}

/*
 * In the kernel, a wait goes on when another thread closes the channel, until a signal restarts it.
 * We cannot tell which of the two has happened, so we fail, but late enough for a program to exit.
 */
static int fail_after_close(void)
{
    if (nanosleep(&(struct timespec){.tv_sec = 1}, NULL))
        return -EINTR;
    cm_enter(&node.cm);
    verbs_accommodate(verbs_devices, NULL, VERBS_CLOSED_CHANNEL,
                      "rdma_get_cm_event: another thread has closed the channel");
    cm_leave(&node.cm);
    return -EBADF;
}

static int await_event(int fd, const void *buffer, size_t size, uint64_t identity)
{
    for (;;) {
        char byte;
        int error = recv(fd, &byte, 1, MSG_PEEK) < 0 ? -errno : 0;

        if (error == -EINTR || (error && known_identity(fd) == identity))
            return error;
        cm_enter(&node.cm);
        bool closed = known_identity(fd) != identity;
        error = closed ? 0 : run_command(fd, buffer, size);
        cm_leave(&node.cm);
        if (closed)
            return fail_after_close();
        if (error != -EAGAIN)
            return error;
    }
}

ssize_t preload_rdma_cm_write(int fd, const void *buffer, size_t size)
{
    UTIL_KEEP_ERRNO;

    cm_enter(&node.cm);
    int error = run_command(fd, buffer, size);
    bool waits = error == -EAGAIN && cm_channel_blocks(preload_rdma_cm_channel(fd));
    uint64_t identity = known_identity(fd);
    struct snapshot_channel *shown = waits ? preload_rdma_cm_channel(fd)->shown : NULL;
    cm_leave(&node.cm);
    if (waits) {
        snapshot_wait_begin(shown);
        error = await_event(fd, buffer, size, identity);
        if (known_identity(fd) == identity) /* else the block has gone with its channel */
            snapshot_wait_end(shown);
    }
    return error ? error : (ssize_t)size;
}

/* Returns false if it is too early. */
static bool try_closing(int fd)
{
    cm_enter(&node.cm);
    const struct device *device = util_table_get(&node.devices, fd);
    /* A child of vfork shares this memory, and must leave it as it is. */
    bool ours = device && !is_inherited(device);
    bool early = ours && cm_channel_awaits_reader(&device->channel);

    if (ours && !early)
        remove_device(fd);
    cm_leave(&node.cm);
    return !early;
}

void preload_rdma_cm_closing(int fd)
{
    if (try_closing(fd))
        return;
    verbs_count_process_accommodation(VERBS_DEFERRED_CLOSE);
    while (!try_closing(fd))
        util_sleep(100 * UTIL_US);
}

bool preload_rdma_cm_share_port(int fd, const struct sockaddr *address, socklen_t length)
{
    uint16_t number;

    if (!(length >= sizeof(struct sockaddr_in) && address->sa_family == AF_INET) &&
        !(length >= offsetof(struct sockaddr_in6, sin6_scope_id) && address->sa_family == AF_INET6))
        return false;
    util_address_of(address, &number);
    if (!cm_port_may_be_held(&node.cm, number))
        return false;
    cm_enter(&node.cm);
    bool shared = cm_port_share(&node.cm, fd, address);
    cm_leave(&node.cm);
    return shared;
}

bool preload_rdma_cm_is_busy(void)
{
    return node.cm.busy;
}

void preload_rdma_cm_remove_device(const struct verbs_device *device)
{
    cm_remove_device(&node.cm, device);
}
