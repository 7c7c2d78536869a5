#include "inspect/decode/framer.h"

#include "wire/bytes.h"

enum {
    KEY_SIZE = 16,
    MARKER_SIZE = 4,
    CRC_SIZE = 4,
    HEAD_SIZE = 2 + VERBENA_DDP_UNTAGGED_SIZE + MARKER_SIZE,
    SHED_KEEPS = 128, /* room for any DDP and RDMAP header */
    NO_MARKERS = -1,
    /* Bounds on the work that bytes which only look like FPDUs can cause. */
    CANDIDATES_MAX = 256,
    SEARCH_WINDOW = 2 * VERBENA_FPDU_MARKED_MAX,
};

/* One way to read the bytes at some place as an FPDU. */
struct reading {
    int position; /* relative to the markers, or NO_MARKERS */
    int status;
    struct verbena_fpdu fpdu;
};

enum verdict {
    NO,
    UNDECIDED, /* until more bytes come */
    YES,
};

static void read_fpdu(struct reading *reading, const uint8_t *bytes, size_t count, int position,
                      bool crc, uint8_t *scratch)
{
    reading->position = position;
    if (position == NO_MARKERS)
        reading->status = verbena_fpdu_parse(&reading->fpdu, bytes, count, crc);
    else
        reading->status = verbena_fpdu_parse_marked(&reading->fpdu, bytes, count, crc,
                                                    (uint32_t)position, scratch);
}

static int position_at(const struct inspect_framer *framer, size_t offset)
{
    if (framer->markers != INSPECT_ON)
        return NO_MARKERS;
    return (int)((framer->position + offset) % VERBENA_MARKER_INTERVAL);
}

static int position_after(const struct reading *reading)
{
    if (reading->position == NO_MARKERS)
        return NO_MARKERS;
    return (int)((reading->position + reading->fpdu.size) % VERBENA_MARKER_INTERVAL);
}

/* Whether the FPDU starts with headers that a correct peer could have sent. */
static enum verdict head_is_sound(const uint8_t *bytes, size_t count, int position)
{
    uint8_t scratch[HEAD_SIZE];
    struct verbena_ddp segment;
    struct reading head;

    read_fpdu(&head, bytes, UTIL_MIN(count, HEAD_SIZE), position, false, scratch);
    if (head.status == VERBENA_MALFORMED)
        return NO;
    if (!head.fpdu.ulpdu)
        return UNDECIDED;
    if (verbena_ddp_parse(&segment, head.fpdu.ulpdu, head.fpdu.ulpdu_captured,
                          head.fpdu.ulpdu_length) == VERBENA_MALFORMED)
        return NO;
    if (!segment.header_length)
        return UNDECIDED;

    bool reserved = head.fpdu.ulpdu[0] & 0x3c || head.fpdu.ulpdu[1] & 0x30;
    bool bare = segment.queue == VERBENA_DDP_QUEUE_REQUEST ||
                segment.queue == VERBENA_DDP_QUEUE_ATOMIC_RESPONSE;

    return reserved || verbena_ddp_check(&segment) || (bare && segment.payload_length) ? NO : YES;
}

static void deliver(struct inspect_framer *framer, const uint8_t *bytes, size_t count,
                    const struct inspect_stamp *stamp)
{
    static uint8_t scratch[VERBENA_FPDU_MAX];
    struct verbena_ddp segment;
    struct reading reading;

    read_fpdu(&reading, bytes, count, position_at(framer, 0), framer->crc != INSPECT_OFF, scratch);
    if (framer->crc == INSPECT_UNSETTLED && reading.fpdu.check == VERBENA_CHECK_GOOD)
        framer->crc = INSPECT_ON;
    if (framer->crc == INSPECT_UNSETTLED)
        reading.fpdu.check = VERBENA_CHECK_UNKNOWN;
    if (reading.fpdu.ulpdu_captured < 2 && reading.status == VERBENA_CUT)
        return;

    int status = verbena_ddp_parse(&segment, reading.fpdu.ulpdu, reading.fpdu.ulpdu_captured,
                                   reading.fpdu.ulpdu_length);

    framer->found(framer, &(struct inspect_framed){.stamp = *stamp,
                                                   .fpdu = &reading.fpdu,
                                                   .segment = &segment,
                                                   .status = status ? status : reading.status});
}

