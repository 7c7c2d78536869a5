/*
 * UC and UD bursts that a full ring cannot take. An adapter would neither hold their sender up nor
 * lose them because the receiving process is stopped, so they wait in the sender's memory.
 */
#pragma once

#include "device/roce/link.h"

struct ring_backlog {
    struct util_list bursts;
    size_t bytes;
};

void roce_backlog_init(struct ring_backlog *backlog);
bool roce_backlog_is_full(const struct ring_backlog *backlog);

/* Copies the burst. Returns false if its memory has gone. */
bool roce_backlog_add(struct ring_backlog *backlog, const struct roce_burst *burst,
                      struct counters_set *port);

/* Hands the bursts over, oldest first, until `take` returns false. Returns whether all went. */
bool roce_backlog_drain(struct ring_backlog *backlog,
                        bool (*take)(void *context, const struct roce_burst *burst), void *context);

void roce_backlog_clear(struct ring_backlog *backlog);
