#include "device/broker/packet.h"

#include "common/util/endpoint.h"

enum {
    COVERED = BROKER_PACKET_SIZE - VERBENA_ICRC_SIZE
};

static uint32_t icrc_of(const struct broker_packet *packet)
{
    return verbena_icrc_begin(&packet->route, packet->ip_id, BROKER_PACKET_SIZE, packet->bytes,
                              COVERED);
}

void broker_packet_build(struct broker_packet *packet, const struct verbena_cm *message)
{
    struct verbena_ib headers = {
        .opcode = VERBENA_UD | VERBENA_OP_SEND_ONLY,
        .pkey = VERBENA_PKEY_DEFAULT,
        .dest_qp = VERBENA_GSI_QP,
        .source_qp = VERBENA_GSI_QP,
        .qkey = VERBENA_GSI_QKEY,
        .payload_length = VERBENA_MAD_SIZE,
    };

    verbena_cm_build(packet->bytes + verbena_ib_build(packet->bytes, &headers), message);
    packet->route.source_port = packet->route.destination_port = VERBENA_ROCE_PORT;
    packet->ip_id = 0;
    verbena_icrc_finish(packet->bytes + COVERED, icrc_of(packet), 0);
}

bool broker_packet_parse(const struct broker_packet *packet, struct verbena_cm *message)
{
    enum {
        FULL_MEMBER = 0x8000
    };
    struct verbena_ib headers;

    return !verbena_ib_parse(&headers, packet->bytes, BROKER_PACKET_SIZE) &&
           headers.opcode == (VERBENA_UD | VERBENA_OP_SEND_ONLY) && !headers.version &&
           headers.dest_qp == VERBENA_GSI_QP && headers.qkey == VERBENA_GSI_QKEY &&
           (headers.pkey | FULL_MEMBER) == VERBENA_PKEY_DEFAULT &&
           !verbena_cm_parse(message, headers.payload, headers.payload_length) &&
           message->mad.base_version == 1 &&
           message->mad.class_version == VERBENA_CM_CLASS_VERSION &&
           message->mad.method == VERBENA_MAD_METHOD_SEND;
}

bool broker_packet_verify(struct broker_packet *packet)
{
    struct verbena_icrc_solver solver = {0};
    struct verbena_ib headers;

    if (verbena_ib_parse(&headers, packet->bytes, BROKER_PACKET_SIZE))
        return false;
    packet->ip_id = 0;
    uint32_t computed = icrc_of(packet);
    if (computed == headers.icrc)
        return true;
    if (!util_address_is_ipv4(&packet->route.source))
        return false;
    int32_t id = verbena_icrc_solve_id(&solver, BROKER_PACKET_SIZE, 0, computed, headers.icrc);
    packet->ip_id = (uint16_t)id;
    return id >= 0;
}

struct verbena_route broker_route_back(const struct verbena_route *route)
{
    enum {
        ECN_BITS = 3
    };

    return (struct verbena_route){
        .source = route->destination,
        .destination = route->source,
        .traffic_class = route->traffic_class & ~ECN_BITS,
    };
}

bool broker_answer_unclaimed(const struct verbena_cm *message, struct verbena_cm *answer)
{
    *answer = (struct verbena_cm){
        .mad.transaction_id = message->mad.transaction_id,
        .local_id = message->remote_id,
        .remote_id = message->local_id,
    };
    switch (message->mad.attribute) {
    case VERBENA_CM_REQ:
        answer->mad.attribute = VERBENA_CM_REJ;
        answer->answered = VERBENA_CM_ANSWERS_REQ;
        answer->reason = VERBENA_CM_REJ_INVALID_SERVICE_ID;
        return true;
    case VERBENA_CM_REP:
        answer->mad.attribute = VERBENA_CM_REJ;
        answer->answered = VERBENA_CM_ANSWERS_REP;
        answer->reason = VERBENA_CM_REJ_INVALID_COMM_ID;
        return true;
    case VERBENA_CM_DREQ:
        answer->mad.attribute = VERBENA_CM_DREP;
        return true;
    case VERBENA_CM_SIDR_REQ:
        answer->mad.attribute = VERBENA_CM_SIDR_REP;
        answer->local_id = message->local_id;
        answer->service_id = message->service_id;
        answer->status = VERBENA_SIDR_UNSUPPORTED;
        return true;
    default:
        return false;
    }
}

bool broker_service_covers(const struct broker_service *service, uint64_t service_id,
                           const struct in6_addr *address)
{
    return service->id == service_id &&
           util_address_covers(&service->address, service->ipv6_only, address);
}
