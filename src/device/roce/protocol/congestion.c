/* ECN: a packet that arrives marked is answered with a congestion notification packet. */
#include <netinet/ip.h>

#include "device/roce/protocol/protocol.h"

/* A ConnectX's defaults: min_time_between_cnps, and cnp_dscp. */
#define CNP_INTERVAL (4 * UTIL_US)
enum {
    CNP_TRAFFIC_CLASS = 48 << 2
};

void roce_notify_congestion(struct roce_qp *qp, const struct verbena_route *route,
                            uint32_t source_qp)
{
    static const uint8_t reserved[VERBENA_CNP_PAYLOAD_SIZE];
    struct verbs_iov data = {1, {{(void *)reserved, sizeof(reserved)}}};
    struct verbena_route path = qp->verbs->path;
    struct roce_peer *peer = qp->peer;
    struct roce_burst burst;

    if (engine_now(qp->engine) - qp->responder.cnp_time < CNP_INTERVAL)
        return;
    roce_burst_init(&burst, qp, VERBENA_OPCODE_CNP, 0);
    if (qp->service == VERBENA_UD) {
        path = (struct verbena_route){
            .source = route->destination, .destination = route->source, .hop_limit = IPDEFTTL};
        burst.packet.dest_qp = source_qp;
        peer = roce_peer_get(qp->roce, &route->source, burst.packet.dest_qp);
    }
    if (!peer)
        return;
    path.traffic_class = CNP_TRAFFIC_CLASS;
    burst.path = &path;
    burst.mtu = ROCE_MIN_MTU;
    burst.data = &data;
    burst.is_inline = true;
    burst.packet.migrated = false;
    burst.packet.becn = true;
    burst.packet.payload_length = sizeof(reserved);

    struct roce_channel *channel = qp->roce->network->choose(peer);

    if (channel->link->room(channel) < (int32_t)sizeof(reserved))
        return;
    channel->link->send(channel, &burst);
    qp->responder.cnp_time = qp->engine->time;
    VERBS_COUNT(qp->verbs, cnps_sent, 1);
    VERBS_COUNT(qp->verbs, tx_packets, 1);
    VERBS_COUNT(qp->verbs, tx_bytes, roce_wire_bytes(&burst.packet, 1, peer->outer_bytes));
}