/* After an FPDU, whose size has been added to the position or will be. */
static void count_fpdu(struct inspect_framer *framer)
{
    framer->fpdus++;
    framer->position -= framer->slips ? CRC_SIZE : 0;
}

/* Whether the word could be an FPDU's first marker, `distance` bytes in.  */
static bool is_marker(const uint8_t *word, uint32_t distance)
{
    return !wire_get16(word) &&
           (wire_get16(word + 2) == distance || wire_get16le(word + 2) == distance);
}

static bool first_marker_is_wrong(const struct inspect_framer *framer, uint32_t position)
{
    uint32_t at = (0 - position) % VERBENA_MARKER_INTERVAL;

    return at + MARKER_SIZE <= framer->count && !is_marker(framer->pending + at, at);
}

/* One stack's markers, when there is no CRC, come four bytes later with every FPDU. */
static void detect_slip(struct inspect_framer *framer)
{
    uint32_t slipped = framer->position - framer->fpdus * CRC_SIZE;
    uint32_t at = (0 - framer->position) % VERBENA_MARKER_INTERVAL;

    if (framer->count >= 2 && at < verbena_fpdu_size(wire_get16(framer->pending)) &&
        first_marker_is_wrong(framer, framer->position) &&
        !first_marker_is_wrong(framer, slipped)) {
        framer->position = slipped;
        framer->slips = true;
    }
}

static bool is_boundary(const struct inspect_framer *framer, size_t offset)
{
    for (uint32_t i = 0; i < framer->piece_count; i++)
        if (framer->pieces[i].end == offset)
            return true;
    return offset == 0 && !framer->mid_segment;
}

/* Whether `count` more FPDUs follow from `offset`, with zeros in the CRC fields between them. */
static enum verdict is_followed(const struct inspect_framer *framer, size_t offset, int position,
                                unsigned count)
{
    for (struct reading next;; offset += next.fpdu.size) {
        enum verdict head =
            head_is_sound(framer->pending + offset, framer->count - offset, position);

        if (head != YES || !--count)
            return head;
        read_fpdu(&next, framer->pending + offset, framer->count - offset, position, false, NULL);
        if (next.status || next.fpdu.crc)
            return next.status == VERBENA_CUT ? UNDECIDED : NO;
        position = position_after(&next);
    }
}

/* Without a CRC the field is zero, as a rule. That is weak proof, so the surroundings must help. */
static enum verdict judge_without_crc(const struct inspect_framer *framer,
                                      const struct reading *reading, size_t offset)
{
    size_t end = offset + reading->fpdu.size;
    unsigned signs = framer->is_iwarp + (reading->fpdu.crc == 0) + is_boundary(framer, offset) +
                     is_boundary(framer, end);

    if (signs >= 3)
        return YES;
    if (signs < 2 && reading->fpdu.crc)
        return NO;
    return is_followed(framer, end, position_after(reading), signs == 2 ? 1 : 3);
}

static enum verdict judge(const struct inspect_framer *framer, size_t offset, int position)
{
    const uint8_t *bytes = framer->pending + offset;
    enum verdict head = head_is_sound(bytes, framer->count - offset, position);
    struct reading reading;

    if (head != YES)
        return head;
    read_fpdu(&reading, bytes, framer->count - offset, position, true, NULL);
    if (reading.status)
        return reading.status == VERBENA_CUT ? UNDECIDED : NO;
    /* A reading with markers that has met none says nothing about where they are. */
    if (position != position_at(framer, offset) && position > 0 &&
        reading.fpdu.size == verbena_fpdu_size(reading.fpdu.ulpdu_length))
        return NO;
    if (reading.fpdu.check == VERBENA_CHECK_GOOD)
        return YES;
    /* A marker of zero looks just like the unused CRC field of the FPDU before. */
    if (framer->crc == INSPECT_ON || (position == 0 && position_at(framer, offset) != 0))
        return NO;
    return judge_without_crc(framer, &reading, offset);
}

/* Tries each place where a marker could stand, since it would hold its own distance. */
static enum verdict find_markers(struct inspect_framer *framer, size_t offset)
{
    enum verdict best = NO;

