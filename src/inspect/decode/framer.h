/*
 * Cuts one direction of a TCP connection into MPA frames and FPDUs. Where the start or a piece of
 * the stream is missing, it searches for an FPDU that its CRC, or its neighbours, prove to be one.
 */
#pragma once

#include "inspect/decode/event.h"

/* The frame in which some bytes came. */
struct inspect_stamp {
    uint64_t number;
    uint64_t time;
    uint32_t length;
};

enum inspect_setting {
    INSPECT_UNSETTLED,
    INSPECT_OFF,
    INSPECT_ON,
};

enum inspect_framing {
    INSPECT_SEARCHING,
    INSPECT_GREETING, /* in an MPA Request or Reply */
    INSPECT_FRAMED,
};

/* What a framer has found: `mpa`, or else the other three. */
struct inspect_framed {
    struct inspect_stamp stamp;
    const struct verbena_mpa *mpa;
    const struct verbena_fpdu *fpdu;
    const struct verbena_ddp *segment;
    int status;
};

#define INSPECT_FRAMER_PIECES 64

struct inspect_framer {
    /* The owner sets these, and keeps them up to date. */
    void (*found)(struct inspect_framer *framer, const struct inspect_framed *framed);
    bool is_iwarp; /* the connection is known to be */
    enum inspect_setting crc, markers;

    enum inspect_framing state;
    bool greeted;      /* a Request or Reply has passed */
    bool certain;      /* no byte has been missed since */
    uint32_t position; /* of the first unread byte, modulo the distance between markers */
    uint32_t fpdus;    /* since the position was known for sure */
    uint32_t unmarked; /* with no handshake: the bytes that have passed without a marker */
    bool slips;        /* the sender leaves the unused CRC field out when it places markers */

    uint8_t *pending; /* the unread bytes */
    uint32_t count, capacity;
    uint32_t to_skip; /* of a cut FPDU, whose start is in `pending` */

    /* While searching: where in `pending` each TCP segment ends. */
    struct inspect_piece {
        uint32_t end;
        struct inspect_stamp stamp;
    } * pieces;
    uint32_t piece_count;
    bool mid_segment; /* `pending` starts inside one */
};

/* The next bytes: `captured` are at hand, and the rest of `length` were cut off. */
void inspect_framer_feed(struct inspect_framer *framer, const uint8_t *bytes, uint32_t captured,
                         uint32_t length, const struct inspect_stamp *stamp);

/* Whether the bytes start with an MPA key. */
bool inspect_framer_is_greeting(const uint8_t *bytes, uint32_t captured);

/* The memory that inspect_framer_shed would free. */
static inline size_t inspect_framer_holds(const struct inspect_framer *framer)
{
    return framer->pieces ? framer->capacity + INSPECT_FRAMER_PIECES * sizeof(*framer->pieces) : 0;
}

/* Keeps only the headers of an unfinished FPDU, which will be given as one that was cut. */
void inspect_framer_shed(struct inspect_framer *framer);

/* Drops the unread bytes and their memory. */
void inspect_framer_clear(struct inspect_framer *framer);
