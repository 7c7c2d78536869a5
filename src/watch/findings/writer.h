/* Appends to a findings area. It has no lock, and allocates nothing. */
#pragma once

#include "watch/findings/layout.h"

/* Later records are refused sooner, so that notes leave room for warnings, and those for errors. */
enum findings_priority {
    FINDINGS_FOR_ERROR,
    FINDINGS_FOR_WARNING,
    FINDINGS_FOR_NOTE,
};

struct findings_writer {
    struct findings_header *area; /* zeroed at first; NULL refuses everything */
    size_t size;
};

/*
 * Room for a record of at least `size` bytes, zeroed but for its kind and size, or NULL. Readers
 * see it after findings_commit, which returns its offset and must precede the next findings_begin.
 */
void *findings_begin(struct findings_writer *writer, enum findings_priority priority,
                     enum findings_kind kind, size_t size);
uint32_t findings_commit(struct findings_writer *writer, const struct findings_record *record);
