/*
 * Some servers, such as qperf's, tell the client their port between rdma_bind_addr and rdma_listen,
 * and count on being quicker than its request. On a shared CPU they may not be. So for a moment
 * after a bind, a notice keeps the broker from rejecting requests for that port.
 */
#include <stdlib.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/broker/client.h"
#include "device/cm/internal.h"
#include "device/verbs/transport.h"

#define LIFETIME (500 * UTIL_MS)

struct cm_notice {
    struct engine_timer timer;
    struct cm_id *id;
    int fd;
};

static void expire(struct engine_timer *timer)
{
    cm_end_notice(UTIL_CONTAINER(timer, struct cm_notice, timer)->id, false);
}

void cm_give_notice(struct cm_id *id)
{
    if (TEMPORARY_DEVICE->strict || cm_transport->over_tcp || engine_start(TEMPORARY_ENGINE))
        return;
    id->notice = malloc(sizeof(*id->notice));
    if (!id->notice)
        return;
    *id->notice = (struct cm_notice){
        .timer.expired = expire,
        .id = id,
        .fd = broker_mark_bound(TEMPORARY_DEVICE->broker,
                                verbena_cm_service_id(id->space, id->local.port))};
    engine_timer_set(TEMPORARY_ENGINE, &id->notice->timer, engine_now(TEMPORARY_ENGINE) + LIFETIME);
}

void cm_end_notice(struct cm_id *id, bool forked)
{
    if (!id->notice)
        return;
    if (!forked)
        engine_timer_cancel(TEMPORARY_ENGINE, &id->notice->timer);
    util_close(&id->notice->fd);
    free(id->notice);
    id->notice = NULL;
}
