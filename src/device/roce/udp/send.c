/* Hands batches to the kernel. */

#include "common/util/sys.h"
#include "device/broker/envelope.h"
#include "device/roce/udp/udp.h"

/* A group or a link-local address does not say by itself which interface leads there. */
static unsigned interface_for(const struct verbs_device *device, const struct verbena_route *path)
{
    if (!IN6_IS_ADDR_MULTICAST(&path->destination) && !IN6_IS_ADDR_LINKLOCAL(&path->destination))
        return 0;
    const struct host_address *gid =
        verbs_gid(device, (unsigned)verbs_gid_index(device, &path->source));
    return gid ? gid->ifindex : 0;
}

static void address_message(const struct udp_link *udp, struct msghdr *message,
                            struct udp_envelope *envelope, const struct packet_batch *batch,
                            const struct verbena_route *path)
{
    bool ipv4 = util_address_is_ipv4(&path->destination);
    int level = ipv4 ? IPPROTO_IP : IPPROTO_IPV6;
    int hop_limit = path->hop_limit;
    uint16_t segment_size = (uint16_t)batch->segment_size;

    envelope->piece = (struct iovec){batch->bytes, batch->length};
    *message = (struct msghdr){
        .msg_name = &envelope->address,
        .msg_iov = &envelope->piece,
        .msg_iovlen = 1,
        .msg_control = envelope->control,
    };
    broker_write_route(message, path, ipv4 ? 0 : interface_for(udp->roce->device, path));
    if (hop_limit)
        broker_add_control(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, &hop_limit, sizeof(int));
    if (batch->segments > 1)
        broker_add_control(message, SOL_UDP, UDP_SEGMENT, &segment_size, sizeof(segment_size));
}

/* Returns 0, or the first error. */
static long UTIL_COLD send_one_by_one(const struct udp_link *udp, const struct packet_batch *batch,
                                      const struct verbena_route *path)
{
    long error = 0;

    for (uint32_t i = 0; i < batch->segments && error >= 0; i++) {
        struct packet_batch single = roce_batch_single_out(batch, i);
        struct udp_envelope envelope;
        struct msghdr message;

        address_message(udp, &message, &envelope, &single, path);
        error = util_sendmsg(roce_udp_source_of(batch)->fd, &message, 0);
    }
    return UTIL_MIN(error, 0);
}

static bool UTIL_COLD send_by_detour(const struct udp_link *udp, const struct packet_batch *batch)
{
    struct verbena_route path = batch->target.path;

    if (!util_address_is_ipv4(&path.source) ||
        !util_address_equal(&path.source, &path.destination) || !host_has_lost(&path.source))
        return false;
    memcpy(&path.destination.s6_addr[12], UDP_DETOUR_NETWORK, 3);
    path.destination.s6_addr[15] = path.source.s6_addr[12];
    path.source.s6_addr[12] = IN_LOOPBACKNET;
    struct udp_envelope envelope;
    struct msghdr message;

    address_message(udp, &message, &envelope, batch, &path);
    return util_sendmsg(roce_udp_source_of(batch)->fd, &message, 0) >= 0 ||
           !send_one_by_one(udp, batch, &path);
}

static void UTIL_COLD take_refusal(struct udp_link *udp, const struct packet_batch *batch,
                                   long error)
{
    if (send_by_detour(udp, batch))
        return;
    if (batch->segments > 1 && (error == -EIO || error == -EINVAL || error == -EOPNOTSUPP)) {
        error = send_one_by_one(udp, batch, &batch->target.path);
        if (!error)
            batch->target.source->batches = false;
    }
    if (!error)
        return;
    uint64_t now = engine_now(udp->roce->engine);

    roce_port_counters(udp->roce)->send_errors += batch->segments;
    if (udp->refusal_time && now - udp->refusal_time < UTIL_SECOND)
        return;
    udp->refusal_time = now;
    util_explain("cannot send a packet of %u bytes from %s to %s: %s%s", batch->segment_size,
                 util_address_text(&batch->target.path.source).text,
                 util_address_text(&batch->target.path.destination).text, strerror((int)-error),
                 error == -EMSGSIZE ? "; the QP's path MTU is too large for the route" : "");
}

uint32_t roce_udp_send(struct udp_link *udp, const struct packet_batch *batches, uint32_t count)
{
    struct udp_envelope *envelopes = udp->sending.envelopes;
    struct mmsghdr *messages = udp->sending.messages;
    unsigned used = 0;

    for (; used < UTIL_MIN(count, UDP_MESSAGES) &&
           batches[used].target.source == batches->target.source;
         used++)
        address_message(udp, &messages[used].msg_hdr, &envelopes[used], &batches[used],
                        &batches[used].target.path);
    long sent = util_sendmmsg(roce_udp_source_of(batches)->fd, messages, used, 0);

    if (sent >= 0 || sent == -EAGAIN)
        return (uint32_t)UTIL_MAX(sent, 0);
    take_refusal(udp, batches, sent);
    return 1;
}
