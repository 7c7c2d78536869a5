/*
 * UC and UD bursts that a full ring cannot take. An adapter would neither hold their sender up nor
 * lose them because the receiving process is stopped, so they wait. The writer moves them to the
 * ring as it gets room. They lie in a file that the reader has too, which takes what is left when
 * the writer has gone.
 */
#pragma once

#include "device/roce/link.h"

/* One side's view. A zeroed one is empty. */
struct ring_backlog {
    struct backlog_memory *memory;
    uint32_t head, tail;
};

/*
 * Whether a burst fits. The first call makes the memory, and passes it over `socket` if the
 * process's limits allow.
 */
bool roce_backlog_has_room(struct ring_backlog *backlog, int socket);

/* Copies the burst. Returns false if its memory has gone. */
bool roce_backlog_add(struct ring_backlog *backlog, const struct roce_burst *burst);

static inline bool roce_backlog_is_empty(const struct ring_backlog *backlog)
{
    return backlog->head == backlog->tail;
}

/* Removes the oldest burst, and hands it to `take`. */
void roce_backlog_take(struct ring_backlog *backlog,
                       bool (*take)(void *context, const struct roce_burst *burst), void *context);

/* For the reader: maps the writer's file, which stays the caller's. */
void roce_backlog_adopt(struct ring_backlog *backlog, int fd);

/* For the reader, once the writer has gone: hands what is left to the protocol. */
void roce_backlog_receive(struct ring_backlog *backlog, struct roce_device *roce);

void roce_backlog_close(struct ring_backlog *backlog);
