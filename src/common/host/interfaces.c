/* What the kernel says about interfaces: their addresses, state and MTU. */
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "common/host/internal.h"
#include "common/util/sys.h"

enum {
    LOOPBACK_MTU = 65536,
    ETHERNET_MTU = 1500,
    LOWER_UP = 1 << 16, /* IFF_LOWER_UP, which glibc lacks. IFF_RUNNING follows up to 1 s later. */
};

/* Asks about the interface that `request` names or numbers. Returns whether there was an answer. */
static bool ask_interface(unsigned long question, struct ifreq *request)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool answered = ioctl(fd, question, request) == 0;

    util_close(&fd);
    return answered;
}

static bool has_link(unsigned flags)
{
    return flags & IFF_UP && flags & (LOWER_UP | IFF_LOOPBACK);
}

static enum host_rank rank_of(const struct ifaddrs *item, const struct in6_addr *address)
{
    if (item->ifa_flags & IFF_LOOPBACK)
        return HOST_RANK_LOOPBACK;
    return util_address_is_ipv4(address) ? HOST_RANK_IPV4 : HOST_RANK_IPV6;
}

/* An IPv4 address is listed under its label, which may be any text: eth0, eth0:1, eth0vip. */
static unsigned owner_of(const struct in6_addr *address, const char *label)
{
    struct ifreq request = {0};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%.*s", (int)strcspn(label, ":"), label);
    if (ask_interface(SIOCGIFINDEX, &request))
        return (unsigned)request.ifr_ifindex;
    return util_address_is_ipv4(address) ? host_ipv4_owner(address) : 0;
}

static struct host_address describe(const struct in6_addr *address, unsigned ifindex)
{
    struct host_address entry = {.address = *address};
    struct ifreq request = {.ifr_ifindex = (int)ifindex};

    if (ask_interface(SIOCGIFNAME, &request)) {
        entry.ifindex = ifindex;
        memcpy(entry.interface, request.ifr_name, sizeof(entry.interface));
    }
    return entry;
}

bool host_survey_take(struct host_survey *survey)
{
    size_t room = 1;

    *survey = (struct host_survey){0};
    if (getifaddrs(&survey->items))
        return false;
    for (const struct ifaddrs *item = survey->items; item; item = item->ifa_next)
        room++;
    survey->addresses = calloc(room, sizeof(*survey->addresses));
    const char *label = "";
    struct host_address entry = {0};

    for (const struct ifaddrs *item = survey->items; item && survey->addresses;
         item = item->ifa_next) {
        if (!item->ifa_addr ||
            (item->ifa_addr->sa_family != AF_INET && item->ifa_addr->sa_family != AF_INET6))
            continue;
        entry.address = util_address_of(item->ifa_addr, NULL);
        /* A GID has no room for the scope that a link-local address needs. */
        if (IN6_IS_ADDR_LINKLOCAL(&entry.address))
            continue;
        if (strcmp(label, item->ifa_name) != 0)
            entry = describe(&entry.address, owner_of(&entry.address, label = item->ifa_name));
        entry.is_bond = item->ifa_flags & IFF_MASTER;
        if (entry.ifindex)
            survey->addresses[survey->count++] =
                (struct host_assigned){entry, rank_of(item, &entry.address),
                                       item->ifa_flags & IFF_UP, has_link(item->ifa_flags)};
    }
    return survey->addresses;
}

void host_survey_free(struct host_survey *survey)
{
    free(survey->addresses);
    freeifaddrs(survey->items);
}

const struct host_assigned *host_survey_find(const struct host_survey *survey,
                                             const struct in6_addr *address)
{
    const struct host_assigned *found = NULL;

    for (const struct host_assigned *each = survey->addresses;
         each < survey->addresses + survey->count && !(found && found->up); each++)
        if (util_address_equal(&each->entry.address, address))
            found = each;
    return found;
}

