/* The words that a filter has beyond libpcap's. */
#pragma once

#include "inspect/decode/event.h"

enum inspect_term_side {
    INSPECT_SOURCE = 1,
    INSPECT_DESTINATION = 2,
    INSPECT_EITHER = 3,
};

struct inspect_term {
    const struct inspect_keyword *keyword;
    enum inspect_term_side side;
    uint32_t low, high;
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
    uint32_t constant;
};

/* In any letter case. NULL if the word is none of ours. */
const struct inspect_keyword *inspect_keyword_find(const char *word);
