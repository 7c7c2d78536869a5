#include "storage/iser/pdu.h"

#include <isa-l/crc.h>
#include <string.h>
#include <verbena/wire.h>

_Static_assert(ISER_HEADER == VERBENA_ISER_HEADER_SIZE, "the iSER header");

/* A digest goes out with its lowest byte first. */
static void put_digest(uint8_t *out, uint32_t crc)
{
    wire_put32(out, __builtin_bswap32(~crc));
}

static uint32_t crc_of(const void *bytes, size_t length, uint32_t crc)
{
    return crc32_iscsi((unsigned char *)bytes, (int)length, crc);
}

static bool digest_follows(const uint8_t *bytes, size_t length)
{
    uint8_t expected[ISER_DIGEST];

    put_digest(expected, crc_of(bytes, length, UINT32_MAX));
    return !memcmp(bytes + length, expected, sizeof(expected));
}

void iser_pdu_header_digest(uint8_t *out, const uint8_t *bhs)
{
    put_digest(out, crc_of(bhs, ISCSI_BHS, UINT32_MAX));
}

size_t iser_pdu_trailer(uint8_t *out, const void *data, uint32_t length, bool digest)
{
    size_t padding = util_align(length, 4) - length;

    memset(out, 0, padding);
    if (!digest || !length)
        return padding;
    put_digest(out + padding, crc_of(out, padding, crc_of(data, length, UINT32_MAX)));
    return padding + ISER_DIGEST;
}

static size_t headers_length(const uint8_t *bhs)
{
    return ISCSI_BHS + 4U * bhs[ISCSI_AT_AHS_LENGTH];
}

long iser_pdu_from_stream(struct iser_pdu *pdu, const uint8_t *bytes, size_t available,
                          struct iser_digests digests, const char **fault)
{
    if (available < ISCSI_BHS)
        return 0;
    uint32_t length = wire_get24(bytes + ISCSI_AT_DATA_LENGTH);
    size_t start = headers_length(bytes) + (digests.header ? ISER_DIGEST : 0);
    size_t padded = util_align(length, 4);
    bool data_digest = digests.data && length;
    size_t size = start + padded + (data_digest ? ISER_DIGEST : 0);

    *fault = NULL;
    if (length > ISER_SEGMENT_TCP)
        *fault = "its data segment is too long";
    else if (digests.header && available >= start && !digest_follows(bytes, start - ISER_DIGEST))
        *fault = "its header digest is wrong";
    else if (available < size)
        return 0;
    else if (data_digest && !digest_follows(bytes + start, padded))
        *fault = "its data digest is wrong";
    *pdu = (struct iser_pdu){.bhs = bytes, .data = bytes + start, .length = length};
    return *fault ? -1 : (long)size;
}

static const char *take_control(struct iser_pdu *pdu, const uint8_t *bhs, size_t available)
{
    if (available < ISCSI_BHS || available < headers_length(bhs))
        return "the message is shorter than its headers";
    available -= headers_length(bhs);
    pdu->bhs = bhs;
    pdu->data = bhs + headers_length(bhs);
    pdu->length = wire_get24(bhs + ISCSI_AT_DATA_LENGTH);
    /* libiscsi declares immediate data and sends none; its tag covers all of the data. */
    if (!available && iscsi_opcode(bhs) == ISCSI_COMMAND && pdu->write.valid)
        pdu->length = 0;
    return pdu->length > available ? "the message is shorter than its data segment" : NULL;
}

enum iser_message iser_pdu_from_message(struct iser_pdu *pdu, const uint8_t *bytes, size_t length,
                                        const char **fault)
{
    struct verbena_iser_header header;

    if (verbena_iser_header_parse(&header, bytes, length) ||
        header.opcode == VERBENA_ISER_HELLO_REPLY) {
        *fault = "its iSER header is not valid";
        return ISER_MALFORMED;
    }
    if (header.opcode == VERBENA_ISER_HELLO)
        return header.version <= VERBENA_ISER_PROTOCOL_VERSION &&
                       header.max_version >= VERBENA_ISER_PROTOCOL_VERSION
                   ? ISER_HELLO
                   : ISER_UNUSABLE_HELLO;
    pdu->read = (struct iser_tag){header.read_valid, header.read_stag, header.read_offset};
    pdu->write = (struct iser_tag){header.write_valid, header.write_stag, header.write_offset};
    *fault = take_control(pdu, bytes + ISER_HEADER, length - ISER_HEADER);
    return *fault ? ISER_MALFORMED : ISER_CONTROL;
}

void iser_pdu_control_header(uint8_t *out, struct iser_tag read, struct iser_tag write)
{
    verbena_iser_header_build(out, &(struct verbena_iser_header){
                                       .opcode = VERBENA_ISER_CONTROL,
                                       .read_valid = read.valid,
                                       .read_stag = read.stag,
                                       .read_offset = read.offset,
                                       .write_valid = write.valid,
                                       .write_stag = write.stag,
                                       .write_offset = write.offset,
                                   });
}

void iser_pdu_hello_reply(uint8_t *out, bool reject, uint16_t read_depth)
{
    verbena_iser_header_build(out, &(struct verbena_iser_header){
                                       .opcode = VERBENA_ISER_HELLO_REPLY,
                                       .rejected = reject,
                                       .max_version = VERBENA_ISER_PROTOCOL_VERSION,
                                       .version = VERBENA_ISER_PROTOCOL_VERSION,
                                       .depth = read_depth,
                                   });
}
