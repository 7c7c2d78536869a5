#include "device/broker/daemon/port.h"

#include <linux/filter.h>
#include <netinet/udp.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"

enum {
    LENT_BUFFER = 8 << 20, /* the kernel lowers it to net.core.rmem_max */
    MAX_STALE = 1 << 16,   /* more than such a buffer holds */
    DEST_QP_OFFSET = 5,
};

union control {
    struct cmsghdr header;
    char bytes[256];
};

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof(value));
}

/* A dual-stack socket, or an IPv4 one where the kernel has no IPv6. */
static int bound_socket(const struct in6_addr *scope, bool shared)
{
    const int type = SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    struct sockaddr_storage address = {0};
    struct sockaddr_in6 *ipv6 = (struct sockaddr_in6 *)&address;
    int fd = socket(AF_INET6, type, 0);

    *ipv6 = (struct sockaddr_in6){
        .sin6_family = AF_INET6,
        .sin6_port = htons(VERBENA_ROCE_PORT),
        .sin6_addr = scope ? *scope : in6addr_any,
    };
    if (fd < 0 && errno == EAFNOSUPPORT) {
        struct in6_addr any = util_address_from_ipv4(&(in_addr_t){INADDR_ANY});

        util_socket_address(&address, scope ? scope : &any, VERBENA_ROCE_PORT);
        fd = socket(AF_INET, type, 0);
    }
    if (fd < 0)
        return -errno;
    set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    set_option(fd, SOL_SOCKET, SO_REUSEPORT, shared);
    /* Until it is lent, whatever arrives is stale. */
    set_option(fd, SOL_SOCKET, SO_RCVBUF, 0);
    /* rxe sends IPv6 with no UDP checksum, and multicast would go to every member. */
    set_option(fd, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);
    set_option(fd, IPPROTO_IP, IP_MULTICAST_ALL, 0);
    set_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_ALL, 0);
    if (!bind(fd, (struct sockaddr *)&address, sizeof(*ipv6)))
        return fd;
    int error = -errno;
    util_close(&fd);
    return error;
}

static int steer_by_prefix(int fd)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, DEST_QP_OFFSET),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, BROKER_SOCKETS, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_A, 0),
    };
    struct sock_fprog program = {UTIL_COUNT(code), code};

    return setsockopt(fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof(program)) ? -errno
                                                                                           : 0;
}

static void prepare_own_socket(int fd)
{
    set_option(fd, SOL_SOCKET, SO_RCVBUF, LENT_BUFFER);
    set_option(fd, IPPROTO_IP, IP_PKTINFO, 1);
    set_option(fd, IPPROTO_IP, IP_RECVTOS, 1);
    set_option(fd, IPPROTO_IP, IP_RECVTTL, 1);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    set_option(fd, IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1);
    /* The ICRC covers DF and the identification, which this makes 0. */
    set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
}

static void park(struct broker_port *port)
{
    int pair[2];

    port->parked = -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair))
        return;
    if (broker_send_files(pair[0], "", 1, port->sockets, BROKER_SOCKETS))
        util_close(&pair[1]);
    util_close(&pair[0]);
    port->parked = pair[1];
}

int broker_port_open(struct broker_port *port, const struct in6_addr *scope)
{
    /* A sharing socket would join another group of this user's, so first ask for the port alone. */
    int probe = bound_socket(scope, false);
    int error = probe < 0 ? probe : 0;
    unsigned count = 0;

    util_close(&probe);
    while (!error && count < BROKER_SOCKETS) {
        int fd = bound_socket(scope, true);

        if (fd < 0)
            error = fd;
        else
            port->sockets[count++] = fd;
    }
    if (!error)
        error = steer_by_prefix(port->sockets[0]);
    if (error) {
        while (count)
            util_close(&port->sockets[--count]);
        return error;
    }
    prepare_own_socket(port->sockets[0]);
    park(port);
    port->open = true;
    return 0;
}

bool broker_port_adopt(struct broker_port *port, int parked)
{
    char byte;

    if (broker_receive_files(parked, &byte, 1, port->sockets, BROKER_SOCKETS, MSG_PEEK) <= 0)
        return false;
    port->parked = parked;
    port->open = true;
    return true;
}

