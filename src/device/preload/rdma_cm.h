/*
 * The kernel's /dev/infiniband/rdma_cm, emulated under the program's own librdmacm. These take the
 * engine's lock themselves where they need it, leave errno alone, and return negative errnos.
 */
#pragma once

#include <sys/socket.h>

#include "common/util/base.h"

#define PRELOAD_RDMA_CM_PATH "/dev/infiniband/rdma_cm"
#define PRELOAD_RDMA_CM_ABI "4" /* for /sys/class/misc/rdma_cm/abi_version */

struct preload_rdma_cm_settings {
    bool iwarp;
    bool separate_ports; /* --port-space separate */
};

/* Call once, after the verbs are configured and before the first open. It opens nothing. */
void preload_rdma_cm_configure(const struct preload_rdma_cm_settings *settings);

/* Serves an open of the device with these flags. Returns the descriptor. */
int preload_rdma_cm_open(int flags);

/*
 * Whether a descriptor of which fstat says this is an open rdma_cm device. It takes no lock, is
 * async-signal-safe, and works before configuration.
 */
bool preload_rdma_cm_is(int fd, mode_t mode, uint64_t inode);

/*
 * Likewise without fstat, so it stays true of a number that was closed behind our back or in the
 * child of a fork. The next two are for descriptors of which it is true.
 */
bool preload_rdma_cm_owns(int fd);

/*
 * Serves a write: one command. Returns `size` or an error; -ENOTTY means that the descriptor has
 * been replaced behind our back, and the real write is due. Waiting for an event obeys O_NONBLOCK
 * and SA_RESTART, and is a cancellation point.
 */
ssize_t preload_rdma_cm_write(int fd, const void *buffer, size_t size);

/*
 * Call it before the real close, or a dup2 onto the descriptor. It destroys the device's ids, and
 * may first wait for another thread: see cm_channel_awaits_reader.
 */
void preload_rdma_cm_closing(int fd);

/*
 * Call it when the program's bind has failed with EADDRINUSE. If the port is held by one of this
 * process's RoCE ids, it lets the two share it and returns true: bind again. Otherwise it takes no
 * lock. It works before configuration.
 */
bool preload_rdma_cm_share_port(int fd, const struct sockaddr *address, socklen_t length);

/* These two need the engine's lock. No device may be removed while a thread is inside the CM. */
struct verbs_device;
bool preload_rdma_cm_is_busy(void);
void preload_rdma_cm_remove_device(const struct verbs_device *device);
