/* Reads datagrams, cuts merged ones into packets, and checks each ICRC. */
#include <netinet/udp.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/capture/capture.h"
#include "device/crc/ipv4_id.h"
#include "device/roce/udp/run.h"
#include "device/roce/udp/udp.h"
#include "wire/bytes.h"

enum {
    DATAGRAM_SIZE = 65536,
    /* Few large datagrams a round, so that they are still in the cache when they are read again. */
    MANY = 32,
    FEW = 4,
    LARGE = 16 * 1024,
    JOINED_SIZE = 32 * 1024,
    PAD_BITS = 0x30, /* of the BTH's second byte */
    LEAST_PACKET = VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE,
};

static struct slot {
    struct sockaddr_in6 source;
    struct iovec piece;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in6_pktinfo)) +
                                          4 * CMSG_SPACE(sizeof(struct in_pktinfo))];
} slots[MANY];
static struct mmsghdr messages[MANY];
static _Alignas(64) uint8_t buffers[MANY][DATAGRAM_SIZE + 64];

static struct ipv4_ids ids;

/* A packet with a doubtful id, which the next one may confirm. It never outlasts the round. */
static struct {
    void (*deliver)(struct roce_arrival *arrival); /* NULL if there is none */
    struct verbena_route route;
    uint16_t id;
    size_t length;
    uint8_t bytes[ROCE_MAX_PACKET];
} doubt;

void roce_udp_prepare_receiver(int fd)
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
    for (size_t i = roce_udp_unbatched; i < UTIL_COUNT(options); i++)
        setsockopt(fd, options[i][0], options[i][1], &on, sizeof(on));
}

/* The kernel frees what was read a quarter at a time, and counts its own overhead too. */
uint32_t roce_udp_capacity(int fd)
{
    int size = INT32_MAX;

    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){sizeof(size)});
    return (uint32_t)size / 3 * 2;
}

static void reset_message(unsigned i)
{
    slots[i].piece = (struct iovec){buffers[i], DATAGRAM_SIZE};
    messages[i].msg_hdr = (struct msghdr){.msg_name = &slots[i].source,
                                          .msg_namelen = sizeof(slots[i].source),
                                          .msg_iov = &slots[i].piece,
                                          .msg_iovlen = 1,
                                          .msg_control = slots[i].control,
                                          .msg_controllen = sizeof(slots[i].control)};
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
    return segment_size;
}

static void note_id(const struct verbena_route *route, uint16_t id)
{
    if (util_address_is_ipv4(&route->source))
        ipv4_id_note(&ids, route, id);
}

/* The socket does not show the IPv4 id. Try `*id`, and otherwise solve for it. */
static enum ipv4_id_verdict check_icrc(const struct verbena_route *route, const uint8_t *bytes,
                                       size_t length, uint16_t *id)
{
    static struct verbena_icrc_solver solver;
    uint32_t received = wire_get32le(bytes + length - VERBENA_ICRC_SIZE);
    uint32_t computed = roce_packet_icrc(route, *id, bytes, length);

    if (UTIL_LIKELY(computed == received)) {
        note_id(route, *id);
        return IPV4_ID_GOOD;
    }
    int32_t solved = util_address_is_ipv4(&route->source)
                         ? verbena_icrc_solve_id(&solver, length, *id, computed, received)
                         : -1;
    enum ipv4_id_verdict verdict =
        solved < 0 ? IPV4_ID_DAMAGED : ipv4_id_judge(&ids, route, (uint16_t)solved, bytes, length);

    if (verdict != IPV4_ID_DAMAGED)
        *id = (uint16_t)solved;
    return verdict;
}

static void UTIL_COLD count_dropped(const struct verbena_route *route, size_t length)
{
    TEMPORARY_DEVICE->counters.port->rx_packets++;
    TEMPORARY_DEVICE->counters.port->rx_bytes +=
        14 + (util_address_is_ipv4(&route->source) ? 20 : 40) + 8 + length;
}

