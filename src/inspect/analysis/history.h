/*
 * The latest packets, found by their hosts and sequence number. It tells what a packet repeats,
 * which request a response answers, and what happened around a finding.
 */
#pragma once

#include "inspect/support.h"

#define INSPECT_HISTORY 131072

enum inspect_step_kind {
    INSPECT_STEP_PACKET,
    INSPECT_STEP_SEGMENT,
    INSPECT_STEP_MPA,
    INSPECT_STEP_TCP,
};

struct inspect_step {
    struct inspect_flow *flow;
    uint64_t frame;
    uint64_t time;
    uint32_t earlier;  /* the serial number of the last step that had the same key, or 0 */
    uint32_t sequence; /* the PSN, MSN or TCP sequence number */
    uint32_t length;   /* of the payload */
    uint32_t content;  /* a hash of what a mirror's copy would share */
    uint16_t causes;   /* the hosts' count of reasons to send again, after this step */
    uint8_t place;     /* a hash of what differs between two points of a network */
    uint8_t opcode;
    uint8_t detail; /* the AETH's syndrome, or the CM message's type */
    uint8_t kind;   /* enum inspect_step_kind */
    bool first : 1; /* nothing like it came before */
    bool copied : 1;
    bool resent : 1;
    bool damaged : 1;
    bool shared : 1; /* by several taps */
    bool marked : 1; /* by a congested switch */
};

struct inspect_history {
    uint32_t serial; /* of the latest step */
    uint32_t mask;   /* one less than the steps in use, a power of two up to INSPECT_HISTORY */
    struct inspect_step steps[INSPECT_HISTORY];
    struct inspect_history_set {
        uint32_t tags[4];
        uint32_t serials[4];
    } sets[INSPECT_HISTORY / 2];
};

/* NULL once the step has been overwritten. */
static inline struct inspect_step *inspect_history_at(struct inspect_history *history,
                                                      uint32_t serial)
{
    struct inspect_step *step = &history->steps[serial & history->mask];

    return serial && history->serial - serial <= history->mask && step->flow ? step : NULL;
}

/* The latest step with that key. `earlier` leads to the others. */
static inline struct inspect_step *inspect_history_find(struct inspect_history *history,
                                                        uint64_t key)
{
    const struct inspect_history_set *set = &history->sets[key & history->mask / 2];

    for (size_t way = 0; way < UTIL_COUNT(set->tags); way++)
        if (set->tags[way] == key >> 32)
            return inspect_history_at(history, set->serials[way]);
    return NULL;
}

static inline struct inspect_step *
inspect_history_add(struct inspect_history *history, uint64_t key, const struct inspect_step *step)
{
    struct inspect_history_set *set = &history->sets[key & history->mask / 2];
    uint32_t tag = (uint32_t)(key >> 32), serial = ++history->serial, earlier = 0;
    struct inspect_step *added = &history->steps[serial & history->mask];
    size_t way = 0;

    __builtin_prefetch(&history->sets[(key + 8) & history->mask / 2], 1);
    __builtin_prefetch(&history->steps[(serial + 8) & history->mask], 1);
    /* A set is in order of age: the key's own entry makes room, or else the oldest. */
    while (way + 1 < UTIL_COUNT(set->tags) && set->tags[way] != tag)
        way++;
    if (set->tags[way] == tag)
        earlier = set->serials[way];
    for (; way; way--) {
        set->tags[way] = set->tags[way - 1];
        set->serials[way] = set->serials[way - 1];
    }
    set->tags[0] = tag;
    set->serials[0] = serial;
    *added = *step;
    added->earlier = earlier;
    return added;
}
