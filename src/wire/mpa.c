/* MPA: the Request and the Reply, and FPDUs with their CRC and markers. */
#include <isa-l/crc.h>
#include <limits.h>
#include <verbena/wire/iwarp.h>

#include "wire/bytes.h"

enum {
    KEY_SIZE = 16,
    MARKER_SIZE = 4,
    CRC_SIZE = 4,
    BETWEEN_MARKERS = VERBENA_MARKER_INTERVAL - MARKER_SIZE,
};

static const char request_key[] = "MPA ID Req Frame";
static const char reply_key[] = "MPA ID Rep Frame";

static void read_enhanced(struct verbena_mpa *frame, const uint8_t *at)
{
    frame->peer_to_peer = at[0] >> 7;
    frame->rtr_send = at[0] >> 6 & 1;
    frame->ird = wire_get16(at) & VERBENA_MPA_DEPTH_MAX;
    frame->rtr_write = at[2] >> 7;
    frame->rtr_read = at[2] >> 6 & 1;
    frame->ord = wire_get16(at + 2) & VERBENA_MPA_DEPTH_MAX;
}

int verbena_mpa_parse(struct verbena_mpa *frame, const void *bytes, size_t count)
{
    struct wire_cursor cursor = wire_cursor(bytes, count);
    size_t key = wire_min(count, KEY_SIZE);

    *frame = (struct verbena_mpa){.size = VERBENA_MPA_HEADER_SIZE};
    frame->reply = key && memcmp(bytes, request_key, key) != 0;
    if (frame->reply && memcmp(bytes, reply_key, key) != 0)
        return VERBENA_UNKNOWN;

    const uint8_t *at = wire_take(&cursor, VERBENA_MPA_HEADER_SIZE);

    if (!at)
        return VERBENA_CUT;
    frame->markers = at[16] >> 7;
    frame->crc = at[16] >> 6 & 1;
    frame->rejected = at[16] >> 5 & 1;
    frame->revision = at[17];
    frame->enhanced = frame->revision >= 2 && (at[16] >> 4 & 1);

    size_t length = wire_get16(at + 18), enhanced = frame->enhanced * VERBENA_MPA_ENHANCED_SIZE;

    if (length > VERBENA_MPA_PRIVATE_MAX || length < enhanced)
        return VERBENA_MALFORMED;
    frame->size += length;
    if (!(at = wire_take(&cursor, enhanced)))
        return VERBENA_CUT;
    if (enhanced)
        read_enhanced(frame, at);
    if (!(frame->private_data = wire_take(&cursor, length - enhanced)))
        return VERBENA_CUT;
    frame->private_length = (uint16_t)(length - enhanced);
    return VERBENA_OK;
}

size_t verbena_mpa_build(void *out, const struct verbena_mpa *frame)
{
    size_t length = frame->private_length + frame->enhanced * VERBENA_MPA_ENHANCED_SIZE;

    if (length > VERBENA_MPA_PRIVATE_MAX)
        return 0;

    uint8_t *at = wire_put_bytes(out, frame->reply ? reply_key : request_key, KEY_SIZE);

    *at++ = frame->markers << 7 | frame->crc << 6 | frame->rejected << 5 | frame->enhanced << 4;
    *at++ = frame->revision;
    at = wire_put16(at, (uint16_t)length);
    if (frame->enhanced) {
        at = wire_put16(at, frame->peer_to_peer << 15 | frame->rtr_send << 14 |
                                (frame->ird & VERBENA_MPA_DEPTH_MAX));
        at = wire_put16(at, frame->rtr_write << 15 | frame->rtr_read << 14 |
                                (frame->ord & VERBENA_MPA_DEPTH_MAX));
    }
    wire_put_bytes(at, frame->private_data, frame->private_length);
    return VERBENA_MPA_HEADER_SIZE + length;
}

uint32_t verbena_crc32c(uint32_t crc, const void *bytes, size_t count)
{
    /* ISA-L only reads the bytes, but takes them without const and counts them in an int. */
    for (uint8_t *at = (uint8_t *)bytes; count;) {
        size_t piece = wire_min(count, INT_MAX);

        crc = ~crc32_iscsi(at, (int)piece, ~crc);
        at += piece;
        count -= piece;
    }
    return crc;
}

size_t verbena_fpdu_begin(void *out, const struct verbena_ddp *segment)
{
    size_t headers = verbena_ddp_build((uint8_t *)out + 2, segment);

    if (!headers || segment->payload_length > UINT16_MAX - headers)
        return 0;
    wire_put16(out, (uint16_t)(headers + segment->payload_length));
    return 2 + headers;
}

size_t verbena_fpdu_finish(void *out, size_t count, const uint32_t *crc)
{
    static const uint8_t zeros[4];
    size_t pad = (0 - count) & 3;

    wire_put32le(wire_put_bytes(out, zeros, pad), crc ? verbena_crc32c(*crc, zeros, pad) : 0);
    return pad + CRC_SIZE;
}

