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

    FIRST_SOURCE_PORT = 0xc000, /* RoCEv2's habit */
    SEND_BUFFER = 2 * 1024 * 1024,
};

/* After this long, a peer without QPs gives its sockets up to other processes at its address. */
#define IDLE_AFTER (50 * UTIL_MS)

/* Returns the port: `wanted`, or any if that is 0; or else a negative errno. */
static int bind_port(int fd, const struct in6_addr *any, uint16_t wanted)
{
    int error = 0;

    for (int tries = 0; tries < 64; tries++) {
        uint16_t port = wanted ?: (uint16_t)(util_random() | FIRST_SOURCE_PORT);

        if (!(error = util_bind(fd, any, port)))
            return port;
    }
    return error;
}

/* Never connected, and with DF set: then the kernel sends the IPv4 ids that the ICRC assumes. */
static void prepare_sender(int fd)
{
    util_set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    util_set_option(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
    util_set_option(fd, SOL_SOCKET, SO_SNDBUF, SEND_BUFFER);
}

static void open_source(struct udp_link *udp, struct udp_source *source)
{
    bool ipv4 = util_address_is_ipv4(&source->local);
    struct in6_addr any = ipv4 ? util_address_from_ipv4("\0\0\0") : in6addr_any;
    int fd = util_socket(ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM);

    prepare_sender(fd);
    util_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    util_set_option(fd, SOL_SOCKET, SO_RCVBUF, 0);
    if (!source->packets.port)
        source->packets.batches = !udp->unbatched && !util_set_option(fd, SOL_UDP, UDP_SEGMENT, 0);
    int port = fd < 0 ? fd : bind_port(fd, &any, source->packets.port);
    if (port < 0) {
        if (!udp->told_of_failure && udp->last_resort.packets.port)
            util_explain("packets leave one by one from port 4791, which is slower: cannot open "
                         "another UDP socket: %s",
                         strerror(-port));
        else if (!udp->told_of_failure)
            util_log("cannot open a UDP socket to send from: %s", strerror(-port));
        udp->told_of_failure = true;
        util_close(&fd);
    }
    source->packets.port = (uint16_t)UTIL_MAX(port, 0);
    source->fd = fd;
}

/* It serves any number of processes, since what is not sent in batches is not merged on the way. */
void roce_udp_set_last_resort(struct udp_link *udp, int fd)
{
    udp->last_resort.fd = fd;
    udp->last_resort.packets.port = fd < 0 ? 0 : VERBENA_ROCE_PORT;
    if (fd >= 0)
        prepare_sender(fd);
}

bool roce_udp_source_renew(struct udp_link *udp, struct udp_source *source)
{
    if (source == &udp->last_resort)
        return false;
    util_close(&source->fd);
    open_source(udp, source);
    return source->packets.port;
}

/* Marks the sockets that serve a peer at the chooser's address. */
static void mark_taken(const struct udp_peer *chooser, bool taken[UDP_POOL_SIZE])
{
    struct udp_link *udp = chooser->udp;
    uint64_t now = engine_now(udp->roce->engine);

    /* No batch may stay open on a socket that changes hands. */
    roce_packets_flush(&udp->stage);
    util_list_for_each (other, &udp->peers, struct udp_peer, node) {
        if (!util_address_equal(&other->peer->address, &chooser->peer->address))
            continue;
        if (other != chooser && !other->peer->users && now - other->send_time > IDLE_AFTER)
            memset(other->sources, 0, sizeof(other->sources));
        for (int i = 0; i < UDP_PORTS_PER_PEER; i++)
            if (other->sources[i])
                taken[other->sources[i] - udp->pool] = true;
    }
}

static struct udp_source *any_open_source(const struct udp_peer *own)
{
    for (int i = 0; i < UDP_PORTS_PER_PEER; i++)
        if (own->sources[i] && own->sources[i]->packets.port)
            return own->sources[i];
    return NULL;
}

/* The first socket that no peer at this address uses, or else one of the peer's own, or NULL. */
static UTIL_COLD struct udp_source *choose_source(const struct udp_peer *own,
                                                  const struct in6_addr *from)
{
    struct udp_link *udp = own->udp;
    struct in6_addr local = !own->peer->local            ? *from
                            : util_address_is_ipv4(from) ? util_address_from_ipv4("\177\0\0\1")
                                                         : in6addr_loopback;
    bool taken[UDP_POOL_SIZE] = {0};
    unsigned index = 0, passed = 0;

    mark_taken(own, taken);
    for (; index < udp->pool_used; index++) {
        if (!util_address_equal(&udp->pool[index].local, &local))
            continue;
        if (!taken[index])
            break;
        passed++;
    }
    if (index == UDP_POOL_SIZE || (passed >= SPREADING_SOCKETS && any_open_source(own)))
        return any_open_source(own);
    if (index == udp->pool_used)
        udp->pool[udp->pool_used++].local = local;
    return &udp->pool[index];
}

struct udp_source *roce_udp_source_for(struct udp_peer *own, const struct in6_addr *local,
                                       uint32_t flow)
{
    struct udp_link *udp = own->udp;
    /* Within the host there is no switch, and one socket lets QPs share a batch. */
    struct udp_source **source = &own->sources[own->peer->local ? 0 : flow % UDP_PORTS_PER_PEER];

    if (UTIL_UNLIKELY(!*source))
        *source = choose_source(own, local);
    if (UTIL_UNLIKELY(*source && !(*source)->packets.port)) {
        open_source(udp, *source);
        if (!(*source)->packets.port)
            *source = any_open_source(own);
    }
    own->send_time = udp->roce->engine->time;
    return *source ?: udp->last_resort.packets.port ? &udp->last_resort : NULL;
}

void roce_udp_sources_close(struct udp_link *udp)
{
    for (struct udp_source *source = udp->pool; source < udp->pool + udp->pool_used; source++) {
        if (source->packets.port)
            util_close(&source->fd);
        source->packets.port = 0;
    }
}
