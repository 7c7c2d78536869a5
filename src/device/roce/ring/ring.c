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
    FENCED = 1 << 22,  /* and then the number of a fence */
};

enum {
    /* A burst may have to close the open cell, name its path in another, and fill a third. */
    CELLS_PER_BURST = 3,
    SPARE_CELLS = 64, /* kept for ACKs and NAKs, some of which get no second chance */
    CELLS_PER_READ = 64,
    DATA_PER_READ = 128 * 1024,
    DATA_ALIGNMENT = 64,
    LEAST_JOINED = 2048,
};

/* Returns the next payload, and moves past it. It is never split by the end of the area. */
static uint8_t *take_data(struct ring_memory *memory, uint32_t *position, uint32_t length)
{
    uint32_t offset = *position % RING_DATA_SIZE;
    uint32_t start = *position + (offset + length <= RING_DATA_SIZE ? 0 : RING_DATA_SIZE - offset);

    *position = start + (uint32_t)util_align(length, DATA_ALIGNMENT);
    return &memory->data[start % RING_DATA_SIZE];
}

static UTIL_OUT_OF_LINE void write_joined(struct ring_out *ring)
{
    memcpy(&ring->memory->data[ring->joined_at], ring->memory->joined, ring->joined);
    ring->joined = 0;
}

/*
 * Each copy into the data area waits for lines that the reader's core holds, for as long as several
 * KiB take. So payloads of middle size that follow another are first joined, and go in one copy.
 * Returns where to put the payload that belongs at `place`.
 */
static UTIL_OUT_OF_LINE uint8_t *join(struct ring_out *ring, const uint8_t *place, uint32_t length)
{
    uint32_t offset = (uint32_t)(place - ring->memory->data);

    if (ring->joined && offset != ring->joined_at + ring->joined)
        write_joined(ring);
    if (!ring->joined)
        ring->joined_at = offset;
    ring->joined += (uint32_t)util_align(length, DATA_ALIGNMENT);
    return &ring->memory->joined[offset - ring->joined_at];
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
    if (ring->prepared)
        return;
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
    struct ring_cell *cells = ring->memory->cells;
    uint32_t end = ring->cells_written += ring->closed;

    if (ring->joined)
        write_joined(ring);
    if (ring->closed)
        ring->group[0].stamp |= (ring->closed - 1) << RING_FOLLOWING_SHIFT;
    for (struct ring_cell *built = ring->group + ring->closed; built != ring->group; end--) {
        struct ring_cell *cell = &cells[(end - 1) % RING_CELLS];

        built--;
        memcpy(cell->bytes, built->bytes, RING_CELL_BYTES);
        __atomic_store_n(&cell->stamp, end << RING_POSITION_SHIFT | built->stamp, __ATOMIC_RELEASE);
        built->stamp = 0;
    }
    ring->closed = 0;
    ring->data_shown = ring->data_written;
    ring->prepared = false;
}

/* Adds an entry to the open cell, or opens the next. Returns the `size` bytes after its word. */
static inline uint8_t *add_entry(struct ring_out *ring, uint32_t word, uint32_t size)
{
    struct ring_cell *cell = ring->group + ring->closed;

    if (cell->stamp + WORD_SIZE + size > RING_CELL_BYTES) {
        if (UTIL_UNLIKELY(++ring->closed == RING_GROUP))
            write_group(ring);
        cell = ring->group + ring->closed;
    }
    uint8_t *entry = cell->bytes + cell->stamp;

    cell->stamp += WORD_SIZE + size;
    memcpy(entry, &word, WORD_SIZE);
    return entry + WORD_SIZE;
}

static inline void close_group(struct ring_out *ring)
{
    ring->closed += ring->group[ring->closed].stamp != 0;
    write_group(ring);
}

static void UTIL_COLD write_path(struct ring_out *ring, const struct verbena_route *path)
{
    uint32_t fence_size = ring->fence ? sizeof(ring->fence) : 0;
    uint8_t *body =
        add_entry(ring, IS_PATH | (ring->fence ? FENCED : 0), sizeof(*path) + fence_size);

    memcpy(body, path, sizeof(*path));
    memcpy(body + sizeof(*path), &ring->fence, fence_size);
    ring->path = *path;
    ring->fence = 0;
}

void roce_ring_fence(struct ring_out *ring, uint32_t number)
{
    ring->fence = number;
    memset(&ring->path, 0xff, sizeof(ring->path)); /* which no burst has */
}