static void read_crc(struct verbena_fpdu *fpdu, const uint8_t *bytes, bool check)
{
    fpdu->crc = wire_get32le(bytes + fpdu->size - CRC_SIZE);
    if (check) {
        fpdu->expected_crc = verbena_crc32c(0, bytes, fpdu->size - CRC_SIZE);
        fpdu->check = fpdu->crc == fpdu->expected_crc ? VERBENA_CHECK_GOOD : VERBENA_CHECK_BAD;
    }
}

int verbena_fpdu_parse(struct verbena_fpdu *fpdu, const void *bytes, size_t count, bool check_crc)
{
    *fpdu = (struct verbena_fpdu){.size = 2};
    if (count < 2)
        return VERBENA_CUT;
    fpdu->ulpdu = (const uint8_t *)bytes + 2;
    fpdu->ulpdu_length = wire_get16(bytes);
    fpdu->ulpdu_captured = (uint16_t)wire_min(count - 2, fpdu->ulpdu_length);
    fpdu->size = verbena_fpdu_size(fpdu->ulpdu_length);
    if (count < fpdu->size)
        return VERBENA_CUT;
    read_crc(fpdu, bytes, check_crc);
    return VERBENA_OK;
}

/* The bytes from `position` to the next marker; 0 if one starts there. */
static size_t to_marker(uint32_t position)
{
    return (0 - position) % VERBENA_MARKER_INTERVAL;
}

size_t verbena_fpdu_marked_size(size_t size, uint32_t position)
{
    size_t first = to_marker(position);

    if (size <= first)
        return size;
    return size + MARKER_SIZE * (1 + (size - first - 1) / BETWEEN_MARKERS);
}

/* A marker holds its distance from the length field. One early stack sent it low byte first. */
static bool markers_agree(const uint8_t *bytes, size_t count, size_t first)
{
    for (size_t at = first; at + MARKER_SIZE <= count; at += VERBENA_MARKER_INTERVAL) {
        uint16_t distance = (uint16_t)(at && !first ? at - MARKER_SIZE : at);

        if ((wire_get16(bytes + at + 2) & ~3U) != distance &&
            wire_get16le(bytes + at + 2) != distance)
            return false;
    }
    return true;
}

static size_t strip_markers(uint8_t *out, const uint8_t *bytes, size_t count, size_t first)
{
    size_t kept = 0;

    for (size_t at = 0, run = first; at < count; at += run + MARKER_SIZE, run = BETWEEN_MARKERS) {
        size_t piece = wire_min(run, count - at);

        memmove(out + kept, bytes + at, piece);
        kept += piece;
    }
    return kept;
}

int verbena_fpdu_parse_marked(struct verbena_fpdu *fpdu, const void *bytes, size_t count,
                              bool check_crc, uint32_t position, void *scratch)
{
    size_t first = to_marker(position), lead = first ? 0 : MARKER_SIZE;

    *fpdu = (struct verbena_fpdu){.size = lead + 2};
    if (position % 4)
        return VERBENA_MALFORMED;
    if (count < fpdu->size)
        return VERBENA_CUT;
    fpdu->ulpdu_length = wire_get16((const uint8_t *)bytes + lead);
    fpdu->size = verbena_fpdu_marked_size(verbena_fpdu_size(fpdu->ulpdu_length), position);
    count = wire_min(count, fpdu->size);
    if (count == fpdu->size)
        read_crc(fpdu, bytes, check_crc);

    bool agree = markers_agree(bytes, count, first);

    if (scratch) {
        size_t kept = strip_markers(scratch, bytes, count, first);

        fpdu->ulpdu = (const uint8_t *)scratch + 2;
        fpdu->ulpdu_captured = (uint16_t)wire_min(kept - 2, fpdu->ulpdu_length);
    }
    if (count < fpdu->size)
        return VERBENA_CUT;
    return agree ? VERBENA_OK : VERBENA_MALFORMED;
}

size_t verbena_fpdu_mark(void *out, const void *fpdu, size_t size, uint32_t position, bool crc)
{
    size_t run = to_marker(position), lead = run ? 0 : MARKER_SIZE, written = 0;
    uint8_t *start = out;

    if (size < verbena_fpdu_size(0))
        return 0;
    for (size_t done = 0; done < size; run = BETWEEN_MARKERS) {
        size_t piece = wire_min(run, size - done);

        memcpy(start + written, (const uint8_t *)fpdu + done, piece);
        written += piece;
        done += piece;
        if (done < size) {
            wire_put32(start + written, written ? (uint16_t)(written - lead) : 0);
            written += MARKER_SIZE;
        }
    }
    wire_put32le(start + written - CRC_SIZE, crc ? verbena_crc32c(0, out, written - CRC_SIZE) : 0);
    return written;
}
