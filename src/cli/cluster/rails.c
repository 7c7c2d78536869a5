/* The network: a bridge for each rail, in a namespace of their own, and a veth to each host. */
#include <errno.h>
#include <libmnl/libmnl.h>
#include <linux/if_ether.h>
#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <net/if.h>
#include <unistd.h>

#include "cli/cluster/internal.h"
#include "common/util/clock.h"

#define PATIENCE (30 * UTIL_SECOND)

enum {
    MTU = 9000, /* room for RoCE's largest packets */
    PREFIX_LENGTH = 24,
    LOOPBACK_INDEX = 1,
    FORWARDING = 3, /* BR_STATE_FORWARDING, whose header clashes with libc's */
};

union message {
    struct nlmsghdr header;
    char bytes[8192];
};

/* Of a host's interface, and of the rail's bridge. */
static unsigned rail_index(unsigned rail)
{
    return LOOPBACK_INDEX + 1 + rail;
}

/* Unlike its peer's, or the kernel would take up to a second to notice the carrier. */
static unsigned switch_port_index(struct host_cluster_port port)
{
    return host_cluster_lid(port);
}

static struct mnl_socket *open_netlink(void)
{
    struct mnl_socket *netlink = mnl_socket_open2(NETLINK_ROUTE, SOCK_CLOEXEC);

    cluster_must(netlink ? 0 : -1, "open a netlink socket");
    return netlink;
}

/* Returns the zeroed header of `size` bytes that follows netlink's. */
static void *begin(union message *message, uint16_t type, uint16_t flags, size_t size)
{
    struct nlmsghdr *header = mnl_nlmsg_put_header(message->bytes);

    header->nlmsg_type = type;
    header->nlmsg_flags = NLM_F_REQUEST | flags;
    return mnl_nlmsg_put_extra_header(header, size);
}

/* Sends the message, and replaces it with the answer. */
static void ask(struct mnl_socket *netlink, union message *message, const char *step)
{
    cluster_must(mnl_socket_sendto(netlink, message, message->header.nlmsg_len), step);
    int length = cluster_must(mnl_socket_recvfrom(netlink, message, sizeof(*message)), step);

    cluster_must(mnl_cb_run(message, (size_t)length, 0, 0, NULL, NULL), step);
}

static void begin_link_up(union message *message, uint16_t flags, unsigned index)
{
    struct ifinfomsg *link = begin(message, RTM_NEWLINK, NLM_F_ACK | flags, sizeof(*link));

    link->ifi_index = (int)index;
    link->ifi_flags = link->ifi_change = IFF_UP;
}

static void bring_up(struct mnl_socket *netlink, unsigned index)
{
    union message message;

    begin_link_up(&message, 0, index);
    ask(netlink, &message, "bring an interface up");
}

static void put_mac(struct nlmsghdr *header, uint16_t type, struct host_cluster_port port)
{
    uint8_t mac[ETH_ALEN] = {0x02, 0, 10, 0, (uint8_t)port.rail, (uint8_t)port.host};

    mnl_attr_put(header, type, sizeof(mac), mac);
}

static void put_address(struct nlmsghdr *header, uint16_t type, struct host_cluster_port port)
{
    mnl_attr_put_u32(header, type, host_cluster_address(port).s6_addr32[3]);
}

static void add_bridge(struct mnl_socket *netlink, unsigned rail)
{
    union message message;
    struct nlmsghdr *header = &message.header;

    begin_link_up(&message, NLM_F_CREATE | NLM_F_EXCL, rail_index(rail));
    mnl_attr_put_strz(header, IFLA_IFNAME, cluster_text("rail%u", rail).text);
    mnl_attr_put_u32(header, IFLA_MTU, MTU);
    struct nlattr *info = mnl_attr_nest_start(header, IFLA_LINKINFO);
    mnl_attr_put_strz(header, IFLA_INFO_KIND, "bridge");
    struct nlattr *data = mnl_attr_nest_start(header, IFLA_INFO_DATA);
    mnl_attr_put_u8(header, IFLA_BR_MCAST_SNOOPING, 0);
    mnl_attr_nest_end(header, data);
    mnl_attr_nest_end(header, info);
    ask(netlink, &message, "make a bridge");
}

