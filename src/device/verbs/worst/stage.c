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

/* Where the pages have gone meanwhile, an adapter's bytes would have gone with them. */
static void place(const struct worst_piece *piece, const char *bytes)
{
    const struct verbs_pages *pages = &piece->mr->pages;

    if (!pages->lost_end || !verbs_pages_lost(pages, (uintptr_t)piece->memory, piece->length)) {
        worst_touch(piece->mr->object.device, NULL, piece->memory, piece->length, NOTICE_PLACES);
        verbs_place(piece->memory, bytes, piece->length);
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

    for (uint32_t i = 0; i < data->count; bytes += data->pieces[i++].length)
        if (data->pieces[i].mr)
            place(&data->pieces[i], bytes);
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
    if (!worst->withheld_count) {
        worst->low = UINTPTR_MAX;
        worst->high = 0;
    }
    for (const struct worst_piece *piece = data->pieces; piece < data->pieces + data->count;
         piece++) {
        if (!piece->mr)
            continue;
        piece->mr->withheld++;
        worst->low = UTIL_MIN(worst->low, (uintptr_t)piece->memory);
        worst->high = UTIL_MAX(worst->high, (uintptr_t)piece->memory + piece->length);
    }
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

static bool overlaps(const struct worst_data *data, uintptr_t start, uintptr_t end)
{
    for (const struct worst_piece *piece = data->pieces; piece < data->pieces + data->count;
         piece++)
        if (piece->mr && (uintptr_t)piece->memory < end &&
            start < (uintptr_t)piece->memory + piece->length)
            return true;
    return false;
}

void worst_show_range(struct verbs_cq *cq, uintptr_t address, uint64_t length)
{
    if (!cq || !cq->worst->withheld_count)
        return;
    struct worst_cq *worst = cq->worst;
    uintptr_t end = address + length;

    uint32_t count = address < worst->high && worst->low < end ? worst->withheld_count : 0;

    for (struct util_list *node = worst->withheld.prev;
         count && !overlaps(UTIL_CONTAINER(node, struct worst_data, node), address, end);
         node = node->prev)
        count--;
    while (count--)
        show_oldest(cq);
}
