#include "device/roce/ring/backlog.h"

#include <errno.h>
#include <stdlib.h>

enum {
    MOST_BYTES = 32 * 1024 * 1024
};

struct kept_burst {
    struct util_list node;
    struct roce_burst burst;
    struct verbena_route path;
    uint8_t payload[];
};

void roce_backlog_init(struct ring_backlog *backlog)
{
    util_list_init(&backlog->bursts);
    backlog->bytes = 0;
}

bool roce_backlog_is_full(const struct ring_backlog *backlog)
{
    return backlog->bytes >= MOST_BYTES;
}

bool UTIL_COLD roce_backlog_add(struct ring_backlog *backlog, const struct roce_burst *burst,
                                struct counters_set *port)
{
    size_t size = sizeof(struct kept_burst) + burst->packet.payload_length;
    int saved = errno;
    struct kept_burst *kept = malloc(size);

    errno = saved;
    if (!kept) {
        port->send_errors++;
        return true;
    }
    if (burst->packet.payload_length && !verbs_gather(kept->payload, burst->data)) {
        free(kept);
        return false;
    }
    kept->burst = *burst;
    kept->path = *burst->path;
    kept->burst.path = &kept->path;
    util_list_append(&backlog->bursts, &kept->node);
    backlog->bytes += size;
    return true;
}

static void discard(struct ring_backlog *backlog, struct kept_burst *kept)
{
    backlog->bytes -= sizeof(*kept) + kept->burst.packet.payload_length;
    util_list_remove(&kept->node);
    free(kept);
}

bool UTIL_COLD roce_backlog_drain(struct ring_backlog *backlog,
                                  bool (*take)(void *context, const struct roce_burst *burst),
                                  void *context)
{
    util_list_for_each (kept, &backlog->bursts, struct kept_burst, node) {
        struct verbs_iov data = {1, {{kept->payload, kept->burst.packet.payload_length}}};
        struct roce_burst burst = kept->burst;

        burst.data = &data;
        if (!take(context, &burst))
            return false;
        discard(backlog, kept);
    }
    return true;
}

void roce_backlog_clear(struct ring_backlog *backlog)
{
    util_list_for_each (kept, &backlog->bursts, struct kept_burst, node)
        discard(backlog, kept);
}
