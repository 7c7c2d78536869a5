/*
 * Reads a findings area, while its process lives or afterwards. The area is untrusted: everything
 * is copied out and checked, and strings are terminated, though not made printable.
 */
#pragma once

#include <limits.h>

#include "watch/findings/layout.h"

/* Set `area` and `size`, and zero the rest. */
struct findings_reader {
    const void *area;
    size_t size;
    size_t position;
    bool damaged; /* a record made no sense, and nothing after it is read */
};

struct findings_frame {
    /*
     * An address within the call, not the return address, less the module's load bias: what
     * addr2line takes. With no module it is the address in the process.
     */
    uint64_t offset;
    uint32_t module; /* for findings_module, or 0. One number is one module of this area. */
};

struct findings_stack {
    char what[FINDINGS_MAX_WHAT];
    uint32_t depth;                                    /* 0 if it could not be taken */
    struct findings_frame frames[FINDINGS_MAX_FRAMES]; /* innermost first, without Verbena's own */
};

struct findings_module {
    char path[PATH_MAX]; /* as the process saw it */
    uint64_t bias;
    uint32_t build_id_size; /* 0 if it has none */
    uint8_t build_id[FINDINGS_MAX_BUILD_ID];
};

struct findings_entry {
    enum findings_kind kind; /* FINDINGS_FINDING, FINDINGS_NOT_APPLIED or FINDINGS_NOTE */
    uint32_t id;             /* for findings_count */
    enum rule_id rule;
    enum rule_severity severity;
    /* What happened, with the first occurrence's values; or why the rule could not be applied. */
    char text[FINDINGS_MAX_TEXT];
    uint32_t stack_count; /* the offence comes first */
    struct findings_stack stacks[FINDINGS_MAX_STACKS];
    uint32_t note_size;
    _Alignas(8) uint8_t note[FINDINGS_MAX_NOTE];
};

/* Gets the next entry. Returns false if there is none yet. */
bool findings_next(struct findings_reader *reader, struct findings_entry *entry);

/* How often a finding has occurred so far. */
uint64_t findings_count(const struct findings_reader *reader, uint32_t id);

/* Returns false if there is no such module. */
bool findings_module(const struct findings_reader *reader, uint32_t id,
                     struct findings_module *module);

/* How many occurrences of that severity found the area full, and are in no count. */
uint64_t findings_dropped(const struct findings_reader *reader, enum rule_severity severity);
