/* CM messages. One table of fields for each type drives the parser, the builder and printers. */
#include <verbena/wire/cm.h>

#include "wire/bytes.h"

#define DATA_SIZE (VERBENA_MAD_SIZE - VERBENA_MAD_HEADER_SIZE)
#define GID_BITS 128

struct field {
    const char *name;
    uint16_t position; /* in bits, from the top of the first byte after the MAD header */
    uint8_t bits;
    uint8_t size; /* of the member */
    uint16_t member;
};

#define NAMED(name, member, byte, bit, bits)                                    \
    {                                                                           \
        name, (byte)*8 + (bit), bits, sizeof(((struct verbena_cm *)0)->member), \
            offsetof(struct verbena_cm, member)                                 \
    }
#define FIELD(member, byte, bit, bits) NAMED(#member, member, byte, bit, bits)
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `path` is a member's name */
#define HOP(path, member, byte, bit, bits) NAMED(#path "_" #member, path.member, byte, bit, bits)

/* clang-format off */
#define IDS FIELD(local_id, 0, 0, 32), FIELD(remote_id, 4, 0, 32)
#define PATH(path, start)                              \
    HOP(path, local_lid,     (start),      0, 16),     \
    HOP(path, remote_lid,    (start) + 2,  0, 16),     \
    HOP(path, local_gid,     (start) + 4,  0, GID_BITS), \
    HOP(path, remote_gid,    (start) + 20, 0, GID_BITS), \
    HOP(path, flow_label,    (start) + 36, 0, 20),     \
    HOP(path, packet_rate,   (start) + 39, 2, 6),      \
    HOP(path, traffic_class, (start) + 40, 0, 8),      \
    HOP(path, hop_limit,     (start) + 41, 0, 8),      \
    HOP(path, service_level, (start) + 42, 0, 4),      \
    HOP(path, subnet_local,  (start) + 42, 4, 1),      \
    HOP(path, ack_timeout,   (start) + 43, 0, 5)

static const struct field req[] = {
    FIELD(local_id,                0,  0, 32),
    FIELD(service_id,              8,  0, 64),
    FIELD(ca_guid,                 16, 0, 64),
    FIELD(qkey,                    28, 0, 32),
    FIELD(qp,                      32, 0, 24),
    FIELD(responder_resources,     35, 0, 8),
    FIELD(local_eecn,              36, 0, 24),
    FIELD(initiator_depth,         39, 0, 8),
    FIELD(remote_eecn,             40, 0, 24),
    FIELD(remote_response_timeout, 43, 0, 5),
    FIELD(transport,               43, 5, 2),
    FIELD(flow_control,            43, 7, 1),
    FIELD(starting_psn,            44, 0, 24),
    FIELD(local_response_timeout,  47, 0, 5),
    FIELD(retry_count,             47, 5, 3),
    FIELD(pkey,                    48, 0, 16),
    FIELD(path_mtu,                50, 0, 4),
    FIELD(rdc_exists,              50, 4, 1),
    FIELD(rnr_retry_count,         50, 5, 3),
    FIELD(max_cm_retries,          51, 0, 4),
    FIELD(srq,                     51, 4, 1),
    FIELD(extended_transport,      51, 5, 3),
    PATH(primary, 52),
    PATH(alternate, 96),
};

static const struct field rep[] = {
    IDS,
    FIELD(qkey,                8,  0, 32),
    FIELD(qp,                  12, 0, 24),
    FIELD(local_eecn,          16, 0, 24),
    FIELD(starting_psn,        20, 0, 24),
    FIELD(responder_resources, 24, 0, 8),
    FIELD(initiator_depth,     25, 0, 8),
    FIELD(target_ack_delay,    26, 0, 5),
    FIELD(failover,            26, 5, 2),
    FIELD(flow_control,        26, 7, 1),
    FIELD(rnr_retry_count,     27, 0, 3),
    FIELD(srq,                 27, 3, 1),
    FIELD(ca_guid,             28, 0, 64),
};

static const struct field sidr_rep[] = {
    FIELD(local_id,    0,  0, 32),
    FIELD(status,      4,  0, 8),
    FIELD(info_length, 5,  0, 8),
    FIELD(qp,          8,  0, 24),
    FIELD(service_id,  12, 0, 64),
    FIELD(qkey,        20, 0, 32),
};
/* clang-format on */

static const struct field mra[] = {IDS, FIELD(answered, 8, 0, 2), FIELD(service_timeout, 9, 0, 5)};
static const struct field rej[] = {IDS, FIELD(answered, 8, 0, 2), FIELD(info_length, 9, 0, 7),
                                   FIELD(reason, 10, 0, 16)};
static const struct field ids[] = {IDS};
static const struct field dreq[] = {IDS, FIELD(qp, 8, 0, 24)};
static const struct field sidr_req[] = {FIELD(local_id, 0, 0, 32), FIELD(pkey, 4, 0, 16),
                                        FIELD(service_id, 8, 0, 64)};

