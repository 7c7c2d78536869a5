/* Shared by the files of src/common/host. */
#pragma once

#include <errno.h>
#include <pthread.h>

#include "common/host/host.h"

/* What the calling thread had before we used libc's network functions. */
struct host_caller {
    int error, cancel_state;
};

static inline struct host_caller host_enter(void)
{
    struct host_caller caller = {.error = errno};

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &caller.cancel_state);
    return caller;
}

static inline void host_leave(struct host_caller caller)
{
    pthread_setcancelstate(caller.cancel_state, NULL);
    errno = caller.error;
}

/* The entry for a local address, after a new look at the interfaces if need be; or NULL. */
const struct host_address *host_find(const struct in6_addr *address);

/* The index of the interface that has this IPv4 address, or 0. */
unsigned host_ipv4_owner(const struct in6_addr *address);

/* What the default route says about its source: an address, or only an interface. */
struct host_default_route {
    bool has_source;
    struct in6_addr source;
    unsigned ifindex; /* 0 if there is no such route */
};

struct host_default_route host_default_route(int family);

/* The MTU of the route between two addresses, with what TCP or ICMP has taught it; or 0. */
unsigned host_route_mtu(const struct in6_addr *local, const struct in6_addr *remote);