    /* From the far end, since a header's small numbers are the likeliest to look like one. */
    for (uint32_t at = VERBENA_MARKER_INTERVAL; at;) {
        at -= MARKER_SIZE;
        if (offset + at + MARKER_SIZE > framer->count ||
            !is_marker(framer->pending + offset + at, at))
            continue;

        uint32_t position = (VERBENA_MARKER_INTERVAL - at) % VERBENA_MARKER_INTERVAL;
        enum verdict verdict = judge(framer, offset, (int)position);

        if (verdict == YES) {
            framer->markers = INSPECT_ON;
            framer->position = position - (uint32_t)offset;
            framer->fpdus = 0;
            return YES;
        }
        best = UTIL_MAX(best, verdict);
    }
    return best;
}

static enum verdict judge_any_way(struct inspect_framer *framer, size_t offset)
{
    bool lost = framer->markers == INSPECT_UNSETTLED || framer->slips;
    enum verdict marked = lost ? find_markers(framer, offset) : NO;

    if (marked == YES)
        return YES;

    enum verdict verdict = judge(framer, offset, position_at(framer, offset));

    return UTIL_MAX(verdict, marked);
}

/* DDP and RDMAP version 1, and reserved bits clear. */
static bool has_controls(const uint8_t *fpdu)
{
    return (fpdu[2] & 0x3f) == 1 && (fpdu[3] & 0xf0) == 0x40;
}

static void consume(struct inspect_framer *framer, uint32_t count)
{
    uint32_t kept = 0;

    if (!count)
        return;
    framer->mid_segment = !is_boundary(framer, count);
    framer->position += count;
    framer->count -= count;
    memmove(framer->pending, framer->pending + count, framer->count);
    for (uint32_t i = 0; i < framer->piece_count; i++) {
        if (framer->pieces[i].end > count) {
            framer->pieces[kept] = framer->pieces[i];
            framer->pieces[kept++].end -= count;
        }
    }
    framer->piece_count = kept;
}

/* Drops bytes up to a proven FPDU and returns true, or drops those that cannot start one. */
static bool search(struct inspect_framer *framer)
{
    const uint32_t tail = 2 * MARKER_SIZE;
    uint32_t keep_from = framer->count - UTIL_MIN(framer->count, tail), candidates = 0;

    for (uint32_t offset = 0; offset + tail <= framer->count; offset++) {
        const uint8_t *at = framer->pending + offset;

        if (!has_controls(at) &&
            !(has_controls(at + MARKER_SIZE) && framer->markers != INSPECT_OFF && !wire_get32(at)))
            continue;

        enum verdict verdict = judge_any_way(framer, offset);

        if (verdict == YES) {
            consume(framer, offset);
            framer->state = INSPECT_FRAMED;
            return true;
        }
        if (verdict == UNDECIDED && framer->count - offset <= SEARCH_WINDOW)
            keep_from = UTIL_MIN(keep_from, offset);
        if (++candidates == CANDIDATES_MAX)
            break;
    }
    consume(framer, keep_from);
    return false;
}

/* The frame that brought the byte before `end`. */
static const struct inspect_stamp *stamp_at(const struct inspect_framer *framer, size_t end)
{
    uint32_t i = 0;

    while (i + 1 < framer->piece_count && framer->pieces[i].end < end)
        i++;
    return &framer->pieces[i].stamp;
}

static void lose_framing(struct inspect_framer *framer)
{
    framer->state = INSPECT_SEARCHING;
    framer->certain = false;
    if (framer->unmarked && framer->markers == INSPECT_OFF)
        framer->markers = INSPECT_UNSETTLED;
    framer->unmarked = 0;
}

/* Each of these reads one thing from the pending bytes, and returns false if it needs more. */

static bool step_greeting(struct inspect_framer *framer)
{
    struct verbena_mpa mpa;
    int status = verbena_mpa_parse(&mpa, framer->pending, framer->count);

    if (status == VERBENA_CUT)
        return false;
    if (status == VERBENA_UNKNOWN) {
        lose_framing(framer);
        return true;
    }
    framer->found(framer, &(struct inspect_framed){
                              .stamp = *stamp_at(framer, mpa.size), .mpa = &mpa, .status = status});
    consume(framer, (uint32_t)mpa.size);
    framer->greeted = true;
    framer->certain = !status;
    framer->state = status ? INSPECT_SEARCHING : INSPECT_FRAMED;
    framer->position = 0;
    return true;
}

