#include "watch/journal/reader.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/memory.h"

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)

static bool damaged(struct journal_reader *reader, const char *what)
{
    reader->damage = reader->damage ?: what;
    return false;
}

static bool check_header(struct journal_reader *reader)
{
    if (LOAD(reader->memory->header.magic) != JOURNAL_MAGIC)
        return damaged(reader, "its header is overwritten");
    if (LOAD(reader->memory->header.version) != JOURNAL_VERSION)
        return damaged(reader, "its header names another release");
    return true;
}

bool journal_reader_open(struct journal_reader *reader, struct journal_layout *memory)
{
    *reader = (struct journal_reader){.memory = memory};
    return check_header(reader);
}

static void terminate(struct journal_qp_info *info)
{
    info->device[sizeof(info->device) - 1] = '\0';
}

static bool is_sound(enum journal_lane lane, struct journal_record *record)
{
    struct journal_failure *failure = (struct journal_failure *)record->data;

    if (lane == JOURNAL_CALLS)
        return record->size > offsetof(struct journal_call, text) &&
               !((const char *)record->data)[record->size - 1];
    if (record->size != sizeof(*failure))
        return false;
    terminate(&failure->qp);
    return failure->count <= JOURNAL_RECENT;
}

/* Visits the record at `position`. Returns the room that it takes, or 0 if it makes no sense. */
static size_t visit_record(struct journal_reader *reader, enum journal_lane lane, uint64_t position,
                           uint64_t end, const struct journal_visitor *visitor)
{
    size_t offset = position % JOURNAL_LANE_SIZE, to_wrap = JOURNAL_LANE_SIZE - offset;
    const struct journal_record *shared =
        (const struct journal_record *)((const char *)reader->memory->lanes[lane] + offset);
    uint32_t size = LOAD(shared->size);
    size_t room = size == JOURNAL_WRAP ? to_wrap : journal_record_room(size);

    if (room > to_wrap || room > end - position)
        return 0;
    if (size == JOURNAL_WRAP)
        return room;
    if (size > JOURNAL_MAX_RECORD)
        return 0;
    struct journal_record *record = util_allocate(sizeof(*record) + size);

    *record = (struct journal_record){.size = size};
    memcpy(record->data, shared->data, size);
    if (!is_sound(lane, record))
        room = 0;
    else if (visitor->record)
        visitor->record(visitor->context, lane, record);
    free(record);
    return room;
}

static void visit_records(struct journal_reader *reader, enum journal_lane lane, uint64_t position,
                          uint64_t end, const struct journal_visitor *visitor)
{
    while (position != end) {
        size_t room = visit_record(reader, lane, position, end, visitor);

        if (!room) {
            damaged(reader, "a record is overwritten");
            return;
        }
        position += room;
    }
}

static bool read_lane(struct journal_reader *reader, enum journal_lane lane,
                      const struct journal_visitor *visitor)
{
    struct journal_header *header = &reader->memory->header;
    uint64_t start = reader->read[lane], end = LOAD(header->written[lane]);

    if (end == start)
        return false;
    if (end % sizeof(uint64_t) || end < start || end - start > JOURNAL_LANE_SIZE)
        return damaged(reader, "the end of its records is out of range");
    visit_records(reader, lane, start, end, visitor);
    reader->read[lane] = end;
    __atomic_store_n(&header->read[lane], end, __ATOMIC_RELEASE);
    return true;
}

/* Marks the slot as read, by an id of 0. */
static void visit_slot(struct journal_statistics *slot, const struct journal_visitor *visitor)
{
    if (!LOAD(slot->id))
        return;
    if (visitor->qp) {
        struct journal_statistics *copy =
            util_need(aligned_alloc(_Alignof(struct journal_statistics), sizeof(*copy)));

        memcpy(copy, slot, sizeof(*copy));
        terminate(&copy->info);
        visitor->qp(visitor->context, copy);
        free(copy);
    }
    __atomic_store_n(&slot->id, 0, __ATOMIC_RELAXED);
}

static uint32_t slots_used(const struct journal_reader *reader)
{
    uint32_t used = LOAD(reader->memory->header.slots_used);

    return used <= JOURNAL_MAX_QPS ? used : 0;
}

