#include "inspect/taps/packets.h"

uint64_t inspect_tap_key(const struct inspect_event *event)
{
    uint64_t key = inspect_event_tap_key(event);

    /* The older cooked header names no interface, but still tells what came in from what left. */
    if (event->record->link == VERBENA_LINK_LINUX_SLL && event->tap->direction == WIRE_EGRESS)
        return util_mix(key, WIRE_EGRESS);
    return key;
}

bool inspect_tap_frame_parse(struct inspect_tap_frame *frame, const struct inspect_record *record,
                             uint16_t roce_port)
{
    struct inspect_event *event = &frame->event;

    frame->status = wire_frame_parse(&frame->frame, &frame->extra, roce_port, record->link,
                                     record->bytes, record->captured, record->length);
    if (frame->status || frame->frame.protocol == VERBENA_PROTOCOL_OTHER)
        return false;
    if (!frame->extra.tap.direction)
        frame->extra.tap.direction = record->direction;
    frame->done = false;
    event->record = record;
    event->frame = &frame->frame;
    event->tap = &frame->extra.tap;
    event->interface = record->interface;
    event->interface_name = record->interface_name;
    event->time = frame->frame.time_ns ? frame->frame.time_ns : record->time;
    inspect_event_name_hosts(event, &frame->frame);
    return true;
}

static void identify_tcp(const struct verbena_frame *frame, uint64_t hosts,
                         struct inspect_identity *identity)
{
    const struct verbena_tcp *tcp = &frame->tcp;

    identity->flow = util_mix(hosts, UINT64_C(1) << 32 | (uint32_t)frame->route.source_port << 16 |
                                         frame->route.destination_port);
    identity->sequence = tcp->sequence;
    identity->length = frame->length;
    identity->captured = frame->captured;
    identity->is_tcp_data = frame->length;
    identity->key = util_mix(identity->flow, tcp->sequence);
    if (!frame->length)
        identity->key = util_mix(identity->key, (uint64_t)tcp->flags << 32 | tcp->acknowledgment);
}

static void identify_packet(const struct verbena_packet *packet, uint64_t hosts,
                            struct inspect_identity *identity)
{
    const struct verbena_ib *ib = &packet->ib;

    identity->index = (uint16_t)packet->index;
    identity->ip_id += identity->index;
    identity->length = packet->length;
    identity->captured = packet->captured;
    identity->check = packet->icrc;
    identity->icrc = ib->icrc;
    if (!ib->headers)
        return;
    if (ib->headers & VERBENA_AETH)
        identity->aeth = 1U << 31 | (uint32_t)ib->syndrome << 24 | ib->msn;
    identity->flow = util_mix(hosts, ib->dest_qp);
    identity->key = util_mix(identity->flow, (uint64_t)ib->opcode << 32 | ib->psn);
}

bool inspect_tap_frame_next(struct inspect_tap_frame *frame, struct inspect_identity *identity)
{
    struct verbena_frame *wire = &frame->frame;
    uint64_t hosts = frame->event.hosts;
    struct verbena_packet packet;

    if (frame->done)
        return false;
    *identity = (struct inspect_identity){.ip_id = wire->ip_id,
                                          .has_ip_id = wire->layers & VERBENA_LAYER_IPV4,
                                          .check = VERBENA_CHECK_UNKNOWN};
    frame->done = true;
    if (wire->protocol == VERBENA_PROTOCOL_TCP) {
        identify_tcp(wire, hosts, identity);
    } else if (wire->protocol == VERBENA_PROTOCOL_PAUSE) {
        identity->key = identity->flow = util_mix(hosts, wire->pause.priorities);
        for (size_t i = 0; i < UTIL_COUNT(wire->pause.quanta); i++)
            identity->key = util_mix(identity->key,
                                     wire->pause.priorities >> i & 1 ? wire->pause.quanta[i] : 0);
    } else if (wire->protocol != VERBENA_PROTOCOL_SFLOW) {
        if (!verbena_frame_next(wire, &packet))
            return false;
        frame->done = false;
        identity->in_batch = wire->segment_size;
        identify_packet(&packet, hosts, identity);
    }
    return true;
}

bool inspect_identities_differ(const struct inspect_taps *taps, const struct inspect_identity *a,
                               const struct inspect_identity *b)
{
    if (a->aeth && b->aeth && a->aeth != b->aeth)
        return true;
    if (taps->ids_differ) /* and so do the ICRCs, which cover them */
        return false;
    if (a->check == VERBENA_CHECK_GOOD && b->check == VERBENA_CHECK_GOOD)
        return a->icrc != b->icrc;
    /* Receive offload keeps only the first id of a batch. */
    return a->has_ip_id && b->has_ip_id && !a->index && !b->index && a->ip_id != b->ip_id;
}
