/* The words that a filter has beyond libpcap's. */
#pragma once

#include "inspect/decode/event.h"

enum inspect_term_side {
    INSPECT_SOURCE = 1,
    INSPECT_DESTINATION = 2,
    INSPECT_EITHER = 3,
};

struct inspect_moment {
    enum {
        INSPECT_SINCE_EPOCH,
        INSPECT_SINCE_FIRST, /* frame */
        INSPECT_SINCE_MIDNIGHT,
    } base;
    uint64_t time;
};

struct inspect_term {
    const struct inspect_keyword *keyword;
    enum inspect_term_side side;
    uint64_t low, high;
    struct inspect_moment times[2];
    struct in6_addr address;
    unsigned prefix;
    uint32_t opcodes[(256 + 32) / 32]; /* InfiniBand's, and then RDMAP's */
};

struct inspect_keyword {
    const char *word;
    bool (*test)(const struct inspect_term *term, const struct inspect_event *event);
    /* Reads the value; NULL for a word that takes none. */
    bool (*parse)(struct inspect_term *term, const char *value);
    const char *expects; /* what the value should be; NULL if libpcap may know other values */
    bool sided;          /* `src` or `dst` may precede it */
    uint64_t constant;
};

/* In any letter case. NULL if the word is none of ours. */
const struct inspect_keyword *inspect_keyword_find(const char *word);

/* Whether it is `resend` or `gap`. */
bool inspect_keyword_is_mark(const struct inspect_keyword *keyword);

/* What a term may say of the packets that can bear a mark between the event's hosts, either way. */
enum inspect_outcomes {
    INSPECT_MAY_PASS = 1,
    INSPECT_MAY_FAIL = 2,
    INSPECT_MAY_DO_EITHER = 3,
};

enum inspect_outcomes inspect_term_outcomes(const struct inspect_term *term,
                                            const struct inspect_event *event);

/* filter_time.c. A keyword's constant says which ends of the span its value gives. */
enum {
    INSPECT_TIME_FROM = 1,
    INSPECT_TIME_TO = 2,
};

bool inspect_parse_time(struct inspect_term *term, const char *value);
bool inspect_test_time(const struct inspect_term *term, const struct inspect_event *event);

/* Turns any term's times into those since 1970, given that of the first frame. */
void inspect_anchor_time(struct inspect_term *term, uint64_t start);
