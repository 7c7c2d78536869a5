/* Makes faults take effect in the verbs, the transports and the CM: at their time, or at once. */
#include "device/preload/faults.h"

#include <stdio.h>
#include <stdlib.h>

#include "device/preload/context.h"
#include "device/preload/rdma_cm.h"
#include "device/roce/roce.h"
#include "device/verbs/publish.h"

static void on_timer(struct engine_timer *timer);
static void on_fork(struct engine_hooks *hooks);

static struct {
    struct engine_timer timer; /* for the next event of any device */
    struct engine_hooks hooks;
    struct preload_control control;
} process = {.timer.expired = on_timer, .hooks.forked = on_fork};

static bool is_roce(const struct verbs_device *device)
{
    return device->transport == &roce_transport;
}

static void remove_device(struct verbs_device *device)
{
    util_explain("%s is removed, as the fault remove asks", device->ibv.name);
    preload_rdma_cm_remove_device(device);
    verbs_remove_device(device);
}

static void set_port(struct verbs_device *device, bool up)
{
    bool was = device->port_active;

    verbs_set_port_active(device, up);
    if (device->port_active != was)
        util_explain("%s: the port %s, as a fault asks", device->ibv.name,
                     up ? "comes up" : "goes down");
}

static void happen(struct verbs_device *device, struct fault_rule event)
{
    if (event.kind == FAULT_REMOVE && device->faults.health != FAULT_REMOVED)
        remove_device(device);
    if (device->faults.health != FAULT_SOUND)
        return;
    switch (event.kind) {
    case FAULT_DOWN:
    case FAULT_UP:
        set_port(device, event.kind == FAULT_UP);
        break;
    case FAULT_QP_ERROR:
        if (event.qp || !event.ordinal)
            verbs_fail_qps(device, event.qp);
        else
            util_explain("qp-error@qp:%u is due, and that QP has not been created", event.ordinal);
        break;
    case FAULT_GID_CHANGE:
        util_explain("%s: the GIDs move, as the fault gid-change asks", device->ibv.name);
        verbs_move_gids(device);
        break;
    default:
        util_explain("%s fails for good, as the fault fatal asks", device->ibv.name);
        verbs_fail_device(device);
    }
}

/* Makes the events that are due happen, and plans the next. */
static void catch_up(void)
{
    struct engine *engine = verbs_devices->engine;
    uint64_t now = engine_now(engine), next = UTIL_NEVER;

    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        /* A call of the CM that has let go of the lock counts on its id to stay as it is. */
        while (fault_next_time(&device->faults) <= now && !preload_rdma_cm_is_busy())
            happen(device, fault_take_event(&device->faults));
        next = UTIL_MIN(next, fault_next_time(&device->faults));
    }
    if (next == UTIL_NEVER)
        engine_timer_cancel(engine, &process.timer);
    else
        engine_timer_set(engine, &process.timer, next > now ? next : now + 100 * UTIL_US);
}

static void on_timer(struct engine_timer *timer UTIL_UNUSED)
{
    catch_up();
}

/* A child keeps its parent's clock, and goes on when it uses the device. */
static void on_fork(struct engine_hooks *hooks UTIL_UNUSED)
{
    preload_control_forget(&process.control);
}

void preload_faults_start(struct verbs_device *device)
{
    struct engine *engine = verbs_devices->engine;

    engine_enter(engine);
    engine_add_hooks(engine, &process.hooks);
    preload_control_open(&process.control);
    if (device) {
        fault_start_clock(&device->faults, engine_now(engine));
        /* down=0s holds from the first query on. */
        if (fault_next_time(&device->faults) != UTIL_NEVER && !engine_start(engine))
            catch_up();
    }
    engine_leave(engine);
}

void preload_faults_note_qp(struct ibv_qp *qp)
{
    struct verbs_device *device = verbs_device(qp->context);

    engine_enter(device->engine);
    fault_note_qp(&device->faults, qp->qp_num);
    engine_leave(device->engine);
    preload_faults_start(device);
}

/* inject */

#define SAY(reply, ...) snprintf((reply)->problem.text, sizeof((reply)->problem.text), __VA_ARGS__)

