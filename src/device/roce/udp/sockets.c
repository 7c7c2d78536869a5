/*
 * The pool of sending sockets. Switches spread load by source port, so a peer's QPs get several.
 * The receiving kernel merges packets by address and port and steers them by the first, so towards
 * one address a socket serves one process alone.
 */
#include <netinet/udp.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "device/roce/udp/udp.h"

enum {
    SPREADING_SOCKETS = 16, /* beyond these, a socket is opened only for a peer that has none */
    POOL_SIZE = 256 + SPREADING_SOCKETS,
    FIRST_SOURCE_PORT = 0xc000, /* RoCEv2's habit */
    SEND_BUFFER = 2 * 1024 * 1024,
};

static struct udp_source pools[2][POOL_SIZE]; /* IPv6 and IPv4; a port of 0 marks a free entry */

static int set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof(value));
}

static uint16_t bind_some_port(int fd, const struct in6_addr *any)
{
    struct sockaddr_storage address;

    for (int tries = 0; tries < 64; tries++) {
        uint16_t port = (uint16_t)(util_random() | FIRST_SOURCE_PORT);
        socklen_t length = util_socket_address(&address, any, port);

        if (bind(fd, (struct sockaddr *)&address, length) == 0)
            return port;
    }
    return 0;
}

/* Never connected, and with DF set: then the kernel sends the IPv4 ids that the ICRC assumes. */
static void open_source(struct udp_source *source, bool ipv4)
{
    struct in6_addr any = ipv4 ? util_address_from_ipv4("\0\0\0") : in6addr_any;
    int saved = errno,
        fd = socket(ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd >= 0) {
        if (ipv4) {
            set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
        } else {
            set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
            set_option(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
        }
        set_option(fd, SOL_SOCKET, SO_SNDBUF, SEND_BUFFER);
        set_option(fd, SOL_SOCKET, SO_RCVBUF, 0);
        *source = (struct udp_source){fd, bind_some_port(fd, &any),
                                      set_option(fd, SOL_UDP, UDP_SEGMENT, 0) == 0};
    }
    if (!source->port) {
        static bool said;

        if (!said)
            util_log("cannot open a UDP socket to send from: %s", strerror(errno));
        said = true;
        util_close(&fd);
    }
    errno = saved;
}

/* The first socket that no peer at this address uses. */
static unsigned first_free(const struct in6_addr *address)
{
    bool taken[POOL_SIZE + 1] = {false};
    unsigned index = 0;

    util_list_for_each (peer, &roce_peers, struct roce_peer, node)
        if (util_address_equal(&peer->address, address))
            for (int lane = 0; lane < ROCE_LANES; lane++)
                taken[peer->lanes[lane]] = true;
    while (index + 1 < POOL_SIZE && taken[index + 1])
        index++;
    return index;
}

static void UTIL_COLD choose_lane(struct roce_peer *peer, uint16_t *lane)
{
    unsigned index = first_free(&peer->address);

    for (int other = 0; other < ROCE_LANES && index >= SPREADING_SOCKETS; other++)
        if (peer->lanes[other]) {
            *lane = peer->lanes[other];
            return;
        }
    *lane = (uint16_t)(index + 1);
}

const struct udp_source *roce_udp_source_for(struct roce_peer *peer, uint32_t flow)
{
    /* Within the host there is no switch, and one socket lets QPs share a batch. */
    uint16_t *lane = &peer->lanes[peer->local ? 0 : flow % ROCE_LANES];
    bool ipv4 = util_address_is_ipv4(&peer->address);

    if (UTIL_UNLIKELY(!*lane))
        choose_lane(peer, lane);
    struct udp_source *source = &pools[ipv4][*lane - 1];
    if (UTIL_UNLIKELY(!source->port))
        open_source(source, ipv4);
    return source->port ? source : NULL;
}

void roce_udp_sources_close(void)
{
    for (int family = 0; family < 2; family++) {
        for (struct udp_source *source = pools[family]; source < pools[family] + POOL_SIZE;
             source++) {
            if (source->port)
                util_close(&source->fd);
            source->port = 0;
        }
    }
}
