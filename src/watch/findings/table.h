/* The rules of `verbena check`, as the library, the command and the reference page know them. */
#pragma once

#include "common/util/base.h"

enum rule_id {
    RULE_BUFFER_CHANGED,
    RULE_BUFFER_FREED,
    RULE_STALE_REGION,
    RULE_MISSING_FENCE,
    RULE_QUEUE_FULL,
    RULE_CQ_OVERFLOW,
    RULE_READ_DEPTH,
    RULE_PATH_MISMATCH,
    RULE_NO_RECEIVE,
    RULE_MISSED_WAKEUP,
    RULE_UNACKED_EVENT,
    RULE_NOT_PORTABLE,
    RULE_MEMLOCK,
    RULE_FORK,
    RULE_LEAK,
    RULE_COUNT
};

/* An error is wrong on every adapter, or fails on a common one. */
enum rule_severity {
    RULE_ERROR,
    RULE_WARNING,
};

enum rule_needs {
    RULE_NEEDS_LAYER, /* it works on any device */
    RULE_NEEDS_PEER,  /* Verbena's device, or both ends under one `check` */
};

/* The texts are whole sentences. */
struct rule {
    const char *name;
    enum rule_severity severity; /* its worst: a finding of an error's rule may be a warning */
    enum rule_needs needs;
    const char *mistake;
    const char *effect; /* what an adapter may then do */
    const char *remedy;
};

extern const struct rule rule_table[RULE_COUNT];

const char *rule_severity_name(enum rule_severity severity);

/* Extends a hash by a finding's text without its numbers, in which equal findings may differ. */
uint64_t rule_hash_wording(uint64_t hash, const char *text);
