/* One line for an event. */
#include <time.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "inspect/print/print.h"

#define PLAIN "\033[0m"
#define DIM "\033[2m"
#define RED "\033[1;31m"
#define GREEN "\033[32m"
#define YELLOW "\033[33m"
#define BLUE "\033[34m"
#define MAGENTA "\033[35m"
#define CYAN "\033[36m"

/* These two are macros so that the label's length is a constant. */
#define NUMBER(at, label, value) inspect_put_number(inspect_put_text(at, " " label " "), value)
#define HEX(at, label, value, width) \
    inspect_put_hex(inspect_put_text(at, " " label " "), value, width)

static inline char *paint(char *at, const struct inspect_printer *printer, const char *colour)
{
    return printer->colour ? inspect_put_text(at, colour) : at;
}

/* A space and a word or phrase. */
static char *say(char *at, const struct inspect_printer *printer, const char *colour,
                 const char *text)
{
    *at++ = ' ';
    return paint(inspect_put_text(paint(at, printer, colour), text), printer, PLAIN);
}

static char *put_second(char *at, struct inspect_printer *printer, uint64_t second)
{
    if (!printer->second_length || second != printer->second) {
        time_t time = (time_t)second;
        struct tm parts = {0};

        localtime_r(&time, &parts);
        printer->second = second;
        printer->second_length = strftime(
            printer->second_text, sizeof(printer->second_text),
            printer->clock == INSPECT_CLOCK_DATE ? "%Y-%m-%d %H:%M:%S" : "%H:%M:%S", &parts);
    }
    memcpy(at, printer->second_text, sizeof(printer->second_text));
    return at + printer->second_length;
}

static char *put_time(char *at, struct inspect_printer *printer, uint64_t time)
{
    bool relative = printer->clock == INSPECT_CLOCK_SINCE_PREVIOUS ||
                    printer->clock == INSPECT_CLOCK_SINCE_FIRST;

    *at++ = ' ';
    if (relative) {
        uint64_t origin = printer->has_printed ? printer->origin : time;

        printer->origin = printer->clock == INSPECT_CLOCK_SINCE_FIRST ? origin : time;
        printer->has_printed = true;
        if (time < origin)
            *at++ = '-';
        time = time < origin ? origin - time : time - origin;
    }
    if (relative || printer->clock == INSPECT_CLOCK_EPOCH)
        at = inspect_put_number(at, time / UTIL_SECOND);
    else
        at = put_second(at, printer, time / UTIL_SECOND);
    *at++ = '.';
    if (printer->nanoseconds)
        return inspect_put_digits(at, time % UTIL_SECOND, 9);
    return inspect_put_digits(at, time % UTIL_SECOND / UTIL_US, 6);
}

static char *put_endpoint(char *at, const struct in6_addr *host, uint16_t port)
{
    bool brackets = !util_address_is_ipv4(host);

    *at = '[';
    at = inspect_put_host(at + brackets, host);
    *at = ']';
    return inspect_put_number(inspect_put_text(at + brackets, ":"), port);
}

static char *put_hosts(char *at, const struct inspect_event *event)
{
    static const char labels[][9] = {
        [VERBENA_PROTOCOL_ROCEV2] = " RoCEv2", [VERBENA_PROTOCOL_ROCEV1] = " RoCEv1",
        [VERBENA_PROTOCOL_IB] = " IB",         [VERBENA_PROTOCOL_TCP] = " iWARP",
        [VERBENA_PROTOCOL_PAUSE] = "",
    };
    const struct verbena_frame *frame = event->frame;

    *at++ = ' ';
    if (frame->protocol == VERBENA_PROTOCOL_TCP) {
        at = inspect_put_text(put_endpoint(at, &event->source, frame->route.source_port), " > ");
        at = put_endpoint(at, &event->destination, frame->route.destination_port);
    } else {
        at = inspect_put_text(inspect_put_host(at, &event->source), " > ");
        at = inspect_put_host(at, &event->destination);
    }
    return stpcpy(at, labels[frame->protocol]);
}

static char *put_known_hosts(char *at, struct inspect_printer *printer,
                             const struct inspect_event *event)
{
    uint64_t key = event->hosts ^ event->frame->protocol;
    struct inspect_hosts_text *known = &printer->hosts[key % UTIL_COUNT(printer->hosts)];

    if (event->type != INSPECT_PACKET) /* TCP's have ports */
        return put_hosts(at, event);
    if (known->key != key || !known->length) {
        known->key = key;
        known->length = (uint8_t)(put_hosts(at, event) - at);
        memcpy(known->text, at, sizeof(known->text));
    }
    memcpy(at, known->text, 48);
    if (known->length > 48)
        memcpy(at, known->text, sizeof(known->text));
    return at + known->length;
}

