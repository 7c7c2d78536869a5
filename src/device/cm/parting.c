/*
 * On an adapter a program sees a peer's last completion well before its DISCONNECTED. Here both can
 * arrive while the program is off the CPU, and libfabric crashes if it meets them in the other
 * order. So that event waits a little while the QP has completions that nobody has polled.
 */
#include <stdlib.h>

#include "device/cm/internal.h"
#include "device/verbs/transport.h"

#define LONGEST_WAIT (100 * UTIL_MS)
#define LONGEST_PAUSE (10 * UTIL_MS)

struct cm_parting {
    struct engine_timer timer;
    struct cm_id *id;
    uint64_t since;
};

static bool has_unpolled_work(const struct cm_id *id)
{
    const struct verbs_qp *qp = verbs_qp_find(TEMPORARY_DEVICE, id->qp_number);

    return qp && verbs_qp_has_unpolled_success(qp);
}

static void look_again(struct engine_timer *timer)
{
    struct cm_parting *parting = UTIL_CONTAINER(timer, struct cm_parting, timer);
    uint64_t waited = TEMPORARY_ENGINE->time - parting->since;

    if (waited < LONGEST_WAIT && has_unpolled_work(parting->id))
        engine_timer_set(TEMPORARY_ENGINE, timer,
                         TEMPORARY_ENGINE->time + UTIL_MIN(waited, LONGEST_PAUSE));
    else
        cm_finish_parting(parting->id);
}

bool cm_begin_parting(struct cm_id *id)
{
    if (TEMPORARY_DEVICE->strict || !has_unpolled_work(id))
        return false;
    id->parting = malloc(sizeof(*id->parting));
    if (!id->parting)
        return false;
    *id->parting = (struct cm_parting){
        .timer.expired = look_again, .id = id, .since = engine_now(TEMPORARY_ENGINE)};
    engine_timer_set(TEMPORARY_ENGINE, &id->parting->timer, TEMPORARY_ENGINE->time + UTIL_MS);
    return true;
}

void cm_finish_parting(struct cm_id *id)
{
    if (!id->parting)
        return;
    cm_drop_parting(id, false);
    cm_report(id, CM_EVENT_DISCONNECTED, 0, NULL);
}

void cm_drop_parting(struct cm_id *id, bool forked)
{
    if (id->parting && !forked)
        engine_timer_cancel(TEMPORARY_ENGINE, &id->parting->timer);
    free(id->parting);
    id->parting = NULL;
}
