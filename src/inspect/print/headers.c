/* Every field of an event, for `dump -v` and `dump --json`. The names here are the JSON keys. */
#include "inspect/print/fields.h"
#include "inspect/print/print.h"

static const char *const verdicts[] = {"unknown", "good", "bad"};

static void write_mac(struct inspect_fields *f, const char *name, const uint8_t *mac)
{
    struct in6_addr host = inspect_host_of_mac(mac);

    inspect_host(f, name, &host);
}

static void write_carriers(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;

    if (event->interface_name || event->interface || event->tap->ifindex || event->tap->mirror) {
        inspect_open(f, "tap");
        inspect_text(f, "name", inspect_event_tap_text(event).text);
        inspect_close(f);
    }
    if (event->extra->has_switch_time) {
        inspect_open(f, "arista");
        inspect_decimal(f, "time", event->extra->switch_time, 9);
        inspect_close(f);
    }
    if (event->sample) {
        inspect_open(f, "sflow");
        inspect_host(f, "agent", &event->datagram->agent);
        inspect_number(f, "sampling_rate", event->sample->sampling_rate);
        inspect_number_if(f, "input", event->sample->input, event->sample->input);
        inspect_number_if(f, "output", event->sample->output, event->sample->output);
        inspect_number(f, "drops", event->sample->drops);
        if (event->sample->discarded)
            inspect_number(f, "discard_reason", event->sample->discard_reason);
        inspect_close(f);
    }
    if (frame->tunnel) {
        inspect_open(f, "tunnel");
        inspect_text(f, "type", verbena_tunnel_name(frame->tunnel));
        inspect_number(f, "id", frame->tunnel_id);
        inspect_close(f);
    }
    if (frame->layers & VERBENA_LAYER_ETHERNET) {
        inspect_open(f, "ethernet");
        write_mac(f, "src", frame->source_mac);
        write_mac(f, "dst", frame->destination_mac);
        inspect_close(f);
    }
    if (frame->layers & VERBENA_LAYER_VLAN) {
        inspect_open(f, "vlan");
        inspect_number(f, "id", frame->vlan);
        inspect_number(f, "priority", frame->priority);
        inspect_close(f);
    }
    if (frame->layers & VERBENA_LAYER_LRH) {
        inspect_open(f, "lrh");
        inspect_number(f, "slid", frame->lrh.source_lid);
        inspect_number(f, "dlid", frame->lrh.destination_lid);
        inspect_number(f, "vl", frame->lrh.virtual_lane);
        inspect_number(f, "sl", frame->lrh.service_level);
        inspect_number(f, "length", frame->lrh.length);
        inspect_close(f);
    }
}

static bool has_route(const struct verbena_frame *frame)
{
    return frame->layers & (VERBENA_LAYER_IPV4 | VERBENA_LAYER_IPV6 | VERBENA_LAYER_GRH);
}

static void write_route(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_frame *frame = event->frame;
    const struct verbena_route *route = &frame->route;
    uint32_t index = event->packet ? event->packet->index : 0;

    inspect_open(f, frame->layers & VERBENA_LAYER_GRH ? "grh" : "ip");
    inspect_host(f, "src", &route->source);
    inspect_host(f, "dst", &route->destination);
    inspect_number(f, "dscp", route->traffic_class >> 2);
    inspect_number(f, "ecn", route->traffic_class & 3);
    inspect_number(f, "hop_limit", route->hop_limit);
    if (frame->layers & VERBENA_LAYER_IPV4)
        inspect_number(f, "id", (uint16_t)(frame->ip_id + index));
    else
        inspect_hex(f, "flow_label", route->flow_label, 5);
    inspect_close(f);
    if (!(frame->layers & (VERBENA_LAYER_UDP | VERBENA_LAYER_TCP)))
        return;
    inspect_open(f, frame->layers & VERBENA_LAYER_UDP ? "udp" : "tcp");
    inspect_number(f, "src_port", route->source_port);
    inspect_number(f, "dst_port", route->destination_port);
    if (frame->layers & VERBENA_LAYER_TCP) {
        inspect_number(f, "seq", frame->tcp.sequence);
        inspect_number(f, "ack", frame->tcp.acknowledgment);
    } else if (frame->segment_size) {
        inspect_number(f, "batch_index", index);
    }
    inspect_close(f);
}

