/* The text of --fault and of inject, parsed. */
#pragma once

#include <string.h>

#include "common/util/base.h"
#include "device/fault/verbs.h"

enum {
    FAULT_MAX_RULES = 64,
};

#define FAULT_CERTAIN 1000000000U

enum fault_kind {
    /* Of packets. */
    FAULT_DROP,
    FAULT_DUPLICATE,
    FAULT_REORDER,
    FAULT_CORRUPT,
    FAULT_ECN,
    FAULT_DELAY,

    FAULT_SEED,
    FAULT_FAIL,
    FAULT_CLEAR,

    /* Events, which happen at a time. */
    FAULT_DOWN,
    FAULT_UP,
    FAULT_QP_ERROR,
    FAULT_GID_CHANGE,
    FAULT_FATAL,
    FAULT_REMOVE,
};

/* Those up to FAULT_RESPONSE are what the program's requests decide, whatever the timing. */
enum fault_packets {
    FAULT_ANY_PACKET,
    FAULT_SEND,
    FAULT_WRITE,
    FAULT_READ,
    FAULT_ATOMIC,
    FAULT_RESPONSE, /* to a Read or an atomic */
    FAULT_ACK,
    FAULT_NAK,
    FAULT_CNP,
    FAULT_CM,
};

/* A part of the text that was parsed. */
struct fault_word {
    const char *text;
    size_t length;
};

/* One item. */
struct fault_rule {
    uint8_t kind;             /* enum fault_kind */
    uint8_t packets;          /* enum fault_packets */
    uint8_t verb, error;      /* enum fault_verb, and its errno */
    uint16_t ordinal;         /* it is for the QP that is created as this one, from 1; or 0 */
    uint32_t qp;              /* it is for the QP with this number; or 0 */
    uint32_t chance;          /* of FAULT_CERTAIN packets */
    struct fault_word device; /* empty for all */
    uint64_t first, last;     /* the packets or calls that it hits, from 1; or 0 */
    union {
        uint64_t time; /* in nanoseconds: of a delay, or until an event */
        uint64_t seed;
    };
    uint64_t length; /* of an outage; 0 for ever */
};

struct fault_spec {
    unsigned count;
    struct fault_rule rules[FAULT_MAX_RULES];
};

/* Where a text is to be used. */
struct fault_use {
    bool over_tcp;
    bool injected;
    bool one_device; /* inject's --device */
    uint32_t qp;     /* inject's --qp, or 0 */
};

struct fault_problem {
    char text[320]; /* printable, with no "verbena:" or "--fault:" before it */
};

/*
 * Parses the whole text, whatever the locale; the rules point into it. Returns false and says why
 * in `problem`. It keeps no state and needs no lock.
 */
bool fault_parse_for(const char *text, const struct fault_use *use, struct fault_spec *spec,
                     struct fault_problem *problem);

/* The same for --fault. */
static inline bool fault_parse(const char *text, bool over_tcp, struct fault_spec *spec,
                               struct fault_problem *problem)
{
    return fault_parse_for(text, &(struct fault_use){.over_tcp = over_tcp}, spec, problem);
}

static inline bool fault_is_of_packets(const struct fault_rule *rule)
{
    return rule->kind <= FAULT_DELAY;
}

static inline bool fault_is_event(const struct fault_rule *rule)
{
    return rule->kind >= FAULT_DOWN;
}

static inline bool fault_is_for_device(const struct fault_rule *rule, const char *name)
{
    return !rule->device.length || (strlen(name) == rule->device.length &&
                                    !memcmp(name, rule->device.text, rule->device.length));
}

/* Whether two rules of one device set the same thing: a share, the delay or the seed. */
static inline bool fault_replaces(const struct fault_rule *a, const struct fault_rule *b)
{
    return a->kind <= FAULT_SEED && a->kind == b->kind && a->packets == b->packets && !a->first &&
           !b->first && a->ordinal == b->ordinal && a->qp == b->qp;
}
