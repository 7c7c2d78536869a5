/* Gathers packets into batches, and hands those to the kernel. */
#include <netinet/udp.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/capture/capture.h"
#include "device/roce/udp/batch.h"
#include "device/roce/udp/run.h"

enum {
    MAX_BATCH = 65535 - 40 - 8,
    MAX_SEGMENTS = 64,
    MAX_BURST = 120 * 1024, /* two full batches, at any MTU from 1024 up */
    MAX_BATCHES = 128,
    STAGE_SIZE = 256 * 1024,
    SEND_AT = 60 * 1024, /* enough to be worth a system call while the rest is prepared */
};

/* What sendmmsg needs of a batch. */
struct envelope {
    struct sockaddr_storage address;
    struct iovec piece;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in6_pktinfo)) +
                                          3 * CMSG_SPACE(sizeof(int))];
};

bool roce_udp_unbatched;

static _Alignas(64) uint8_t stage[STAGE_SIZE];
static struct udp_batch batches[MAX_BATCHES];
static uint32_t staged_bytes, batch_count;

void roce_udp_send_forget(void)
{
    staged_bytes = batch_count = 0;
    roce_udp_backlog_forget();
}

static void add_control(struct msghdr *message, int level, int type, const void *value, size_t size)
{
    struct cmsghdr *header =
        (struct cmsghdr *)((char *)message->msg_control + message->msg_controllen);

    memset(header, 0, CMSG_SPACE(size));
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(header), value, size);
    message->msg_controllen += CMSG_SPACE(size);
}

/* A group or a link-local address does not say by itself which interface leads there. */
static unsigned interface_for(const struct verbena_route *path)
{
    if (!IN6_IS_ADDR_MULTICAST(&path->destination) && !IN6_IS_ADDR_LINKLOCAL(&path->destination))
        return 0;
    int index = host_gid_index(&path->source);
    return index < 0 ? 0 : host_gid((unsigned)index)->ifindex;
}

static void address_message(struct msghdr *message, struct envelope *envelope,
                            const struct udp_batch *batch)
{
    const struct verbena_route *path = &batch->target.path;
    bool ipv4 = util_address_is_ipv4(&path->destination);
    int level = ipv4 ? IPPROTO_IP : IPPROTO_IPV6;
    int traffic_class = path->traffic_class, hop_limit = path->hop_limit;
    uint16_t segment_size = (uint16_t)batch->segment_size;

    envelope->piece = (struct iovec){batch->bytes, batch->length};
    *message = (struct msghdr){
        .msg_name = &envelope->address,
        .msg_namelen =
            util_socket_address(&envelope->address, &path->destination, VERBENA_ROCE_PORT),
        .msg_iov = &envelope->piece,
        .msg_iovlen = 1,
        .msg_control = envelope->control,
    };
    if (ipv4) {
        struct in_pktinfo from = {.ipi_spec_dst.s_addr = path->source.s6_addr32[3]};
        add_control(message, level, IP_PKTINFO, &from, sizeof(from));
    } else {
        struct in6_pktinfo from = {path->source, interface_for(path)};
        add_control(message, level, IPV6_PKTINFO, &from, sizeof(from));
    }
    if (traffic_class)
        add_control(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, &traffic_class, sizeof(int));
    if (hop_limit)
        add_control(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, &hop_limit, sizeof(int));
    if (batch->segments > 1)
        add_control(message, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(segment_size));
}

static uint32_t segment_length(const struct udp_batch *batch, uint32_t index)
{
    return UTIL_MIN(batch->segment_size, batch->length - index * batch->segment_size);
}

/* Returns 0, or the first error. */
static long UTIL_COLD send_one_by_one(const struct udp_batch *batch)
{
    long error = 0;

    for (uint32_t i = 0; i < batch->segments && error >= 0; i++) {
        struct udp_batch single = *batch;
        struct envelope envelope;
        struct msghdr message;

        single.bytes += (size_t)i * batch->segment_size;
        single.length = segment_length(batch, i);
        single.segments = 1;
        /* Alone it gets id 0. Changing the ICRC by the difference keeps a spoiled packet spoiled.
         */
        uint32_t change =
            roce_packet_icrc(&batch->route, (uint16_t)i, single.bytes, single.length) ^
            roce_packet_icrc(&batch->route, 0, single.bytes, single.length);
        for (int byte = 0; byte < VERBENA_ICRC_SIZE; byte++)
            single.bytes[single.length - VERBENA_ICRC_SIZE + byte] ^= (uint8_t)(change >> 8 * byte);
        address_message(&message, &envelope, &single);
        error = util_sendmsg(batch->target.source->fd, &message, 0);
    }
    return UTIL_MIN(error, 0);
}