static void write_bth(struct inspect_fields *f, const struct verbena_ib *ib)
{
    inspect_open(f, "bth");
    inspect_hex(f, "opcode", ib->opcode, 2);
    inspect_flag(f, "solicited", ib->solicited);
    inspect_flag(f, "migrated", ib->migrated);
    inspect_number(f, "pad", ib->pad);
    inspect_number(f, "version", ib->version);
    inspect_hex(f, "pkey", ib->pkey, 4);
    inspect_flag(f, "fecn", ib->fecn);
    inspect_flag(f, "becn", ib->becn);
    inspect_hex(f, "dest_qp", ib->dest_qp, 6);
    inspect_flag(f, "ack_request", ib->ack_request);
    inspect_number(f, "psn", ib->psn);
    inspect_close(f);
}

static void write_aeth(struct inspect_fields *f, const struct verbena_ib *ib)
{
    static const char *const types[] = {"ack", "rnr", "reserved", "nak"};
    unsigned type = ib->syndrome & VERBENA_AETH_TYPE_MASK;
    int32_t credits = verbena_credits(ib->syndrome);

    inspect_hex(f, "syndrome", ib->syndrome, 2);
    inspect_text(f, "type", types[type >> 5]);
    if (type == VERBENA_AETH_ACK)
        inspect_number_if(f, "credits", credits >= 0, (uint32_t)credits);
    else if (type == VERBENA_AETH_RNR)
        inspect_number(f, "wait_us", verbena_rnr_timer_us(ib->syndrome));
    else
        inspect_text(f, "meaning", verbena_syndrome_name(ib->syndrome));
    inspect_number(f, "msn", ib->msn);
}

static void write_extended(struct inspect_fields *f, const struct verbena_ib *ib, unsigned header)
{
    static const char *const names[] = {"bth",        "deth", "xrceth",         "feth",  "reth",
                                        "atomic_eth", "aeth", "atomic_ack_eth", "immdt", "ieth"};

    inspect_open(f, names[__builtin_ctz(header)]);
    if (header & (VERBENA_RETH | VERBENA_ATOMIC_ETH)) {
        inspect_hex(f, "va", ib->address, 16);
        inspect_hex(f, "rkey", ib->rkey, 8);
    }
    switch (header) {
    case VERBENA_DETH:
        inspect_hex(f, "qkey", ib->qkey, 8);
        inspect_hex(f, "src_qp", ib->source_qp, 6);
        break;
    case VERBENA_XRCETH:
        inspect_hex(f, "srq", ib->xrc_srq, 6);
        break;
    case VERBENA_FETH:
        inspect_number(f, "selectivity", ib->flush_selectivity);
        inspect_number(f, "placement", ib->flush_placement);
        break;
    case VERBENA_RETH:
        inspect_number(f, "dma_length", ib->dma_length);
        break;
    case VERBENA_ATOMIC_ETH:
        inspect_hex(f, "swap_add", ib->swap_add, 1);
        inspect_hex(f, "compare", ib->compare, 1);
        break;
    case VERBENA_AETH:
        write_aeth(f, ib);
        break;
    case VERBENA_ATOMIC_ACK_ETH:
        inspect_hex(f, "original", ib->original, 1);
        break;
    case VERBENA_IMMDT:
        inspect_hex(f, "data", ib->immediate, 8);
        break;
    default:
        inspect_hex(f, "rkey", ib->invalidate_rkey, 8);
    }
    inspect_close(f);
}

