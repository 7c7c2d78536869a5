/* What is in a ring's cells: entries of one word, followed by headers and perhaps a payload. */
#include "transport/roce/ring.h"

#include <string.h>

/* An entry's word: the payload's length, log2(MTU / 256), and what follows. */
enum {
    WORD_SIZE = 4,
    LENGTH_MASK = 0xffff,
    MTU_SHIFT = 16,
    IN_DATA = 1 << 20, /* the payload lies in the data area */
    IS_PATH = 1 << 21, /* a struct verbs_path for the entries that follow, and no packet */
};

enum {
    /* A burst may have to close the open cell, name its path in another, and fill a third. */
    CELLS_PER_BURST = 3,
    SPARE_CELLS = 64, /* kept for ACKs and NAKs, some of which get no second chance */
    CELLS_PER_READ = 64,
    DATA_PER_READ = 128 * 1024,
    DATA_ALIGNMENT = 64,
    WORTH_A_RUN = 1024, /* a payload that the reader should start on at once */
};

/* Where a payload starts: it is never split by the end of the area. */
static uint32_t place_of(uint32_t position, uint32_t length)
{
    uint32_t left = RING_DATA_SIZE - position % RING_DATA_SIZE;

    return length <= left ? position : position + left;
}

static bool has_cells(const struct ring_out *ring, uint32_t cells)
{
    return ring->cells_written + ring->closed - ring->cells_read <= RING_CELLS - cells;
}

static bool has_room(const struct ring_out *ring)
{
    return has_cells(ring, CELLS_PER_BURST + SPARE_CELLS) &&
           place_of(ring->data_written, RING_MAX_BURST) - ring->data_read <=
               RING_DATA_SIZE - RING_MAX_BURST;
}

