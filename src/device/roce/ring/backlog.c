#include "device/roce/ring/backlog.h"

#include <sys/mman.h>

#include "common/util/sealed.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/roce/ring/ring.h"
#include "wire/ib_codec.h"

/* Its payload follows it. */
struct record {
    uint32_t length, mtu;
    struct verbena_route path;
    uint8_t headers[VERBENA_IB_HEADERS_MAX];
};

enum {
    CAPACITY = 32 * 1024 * 1024,
    LARGEST_RECORD = sizeof(struct record) + RING_MAX_BURST,
};

/* Positions run freely. A record that starts near the end runs on past CAPACITY. */
struct backlog_memory {
    uint32_t head, tail;
    uint8_t bytes[CAPACITY + LARGEST_RECORD];
};

static uint8_t *place_of(const struct ring_backlog *backlog, uint32_t position)
{
    return backlog->memory->bytes + position % CAPACITY;
}

static struct backlog_memory *make_memory(int socket)
{
    const size_t size = sizeof(struct backlog_memory);
    int file = -1, saved = errno;
    void *memory = util_sealed_create("verbena-backlog", size, &file);

    if (memory)
        util_send_files(socket, "", 1, &file, 1);
    else
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    util_close(&file);
    errno = saved;
    return memory == MAP_FAILED ? NULL : memory;
}

bool UTIL_COLD roce_backlog_has_room(struct ring_backlog *backlog, int socket)
{
    if (!backlog->memory)
        backlog->memory = make_memory(socket);
    return backlog->memory && backlog->tail - backlog->head <= CAPACITY - LARGEST_RECORD;
}

bool UTIL_COLD roce_backlog_add(struct ring_backlog *backlog, const struct roce_burst *burst)
{
    struct record record = {burst->packet.payload_length, burst->mtu, *burst->path, {0}};
    uint8_t *place = place_of(backlog, backlog->tail);

    wire_ib_write(record.headers, &burst->packet);
    memcpy(place, &record, sizeof(record));
    if (record.length && !verbs_gather(place + sizeof(record), burst->data))
        return false;
    backlog->tail += sizeof(record) + record.length;
    __atomic_store_n(&backlog->memory->tail, backlog->tail, __ATOMIC_RELEASE);
    return true;
}

/* Copies the oldest record, and returns its payload; or NULL if the other side has scribbled. */
static const uint8_t *next_record(struct ring_backlog *backlog, struct record *record)
{
    const uint8_t *place = place_of(backlog, backlog->head);

    memcpy(record, place, sizeof(*record));
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    if (record->length > RING_MAX_BURST || record->mtu < ROCE_MIN_MTU ||
        record->mtu > ROCE_MAX_MTU || (record->mtu & (record->mtu - 1)) ||
        !verbena_opcodes[record->headers[0]].header_length ||
        sizeof(*record) + record->length > backlog->tail - backlog->head) {
        backlog->head = backlog->tail;
        return NULL;
    }
    backlog->head += sizeof(*record) + record->length;
    return place + sizeof(*record);
}

void UTIL_COLD roce_backlog_take(struct ring_backlog *backlog,
                                 bool (*take)(void *context, const struct roce_burst *burst),
                                 void *context)
{
    struct record record;
    const uint8_t *payload = next_record(backlog, &record);
    struct verbs_iov data = {1, {{(void *)payload, record.length}}};
    struct roce_burst burst = {.data = &data, .path = &record.path, .mtu = record.mtu};

    /* First, so that a writer that is killed here delivers no message twice. */
    __atomic_store_n(&backlog->memory->head, backlog->head, __ATOMIC_RELEASE);
    if (payload) {
        wire_ib_read(&burst.packet, record.headers, record.headers[0], payload, record.length);
        take(context, &burst);
    }
    if (!roce_backlog_is_empty(backlog))
        return;
    /* That zeroes the shared positions too. */
    if (!util_syscall(SYS_madvise, (long)backlog->memory, sizeof(*backlog->memory), MADV_REMOVE, 0,
                      0))
        backlog->head = backlog->tail = 0;
}

void UTIL_COLD roce_backlog_adopt(struct ring_backlog *backlog, int fd)
{
    if (!backlog->memory)
        backlog->memory = util_sealed_map(fd, sizeof(*backlog->memory), PROT_READ);
}

void UTIL_COLD roce_backlog_receive(struct ring_backlog *backlog, struct roce_device *roce)
{
    if (!backlog->memory)
        return;
    backlog->tail = __atomic_load_n(&backlog->memory->tail, __ATOMIC_ACQUIRE);
    backlog->head = __atomic_load_n(&backlog->memory->head, __ATOMIC_RELAXED);
    while (!roce_backlog_is_empty(backlog) && backlog->tail - backlog->head <= CAPACITY) {
        struct record record;
        const uint8_t *payload = next_record(backlog, &record);

        record.path.source_port = record.path.destination_port = VERBENA_ROCE_PORT;
        if (payload)
            roce_receive_raw(roce, &record.path, record.headers, payload, record.length,
                             record.mtu);
    }
}

void roce_backlog_close(struct ring_backlog *backlog)
{
    if (backlog->memory)
        munmap(backlog->memory, sizeof(*backlog->memory));
    *backlog = (struct ring_backlog){0};
}
