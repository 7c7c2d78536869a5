/*
 * The pool of sending sockets. Switches spread load by source port, so a peer's QPs get several.
 * The receiving kernel merges packets by address and port and steers them by the first, so towards
 * one address a socket serves one process alone. Each local address has sockets of its own, so a
 * slow interface, or one that refuses batches, does not affect the others.
 */
#include <netinet/udp.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "device/roce/udp/udp.h"

enum {
    SPREADING_SOCKETS = 16, /* beyond these, a socket is opened only for a peer that has none */
    POOL_SIZE = 2048,
    FIRST_SOURCE_PORT = 0xc000, /* RoCEv2's habit */
    SEND_BUFFER = 2 * 1024 * 1024,
};

/* After this long, a peer without QPs gives its sockets up to other processes at its address. */
#define IDLE_AFTER (50 * UTIL_MS)

static struct udp_source pool[POOL_SIZE];
static unsigned pool_used;
/* It serves any number of processes, since what is not sent in batches is not merged on the way. */
static struct udp_source last_resort;

static int set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof(value));
}

/* Returns the port: `wanted`, or any if that is 0; or else 0. */
static uint16_t bind_port(int fd, const struct in6_addr *any, uint16_t wanted)
{
    struct sockaddr_storage address;

    for (int tries = 0; tries < 64; tries++) {
        uint16_t port = wanted ?: (uint16_t)(util_random() | FIRST_SOURCE_PORT);
        socklen_t length = util_socket_address(&address, any, port);

        if (bind(fd, (struct sockaddr *)&address, length) == 0)
            return port;
    }
    return 0;
}

/* Never connected, and with DF set: then the kernel sends the IPv4 ids that the ICRC assumes. */
static void open_source(struct udp_source *source)
{
    bool ipv4 = util_address_is_ipv4(&source->local);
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
        if (!source->port)
            source->batches = set_option(fd, SOL_UDP, UDP_SEGMENT, 0) == 0;
    }
    source->port = fd < 0 ? 0 : bind_port(fd, &any, source->port);
    if (!source->port) {
        static bool said;

        if (!said && last_resort.port)
            util_explain("packets leave one by one from port 4791, which is slower: cannot open "
                         "another UDP socket: %s",
                         strerror(errno));
        else if (!said)
            util_log("cannot open a UDP socket to send from: %s", strerror(errno));
        said = true;
        util_close(&fd);
    }
    source->fd = fd;
    errno = saved;
}

void roce_udp_set_last_resort(int fd)
{
    last_resort.fd = fd;
    last_resort.port = fd < 0 ? 0 : VERBENA_ROCE_PORT;
    if (fd < 0)
        return;
    set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    set_option(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, SEND_BUFFER);
}

bool roce_udp_source_renew(struct udp_source *source)
{
    if (source == &last_resort)
        return false;
    util_close(&source->fd);
    open_source(source);
    return source->port;
}

static void mark_taken(const struct roce_peer *chooser, uint8_t taken[POOL_SIZE / 8])
{
    uint64_t now = engine_now(TEMPORARY_ENGINE);

    /* No batch may stay open on a socket that changes hands. */
    roce_udp_flush();
    util_list_for_each (peer, &roce_peers, struct roce_peer, node) {
        if (!util_address_equal(&peer->address, &chooser->address))
            continue;
        if (peer != chooser && !peer->users && now - peer->udp_time > IDLE_AFTER)
            memset(peer->lanes, 0, sizeof(peer->lanes));
        for (const uint16_t *lane = peer->lanes; lane < peer->lanes + ROCE_LANES; lane++)
            if (*lane)
                taken[(*lane - 1) / 8] |= 1 << (*lane - 1) % 8;
    }
}

static uint16_t any_lane(const struct roce_peer *peer)
{
    for (int i = 0; i < ROCE_LANES; i++)
        if (peer->lanes[i] && pool[peer->lanes[i] - 1].port)
            return peer->lanes[i];
    return 0;
}

/* 1 + the index of the first socket that no peer at this address uses, or 0. */
static uint16_t UTIL_COLD choose_lane(const struct roce_peer *peer, const struct in6_addr *from)
{
    struct in6_addr local = !peer->local                 ? *from
                            : util_address_is_ipv4(from) ? util_address_from_ipv4("\177\0\0\1")
                                                         : in6addr_loopback;
    uint8_t taken[POOL_SIZE / 8] = {0};
    unsigned index = 0, passed = 0;

    mark_taken(peer, taken);
    for (; index < pool_used; index++) {
        if (!util_address_equal(&pool[index].local, &local))
            continue;
        if (!(taken[index / 8] >> index % 8 & 1))
            break;
        passed++;
    }
    if (index == POOL_SIZE || (passed >= SPREADING_SOCKETS && any_lane(peer)))
        return any_lane(peer);
    if (index == pool_used)
        pool[pool_used++].local = local;
    return (uint16_t)(index + 1);
}

struct udp_source *roce_udp_source_for(struct roce_peer *peer, const struct in6_addr *local,
                                       uint32_t flow)
{
    /* Within the host there is no switch, and one socket lets QPs share a batch. */
    uint16_t *lane = &peer->lanes[peer->local ? 0 : flow % ROCE_LANES];

    if (UTIL_UNLIKELY(!*lane))
        *lane = choose_lane(peer, local);
    if (UTIL_UNLIKELY(*lane && !pool[*lane - 1].port)) {
        open_source(&pool[*lane - 1]);
        if (!pool[*lane - 1].port)
            *lane = any_lane(peer);
    }
    peer->udp_time = TEMPORARY_ENGINE->time;
    if (UTIL_UNLIKELY(!*lane))
        return last_resort.port ? &last_resort : NULL;
    return &pool[*lane - 1];
}

bool roce_udp_peer_is_backlogged(const struct roce_peer *peer)
{
    for (int i = 0; i < ROCE_LANES; i++)
        if (peer->lanes[i] && pool[peer->lanes[i] - 1].backlog_bytes)
            return true;
    return false;
}

void roce_udp_sources_close(void)
{
    for (struct udp_source *source = pool; source < pool + pool_used; source++) {
        if (source->port)
            util_close(&source->fd);
        source->port = 0;
    }
}
