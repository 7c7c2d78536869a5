/* Questions to the kernel about routes, addresses and neighbours. */
#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <stdlib.h>

#include "common/host/internal.h"
#include "common/util/sys.h"

enum {
    REPLY_SIZE = 32768, /* the most that the kernel puts in one part of a dump */
    ANY_PORT = 4791,
    DISCARD_PORT = 9,
};

/* All three fixed parts start with the family, and RTA_DST is NDA_DST. */
struct request {
    struct nlmsghdr header;
    union {
        struct rtmsg route;
        struct ndmsg neighbor;
        struct ifaddrmsg address;
    };
    struct rtattr destination;
    uint8_t bytes[sizeof(struct in6_addr)];
};

/* Gets the body of one message of the reply. */
typedef void visitor(const void *body, size_t length, void *context);

/* Reads one part of the reply. Returns 1 if more follow, else 0 or a negative errno. */
static int read_part(int fd, void *reply, int family, visitor *visit, void *context)
{
    long left = util_recv(fd, reply, REPLY_SIZE, 0);

    if (left <= 0)
        return left == -EINTR ? 1 : (int)left;
    for (struct nlmsghdr *item = reply; NLMSG_OK(item, left); item = NLMSG_NEXT(item, left)) {
        if (item->nlmsg_type == NLMSG_ERROR)
            return ((struct nlmsgerr *)NLMSG_DATA(item))->error;
        if (item->nlmsg_type < RTM_BASE)
            return 0;
        if (((struct rtgenmsg *)NLMSG_DATA(item))->rtgen_family == family)
            visit(NLMSG_DATA(item), NLMSG_PAYLOAD(item, 0), context);
        if (!(item->nlmsg_flags & NLM_F_MULTI))
            return 0;
    }
    return 1;
}

static int ask(const struct request *request, visitor *visit, void *context)
{
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    void *reply = malloc(REPLY_SIZE);
    int result = reply && util_send(fd, request, request->header.nlmsg_len, 0) > 0 ? 1 : -EIO;

    while (result > 0)
        result = read_part(fd, reply, request->route.rtm_family, visit, context);
    free(reply);
    util_close(&fd);
    return result;
}

static void dump(uint16_t type, int family, visitor *visit, void *context)
{
    ask(&(struct request){.header = {offsetof(struct request, destination), type,
                                     NLM_F_REQUEST | NLM_F_DUMP, 0, 0},
                          .route.rtm_family = (uint8_t)family},
        visit, context);
}

static struct request request_about(uint16_t type, const struct in6_addr *address)
{
    bool ipv4 = util_address_is_ipv4(address);
    size_t size = ipv4 ? sizeof(struct in_addr) : sizeof(*address);
    struct request request = {
        .header = {offsetof(struct request, bytes) + size, type, NLM_F_REQUEST, 0, 0},
        .route.rtm_family = ipv4 ? AF_INET : AF_INET6,
        .destination = {RTA_LENGTH(size), RTA_DST},
    };

    memcpy(request.bytes, address->s6_addr + sizeof(*address) - size, size);
    return request;
}

/* The value of an attribute that follows `header` bytes of `body`, or NULL. */
static const void *attribute(const void *body, size_t length, size_t header, unsigned type)
{
    long left = (long)length - (long)header;

    for (struct rtattr *item = (void *)((char *)body + header); RTA_OK(item, left);
         item = RTA_NEXT(item, left))
        if (item->rta_type == type)
            return RTA_DATA(item);
    return NULL;
}

struct owner_search {
    const void *ipv4;
    unsigned ifindex;
};

static void consider_address(const void *body, size_t length, void *context)
{
    struct owner_search *search = context;
    const struct ifaddrmsg *header = body;
    const void *local = attribute(body, length, sizeof(*header), IFA_LOCAL);

    if (!search->ifindex && local && !memcmp(local, search->ipv4, sizeof(struct in_addr)))
        search->ifindex = header->ifa_index;
}

unsigned host_ipv4_owner(const struct in6_addr *address)
{
    struct owner_search search = {.ipv4 = &address->s6_addr[12]};

    dump(RTM_GETADDR, AF_INET, consider_address, &search);
    return search.ifindex;
}

struct best_route {
    struct host_default_route route;
    struct in6_addr gateway; /* all zero unless it is an IPv4 one */
    uint32_t metric;
    bool found;
};

