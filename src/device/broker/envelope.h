/* A UDP datagram's route, in the address and ancillary data of sendmsg and recvmsg. */
#pragma once

#include <netinet/udp.h>
#include <verbena/wire/ib.h>
#include <verbena/wire/route.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"

/* A socket of one family refuses the other's options. */
static inline void broker_ask_for_routes(int fd)
{
    util_set_option(fd, IPPROTO_IP, IP_PKTINFO, 1);
    util_set_option(fd, IPPROTO_IP, IP_RECVTOS, 1);
    util_set_option(fd, IPPROTO_IP, IP_RECVTTL, 1);
    util_set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
    util_set_option(fd, IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    util_set_option(fd, IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1);
}

/* Fills in the route, and returns the size of the datagram's segments, or 0 if it is one packet. */
static inline size_t broker_read_route(struct msghdr *message, struct verbena_route *route)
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
    return segment_size;
}

static inline void broker_add_control(struct msghdr *message, int level, int type,
                                      const void *value, size_t size)
{
    struct cmsghdr *header =
        (struct cmsghdr *)((char *)message->msg_control + message->msg_controllen);

    memset(header, 0, CMSG_SPACE(size));
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(header), value, size);
    message->msg_controllen += CMSG_SPACE(size);
}

/* Gives the destination, the source and the traffic class. The interface may be 0. */
static inline void broker_write_route(struct msghdr *message, const struct verbena_route *route,
                                      unsigned interface)
{
    bool ipv4 = util_address_is_ipv4(&route->destination);
    int level = ipv4 ? IPPROTO_IP : IPPROTO_IPV6, traffic_class = route->traffic_class;

    message->msg_namelen =
        util_socket_address(message->msg_name, &route->destination, VERBENA_ROCE_PORT);
    if (ipv4) {
        struct in_pktinfo from = {.ipi_spec_dst.s_addr = route->source.s6_addr32[3]};
        broker_add_control(message, level, IP_PKTINFO, &from, sizeof(from));
    } else {
        struct in6_pktinfo from = {route->source, interface};
        broker_add_control(message, level, IPV6_PKTINFO, &from, sizeof(from));
    }
    if (traffic_class)
        broker_add_control(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, &traffic_class,
                           sizeof(int));
}