static enum fault_outcome lack_device(struct fault_reply *reply, struct fault_word name)
{
    char *text = reply->problem.text;
    size_t size = sizeof(reply->problem.text);
    size_t used = (size_t)SAY(reply, "device %.*s; there %s", (int)UTIL_MIN(name.length, 64),
                              name.text, verbs_devices->next ? "are" : "is");

    for (struct verbs_device *device = verbs_devices; device && used < size; device = device->next)
        used += (size_t)snprintf(text + used, size - used, "%s %s", device->index ? "," : "",
                                 device->ibv.name);
    return FAULT_NO_DEVICE;
}

static bool is_meant(const struct verbs_device *device, const struct fault_spec *spec, uint32_t qp)
{
    bool named = false;

    for (unsigned i = 0; i < spec->count; i++)
        named |= fault_is_for_device(&spec->rules[i], device->ibv.name);
    return named && (!qp || verbs_qp_find(device, qp));
}

static bool has_device_for(const struct fault_rule *rule)
{
    for (struct verbs_device *device = verbs_devices; device; device = device->next)
        if (fault_is_for_device(rule, device->ibv.name))
            return true;
    return false;
}

/* Returns NULL, or why the device cannot take the spec. */
static const char *check_device(struct verbs_device *device, const struct fault_spec *spec)
{
    for (const struct fault_rule *rule = spec->rules; rule < spec->rules + spec->count; rule++) {
        if (!fault_is_for_device(rule, device->ibv.name))
            continue;
        if (fault_is_of_packets(rule) && is_roce(device) && roce_lacks_port(device))
            return "has no packets to spoil, since another program holds UDP port 4791";
        /* Without a name, the request is for those devices that are left. */
        if ((rule->device.length || !verbs_devices->next) && rule->kind != FAULT_CLEAR &&
            device->faults.health >= (rule->kind == FAULT_REMOVE ? FAULT_REMOVED : FAULT_FAILED))
            return device->faults.health == FAULT_REMOVED ? "has been removed, for good"
                                                          : "has had a fatal error, for good";
    }
    return fault_has_room(&device->faults, spec, device->ibv.name)
               ? NULL
               : "has as many faults as it can hold, 64; 'verbena inject clear' ends them";
}

static enum fault_outcome inject(const struct fault_request *request, size_t size,
                                 struct fault_spec *spec, struct fault_reply *reply)
{
    bool any = false;

    if (!fault_read_request(request, size, !is_roce(verbs_devices), spec, &reply->problem))
        return FAULT_REFUSED;
    for (struct fault_rule *rule = spec->rules; rule < spec->rules + spec->count; rule++) {
        if (request->device[0])
            rule->device = (struct fault_word){request->device, strlen(request->device)};
        if (!has_device_for(rule))
            return lack_device(reply, rule->device);
    }
    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        if (!is_meant(device, spec, request->qp))
            continue;
        const char *wrong = check_device(device, spec);

        if (wrong) {
            SAY(reply, "%s %s", device->ibv.name, wrong);
            return FAULT_REFUSED;
        }
        any = true;
    }
    if (!any)
        return FAULT_NO_QP;
    if (preload_rdma_cm_is_busy())
        return FAULT_BUSY;
    util_explain("verbena inject gives this process: %s", request->spec);
    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        if (!is_meant(device, spec, request->qp))
            continue;
        fault_add(&device->faults, spec, device->ibv.name, engine_now(device->engine));
        preload_count_data_calls(device);
        verbs_publish_port(device);
        verbs_lanes_reconsider(device);
        if (device->transport->reconsider)
            device->transport->reconsider(device);
    }
    catch_up();
    return FAULT_DONE;
}

struct fault_reply preload_inject(const struct fault_request *request, size_t size)
{
    struct fault_reply reply = {.outcome = FAULT_REFUSED};
    struct fault_spec *spec = malloc(sizeof(*spec)); /* this may be any thread's small stack */

    if (spec)
        reply.outcome = inject(request, size, spec, &reply);
    else
        SAY(&reply, "it is out of memory");
    free(spec);
    return reply;
}
