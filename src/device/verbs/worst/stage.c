/*
 * The data that a CQ withholds from the program's memory. It is always placed in the order in which
 * it arrived, so buffers that overlap end up as they would on any device.
 */
#include "common/util/sys.h"
#include "device/verbs/worst/internal.h"

/* Beyond these, the oldest data shows early. */
#define MOST_BYTES ((size_t)64 << 20)
enum {
    MOST_MESSAGES = 8192
};

/* A device keeps blocks for its next messages, since fresh pages cost more than the copy. */
#define MOST_SPARE_BYTES (sizeof(struct worst_data) + WORST_MOST_OF_MESSAGE)
/* What a withheld block may have beyond twice its data. */
#define MOST_SLACK (64U << 10)

static size_t size_of(const struct worst_data *data)
{
    return sizeof(*data) + data->capacity;
}

static struct worst_data *new_block(uint32_t length)
{
    UTIL_KEEP_ERRNO;
    uint32_t capacity = util_power_of_two(length);
    struct worst_data *data = malloc(sizeof(*data) + capacity);

    if (data)
        data->capacity = capacity;
    return data;
}

static struct worst_data *take_spare(struct verbs_device *device, struct util_list *node)
{
    struct worst_data *data = UTIL_CONTAINER(node, struct worst_data, node);

    util_list_remove(node);
    device->worst_state.spare_bytes -= size_of(data);
    return data;
}

struct worst_data *worst_take_block(struct verbs_device *device, uint32_t capacity)
{
    struct util_list *spare = &device->worst_state.spare;
    struct worst_data *data = util_list_empty(spare) ? NULL : take_spare(device, spare->prev);

    if (!data || data->capacity < capacity) {
        UTIL_KEEP_ERRNO;

        free(data);
        data = new_block(capacity);
        if (!data)
            return NULL;
    }
    data->offset = data->length = data->count = 0;
    return data;
}

void worst_trim_spare_blocks(struct verbs_device *device, size_t most)
{
    while (device->worst_state.spare_bytes > most) {
        UTIL_KEEP_ERRNO;

        free(take_spare(device, device->worst_state.spare.next));
    }
}

void worst_return_block(struct verbs_device *device, struct worst_data *data)
{
    util_list_append(&device->worst_state.spare, &data->node);
    device->worst_state.spare_bytes += size_of(data);
    worst_trim_spare_blocks(device, MOST_SPARE_BYTES);
}

/* Or each CQ that is seldom polled could keep a long message's block for a short one. */
static struct worst_data *shrink(struct verbs_device *device, struct worst_data *data)
{
    struct worst_data *small =
        data->capacity > 2 * data->length + MOST_SLACK ? new_block(data->length) : NULL;

    if (!small)
        return data;
    uint32_t capacity = small->capacity;

    memcpy(small, data, sizeof(*data) + data->length);
    small->capacity = capacity;
    worst_return_block(device, data);
    return small;
}

static uint32_t length_of(const struct worst_piece *piece)
{
    return (uint32_t)(piece->range.end - piece->range.start);
}

/* Where the pages have gone meanwhile, an adapter's bytes would have gone with them. */
static void place(const struct worst_piece *piece, const char *bytes)
{
    const struct verbs_pages *pages = &piece->mr->pages;
    void *memory = (void *)piece->range.start;

    if (!pages->lost_end || !verbs_pages_lost(pages, piece->range.start, length_of(piece))) {
        worst_touch(piece->mr->object.device, NULL, memory, length_of(piece), NOTICE_PLACES);
        verbs_place(memory, bytes, length_of(piece));
    }
    piece->mr->withheld--;
}

static struct worst_data *oldest(const struct worst_cq *worst)
{
    return util_list_first(&worst->withheld, struct worst_data, node);
}

static void show_oldest(struct verbs_cq *cq)
{
    struct worst_cq *worst = cq->worst;
    struct worst_data *data = oldest(worst);
    const char *bytes = data->bytes;

    for (const struct worst_piece *piece = data->pieces; piece < data->pieces + data->count;
         bytes += length_of(piece++)) {
        if (!piece->mr)
            continue;
        if (data->indexed)
            util_intervals_remove(&worst->index, &piece->range);
        place(piece, bytes);
    }
    util_list_remove(&data->node);
    worst->withheld_bytes -= size_of(data);
    worst->withheld_count--;
    worst_return_block(cq->object.device, data);
}

void worst_withhold(struct verbs_cq *cq, struct worst_data *data)
{
    struct worst_cq *worst = cq->worst;

    data = shrink(cq->object.device, data);
    while (worst->withheld_count >= MOST_MESSAGES ||
           worst->withheld_bytes + size_of(data) > MOST_BYTES)
        show_oldest(cq);
    for (uint32_t i = 0; i < data->count; i++)
        if (data->pieces[i].mr)
            data->pieces[i].mr->withheld++;
    data->indexed = false;
    data->time = util_now();
    util_list_append(&worst->withheld, &data->node);
    worst->withheld_bytes += size_of(data);
    worst->withheld_count++;
}

void worst_show_until(struct verbs_cq *cq, uint64_t time)
{
    struct worst_cq *worst = cq->worst;

    while (worst->withheld_count && oldest(worst)->time <= time)
        show_oldest(cq);
}

void worst_show_all(struct verbs_cq *cq)
{
    if (cq)
        worst_show_until(cq, UTIL_NEVER);
}

/* Only now, so that a CQ pays nothing unless a peer reads or writes. */
static void index_new_data(struct worst_cq *worst)
{
    for (struct util_list *node = worst->withheld.prev; node != &worst->withheld;
         node = node->prev) {
        struct worst_data *data = UTIL_CONTAINER(node, struct worst_data, node);

        if (data->indexed)
            return;
        data->indexed = true;
        for (struct worst_piece *piece = data->pieces; piece < data->pieces + data->count; piece++)
            if (piece->mr)
                util_intervals_add(&worst->index, &piece->range);
    }
}

void worst_show_range(struct verbs_cq *cq, uintptr_t address, uint64_t length)
{
    if (!cq || !cq->worst->withheld_count)
        return;
    index_new_data(cq->worst);
    while (util_intervals_next(cq->worst->index, address, address + length, NULL))
        show_oldest(cq);
}