static bool step_framed(struct inspect_framer *framer)
{
    bool plain_is_proven = false;
    struct reading reading;

    if (framer->markers == INSPECT_UNSETTLED) {
        enum verdict marked = find_markers(framer, 0);

        plain_is_proven = marked != YES && judge(framer, 0, NO_MARKERS) == YES;
        if (marked == UNDECIDED && !plain_is_proven)
            return false;
    }

    if (framer->markers == INSPECT_ON && framer->crc != INSPECT_ON && !framer->slips)
        detect_slip(framer);

    enum verdict head = head_is_sound(framer->pending, framer->count, position_at(framer, 0));

    if (head == UNDECIDED)
        return false;
    /* While the framing is certain, one bad header is the peer's doing, and worth showing. */
    if (head == NO && (!framer->certain || framer->markers == INSPECT_UNSETTLED)) {
        lose_framing(framer);
        consume(framer, UTIL_MIN(framer->count, 1));
        return true;
    }
    read_fpdu(&reading, framer->pending, framer->count, position_at(framer, 0), false, NULL);
    if (reading.status == VERBENA_CUT)
        return false;
    framer->certain &= head == YES;
    deliver(framer, framer->pending, reading.fpdu.size, stamp_at(framer, reading.fpdu.size));
    consume(framer, (uint32_t)reading.fpdu.size);
    count_fpdu(framer);
    framer->unmarked = plain_is_proven ? framer->unmarked + (uint32_t)reading.fpdu.size : 0;
    if (framer->unmarked > 2 * VERBENA_MARKER_INTERVAL)
        framer->markers = INSPECT_OFF;
    return true;
}

/* The usual case, without copying: whole FPDUs at the start. Returns the bytes that it has used. */
static uint32_t take_whole(struct inspect_framer *framer, const uint8_t *bytes, uint32_t count,
                           const struct inspect_stamp *stamp)
{
    struct reading reading;
    uint32_t used = 0;

    while (framer->state == INSPECT_FRAMED && framer->markers != INSPECT_UNSETTLED &&
           used < count) {
        read_fpdu(&reading, bytes + used, count - used, position_at(framer, 0), false, NULL);
        if (reading.status || head_is_sound(bytes + used, count - used, reading.position) != YES)
            break;
        deliver(framer, bytes + used, reading.fpdu.size, stamp);
        framer->position += (uint32_t)reading.fpdu.size;
        used += (uint32_t)reading.fpdu.size;
        count_fpdu(framer);
    }
    return used;
}

static bool step(struct inspect_framer *framer)
{
    if (framer->piece_count == 1) { /* spares moving the rest up after every FPDU */
        uint32_t used = take_whole(framer, framer->pending, framer->count, &framer->pieces->stamp);

        framer->position -= used;
        consume(framer, used);
    }
    if (!framer->count)
        return false;
    if (framer->state == INSPECT_GREETING)
        return step_greeting(framer);
    return framer->state == INSPECT_FRAMED ? step_framed(framer) : search(framer);
}

static void append(struct inspect_framer *framer, const uint8_t *bytes, uint32_t count,
                   const struct inspect_stamp *stamp)
{
    if (framer->count + count > framer->capacity) {
        framer->capacity = util_power_of_two(framer->count + count);
        framer->pending = util_resize(framer->pending, framer->capacity, 1);
    }
    if (!framer->pieces)
        framer->pieces = util_allocate(INSPECT_FRAMER_PIECES * sizeof(*framer->pieces));
    memcpy(framer->pending + framer->count, bytes, count);
    framer->count += count;
    if (framer->piece_count < INSPECT_FRAMER_PIECES)
        framer->piece_count++;
    framer->pieces[framer->piece_count - 1] = (struct inspect_piece){framer->count, *stamp};
}

/* Steps over bytes of a cut FPDU, and shows it in the frame where it ends. Returns how many. */
static uint32_t skip(struct inspect_framer *framer, uint32_t count,
                     const struct inspect_stamp *stamp)
{
    count = UTIL_MIN(count, framer->to_skip);
    framer->to_skip -= count;
    if (count && !framer->to_skip) {
        struct reading reading;

        read_fpdu(&reading, framer->pending, framer->count, position_at(framer, 0), false, NULL);
        deliver(framer, framer->pending, framer->count, stamp);
        framer->position += (uint32_t)reading.fpdu.size - framer->count;
        consume(framer, framer->count);
        count_fpdu(framer);
    }
    return count;
}

