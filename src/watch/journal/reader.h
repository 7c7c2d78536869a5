/*
 * The reader of a journal, whose memory may hold anything and change at any time. What it hands out
 * is a copy, valid during the call, whose sizes and counts are within their bounds and whose
 * strings are terminated. Text may hold any bytes.
 */
#pragma once

#include "watch/journal/layout.h"

struct journal_reader {
    struct journal_layout *memory;
    const char *damage; /* NULL, or what was first found wrong. What is sound is still read. */

    /* The rest is the reader's own. */
    uint64_t read[JOURNAL_LANES], closed_read;
};

/* Any of the functions may be NULL. */
struct journal_visitor {
    void (*record)(void *context, enum journal_lane lane, const struct journal_record *record);
    void (*qp)(void *context, const struct journal_statistics *qp);
    void (*block)(void *context, const struct journal_block *block);
    void *context;
};

/* Returns false, with `damage` set, if the memory is no journal of this release. */
bool journal_reader_open(struct journal_reader *reader, struct journal_layout *memory);

/* Visits the new records, and then the QPs destroyed since. Returns whether there were any. */
bool journal_read(struct journal_reader *reader, const struct journal_visitor *visitor);

/* The last read: as journal_read, and then the QPs that are left and the timeline's blocks. */
void journal_read_rest(struct journal_reader *reader, const struct journal_visitor *visitor);

uint64_t journal_total(const struct journal_reader *reader, enum journal_total total);

/* Adds the bytes that a QP has sent, and those that it has received or Read. */
void journal_add_bytes(const struct journal_statistics *qp, uint64_t *sent, uint64_t *received);

/* The same for the QPs that have yet to be visited, as they stand now. */
void journal_sample(const struct journal_reader *reader, uint64_t *sent, uint64_t *received);

/* Asks the writer to keep its timeline to about so many requests. */
void journal_limit_timeline(struct journal_reader *reader, uint64_t requests);