static bool read_closed(struct journal_reader *reader, uint64_t end,
                        const struct journal_visitor *visitor)
{
    struct journal_layout *memory = reader->memory;
    uint32_t used = slots_used(reader);

    if (end == reader->closed_read)
        return false;
    if (end - reader->closed_read > used)
        return damaged(reader, "its count of destroyed QPs is out of range");
    for (; reader->closed_read != end; reader->closed_read++) {
        uint32_t index = LOAD(memory->closed[reader->closed_read % JOURNAL_MAX_QPS]);

        if (index < used)
            visit_slot(&memory->slots[index], visitor);
        else
            damaged(reader, "its list of destroyed QPs is overwritten");
    }
    __atomic_store_n(&memory->header.closed_read, end, __ATOMIC_RELEASE);
    return true;
}

bool journal_read(struct journal_reader *reader, const struct journal_visitor *visitor)
{
    /* Loaded first, so that a QP's failure is visited before the QP. */
    uint64_t closed = LOAD(reader->memory->header.closed_written);
    bool any = false;

    if (!check_header(reader))
        return false;
    for (enum journal_lane lane = 0; lane < JOURNAL_LANES; lane++)
        any |= read_lane(reader, lane, visitor);
    return read_closed(reader, closed, visitor) || any;
}

static void visit_block(struct journal_reader *reader, const struct journal_block *shared,
                        const struct journal_visitor *visitor)
{
    struct journal_block block = {.count = LOAD(shared->count)};

    if (block.count > JOURNAL_BLOCK_REQUESTS) {
        damaged(reader, "its timeline is overwritten");
    } else if (block.count) {
        block.qp_id = shared->qp_id;
        block.receive = shared->receive != 0;
        memcpy(block.requests, shared->requests, block.count * sizeof(block.requests[0]));
        visitor->block(visitor->context, &block);
    }
}

void journal_read_rest(struct journal_reader *reader, const struct journal_visitor *visitor)
{
    struct journal_layout *memory = reader->memory;

    if (!check_header(reader))
        return;
    journal_read(reader, visitor);
    uint32_t slots = LOAD(memory->header.slots_used), blocks = LOAD(memory->header.blocks_used);

    if (slots > JOURNAL_MAX_QPS || blocks > JOURNAL_BLOCKS) {
        damaged(reader, "its count of QPs or of requests is out of range");
        return;
    }
    for (uint32_t i = 0; i < slots; i++)
        visit_slot(&memory->slots[i], visitor);
    for (uint32_t i = 0; i < blocks && visitor->block; i++)
        visit_block(reader, &memory->blocks[i], visitor);
}

uint64_t journal_total(const struct journal_reader *reader, enum journal_total total)
{
    const struct journal_header *header = &reader->memory->header;

    return LOAD(header->magic) == JOURNAL_MAGIC ? LOAD(header->totals[total]) : 0;
}

void journal_add_bytes(const struct journal_statistics *qp, uint64_t *sent, uint64_t *received)
{
    for (unsigned i = 0; i < JOURNAL_SEND_OPERATIONS; i++)
        *(i == JOURNAL_READ ? received : sent) += LOAD(qp->posted.traffic[i].bytes);
    for (size_t i = 0; i < UTIL_COUNT(qp->received.traffic); i++)
        *received += LOAD(qp->received.traffic[i].bytes);
}

void journal_sample(const struct journal_reader *reader, uint64_t *sent, uint64_t *received)
{
    const struct journal_statistics *slots = reader->memory->slots;

    for (uint32_t i = 0, used = slots_used(reader); i < used; i++)
        if (LOAD(slots[i].id))
            journal_add_bytes(&slots[i], sent, received);
}

void journal_limit_timeline(struct journal_reader *reader, uint64_t requests)
{
    uint64_t blocks = UTIL_MIN(requests / JOURNAL_BLOCK_REQUESTS + 1, JOURNAL_BLOCKS);

    __atomic_store_n(&reader->memory->header.blocks_withheld, JOURNAL_BLOCKS - (uint32_t)blocks,
                     __ATOMIC_RELAXED);
}
