/* DDP segments and the RDMAP headers in them. */
#include <verbena/wire/iwarp.h>

#include "wire/bytes.h"

enum {
    DDP_TAGGED = 0x80,
    DDP_LAST = 0x40,
    VERSION = 1,
    TERMINATE_LENGTH = 0x80,
    TERMINATE_DDP = 0x40,
    TERMINATE_RDMAP = 0x20,
};

#define TAGGED(name) [VERBENA_RDMAP_##name] = {#name, true, 0, VERBENA_DDP_TAGGED_SIZE}
#define UNTAGGED(name, queue, size) \
    [VERBENA_RDMAP_##               \
        name] = {#name, false, VERBENA_DDP_QUEUE_##queue, VERBENA_DDP_UNTAGGED_SIZE + (size)}

const struct verbena_rdmap_operation verbena_rdmap_operations[16] = {
    TAGGED(WRITE),
    UNTAGGED(READ_REQUEST, REQUEST, VERBENA_RDMAP_READ_SIZE),
    TAGGED(READ_RESPONSE),
    UNTAGGED(SEND, SEND, 0),
    UNTAGGED(SEND_INV, SEND, 0),
    UNTAGGED(SEND_SE, SEND, 0),
    UNTAGGED(SEND_SE_INV, SEND, 0),
    UNTAGGED(TERMINATE, TERMINATE, 4),
    UNTAGGED(IMMEDIATE, SEND, 8),
    UNTAGGED(IMMEDIATE_SE, SEND, 8),
    UNTAGGED(ATOMIC_REQUEST, REQUEST, 52),
    UNTAGGED(ATOMIC_RESPONSE, ATOMIC_RESPONSE, 12),
};

static size_t ddp_size(uint8_t control)
{
    return control & DDP_TAGGED ? VERBENA_DDP_TAGGED_SIZE : VERBENA_DDP_UNTAGGED_SIZE;
}

/* On a little-endian host, Linux's siw sends each in the other's place. */
static uint16_t swap_layer_and_type(uint16_t error)
{
    return (uint16_t)((error & 0xf000) >> 4 | (error & 0xf00) << 4 | (error & 0xff));
}

/* The error matters more than the quotation, so one that is short is merely left out. */
static void read_terminate(struct verbena_ddp *segment, const uint8_t *control,
                           struct wire_cursor *cursor)
{
    const uint8_t *length = NULL;
    uint8_t flags = control[2];

    segment->terminate.error = wire_get16(control);
    /* siw's flags are in reverse order too, so they land in reserved bits and give it away. */
    if (flags && flags <= 7) {
        segment->terminate.error = swap_layer_and_type(segment->terminate.error);
        flags = (uint8_t)((flags & 1) << 7 | (flags & 2) << 5 | (flags & 4) << 3);
    }
    if (flags & (TERMINATE_LENGTH | TERMINATE_DDP) && !(length = wire_take(cursor, 2)))
        return;
    segment->terminate.has_segment_length = flags & TERMINATE_LENGTH;
    segment->terminate.segment_length = length ? wire_get16(length) : 0;
    if (flags & TERMINATE_DDP && (!cursor->left || !(segment->terminate.ddp_header =
                                                         wire_take(cursor, ddp_size(*cursor->at)))))
        return;
    if (flags & TERMINATE_RDMAP)
        segment->terminate.rdmap_header = wire_take(cursor, VERBENA_RDMAP_READ_SIZE);
}

static void read_rdmap(struct verbena_ddp *segment, const uint8_t *at, struct wire_cursor *cursor)
{
    switch (segment->opcode) {
    case VERBENA_RDMAP_READ_REQUEST:
        segment->read.sink_stag = wire_get32(at);
        segment->read.sink_offset = wire_get64(at + 4);
        segment->read.size = wire_get32(at + 12);
        segment->read.source_stag = wire_get32(at + 16);
        segment->read.source_offset = wire_get64(at + 20);
        break;
    case VERBENA_RDMAP_TERMINATE:
        read_terminate(segment, at, cursor);
        break;
    case VERBENA_RDMAP_IMMEDIATE:
    case VERBENA_RDMAP_IMMEDIATE_SE:
        segment->immediate = wire_get64(at);
        break;
    case VERBENA_RDMAP_ATOMIC_REQUEST:
        segment->atomic.operation = at[3] & 0xf;
        segment->atomic.request_id = wire_get32(at + 4);
        segment->atomic.stag = wire_get32(at + 8);
        segment->atomic.offset = wire_get64(at + 12);
        segment->atomic.swap_add = wire_get64(at + 20);
        segment->atomic.swap_add_mask = wire_get64(at + 28);
        segment->atomic.compare = wire_get64(at + 36);
        segment->atomic.compare_mask = wire_get64(at + 44);
        break;
    case VERBENA_RDMAP_ATOMIC_RESPONSE:
        segment->atomic.request_id = wire_get32(at);
        segment->atomic.original = wire_get64(at + 4);
        break;
    default:
        break;
    }
}

static void read_ddp(struct verbena_ddp *segment, const uint8_t *at)
{
    segment->stag = wire_get32(at + 2);
    if (segment->tagged) {
        segment->offset = wire_get64(at + 6);
    } else {
        segment->queue = wire_get32(at + 6);
        segment->msn = wire_get32(at + 10);
        segment->offset = wire_get32(at + 14);
    }
}

int verbena_ddp_parse(struct verbena_ddp *segment, const void *bytes, size_t captured,
                      size_t length)
{
    struct wire_cursor cursor = wire_cursor(bytes, wire_min(captured, length));
    const uint8_t *start = bytes, *at;

    WIRE_CLEAR(segment);
    if (cursor.left < 2)
        return length < 2 ? VERBENA_MALFORMED : VERBENA_CUT;
    segment->tagged = start[0] & DDP_TAGGED;
    segment->last = start[0] & DDP_LAST;
    segment->ddp_version = start[0] & 3;
    segment->rdmap_version = start[1] >> 6;
    segment->opcode = start[1] & 0xf;

    const struct verbena_rdmap_operation *operation = &verbena_rdmap_operations[segment->opcode];
    size_t ddp = ddp_size(start[0]);
    bool fitting = operation->name && operation->tagged == segment->tagged;
    size_t fixed = fitting ? operation->header_length : ddp;
    int too_short = length < fixed ? VERBENA_MALFORMED : VERBENA_CUT;

    if (length >= fixed)
        segment->payload_length = (uint32_t)(length - fixed);
    if (!wire_take(&cursor, ddp))
        return too_short;
    read_ddp(segment, start);
    segment->header_length = (uint8_t)ddp;
    if (!(at = wire_take(&cursor, fixed - ddp)))
        return too_short;
    if (fixed > ddp)
        read_rdmap(segment, at, &cursor);
    segment->header_length = (uint8_t)(cursor.at - start);
    segment->payload = cursor.at;
    segment->payload_length = (uint32_t)(length - segment->header_length);
    segment->payload_captured = (uint32_t)cursor.left;
    if (captured < length)
        return VERBENA_CUT;
    return operation->name ? VERBENA_OK : VERBENA_UNKNOWN;
}

uint16_t verbena_ddp_check(const struct verbena_ddp *segment)
{
    const struct verbena_rdmap_operation *operation =
        &verbena_rdmap_operations[segment->opcode & 0xf];

    if (segment->ddp_version != VERSION)
        return segment->tagged ? VERBENA_TERM_DDP_TAGGED_VERSION
                               : VERBENA_TERM_DDP_UNTAGGED_VERSION;
    if (segment->queue > VERBENA_DDP_QUEUE_ATOMIC_RESPONSE)
        return VERBENA_TERM_DDP_INVALID_QUEUE;
    if (segment->rdmap_version != VERSION)
        return VERBENA_TERM_RDMAP_VERSION;
    if (!operation->name || operation->tagged != segment->tagged ||
        operation->queue != segment->queue)
        return VERBENA_TERM_RDMAP_OPCODE;
    return 0;
}

static uint8_t *write_terminate(uint8_t *at, const struct verbena_ddp *segment)
{
    const uint8_t *ddp = segment->terminate.ddp_header, *rdmap = segment->terminate.rdmap_header;
    unsigned flags = (segment->terminate.has_segment_length ? TERMINATE_LENGTH : 0) |
                     (ddp ? TERMINATE_DDP : 0) | (rdmap ? TERMINATE_RDMAP : 0);

    at = wire_put32(at, (uint32_t)segment->terminate.error << 16 | flags << 8);
    if (flags & (TERMINATE_LENGTH | TERMINATE_DDP))
        at = wire_put16(at, segment->terminate.segment_length);
    if (ddp)
        at = wire_put_bytes(at, ddp, ddp_size(*ddp));
    return rdmap ? wire_put_bytes(at, rdmap, VERBENA_RDMAP_READ_SIZE) : at;
}

static uint8_t *write_rdmap(uint8_t *at, const struct verbena_ddp *segment)
{
    switch (segment->opcode) {
    case VERBENA_RDMAP_READ_REQUEST:
        at = wire_put64(wire_put32(at, segment->read.sink_stag), segment->read.sink_offset);
        at = wire_put32(at, segment->read.size);
        return wire_put64(wire_put32(at, segment->read.source_stag), segment->read.source_offset);
    case VERBENA_RDMAP_TERMINATE:
        return write_terminate(at, segment);
    case VERBENA_RDMAP_IMMEDIATE:
    case VERBENA_RDMAP_IMMEDIATE_SE:
        return wire_put64(at, segment->immediate);
    case VERBENA_RDMAP_ATOMIC_REQUEST:
        at =
            wire_put32(wire_put32(at, segment->atomic.operation & 0xf), segment->atomic.request_id);
        at = wire_put64(wire_put32(at, segment->atomic.stag), segment->atomic.offset);
        at = wire_put64(wire_put64(at, segment->atomic.swap_add), segment->atomic.swap_add_mask);
        return wire_put64(wire_put64(at, segment->atomic.compare), segment->atomic.compare_mask);
    case VERBENA_RDMAP_ATOMIC_RESPONSE:
        return wire_put64(wire_put32(at, segment->atomic.request_id), segment->atomic.original);
    default:
        return at;
    }
}

size_t verbena_ddp_build(void *out, const struct verbena_ddp *segment)
{
    unsigned opcode = segment->opcode & 0xf;
    const struct verbena_rdmap_operation *operation = &verbena_rdmap_operations[opcode];
    uint8_t *at = out;

    *at++ = (operation->tagged ? DDP_TAGGED : 0) | (segment->last ? DDP_LAST : 0) | VERSION;
    *at++ = VERSION << 6 | opcode;
    at = wire_put32(at, segment->stag);
    if (operation->tagged) {
        at = wire_put64(at, segment->offset);
    } else {
        at = wire_put32(wire_put32(at, operation->queue), segment->msn);
        at = write_rdmap(wire_put32(at, (uint32_t)segment->offset), segment);
    }
    return (size_t)(at - (uint8_t *)out);
}

const char *verbena_terminate_name(uint16_t error)
{
    static const struct {
        uint16_t error;
        const char *name;
    } names[] = {
        {VERBENA_TERM_RDMAP_INVALID_STAG, "RDMAP: invalid STag"},
        {VERBENA_TERM_RDMAP_BOUNDS, "RDMAP: base or bounds violation"},
        {VERBENA_TERM_RDMAP_ACCESS, "RDMAP: access rights violation"},
        {VERBENA_TERM_RDMAP_STAG_STREAM, "RDMAP: STag not associated with the stream"},
        {VERBENA_TERM_RDMAP_OFFSET_WRAP, "RDMAP: tagged offset wraps"},
        {VERBENA_TERM_RDMAP_CANNOT_INVALIDATE, "RDMAP: STag cannot be invalidated"},
        {VERBENA_TERM_RDMAP_PROTECTION, "RDMAP: remote protection error"},
        {VERBENA_TERM_RDMAP_VERSION, "RDMAP: invalid version"},
        {VERBENA_TERM_RDMAP_OPCODE, "RDMAP: unexpected opcode"},
        {VERBENA_TERM_RDMAP_STREAM_FAILED, "RDMAP: catastrophic error in this stream"},
        {VERBENA_TERM_RDMAP_ALL_FAILED, "RDMAP: global catastrophic error"},
        {VERBENA_TERM_RDMAP_OPERATION_CANNOT_INVALIDATE, "RDMAP: STag cannot be invalidated"},
        {VERBENA_TERM_RDMAP_OPERATION, "RDMAP: remote operation error"},
        {VERBENA_TERM_DDP_INVALID_STAG, "DDP: invalid STag"},
        {VERBENA_TERM_DDP_BOUNDS, "DDP: base or bounds violation"},
        {VERBENA_TERM_DDP_STAG_STREAM, "DDP: STag not associated with the stream"},
        {VERBENA_TERM_DDP_OFFSET_WRAP, "DDP: tagged offset wraps"},
        {VERBENA_TERM_DDP_TAGGED_VERSION, "DDP: invalid version"},
        {VERBENA_TERM_DDP_INVALID_QUEUE, "DDP: invalid queue number"},
        {VERBENA_TERM_DDP_NO_BUFFER, "DDP: no receive buffer available"},
        {VERBENA_TERM_DDP_MSN_RANGE, "DDP: MSN out of range"},
        {VERBENA_TERM_DDP_INVALID_OFFSET, "DDP: invalid message offset"},
        {VERBENA_TERM_DDP_TOO_LONG, "DDP: message too long for the buffer"},
        {VERBENA_TERM_DDP_UNTAGGED_VERSION, "DDP: invalid version"},
        {VERBENA_TERM_MPA_CONNECTION_LOST, "MPA: TCP connection lost"},
        {VERBENA_TERM_MPA_CRC, "MPA: CRC error"},
        {VERBENA_TERM_MPA_MARKER, "MPA: marker and length disagree"},
        {VERBENA_TERM_MPA_INVALID_FRAME, "MPA: invalid Request or Reply"},
        {VERBENA_TERM_MPA_CATASTROPHIC, "MPA: local catastrophic error"},
        {VERBENA_TERM_MPA_INSUFFICIENT_IRD, "MPA: insufficient IRD resources"},
        {VERBENA_TERM_MPA_NO_MATCHING_RTR, "MPA: no matching RTR option"},
    };

    uint16_t swapped = swap_layer_and_type(error);
    const char *name = "unknown error";

    /* The catastrophic error types have no codes. */
    if ((error & 0xff00) == VERBENA_TERM_RDMAP_CATASTROPHIC)
        return "RDMAP: local catastrophic error";
    if ((error & 0xff00) == VERBENA_TERM_DDP_CATASTROPHIC)
        name = "DDP: local catastrophic error";
    for (size_t i = 0; i < WIRE_COUNT(names); i++) {
        if (names[i].error == error)
            return names[i].name;
        /* Where siw quotes no header, it sets no flag for the parser to go by. */
        if (names[i].error == swapped && error != VERBENA_TERM_DDP_CATASTROPHIC)
            name = names[i].name;
    }
    return name;
}