struct layout {
    const char *name;
    const struct field *fields;
    uint8_t count;
    uint8_t info;         /* where it starts; 0 if the type has none */
    uint8_t private_data; /* where it starts; it runs to the end */
};

#define LAYOUT(type, fields, info, private_data) \
    [VERBENA_CM_##type - VERBENA_CM_REQ] = {#type, fields, WIRE_COUNT(fields), info, private_data}

static const struct layout *layout_of(uint16_t type)
{
    static const struct layout layouts[] = {
        LAYOUT(REQ, req, 0, 140),
        LAYOUT(MRA, mra, 0, 10),
        LAYOUT(REJ, rej, 12, 84),
        LAYOUT(REP, rep, 0, 36),
        LAYOUT(RTU, ids, 0, 8),
        LAYOUT(DREQ, dreq, 0, 12),
        LAYOUT(DREP, ids, 0, 8),
        LAYOUT(SIDR_REQ, sidr_req, 0, 16),
        LAYOUT(SIDR_REP, sidr_rep, 24, 96),
    };
    unsigned index = (unsigned)type - VERBENA_CM_REQ;

    return index < WIRE_COUNT(layouts) ? &layouts[index] : NULL;
}

static size_t end_of(const struct field *field)
{
    return ((size_t)field->position + field->bits + 7) / 8;
}

static uint64_t mask_of(const struct field *field)
{
    return UINT64_MAX >> (64 - field->bits);
}

/* The bits between the end of the field and the end of its last byte. */
static unsigned slack_of(const struct field *field)
{
    return (unsigned)(end_of(field) * 8 - field->position - field->bits);
}

static uint64_t load_member(const struct verbena_cm *message, const struct field *field)
{
    const void *member = (const char *)message + field->member;

    switch (field->size) {
    case 1:
        return *(const uint8_t *)member;
    case 2:
        return *(const uint16_t *)member;
    case 4:
        return *(const uint32_t *)member;
    default:
        return *(const uint64_t *)member;
    }
}

static void read_field(struct verbena_cm *message, const struct field *field, const uint8_t *data)
{
    void *member = (char *)message + field->member;
    uint64_t value = 0;

    if (field->bits == GID_BITS) {
        memcpy(member, data + field->position / 8, field->size);
        return;
    }
    for (size_t i = field->position / 8; i < end_of(field); i++)
        value = value << 8 | data[i];
    value = value >> slack_of(field) & mask_of(field);
    if (field->size == 1)
        *(uint8_t *)member = (uint8_t)value;
    else if (field->size == 2)
        *(uint16_t *)member = (uint16_t)value;
    else if (field->size == 4)
        *(uint32_t *)member = (uint32_t)value;
    else
        *(uint64_t *)member = value;
}

static void write_field(uint8_t *data, const struct field *field, const struct verbena_cm *message)
{
    if (field->bits == GID_BITS) {
        memcpy(data + field->position / 8, (const char *)message + field->member, field->size);
        return;
    }

    uint64_t value = (load_member(message, field) & mask_of(field)) << slack_of(field);

    for (size_t i = end_of(field); value; value >>= 8)
        data[--i] |= (uint8_t)value;
}

/* Where the three bytes of ECE's vendor ID lie, from the highest; NULL if the type has none. */
static const uint8_t *vendor_id_places(uint16_t type)
{
    static const uint8_t in_req[] = {5, 6, 7}, in_rep[] = {15, 19, 23};

    return type == VERBENA_CM_REQ ? in_req : type == VERBENA_CM_REP ? in_rep : NULL;
}

int verbena_cm_parse(struct verbena_cm *message, const void *bytes, size_t count)
{
    *message = (struct verbena_cm){0};
    if (verbena_mad_parse(&message->mad, bytes, count))
        return VERBENA_CUT;

    const struct layout *layout = layout_of(message->mad.attribute);
    const uint8_t *data = (const uint8_t *)bytes + VERBENA_MAD_HEADER_SIZE;
    size_t present = wire_min(count - VERBENA_MAD_HEADER_SIZE, DATA_SIZE);

    if (message->mad.management_class != VERBENA_MAD_CLASS_CM || !layout)
        return VERBENA_UNKNOWN;
    for (size_t i = 0; i < layout->count && end_of(&layout->fields[i]) <= present; i++)
        read_field(message, &layout->fields[i], data);
    const uint8_t *places = vendor_id_places(message->mad.attribute);

    for (size_t i = 0; places && places[2] < present && i < 3; i++)
        message->vendor_id = message->vendor_id << 8 | data[places[i]];
    message->info_length = (uint8_t)wire_min(message->info_length, VERBENA_CM_INFO_MAX);
    if (present >= layout->private_data) {
        message->info = layout->info ? data + layout->info : NULL;
        message->private_data = data + layout->private_data;
        message->private_length = present - layout->private_data;
    }
    return present < DATA_SIZE ? VERBENA_CUT : VERBENA_OK;
}

size_t verbena_cm_build(void *out, const struct verbena_cm *message)
{
    const struct layout *layout = layout_of(message->mad.attribute);
    uint8_t *data = (uint8_t *)out + VERBENA_MAD_HEADER_SIZE;
    struct verbena_mad mad = message->mad;

    if (!layout || message->private_length > verbena_cm_private_size(mad.attribute) ||
        (layout->info && message->info_length > VERBENA_CM_INFO_MAX))
        return 0;
    mad.base_version = mad.base_version ?: 1;
    mad.management_class = mad.management_class ?: VERBENA_MAD_CLASS_CM;
    mad.class_version = mad.class_version ?: VERBENA_CM_CLASS_VERSION;
    mad.method = mad.method ?: VERBENA_MAD_METHOD_SEND;
    verbena_mad_build(out, &mad);
    memset(data, 0, DATA_SIZE);
    for (size_t i = 0; i < layout->count; i++)
        write_field(data, &layout->fields[i], message);
    const uint8_t *places = vendor_id_places(mad.attribute);

    for (size_t i = 0; places && i < 3; i++)
        data[places[i]] = (uint8_t)(message->vendor_id >> (16 - 8 * i));
    if (layout->info && message->info)
        wire_put_bytes(data + layout->info, message->info, message->info_length);
    if (message->private_data)
        wire_put_bytes(data + layout->private_data, message->private_data, message->private_length);
    return VERBENA_MAD_SIZE;
}

bool verbena_cm_field(const struct verbena_cm *message, size_t index,
                      struct verbena_cm_field *field)
{
    const struct layout *layout = layout_of(message->mad.attribute);

    if (!layout || index >= layout->count)
        return false;

    const struct field *row = &layout->fields[index];

    *field = (struct verbena_cm_field){
        .name = row->name, .end = VERBENA_MAD_HEADER_SIZE + end_of(row), .bits = row->bits};
    if (row->bits == GID_BITS)
        field->gid = (const void *)((const char *)message + row->member);
    else
        field->value = load_member(message, row);
    return true;
}

size_t verbena_cm_private_size(uint16_t type)
{
    const struct layout *layout = layout_of(type);

    return layout ? DATA_SIZE - layout->private_data : 0;
}

const char *verbena_cm_type_name(uint16_t type)
{
    const struct layout *layout = layout_of(type);

    return layout ? layout->name : NULL;
}

const char *verbena_cm_reason_name(uint16_t reason)
{
    static const char *const names[] = {
        [1] = "no QP available",
        "no EEC available",
        "no resources available",
        "timeout",
        "unsupported request",
        "invalid communication ID",
        "invalid communication instance",
        "invalid service ID",
        "invalid transport service type",
        "stale connection",
        "RDC does not exist",
        "primary remote GID rejected",
        "primary remote LID rejected",
        "invalid primary SL",
        "invalid primary traffic class",
        "invalid primary hop limit",
        "invalid primary packet rate",
        "alternate remote GID rejected",
        "alternate remote LID rejected",
        "invalid alternate SL",
        "invalid alternate traffic class",
        "invalid alternate hop limit",
        "invalid alternate packet rate",
        "port and CM redirection",
        "port redirection",
        "invalid path MTU",
        "insufficient responder resources",
        "consumer reject",
        "RNR retry count rejected",
        "duplicate local communication ID",
        "unsupported class version",
        "invalid primary flow label",
        "invalid alternate flow label",
        [35] = "vendor option not supported",
    };

    return WIRE_NAME(names, reason, NULL);
}

int verbena_cm_ip_parse(struct verbena_cm_ip *header, const void *bytes, size_t count)
{
    const uint8_t *at = bytes;

    *header = (struct verbena_cm_ip){0};
    if (count < VERBENA_CM_IP_SIZE)
        return VERBENA_CUT;
    header->version = at[0];
    header->source_port = wire_get16(at + 2);
    if (header->version)
        return VERBENA_UNKNOWN;
    if (at[1] >> 4 == 4) {
        wire_map_ipv4(header->source.s6_addr, at + 16);
        wire_map_ipv4(header->destination.s6_addr, at + 32);
    } else if (at[1] >> 4 == 6) {
        memcpy(&header->source, at + 4, 16);
        memcpy(&header->destination, at + 20, 16);
    } else {
        return VERBENA_MALFORMED;
    }
    return VERBENA_OK;
}

size_t verbena_cm_ip_build(void *out, const struct verbena_cm_ip *header)
{
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(&header->destination);
    uint8_t *at = out;

    at[0] = header->version;
    at[1] = ipv4 ? 4 << 4 : 6 << 4;
    wire_put16(at + 2, header->source_port);
    memcpy(at + 4, &header->source, 16);
    memcpy(at + 20, &header->destination, 16);
    if (ipv4) { /* here IPv4 addresses follow zeros */
        memset(at + 4, 0, 12);
        memset(at + 20, 0, 12);
    }
    return VERBENA_CM_IP_SIZE;
}
