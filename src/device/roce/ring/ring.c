/* What is in a ring's cells: entries of one word, followed by headers and perhaps a payload. */
#include "device/roce/ring/ring.h"

#include <string.h>

#include "wire/ib_codec.h"

/* An entry's word: the payload's length, log2(MTU / 256), and what follows. */
enum {
    WORD_SIZE = 4,
    LENGTH_MASK = 0xffff,
    MTU_SHIFT = 16,
    IN_DATA = 1 << 20, /* the payload lies in the data area */
    IS_PATH = 1 << 21, /* a struct verbena_route for the entries that follow, and no packet */
};

enum {
    /* A burst may have to close the open cell, name its path in another, and fill a third. */
    CELLS_PER_BURST = 3,
    SPARE_CELLS = 64, /* kept for ACKs and NAKs, some of which get no second chance */
    CELLS_PER_READ = 64,
    DATA_PER_READ = 128 * 1024,
    DATA_ALIGNMENT = 64,
    PUBLISH_AT_ONCE = 1024, /* a payload that the reader should start on at once */
};

/* Where a payload starts: it is never split by the end of the area. */
static uint32_t place_of(uint32_t position, uint32_t length)
{
    uint32_t offset = position % RING_DATA_SIZE;

    return offset + length <= RING_DATA_SIZE ? position : position - offset + RING_DATA_SIZE;
}

static bool has_cells(const struct ring_out *ring, uint32_t cells)
{
    return ring->cells_written + ring->closed - ring->cells_read <= RING_CELLS - cells;
}

/* Whether any burst fits, going by the reader's positions as they were last seen. */
static bool has_room(const struct ring_out *ring)
{
    return has_cells(ring, CELLS_PER_BURST + SPARE_CELLS) &&
           ring->data_written - ring->data_read <= RING_DATA_SIZE - 2 * RING_MAX_BURST;
}

void roce_ring_prepare(struct ring_out *ring)
{
    if (!ring->prepared)
        util_prefetch_to_write(&ring->memory->cells[ring->cells_written % RING_CELLS]);
    ring->prepared = true;
}

int32_t roce_ring_room(struct ring_out *ring)
{
    roce_ring_prepare(ring);
    if (UTIL_LIKELY(has_room(ring)))
        return RING_MAX_BURST;
    /* Pairs with the reader's release: it has finished with what lies before these positions. */
    ring->cells_read = __atomic_load_n(&ring->memory->cells_read, __ATOMIC_ACQUIRE);
    ring->data_read = __atomic_load_n(&ring->memory->data_read, __ATOMIC_ACQUIRE);
    return has_room(ring) ? RING_MAX_BURST : has_cells(ring, CELLS_PER_BURST) ? 0 : ROCE_NO_ROOM;
}

/*
 * Stores to lines that the reader has seen are slow, but overlap if they come together. The first
 * cell goes last, so that the reader does not take lines back while they are being written.
 */
static inline void write_group(struct ring_out *ring)
{
    for (uint32_t i = ring->closed; i--;) {
        uint32_t position = ring->cells_written + i;
        struct ring_cell *cell = &ring->memory->cells[position % RING_CELLS];
        uint32_t stamp = (position + 1) << RING_POSITION_SHIFT | ring->group[i].stamp |
                         (i ? 0 : ring->closed - 1) << RING_FOLLOWING_SHIFT;

        memcpy(cell->bytes, ring->group[i].bytes, RING_CELL_BYTES);
        __atomic_store_n(&cell->stamp, stamp, __ATOMIC_RELEASE);
        ring->group[i].stamp = 0;
    }
    ring->cells_written += ring->closed;
    ring->closed = 0;
    ring->prepared = false;
}

/* Returns the cell that has room for an entry of `size` bytes after its word. */
static inline struct ring_cell *cell_for(struct ring_out *ring, uint32_t size)
{
    if (ring->group[ring->closed].stamp + WORD_SIZE + size > RING_CELL_BYTES &&
        ++ring->closed == RING_GROUP)
        write_group(ring);
    return &ring->group[ring->closed];
}

/* Adds the entry whose `size` bytes have been written at entry_body(cell). */
static inline void add_entry(struct ring_cell *cell, uint32_t word, uint32_t size)
{
    memcpy(cell->bytes + cell->stamp, &word, WORD_SIZE);
    cell->stamp += WORD_SIZE + size;
}

static inline uint8_t *entry_body(struct ring_cell *cell)
{
    return cell->bytes + cell->stamp + WORD_SIZE;
}

static inline void close_group(struct ring_out *ring)
{
    ring->closed += ring->group[ring->closed].stamp != 0;
    write_group(ring);
}

static void UTIL_COLD write_path(struct ring_out *ring, const struct verbena_route *path)
{
    struct ring_cell *cell = cell_for(ring, sizeof(*path));

    ring->path = *path;
    memcpy(entry_body(cell), path, sizeof(*path));
    add_entry(cell, IS_PATH, sizeof(*path));
}

