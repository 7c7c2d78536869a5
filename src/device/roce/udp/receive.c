/* Reads datagrams, and what the kernel knows of their IP headers. */
#include <netinet/udp.h>

#include "common/util/sys.h"
#include "device/roce/udp/udp.h"

/* Few large datagrams are read at once, so that they are still in the cache when they are checked.
 */
enum {
    LARGE = 16 * 1024,
    LARGE_PER_CALL = 4,
};

void roce_udp_prepare_receiver(const struct udp_link *udp, int fd)
{
    static const int options[][2] = {
        {SOL_UDP, UDP_GRO},
        {IPPROTO_IP, IP_PKTINFO},
        {IPPROTO_IP, IP_RECVTOS},
        {IPPROTO_IP, IP_RECVTTL},
        {IPPROTO_IPV6, IPV6_RECVPKTINFO},
        {IPPROTO_IPV6, IPV6_RECVTCLASS},
        {IPPROTO_IPV6, IPV6_RECVHOPLIMIT},
    };
    const int on = 1;

    /* A socket of one family refuses the other's options, and an old kernel refuses UDP_GRO. */
    for (size_t i = udp->unbatched; i < UTIL_COUNT(options); i++)
        setsockopt(fd, options[i][0], options[i][1], &on, sizeof(on));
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

/* Fills in the route, and returns the size of the datagram's segments, or 0 if it is one packet. */
static size_t read_envelope(struct msghdr *message, struct verbena_route *route)
{
    size_t segment_size = 0;

    *route = (struct verbena_route){.destination_port = VERBENA_ROCE_PORT};
    route->source = util_address_of(message->msg_name, &route->source_port);
    for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
         header = CMSG_NXTHDR(message, header)) {
        const unsigned char *data = CMSG_DATA(header);
        int level = header->cmsg_level, type = header->cmsg_type, number;

        memcpy(&number, data, sizeof(number));
        if (level == SOL_UDP && type == UDP_GRO)
            segment_size = (size_t)number;
        else if (level == IPPROTO_IPV6 && type == IPV6_PKTINFO)
            memcpy(&route->destination, data, sizeof(route->destination));
        else if (level == IPPROTO_IP && type == IP_PKTINFO)
            route->destination =
                util_address_from_ipv4(data + offsetof(struct in_pktinfo, ipi_addr));
        else if (level == IPPROTO_IP && type == IP_TOS)
            route->traffic_class = data[0];
        else if (level == IPPROTO_IPV6 && type == IPV6_TCLASS)
            route->traffic_class = (uint8_t)number;
        else if ((level == IPPROTO_IP && type == IP_TTL) ||
                 (level == IPPROTO_IPV6 && type == IPV6_HOPLIMIT))
            route->hop_limit = (uint8_t)number;
    }
    if (UTIL_UNLIKELY(!memcmp(&route->destination.s6_addr[12], UDP_DETOUR_NETWORK, 3)))
        end_detour(route);
    return segment_size;
}

static bool read_datagrams(struct udp_link *udp, int fd, packet_receiver *receiver)
{
    if (UTIL_UNLIKELY(!udp->datagrams_per_call))
        while (udp->datagrams_per_call < UDP_MESSAGES)
            reset_message(udp, udp->datagrams_per_call++);
    long count = util_recvmmsg(fd, udp->receiving.messages, udp->datagrams_per_call, MSG_DONTWAIT);
    if (count <= 0) {
        /* In a ping-pong, asking for one spares the kernel its search for a second. */
        if (udp->single_small)
            udp->datagrams_per_call = 1;
        return false;
    }
    udp->single_small = count == 1 && udp->receiving.messages[0].msg_len < LARGE;
    udp->datagrams_per_call = UDP_MESSAGES;
    for (unsigned i = 0; i < count; i++) {
        struct mmsghdr *message = &udp->receiving.messages[i];
        struct verbena_route route;
        size_t segment_size = read_envelope(&message->msg_hdr, &route);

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
    if (UTIL_UNLIKELY(udp->stage.doubt.receiver))
        read_datagrams(udp, fd, receiver);
    roce_packets_receive_done(&udp->stage);
    return true;
}
