/* The iSER header. */
#include <verbena/wire/iser.h>

#include "wire/bytes.h"

enum {
    WRITE_VALID = 0x08,
    READ_VALID = 0x04,
    REJECTED = 0x01,
};

int verbena_iser_header_parse(struct verbena_iser_header *header, const void *bytes, size_t count)
{
    const uint8_t *at = bytes;

    *header = (struct verbena_iser_header){0};
    if (count < VERBENA_ISER_HEADER_SIZE)
        return VERBENA_CUT;
    header->opcode = at[0] >> 4;
    switch (header->opcode) {
    case VERBENA_ISER_CONTROL:
        header->write_valid = at[0] & WRITE_VALID;
        header->read_valid = at[0] & READ_VALID;
        header->write_stag = wire_get32(at + 4);
        header->write_offset = wire_get64(at + 8);
        header->read_stag = wire_get32(at + 16);
        header->read_offset = wire_get64(at + 20);
        return VERBENA_OK;
    case VERBENA_ISER_HELLO:
    case VERBENA_ISER_HELLO_REPLY:
        header->rejected = header->opcode == VERBENA_ISER_HELLO_REPLY && at[0] & REJECTED;
        header->max_version = at[1] >> 4;
        header->version = at[1] & 0xf;
        header->depth = wire_get16(at + 2);
        return VERBENA_OK;
    default:
        return VERBENA_UNKNOWN;
    }
}

size_t verbena_iser_header_build(void *out, const struct verbena_iser_header *header)
{
    uint8_t *at = memset(out, 0, VERBENA_ISER_HEADER_SIZE);

    at[0] = (uint8_t)(header->opcode << 4);
    if (header->opcode != VERBENA_ISER_CONTROL) {
        at[0] |= header->rejected ? REJECTED : 0;
        at[1] = (uint8_t)(header->max_version << 4 | (header->version & 0xf));
        wire_put16(at + 2, header->depth);
        return VERBENA_ISER_HEADER_SIZE;
    }
    if (header->write_valid) {
        at[0] |= WRITE_VALID;
        wire_put64(wire_put32(at + 4, header->write_stag), header->write_offset);
    }
    if (header->read_valid) {
        at[0] |= READ_VALID;
        wire_put64(wire_put32(at + 16, header->read_stag), header->read_offset);
    }
    return VERBENA_ISER_HEADER_SIZE;
}
