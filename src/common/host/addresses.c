/* The table of local addresses. It only grows, so readers need no lock. */
#include <ifaddrs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "common/host/internal.h"
#include "common/util/clock.h"
#include "common/util/sys.h"

/* Look-ups of other hosts' addresses must not keep us listing interfaces. */
#define SCAN_INTERVAL (100 * UTIL_MS)

enum {
    LOOPBACK_MTU = 65536,
    ETHERNET_MTU = 1500,
};

/* In the order of the table. */
enum rank {
    RANK_IPV4,
    RANK_IPV6,
    RANK_LOOPBACK,
    RANK_UNUSABLE,
};

static const struct in6_addr ipv4_loopback = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};

static struct {
    struct host_address table[HOST_MAX_GIDS];
    atomic_uint count;
    _Atomic uint64_t scanned;
    _Atomic pid_t writer; /* a lock that a child finds free, since it holds its parent's pid */
    struct in6_addr confined_address;
    bool confined;
} host;

void host_confine(const struct in6_addr *address)
{
    host.confined_address = *address;
    host.confined = true;
}

const struct in6_addr *host_confined(void)
{
    return host.confined ? &host.confined_address : NULL;
}

static bool in_loopback_network(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) && address->s6_addr[12] == 127;
}

static int index_of(const struct in6_addr *address)
{
    for (unsigned i = 0, end = host.count; i < end; i++)
        if (util_address_equal(&host.table[i].address, address) && host.table[i].ifindex)
            return (int)i;
    return -1;
}

static enum rank rank_of(const struct ifaddrs *item)
{
    if (!item->ifa_addr || !(item->ifa_flags & IFF_UP) ||
        (item->ifa_addr->sa_family != AF_INET && item->ifa_addr->sa_family != AF_INET6))
        return RANK_UNUSABLE;
    struct in6_addr address = util_address_of(item->ifa_addr, NULL);
    /* A GID has no room for the scope that a link-local address needs. */
    if (IN6_IS_ADDR_LINKLOCAL(&address))
        return RANK_UNUSABLE;
    if (item->ifa_flags & IFF_LOOPBACK)
        return RANK_LOOPBACK;
    return util_address_is_ipv4(&address) ? RANK_IPV4 : RANK_IPV6;
}

/* Asks about the interface that `request` names or numbers. Returns whether there was an answer. */
static bool ask_interface(unsigned long question, struct ifreq *request)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool answered = ioctl(fd, question, request) == 0;

    util_close(&fd);
    return answered;
}

static struct host_address describe_interface(const struct in6_addr *address, unsigned ifindex)
{
    struct host_address entry = {.address = *address, .mtu = ETHERNET_MTU};
    struct ifreq request = {.ifr_ifindex = (int)ifindex};

    if (!ask_interface(SIOCGIFNAME, &request))
        return entry;
    entry.ifindex = ifindex;
    memcpy(entry.interface, request.ifr_name, sizeof(entry.interface));
    if (ask_interface(SIOCGIFMTU, &request))
        entry.mtu = (unsigned)request.ifr_mtu;
    return entry;
}

/* An IPv4 address is listed under its label, which may be any text: eth0, eth0:1, eth0vip. */
static struct host_address describe(const struct in6_addr *address, const char *label)
{
    struct ifreq request = {0};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%.*s", (int)strcspn(label, ":"), label);
    if (ask_interface(SIOCGIFINDEX, &request))
        return describe_interface(address, (unsigned)request.ifr_ifindex);
    return describe_interface(address,
                              util_address_is_ipv4(address) ? host_ipv4_owner(address) : 0);
}

static struct host_address describe_loopback(const struct in6_addr *address)
{
    struct host_address entry = describe(address, "lo");

    if (!entry.ifindex)
        entry = (struct host_address){*address, 1, LOOPBACK_MTU, "lo", 0};
    return entry;
}

/* The first usable item of this rank, interface (unless 0) and address (unless NULL). */
static const struct ifaddrs *pick(const struct ifaddrs *list, enum rank rank, unsigned ifindex,
                                  const struct in6_addr *wanted)
{
    for (const struct ifaddrs *item = list; item; item = item->ifa_next) {
        if (rank_of(item) == RANK_UNUSABLE)
            continue;
        struct in6_addr address = util_address_of(item->ifa_addr, NULL);
        if (wanted ? util_address_equal(&address, wanted)
                   : rank_of(item) == rank &&
                         (!ifindex || describe(&address, item->ifa_name).ifindex == ifindex))
            return item;
    }
    return NULL;
}

static const struct ifaddrs *default_source(const struct ifaddrs *list, int family)
{
    struct host_default_route route = host_default_route(family);

    if (!route.ifindex && !route.has_source)
        return NULL;
    return pick(list, family == AF_INET ? RANK_IPV4 : RANK_IPV6, route.ifindex,
                route.has_source ? &route.source : NULL);
}