static void UTIL_COLD take_refusal(const struct udp_batch *batch, long error)
{
    static uint64_t said_time;

    if (batch->segments > 1 && (error == -EIO || error == -EINVAL || error == -EOPNOTSUPP)) {
        error = send_one_by_one(batch);
        if (!error)
            batch->target.source->batches = false;
    }
    if (!error)
        return;
    TEMPORARY_DEVICE->counters.port->send_errors += batch->segments;
    if (said_time && engine_now(TEMPORARY_ENGINE) - said_time < UTIL_SECOND)
        return;
    said_time = TEMPORARY_ENGINE->time;
    util_explain("cannot send a packet of %u bytes from %s to %s: %s%s", batch->segment_size,
                 util_address_text(&batch->route.source).text,
                 util_address_text(&batch->route.destination).text, strerror((int)-error),
                 error == -EMSGSIZE ? "; the QP's path MTU is too large for the route" : "");
}

static void record(const struct udp_batch *batch)
{
    struct verbena_route route = batch->route;

    route.traffic_class = batch->target.path.traffic_class;
    route.hop_limit = batch->target.path.hop_limit;
    for (uint32_t i = 0; i < batch->segments; i++)
        capture_sent(&route, (uint16_t)i, batch->bytes + (size_t)i * batch->segment_size,
                     segment_length(batch, i));
}

bool roce_udp_send_batch(const struct udp_batch *batch)
{
    struct envelope envelope;
    struct msghdr message;

    address_message(&message, &envelope, batch);
    long result = util_sendmsg(batch->target.source->fd, &message, 0);
    if (result < 0 && result != -EAGAIN)
        take_refusal(batch, result);
    return result != -EAGAIN;
}

/* Sends batches from `first` on that share its socket. Returns how many, or a negative errno. */
static long send_run(const struct udp_batch *first)
{
    enum {
        RUN = 32
    };
    static struct envelope envelopes[RUN];
    static struct mmsghdr messages[RUN];
    unsigned count = 0;

    for (; count < RUN && first + count < batches + batch_count &&
           first[count].target.source == first->target.source;
         count++)
        address_message(&messages[count].msg_hdr, &envelopes[count], &first[count]);
    return util_sendmmsg(first->target.source->fd, messages, count, 0);
}

static UTIL_OUT_OF_LINE void send_batches(void)
{
    if (UTIL_UNLIKELY(capture_active)) {
        for (uint32_t i = 0; i < batch_count; i++)
            record(&batches[i]);
        capture_flush();
    }
    for (const struct udp_batch *batch = batches; batch < batches + batch_count;) {
        long sent = batch->target.source->backlog_bytes ? -EAGAIN : send_run(batch);

        if (sent == -EAGAIN)
            roce_udp_backlog_add(batch);
        else if (sent < 0)
            take_refusal(batch, sent);
        batch += UTIL_MAX(sent, 1);
    }
    staged_bytes = batch_count = 0;
}

void roce_udp_flush(void)
{
    if (batch_count)
        send_batches();
}

int32_t roce_udp_room(const struct roce_peer *peer)
{
    if (staged_bytes >= SEND_AT)
        roce_udp_flush();
    return roce_udp_has_backlog() && roce_udp_peer_is_backlogged(peer) ? ROCE_NO_ROOM : MAX_BURST;
}

uint32_t roce_udp_segments(const struct udp_target *target, size_t length)
{
    return target->source->batches && !roce_udp_unbatched
               ? UTIL_MIN(MAX_SEGMENTS, MAX_BATCH / (uint32_t)length)
               : 1;
}

struct udp_batch *roce_udp_open_batch(const struct udp_target *target, size_t length)
{
    if (!batch_count)
        return NULL;
    struct udp_batch *batch = &batches[batch_count - 1];
    const struct verbena_route *a = &batch->target.path, *b = &target->path;
    bool extends = length <= batch->segment_size &&
                   batch->length == batch->segments * batch->segment_size &&
                   batch->segments < roce_udp_segments(target, batch->segment_size) &&
                   batch->target.source == target->source &&
                   util_address_equal(&a->destination, &b->destination) &&
                   util_address_equal(&a->source, &b->source) &&
                   a->traffic_class == b->traffic_class && a->hop_limit == b->hop_limit;

    return extends ? batch : NULL;
}

void roce_udp_make_space(size_t bytes)
{
    if (UTIL_UNLIKELY(staged_bytes + bytes > STAGE_SIZE || batch_count == MAX_BATCHES))
        roce_udp_flush();
}

struct udp_batch *roce_udp_new_batch(const struct udp_target *target, size_t length)
{
    struct udp_batch *batch = &batches[batch_count];

    batch->target = *target;
    batch->route = (struct verbena_route){.source = target->path.source,
                                          .destination = target->path.destination,
                                          .source_port = target->source->port,
                                          .destination_port = VERBENA_ROCE_PORT};
    batch->bytes = stage + staged_bytes;
    batch->segment_size = (uint32_t)length;
    batch->length = batch->segments = 0;
    return batch;
}

void roce_udp_add(struct udp_batch *batch, uint32_t packets, uint32_t bytes)
{
    batch_count += batch->segments == 0;
    batch->segments += packets;
    batch->length += bytes;
    staged_bytes += bytes;
}
