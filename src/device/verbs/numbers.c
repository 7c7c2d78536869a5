#include "device/verbs/numbers.h"

#include <string.h>

#include "common/util/random.h"
#include "device/verbs/objects.h"

enum {
    ALL = VERBS_LANES * VERBS_LANE_NUMBERS,
    FIRST_IN_LANE = (1 << VERBS_LANE_SHIFT) - VERBS_LANE_NUMBERS,
};

_Static_assert((int)VERBS_MAX_QP <= (int)ALL, "each QP has a number");

void verbs_numbers_set_prefix(struct verbs_numbers *numbers, uint8_t prefix)
{
    if (numbers->prefix == prefix)
        return;
    memset(numbers, 0, offsetof(struct verbs_numbers, queues));
    numbers->prefix = prefix;
    /* Not where the prefix's last holder began, whose peers may still be sending. */
    numbers->start = (uint16_t)(util_random() % VERBS_LANE_NUMBERS);
}

bool verbs_numbers_has_rested(const struct verbs_numbers *numbers, unsigned lane)
{
    const struct verbs_lane_numbers *own = &numbers->lanes[lane];

    return own->begun < VERBS_LANE_NUMBERS ||
           (own->count && numbers->releases - numbers->queues[lane][own->first].release >=
                              (ALL - numbers->taken) / 2);
}

uint32_t verbs_numbers_take(struct verbs_numbers *numbers, unsigned lane)
{
    struct verbs_lane_numbers *own = &numbers->lanes[lane];
    uint32_t low_half;

    if (own->begun < VERBS_LANE_NUMBERS) {
        low_half = (lane << VERBS_LANE_SHIFT) + FIRST_IN_LANE +
                   (uint32_t)(numbers->start + own->begun++) % VERBS_LANE_NUMBERS;
    } else {
        low_half = numbers->queues[lane][own->first].low_half;
        own->first = (uint16_t)((own->first + 1) % VERBS_LANE_NUMBERS);
        own->count--;
    }
    numbers->taken++;
    return (uint32_t)numbers->prefix << 16 | low_half;
}

void verbs_numbers_release(struct verbs_numbers *numbers, uint32_t number)
{
    unsigned lane = verbs_lane_of(number);
    struct verbs_lane_numbers *own = &numbers->lanes[lane];

    numbers->queues[lane][(own->first + own->count++) % VERBS_LANE_NUMBERS] =
        (struct verbs_free_number){++numbers->releases, (uint16_t)number};
    numbers->taken--;
}
