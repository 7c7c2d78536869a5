/* Reads datagrams, and what the kernel knows of their IP headers. */

#include "common/util/sys.h"
#include "device/broker/envelope.h"
#include "device/roce/udp/udp.h"

/* Few large datagrams are read at once, so that they are still in the cache when they are checked.
 */
enum {
    LARGE = 16 * 1024,
    LARGE_PER_CALL = 4,
};

void roce_udp_prepare_receiver(const struct udp_link *udp, int fd)
{
    broker_ask_for_routes(fd);
    /* An old kernel refuses this, and then delivers packets one by one. */
    if (!udp->unbatched)
        util_set_option(fd, SOL_UDP, UDP_GRO, 1);
}

static void reset_message(struct udp_link *udp, unsigned i)
{
    struct udp_envelope *envelope = &udp->receiving.envelopes[i];

    envelope->piece = (struct iovec){udp->buffers[i], UDP_DATAGRAM_SIZE};
    udp->receiving.messages[i].msg_hdr =
        (struct msghdr){.msg_name = &envelope->address,
                        .msg_namelen = sizeof(envelope->address),
                        .msg_iov = &envelope->piece,
                        .msg_iovlen = 1,
                        .msg_control = envelope->control,
                        .msg_controllen = sizeof(envelope->control)};
}

static void UTIL_COLD end_detour(struct verbena_route *route)
{
    struct in6_addr address = route->source;

    address.s6_addr[12] = route->destination.s6_addr[15];
    if (host_is_loopback(&route->source) && util_address_is_ipv4(&route->destination) &&
        host_has_lost(&address))
        route->source = route->destination = address;
}

/* Fills the buffers, and returns with how many datagrams. */
static unsigned fetch(struct udp_link *udp, int fd)
{
    if (UTIL_UNLIKELY(!udp->datagrams_per_call))
        while (udp->datagrams_per_call < UDP_MESSAGES)
            reset_message(udp, udp->datagrams_per_call++);
    long count = util_recvmmsg(fd, udp->receiving.messages, udp->datagrams_per_call, MSG_DONTWAIT);
    if (count <= 0) {
        /* In a ping-pong, asking for one spares the kernel its search for a second. */
        if (udp->single_small)
            udp->datagrams_per_call = 1;
        return 0;
    }
    udp->single_small = count == 1 && udp->receiving.messages[0].msg_len < LARGE;
    udp->datagrams_per_call = UDP_MESSAGES;
    return (unsigned)count;
}

/* The lanes that a datagram's packets are for. */
static uint64_t lanes_in(struct udp_link *udp, unsigned i)
{
    struct mmsghdr *message = &udp->receiving.messages[i];
    size_t size = broker_read_route(&message->msg_hdr, &(struct verbena_route){0}) ?: SIZE_MAX / 2;
    uint64_t lanes = 0;

    for (size_t at = 0; at + VERBENA_BTH_SIZE <= message->msg_len; at += size)
        lanes |= UINT64_C(1) << roce_lane_of(udp->buffers[i] + at);
    return lanes;
}

/* Whether the datagrams that port 4791 has brought may be taken now, in a process with engines. */
static UTIL_OUT_OF_LINE bool may_take(struct udp_link *udp, unsigned count)
{
    struct roce_device *roce = udp->roce;
    bool strays = false;

    for (unsigned i = 0; i < count; i++) {
        uint64_t lanes = lanes_in(udp, i);

        /* One that is too short for a lane may still be captured, which only the root may do. */
        strays |= !lanes || (lanes & roce->foreign_lanes);
        if ((lanes & roce->foreign_lanes) && (lanes & (lanes - 1)))
            udp->mixed_lanes |= lanes;
    }
    if (!roce->root->catching_up)
        return !strays && !udp->behind;
    if (udp->behind)
        roce_udp_catch_up(udp->behind);
    return true;
}

static bool read_datagrams(struct udp_link *udp, int fd, packet_receiver *receiver)
{
    if (UTIL_UNLIKELY(udp->unread) && !udp->roce->root->catching_up)
        return false;
    unsigned count = udp->unread ?: fetch(udp, fd);

    if (!count)
        return false;
    if (UTIL_UNLIKELY(udp->roce->foreign_lanes || udp->behind) && fd == udp->watch.fd &&
        !may_take(udp, count)) {
        udp->unread = count;
        roce_note_stray(udp->roce);
        return false;
    }
    udp->unread = 0;
    for (unsigned i = 0; i < count; i++) {
        struct mmsghdr *message = &udp->receiving.messages[i];
        struct verbena_route route;
        size_t segment_size = broker_read_route(&message->msg_hdr, &route);

        if (UTIL_UNLIKELY(!memcmp(&route.destination.s6_addr[12], UDP_DETOUR_NETWORK, 3)))
            end_detour(&route);
        roce_packets_receive(&udp->stage, &route, udp->buffers[i], message->msg_len, segment_size,
                             receiver);
        if (message->msg_len >= LARGE)
            udp->datagrams_per_call = LARGE_PER_CALL;
        reset_message(udp, i);
    }
    return true;
}

bool roce_udp_receive(struct udp_link *udp, int fd, packet_receiver *receiver)
{
    if (!read_datagrams(udp, fd, receiver))
        return false;
    /* The next packet may confirm the last one's IPv4 id. */
    if (UTIL_UNLIKELY(udp->stage.doubt_count))
        read_datagrams(udp, fd, receiver);
    roce_packets_receive_done(&udp->stage);
    return true;
}
