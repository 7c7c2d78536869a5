/* What the files of this folder share. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "common/counters/layout.h"

/* The writer's memory, which is mapped on first use. NULL if there is none to be had. */
struct counters_layout *counters_memory(void);

/* Copies the writer's memory into `fd`, and maps `fd` in its place. */
int counters_move_to(int fd);

/* Starts from zero, in private memory. */
void counters_reset(void);

/* Room for the one descriptor that a message carries. */
union counters_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

/* Fills in an abstract socket address, and returns its length. */
socklen_t counters_socket_name(struct sockaddr_un *address, const char *format, ...)
    UTIL_PRINTF(2, 3);

/* A new non-blocking socket of the kind that carries memfds, or -1. */
int counters_socket(void);
