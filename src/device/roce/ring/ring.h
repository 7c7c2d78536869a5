/*
 * A ring in shared memory that carries bursts one way between two processes of a host.
 *
 * Headers, and payloads that are small enough, travel in cells of one cache line, which the reader
 * polls directly; larger payloads lie in order in a second area. Each side keeps its own positions,
 * and treats all that it reads from the shared memory as untrusted.
 */
#pragma once

#include "device/roce/ring/stores.h"

enum {
    RING_VERSION = 3,
    RING_CELLS = 1024,
    RING_CELL_BYTES = 60,
    RING_RUN = 16, /* cells that are published together */
    RING_DATA_SIZE = 4096 * 1024,
    RING_NARROW_SIZE = 512 * 1024, /* all of the area that is touched until the ring is widened */
    RING_READS_PER_LAP = 64,       /* so many calls of roce_ring_read empty a full ring */
    RING_MAX_BURST = 32 * 1024, /* so that the reader copies one while the writer copies the next */
};

/* A stamp holds the bytes used, the cells that follow in its run, and 1 + the cell's position. */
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
    _Alignas(128) uint32_t reader_sleeps; /* so the writer must ring the bell */
    _Alignas(128) uint32_t writer_waits;  /* for room, so the reader must */
    _Alignas(128) uint32_t state;
    _Alignas(4096) struct ring_cell cells[RING_CELLS];
    uint8_t data[RING_DATA_SIZE];
};

struct ring_out {
    struct ring_memory *memory;
    uint32_t cells_written, data_written;
    uint32_t cells_read, data_read; /* as last seen */
    struct verbena_route path;      /* the one that the reader knows */
    struct roce_stores stores;
    uint64_t streamed, streamed_since; /* of whole bursts, while it is narrow */
    bool wide, prepared;
    /* The next cells, built out of the reader's sight. Their stamps hold only the bytes used. */
    uint32_t closed;
    struct ring_cell run[RING_RUN];
};

struct ring_in {
    struct ring_memory *memory;
    uint32_t cells_read, data_read;
    struct verbena_route route;
    /* The QP that express.c last found fit for this route, until roce_epoch changes. */
    struct roce_qp *known;
    uint32_t known_number;
    uint64_t known_epoch;
    /* If set, it gets the bursts in place of roce_receive. */
    void (*divert)(struct ring_in *ring, const struct roce_burst *burst);
};

/*
 * Starts winning the next cell's cache line back from the reader, which takes about as long as a
 * program takes to answer a message.
 */
void roce_ring_prepare(struct ring_out *ring);

/* As in struct roce_network. */
int32_t roce_ring_room(struct ring_out *ring);
bool roce_ring_write(struct ring_out *ring, const struct roce_burst *burst);

/* Whether any burst fits, as far as is known without a look at the reader's positions. */
bool roce_ring_has_room(const struct ring_out *ring);

/* Whether the next entry may take this path without naming it first. */
bool roce_ring_follows(const struct ring_out *ring, const struct verbena_route *path);

/* The steps of roce_ring_write, for a caller that builds the headers and copies the payload. */
struct ring_entry {
    uint8_t *headers, *payload;
    struct ring_cell *cell; /* this and the rest are the ring's */
    uint32_t word, size, data_end;
};

/* An entry that is not closed is not sent. */
struct ring_entry roce_ring_open_entry(struct ring_out *ring, uint32_t headers, uint32_t length,
                                       uint32_t mtu);
void roce_ring_close_entry(struct ring_out *ring, const struct ring_entry *entry);

/* Shows the reader all that has been written. Returns whether it must be woken. */
bool roce_ring_publish(struct ring_out *ring);

static inline bool roce_ring_readable(const struct ring_in *ring)
{
    const struct ring_cell *cell = &ring->memory->cells[ring->cells_read % RING_CELLS];

    /* So that the look for more, once this one has come, does not keep the program waiting. */
    __builtin_prefetch(&ring->memory->cells[(ring->cells_read + 1) % RING_CELLS]);
    /* Pairs with the writer's release of the stamp, which follows the cell and its payload. */
    return __atomic_load_n(&cell->stamp, __ATOMIC_ACQUIRE) >> RING_POSITION_SHIFT ==
           (ring->cells_read + 1) << RING_POSITION_SHIFT >> RING_POSITION_SHIFT;
}

/* Hands a bounded number of bursts to roce_receive. Returns false if the ring holds nonsense. */
bool roce_ring_read(struct ring_in *ring);

static inline bool roce_ring_settle(struct ring_memory *memory, enum ring_state state)
{
    return __atomic_compare_exchange_n(&memory->state, &(uint32_t){RING_OFFERED}, state, false,
                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/*
 * Returns the offset from which the memory may be zeroed, and makes the ring narrow again; or 0 if
 * the reader has not read everything.
 */
size_t roce_ring_vacate(struct ring_out *ring);

/* Takes the request for a bell, if the flag holds one. */
static inline bool roce_ring_take_flag(uint32_t *flag)
{
    return __atomic_load_n(flag, __ATOMIC_RELAXED) &&
           __atomic_exchange_n(flag, 0, __ATOMIC_RELAXED);
}