static void UTIL_COLD count_bad(uint64_t *counter, const struct verbena_route *route, size_t length)
{
    (*counter)++;
    count_dropped(route, length);
}

/* `next` is the route of the packet that follows, with `next_id`; or NULL. */
static void UTIL_COLD settle_doubt(const struct verbena_route *next, uint16_t next_id)
{
    void (*deliver)(struct roce_arrival * arrival) = doubt.deliver;
    struct roce_arrival arrival = {.route = &doubt.route, .psns = 1, .ipv4_id = doubt.id};
    bool confirmed = next && util_address_equal(&next->source, &doubt.route.source) &&
                     (uint16_t)(next_id - doubt.id - 1) < IPV4_ID_STEP;

    doubt.deliver = NULL;
    verbena_ib_parse(&arrival.packet, doubt.bytes, doubt.length);
    if (!confirmed && roce_ask_again(&arrival))
        count_dropped(&doubt.route, doubt.length);
    else
        deliver(&arrival);
}

static void take_packet(const struct verbena_route *route, const uint8_t *bytes, size_t length,
                        uint16_t *id, void (*deliver)(struct roce_arrival *arrival))
{
    bool whole = length >= LEAST_PACKET;
    enum ipv4_id_verdict verdict = whole ? check_icrc(route, bytes, length, id) : IPV4_ID_DAMAGED;
    struct roce_arrival arrival;

    if (UTIL_UNLIKELY(capture_active))
        capture_received(route, *id, bytes, length);
    if (UTIL_UNLIKELY(verdict == IPV4_ID_DAMAGED)) {
        count_bad(whole ? &TEMPORARY_DEVICE->counters.port->icrc_errors
                        : &TEMPORARY_DEVICE->counters.port->malformed_packets,
                  route, length);
        return;
    }
    if (UTIL_UNLIKELY(length % 4 ||
                      verbena_ib_parse(&arrival.packet, bytes, length) == VERBENA_MALFORMED)) {
        count_bad(&TEMPORARY_DEVICE->counters.port->malformed_packets, route, length);
        return;
    }
    arrival.route = route;
    arrival.psns = 1;
    arrival.ipv4_id = *id;
    if (UTIL_UNLIKELY(doubt.deliver))
        settle_doubt(route, *id);
    if (UTIL_LIKELY(verdict == IPV4_ID_GOOD)) {
        deliver(&arrival);
    } else if (length > sizeof(doubt.bytes)) {
        count_bad(&TEMPORARY_DEVICE->counters.port->malformed_packets, route, length);
    } else {
        doubt.deliver = deliver;
        doubt.route = *route;
        doubt.id = *id;
        doubt.length = length;
        memcpy(doubt.bytes, bytes, length);
    }
}

/* Whether a packet of `size` bytes is a Middle that could be full at some MTU. */
static bool may_start_run(const uint8_t *bth, size_t size)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[bth[0]];
    size_t mtu = size - RUN_OVERHEAD;

    return (opcode->flags & (VERBENA_PAYLOAD | VERBENA_FIRST | VERBENA_LAST)) == VERBENA_PAYLOAD &&
           opcode->header_length == VERBENA_BTH_SIZE && mtu >= 256 && mtu <= ROCE_MAX_MTU &&
           !(mtu & (mtu - 1)) && !(bth[1] & PAD_BITS);
}

