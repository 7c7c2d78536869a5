/*
 * Abstract Unix sockets, and descriptors passed over them. As in sys.h, nothing here blocks, is a
 * cancellation point or changes errno, and errors are negative errnos.
 */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "common/util/base.h"

enum {
    UTIL_MAX_FILES = 253, /* the most that the kernel passes in one message */
};

struct util_unix_name {
    struct sockaddr_un address;
    socklen_t length;
};

struct util_unix_name util_unix_name(const char *format, ...) UTIL_PRINTF(1, 2);

/* Each returns a new socket of `type` that is non-blocking and close-on-exec. */
int util_unix_bind(int type, const struct util_unix_name *name);
int util_unix_connect(int type, const struct util_unix_name *name);

/* A datagram socket that is connected to itself, so that only its holders can send to it. */
int util_unix_loop(int flags);

/* Whether a SOCK_SEQPACKET socket has this name. */
bool util_unix_name_is_held(const struct util_unix_name *name);

/* Sends a message with `count` descriptors, which stay the caller's. */
int util_send_files(int fd, const void *data, size_t size, const int *files, size_t count);

/*
 * Returns the size of the message, and sets each of the `count` descriptors that it did not carry
 * to -1. If they found no room, the data is still received, and the result is -EMFILE. Returns 0
 * only once the peer has closed and every message has been read, so no message may be empty.
 */
long util_receive_files(int fd, void *data, size_t size, int *files, size_t count, int flags);
