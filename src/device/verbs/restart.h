/*
 * What a signal does to a read: it fails with EINTR, or is restarted if the handler has SA_RESTART.
 * ppoll fails either way, and does not say which signal came. So it can stand in for a read only in
 * a thread whose handlers all agree. These need no lock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether this thread's handlers agree. It asks the kernel again when its answer has grown old. */
bool verbs_handlers_agree(uint64_t now);

/* A handler has run in this thread: whether a read would have failed. */
bool verbs_handler_interrupts(void);
