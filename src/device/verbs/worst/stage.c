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

/* Blocks are kept for the next messages, since fresh pages cost more than the copy. */
#define MOST_SPARE_BYTES (sizeof(struct worst_data) + WORST_MOST_OF_MESSAGE)

static size_t size_of(const struct worst_data *data)
{
    return sizeof(*data) + data->capacity;
}

struct worst_data *worst_take_block(struct verbs_cq *cq, uint32_t capacity)
{
    struct worst_cq *worst = cq->worst;
    struct worst_data *data = NULL;

    if (!util_list_empty(&worst->spare)) {
        data = UTIL_CONTAINER(worst->spare.prev, struct worst_data, node);
        util_list_remove(&data->node);
        worst->spare_bytes -= size_of(data);
    }
    if (!data || data->capacity < capacity) {
        UTIL_KEEP_ERRNO;

        free(data);
        capacity = util_power_of_two(capacity);
        data = malloc(sizeof(*data) + capacity);
        if (!data)
            return NULL;
        data->capacity = capacity;
    }
    data->offset = data->length = data->count = 0;
    return data;
}

void worst_return_block(struct verbs_cq *cq, struct worst_data *data)
{
    struct worst_cq *worst = cq->worst;

    util_list_append(&worst->spare, &data->node);
    worst->spare_bytes += size_of(data);
    util_list_for_each (oldest, &worst->spare, struct worst_data, node) {
        if (worst->spare_bytes <= MOST_SPARE_BYTES)
            break;
        UTIL_KEEP_ERRNO;

        util_list_remove(&oldest->node);
        worst->spare_bytes -= size_of(oldest);
        free(oldest);
    }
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
    worst_return_block(cq, data);
}

void worst_withhold(struct verbs_cq *cq, struct worst_data *data)
{
    struct worst_cq *worst = cq->worst;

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