static void add_veth(struct mnl_socket *to_switch, struct host_cluster_port port)
{
    union message message;
    struct nlmsghdr *header = &message.header;

    begin_link_up(&message, NLM_F_CREATE | NLM_F_EXCL, switch_port_index(port));
    mnl_attr_put_strz(header, IFLA_IFNAME, cluster_text("port%u-%u", port.rail, port.host).text);
    mnl_attr_put_u32(header, IFLA_MTU, MTU);
    mnl_attr_put_u32(header, IFLA_MASTER, rail_index(port.rail));
    struct nlattr *info = mnl_attr_nest_start(header, IFLA_LINKINFO);
    mnl_attr_put_strz(header, IFLA_INFO_KIND, "veth");
    struct nlattr *data = mnl_attr_nest_start(header, IFLA_INFO_DATA);
    struct nlattr *peer = mnl_attr_nest_start(header, VETH_INFO_PEER);
    struct ifinfomsg *link = mnl_nlmsg_put_extra_header(header, sizeof(*link));

    link->ifi_index = (int)rail_index(port.rail);
    mnl_attr_put_strz(header, IFLA_IFNAME, cluster_text(CLUSTER_INTERFACE_NAME, port.rail).text);
    mnl_attr_put_u32(header, IFLA_MTU, MTU);
    mnl_attr_put_u32(header, IFLA_NET_NS_PID, (uint32_t)getpid());
    put_mac(header, IFLA_ADDRESS, port);
    mnl_attr_nest_end(header, peer);
    mnl_attr_nest_end(header, data);
    mnl_attr_nest_end(header, info);
    ask(to_switch, &message, "make a veth");
}

static void add_address(struct mnl_socket *netlink, struct host_cluster_port port)
{
    union message message;
    struct ifaddrmsg *address =
        begin(&message, RTM_NEWADDR, NLM_F_ACK | NLM_F_CREATE, sizeof(*address));

    *address = (struct ifaddrmsg){
        .ifa_family = AF_INET, .ifa_prefixlen = PREFIX_LENGTH, .ifa_index = rail_index(port.rail)};
    put_address(&message.header, IFA_LOCAL, port);
    put_address(&message.header, IFA_BROADCAST, (struct host_cluster_port){0xff, port.rail});
    ask(netlink, &message, "give a host its address");
}

/*
 * All namespaces share one table of learnt neighbours, of 1024 entries by default, which 33 hosts
 * would overflow. Permanent entries do not count.
 */
static void add_neighbor(struct mnl_socket *netlink, struct host_cluster_port port)
{
    union message message;
    struct ndmsg *neighbor =
        begin(&message, RTM_NEWNEIGH, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE, sizeof(*neighbor));

    *neighbor = (struct ndmsg){.ndm_family = AF_INET,
                               .ndm_ifindex = (int)rail_index(port.rail),
                               .ndm_state = NUD_PERMANENT};
    put_address(&message.header, NDA_DST, port);
    put_mac(&message.header, NDA_LLADDR, port);
    ask(netlink, &message, "add a neighbour");
}

/* There is no default route, so that whatever is sent to the outside fails at once. */
static void add_multicast_route(struct mnl_socket *netlink)
{
    union message message;
    struct rtmsg *route = begin(&message, RTM_NEWROUTE, NLM_F_ACK | NLM_F_CREATE, sizeof(*route));

    *route = (struct rtmsg){.rtm_family = AF_INET,
                            .rtm_dst_len = 4,
                            .rtm_table = RT_TABLE_MAIN,
                            .rtm_protocol = RTPROT_BOOT,
                            .rtm_scope = RT_SCOPE_LINK,
                            .rtm_type = RTN_UNICAST};
    mnl_attr_put_u32(&message.header, RTA_DST, htonl(INADDR_UNSPEC_GROUP));
    mnl_attr_put_u32(&message.header, RTA_OIF, rail_index(0));
    ask(netlink, &message, "add a route");
}

