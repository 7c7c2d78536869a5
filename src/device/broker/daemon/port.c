#include "device/broker/daemon/port.h"

#include <linux/filter.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/broker/envelope.h"
#include "device/broker/scope.h"

enum {
    RECEIVE_BUFFER = 8 << 20, /* the kernel lowers it to net.core.rmem_max */
    MAX_STALE = 1 << 16,      /* more than such a buffer holds */
    DEST_QP_OFFSET = 5,
    /* For further engines. They must leave room for processes, and for the filter in its limit. */
    MAX_FURTHER = 64,
    FURTHER_BELOW = BROKER_SOCKETS / 2,
};

union control {
    struct cmsghdr header;
    char bytes[256];
};

/* A dual-stack socket, or an IPv4 one where the kernel has no IPv6. */
static int bound_socket(const struct in6_addr *scope, bool shared)
{
    struct sockaddr_storage address = {0};
    struct sockaddr_in6 *ipv6 = (struct sockaddr_in6 *)&address;
    int fd = util_socket(AF_INET6, SOCK_DGRAM);

    *ipv6 = (struct sockaddr_in6){
        .sin6_family = AF_INET6,
        .sin6_port = htons(VERBENA_ROCE_PORT),
        .sin6_addr = scope ? *scope : in6addr_any,
    };
    if (fd == -EAFNOSUPPORT) {
        struct in6_addr any = util_address_from_ipv4(&(in_addr_t){INADDR_ANY});

        util_socket_address(&address, scope ? scope : &any, VERBENA_ROCE_PORT);
        fd = util_socket(AF_INET, SOCK_DGRAM);
    }
    if (fd < 0)
        return fd;
    util_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    util_set_option(fd, SOL_SOCKET, SO_REUSEPORT, shared);
    /* Until it is leased, whatever arrives is stale. */
    util_set_option(fd, SOL_SOCKET, SO_RCVBUF, 0);
    /* rxe sends IPv6 with no UDP checksum, and multicast would go to every member. */
    util_set_option(fd, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);
    util_set_option(fd, IPPROTO_IP, IP_MULTICAST_ALL, 0);
    util_set_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_ALL, 0);
    if (!bind(fd, (struct sockaddr *)&address, sizeof(*ipv6)))
        return fd;
    int error = -errno;
    util_close(&fd);
    return error;
}

#define STEP(code, k) ((struct sock_filter)BPF_STMT(code, k))
#define TEST(condition, k, skip) \
    ((struct sock_filter)BPF_JUMP(BPF_JMP | (condition) | BPF_K, k, 0, skip))

/* Tests the claims of further engines. The filter has 32 bits, so it takes the lanes in halves. */
static struct sock_filter *steer_by_lane(const struct broker_port *port, struct sock_filter *at)
{
    enum {
        PREFIX_AND_HALF,
        LANE_BIT
    };

    *at++ = STEP(BPF_LD | BPF_H | BPF_ABS, DEST_QP_OFFSET);
    *at++ = STEP(BPF_ALU | BPF_RSH | BPF_K, 7);
    *at++ = STEP(BPF_ST, PREFIX_AND_HALF);
    *at++ = STEP(BPF_LD | BPF_B | BPF_ABS, DEST_QP_OFFSET + 1);
    *at++ = STEP(BPF_ALU | BPF_RSH | BPF_K, 2);
    *at++ = STEP(BPF_ALU | BPF_AND | BPF_K, 31);
    *at++ = STEP(BPF_MISC | BPF_TAX, 0);
    *at++ = STEP(BPF_LD | BPF_IMM, 1);
    *at++ = STEP(BPF_ALU | BPF_LSH | BPF_X, 0);
    *at++ = STEP(BPF_ST, LANE_BIT);
    for (unsigned i = 1; i < port->count; i++) {
        for (unsigned half = 0; half < 2; half++) {
            uint32_t lanes = (uint32_t)(port->claims[i].lanes >> 32 * half);

            if (!lanes)
                continue;
            *at++ = STEP(BPF_LD | BPF_MEM, PREFIX_AND_HALF);
            *at++ = TEST(BPF_JEQ, port->claims[i].prefix << 1 | half, 3);
            *at++ = STEP(BPF_LD | BPF_MEM, LANE_BIT);
            *at++ = TEST(BPF_JSET, lanes, 1);
            *at++ = STEP(BPF_RET | BPF_K, i);
        }
    }
    return at;
}

