/*
 * A ring in shared memory that carries bursts one way between two processes of a host.
 *
 * Headers, and payloads that are small enough, travel in cells of one cache line, which the reader
 * polls directly; larger payloads lie in order in a second area. Each side keeps its own positions,
 * and treats all that it reads from the shared memory as untrusted.
 */
#pragma once

#include "transport/roce/link.h"

enum {
    RING_VERSION = 1,
    RING_CELLS = 1024,
    RING_CELL_BYTES = 60,
    RING_DATA_SIZE = 512 * 1024,
    RING_MAX_BURST = 32 * 1024, /* so that the reader copies one while the writer copies the next */
};

struct ring_cell {
    _Alignas(64) uint8_t bytes[RING_CELL_BYTES];
    uint32_t stamp; /* 1 + the cell's position, shifted left by 8, and the number of bytes used */
};

struct ring_memory {
    /* Each group has a pair of cache lines to itself, since CPUs fetch lines in pairs. */
    _Alignas(128) uint32_t cells_read, data_read;
    _Alignas(128) uint32_t reader_sleeps; /* so the writer must ring the bell */
    _Alignas(128) uint32_t writer_waits;  /* for room, so the reader must */
    _Alignas(4096) struct ring_cell cells[RING_CELLS];
    uint8_t data[RING_DATA_SIZE];
};

struct ring_out {
    struct ring_memory *memory;
    uint32_t cells_written, data_written;
    uint32_t cells_read, data_read; /* as last seen */
    struct verbs_path path;         /* the one that the reader knows */
    uint32_t used;
    uint8_t open[RING_CELL_BYTES]; /* the next cell, built where the reader is not looking */
};

struct ring_in {
    struct ring_memory *memory;
    uint32_t cells_read, data_read;
    struct verbena_route route;
};

/* As in struct roce_network. */
int32_t ring_room(struct ring_out *ring);
bool ring_write(struct ring_out *ring, const struct roce_burst *burst);

/* Shows the reader all that has been written. Returns whether it must be woken. */
bool ring_publish(struct ring_out *ring);

static inline bool ring_readable(const struct ring_in *ring)
{
    const struct ring_cell *cell = &ring->memory->cells[ring->cells_read % RING_CELLS];

    /* Pairs with the writer's release of the stamp, which follows the cell and its payload. */
    return __atomic_load_n(&cell->stamp, __ATOMIC_ACQUIRE) >> 8 ==
           ((ring->cells_read + 1) & 0xffffff);
}

/* Hands a bounded number of bursts to roce_receive. Returns false if the ring holds nonsense. */
bool ring_read(struct ring_in *ring);

/* Takes the request for a bell, if the flag holds one. */
static inline bool ring_take_flag(uint32_t *flag)
{
    return __atomic_load_n(flag, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(flag, 0, __ATOMIC_RELAXED);
}
