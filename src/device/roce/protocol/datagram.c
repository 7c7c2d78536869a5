/* Receiving on a UD QP. */
#include <netinet/ip.h>
#include <netinet/ip6.h>

#include "device/roce/protocol/protocol.h"
#include "device/verbs/gids.h"
#include "device/verbs/notice.h"

enum {
    ETHERNET_HEADER_SIZE = 14,
    /* On RoCE, adapters report the kind of header in wc.sl, and UCX relies on it. */
    LEVEL_GRH = 0,
    LEVEL_IPV6 = 1,
    LEVEL_IPV4 = 2,
};

/* The 40 bytes before the data: the IPv6 header, or the IPv4 header in their second half. */
static void make_grh(uint8_t *grh, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    size_t size =
        util_address_is_ipv4(&arrival->route->source) ? sizeof(struct iphdr) : VERBS_GRH_SIZE;
    uint8_t frame[VERBENA_OUTER_HEADERS_MAX];

    verbena_route_build_udp(frame, arrival->route, arrival->ipv4_id,
                            verbena_opcodes[packet->opcode].header_length + packet->payload_length +
                                verbena_ib_pad(packet->payload_length) + VERBENA_ICRC_SIZE);
    memset(grh, 0, VERBS_GRH_SIZE - size);
    memcpy(grh + VERBS_GRH_SIZE - size, frame + ETHERNET_HEADER_SIZE, size);
}

static bool is_group(const struct in6_addr *address)
{
    return util_address_is_ipv4(address) ? IN_MULTICAST(ntohl(address->s6_addr32[3]))
                                         : IN6_IS_ADDR_MULTICAST(address);
}

/* The same for a sender whose GID is RoCE v1 or link-local: see gids.h. Returns the wc.sl. */
static uint8_t UTIL_COLD make_grh_of_kind(uint8_t *grh, const struct roce_arrival *arrival,
                                          enum verbs_gid_kind kind)
{
    const struct verbena_ib *packet = &arrival->packet;
    const struct verbena_route *route = arrival->route;
    bool v1 = verbs_gid_is_v1(kind), link_local = verbs_gid_is_link_local(kind);
    size_t length = (v1 ? 0 : UTIL_UDP_HEADER_SIZE) +
                    verbena_opcodes[packet->opcode].header_length + packet->payload_length +
                    verbena_ib_pad(packet->payload_length) + VERBENA_ICRC_SIZE;
    struct ip6_hdr header = {
        .ip6_src = link_local ? verbs_link_local_gid(&route->source) : route->source,
        .ip6_dst = link_local ? verbs_link_local_gid(&route->destination) : route->destination,
    };

    header.ip6_flow = htonl(6U << 28 | (uint32_t)route->traffic_class << 20 | route->flow_label);
    header.ip6_plen = htons((uint16_t)length);
    header.ip6_nxt = v1 ? VERBS_NEXT_HEADER_BTH : IPPROTO_UDP;
    header.ip6_hlim = route->hop_limit;
    memcpy(grh, &header, VERBS_GRH_SIZE);
    return v1 ? LEVEL_GRH : LEVEL_IPV6;
}

static enum ibv_wc_status place(struct verbs_qp *verbs, uint32_t offset, const void *data,
                                uint32_t length)
{
    struct verbs_iov iov;
    enum ibv_wc_status status = verbs_map_recv(verbs, offset, length, true, &iov);

    return status || verbs_scatter(&iov, data) ? status : verbs_recv_memory_gone(verbs);
}

static bool admit(struct verbs_qp *verbs, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;

    if (verbena_opcodes[packet->opcode].kind != VERBENA_KIND_SEND ||
        packet->payload_length > ROCE_MAX_MTU) {
        VERBS_COUNT(verbs, malformed_packets, 1);
        return false;
    }
    if (packet->qkey != verbs->attr.qkey) {
        VERBS_COUNT(verbs, wrong_qkey, 1);
        verbs_publish_drop(verbs, SNAPSHOT_DROP_QKEY);
        __atomic_fetch_add(&verbs->device->wrong_qkeys, 1, __ATOMIC_RELAXED);
        verbs_qp_explain(
            verbs,
            "dropped a datagram from QP 0x%06x at %s: its Q_Key is 0x%08x, and this QP's is 0x%08x",
            packet->source_qp, util_address_text(&arrival->route->source).text, packet->qkey,
            verbs->attr.qkey);
        return false;
    }
    if (!verbs_rq_claim(verbs)) {
        VERBS_COUNT(verbs, no_receive_drops, 1);
        verbs_publish_drop(verbs, SNAPSHOT_DROP_NO_RECEIVE);
        verbs_qp_explain(verbs, "dropped a datagram from QP 0x%06x at %s: no receive is posted",
                         packet->source_qp, util_address_text(&arrival->route->source).text);
        verbs_notice(verbs, NULL, NOTICE_DROPPED,
                     "a datagram from QP 0x%06x found no receive posted, and UD drops it",
                     packet->source_qp);
        return false;
    }
    return true;
}

void roce_take_datagram(struct roce_qp *qp, const struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    const struct in6_addr *source = &arrival->route->source;
    struct verbs_qp *verbs = qp->verbs;
    uint32_t length = packet->payload_length;
    enum ibv_wc_status status;
    uint8_t grh[VERBS_GRH_SIZE];

    if (!admit(verbs, arrival))
        return;
    enum verbs_gid_kind kind = verbs_gid_kind(verbs->device, arrival->route);
    uint8_t level = util_address_is_ipv4(source) ? LEVEL_IPV4 : LEVEL_IPV6;

    if (UTIL_UNLIKELY(kind) && !is_group(&arrival->route->destination))
        level = make_grh_of_kind(grh, arrival, kind);
    else
        make_grh(grh, arrival);
    if (verbs->recv->length < VERBS_GRH_SIZE + length)
        status = verbs_recv_failed(
            verbs, IBV_WC_LOC_LEN_ERR,
            "it holds %u bytes, and the peer sent %u, which with the 40 bytes of the GRH need %u",
            verbs->recv->length, length, VERBS_GRH_SIZE + length);
    else
        status = place(verbs, 0, grh, VERBS_GRH_SIZE);
    if (!status)
        status = place(verbs, VERBS_GRH_SIZE, packet->payload, length);
    if (status) {
        verbs_rq_fail(verbs, status);
        return;
    }

    struct counters_set *totals =
        counters_peer(&qp->verbs->device->counters, qp->engine->index, source);
    totals->rx_packets++;
    totals->rx_bytes += roce_wire_bytes(packet, 1, roce_outer_bytes(source));
    totals->rx_payload_bytes += length;
    VERBS_COUNT(verbs, rx_payload_bytes, length);
    bool immediate = verbena_opcodes[packet->opcode].headers & VERBENA_IMMDT;
    verbs_rq_done(verbs, &(struct verbs_arrival){
                             .opcode = IBV_WC_RECV,
                             .length = VERBS_GRH_SIZE + length,
                             .flags = IBV_WC_GRH | (immediate ? IBV_WC_WITH_IMM : 0),
                             .immediate = packet->immediate,
                             .source_qp = packet->source_qp,
                             .source_lid = verbs_lid_of(source),
                             .service_level = level,
                             .solicited = packet->solicited,
                         });
}
