/*
 * Tells `dump` which packets are resends, and which follow a gap. The verdicts are those of the
 * analysis that `analyze` runs. Each tap is judged by itself, so a copy at another is no resend.
 */
#pragma once

#include "inspect/decode/event.h"

struct inspect_marks;

struct inspect_marks *inspect_marks_new(void);
void inspect_marks_free(struct inspect_marks *marks);

/* To be given all of two hosts' events in order, or none. Sets its `resend` and `gap`. */
void inspect_mark(struct inspect_marks *marks, struct inspect_event *event);