static void consider_route(const void *body, size_t length, void *context)
{
    struct best_route *best = context, next = {.found = true};
    const struct rtmsg *header = body;
    bool ipv4 = header->rtm_family == AF_INET;

    if (header->rtm_dst_len || header->rtm_table != RT_TABLE_MAIN ||
        header->rtm_type != RTN_UNICAST)
        return;
    const uint32_t *ifindex = attribute(body, length, sizeof(*header), RTA_OIF);
    const uint32_t *metric = attribute(body, length, sizeof(*header), RTA_PRIORITY);
    const struct rtnexthop *hop = attribute(body, length, sizeof(*header), RTA_MULTIPATH);
    const void *source = attribute(body, length, sizeof(*header), RTA_PREFSRC);
    const void *gateway = hop ? attribute(hop, hop->rtnh_len, sizeof(*hop), RTA_GATEWAY)
                              : attribute(body, length, sizeof(*header), RTA_GATEWAY);

    next.route.ifindex = hop ? (unsigned)hop->rtnh_ifindex : ifindex ? *ifindex : 0;
    next.metric = metric ? *metric : 0;
    next.route.has_source = source;
    if (source)
        next.route.source =
            ipv4 ? util_address_from_ipv4(source) : *(const struct in6_addr *)source;
    if (gateway && ipv4)
        next.gateway = util_address_from_ipv4(gateway);
    if (!best->found || next.metric < best->metric)
        *best = next;
}

/* Connecting a datagram socket makes the kernel choose its source. */
static int choose_source(const struct in6_addr *confined, const struct in6_addr *remote,
                         struct in6_addr *source)
{
    struct sockaddr_storage to, from;
    socklen_t length = util_socket_address(&to, remote, ANY_PORT);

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

unsigned host_route_mtu(const struct in6_addr *local, const struct in6_addr *remote)
{
    struct host_caller caller = host_enter();
    struct sockaddr_storage to, from;
    socklen_t length = util_socket_address(&to, remote, ANY_PORT);
    bool ipv4 = to.ss_family == AF_INET;
    int fd = socket(to.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), mtu = 0;

    if (!util_syscall(SYS_bind, fd, (long)&from, util_socket_address(&from, local, 0), 0, 0) &&
        !connect(fd, (struct sockaddr *)&to, length))
        getsockopt(fd, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_MTU : IPV6_MTU, &mtu,
                   &(socklen_t){sizeof(mtu)});
    util_close(&fd);
    host_leave(caller);
    return (unsigned)mtu;
}

struct host_default_route host_default_route(int family)
{
    struct best_route best = {0};

    dump(RTM_GETROUTE, family, consider_route, &best);
    /* Of an interface's addresses the kernel takes the one that is in the gateway's network. */
    if (!best.route.has_source && util_address_is_ipv4(&best.gateway))
        best.route.has_source = choose_source(NULL, &best.gateway, &best.route.source) == 0;
    return best.route;
}

int host_route(const struct in6_addr *from, const struct in6_addr *remote,
               struct host_address *source)
{
    struct host_caller caller = host_enter();
    struct in6_addr address;
    int error = choose_source(from, remote, &address);
    const struct host_address *entry = error ? NULL : host_find(&address);

    host_leave(caller);
    if (!entry)
        return error ? error : -EADDRNOTAVAIL;
    *source = *entry;
    return 0;
}

/* Neighbours */

/* Takes the route's interface, unless there is a router on the way. */
static void take_link(const void *body, size_t length, void *context)
{
    const struct rtmsg *header = body;
    const int *ifindex = attribute(body, length, sizeof(*header), RTA_OIF);

    if (ifindex && header->rtm_type == RTN_UNICAST &&
        !attribute(body, length, sizeof(*header), RTA_GATEWAY) &&
        !attribute(body, length, sizeof(*header), RTA_VIA))
        *(int *)context = *ifindex;
}

bool host_is_on_link(const struct in6_addr *peer)
{
    struct host_caller caller = host_enter();
    struct request route = request_about(RTM_GETROUTE, peer);
    int ifindex = 0;

    ask(&route, take_link, &ifindex);
    host_leave(caller);
    return ifindex;
}

static void take_state(const void *body, size_t length UTIL_UNUSED, void *context)
{
    *(uint16_t *)context = ((const struct ndmsg *)body)->ndm_state;
}

/* Without privilege, only a packet that needs the neighbour makes the kernel look for it. */
void host_neighbor_solicit(const struct in6_addr *peer)
{
    struct sockaddr_storage address;
    socklen_t length = util_socket_address(&address, peer, DISCARD_PORT);
    int fd = (int)util_syscall(SYS_socket, address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0, 0, 0);

    util_sendmsg(fd, &(struct msghdr){.msg_name = &address, .msg_namelen = length}, MSG_DONTWAIT);
    util_close(&fd);
}

bool host_neighbor_is_known(const struct in6_addr *peer)
{
    struct host_caller caller = host_enter();
    struct request route = request_about(RTM_GETROUTE, peer);
    struct request entry = request_about(RTM_GETNEIGH, peer);
    uint16_t state = NUD_NOARP;

    ask(&route, take_link, &entry.neighbor.ndm_ifindex);
    /* If a packet makes no entry either, the link has no neighbours, as a tunnel has none. */
    if (entry.neighbor.ndm_ifindex && ask(&entry, take_state, &state) == -ENOENT) {
        host_neighbor_solicit(peer);
        ask(&entry, take_state, &state);
    }
    host_leave(caller);
    return state != NUD_NONE && !(state & (NUD_INCOMPLETE | NUD_FAILED));
}