static void write_mad(struct inspect_fields *f, const struct verbena_mad *mad)
{
    inspect_open(f, "mad");
    inspect_number(f, "base_version", mad->base_version);
    inspect_hex(f, "class", mad->management_class, 2);
    inspect_text(f, "class_name", verbena_mad_class_name(mad));
    inspect_number(f, "class_version", mad->class_version);
    inspect_hex(f, "method", mad->method, 2);
    inspect_text(f, "method_name", verbena_mad_method_name(mad));
    inspect_hex(f, "status", mad->status, 4);
    inspect_hex(f, "class_specific", mad->class_specific, 4);
    inspect_hex(f, "transaction_id", mad->transaction_id, 16);
    inspect_hex(f, "attribute", mad->attribute, 4);
    inspect_text(f, "attribute_name", verbena_mad_attribute_name(mad));
    inspect_hex(f, "attribute_modifier", mad->attribute_modifier, 1);
    inspect_close(f);
}

static void write_cm(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_cm *cm = event->mad;
    size_t skip = event->ip ? VERBENA_CM_IP_SIZE : 0, length = cm->private_length;
    struct verbena_cm_field field;

    inspect_open(f, "cm");
    inspect_text(f, "type", verbena_cm_type_name(cm->mad.attribute));
    for (size_t i = 0;
         verbena_cm_field(cm, i, &field) && field.end <= event->packet->ib.payload_captured; i++) {
        if (field.gid)
            inspect_host(f, field.name, field.gid);
        else if (field.bits >= 20 && strcmp(field.name, "starting_psn") != 0)
            inspect_hex(f, field.name, field.value, field.bits / 4);
        else
            inspect_number(f, field.name, field.value);
    }
    if (cm->reason)
        inspect_text(f, "reason_name", verbena_cm_reason_name(cm->reason));
    if (cm->info && cm->info_length)
        inspect_bytes(f, "info", cm->info, cm->info_length);
    while (length > skip && !cm->private_data[length - 1])
        length--;
    if (cm->private_data)
        inspect_bytes(f, "private_data", cm->private_data + skip, length - skip);
    inspect_close(f);
    if (event->ip) {
        inspect_open(f, "cm_ip");
        inspect_host(f, "src", &event->ip->source);
        inspect_number(f, "src_port", event->ip->source_port);
        inspect_host(f, "dst", &event->ip->destination);
        inspect_number(f, "dst_port", cm->service_id & 0xffff);
        inspect_close(f);
    }
}

/* A checksum in the order of its bytes on the wire, as other tools print it. */
static void write_checksum(struct inspect_fields *f, const char *name, enum verbena_check check,
                           uint32_t expected, uint32_t actual)
{
    inspect_open(f, name);
    inspect_text(f, "verdict", verdicts[check]);
    if (check != VERBENA_CHECK_UNKNOWN) {
        inspect_hex(f, "expected", __builtin_bswap32(expected), 8);
        inspect_hex(f, "actual", __builtin_bswap32(actual), 8);
    }
    inspect_close(f);
}

static void write_packet(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_packet *packet = event->packet;

    if (packet->ib.headers)
        write_bth(f, &packet->ib);
    for (unsigned rest = packet->ib.headers & ~VERBENA_BTH; rest; rest &= rest - 1)
        write_extended(f, &packet->ib, rest & -rest);
    if (event->mad)
        write_mad(f, &event->mad->mad);
    if (event->is_cm)
        write_cm(f, event);
    write_checksum(f, f->json ? "icrc_check" : "ICRC", packet->icrc, packet->expected_icrc,
                   packet->ib.icrc);
    if (event->frame->protocol == VERBENA_PROTOCOL_IB && !f->json) {
        inspect_open(f, "VCRC");
        inspect_text(f, "verdict", verdicts[packet->vcrc]);
        inspect_close(f);
    }
}