static unsigned count_further(const struct broker_port *port)
{
    unsigned count = 0;

    for (unsigned i = 1; i < port->count; i++)
        count += port->claims[i].engine != 0;
    return count;
}

/* What no process holds the prefix for goes to socket 0. */
static int steer_by_prefix(const struct broker_port *port)
{
    struct sock_filter code[10 * (BROKER_SOCKETS + 1)];
    struct sock_filter *at = count_further(port) ? steer_by_lane(port, code) : code;

    *at++ = STEP(BPF_LD | BPF_B | BPF_ABS, DEST_QP_OFFSET);
    for (unsigned i = 1; i < port->count; i++) {
        if (!port->claims[i].prefix || port->claims[i].engine)
            continue;
        *at++ = TEST(BPF_JEQ, port->claims[i].prefix, 1);
        *at++ = STEP(BPF_RET | BPF_K, i);
    }
    *at++ = STEP(BPF_RET | BPF_K, 0);
    struct sock_fprog program = {(unsigned short)(at - code), code};

    if (setsockopt(port->sockets[0], SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program,
                   sizeof(program)))
        return -errno;
    return 0;
}

/* Packets for processes that have gone must not fill the socket of QP 1. */
static void keep_prefix_zero_only(int fd)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, sizeof(struct udphdr) + DEST_QP_OFFSET),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog program = {UTIL_COUNT(code), code};

    setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

static void prepare_own_socket(int fd)
{
    keep_prefix_zero_only(fd);
    util_set_option(fd, SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER);
    broker_ask_for_routes(fd);
    /* The ICRC covers DF and the identification, which this makes 0. */
    util_set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
}

static bool discard_one(int fd)
{
    return recv(fd, NULL, 0, MSG_DONTWAIT) >= 0;
}

/* The new message goes in before the old one comes out, so that the broker may die at any time. */
static void park(const struct broker_port *port)
{
    bool replaces = recv(port->parked, NULL, 0, MSG_DONTWAIT | MSG_PEEK) >= 0;

    util_send_files(port->parked, port->claims, port->count * sizeof(*port->claims), port->sockets,
                    port->count);
    if (replaces)
        discard_one(port->parked);
}

static void close_sockets(struct broker_port *port)
{
    while (port->count)
        util_close(&port->sockets[--port->count]);
}

static int add_socket(struct broker_port *port)
{
    int fd = port->count < BROKER_SOCKETS ? bound_socket(port->scope, true) : -EUSERS;

    if (fd < 0)
        return fd;
    port->claims[port->count] = (struct broker_claim){0};
    port->sockets[port->count++] = fd;
    return 0;
}

int broker_port_open(struct broker_port *port)
{
    /*
     * A sharing socket would join another group of this user's, so first ask for the port alone.
     * Groups on other scopes are no hindrance: the kernel prefers the specific one.
     */
    int probe = bound_socket(port->scope, false);
    int error =
        probe >= 0 || (probe == -EADDRINUSE && !broker_scope_is_bound(port->scope)) ? 0 : probe;

    util_close(&probe);
    error = error ?: add_socket(port);
    error = error ?: steer_by_prefix(port);
    if (error) {
        close_sockets(port);
        return error;
    }
    prepare_own_socket(port->sockets[0]);
    port->parked = util_unix_loop(SOCK_CLOEXEC);
    park(port);
    port->open = true;
    return 0;
}

bool broker_port_adopt(struct broker_port *port, int parked)
{
    int sockets[BROKER_SOCKETS];
    unsigned messages = 0;
    long count;

    /* With an offset, each peek shows the next message. The last is the newest. */
    util_set_option(parked, SOL_SOCKET, SO_PEEK_OFF, 0);
    while ((count = util_receive_files(parked, port->claims, sizeof(port->claims), sockets,
                                       BROKER_SOCKETS, MSG_PEEK)) > 0) {
        close_sockets(port);
        memcpy(port->sockets, sockets, sizeof(sockets));
        port->count = (unsigned)((size_t)count / sizeof(*port->claims));
        messages++;
    }
    util_set_option(parked, SOL_SOCKET, SO_PEEK_OFF, -1);
    if (count != -EAGAIN || !messages) {
        close_sockets(port);
        return false;
    }
    while (--messages)
        discard_one(parked);
    steer_by_prefix(port);
    port->parked = parked;
    port->open = true;
    return true;
}

