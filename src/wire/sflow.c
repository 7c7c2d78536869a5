/* sFlow version 5. Samples and records have one framing: a format, a length and padded bytes. */
#include <verbena/wire/frame.h>
#include <verbena/wire/sflow.h>

#include "wire/bytes.h"

enum {
    SAMPLE_FLOW = 1,
    SAMPLE_COUNTERS = 2,
    SAMPLE_FLOW_EXPANDED = 3,
    SAMPLE_COUNTERS_EXPANDED = 4,
    SAMPLE_DISCARD = 5,
    FLOW_HEADER = 1,
    COUNTERS_INTERFACE = 1,
    COUNTERS_ETHERNET = 2,
    COUNTERS_PORT_NAME = 1005,
    PORT_SINGLE = 0,
    PORT_DISCARDED = 1,
    PORT_INTERNAL = 0x3fffffff,
};

/* Reads from bytes whose length has been checked. */
static uint32_t word(const uint8_t **at)
{
    *at += 4;
    return wire_get32(*at - 4);
}

static uint64_t double_word(const uint8_t **at)
{
    *at += 8;
    return wire_get64(*at - 8);
}

int verbena_sflow_parse(struct verbena_sflow *datagram, const void *bytes, size_t count)
{
    static const uint8_t address_sizes[] = {0, 4, 16};
    struct wire_cursor cursor = wire_cursor(bytes, count);
    const uint8_t *at = wire_take(&cursor, 8);

    *datagram = (struct verbena_sflow){0};
    if (!at)
        return VERBENA_CUT;
    if (word(&at) != 5)
        return VERBENA_UNKNOWN;

    uint32_t type = word(&at);

    if (type >= WIRE_COUNT(address_sizes))
        return VERBENA_MALFORMED;
    if (!(at = wire_take(&cursor, address_sizes[type] + 16)))
        return VERBENA_CUT;
    if (type == 1)
        wire_map_ipv4(datagram->agent.s6_addr, at);
    else
        memcpy(&datagram->agent, at, address_sizes[type]);
    at += address_sizes[type];
    datagram->sub_agent = word(&at);
    datagram->sequence = word(&at);
    datagram->uptime_ms = word(&at);
    datagram->samples = (struct verbena_sflow_list){cursor.at, cursor.left, word(&at)};
    return VERBENA_OK;
}

int verbena_sflow_record(struct verbena_sflow_list *list, struct verbena_sflow_record *record)
{
    struct wire_cursor cursor = wire_cursor(list->bytes, list->length);
    const uint8_t *at = wire_take(&cursor, 8);

    if (!list->count)
        return 0;
    if (!at || !(record->bytes = wire_take(&cursor, wire_get32(at + 4)))) {
        list->count = 0;
        return VERBENA_CUT;
    }
    record->format = word(&at);
    record->length = word(&at);
    wire_take(&cursor, wire_min(cursor.left, (0 - record->length) & 3));
    *list = (struct verbena_sflow_list){cursor.at, cursor.left, list->count - 1};
    return 1;
}

static void read_ports(struct verbena_sflow_sample *sample, const uint8_t **at, bool expanded)
{
    uint32_t *ports[] = {&sample->input, &sample->output};

    for (size_t i = 0; i < WIRE_COUNT(ports); i++) {
        uint32_t first = word(at), format = expanded ? first : first >> 30;
        uint32_t value = expanded ? word(at) : first & PORT_INTERNAL;

        *ports[i] = format == PORT_SINGLE && value != PORT_INTERNAL ? value : 0;
        if (format == PORT_DISCARDED) {
            sample->discarded = true;
            sample->discard_reason = value;
        }
    }
}

/* Reads all that precedes the count of records. */
static void read_sample(struct verbena_sflow_sample *sample, uint32_t format, const uint8_t *at)
{
    bool expanded = format >= SAMPLE_FLOW_EXPANDED;

    sample->sequence = word(&at);

    uint32_t source = word(&at);

    sample->source_type = expanded ? source : source >> 24;
    sample->source_index = expanded ? word(&at) : source & 0xffffff;
    if (format == SAMPLE_COUNTERS || format == SAMPLE_COUNTERS_EXPANDED) {
        sample->type = VERBENA_SFLOW_COUNTERS;
    } else if (format == SAMPLE_DISCARD) {
        sample->type = VERBENA_SFLOW_DISCARD;
        sample->drops = word(&at);
        sample->input = word(&at);
        sample->output = word(&at);
        sample->discarded = true;
        sample->discard_reason = word(&at);
    } else {
        sample->type = VERBENA_SFLOW_FLOW;
        sample->sampling_rate = word(&at);
        sample->sample_pool = word(&at);
        sample->drops = word(&at);
        read_ports(sample, &at, expanded);
    }
}

