/* The faults in force on one device. Everything here needs the lock of that device's engine. */
#pragma once

#include "device/fault/spec.h"

enum fault_health {
    FAULT_SOUND,
    FAULT_FAILED,
    FAULT_REMOVED,
};

/* A zeroed one spoils nothing. */
struct fault_state {
    bool spoils_packets;
    bool fails_calls;     /* it may be read atomically without the lock */
    uint8_t health;       /* enum fault_health; likewise */
    unsigned gid_changes; /* how often the GID table has moved; likewise */

    /* The rest is fault.c's. */
    bool seeded, by_chance;
    bool has_sequence; /* a child starts its own at its first packet: most only exec */
    uint64_t seed, sequence;
    uint64_t qps_created;
    unsigned count;
    struct fault_entry {
        struct fault_rule rule;
        uint64_t seen;              /* packets or calls */
        uint64_t due;               /* of an event; UTIL_NEVER until its clock starts */
    } entries[2 * FAULT_MAX_RULES]; /* a spec may add its rules before it ends the old ones */
};

/* Whether fault_add has room for all that the spec has for the device of this name. */
bool fault_has_room(const struct fault_state *faults, const struct fault_spec *spec,
                    const char *device);

/*
 * Puts those rules in force, which count from here on. The times of events count from `now`, or if
 * that is UTIL_NEVER from fault_start_clock.
 */
void fault_add(struct fault_state *faults, const struct fault_spec *spec, const char *device,
               uint64_t now);

/* In the child of a fork, which counts its own calls, packets and QPs, and draws its own seed. */
void fault_restart(struct fault_state *faults);

/* A QP has been created, which may be the one that an @qp:N waits for. */
void fault_note_qp(struct fault_state *faults, uint32_t number);

/* Events */

void fault_start_clock(struct fault_state *faults, uint64_t now);

/* When the next event is due, or UTIL_NEVER. */
uint64_t fault_next_time(const struct fault_state *faults);

/* Takes the earliest event, which must exist. The end of an outage comes as a FAULT_UP. */
struct fault_rule fault_take_event(struct fault_state *faults);

void fault_set_health(struct fault_state *faults, enum fault_health health);

/* Packets */

struct fault_packet {
    enum fault_packets kind; /* FAULT_ANY_PACKET for an FPDU */
    uint32_t qp;             /* that sends it, or 0 */
    bool uncounted;          /* as a resend is */
};

/* What is to happen to one packet. */
struct fault_verdict {
    bool drop;
    bool duplicate;
    bool reorder; /* send it after the next packet */
    bool corrupt;
    bool mark;       /* as having met congestion */
    uint32_t random; /* for a corrupt packet: picks the one bit to flip */
    uint64_t delay;  /* in nanoseconds */
};

struct fault_verdict fault_judge_packet(struct fault_state *faults, struct fault_packet packet);

/* Calls */

/*
 * Counts a call on the QP with this number, or with 0 on none. Returns 0, or the negative errno
 * that the call is to fail with before it has any effect, having told --explain.
 */
int fault_count_call(struct fault_state *faults, enum fault_verb verb, uint32_t qp);
