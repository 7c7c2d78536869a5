/*
 * Captures from several points of a network, as one. The first pass (survey.c) finds the taps, the
 * files that are pieces of one rotated capture (rotation.c) and how the clocks differ (clocks.c).
 * The second (merge.c) reads all in order of aligned time, matches the observations of each packet
 * (matcher.c) and hands every packet on once, with where it was seen (routes.c).
 */
#pragma once

#include "common/util/table.h"
#include "inspect/decode/event.h"
#include "inspect/taps/files.h"

#define INSPECT_TAPS_MAX 64
#define INSPECT_OBSERVATIONS_MAX 16 /* of one packet */
#define INSPECT_NO_TAP UINT8_MAX

#define INSPECT_ORDER(a, b) (((a) > (b)) - ((a) < (b)))

enum inspect_alignment {
    INSPECT_CLOCK_REFERENCE,
    INSPECT_CLOCK_TWO_WAY,   /* from packets in both directions */
    INSPECT_CLOCK_ONE_WAY,   /* the least delay cannot be told from the offset */
    INSPECT_CLOCK_UNRELATED, /* it shares no packet with the clocks before it */
};

/* From `start` on, a clock is ahead of its parent by offset + drift * (time - start). */
struct inspect_clock_segment {
    uint64_t start;
    int64_t offset;
    double drift;
};

/* One interface of a capture file, or of a rotated set of them. */
struct inspect_tap_clock {
    unsigned capture; /* the index of one of its files, the same for all */
    uint32_t interface;
    uint64_t first_time, last_time; /* of all its frames, by itself */
    const struct inspect_tap_clock *parent;
    enum inspect_alignment alignment;
    uint64_t error; /* how far an aligned time may be off, if it is two-way */
    struct inspect_clock_segment *segments;
    unsigned segment_count;
};

struct inspect_tap {
    char *name; /* printable */
    uint64_t key;
    struct inspect_tap_clock *clock;
    uint64_t first_time, last_time; /* of its clock's frames, aligned */
    bool has_good_icrcs;
};

struct inspect_taps {
    struct inspect_file *files;
    unsigned file_count;
    unsigned *captures; /* for each file, as in struct inspect_tap_clock */
    uint16_t roce_port;

    struct inspect_tap taps[INSPECT_TAPS_MAX];
    unsigned count;
    struct inspect_tap_clock clocks[INSPECT_TAPS_MAX];
    unsigned clock_count;
    bool ids_differ;            /* taps disagree on IPv4 identifications, which then tell nothing */
    struct util_table doubling; /* by inspect_doubling_key: where a tap shows packets twice */
    struct util_table routes;
    struct inspect_census census; /* of all files */
};

/* Takes files that are open, and outlive it. */
struct inspect_taps *inspect_taps_new(struct inspect_file *files, unsigned count,
                                      uint16_t roce_port);
void inspect_taps_free(struct inspect_taps *taps);

/* What tells the taps of one file apart; 0 for a plain capture. */
uint64_t inspect_tap_key(const struct inspect_event *event);

/* The first pass. After a failure, what could be read can still be merged. */
bool inspect_taps_survey(struct inspect_taps *taps, struct inspect_problem *problem);

/* The time by the reference clock. */
uint64_t inspect_clock_align(const struct inspect_tap_clock *clock, uint64_t time);

/* One packet at one tap. */
struct inspect_observation {
    uint64_t time;  /* aligned */
    uint32_t frame; /* from 1, through all files */
    uint32_t bytes; /* of a TCP segment, how many this tap saw */
    uint8_t tap;
    uint8_t traffic_class;
    uint8_t hop_limit;
    uint8_t priority; /* of the VLAN tag, or INSPECT_UNTAGGED */
    bool doubled;     /* by a mirror of both ingress and egress */
    uint8_t icrc;     /* enum verbena_check */
};

#define INSPECT_UNTAGGED UINT8_MAX

/* Whether a tap that lacks a packet was in a position to see it. */
enum inspect_coverage {
    INSPECT_COVERED,
    INSPECT_BEFORE_START, /* of the tap's frames */
    INSPECT_AFTER_END,
    INSPECT_OTHER_FLOWS, /* the tap sees these hosts, but never this QP */
    INSPECT_COVERAGES,
};

/* The taps that one flow passes. */
struct inspect_route;

/* Where one packet was seen. */
struct inspect_transit {
    const struct inspect_route *route; /* NULL if the packet cannot be matched */
    unsigned count;                    /* at least 1 */
    struct inspect_observation at[INSPECT_OBSERVATIONS_MAX]; /* from the sender's side */
    uint64_t passed[INSPECT_COVERAGES];                      /* taps that it passed unseen */
    uint8_t next_tap; /* the one after the last that saw it, or INSPECT_NO_TAP */
    uint8_t coverage; /* of that tap: enum inspect_coverage */
};

/* Writes the route's taps, from the sender's side. Returns how many there are. */
unsigned inspect_route_taps(const struct inspect_route *route, uint8_t taps[INSPECT_TAPS_MAX]);

struct inspect_merge_handlers {
    /* Every frame of every file, with its aligned time. */
    void (*frame)(void *context, const struct inspect_record *record);
    /* Every packet once. Its `number` is a frame id. */
    void (*event)(void *context, const struct inspect_event *event,
                  const struct inspect_transit *transit);
    void *context;
};

/* The second pass. */
bool inspect_taps_merge(struct inspect_taps *taps, const struct inspect_merge_handlers *handlers,
                        struct inspect_problem *problem);

/*
 * A frame id rises in the order of the merged capture, and its low half is an observation's
 * `frame`. This is the id of the same packet at another tap.
 */
static inline uint64_t inspect_frame_id_at(uint64_t id, const struct inspect_observation *other)
{
    return id >> 32 << 32 | other->frame;
}

struct inspect_frame_place {
    const struct inspect_file *file;
    uint64_t number; /* in that file */
};

/* With NULL for `taps`, ids are plain frame numbers, and `file` is NULL. */
struct inspect_frame_place inspect_frame_place(const struct inspect_taps *taps, uint64_t id);
