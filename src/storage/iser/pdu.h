/* iSCSI PDUs (RFC 7143, section 11), and their framing in a TCP stream and in iSER messages. */
#pragma once

#include "common/util/base.h"
#include "wire/iscsi.h"

#define ISER_HEADER 28 /* what iSER puts before the basic header segment */
#define ISER_DIGEST 4

/* The longest data segments that we receive. The first also holds for every login. */
#define ISER_SEGMENT_RDMA 8192
#define ISER_SEGMENT_TCP 262144

/* A buffer that the initiator has advertised. */
struct iser_tag {
    bool valid;
    uint32_t stag;
    uint64_t offset;
};

/* A received PDU. It points into the link's buffer, and lasts as long as the callback. */
struct iser_pdu {
    const uint8_t *bhs, *data;
    uint32_t length;
    struct iser_tag read, write;
};

struct iser_digests {
    bool header, data;
};

/* Serial number arithmetic (RFC 1982). */
static inline bool iser_before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

/*
 * Takes the next PDU of a TCP stream. Returns its size, 0 if it is not all there yet, or -1 with a
 * phrase in *fault.
 */
long iser_pdu_from_stream(struct iser_pdu *pdu, const uint8_t *bytes, size_t available,
                          struct iser_digests digests, const char **fault);

/* Writes the padding and any digest that follow a data segment, and returns their length. */
size_t iser_pdu_trailer(uint8_t *out, const void *data, uint32_t length, bool digest);
void iser_pdu_header_digest(uint8_t *out, const uint8_t *bhs);

enum iser_message {
    ISER_MALFORMED,
    ISER_CONTROL,
    ISER_HELLO,
    ISER_UNUSABLE_HELLO
};

/* Reads one iSER message. *pdu is set for ISER_CONTROL, and *fault for ISER_MALFORMED. */
enum iser_message iser_pdu_from_message(struct iser_pdu *pdu, const uint8_t *bytes, size_t length,
                                        const char **fault);

/* Both write ISER_HEADER bytes. */
void iser_pdu_control_header(uint8_t *out, struct iser_tag read, struct iser_tag write);
void iser_pdu_hello_reply(uint8_t *out, bool reject, uint16_t read_depth);