/* A routed host keeps its address on loopback, but its packets leave by the default route. */
static struct host_address fit_to_route(struct host_address entry, const struct ifaddrs *item)
{
    if (rank_of(item) != RANK_LOOPBACK || in_loopback_network(&entry.address) ||
        IN6_IS_ADDR_LOOPBACK(&entry.address))
        return entry;
    struct host_address way_out =
        describe_interface(&entry.address, host_default_route(item->ifa_addr->sa_family).ifindex);
    if (way_out.ifindex)
        entry.mtu = UTIL_MIN(entry.mtu, way_out.mtu);
    entry.way_out = way_out.ifindex;
    return entry;
}

static struct host_address main_address(const struct ifaddrs *list)
{
    const struct ifaddrs *item = host.confined ? pick(list, RANK_IPV4, 0, &host.confined_address)
                                               : default_source(list, AF_INET);

    if (!item && host.confined && !in_loopback_network(&host.confined_address))
        return (struct host_address){.address = host.confined_address, .mtu = ETHERNET_MTU};
    if (!item && !host.confined)
        item = pick(list, RANK_IPV4, 0, NULL);
    if (!item && !host.confined)
        item = default_source(list, AF_INET6);
    if (!item)
        return describe_loopback(host.confined ? &host.confined_address : &ipv4_loopback);
    struct in6_addr address = util_address_of(item->ifa_addr, NULL);
    return fit_to_route(describe(&address, item->ifa_name), item);
}

static void append(struct host_address entry)
{
    if (host.count == HOST_MAX_GIDS)
        return;
    host.table[host.count] = entry;
    host.count++;
}

static void add_interfaces(void)
{
    struct ifaddrs *list = NULL;

    if (getifaddrs(&list))
        list = NULL;
    if (!host.count) {
        host.table[0] = main_address(list);
        for (unsigned i = 1; i < HOST_MAIN_GIDS; i++)
            host.table[i] = host.table[0];
        host.count = HOST_MAIN_GIDS;
    }
    for (enum rank rank = RANK_IPV4; rank < RANK_UNUSABLE; rank++)
        for (const struct ifaddrs *item = list; item; item = item->ifa_next) {
            if (rank_of(item) != rank)
                continue;
            struct in6_addr address = util_address_of(item->ifa_addr, NULL);
            if (index_of(&address) < 0)
                append(describe(&address, item->ifa_name));
        }
    freeifaddrs(list);
}

/* Adds what is new, and `wanted` too if it is in 127.0.0.0/8: host names resolve to 127.0.1.1. */
static void scan(const struct in6_addr *wanted)
{
    struct host_caller caller = host_enter();

    while (atomic_exchange(&host.writer, getpid()) == getpid())
        nanosleep(&(struct timespec){.tv_nsec = 50 * UTIL_US}, NULL);
    add_interfaces();
    if (wanted && in_loopback_network(wanted) && index_of(wanted) < 0)
        append(describe_loopback(wanted));
    host.scanned = util_now();
    host.writer = 0;
    host_leave(caller);
}

static void start(void)
{
    if (!host.scanned)
        scan(NULL);
}

const struct host_address *host_find(const struct in6_addr *address)
{
    if (index_of(address) < 0)
        scan(address);
    int index = index_of(address);
    return index < 0 ? NULL : &host.table[index];
}

static int look_up(const struct in6_addr *address)
{
    start();
    int index = index_of(address);
    if (index >= 0 || host.count == HOST_MAX_GIDS)
        return index;
    if (in_loopback_network(address) || util_now() - host.scanned > SCAN_INTERVAL)
        scan(address);
    return index_of(address);
}

unsigned host_gid_count(void)
{
    start();
    return host.confined ? HOST_MAIN_GIDS : host.count;
}

const struct host_address *host_gid(unsigned index)
{
    return index < host_gid_count() ? &host.table[index] : NULL;
}

int host_gid_index(const struct in6_addr *address)
{
    if (host.confined)
        return util_address_equal(address, &host.confined_address) ? 0 : -1;
    return look_up(address);
}

bool host_is_local(const struct in6_addr *address)
{
    return in_loopback_network(address) || look_up(address) >= 0;
}

static unsigned path_mtu_within(unsigned link_mtu)
{
    /* IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC: the room that Linux leaves, so both agree. */
    const unsigned headers = 40 + 8 + 12 + 4 + 28 + 4;
    unsigned mtu = 4096;

    while (mtu > 256 && mtu + headers > link_mtu)
        mtu /= 2;
    return mtu;
}

static unsigned present_mtu(const struct host_address *address)
{
    struct host_caller caller = host_enter();
    struct ifreq request = {.ifr_ifindex = (int)(address->way_out ?: address->ifindex)};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool known = !ioctl(fd, SIOCGIFNAME, &request) && !ioctl(fd, SIOCGIFMTU, &request);

    util_close(&fd);
    host_leave(caller);
    return known ? (unsigned)request.ifr_mtu : address->mtu;
}

unsigned host_path_mtu(const struct host_address *address)
{
    return path_mtu_within(present_mtu(address));
}

unsigned host_path_mtu_to(const struct host_address *address, const struct in6_addr *remote)
{
    unsigned interface = present_mtu(address), route = host_route_mtu(&address->address, remote);

    return path_mtu_within(route ? UTIL_MIN(interface, route) : interface);
}