bool host_survey_has_link(const struct host_survey *survey, const char *interface)
{
    for (const struct ifaddrs *item = survey->items; item; item = item->ifa_next)
        if (!strcmp(item->ifa_name, interface))
            return has_link(item->ifa_flags);
    return false;
}

struct host_address host_loopback_entry(const struct in6_addr *address)
{
    return (struct host_address){.address = *address, .ifindex = 1, .interface = "lo"};
}

uint64_t host_link_address(unsigned ifindex)
{
    struct host_caller caller = host_enter();
    struct ifreq request = {.ifr_ifindex = (int)ifindex};
    uint64_t mac = 0;

    if (ask_interface(SIOCGIFNAME, &request) && ask_interface(SIOCGIFHWADDR, &request))
        memcpy(&mac, request.ifr_hwaddr.sa_data, IFHWADDRLEN);
    host_leave(caller);
    return mac;
}

/* The main address */

/* The first address of this rank and interface (unless 0) that has a link. */
static const struct host_assigned *pick(const struct host_survey *survey, enum host_rank rank,
                                        unsigned ifindex)
{
    for (const struct host_assigned *each = survey->addresses;
         each < survey->addresses + survey->count; each++)
        if (each->has_link && each->rank == rank && (!ifindex || each->entry.ifindex == ifindex))
            return each;
    return NULL;
}

static const struct host_assigned *default_source(const struct host_survey *survey, int family)
{
    struct host_default_route route = host_default_route(family);

    if (route.has_source) {
        const struct host_assigned *source = host_survey_find(survey, &route.source);

        return source && source->has_link ? source : NULL;
    }
    if (!route.ifindex)
        return NULL;
    return pick(survey, family == AF_INET ? HOST_RANK_IPV4 : HOST_RANK_IPV6, route.ifindex);
}

/* A routed host keeps its address on loopback, but its packets leave by the default route. */
struct host_address host_fit_to_route(const struct host_assigned *assigned)
{
    struct host_address entry = assigned->entry;

    if (assigned->rank == HOST_RANK_LOOPBACK && !host_is_loopback(&entry.address))
        entry.way_out =
            host_default_route(util_address_is_ipv4(&entry.address) ? AF_INET : AF_INET6).ifindex;
    return entry;
}

struct host_address host_survey_main(const struct host_survey *survey)
{
    struct in6_addr loopback = util_address_from_ipv4("\177\0\0\1");
    const struct host_assigned *main = default_source(survey, AF_INET)
                                           ?: pick(survey, HOST_RANK_IPV4, 0)
                                           ?: default_source(survey, AF_INET6);

    return main ? host_fit_to_route(main) : host_loopback_entry(&loopback);
}

/* MTUs */

static unsigned path_mtu_within(unsigned link_mtu)
{
    /* IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC: the room that Linux leaves, so both agree. */
    const unsigned headers = 40 + 8 + 12 + 4 + 28 + 4;
    unsigned mtu = 4096;

    while (mtu > 256 && mtu + headers > link_mtu)
        mtu /= 2;
    return mtu;
}

unsigned host_link_mtu(const struct host_address *address)
{
    struct host_caller caller = host_enter();
    struct ifreq request = {.ifr_ifindex = (int)(address->way_out ?: address->ifindex)};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool known = !ioctl(fd, SIOCGIFNAME, &request) && !ioctl(fd, SIOCGIFMTU, &request);

    util_close(&fd);
    host_leave(caller);
    if (known)
        return (unsigned)request.ifr_mtu;
    return address->mtu ?: host_is_loopback(&address->address) ? LOOPBACK_MTU : ETHERNET_MTU;
}

unsigned host_path_mtu(const struct host_address *address)
{
    return path_mtu_within(host_link_mtu(address));
}

unsigned host_path_mtu_to(const struct host_address *address, const struct in6_addr *remote)
{
    unsigned interface = host_link_mtu(address), route = host_route_mtu(&address->address, remote);

    return path_mtu_within(route ? UTIL_MIN(interface, route) : interface);
}
