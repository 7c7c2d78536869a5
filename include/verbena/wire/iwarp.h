/* iWARP: MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC 5040 and 7306). */
#pragma once

#include <verbena/wire/base.h>

VERBENA_BEGIN_DECLS

#define VERBENA_MPA_HEADER_SIZE 20
#define VERBENA_MPA_ENHANCED_SIZE 4
#define VERBENA_MPA_PRIVATE_MAX 512 /* the enhanced data counts toward it */
#define VERBENA_MPA_FRAME_MAX (VERBENA_MPA_HEADER_SIZE + VERBENA_MPA_PRIVATE_MAX)
#define VERBENA_MPA_DEPTH_MAX 0x3fff

/* An MPA Request or Reply. */
struct verbena_mpa {
    bool reply;
    bool markers; /* the sender wants to receive markers */
    bool crc;
    bool rejected;
    bool enhanced; /* revision 2: the next six fields are there */
    bool peer_to_peer;
    bool rtr_send;
    bool rtr_write;
    bool rtr_read;
    uint16_t ird;
    uint16_t ord;
    uint8_t revision;
    uint16_t private_length; /* without the enhanced data */
    const uint8_t *private_data;
    size_t size; /* set by the parser: the whole frame's, as far as it is known */
};

/*
 * Parses the start of a stream. Returns VERBENA_CUT until `size` bytes are at hand, VERBENA_UNKNOWN
 * as soon as the bytes differ from both keys, and VERBENA_MALFORMED for an impossible length.
 */
int verbena_mpa_parse(struct verbena_mpa *frame, const void *bytes, size_t count);

/* Writes at most VERBENA_MPA_FRAME_MAX bytes. Returns 0 if the private data does not fit. */
size_t verbena_mpa_build(void *out, const struct verbena_mpa *frame);

enum verbena_rdmap_opcode {
    VERBENA_RDMAP_WRITE = 0x0,
    VERBENA_RDMAP_READ_REQUEST = 0x1,
    VERBENA_RDMAP_READ_RESPONSE = 0x2,
    VERBENA_RDMAP_SEND = 0x3,
    VERBENA_RDMAP_SEND_INV = 0x4,
    VERBENA_RDMAP_SEND_SE = 0x5,
    VERBENA_RDMAP_SEND_SE_INV = 0x6,
    VERBENA_RDMAP_TERMINATE = 0x7,
    VERBENA_RDMAP_IMMEDIATE = 0x8,
    VERBENA_RDMAP_IMMEDIATE_SE = 0x9,
    VERBENA_RDMAP_ATOMIC_REQUEST = 0xa,
    VERBENA_RDMAP_ATOMIC_RESPONSE = 0xb,
};

enum verbena_ddp_queue {
    VERBENA_DDP_QUEUE_SEND = 0,
    VERBENA_DDP_QUEUE_REQUEST = 1, /* Read and atomic requests */
    VERBENA_DDP_QUEUE_TERMINATE = 2,
    VERBENA_DDP_QUEUE_ATOMIC_RESPONSE = 3,
};

enum verbena_rdmap_atomic {
    VERBENA_RDMAP_FETCH_ADD = 0,
    VERBENA_RDMAP_COMPARE_SWAP = 2,
};

struct verbena_rdmap_operation {
    const char *name; /* "READ_REQUEST"; NULL for a reserved opcode */
    bool tagged;
    uint8_t queue;         /* enum verbena_ddp_queue, if untagged */
    uint8_t header_length; /* of the DDP header and the fixed RDMAP header */
};

extern const struct verbena_rdmap_operation verbena_rdmap_operations[16];

