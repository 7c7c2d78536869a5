/*
 * The findings area of a process's journal: a header, and records that are only ever appended. A
 * record is named by its offset in the area, and refers only to earlier ones. Nothing changes once
 * `used` covers it, but for a finding's count.
 */
#pragma once

#include <stdatomic.h>

#include "watch/findings/table.h"

enum {
    FINDINGS_MAX_FRAMES = 32,
    FINDINGS_MAX_STACKS = 4,
    FINDINGS_MAX_BUILD_ID = 40,
    /* These two count the terminator. */
    FINDINGS_MAX_WHAT = 48,
    FINDINGS_MAX_TEXT = 768,
    FINDINGS_MAX_NOTE = 512,
};

struct findings_header {
    _Atomic uint64_t used;       /* bytes of records, which follow the header */
    _Atomic uint64_t dropped[2]; /* occurrences that found no room, by severity */
};

enum findings_kind {
    FINDINGS_MODULE = 1,
    FINDINGS_STACK,
    FINDINGS_FINDING,
    FINDINGS_NOT_APPLIED,
    FINDINGS_NOTE,
};

struct findings_record {
    uint32_t kind;
    uint32_t size; /* of the whole record, a multiple of 8 */
};

struct findings_module_record {
    struct findings_record record;
    uint64_t bias;
    uint32_t build_id_size;
    uint8_t build_id[FINDINGS_MAX_BUILD_ID];
    char path[];
};

struct findings_frame_record {
    uint64_t offset;
    uint64_t module; /* 0 for code in no file */
};

struct findings_stack_record {
    struct findings_record record;
    struct findings_frame_record frames[];
};

struct findings_finding_record {
    struct findings_record record;
    _Atomic uint64_t count;
    uint32_t rule, severity;
    struct {
        uint32_t stack; /* 0 if there is none */
        char what[FINDINGS_MAX_WHAT];
    } stacks[FINDINGS_MAX_STACKS];
    char text[];
};

struct findings_not_applied_record {
    struct findings_record record;
    uint32_t rule;
    char reason[];
};

struct findings_note_record {
    struct findings_record record;
    uint32_t rule, stack, size, unused;
    uint8_t bytes[];
};
