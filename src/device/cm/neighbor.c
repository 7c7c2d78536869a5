/*
 * Whether a peer on our own link exists, from the kernel's neighbour table. A peer behind a router,
 * or one about which the kernel will not say, counts as known: connecting finds out.
 */
#include <linux/neighbour.h>
#include <linux/rtnetlink.h>

#include "common/util/sys.h"
#include "device/cm/internal.h"

enum {
    DISCARD_PORT = 9
};

/* The fixed parts of a route message and a neighbour message have one size, and RTA_DST is NDA_DST.
 */
struct message {
    struct nlmsghdr header;
    union {
        struct rtmsg route;
        struct ndmsg neighbor;
    };
    struct rtattr first;
    char rest[1024];
};

/* Asks about an address, and leaves the answer in *message. Returns 0 or a negative errno. */
static int ask(int fd, uint16_t type, const struct in6_addr *address, struct message *message)
{
    size_t size = util_address_is_ipv4(address) ? sizeof(struct in_addr) : sizeof(*address);

    message->header = (struct nlmsghdr){
        .nlmsg_len = offsetof(struct message, rest) + size,
        .nlmsg_type = type,
        .nlmsg_flags = NLM_F_REQUEST,
    };
    message->route.rtm_family = util_address_is_ipv4(address) ? AF_INET : AF_INET6;
    message->first = (struct rtattr){.rta_len = RTA_LENGTH(size), .rta_type = RTA_DST};
    memcpy(message->rest, address->s6_addr + sizeof(*address) - size, size);
    long result = util_send(fd, message, message->header.nlmsg_len, 0);
    if (result >= 0)
        result = util_recv(fd, message, sizeof(*message), MSG_DONTWAIT);
    if (result < (long)offsetof(struct message, first) || message->header.nlmsg_len > result)
        return -EIO;
    if (message->header.nlmsg_type == NLMSG_ERROR)
        return ((const struct nlmsgerr *)NLMSG_DATA(&message->header))->error;
    return 0;
}

/* The interface on whose link the address is, or 0. */
static int link_of(int fd, const struct in6_addr *address)
{
    struct message message = {0};
    int interface = 0;

    if (ask(fd, RTM_GETROUTE, address, &message) || message.route.rtm_type != RTN_UNICAST)
        return 0;
    int left = (int)RTM_PAYLOAD(&message.header);
    for (struct rtattr *item = RTM_RTA(NLMSG_DATA(&message.header)); RTA_OK(item, left);
         item = RTA_NEXT(item, left)) {
        if (item->rta_type == RTA_GATEWAY || item->rta_type == RTA_VIA)
            return 0;
        if (item->rta_type == RTA_OIF)
            memcpy(&interface, RTA_DATA(item), sizeof(interface));
    }
    return interface;
}

/* Returns the entry's NUD_ state, or a negative errno. */
static int neighbor_state(int fd, int interface, const struct in6_addr *address)
{
    struct message message = {.neighbor.ndm_ifindex = interface};
    int error = ask(fd, RTM_GETNEIGH, address, &message);

    return error ? error : message.neighbor.ndm_state;
}

void cm_neighbor_solicit(const struct cm_endpoint *peer)
{
    struct sockaddr_storage address;
    socklen_t length = util_socket_address(&address, &peer->address, DISCARD_PORT);
    struct msghdr empty = {.msg_name = &address, .msg_namelen = length};
    int fd = (int)util_syscall(SYS_socket, address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0, 0, 0);

    /* Without privilege, only a packet that needs the neighbour makes the kernel look for it. */
    util_sendmsg(fd, &empty, MSG_DONTWAIT);
    util_close(&fd);
}

bool cm_neighbor_is_known(const struct cm_endpoint *peer)
{
    int fd =
        (int)util_syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE, 0, 0);
    int interface = link_of(fd, &peer->address);
    int state = interface ? neighbor_state(fd, interface, &peer->address) : NUD_NOARP;

    /* If a packet makes no entry either, the link has no neighbours, as a tunnel has none. */
    if (state == -ENOENT) {
        cm_neighbor_solicit(peer);
        state = neighbor_state(fd, interface, &peer->address);
    }
    util_close(&fd);
    return state < 0 || (state != NUD_NONE && !(state & (NUD_INCOMPLETE | NUD_FAILED)));
}