static char *put_cm(char *at, const struct inspect_printer *printer,
                    const struct inspect_event *event)
{
    const struct verbena_cm *cm = event->mad;
    uint16_t type = cm->mad.attribute;
    bool whole = event->packet->ib.payload_captured >= VERBENA_MAD_SIZE;

    at = say(at, printer, MAGENTA, "CM");
    at = say(at, printer, type == VERBENA_CM_REJ ? RED : MAGENTA, verbena_cm_type_name(type));
    if (!whole) /* -v shows the fields that are there */
        return at;
    at = HEX(at, "id", cm->local_id, 8);
    if (type == VERBENA_CM_REQ || type == VERBENA_CM_SIDR_REQ)
        at = verbena_cm_service_is_ip(cm->service_id) ? NUMBER(at, "port", cm->service_id & 0xffff)
                                                      : HEX(at, "service", cm->service_id, 16);
    if (type == VERBENA_CM_REQ || type == VERBENA_CM_REP)
        at = NUMBER(HEX(at, "local_qp", cm->qp, 6), "starting_psn", cm->starting_psn);
    if (type == VERBENA_CM_REQ && cm->path_mtu >= 1 && cm->path_mtu <= 5)
        at = NUMBER(at, "mtu", 128U << cm->path_mtu);
    if (type == VERBENA_CM_DREQ)
        at = HEX(at, "remote_qp", cm->qp, 6);
    if (type == VERBENA_CM_SIDR_REP)
        at = HEX(NUMBER(at, "status", cm->status), "local_qp", cm->qp, 6);
    if (type == VERBENA_CM_REJ) {
        const char *reason = verbena_cm_reason_name(cm->reason);

        at = NUMBER(at, "reason", cm->reason);
        if (reason)
            at = inspect_put_text(inspect_put_text(inspect_put_text(at, " ("), reason), ")");
    }
    return at;
}

static char *put_mad(char *at, const struct inspect_printer *printer, const struct verbena_mad *mad)
{
    const char *class = verbena_mad_class_name(mad), *method = verbena_mad_method_name(mad);
    const char *attribute = verbena_mad_attribute_name(mad);

    at = say(at, printer, MAGENTA, "MAD");
    at = class ? say(at, printer, MAGENTA, class) : HEX(at, "class", mad->management_class, 2);
    at = method ? say(at, printer, MAGENTA, method) : HEX(at, "method", mad->method, 2);
    return attribute ? say(at, printer, MAGENTA, attribute)
                     : HEX(at, "attribute", mad->attribute, 4);
}

static char *put_aeth(char *at, const struct inspect_printer *printer, const struct verbena_ib *ib)
{
    unsigned type = ib->syndrome & VERBENA_AETH_TYPE_MASK;

    if (type != VERBENA_AETH_ACK)
        at = say(at, printer, RED, verbena_syndrome_name(ib->syndrome));
    if (type == VERBENA_AETH_RNR)
        at = inspect_put_text(NUMBER(at, "wait", verbena_rnr_timer_us(ib->syndrome)), "us");
    return NUMBER(at, "msn", ib->msn);
}

static char *put_extended(char *at, const struct inspect_printer *printer,
                          const struct verbena_ib *ib)
{
    if (ib->headers & VERBENA_DETH)
        at = HEX(HEX(at, "src_qp", ib->source_qp, 6), "qkey", ib->qkey, 8);
    if (ib->headers & VERBENA_XRCETH)
        at = HEX(at, "srq", ib->xrc_srq, 6);
    if (ib->headers & (VERBENA_RETH | VERBENA_ATOMIC_ETH))
        at = HEX(HEX(at, "va", ib->address, 1), "rkey", ib->rkey, 8);
    if (ib->headers & VERBENA_RETH)
        at = NUMBER(at, "dma_len", ib->dma_length);
    if (ib->headers & VERBENA_ATOMIC_ETH)
        at = (ib->opcode & VERBENA_OP_MASK) == VERBENA_OP_FETCH_ADD
                 ? HEX(at, "add", ib->swap_add, 1)
                 : HEX(HEX(at, "compare", ib->compare, 1), "swap", ib->swap_add, 1);
    if (ib->headers & VERBENA_AETH)
        at = put_aeth(at, printer, ib);
    if (ib->headers & VERBENA_ATOMIC_ACK_ETH)
        at = HEX(at, "original", ib->original, 1);
    if (ib->headers & VERBENA_IMMDT)
        at = HEX(at, "imm", ib->immediate, 8);
    if (ib->headers & VERBENA_IETH)
        at = HEX(at, "invalidate", ib->invalidate_rkey, 8);
    return at;
}

