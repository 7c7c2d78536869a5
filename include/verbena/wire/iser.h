/* The iSER header (RFC 7145), which starts every Send of an iSER connection. */
#pragma once

#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

#define VERBENA_ISER_HEADER_SIZE 28
#define VERBENA_ISER_PROTOCOL_VERSION 10

enum verbena_iser_opcode {
    VERBENA_ISER_CONTROL = 1, /* an iSCSI PDU follows */
    VERBENA_ISER_HELLO = 2,
    VERBENA_ISER_HELLO_REPLY = 3,
};

struct verbena_iser_header {
    uint8_t opcode; /* enum verbena_iser_opcode */

    /* Control. The builder writes zeros for a buffer that is not valid. */
    bool write_valid;
    bool read_valid;
    uint32_t write_stag;
    uint32_t read_stag;
    uint64_t write_offset;
    uint64_t read_offset;

    /* Hello and HelloReply */
    bool rejected; /* HelloReply */
    uint8_t max_version;
    uint8_t version; /* Hello: the lowest. HelloReply: the one chosen. */
    uint16_t depth;  /* Hello: iSER-IRD. HelloReply: iSER-ORD. */
};

/* Returns VERBENA_UNKNOWN for an unassigned opcode. */
int verbena_iser_header_parse(struct verbena_iser_header *header, const void *bytes, size_t count);
size_t verbena_iser_header_build(void *out, const struct verbena_iser_header *header);

VERBENA_END_DECLS