/* With a short snap length no CRC is at hand, so a sound header that starts a segment must do. */
static void trust_cut_segment(struct inspect_framer *framer, uint32_t captured, uint32_t length)
{
    uint32_t start = framer->count - UTIL_MIN(captured, framer->count);
    int position = position_at(framer, start);
    struct reading reading;

    if (framer->count - start != captured ||
        head_is_sound(framer->pending + start, captured, position) != YES)
        return;
    read_fpdu(&reading, framer->pending + start, captured, position, false, NULL);
    if (framer->is_iwarp || reading.fpdu.size == length) {
        consume(framer, start);
        framer->state = INSPECT_FRAMED;
    }
}

static void miss_greeting(struct inspect_framer *framer, uint32_t *missing,
                          const struct inspect_stamp *stamp)
{
    struct verbena_mpa mpa;

    verbena_mpa_parse(&mpa, framer->pending, framer->count);
    lose_framing(framer);
    if (framer->count < VERBENA_MPA_HEADER_SIZE)
        return;
    framer->found(framer,
                  &(struct inspect_framed){.stamp = *stamp, .mpa = &mpa, .status = VERBENA_CUT});
    framer->greeted = true;
    if (mpa.size - framer->count <= *missing) {
        *missing -= (uint32_t)mpa.size - framer->count;
        consume(framer, framer->count);
        framer->position = 0;
        framer->state = INSPECT_FRAMED;
    }
}

/* Gives up waiting for the rest of an FPDU whose headers are at hand. */
static void start_skipping(struct inspect_framer *framer)
{
    struct reading reading;

    if (framer->state != INSPECT_FRAMED || framer->to_skip ||
        head_is_sound(framer->pending, framer->count, position_at(framer, 0)) != YES)
        return;
    read_fpdu(&reading, framer->pending, framer->count, position_at(framer, 0), false, NULL);
    if (reading.fpdu.size > framer->count)
        framer->to_skip = (uint32_t)reading.fpdu.size - framer->count;
}

static void miss(struct inspect_framer *framer, uint32_t missing, const struct inspect_stamp *stamp)
{
    if (framer->state == INSPECT_GREETING)
        miss_greeting(framer, &missing, stamp);
    start_skipping(framer);
    missing -= skip(framer, missing, stamp);
    if (missing) {
        lose_framing(framer);
        consume(framer, framer->count);
        framer->position += missing;
    }
}

bool inspect_framer_is_greeting(const uint8_t *bytes, uint32_t captured)
{
    struct verbena_mpa mpa;

    return captured >= KEY_SIZE && bytes[0] == 'M' &&
           verbena_mpa_parse(&mpa, bytes, KEY_SIZE) == VERBENA_CUT;
}

void inspect_framer_feed(struct inspect_framer *framer, const uint8_t *bytes, uint32_t captured,
                         uint32_t length, const struct inspect_stamp *stamp)
{
    if (!framer->greeted && framer->state == INSPECT_SEARCHING &&
        inspect_framer_is_greeting(bytes, captured)) {
        consume(framer, framer->count);
        framer->state = INSPECT_GREETING;
    }

    uint32_t used = skip(framer, captured, stamp);

    if (!framer->count)
        used += take_whole(framer, bytes + used, captured - used, stamp);
    if (used < captured) {
        if (!framer->count)
            framer->mid_segment = used;
        append(framer, bytes + used, captured - used, stamp);
        while (step(framer))
            continue;
    }
    if (captured < length) {
        if (framer->state == INSPECT_SEARCHING && captured)
            trust_cut_segment(framer, captured, length);
        miss(framer, length - captured, stamp);
    }
    if (!framer->count && framer->pending)
        inspect_framer_clear(framer);
}

void inspect_framer_shed(struct inspect_framer *framer)
{
    start_skipping(framer);
    if (!framer->to_skip) {
        lose_framing(framer);
        consume(framer, framer->count);
        inspect_framer_clear(framer);
        return;
    }

    uint8_t *whole = framer->pending;

    /* Not realloc, which would leave a small block in the way of each large one. */
    framer->capacity = framer->count = UTIL_MIN(framer->count, SHED_KEEPS);
    framer->pending = memcpy(util_allocate(framer->count), whole, framer->count);
    free(whole);
    free(framer->pieces);
    framer->pieces = NULL;
    framer->piece_count = 0;
}

void inspect_framer_clear(struct inspect_framer *framer)
{
    free(framer->pending);
    free(framer->pieces);
    framer->pending = NULL;
    framer->pieces = NULL;
    framer->count = framer->capacity = framer->piece_count = framer->to_skip = 0;
}
