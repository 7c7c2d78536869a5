/*
 * Batches that found their socket full. Only the peers that use that socket wait for it.
 *
 * A socket is full either because its interface is slow, and then it drains, or because packets to
 * hosts that are down wait for ARP or neighbour discovery, which takes seconds to give up. Such a
 * socket is renewed, so that it holds up no live host.
 */
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "common/util/sys.h"
#include "device/roce/udp/batch.h"

#define RETRY_PERIOD (100 * UTIL_US)
#define STUCK_AFTER (20 * UTIL_MS) /* a full batch at 26 Mbit/s */
#define STUCK_MEMORY UTIL_SECOND   /* for this long afterwards, a full socket is renewed at once */

enum {
    MAX_BACKLOG = 4 * 1024 * 1024
};

struct waiting {
    struct util_list node;
    struct udp_batch batch;
    uint8_t bytes[];
};

static struct util_list sources = {&sources, &sources};

static void on_retry(struct engine_timer *timer);
static struct engine_timer retry = {.expired = on_retry};

bool roce_udp_has_backlog(void)
{
    return !util_list_empty(&sources);
}

void roce_udp_backlog_add(const struct udp_batch *batch)
{
    struct udp_source *source = batch->target.source;
    int saved = errno;
    struct waiting *waiting =
        source->backlog_bytes < MAX_BACKLOG ? malloc(sizeof(*waiting) + batch->length) : NULL;

    errno = saved;
    if (!waiting) {
        TEMPORARY_DEVICE->counters.port->send_errors += batch->segments;
        return;
    }
    if (!source->backlog_bytes) {
        util_list_init(&source->backlog);
        util_list_append(&sources, &source->node);
        source->queued = -1;
    }
    waiting->batch = *batch;
    waiting->batch.bytes = memcpy(waiting->bytes, batch->bytes, batch->length);
    util_list_append(&source->backlog, &waiting->node);
    source->backlog_bytes += batch->length;
    if (!retry.armed)
        engine_timer_set(TEMPORARY_ENGINE, &retry, engine_now(TEMPORARY_ENGINE) + RETRY_PERIOD);
}

static void discard(struct udp_source *source, struct waiting *waiting)
{
    source->backlog_bytes -= waiting->batch.length;
    if (!source->backlog_bytes)
        util_list_remove(&source->node);
    util_list_remove(&waiting->node);
    free(waiting);
}

static void discard_all(struct udp_source *source)
{
    util_list_for_each (waiting, &source->backlog, struct waiting, node)
        discard(source, waiting);
}

static bool is_stuck(struct udp_source *source)
{
    int queued = 0;

    if (source->stuck_time && TEMPORARY_ENGINE->time - source->stuck_time < STUCK_MEMORY)
        return true;
    util_syscall(SYS_ioctl, source->fd, SIOCOUTQ, (long)&queued, 0, 0);
    if (queued != source->queued) {
        source->queued = queued;
        source->drain_time = TEMPORARY_ENGINE->time;
    }
    if (TEMPORARY_ENGINE->time - source->drain_time < STUCK_AFTER)
        return false;
    source->stuck_time = TEMPORARY_ENGINE->time;
    return true;
}

static void drain(struct udp_source *source)
{
    util_list_for_each (waiting, &source->backlog, struct waiting, node) {
        if (roce_udp_send_batch(&waiting->batch)) {
            source->queued = -1;
            discard(source, waiting);
            continue;
        }
        if (is_stuck(source) && !roce_udp_source_renew(source)) {
            TEMPORARY_DEVICE->counters.port->send_errors++;
            discard_all(source);
        }
        return;
    }
}

static void on_retry(struct engine_timer *timer)
{
    util_list_for_each (source, &sources, struct udp_source, node)
        drain(source);
    if (roce_udp_has_backlog())
        engine_timer_set(TEMPORARY_ENGINE, timer, TEMPORARY_ENGINE->time + RETRY_PERIOD);
}

void roce_udp_backlog_forget(void)
{
    util_list_for_each (source, &sources, struct udp_source, node)
        discard_all(source);
}
