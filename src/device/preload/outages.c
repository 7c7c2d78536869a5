/* --fault down=: takes the port down and up on time. */
#include "device/engine/engine.h"
#include "device/fault/fault.h"
#include "device/preload/preload.h"
#include "device/verbs/verbs.h"

static const struct fault_spec *plan;
static uint64_t origin;
static unsigned step; /* the next change: down for an even one, up for an odd one */

static void change_port(struct engine_timer *timer);

static struct engine_timer next_change = {.expired = change_port};

static void arm(void)
{
    if (step / 2 == plan->outage_count)
        return;
    const struct fault_outage *outage = &plan->outages[step / 2];
    uint64_t time = step % 2 ? outage->up : outage->down;
    if (time != UTIL_NEVER)
        engine_timer_set(&next_change, origin + time);
}

static void change_port(struct engine_timer *timer UTIL_UNUSED)
{
    bool up = step++ % 2;

    util_explain("the port %s, as --fault down= asks", up ? "comes up" : "goes down");
    verbs_set_port_active(up);
    arm();
}

/* The child keeps its parent's clock, and goes on when it uses the device. */
static void forget_timer(void)
{
    next_change = (struct engine_timer){.expired = change_port};
}

void preload_plan_outages(const struct fault_spec *spec)
{
    plan = spec->outage_count ? spec : NULL;
}

void preload_schedule_outages(void)
{
    static struct engine_hooks hooks = {.forked = forget_timer};

    if (!plan)
        return;
    engine_enter();
    if (!next_change.armed && !engine_start()) {
        engine_add_hooks(&hooks);
        origin = origin ?: engine_now();
        /* down=0s holds from the first query on. */
        if (!step && !plan->outages[0].down)
            change_port(&next_change);
        else
            arm();
    }
    engine_leave();
}