/* A Terminate's layer (4 bits), error type (4) and error code (8). */
enum verbena_terminate_error {
    VERBENA_TERM_RDMAP_CATASTROPHIC = 0x0000,
    VERBENA_TERM_RDMAP_INVALID_STAG = 0x0100,
    VERBENA_TERM_RDMAP_BOUNDS = 0x0101,
    VERBENA_TERM_RDMAP_ACCESS = 0x0102,
    VERBENA_TERM_RDMAP_STAG_STREAM = 0x0103,
    VERBENA_TERM_RDMAP_OFFSET_WRAP = 0x0104,
    VERBENA_TERM_RDMAP_CANNOT_INVALIDATE = 0x0109,
    VERBENA_TERM_RDMAP_PROTECTION = 0x01ff,
    VERBENA_TERM_RDMAP_VERSION = 0x0205,
    VERBENA_TERM_RDMAP_OPCODE = 0x0206,
    VERBENA_TERM_RDMAP_STREAM_FAILED = 0x0207,
    VERBENA_TERM_RDMAP_ALL_FAILED = 0x0208,
    VERBENA_TERM_RDMAP_OPERATION_CANNOT_INVALIDATE = 0x0209,
    VERBENA_TERM_RDMAP_OPERATION = 0x02ff,
    VERBENA_TERM_DDP_CATASTROPHIC = 0x1000,
    VERBENA_TERM_DDP_INVALID_STAG = 0x1100,
    VERBENA_TERM_DDP_BOUNDS = 0x1101,
    VERBENA_TERM_DDP_STAG_STREAM = 0x1102,
    VERBENA_TERM_DDP_OFFSET_WRAP = 0x1103,
    VERBENA_TERM_DDP_TAGGED_VERSION = 0x1104,
    VERBENA_TERM_DDP_INVALID_QUEUE = 0x1201,
    VERBENA_TERM_DDP_NO_BUFFER = 0x1202,
    VERBENA_TERM_DDP_MSN_RANGE = 0x1203,
    VERBENA_TERM_DDP_INVALID_OFFSET = 0x1204,
    VERBENA_TERM_DDP_TOO_LONG = 0x1205,
    VERBENA_TERM_DDP_UNTAGGED_VERSION = 0x1206,
    VERBENA_TERM_MPA_CONNECTION_LOST = 0x2001,
    VERBENA_TERM_MPA_CRC = 0x2002,
    VERBENA_TERM_MPA_MARKER = 0x2003,
    VERBENA_TERM_MPA_INVALID_FRAME = 0x2004,
    VERBENA_TERM_MPA_CATASTROPHIC = 0x2005,
    VERBENA_TERM_MPA_INSUFFICIENT_IRD = 0x2006,
    VERBENA_TERM_MPA_NO_MATCHING_RTR = 0x2007,
};

/* "DDP: invalid STag" and so on. A value that means nothing as it stands is tried with the layer
 * and the type swapped, as Linux's siw sends them. */
const char *verbena_terminate_name(uint16_t error);

#define VERBENA_DDP_TAGGED_SIZE 14
#define VERBENA_DDP_UNTAGGED_SIZE 18
#define VERBENA_RDMAP_READ_SIZE 28
#define VERBENA_DDP_HEADERS_MAX 70 /* an Atomic Request, or a Terminate that quotes all it can */

/* One DDP segment with its RDMAP header. The fields that it lacks are zero. */
struct verbena_ddp {
    uint8_t opcode; /* enum verbena_rdmap_opcode */
    bool last;
    bool tagged;           /* the builder takes it from the opcode */
    uint8_t ddp_version;   /* the builder writes 1 */
    uint8_t rdmap_version; /* the builder writes 1 */
    uint8_t header_length; /* set by the parser: the bytes of whole headers that it read */

    uint32_t stag;   /* tagged: the buffer's. Untagged: the STag to invalidate. */
    uint64_t offset; /* tagged: the tagged offset. Untagged: the 32-bit message offset. */
    uint32_t queue;  /* untagged; the builder takes it from the opcode */
    uint32_t msn;    /* untagged */

    struct {
        uint32_t sink_stag;
        uint64_t sink_offset;
        uint32_t size;
        uint32_t source_stag;
        uint64_t source_offset;
    } read;

    struct {
        uint8_t operation;   /* enum verbena_rdmap_atomic */
        uint32_t request_id; /* in the response too */
        uint32_t stag;
        uint64_t offset;
        uint64_t swap_add;
        uint64_t swap_add_mask;
        uint64_t compare;
        uint64_t compare_mask;
        uint64_t original; /* the response */
    } atomic;

    uint64_t immediate;

    struct {
        uint16_t error; /* enum verbena_terminate_error */
        bool has_segment_length;
        uint16_t segment_length;
        const uint8_t *ddp_header;   /* the offending one, 14 or 18 bytes by its T bit; or NULL */
        const uint8_t *rdmap_header; /* the offending Read Request's 28 bytes; or NULL */
    } terminate;