static void write_mpa(struct inspect_fields *f, const struct verbena_mpa *mpa)
{
    inspect_open(f, "mpa");
    inspect_text(f, "type", mpa->reply ? "reply" : "request");
    inspect_number(f, "revision", mpa->revision);
    inspect_flag(f, "markers", mpa->markers);
    inspect_flag(f, "crc", mpa->crc);
    inspect_flag(f, "rejected", mpa->rejected);
    inspect_flag(f, "enhanced", mpa->enhanced);
    if (mpa->enhanced && mpa->private_data) {
        inspect_number(f, "ird", mpa->ird);
        inspect_number(f, "ord", mpa->ord);
        inspect_flag(f, "peer_to_peer", mpa->peer_to_peer);
        inspect_flag(f, "rtr_send", mpa->rtr_send);
        inspect_flag(f, "rtr_write", mpa->rtr_write);
        inspect_flag(f, "rtr_read", mpa->rtr_read);
    }
    if (mpa->private_data)
        inspect_bytes(f, "private_data", mpa->private_data, mpa->private_length);
    inspect_close(f);
}

static void write_atomic(struct inspect_fields *f, const struct verbena_ddp *segment)
{
    inspect_number(f, "atomic_operation", segment->atomic.operation);
    inspect_number(f, "request_id", segment->atomic.request_id);
    inspect_hex(f, "stag", segment->atomic.stag, 8);
    inspect_hex(f, "offset", segment->atomic.offset, 16);
    inspect_hex(f, "swap_add", segment->atomic.swap_add, 1);
    inspect_hex(f, "swap_add_mask", segment->atomic.swap_add_mask, 1);
    inspect_hex(f, "compare", segment->atomic.compare, 1);
    inspect_hex(f, "compare_mask", segment->atomic.compare_mask, 1);
}

static void write_terminate(struct inspect_fields *f, const struct verbena_ddp *segment)
{
    const uint8_t *ddp = segment->terminate.ddp_header;

    inspect_number(f, "layer", segment->terminate.error >> 12);
    inspect_number(f, "error_type", segment->terminate.error >> 8 & 0xf);
    inspect_number(f, "error_code", segment->terminate.error & 0xff);
    inspect_text(f, "meaning", verbena_terminate_name(segment->terminate.error));
    if (segment->terminate.has_segment_length)
        inspect_number(f, "segment_length", segment->terminate.segment_length);
    if (ddp)
        inspect_bytes(f, "ddp_header", ddp,
                      ddp[0] & 0x80 ? VERBENA_DDP_TAGGED_SIZE : VERBENA_DDP_UNTAGGED_SIZE);
    if (segment->terminate.rdmap_header)
        inspect_bytes(f, "rdmap_header", segment->terminate.rdmap_header, VERBENA_RDMAP_READ_SIZE);
}

static void write_rdmap(struct inspect_fields *f, const struct verbena_ddp *segment)
{
    switch (segment->opcode) {
    case VERBENA_RDMAP_READ_REQUEST:
        inspect_hex(f, "sink_stag", segment->read.sink_stag, 8);
        inspect_hex(f, "sink_offset", segment->read.sink_offset, 16);
        inspect_number(f, "size", segment->read.size);
        inspect_hex(f, "source_stag", segment->read.source_stag, 8);
        inspect_hex(f, "source_offset", segment->read.source_offset, 16);
        break;
    case VERBENA_RDMAP_TERMINATE:
        write_terminate(f, segment);
        break;
    case VERBENA_RDMAP_ATOMIC_REQUEST:
        write_atomic(f, segment);
        break;
    case VERBENA_RDMAP_ATOMIC_RESPONSE:
        inspect_number(f, "request_id", segment->atomic.request_id);
        inspect_hex(f, "original", segment->atomic.original, 1);
        break;
    default:
        inspect_hex(f, "immediate", segment->immediate, 16);
    }
}