void broker_port_close(struct broker_port *port)
{
    if (!port->open)
        return;
    for (unsigned i = 0; i < BROKER_SOCKETS; i++)
        util_close(&port->sockets[i]);
    util_close(&port->parked);
    port->open = false;
}

int broker_port_lend(const struct broker_port *port, uint8_t prefix)
{
    int fd = port->sockets[prefix];

    for (unsigned i = 0; i < MAX_STALE && recv(fd, NULL, 0, MSG_DONTWAIT) >= 0; i++)
        continue;
    set_option(fd, SOL_SOCKET, SO_RCVBUF, LENT_BUFFER);
    return fd;
}

static void read_ancillary(const struct cmsghdr *item, struct verbena_route *route)
{
    const void *data = CMSG_DATA(item);
    bool ipv4 = item->cmsg_level == IPPROTO_IP;
    int type = item->cmsg_type;

    if (ipv4 && type == IP_PKTINFO)
        route->destination = util_address_from_ipv4(&((const struct in_pktinfo *)data)->ipi_addr);
    else if (!ipv4 && type == IPV6_PKTINFO)
        route->destination = ((const struct in6_pktinfo *)data)->ipi6_addr;
    else if (ipv4 && type == IP_TOS)
        route->traffic_class = *(const uint8_t *)data;
    else if (!ipv4 && type == IPV6_TCLASS)
        route->traffic_class = *(const int *)data;
    else if (type == (ipv4 ? IP_TTL : IPV6_HOPLIMIT))
        route->hop_limit = *(const int *)data;
}

int broker_port_receive(const struct broker_port *port, struct broker_packet *packet)
{
    union control control;
    struct sockaddr_storage source;
    struct iovec piece = {packet->bytes, sizeof(packet->bytes)};
    struct msghdr header = {&source, sizeof(source), &piece, 1, &control, sizeof(control), 0};
    struct verbena_route *route = &packet->route;

    memset(packet, 0, sizeof(*packet));
    ssize_t size = recvmsg(port->sockets[0], &header, MSG_DONTWAIT | MSG_TRUNC);
    if (size < 0)
        return -EAGAIN;
    route->source = util_address_of((struct sockaddr *)&source, &route->source_port);
    route->destination_port = VERBENA_ROCE_PORT;
    for (struct cmsghdr *item = CMSG_FIRSTHDR(&header); item; item = CMSG_NXTHDR(&header, item))
        read_ancillary(item, route);
    return size == BROKER_PACKET_SIZE && broker_packet_verify(packet) ? 0 : -EBADMSG;
}

static void add_ancillary(struct msghdr *header, int level, int type, const void *data, size_t size)
{
    struct cmsghdr *item = (struct cmsghdr *)((char *)header->msg_control + header->msg_controllen);

    *item = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(item), data, size);
    header->msg_controllen += CMSG_SPACE(size);
}

void broker_port_send(const struct broker_port *port, const struct broker_packet *packet)
{
    const struct verbena_route *route = &packet->route;
    union control control = {0};
    struct sockaddr_storage destination;
    socklen_t length = util_socket_address(&destination, &route->destination, VERBENA_ROCE_PORT);
    struct iovec piece = {(void *)packet->bytes, sizeof(packet->bytes)};
    struct msghdr header = {&destination, length, &piece, 1, &control, 0, 0};
    int traffic_class = route->traffic_class;

    if (util_address_is_ipv4(&route->source)) {
        struct in_pktinfo source = {.ipi_spec_dst.s_addr = route->source.s6_addr32[3]};

        add_ancillary(&header, IPPROTO_IP, IP_PKTINFO, &source, sizeof(source));
        add_ancillary(&header, IPPROTO_IP, IP_TOS, &traffic_class, sizeof(traffic_class));
    } else {
        struct in6_pktinfo source = {.ipi6_addr = route->source};

        add_ancillary(&header, IPPROTO_IPV6, IPV6_PKTINFO, &source, sizeof(source));
        add_ancillary(&header, IPPROTO_IPV6, IPV6_TCLASS, &traffic_class, sizeof(traffic_class));
    }
    sendmsg(port->sockets[0], &header, MSG_DONTWAIT);
}
