#pragma once

#include "watch/journal/journal.h"

/* Makes the journal's memory. Returns its descriptor, or a negative errno. */
int journal_create(struct journal *journal, unsigned wishes);

/* Makes a page-aligned part of it usable. */
bool journal_make_ready(void *start, size_t size);

/* Copies a record of at most JOURNAL_MAX_RECORD bytes into a lane, or counts it as dropped. */
void journal_write(struct journal *journal, enum journal_lane lane, const void *data, size_t size);