static void write_segment(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_ddp *segment = event->segment;

    inspect_open(f, "fpdu");
    inspect_number(f, "size", event->fpdu->size);
    inspect_number(f, "ulpdu_length", event->fpdu->ulpdu_length);
    inspect_close(f);
    inspect_open(f, "ddp");
    inspect_number(f, "version", segment->ddp_version);
    inspect_flag(f, "tagged", segment->tagged);
    inspect_flag(f, "last", segment->last);
    if (segment->header_length && segment->tagged) {
        inspect_hex(f, "stag", segment->stag, 8);
        inspect_hex(f, "offset", segment->offset, 16);
    } else if (segment->header_length) {
        inspect_number(f, "queue", segment->queue);
        inspect_number(f, "msn", segment->msn);
        inspect_number(f, "offset", segment->offset);
    }
    inspect_close(f);
    inspect_open(f, "rdmap");
    inspect_number(f, "version", segment->rdmap_version);
    inspect_number(f, "opcode", segment->opcode);
    if (segment->header_length > VERBENA_DDP_UNTAGGED_SIZE)
        write_rdmap(f, segment);
    else if (segment->header_length && (segment->opcode == VERBENA_RDMAP_SEND_INV ||
                                        segment->opcode == VERBENA_RDMAP_SEND_SE_INV))
        inspect_hex(f, "invalidate_stag", segment->stag, 8);
    inspect_close(f);
    write_checksum(f, f->json ? "crc_check" : "CRC", event->fpdu->check, event->fpdu->expected_crc,
                   event->fpdu->crc);
}

static void write_pause(struct inspect_fields *f, const struct verbena_pause *pause)
{
    char name[] = "priority_0";

    inspect_open(f, "quanta");
    for (unsigned i = 0; i < 8; i++, name[sizeof(name) - 2]++)
        if (pause->priorities >> i & 1)
            inspect_number(f, pause->per_priority ? name : "all", pause->quanta[i]);
    inspect_close(f);
}

static void write_upper(struct inspect_fields *f, const struct inspect_upper *upper)
{
    inspect_open(f, inspect_upper_key(upper->protocol));
    inspect_text(f, "op", upper->operation);
    for (unsigned i = 0; i < upper->count; i++) {
        if (upper->fields[i].hex_digits)
            inspect_hex(f, upper->fields[i].name, upper->fields[i].value,
                        upper->fields[i].hex_digits);
        else
            inspect_number(f, upper->fields[i].name, upper->fields[i].value);
    }
    inspect_close(f);
}

static void write_headers(struct inspect_fields *f, const struct inspect_event *event)
{
    write_carriers(f, event);
    if (has_route(event->frame))
        write_route(f, event);
    if (event->packet)
        write_packet(f, event);
    else if (event->mpa)
        write_mpa(f, event->mpa);
    else if (event->segment)
        write_segment(f, event);
    else if (event->type == INSPECT_PAUSE)
        write_pause(f, &event->frame->pause);
    if (event->upper)
        write_upper(f, event->upper);
}

void inspect_print_headers(struct inspect_out *out, const struct inspect_event *event)
{
    write_headers(&(struct inspect_fields){.out = out}, event);
}

static void write_summary(struct inspect_fields *f, const struct inspect_event *event)
{
    const struct verbena_ib *ib = inspect_event_ib(event);

    if (event->packet || event->segment)
        inspect_number_if(f, "opcode", ib || event->segment,
                          event->segment ? event->segment->opcode : event->packet->ib.opcode);
    inspect_text(f, "op", inspect_event_operation(event));
    if (event->packet) {
        inspect_number_if(f, "dest_qp", ib, event->packet->ib.dest_qp);
        inspect_number_if(f, "src_qp", event->has_source_qp, event->source_qp);
        inspect_number_if(f, "psn", ib, event->packet->ib.psn);
        inspect_text(f, "icrc", verdicts[event->packet->icrc]);
        if (event->frame->protocol == VERBENA_PROTOCOL_IB)
            inspect_text(f, "vcrc", verdicts[event->packet->vcrc]);
        inspect_number_if(f, "payload_length", ib && event->status != VERBENA_MALFORMED,
                          event->packet->ib.payload_length);
    } else if (event->segment) {
        inspect_text(f, "crc", verdicts[event->fpdu->check]);
        inspect_number(f, "payload_length", event->segment->payload_length);
    }
    if (event->resend)
        inspect_flag(f, "resend", true);
    if (event->gap)
        inspect_number(f, "gap", event->gap);
    if (event->trimmed)
        inspect_flag(f, "trimmed", true);
    if (event->status == VERBENA_CUT)
        inspect_flag(f, "cut", true);
    if (event->status == VERBENA_MALFORMED)
        inspect_flag(f, "malformed", true);
}