static bool read_header(struct verbena_sflow_sample *sample,
                        const struct verbena_sflow_record *record)
{
    const uint8_t *at = record->bytes;

    if (record->length < 16 || wire_get32(at + 12) > record->length - 16)
        return false;

    uint32_t protocol = word(&at);

    sample->frame_length = word(&at);
    sample->stripped = word(&at);
    if (protocol == 1 || protocol == 11 || protocol == 12) { /* Ethernet, IPv4, IPv6 */
        sample->link = protocol == 1 ? VERBENA_LINK_ETHERNET : VERBENA_LINK_RAW;
        sample->header_length = word(&at);
        sample->header = at;
    }
    return true;
}

static void read_interface(struct verbena_sflow_interface *interface, const uint8_t *at)
{
    interface->index = word(&at);
    interface->type = word(&at);
    interface->speed = double_word(&at);
    interface->direction = word(&at);
    interface->status = word(&at);
    interface->in_octets = double_word(&at);
    interface->in_unicast = word(&at);
    interface->in_multicast = word(&at);
    interface->in_broadcast = word(&at);
    interface->in_discards = word(&at);
    interface->in_errors = word(&at);
    interface->in_unknown_protocols = word(&at);
    interface->out_octets = double_word(&at);
    interface->out_unicast = word(&at);
    interface->out_multicast = word(&at);
    interface->out_broadcast = word(&at);
    interface->out_discards = word(&at);
    interface->out_errors = word(&at);
}

static bool read_counters(struct verbena_sflow_sample *sample,
                          const struct verbena_sflow_record *record)
{
    switch (record->format) {
    case COUNTERS_INTERFACE:
        if ((sample->has_interface = record->length >= 88))
            read_interface(&sample->interface, record->bytes);
        return sample->has_interface;
    case COUNTERS_ETHERNET:
        if ((sample->has_ethernet = record->length >= 52)) {
            sample->alignment_errors = wire_get32(record->bytes);
            sample->fcs_errors = wire_get32(record->bytes + 4);
            sample->symbol_errors = wire_get32(record->bytes + 48);
        }
        return sample->has_ethernet;
    case COUNTERS_PORT_NAME:
        if (record->length < 4 || wire_get32(record->bytes) > record->length - 4)
            return false;
        sample->port_name_length = wire_get32(record->bytes);
        sample->port_name = (const char *)record->bytes + 4;
        return true;
    default:
        return true;
    }
}

static bool read_records(struct verbena_sflow_sample *sample)
{
    struct verbena_sflow_list list = sample->records;
    struct verbena_sflow_record record;
    int more;

    while ((more = verbena_sflow_record(&list, &record)) > 0) {
        if (sample->type == VERBENA_SFLOW_COUNTERS
                ? !read_counters(sample, &record)
                : record.format == FLOW_HEADER && !read_header(sample, &record))
            return false;
    }
    return more == 0;
}

int verbena_sflow_next(struct verbena_sflow *datagram, struct verbena_sflow_sample *sample)
{
    /* Up to and with the count of records. */
    static const uint8_t sizes[] = {
        [SAMPLE_FLOW] = 32,          [SAMPLE_COUNTERS] = 12,
        [SAMPLE_FLOW_EXPANDED] = 44, [SAMPLE_COUNTERS_EXPANDED] = 16,
        [SAMPLE_DISCARD] = 32,
    };
    struct verbena_sflow_record item;
    int more;

    *sample = (struct verbena_sflow_sample){0};
    do {
        if ((more = verbena_sflow_record(&datagram->samples, &item)) <= 0)
            return more;
    } while (item.format >= WIRE_COUNT(sizes) || !sizes[item.format]);

    size_t size = sizes[item.format];

    if (item.length >= size) {
        read_sample(sample, item.format, item.bytes);
        sample->records = (struct verbena_sflow_list){item.bytes + size, item.length - size,
                                                      wire_get32(item.bytes + size - 4)};
        if (read_records(sample))
            return 1;
    }
    datagram->samples.count = 0;
    return VERBENA_MALFORMED;
}