    const uint8_t *payload; /* what follows the headers */
    uint32_t payload_length;
    uint32_t payload_captured;
};

/*
 * Parses a ULPDU of `length` bytes, of which `captured` are at hand. Returns VERBENA_MALFORMED if
 * its headers do not fit in `length`, VERBENA_CUT if bytes are missing (`payload` is set once the
 * headers are whole), or VERBENA_UNKNOWN for a reserved opcode. It leaves the versions, the queue
 * and the T bit for verbena_ddp_check.
 */
int verbena_ddp_parse(struct verbena_ddp *segment, const void *bytes, size_t captured,
                      size_t length);

/* Returns 0, or the enum verbena_terminate_error for a wrong version, opcode, T bit or queue. */
uint16_t verbena_ddp_check(const struct verbena_ddp *segment);

/* Writes the DDP and RDMAP headers, at most VERBENA_DDP_HEADERS_MAX bytes, but no payload. */
size_t verbena_ddp_build(void *out, const struct verbena_ddp *segment);

/*
 * An FPDU is a 16-bit length, the ULPDU, a pad and a CRC. To send one:
 *
 *     size = verbena_fpdu_begin(head, &segment);
 *     crc = verbena_crc32c(verbena_crc32c(0, head, size), payload, segment.payload_length);
 *     verbena_fpdu_finish(tail, size + segment.payload_length, &crc);
 */
#define VERBENA_FPDU_HEAD_MAX (2 + VERBENA_DDP_HEADERS_MAX)
#define VERBENA_FPDU_TAIL_MAX 7
#define VERBENA_FPDU_MAX 65544        /* without markers */
#define VERBENA_FPDU_MARKED_MAX 66064 /* with them */
#define VERBENA_MARKER_INTERVAL 512

/* CRC32C, to be started with 0 and extended piece by piece. It is sent low byte first. */
uint32_t verbena_crc32c(uint32_t crc, const void *bytes, size_t count);

/* The size of an FPDU without markers. */
static inline size_t verbena_fpdu_size(size_t ulpdu_length)
{
    return ((2 + ulpdu_length + 3) & ~(size_t)3) + 4;
}

/* Writes the length field, from `payload_length`, and the headers. Returns 0 if it is too long. */
size_t verbena_fpdu_begin(void *out, const struct verbena_ddp *segment);

/* Writes the pad and the CRC after `count` bytes whose CRC is *crc; zeros if `crc` is NULL. */
size_t verbena_fpdu_finish(void *out, size_t count, const uint32_t *crc);

struct verbena_fpdu {
    size_t size;          /* in the stream, markers included, as far as it is known */
    const uint8_t *ulpdu; /* NULL until the length field is at hand */
    uint16_t ulpdu_length;
    uint16_t ulpdu_captured;
    uint32_t crc;          /* as the stream has it */
    uint32_t expected_crc; /* if it was checked */
    enum verbena_check check;
};

/* Parses the FPDU at the start of `bytes`. Returns VERBENA_CUT until `size` bytes are at hand. */
int verbena_fpdu_parse(struct verbena_fpdu *fpdu, const void *bytes, size_t count, bool check_crc);

/*
 * The same in a stream with markers, where `position` counts from the end of the Request or Reply.
 * The FPDU is copied without its markers to `scratch`, which holds VERBENA_FPDU_MAX bytes and may
 * be `bytes` itself once the FPDU is whole. With a NULL `scratch`, `ulpdu` stays NULL and nothing
 * is copied. Returns VERBENA_MALFORMED if a marker does not point to the FPDU's start.
 */
int verbena_fpdu_parse_marked(struct verbena_fpdu *fpdu, const void *bytes, size_t count,
                              bool check_crc, uint32_t position, void *scratch);

/* The size that an FPDU of `size` bytes has with its markers. */
size_t verbena_fpdu_marked_size(size_t size, uint32_t position);

/* Copies a whole FPDU to `out`, elsewhere, adding markers and writing the CRC (or zeros) anew. */
size_t verbena_fpdu_mark(void *out, const void *fpdu, size_t size, uint32_t position, bool crc);

VERBENA_END_DECLS