int32_t roce_ring_room(struct ring_out *ring)
{
    /* Winning the line back from the reader takes longer than building what goes into it. */
    if (!ring->closed && !ring->run[0].stamp)
        util_prefetch_to_write(&ring->memory->cells[ring->cells_written % RING_CELLS]);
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
static inline void write_run(struct ring_out *ring)
{
    for (uint32_t i = ring->closed; i--;) {
        uint32_t position = ring->cells_written + i;
        struct ring_cell *cell = &ring->memory->cells[position % RING_CELLS];
        uint32_t stamp = (position + 1) << RING_POSITION_SHIFT | ring->run[i].stamp |
                         (i ? 0 : ring->closed - 1) << RING_FOLLOWING_SHIFT;

        memcpy(cell->bytes, ring->run[i].bytes, RING_CELL_BYTES);
        __atomic_store_n(&cell->stamp, stamp, __ATOMIC_RELEASE);
        ring->run[i].stamp = 0;
    }
    ring->cells_written += ring->closed;
    ring->closed = 0;
}

/* Returns the cell that has room for an entry of `size` bytes after its word. */
static inline struct ring_cell *cell_for(struct ring_out *ring, uint32_t size)
{
    if (ring->run[ring->closed].stamp + WORD_SIZE + size > RING_CELL_BYTES &&
        ++ring->closed == RING_RUN)
        write_run(ring);
    return &ring->run[ring->closed];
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

static inline void close_run(struct ring_out *ring)
{
    ring->closed += ring->run[ring->closed].stamp != 0;
    write_run(ring);
}

static inline bool same_path(const struct verbs_path *a, const struct verbs_path *b)
{
    return memcmp(&a->local, &b->local, sizeof(a->local)) == 0 &&
           a->traffic_class == b->traffic_class && a->hop_limit == b->hop_limit &&
           memcmp(&a->remote, &b->remote, sizeof(a->remote)) == 0;
}

bool roce_ring_write(struct ring_out *ring, const struct roce_burst *burst)
{
    uint32_t length = burst->packet.payload_length;
    uint32_t headers = verbena_opcodes[burst->packet.opcode].header_length;
    bool in_data = WORD_SIZE + headers + length > RING_CELL_BYTES;
    uint32_t size = headers + (in_data ? 0 : (uint32_t)util_align(length, 4));
    uint32_t word =
        length | (uint32_t)(__builtin_ctz(burst->mtu) - 8) << MTU_SHIFT | (in_data ? IN_DATA : 0);

    if (UTIL_UNLIKELY(!same_path(&ring->path, burst->path))) {
        struct ring_cell *cell = cell_for(ring, sizeof(ring->path));

        ring->path = *burst->path;
        memcpy(entry_body(cell), &ring->path, sizeof(ring->path));
        add_entry(cell, IS_PATH, sizeof(ring->path));
    }
    struct ring_cell *cell = cell_for(ring, size);
    uint8_t *entry = entry_body(cell);
    uint32_t place = place_of(ring->data_written, length);

    verbena_ib_build(entry, &burst->packet);
    if (in_data ? !roce_ring_copy(&ring->copier, &ring->memory->data[place % RING_DATA_SIZE],
                                  burst->data)
                : length && !verbs_gather(entry + headers, burst->data))
        return false;
    add_entry(cell, word, size);
    if (in_data)
        ring->data_written = place + (uint32_t)util_align(length, DATA_ALIGNMENT);
    if (length > WORTH_A_RUN)
        close_run(ring);
    return true;
}

bool roce_ring_publish(struct ring_out *ring)
{
    close_run(ring);
    /* Pairs with the reader's fence before it sleeps: either it sees the cell, or we see its flag.
     */
    util_full_fence();
    return roce_ring_take_flag(&ring->memory->reader_sleeps);
}

static void read_path(struct ring_in *ring, const uint8_t *bytes)
{
    struct verbs_path path;

    memcpy(&path, bytes, sizeof(path));
    ring->route = (struct verbena_route){.source = path.local,
                                         .destination = path.remote,
                                         .source_port = VERBENA_ROCE_PORT,
                                         .destination_port = VERBENA_ROCE_PORT,
                                         .traffic_class = path.traffic_class,
                                         .hop_limit = path.hop_limit};
}

/* Takes the entry that has `left` bytes at most after its word. Returns their number, or -1. */
static inline int read_entry(struct ring_in *ring, uint32_t word, const uint8_t *bytes,
                             uint32_t left)
{
    if (UTIL_UNLIKELY(word & IS_PATH)) {
        if (left < sizeof(struct verbs_path))
            return -1;
        read_path(ring, bytes);
        return sizeof(struct verbs_path);
    }
    uint32_t length = word & LENGTH_MASK, headers = verbena_opcodes[bytes[0]].header_length;
    uint32_t size = headers + (word & IN_DATA ? 0 : (uint32_t)util_align(length, 4));
    struct roce_arrival arrival;

    /* The parser is shown the headers alone, as if the pad and an ICRC followed at once. */
    if (UTIL_UNLIKELY(size > left || length > RING_MAX_BURST ||
                      verbena_ib_parse(&arrival.packet, bytes,
                                       headers + verbena_ib_pad(length) + VERBENA_ICRC_SIZE)))
        return -1;
    arrival.packet.payload = bytes + headers;
    arrival.packet.payload_length = length;
    if (word & IN_DATA) {
        uint32_t place = place_of(ring->data_read, length);

        arrival.packet.payload = &ring->memory->data[place % RING_DATA_SIZE];
        ring->data_read = place + (uint32_t)util_align(length, DATA_ALIGNMENT);
    }
    arrival.route = &ring->route;
    arrival.psns = roce_psns(length, 256U << (word >> MTU_SHIFT & 7));
    arrival.ipv4_id = 0;
    roce_receive(&arrival);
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
    for (uint32_t i = 0; i < (copy.cell.stamp >> RING_FOLLOWING_SHIFT) % RING_RUN; i++)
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

UTIL_FLAT bool roce_ring_read(struct ring_in *ring)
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