/* The bytes that -x shows. */
static struct iovec bytes_of(const struct inspect_event *event, bool with_link)
{
    const struct inspect_record *record = event->record;
    const struct verbena_frame *frame = event->frame;
    const uint8_t *start = event->sample ? event->sample->header : record->bytes;
    const uint8_t *end = start + (event->sample ? event->sample->header_length : record->captured);

    if (event->fpdu && !with_link)
        return (struct iovec){(void *)event->fpdu->ulpdu, event->fpdu->ulpdu_captured};
    if (event->packet && frame->segment_size)
        return (struct iovec){(void *)event->packet->bytes, event->packet->captured};
    if (!with_link && frame->network)
        start = frame->network;
    return (struct iovec){(void *)start, (size_t)(end - start)};
}

static char *put_byte(char *at, uint8_t byte)
{
    *at++ = "0123456789abcdef"[byte >> 4];
    *at++ = "0123456789abcdef"[byte & 0xf];
    return at;
}

void inspect_print_json(struct inspect_out *out, const struct inspect_event *event, bool with_bytes)
{
    struct inspect_fields fields = {.out = out, .json = true, .first = true}, *f = &fields;
    const struct verbena_frame *frame = event->frame;

    inspect_open(f, NULL);
    inspect_number(f, "frame", event->number);
    inspect_decimal(f, "time", event->time, 9);
    inspect_number(f, "length", event->length);
    inspect_text(f, "proto", inspect_protocol_key(frame->protocol));
    inspect_host(f, "src", &event->source);
    inspect_host(f, "dst", &event->destination);
    inspect_number_if(f, "dscp", has_route(frame), frame->route.traffic_class >> 2);
    inspect_number_if(f, "ecn", has_route(frame), frame->route.traffic_class & 3);
    write_summary(f, event);
    write_headers(f, event);
    if (with_bytes) {
        struct iovec bytes = bytes_of(event, false);

        inspect_out_text(out, ",\"bytes\":\"");
        for (size_t i = 0; i < bytes.iov_len; i++)
            inspect_out_end(out, put_byte(inspect_out_begin(out), ((uint8_t *)bytes.iov_base)[i]));
        inspect_out_text(out, "\"");
    }
    inspect_out_text(out, "}\n");
}

void inspect_print_hex(struct inspect_out *out, const struct inspect_event *event, bool with_link,
                       bool with_text)
{
    struct iovec all = bytes_of(event, with_link);

    for (size_t offset = 0; offset < all.iov_len; offset += 16) {
        const uint8_t *row = (const uint8_t *)all.iov_base + offset;
        size_t count = UTIL_MIN(all.iov_len - offset, 16);
        char *at = inspect_put_text(inspect_out_begin(out), "\t");

        at = inspect_put_text(inspect_put_hex(at, offset, 4), ": ");
        for (size_t i = 0; i < (with_text ? 16 : count); i++) {
            at = inspect_put_text(at, i % 2 ? "" : " ");
            at = i < count ? put_byte(at, row[i]) : inspect_put_text(at, "  ");
        }
        at = inspect_put_text(at, with_text ? "  " : "");
        for (size_t i = 0; with_text && i < count; i++)
            *at++ = (char)(row[i] > ' ' && row[i] < 0x7f ? row[i] : '.');
        inspect_out_end(out, inspect_put_text(at, "\n"));
    }
}
