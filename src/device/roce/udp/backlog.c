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
#include "device/roce/udp/udp.h"

#define RETRY_PERIOD (100 * UTIL_US)
#define STUCK_AFTER (20 * UTIL_MS) /* a full batch at 26 Mbit/s */
#define STUCK_MEMORY UTIL_SECOND   /* for this long afterwards, a full socket is renewed at once */

enum {
    MAX_BACKLOG = 4 * 1024 * 1024
};

struct waiting {
    struct util_list node;
    struct packet_batch batch;
    uint8_t bytes[];
};

void roce_udp_backlog_add(struct udp_link *udp, const struct packet_batch *batch)
{
    struct udp_source *source = roce_udp_source_of(batch);
    UTIL_KEEP_ERRNO;
    struct waiting *waiting =
        source->backlog_bytes < MAX_BACKLOG ? malloc(sizeof(*waiting) + batch->length) : NULL;

    if (!waiting) {
        roce_port_counters(udp->roce)->send_errors += batch->segments;
        return;
    }
    if (!source->backlog_bytes) {
        util_list_init(&source->backlog);
        util_list_append(&udp->backlogged, &source->node);
        source->queued = -1;
    }
    waiting->batch = *batch;
    waiting->batch.bytes = memcpy(waiting->bytes, batch->bytes, batch->length);
    util_list_append(&source->backlog, &waiting->node);
    source->backlog_bytes += batch->length;
    if (!udp->retry.armed)
        engine_timer_set(udp->roce->engine, &udp->retry,
                         engine_now(udp->roce->engine) + RETRY_PERIOD);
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

static bool is_stuck(struct udp_link *udp, struct udp_source *source)
{
    int queued = 0;

    if (source->stuck_time && udp->roce->engine->time - source->stuck_time < STUCK_MEMORY)
        return true;
    util_syscall(SYS_ioctl, source->fd, SIOCOUTQ, (long)&queued, 0, 0);
    if (queued != source->queued) {
        source->queued = queued;
        source->drain_time = udp->roce->engine->time;
    }
    if (udp->roce->engine->time - source->drain_time < STUCK_AFTER)
        return false;
    source->stuck_time = udp->roce->engine->time;
    return true;
}

static void drain(struct udp_link *udp, struct udp_source *source)
{
    util_list_for_each (waiting, &source->backlog, struct waiting, node) {
        if (roce_udp_send(udp, &waiting->batch, 1)) {
            source->queued = -1;
            discard(source, waiting);
            continue;
        }
        if (is_stuck(udp, source) && !roce_udp_source_renew(udp, source)) {
            roce_port_counters(udp->roce)->send_errors++;
            discard_all(source);
        }
        return;
    }
}

static void on_retry(struct engine_timer *timer)
{
    struct udp_link *udp = UTIL_CONTAINER(timer, struct udp_link, retry);

    util_list_for_each (source, &udp->backlogged, struct udp_source, node)
        drain(udp, source);
    if (!util_list_empty(&udp->backlogged))
        engine_timer_set(udp->roce->engine, timer, udp->roce->engine->time + RETRY_PERIOD);
}

void roce_udp_backlog_forget(struct udp_link *udp)
{
    util_list_for_each (source, &udp->backlogged, struct udp_source, node)
        discard_all(source);
}

void roce_udp_backlog_init(struct udp_link *udp)
{
    util_list_init(&udp->backlogged);
    udp->retry = (struct engine_timer){.expired = on_retry, .own_lock = true};
}
