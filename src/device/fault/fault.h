/* Seeded spoiling of what a run sends, of its port and of its calls. */
#pragma once

#include "common/util/base.h"
#include "device/fault/verbs.h"

/* The text of --fault */

enum {
    FAULT_MAX_OUTAGES = 16,
    FAULT_MAX_FAILURES = 16,
};

/* Nanoseconds from the process's first opening of the device. `up` may be UTIL_NEVER. */
struct fault_outage {
    uint64_t down, up;
};

/* The calls of a verb, counted from 1 in each process, that fail. */
struct fault_failure {
    enum fault_verb verb;
    uint64_t first, last;
};

/* A zeroed one spoils nothing. */
struct fault_spec {
    uint32_t loss, duplicate, reorder, corrupt; /* of FAULT_CERTAIN packets */
    uint64_t delay;                             /* in nanoseconds */
    uint64_t seed;
    bool seeded;
    unsigned outage_count, failure_count;
    struct fault_outage outages[FAULT_MAX_OUTAGES]; /* in order of time, and apart */
    struct fault_failure failures[FAULT_MAX_FAILURES];
};

#define FAULT_CERTAIN 1000000000U

struct fault_problem {
    char text[320]; /* printable, with no "verbena:" or "--fault:" before it */
};

/*
 * Parses the whole text, whatever the locale. `over_tcp` refuses what makes no sense on iWARP.
 * Returns false and says why in `problem`. It keeps no state and needs no lock.
 */
bool fault_parse(const char *text, bool over_tcp, struct fault_spec *spec,
                 struct fault_problem *problem);

/* The faults in force on one device. A zeroed one spoils nothing. */
struct fault_state {
    bool spoils_packets, fails_calls;
    bool has_sequence; /* a child starts its own at its first packet: most only exec */
    uint64_t sequence;
    uint64_t calls[FAULT_VERB_COUNT];
    struct fault_spec spec;
};

/* Puts a spec in force, with the counts of calls at zero. Call it before the device starts. */
void fault_configure(struct fault_state *faults, const struct fault_spec *spec);

/* In the child of a fork, which counts its own calls and packets, and draws its own seed. */
void fault_restart(struct fault_state *faults);

/* Packets */

/* What is to happen to one packet. */
struct fault_verdict {
    bool drop;
    bool duplicate;
    bool reorder; /* send it after the next packet */
    bool corrupt;
    uint32_t random; /* for a corrupt packet: picks the one bit to flip */
    uint64_t delay;  /* in nanoseconds */
};

/* Draws the verdict for the next packet. The caller holds the engine's lock. */
struct fault_verdict fault_judge_packet(struct fault_state *faults);

/* Calls */

int fault_count_call(struct fault_state *faults, enum fault_verb verb);

/*
 * Counts a call: FAULT_CHECK(faults, ibv_reg_mr). Gives 0, or the negative errno that the call is
 * to fail with before it has any effect, having told --explain. It needs no lock and leaves errno
 * alone.
 */
#define FAULT_CHECK(faults, verb) \
    (UTIL_UNLIKELY((faults)->fails_calls) ? fault_count_call(faults, FAULT_##verb) : 0)
