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

/* interfaces.c */

/* In the order of a list. */
enum host_rank {
    HOST_RANK_IPV4,
    HOST_RANK_IPV6,
    HOST_RANK_LOOPBACK,
    HOST_RANKS,
};

/* An address that an interface has, and which is not link-local. */
struct host_assigned {
    struct host_address entry; /* without its MTU */
    enum host_rank rank;
    bool up, has_link;
};

/* The interfaces at one moment. */
struct host_survey {
    struct ifaddrs *items;
    struct host_assigned *addresses;
    size_t count;
};

/* One that fails is empty, and must be freed all the same. */
bool host_survey_take(struct host_survey *survey);
void host_survey_free(struct host_survey *survey);

const struct host_assigned *host_survey_find(const struct host_survey *survey,
                                             const struct in6_addr *address);
bool host_survey_has_link(const struct host_survey *survey, const char *interface);
struct host_address host_survey_main(const struct host_survey *survey);

/* The entry for an address that is to be a main one. */
struct host_address host_fit_to_route(const struct host_assigned *assigned);
struct host_address host_loopback_entry(const struct in6_addr *address);

/* shares.c */

/* Which of the host's addresses a list has. */
struct host_share {
    enum {
        HOST_WHOLE,
        HOST_ONE_INTERFACE,
        HOST_ONE_ADDRESS,
    } kind;
    struct host_address home; /* the main address at the start */
    bool has_loopback;        /* also those of loopback's addresses that no other list has */
};

/* One for each device, to be freed; or NULL. */
struct host_share *host_plan_shares(unsigned count, const struct in6_addr wanted[]);

/* addresses.c */

/* What tells the list's device from the host's first, or NULL if it is that one. */
const struct in6_addr *host_list_mark(const struct host_list *list);

/* The entry for a local address, after a new look at the interfaces if need be; or NULL. */
const struct host_address *host_find(const struct in6_addr *address);

/* routes.c */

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