static char *put_opcode(char *at, struct inspect_printer *printer, uint8_t number)
{
    struct inspect_opcode_text *known = &printer->opcodes[number];

    if (!known->length) {
        const struct verbena_opcode *opcode = &verbena_opcodes[number];
        const char *colour = opcode->flags & VERBENA_RESPONSE ? GREEN : CYAN;
        char *end =
            opcode->name
                ? say(at, printer, opcode->kind == VERBENA_KIND_CNP ? YELLOW : colour, opcode->name)
                : HEX(at, "opcode", number, 2);

        known->length = (uint8_t)(end - at);
        memcpy(known->text, at, sizeof(known->text));
    }
    memcpy(at, known->text, sizeof(known->text));
    return at + known->length;
}

static char *put_packet(char *at, struct inspect_printer *printer,
                        const struct inspect_event *event)
{
    const struct verbena_ib *ib = &event->packet->ib;
    const struct verbena_opcode *opcode = &verbena_opcodes[ib->opcode];

    if (!ib->headers)
        return at;
    at = put_opcode(at, printer, ib->opcode);
    at = NUMBER(HEX(at, "qp", ib->dest_qp, 6), "psn", ib->psn);
    if (event->mad)
        return event->is_cm ? put_cm(at, printer, event) : put_mad(at, printer, &event->mad->mad);
    if (ib->headers != VERBENA_BTH)
        at = put_extended(at, printer, ib);
    if (ib->payload_length ||
        (opcode->flags & VERBENA_PAYLOAD && event->status != VERBENA_MALFORMED))
        at = NUMBER(at, "len", ib->payload_length);
    if (ib->ack_request)
        at = inspect_put_text(at, " ackreq");
    if (ib->solicited)
        at = inspect_put_text(at, " solicited");
    if (ib->fecn)
        at = say(at, printer, YELLOW, "FECN");
    return ib->becn ? say(at, printer, YELLOW, "BECN") : at;
}

static char *put_mpa(char *at, const struct inspect_printer *printer,
                     const struct inspect_event *event)
{
    const struct verbena_mpa *mpa = event->mpa;

    at = NUMBER(say(at, printer, MAGENTA, inspect_event_operation(event)), "rev", mpa->revision);
    if (mpa->rejected)
        at = say(at, printer, RED, "rejected");
    at = inspect_put_text(inspect_put_text(at, mpa->crc ? " crc" : ""),
                          mpa->markers ? " markers" : "");
    if (event->status)
        return at;
    if (mpa->enhanced)
        at = NUMBER(NUMBER(at, "ird", mpa->ird), "ord", mpa->ord);
    at = inspect_put_text(at, mpa->peer_to_peer ? " peer-to-peer" : "");
    return NUMBER(at, "private_len", mpa->private_length);
}

static char *put_rdmap(char *at, const struct inspect_printer *printer,
                       const struct verbena_ddp *segment)
{
    switch (segment->opcode) {
    case VERBENA_RDMAP_READ_REQUEST:
        at = HEX(HEX(at, "stag", segment->read.source_stag, 8), "to", segment->read.source_offset,
                 1);
        return HEX(NUMBER(at, "size", segment->read.size), "sink_stag", segment->read.sink_stag, 8);
    case VERBENA_RDMAP_TERMINATE:
        return say(at, printer, RED, verbena_terminate_name(segment->terminate.error));
    case VERBENA_RDMAP_IMMEDIATE:
    case VERBENA_RDMAP_IMMEDIATE_SE:
        return HEX(at, "imm", segment->immediate, 16);
    case VERBENA_RDMAP_ATOMIC_REQUEST:
        at = HEX(HEX(at, "stag", segment->atomic.stag, 8), "to", segment->atomic.offset, 1);
        if (segment->atomic.operation == VERBENA_RDMAP_FETCH_ADD)
            return HEX(at, "add", segment->atomic.swap_add, 1);
        return HEX(HEX(at, "compare", segment->atomic.compare, 1), "swap", segment->atomic.swap_add,
                   1);
    default:
        return HEX(at, "original", segment->atomic.original, 1);
    }
}

static char *put_segment(char *at, const struct inspect_printer *printer,
                         const struct inspect_event *event)
{
    const struct verbena_ddp *segment = event->segment;
    const char *name = inspect_event_operation(event), *colour = CYAN;

    if (segment->opcode == VERBENA_RDMAP_READ_RESPONSE ||
        segment->opcode == VERBENA_RDMAP_ATOMIC_RESPONSE)
        colour = GREEN;
    at = name ? say(at, printer, colour, name) : HEX(at, "opcode", segment->opcode, 1);
    if (!segment->header_length)
        return at;
    if (segment->tagged)
        at = HEX(HEX(at, "stag", segment->stag, 8), "to", segment->offset, 1);
    else
        at = NUMBER(at, "msn", segment->msn);
    if (segment->header_length > VERBENA_DDP_UNTAGGED_SIZE)
        return put_rdmap(at, printer, segment);
    if (!segment->tagged)
        at = NUMBER(at, "mo", segment->offset);
    if (segment->opcode == VERBENA_RDMAP_SEND_INV || segment->opcode == VERBENA_RDMAP_SEND_SE_INV)
        at = HEX(at, "invalidate", segment->stag, 8);
    at = NUMBER(at, "len", segment->payload_length);
    return segment->last ? inspect_put_text(at, " last") : at;
}

