/* Records in, events out. */
#include "common/util/hash.h"
#include "inspect/decode/event.h"
#include "inspect/decode/handshakes.h"
#include "inspect/decode/tcp.h"
#include "inspect/decode/trimming.h"
#include "wire/bytes.h"
#include "wire/sampling.h"

#define SAMPLERS_MAX 65536

struct inspect_decoder {
    struct util_table samplers; /* of sFlow agents */
    inspect_event_handler *handler;
    void *context;
    uint16_t roce_port;
    struct inspect_handshakes handshakes;
    struct inspect_streams streams;
    struct inspect_trimming trimming;
};

const char *inspect_protocol_key(enum verbena_protocol protocol)
{
    static const char *const keys[] = {
        [VERBENA_PROTOCOL_OTHER] = "other",   [VERBENA_PROTOCOL_ROCEV2] = "rocev2",
        [VERBENA_PROTOCOL_ROCEV1] = "rocev1", [VERBENA_PROTOCOL_IB] = "ib",
        [VERBENA_PROTOCOL_TCP] = "iwarp",     [VERBENA_PROTOCOL_SFLOW] = "sflow",
        [VERBENA_PROTOCOL_PAUSE] = "pause",
    };

    return keys[protocol];
}

const char *inspect_event_operation(const struct inspect_event *event)
{
    switch (event->type) {
    case INSPECT_PACKET:
        return inspect_event_ib(event) ? verbena_opcodes[event->packet->ib.opcode].name : NULL;
    case INSPECT_MPA:
        return event->mpa->reply ? "MPA_REPLY" : "MPA_REQUEST";
    case INSPECT_SEGMENT:
        return verbena_rdmap_operations[event->segment->opcode].name;
    case INSPECT_PAUSE:
        return event->frame->pause.per_priority ? "PFC" : "PAUSE";
    default:
        return NULL;
    }
}

static void decode_mad(struct inspect_decoder *decoder, struct inspect_event *event)
{
    const struct verbena_ib *ib = &event->packet->ib;
    struct inspect_handshake handshake;
    struct verbena_cm_ip ip;
    struct verbena_cm mad;

    event->is_cm = verbena_cm_parse(&mad, ib->payload, ib->payload_captured) != VERBENA_UNKNOWN;
    event->mad = &mad;
    if (event->is_cm) {
        bool request =
            mad.mad.attribute == VERBENA_CM_REQ || mad.mad.attribute == VERBENA_CM_SIDR_REQ;

        if (request && verbena_cm_service_is_ip(mad.service_id) &&
            !verbena_cm_ip_parse(&ip, mad.private_data, mad.private_length))
            event->ip = &ip;
        if (inspect_handshakes_see(&decoder->handshakes, event, &handshake))
            event->handshake = &handshake;
    }
    decoder->handler(decoder->context, event);
    event->mad = NULL;
    event->ip = NULL;
    event->handshake = NULL;
    event->is_cm = event->repeats_request = false;
}

static void decode_packet(struct inspect_decoder *decoder, struct inspect_event *event)
{
    const struct verbena_ib *ib = &event->packet->ib;
    struct inspect_upper upper;

    event->has_source_qp = ib->headers & VERBENA_DETH;
    event->source_qp = ib->source_qp;
    if (event->has_source_qp) {
        if (ib->dest_qp <= VERBENA_GSI_QP && ib->payload_captured >= VERBENA_MAD_HEADER_SIZE) {
            decode_mad(decoder, event);
            return;
        }
    } else if (ib->headers) {
        inspect_handshakes_label(&decoder->handshakes, event, &upper);
    }
    decoder->handler(decoder->context, event);
    event->upper = NULL;
}

static void decode_packets(struct inspect_decoder *decoder, struct inspect_event *event,
                           struct verbena_frame *frame)
{
    uint32_t headers = event->length - UTIL_MIN(frame->length, event->length);
    struct verbena_packet packet;

    event->type = INSPECT_PACKET;
    event->packet = &packet;
    while (verbena_frame_next(frame, &packet)) {
        if (frame->segment_size)
            event->length = headers + packet.length;
        event->trimmed = inspect_is_trimmed(&decoder->trimming, event);
        if (event->trimmed) { /* its last bytes are no ICRC */
            packet.icrc = VERBENA_CHECK_UNKNOWN;
            packet.status = VERBENA_CUT;
        }
        event->status = packet.status;
        decode_packet(decoder, event);
    }
    event->packet = NULL;
}

void inspect_event_name_hosts(struct inspect_event *event, const struct verbena_frame *frame)
{
    if (frame->protocol == VERBENA_PROTOCOL_IB) {
        event->source = inspect_host_of_lid(frame->lrh.source_lid);
        event->destination = inspect_host_of_lid(frame->lrh.destination_lid);
    } else if (frame->protocol == VERBENA_PROTOCOL_PAUSE) {
        event->source = inspect_host_of_mac(frame->source_mac);
        event->destination = inspect_host_of_mac(frame->destination_mac);
    } else {
        event->source = frame->route.source;
        event->destination = frame->route.destination;
        event->hosts = inspect_hosts_key(&frame->route.source, &frame->route.destination);
        return;
    }
    event->hosts = inspect_hosts_key(&event->source, &event->destination);
}

