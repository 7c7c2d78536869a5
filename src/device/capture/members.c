/* Which senders belong to the run. A sender marks each of its flows before the first packet. */
#include <string.h>

#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/capture/internal.h"

enum {
    MAX_REMEMBERED = 65536,
};

/* The tables' values point here. */
static const char inside = 1, outside = 0;

uint64_t capture_flow(const struct verbena_route *route, uint8_t protocol)
{
    uint64_t key =
        (uint64_t)protocol << 32 | (uint32_t)route->source_port << 16 | route->destination_port;
    uint64_t words[4] = {0};

    memcpy(words, &route->source, sizeof(route->source));
    /* A UDP source port is one process's, whoever it sends to; a listening TCP port need not be. */
    if (protocol == IPPROTO_TCP)
        memcpy(words + 2, &route->destination, sizeof(route->destination));
    for (size_t i = 0; i < UTIL_COUNT(words); i++)
        key = util_seeded(&key) ^ words[i];
    return util_seeded(&key);
}

static void remember(struct util_table *table, uint64_t flow, const char *value)
{
    UTIL_KEEP_ERRNO;

    util_table_put(table, flow, (void *)value);
}

void capture_claim(uint64_t flow)
{
    if (util_table_get(&capture.claimed, flow))
        return;
    remember(&capture.claimed, flow, &inside);
    capture_file_mark(flow, true);
}

void capture_unclaim(uint64_t flow)
{
    if (util_table_remove(&capture.claimed, flow))
        capture_file_mark(flow, false);
}

bool capture_is_claimed(uint64_t flow, const void *evidence, size_t length)
{
    return util_table_get(&capture.claimed, flow) || capture_file_marked(flow) ||
           capture_file_recalls(evidence, length);
}

bool capture_is_inside(uint64_t flow, const void *evidence, size_t length)
{
    const char *known = util_table_get(&capture.heard, flow);

    if (known == &inside)
        return true;
    /* A process of the run may since have bound the port that an outsider had. */
    if (known && !util_table_get(&capture.claimed, flow) && !capture_file_marked(flow))
        return false;
    if (capture.heard.count >= MAX_REMEMBERED)
        util_table_clear(&capture.heard);
    known = capture_is_claimed(flow, evidence, length) ? &inside : &outside;
    remember(&capture.heard, flow, known);
    return known == &inside;
}
