/*
 * A ring in shared memory that carries bursts one way between two processes of a host.
 *
 * Headers, and payloads that are small enough, travel in cells of one cache line, which the reader
 * polls directly; larger payloads lie in order in a second area. Each side keeps its own positions,
 * and treats all that it reads from the shared memory as untrusted.
 */
#pragma once

#include "device/roce/link.h"

enum {
    RING_VERSION = 7,
    RING_CELLS = 1024,
    RING_CELL_BYTES = 60,
    RING_GROUP = 16, /* cells that are published together */
    RING_DATA_SIZE = 512 * 1024,
    RING_READS_PER_LAP = 64,    /* so many calls of roce_ring_read empty a full ring */
    RING_MAX_BURST = 32 * 1024, /* so that the reader copies one while the writer copies the next */
    RING_MOST_JOINED = 8 * 1024, /* the longest payload that is joined with others */
};

/* A stamp holds the bytes used, the cells that follow in its group, and 1 + the cell's position. */
enum {
    RING_USED_MASK = 0x3f,
    RING_FOLLOWING_SHIFT = 6,
    RING_POSITION_SHIFT = 10
};

struct ring_cell {
    _Alignas(64) uint8_t bytes[RING_CELL_BYTES];
    uint32_t stamp;
};

/* Whichever side first changes it from RING_OFFERED delivers what the ring holds. */
enum ring_state {
    RING_OFFERED,
    RING_ACCEPTED,
    RING_WITHDRAWN,
};

struct ring_memory {
    /* Each group has a pair of cache lines to itself, since CPUs fetch lines in pairs. */
    _Alignas(128) uint32_t cells_read, data_read;
    _Alignas(128) uint32_t reader_sleeps; /* so the writer must ring the doorbell */
    _Alignas(128) uint32_t writer_waits;  /* for room, so the reader must */
    _Alignas(128) uint32_t state;
    uint32_t engine; /* the reader's, for whose QPs the writer means it */
    /* The reader has met a stray, and names the engine of each of its lanes. */
    uint32_t redirects;
    uint8_t engines[VERBS_LANES];
    _Alignas(4096) struct ring_cell cells[RING_CELLS];
    uint8_t data[RING_DATA_SIZE];
    /* The writer's own. It lies here to take pages only while the ring is in use. */
    uint8_t joined[RING_MAX_BURST + RING_MOST_JOINED];
};

struct ring_out {
    struct ring_memory *memory;
    uint32_t cells_written, data_written;
    uint32_t data_shown;            /* data_written when cells were last written */
    uint32_t data_published;        /* and when the ring was last published */
    uint32_t joined_at, joined;     /* where in the data area how many joined bytes belong */
    uint32_t cells_read, data_read; /* as last seen */
    struct verbena_route path;      /* the one that the reader knows */
    uint32_t fence;                 /* goes before the next burst, unless it is 0 */
    bool prepared;
    /* The next cells, built out of the reader's sight. Their stamps hold only the bytes used. */
    uint32_t closed;
    struct ring_cell group[RING_GROUP];
};

struct ring_in {
    struct ring_memory *memory;
    uint32_t cells_read, data_read;
    uint32_t resume; /* the bytes of the next cell that have been read already */
    uint32_t fence;  /* the one at which it has stopped, or 0 */
    bool stopped;    /* at a stray or a fence: clear this to go on */
    struct verbena_route route;
    struct roce_device *roce; /* gets the bursts, unless `divert` is set */
    bool (*divert)(void *context, const struct roce_burst *burst);
    void *context;
};

/*
 * Prefetches the next cell for writing. The reader holds its cache line, and getting that back
 * takes about as long as a program takes to reply to a message.
 */
void roce_ring_prepare(struct ring_out *ring);

/* As in struct roce_link. */
int32_t roce_ring_room(struct ring_out *ring);
bool roce_ring_write(struct ring_out *ring, const struct roce_burst *burst);

/*
 * The next burst may continue what has gone into another ring. The reader stops before it, and
 * first reads its other rings up to their end, or up to a fence with a number that is no lower.
 */
void roce_ring_fence(struct ring_out *ring, uint32_t number);

/* Shows the reader all that has been written. Returns whether it must be woken. */
bool roce_ring_publish(struct ring_out *ring);

static inline bool roce_ring_readable(const struct ring_in *ring)
{
    uint32_t next = ring->cells_read + 1;
    const struct ring_cell *cell = &ring->memory->cells[ring->cells_read % RING_CELLS];

    /* The next cell is tested as soon as this one has been read, and must not miss the cache. */
    __builtin_prefetch(&ring->memory->cells[next % RING_CELLS]);
    /* Pairs with the writer's release of the stamp, which follows the cell and its payload. */
    return __atomic_load_n(&cell->stamp, __ATOMIC_ACQUIRE) >> RING_POSITION_SHIFT ==
           next << RING_POSITION_SHIFT >> RING_POSITION_SHIFT;
}

/* Hands a bounded number of bursts to the protocol. Returns false if the ring is malformed. */
bool roce_ring_read(struct ring_in *ring);

static inline bool roce_ring_settle(struct ring_memory *memory, enum ring_state state)
{
    return __atomic_compare_exchange_n(&memory->state, &(uint32_t){RING_OFFERED}, state, false,
                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/* The offset from which the memory may be zeroed, or 0 if the reader has not read everything. */
size_t roce_ring_vacate(struct ring_out *ring);

/* Takes the request for a doorbell, if the flag holds one. */
static inline bool roce_ring_take_flag(uint32_t *flag)
{
    return __atomic_load_n(flag, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(flag, 0, __ATOMIC_RELAXED);
}