/* A setting that the kernel lacks belongs to a feature that it lacks. */
static void set(const char *name, const char *value)
{
    struct cluster_text path = cluster_text("/proc/sys/net/%s", name);

    if (!access(path.text, F_OK))
        cluster_must(cluster_write(path.text, value), cluster_text("set %s", path.text).text);
}

struct mnl_socket *cluster_make_switch(const struct cluster_plan *plan)
{
    struct mnl_socket *netlink = open_netlink();

    set("ipv6/conf/default/disable_ipv6", "1");
    for (unsigned rail = 0; rail < plan->rails; rail++)
        add_bridge(netlink, rail);
    return netlink;
}

/* A new namespace copies its IPv4 settings from the machine's, whatever those are. */
static void configure_host(void)
{
    /* Linux would otherwise accept, and answer ARP for, any rail's address on any rail. */
    set("ipv4/conf/all/rp_filter", "1");
    set("ipv4/conf/default/rp_filter", "1");
    set("ipv4/conf/all/arp_ignore", "1");
    set("ipv4/conf/all/arp_announce", "2");
    set("ipv4/ip_forward", "0");
    /* Link-local addresses are usable at once. */
    set("ipv6/conf/default/accept_dad", "0");
    set("ipv6/conf/default/router_solicitations", "0");
}

void cluster_plug_in(const struct cluster_plan *plan, struct mnl_socket *to_switch, unsigned host)
{
    struct mnl_socket *netlink = open_netlink();

    configure_host();
    bring_up(netlink, LOOPBACK_INDEX);
    for (unsigned rail = 0; rail < plan->rails; rail++) {
        add_veth(to_switch, (struct host_cluster_port){host, rail});
        add_address(netlink, (struct host_cluster_port){host, rail});
        bring_up(netlink, rail_index(rail));
        for (unsigned other = 1; other <= plan->hosts; other++)
            if (other != host)
                add_neighbor(netlink, (struct host_cluster_port){other, rail});
    }
    add_multicast_route(netlink);
    mnl_socket_close(netlink);
}

/* An attribute that is looked for. */
struct search {
    uint16_t type;
    const struct nlattr *found;
};

static int match(const struct nlattr *attribute, void *context)
{
    struct search *search = context;

    if (mnl_attr_get_type(attribute) == search->type)
        search->found = attribute;
    return MNL_CB_OK;
}

static const struct nlattr *inside(const struct nlattr *nest, uint16_t type)
{
    struct search search = {.type = type};

    if (nest)
        mnl_attr_parse_nested(nest, match, &search);
    return search.found;
}

static bool forwards(struct mnl_socket *to_switch, struct host_cluster_port port)
{
    union message message;
    struct search info = {.type = IFLA_LINKINFO};
    struct ifinfomsg *link = begin(&message, RTM_GETLINK, 0, sizeof(*link));

    link->ifi_index = (int)switch_port_index(port);
    ask(to_switch, &message, "read a port's state");
    mnl_attr_parse(&message.header, sizeof(*link), match, &info);
    const struct nlattr *state =
        inside(inside(info.found, IFLA_INFO_SLAVE_DATA), IFLA_BRPORT_STATE);

    return state && mnl_attr_get_u8(state) == FORWARDING;
}

void cluster_await_switch(const struct cluster_plan *plan, struct mnl_socket *to_switch)
{
    uint64_t deadline = util_now() + PATIENCE;

    for (unsigned host = 1; host <= plan->hosts; host++)
        for (unsigned rail = 0; rail < plan->rails; rail++)
            while (!forwards(to_switch, (struct host_cluster_port){host, rail})) {
                nanosleep(&(struct timespec){.tv_nsec = UTIL_MS}, NULL);
                errno = ETIMEDOUT;
                cluster_must(util_now() < deadline ? 0 : -1, "bring a bridge's port up");
            }
    mnl_socket_close(to_switch);
}