void broker_port_close(struct broker_port *port)
{
    if (!port->open)
        return;
    close_sockets(port);
    util_close(&port->parked);
    port->open = false;
}

/* The index of the socket that has the claim's prefix and engine, or 0. */
static unsigned find_socket(const struct broker_port *port, struct broker_claim claim)
{
    for (unsigned i = 1; i < port->count; i++)
        if (port->claims[i].prefix == claim.prefix && port->claims[i].engine == claim.engine)
            return i;
    return 0;
}

/* The index of a socket that nobody uses; `count` if it takes a new one. */
static unsigned find_vacant(const struct broker_port *port, bool (*in_use)(unsigned prefix))
{
    unsigned index = 1;

    while (index < port->count && port->claims[index].prefix && in_use(port->claims[index].prefix))
        index++;
    return index;
}

/* Gives the socket to the claim, empty, and with no lanes yet. Returns it or a negative errno. */
static int assign(struct broker_port *port, unsigned index, struct broker_claim claim)
{
    int error = index == port->count ? add_socket(port) : 0;

    if (error)
        return error;
    port->claims[index] = (struct broker_claim){.prefix = claim.prefix, .engine = claim.engine};
    park(port);
    error = steer_by_prefix(port);
    if (error)
        return error;
    int fd = port->sockets[index];
    for (unsigned i = 0; i < MAX_STALE && discard_one(fd); i++)
        continue;
    util_set_option(fd, SOL_SOCKET, SO_RCVBUF, RECEIVE_BUFFER);
    return fd;
}

int broker_port_lease(struct broker_port *port, uint8_t prefix, bool (*in_use)(unsigned prefix))
{
    struct broker_claim claim = {.prefix = prefix};

    for (unsigned i = 1; i < port->count; i++)
        if (port->claims[i].prefix == prefix && port->claims[i].engine)
            port->claims[i] = (struct broker_claim){0};
    return assign(port, find_socket(port, claim) ?: find_vacant(port, in_use), claim);
}

static int add_further(struct broker_port *port, struct broker_claim claim,
                       bool (*in_use)(unsigned prefix))
{
    for (unsigned i = 1; i < port->count; i++)
        if (port->claims[i].engine && !in_use(port->claims[i].prefix))
            port->claims[i] = (struct broker_claim){0};
    unsigned index = find_vacant(port, in_use);

    return index < FURTHER_BELOW && count_further(port) < MAX_FURTHER ? assign(port, index, claim)
                                                                      : -EUSERS;
}

int broker_port_steer(struct broker_port *port, struct broker_claim claim,
                      bool (*in_use)(unsigned prefix))
{
    unsigned index = find_socket(port, claim);
    int fd = index          ? port->sockets[index]
             : claim.engine ? add_further(port, claim, in_use)
                            : -ENOENT;

    if (fd < 0)
        return fd;
    for (struct broker_claim *each = port->claims; each < port->claims + port->count; each++)
        if (each->prefix == claim.prefix && each->engine)
            each->lanes = each->engine == claim.engine ? each->lanes | claim.lanes
                                                       : each->lanes & ~claim.lanes;
    park(port);
    return steer_by_prefix(port) ?: fd;
}

int broker_port_receive(struct broker_port *port, struct broker_packet *packet)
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
    broker_read_route(&header, route);
    if (size != BROKER_PACKET_SIZE || !broker_packet_verify(packet))
        return -EBADMSG;
    /* A CM resends only after seconds, so a message whose id is merely doubtful is taken. */
    if (util_address_is_ipv4(&route->source) &&
        ipv4_id_judge(&port->ids, route, packet->ip_id, packet->bytes, BROKER_PACKET_SIZE) ==
            IPV4_ID_DAMAGED)
        return -EBADMSG;
    return 0;
}

void broker_port_send(const struct broker_port *port, const struct verbena_route *route,
                      const uint8_t *packet, size_t length)
{
    union control control;
    struct sockaddr_storage destination;
    struct iovec piece = {(void *)packet, length};
    struct msghdr header = {&destination, 0, &piece, 1, &control, 0, 0};

    broker_write_route(&header, route, 0);
    sendmsg(port->sockets[0], &header, MSG_DONTWAIT);
}