static void decode_frame(struct inspect_decoder *decoder, struct inspect_event *event,
                         struct verbena_frame *frame)
{
    if (frame->protocol == VERBENA_PROTOCOL_OTHER || frame->protocol == VERBENA_PROTOCOL_SFLOW)
        return;
    event->frame = frame;
    inspect_event_name_hosts(event, frame);
    if (frame->protocol == VERBENA_PROTOCOL_PAUSE) {
        event->type = INSPECT_PAUSE;
        decoder->handler(decoder->context, event);
    } else if (frame->protocol != VERBENA_PROTOCOL_TCP) {
        decode_packets(decoder, event, frame);
    } else if (!event->sample) { /* samples make no stream */
        inspect_streams_see(&decoder->streams, event);
    }
}

/* The packets that a sample stands for, with the samples that its agent lost before it. */
static uint64_t weigh_sample(struct inspect_decoder *decoder, const struct verbena_sflow *datagram,
                             const struct verbena_sflow_sample *sample)
{
    uint64_t id[] = {datagram->sub_agent, wire_sampler_id(sample)}, lost = 0;
    uint64_t key =
        util_hash(util_hash(0, &datagram->agent, sizeof(datagram->agent)), id, sizeof(id));
    struct wire_sampler *sampler = util_table_get(&decoder->samplers, key);

    if (!sampler && decoder->samplers.count < SAMPLERS_MAX) {
        sampler = util_allocate(sizeof(*sampler));
        if (util_table_put(&decoder->samplers, key, sampler)) {
            free(sampler);
            sampler = NULL;
        }
    }
    return wire_sampler_weigh(sampler ? sampler : &(struct wire_sampler){0}, sample,
                              datagram->uptime_ms, &lost);
}

static void decode_sflow(struct inspect_decoder *decoder, const struct inspect_event *outer,
                         const struct verbena_frame *carrier)
{
    struct verbena_sflow_sample sample;
    struct verbena_sflow datagram;
    struct wire_extra extra;
    struct verbena_frame frame;

    if (verbena_sflow_parse(&datagram, carrier->payload, carrier->captured))
        return;
    while (verbena_sflow_next(&datagram, &sample) > 0) {
        struct inspect_event event = *outer;

        if (sample.type != VERBENA_SFLOW_COUNTERS)
            event.sample_weight = weigh_sample(decoder, &datagram, &sample);
        if (!sample.header)
            continue;
        event.datagram = &datagram;
        event.sample = &sample;
        event.extra = &extra;
        event.length = sample.frame_length - UTIL_MIN(sample.stripped, sample.frame_length);
        wire_frame_parse(&frame, &extra, decoder->roce_port, sample.link, sample.header,
                         sample.header_length, event.length);
        decode_frame(decoder, &event, &frame);
    }
}

static bool holds_packets(const struct verbena_frame *frame)
{
    return frame->protocol >= VERBENA_PROTOCOL_ROCEV2 && frame->protocol <= VERBENA_PROTOCOL_IB;
}

void inspect_decode(struct inspect_decoder *decoder, const struct inspect_record *record)
{
    struct inspect_event event;
    struct verbena_frame frame;
    struct wire_extra extra;
    int status = wire_frame_parse(&frame, &extra, decoder->roce_port, record->link, record->bytes,
                                  record->captured, record->length);

    if ((status || !holds_packets(&frame)) && record->source)
        inspect_census_add(&record->source->census, record->link, status, &frame, &extra);
    if (status)
        return;
    WIRE_CLEAR(&event);
    if (!extra.tap.direction)
        extra.tap.direction = record->direction;
    event.extra = &extra;
    event.tap = &extra.tap;
    event.interface = record->interface;
    event.interface_name = record->interface_name;
    event.record = record;
    event.number = record->number;
    event.time = frame.time_ns ? frame.time_ns : record->time;
    event.length = record->length;
    if (frame.protocol == VERBENA_PROTOCOL_SFLOW)
        decode_sflow(decoder, &event, &frame);
    else
        decode_frame(decoder, &event, &frame);
}

struct inspect_decoder *inspect_decoder_new(inspect_event_handler *handler, void *context)
{
    struct inspect_decoder *decoder = util_allocate(sizeof(*decoder));

    decoder->handler = handler;
    decoder->context = context;
    inspect_handshakes_init(&decoder->handshakes);
    inspect_streams_init(&decoder->streams, handler, context);
    return decoder;
}

void inspect_decoder_set_roce_port(struct inspect_decoder *decoder, uint16_t port)
{
    decoder->roce_port = port;
}

void inspect_decoder_finish(struct inspect_decoder *decoder)
{
    inspect_streams_finish(&decoder->streams);
    inspect_handshakes_finish(&decoder->handshakes);
    util_table_for_each (slot, &decoder->samplers)
        free(slot->value);
    util_table_clear(&decoder->samplers);
    free(decoder);
}