/* Delivers the sound Middles at the start of `count` packets as one burst. Returns their number. */
static uint32_t take_run(const struct verbena_route *route, const uint8_t *bytes, size_t size,
                         size_t count, uint16_t id, void (*deliver)(struct roce_arrival *arrival))
{
    static _Alignas(64) uint8_t joined[JOINED_SIZE];

    if (count < 2 || capture_active || !may_start_run(bytes, size))
        return 0;
    uint32_t mtu = (uint32_t)size - RUN_OVERHEAD;
    struct udp_run run = {route, bytes, id, mtu, (uint32_t)UTIL_MIN(count, JOINED_SIZE / mtu)};
    uint32_t taken = roce_run_check(&run, joined);
    struct roce_arrival arrival = {.route = route, .psns = taken, .ipv4_id = id};

    if (!taken)
        return 0;
    if (UTIL_UNLIKELY(doubt.deliver))
        settle_doubt(route, id);
    note_id(route, id);
    note_id(route, (uint16_t)(id + taken - 1));
    verbena_ib_parse(&arrival.packet, bytes + (taken - 1) * size, size);
    arrival.packet.psn = (arrival.packet.psn - (taken - 1)) & VERBENA_PSN_MASK;
    arrival.packet.payload = joined;
    arrival.packet.payload_length = taken * mtu;
    deliver(&arrival);
    return taken;
}

static bool is_answer_and_ack(const uint8_t *first, const uint8_t *second)
{
    return (verbena_opcodes[first[0]].flags & VERBENA_REQUEST) &&
           verbena_opcodes[second[0]].kind == VERBENA_KIND_ACK;
}

static void take_datagram(const struct verbena_route *route, const uint8_t *bytes, size_t length,
                          size_t segment_size, void (*deliver)(struct roce_arrival *arrival))
{
    size_t size = segment_size && segment_size < length ? segment_size : length;
    uint16_t id = 0;

    /*
     * An ACK that rides behind the answer to its message is taken first, so that completions come
     * in the order that programs know from adapters.
     */
    if (length > size && length <= 2 * size && is_answer_and_ack(bytes, bytes + size)) {
        take_packet(route, bytes + size, length - size, &(uint16_t){1}, deliver);
        length = size;
    }
    size_t offset = 0;
    do {
        size_t left = length - offset;
        uint32_t taken =
            left > size ? take_run(route, bytes + offset, size, left / size, id, deliver) : 0;

        if (!taken) {
            take_packet(route, bytes + offset, UTIL_MIN(size, left), &id, deliver);
            taken = 1;
        }
        id += taken;
        offset += taken * size;
    } while (offset < length);
}

void roce_udp_take_datagram(const struct verbena_route *route, const uint8_t *bytes, size_t length,
                            size_t segment_size, void (*deliver)(struct roce_arrival *arrival))
{
    take_datagram(route, bytes, length, segment_size, deliver);
    if (doubt.deliver)
        settle_doubt(NULL, 0);
}

static bool read_datagrams(int fd, void (*deliver)(struct roce_arrival *arrival))
{
    static unsigned wanted;
    static bool lone; /* the last round was one small datagram */

    if (UTIL_UNLIKELY(!wanted))
        for (; wanted < MANY; wanted++)
            reset_message(wanted);
    long count = util_recvmmsg(fd, messages, wanted, MSG_DONTWAIT);
    if (count <= 0) {
        /* An answer that is awaited is not kept waiting while the kernel looks for a second. */
        if (lone)
            wanted = 1;
        return false;
    }
    lone = count == 1 && messages[0].msg_len < LARGE;
    wanted = MANY;
    for (unsigned i = 0; i < count; i++) {
        struct verbena_route route;
        size_t segment_size = read_envelope(&messages[i].msg_hdr, &route);

        if (TEMPORARY_DEVICE->port_active)
            take_datagram(&route, buffers[i], messages[i].msg_len, segment_size, deliver);
        if (messages[i].msg_len >= LARGE)
            wanted = FEW;
        reset_message(i);
    }
    return true;
}

bool roce_udp_receive(int fd, void (*deliver)(struct roce_arrival *arrival))
{
    if (!read_datagrams(fd, deliver))
        return false;
    if (UTIL_UNLIKELY(doubt.deliver))
        read_datagrams(fd, deliver);
    if (UTIL_UNLIKELY(doubt.deliver))
        settle_doubt(NULL, 0);
    if (UTIL_UNLIKELY(capture_active))
        capture_flush();
    roce_receive_done();
    return true;
}