static char *put_pause(char *at, const struct inspect_printer *printer,
                       const struct inspect_event *event)
{
    const struct verbena_pause *pause = &event->frame->pause;

    at = say(at, printer, YELLOW, pause->per_priority ? "PFC pause" : "802.3x pause");
    for (unsigned i = 0; i < 8; i++) {
        if (!(pause->priorities >> i & 1))
            continue;
        if (pause->per_priority)
            at = NUMBER(at, "priority", i);
        at = pause->quanta[i] ? NUMBER(at, "quanta", pause->quanta[i])
                              : inspect_put_text(at, " resume");
    }
    return at;
}

static char *put_upper(char *at, const struct inspect_printer *printer,
                       const struct inspect_upper *upper)
{
    at = say(inspect_put_text(at, " |"), printer, BLUE, inspect_upper_name(upper->protocol));
    at = say(at, printer, BLUE, upper->operation);
    for (const struct inspect_upper_field *field = upper->fields;
         field < upper->fields + upper->count; field++) {
        if (!field->brief)
            continue;
        at = inspect_put_text(inspect_put_text(inspect_put_text(at, " "), field->name), " ");
        at = field->hex_digits ? inspect_put_hex(at, field->value, field->hex_digits)
                               : inspect_put_number(at, field->value);
    }
    return at;
}

static char *put_remarks(char *at, const struct inspect_printer *printer,
                         const struct inspect_event *event)
{
    const struct verbena_packet *packet = event->packet;

    if (event->resend)
        at = say(at, printer, YELLOW, "[resend]");
    if (event->gap) {
        at = inspect_put_number(
            inspect_put_text(paint(inspect_put_text(at, " "), printer, YELLOW), "[gap of "),
            event->gap);
        at = paint(inspect_put_text(at, packet ? "]" : " bytes]"), printer, PLAIN);
    }
    if ((event->frame->route.traffic_class & 3) == 3)
        at = say(at, printer, YELLOW, "[ECN CE]");
    if (packet && packet->icrc == VERBENA_CHECK_BAD)
        at = say(at, printer, RED, "[bad ICRC]");
    if (packet && packet->vcrc == VERBENA_CHECK_BAD)
        at = say(at, printer, RED, "[bad VCRC]");
    if (event->fpdu && event->fpdu->check == VERBENA_CHECK_BAD)
        at = say(at, printer, RED, "[bad CRC]");
    if (event->status == VERBENA_MALFORMED)
        at = say(at, printer, RED, "[malformed]");
    if (event->trimmed)
        at = say(at, printer, RED, "[trimmed by a switch]");
    else if (event->status == VERBENA_CUT && packet)
        at = inspect_put_text(NUMBER(NUMBER(at, "[cut at", packet->captured), "of", packet->length),
                              "]");
    else if (event->status == VERBENA_CUT)
        at = inspect_put_text(at, " [cut]");
    if (event->frame->tunnel)
        at = inspect_put_text(
            inspect_put_text(inspect_put_text(at, " ["), verbena_tunnel_name(event->frame->tunnel)),
            "]");
    if (event->sample && event->sample->discarded)
        at = say(at, printer, RED, "[dropped by the switch]");
    else if (event->sample)
        at = inspect_put_text(NUMBER(at, "[sFlow 1 in", event->sample->sampling_rate), "]");
    return at;
}

void inspect_print_line(struct inspect_printer *printer, const struct inspect_event *event)
{
    char *at = paint(inspect_out_begin(printer->out), printer, DIM);

    at = inspect_put_number(at, event->number);
    if (printer->clock != INSPECT_CLOCK_NONE)
        at = put_time(at, printer, event->time);
    at = put_known_hosts(paint(at, printer, PLAIN), printer, event);
    if (event->type == INSPECT_PACKET)
        at = put_packet(at, printer, event);
    else if (event->type == INSPECT_SEGMENT)
        at = put_segment(at, printer, event);
    else if (event->type == INSPECT_MPA)
        at = put_mpa(at, printer, event);
    else if (event->type == INSPECT_TCP)
        at = NUMBER(NUMBER(at, "TCP seq", event->frame->tcp.sequence), "len", event->frame->length);
    else
        at = put_pause(at, printer, event);
    at = put_remarks(at, printer, event);
    if (event->upper)
        at = put_upper(at, printer, event->upper);
    *at++ = '\n';
    inspect_out_end(printer->out, at);
}
