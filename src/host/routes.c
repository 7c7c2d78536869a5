/* Questions to the kernel's routing table. None of them sends a packet. */
#include <linux/rtnetlink.h>
#include <stdlib.h>

#include "host/internal.h"
#include "util/sys.h"

enum {
    REPLY_SIZE = 32768, /* the most that the kernel puts in one part of a dump */
    ANY_PORT = 4791,
};

struct best_route {
    struct host_default_route route;
    uint32_t metric;
    bool found;
};

static void consider(struct best_route *best, struct nlmsghdr *message)
{
    struct rtmsg *header = NLMSG_DATA(message);
    struct best_route next = {.found = true};
    size_t left = RTM_PAYLOAD(message);

    if (header->rtm_dst_len || header->rtm_table != RT_TABLE_MAIN ||
        header->rtm_type != RTN_UNICAST)
        return;
    for (struct rtattr *item = RTM_RTA(header); RTA_OK(item, left); item = RTA_NEXT(item, left)) {
        const void *value = RTA_DATA(item);

        if (item->rta_type == RTA_OIF) {
            memcpy(&next.route.ifindex, value, sizeof(next.route.ifindex));
        } else if (item->rta_type == RTA_MULTIPATH) {
            next.route.ifindex = (unsigned)((const struct rtnexthop *)value)->rtnh_ifindex;
        } else if (item->rta_type == RTA_PRIORITY) {
            memcpy(&next.metric, value, sizeof(next.metric));
        } else if (item->rta_type == RTA_PREFSRC) {
            next.route.has_source = true;
            next.route.source = header->rtm_family == AF_INET ? util_address_from_ipv4(value)
                                                              : *(const struct in6_addr *)value;
        }
    }
    if (!best->found || next.metric < best->metric)
        *best = next;
}

/* Reads one part of the dump. Returns whether more follow. */
static bool read_routes(int fd, void *reply, int family, struct best_route *best)
{
    long left = util_recv(fd, reply, REPLY_SIZE, 0);

    if (left <= 0)
        return left == -EINTR;
    for (struct nlmsghdr *item = reply; NLMSG_OK(item, left); item = NLMSG_NEXT(item, left)) {
        if (item->nlmsg_type != RTM_NEWROUTE)
            return false;
        if (((struct rtmsg *)NLMSG_DATA(item))->rtm_family == family)
            consider(best, item);
    }
    return true;
}

struct host_default_route host_default_route(int family)
{
    struct {
        struct nlmsghdr header;
        struct rtmsg route;
    } request = {
        .header = {.nlmsg_len = sizeof(request),
                   .nlmsg_type = RTM_GETROUTE,
                   .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
        .route = {.rtm_family = (uint8_t)family},
    };
    struct best_route best = {0};
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    void *reply = malloc(REPLY_SIZE);

    bool more = reply && util_send(fd, &request, sizeof(request), 0) > 0;
    while (more)
        more = read_routes(fd, reply, family, &best);
    free(reply);
    util_close(&fd);
    return best.route;
}

/* Connecting a datagram socket makes the kernel choose its source. */
static int choose_source(const struct in6_addr *remote, struct in6_addr *source)
{
    struct sockaddr_storage to, from;
    socklen_t length = util_socket_address(&to, remote, ANY_PORT);
    const struct in6_addr *confined = host_confined();

    if (confined && util_address_is_ipv4(confined) != util_address_is_ipv4(remote))
        return -ENETUNREACH;
    int fd = socket(to.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), error = 0;
    if (fd < 0)
        return -errno;
    if (confined)
        error = (int)util_syscall(SYS_bind, fd, (long)&from,
                                  util_socket_address(&from, confined, 0), 0, 0);
    if (!error && (connect(fd, (struct sockaddr *)&to, length) ||
                   getsockname(fd, (struct sockaddr *)&from, &length)))
        error = errno == EINVAL ? -ENETUNREACH : -errno;
    if (!error)
        *source = util_address_of((struct sockaddr *)&from, NULL);
    util_close(&fd);
    return error;
}

int host_route(const struct in6_addr *remote, struct host_address *source)
{
    struct host_caller caller = host_enter();
    struct in6_addr address;
    int error = choose_source(remote, &address);
    const struct host_address *entry = error ? NULL : host_find(&address);

    host_leave(caller);
    if (!entry)
        return error ? error : -EADDRNOTAVAIL;
    *source = *entry;
    return 0;
}