bool roce_ring_write(struct ring_out *ring, const struct roce_burst *burst)
{
    uint32_t length = burst->packet.payload_length;
    uint32_t headers = verbena_opcodes[burst->packet.opcode].header_length;
    bool in_data = WORD_SIZE + headers + length > RING_CELL_BYTES;
    uint32_t size = headers + (in_data ? 0 : (uint32_t)util_align(length, 4));
    uint32_t word = length | (in_data ? IN_DATA : 0), place = 0;

    if (length > ROCE_MIN_MTU)
        word |= (uint32_t)__builtin_ctz(burst->mtu / ROCE_MIN_MTU) << MTU_SHIFT;
    if (UTIL_UNLIKELY(!roce_same_path(&ring->path, burst->path)))
        write_path(ring, burst->path);
    struct ring_cell *cell = cell_for(ring, size);
    uint8_t *payload = entry_body(cell) + headers;

    wire_ib_write(entry_body(cell), &burst->packet);
    if (in_data) {
        place = place_of(ring->data_written, length);
        payload = &ring->memory->data[place % RING_DATA_SIZE];
    }
    if (burst->is_inline)
        util_copy_short(payload, burst->data->iov[0].iov_base, length);
    else if (length && !verbs_gather(payload, burst->data))
        return false;
    add_entry(cell, word, size);
    if (in_data)
        ring->data_written = place + (uint32_t)util_align(length, DATA_ALIGNMENT);
    if (length > PUBLISH_AT_ONCE)
        close_group(ring);
    return true;
}

bool roce_ring_publish(struct ring_out *ring)
{
    close_group(ring);
    /* Pairs with the reader's fence before it sleeps: it sees the cell, or we see its flag. */
    util_full_fence();
    return roce_ring_take_flag(&ring->memory->reader_sleeps);
}

size_t roce_ring_vacate(struct ring_out *ring)
{
    const uint32_t positions = UINT32_C(1) << (32 - RING_POSITION_SHIFT);

    if (__atomic_load_n(&ring->memory->cells_read, __ATOMIC_ACQUIRE) != ring->cells_written)
        return 0;
    /* A zeroed cell has the stamp of the last position before they wrap: not in this lap, then. */
    return ring->cells_written % positions < positions - RING_CELLS
               ? offsetof(struct ring_memory, cells)
               : offsetof(struct ring_memory, data);
}

static void read_path(struct ring_in *ring, const uint8_t *bytes)
{
    memcpy(&ring->route, bytes, sizeof(ring->route));

    ring->route.source_port = ring->route.destination_port = VERBENA_ROCE_PORT;
}

static void UTIL_COLD divert(struct ring_in *ring, const uint8_t *headers, const uint8_t *payload,
                             uint32_t length, uint32_t mtu)
{
    struct verbs_iov data = {1, {{(void *)payload, length}}};
    struct roce_burst burst = {.data = &data, .path = &ring->route, .mtu = mtu};

    wire_ib_read(&burst.packet, headers, headers[0], payload, length);
    if (mtu <= ROCE_MAX_MTU)
        ring->divert(ring->context, &burst);
}

/* Takes the entry that has `left` bytes at most after its word. Returns their number, or -1. */
static inline int read_entry(struct ring_in *ring, uint32_t word, const uint8_t *bytes,
                             uint32_t left)
{
    if (UTIL_UNLIKELY(word & IS_PATH)) {
        if (left < sizeof(struct verbena_route))
            return -1;
        read_path(ring, bytes);
        return sizeof(struct verbena_route);
    }
    uint32_t length = word & LENGTH_MASK, headers = verbena_opcodes[bytes[0]].header_length;
    uint32_t size = headers + (word & IN_DATA ? 0 : (uint32_t)util_align(length, 4));
    const uint8_t *payload = bytes + headers;

    if (UTIL_UNLIKELY(!headers || size > left || length > RING_MAX_BURST))
        return -1;
    if (word & IN_DATA) {
        uint32_t place = place_of(ring->data_read, length);

        payload = &ring->memory->data[place % RING_DATA_SIZE];
        ring->data_read = place + (uint32_t)util_align(length, DATA_ALIGNMENT);
    }
    uint32_t mtu = (uint32_t)ROCE_MIN_MTU << (word >> MTU_SHIFT & 7);
    if (UTIL_UNLIKELY(ring->divert != NULL))
        divert(ring, bytes, payload, length, mtu);
    else
        roce_receive_raw(ring->roce, &ring->route, bytes, payload, length, mtu);
    return (int)size;
}

static inline bool read_cell(struct ring_in *ring)
{
    /* A private copy, which the writer cannot change between a check and its use. */
    struct {
        struct ring_cell cell;
        uint8_t slack[8];
    } copy;

    copy.cell = ring->memory->cells[ring->cells_read++ % RING_CELLS];
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    const uint8_t *bytes = (const uint8_t *)&copy;
    uint32_t used = copy.cell.stamp & RING_USED_MASK, word;

    if (used > RING_CELL_BYTES)
        return false;
    for (uint32_t i = 0; i < (copy.cell.stamp >> RING_FOLLOWING_SHIFT) % RING_GROUP; i++)
        __builtin_prefetch(&ring->memory->cells[(ring->cells_read + i) % RING_CELLS]);
    for (uint32_t at = 0; at + WORD_SIZE < used;) {
        memcpy(&word, bytes + at, WORD_SIZE);
        at += WORD_SIZE;
        int size = read_entry(ring, word, bytes + at, used - at);
        if (size < 0)
            return false;
        at += (uint32_t)size;
    }
    return true;
}

UTIL_OUT_OF_LINE UTIL_FLAT bool roce_ring_read(struct ring_in *ring)
{
    uint32_t start = ring->data_read;

    for (int cells = 0; cells < CELLS_PER_READ && ring->data_read - start < DATA_PER_READ &&
                        roce_ring_readable(ring);
         cells++) {
        if (!read_cell(ring))
            return false;
        __atomic_store_n(&ring->memory->data_read, ring->data_read, __ATOMIC_RELEASE);
        __atomic_store_n(&ring->memory->cells_read, ring->cells_read, __ATOMIC_RELEASE);
    }
    return true;
}