bool roce_ring_write(struct ring_out *ring, const struct roce_burst *burst)
{
    uint32_t length = burst->packet.payload_length;
    uint32_t headers = verbena_opcodes[burst->packet.opcode].header_length;
    bool in_data = WORD_SIZE + headers + length > RING_CELL_BYTES;
    uint32_t size = headers + (in_data ? 0 : (uint32_t)util_align(length, 4));
    uint32_t word = length | (in_data ? IN_DATA : 0), data_written = ring->data_written;

    if (length > ROCE_MIN_MTU)
        word |= (uint32_t)__builtin_ctz(burst->mtu / ROCE_MIN_MTU) << MTU_SHIFT;
    if (UTIL_UNLIKELY(!roce_same_path(&ring->path, burst->path)))
        write_path(ring, burst->path);
    uint8_t *body = add_entry(ring, word, size), *payload = body + headers;

    wire_ib_write(body, &burst->packet);
    if (in_data) {
        payload = take_data(ring->memory, &ring->data_written, length);
        if (length >= LEAST_JOINED && length <= RING_MOST_JOINED &&
            data_written != ring->data_published)
            payload = join(ring, payload, length);
    }
    if (burst->is_inline)
        util_copy_short(payload, burst->data->iov[0].iov_base, length);
    else if (length && UTIL_UNLIKELY(!verbs_gather(payload, burst->data))) {
        ring->group[ring->closed].stamp -= WORD_SIZE + size;
        ring->data_written = data_written;
        write_joined(ring); /* later, it could overwrite the payload that takes this one's place */
        return false;
    }
    if (in_data && ring->data_written - ring->data_shown >= RING_MAX_BURST)
        close_group(ring);
    return true;
}

bool roce_ring_publish(struct ring_out *ring)
{
    close_group(ring);
    ring->data_published = ring->data_written;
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

/* Has the reading of this cell go on later, at `offset`. Returns -1. */
static int UTIL_COLD stop(struct ring_in *ring, uint32_t offset)
{
    ring->cells_read--;
    ring->resume = offset;
    ring->stopped = true;
    return -1;
}

static int UTIL_COLD read_path(struct ring_in *ring, uint32_t word, const uint8_t *bytes,
                               uint32_t offset, uint32_t left)
{
    uint32_t size = sizeof(ring->route) + (word & FENCED ? sizeof(ring->fence) : 0);

    if (left < size)
        return -1;
    memcpy(&ring->route, bytes, sizeof(ring->route));
    ring->route.source_port = ring->route.destination_port = VERBENA_ROCE_PORT;
    if (!(word & FENCED) || ring->divert)
        return (int)size;
    memcpy(&ring->fence, bytes + sizeof(ring->route), sizeof(ring->fence));
    return stop(ring, offset + size);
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

/*
 * Takes the entry that has `left` bytes at most after its word, from `offset` in its cell. Returns
 * their number; or -1 if it is malformed, or the ring has stopped.
 */
static inline int read_entry(struct ring_in *ring, uint32_t word, const uint8_t *bytes,
                             uint32_t offset, uint32_t left)
{
    if (UTIL_UNLIKELY(word & IS_PATH))
        return read_path(ring, word, bytes, offset, left);
    uint32_t length = word & LENGTH_MASK, headers = verbena_opcodes[bytes[0]].header_length;
    uint32_t size = headers + (word & IN_DATA ? 0 : (uint32_t)util_align(length, 4));
    const uint8_t *payload = bytes + headers;

    if (UTIL_UNLIKELY(!headers || size > left))
        return -1;
    if (!ring->divert && roce_is_stray(ring->roce, bytes))
        return stop(ring, offset - WORD_SIZE);
    if (word & IN_DATA) {
        if (length > RING_MAX_BURST)
            return -1;
        payload = take_data(ring->memory, &ring->data_read, length);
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
        uint8_t bytes[RING_CELL_BYTES];
        uint32_t stamp;
        uint8_t slack[8];
    } copy;

    memcpy(&copy, &ring->memory->cells[ring->cells_read++ % RING_CELLS], sizeof(struct ring_cell));
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    const uint8_t *bytes = (const uint8_t *)&copy;
    uint32_t used = copy.stamp & RING_USED_MASK, word;

    if (used > RING_CELL_BYTES)
        return false;
    for (uint32_t i = 0; i < (copy.stamp >> RING_FOLLOWING_SHIFT) % RING_GROUP; i++)
        __builtin_prefetch(&ring->memory->cells[(ring->cells_read + i) % RING_CELLS]);
    const uint8_t *end = bytes + used;

    if (UTIL_UNLIKELY(ring->resume)) {
        bytes += ring->resume;
        ring->resume = 0;
    }
    while ((bytes += WORD_SIZE) < end) {
        memcpy(&word, bytes - WORD_SIZE, WORD_SIZE);
        int size =
            read_entry(ring, word, bytes, (uint32_t)(bytes - copy.bytes), (uint32_t)(end - bytes));
        if (size < 0)
            return false;
        bytes += size;
    }
    return true;
}

UTIL_OUT_OF_LINE UTIL_FLAT bool roce_ring_read(struct ring_in *ring)
{
    uint32_t start = ring->data_read, end = ring->cells_read + CELLS_PER_READ;

    while (ring->cells_read != end && ring->data_read - start < DATA_PER_READ &&
           roce_ring_readable(ring)) {
        if (!read_cell(ring))
            return ring->stopped;
        __atomic_store_n(&ring->memory->data_read, ring->data_read, __ATOMIC_RELEASE);
        __atomic_store_n(&ring->memory->cells_read, ring->cells_read, __ATOMIC_RELEASE);
    }
    return true;
}
