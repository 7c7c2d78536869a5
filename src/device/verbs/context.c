/* Contexts, the objects that they own, and what becomes of those at close, fork and exit. */
#include "common/util/sys.h"
#include "device/verbs/forward.h"
#include "device/verbs/internal.h"
#include "device/verbs/verdict.h"

static const struct {
    const char *name;
    enum profile_limit limit; /* PROFILE_LIMITS if adapters state none */
} kinds[VERBS_KINDS] = {
    [VERBS_QP] = {"QP", PROFILE_MAX_QP}, [VERBS_SRQ] = {"SRQ", PROFILE_MAX_SRQ},
    [VERBS_CQ] = {"CQ", PROFILE_MAX_CQ}, [VERBS_CHANNEL] = {"completion channel", PROFILE_LIMITS},
    [VERBS_MW] = {"MW", PROFILE_MAX_MW}, [VERBS_MR] = {"MR", PROFILE_MAX_MR},
    [VERBS_AH] = {"AH", PROFILE_MAX_AH}, [VERBS_XRCD] = {"XRC domain", PROFILE_LIMITS},
    [VERBS_PD] = {"PD", PROFILE_MAX_PD}, [VERBS_TD] = {"thread domain", PROFILE_LIMITS},
};

/* How many the process has made, on all its devices. */
static uint32_t made[VERBS_KINDS];

static bool on_counters_reader(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct verbs_device *device =
        UTIL_CONTAINER(watch, struct verbs_device, counters_listener.watch);

    if (!record_serve(&device->counters.record))
        engine_listener_back_off(device->engine, &device->counters_listener);
    return false;
}

/* The device works without its counters being shown, so a failure is not an error. */
void verbs_show_counters(struct verbs_device *device)
{
    if (!device->shown_port)
        verbs_publish_device(device);
    if (device->shown || !device->ibv.name[0])
        return;
    bool roce = device->transport->type == IBV_TRANSPORT_IB;

    verbs_watch_links(device);
    device->shown = true;
    if (counters_open(&device->counters, device->ibv.name, roce ? "roce" : "iwarp",
                      &verbs_main_address(device)->address, verbs_port_mtu(device)))
        return;
    counters_set_port_down(&device->counters, !device->link.up);
    device->counters_listener.watch.fd = device->counters.record.listener;
    engine_watch(device->engine, &device->counters_listener.watch, EPOLLIN);
}

int verbs_check_quota(struct ibv_context *context, enum verbs_kind kind)
{
    const struct verbs_device *device = verbs_device(context);
    enum profile_limit limit = kinds[kind].limit;
    bool stated = limit != PROFILE_LIMITS;
    uint32_t most = stated ? (uint32_t)verbs_limit(device, limit) : VERBS_MAX_OBJECTS;

    if (device->counts[kind] >= most)
        return util_refuse(ENOMEM, "cannot create another %s: %s allows a process %u",
                           kinds[kind].name,
                           stated ? verbs_limit_owner(device, limit).text : "the device", most);
    return 0;
}

uint32_t verbs_adopt(struct ibv_context *context, struct verbs_object *object, enum verbs_kind kind)
{
    struct verbs_device *device = verbs_device(context);

    verbs_show_counters(device);
    object->device = device;
    object->kind = kind;
    object->number = __atomic_add_fetch(&made[kind], 1, __ATOMIC_RELAXED);
    util_list_init(&object->unread_events);
    util_list_append(&verbs_ucontext(context)->objects[kind], &object->node);
    device->counts[kind]++;
    if (kind == VERBS_MW || kind == VERBS_XRCD)
        verbs_lanes_reconsider(device);
    return ++device->last_handle;
}

void verbs_disown(struct verbs_object *object)
{
    util_list_remove(&object->node);
    object->device->counts[object->kind]--;
    verbs_set_locked(object, 0);
}

void verbs_mark_library_pd(struct ibv_pd *pd)
{
    VERBS_LOCKED(pd->context, verbs_pd(pd)->object.library_owned = true);
}

int verbs_check_unused(const struct verbs_object *object, const char *verb, const char *users)
{
    if (object->users)
        return util_refuse(
            EBUSY, "%s: the %s is still used by %u object%s (%s); destroy those first", verb,
            kinds[object->kind].name, object->users, object->users == 1 ? "" : "s", users);
    return 0;
}

/* Returns whether the context still owns anything. */
static bool report_leaks(struct verbs_ucontext *ucontext, const char *when)
{
    struct verbs_text list = {""};
    bool owns = false, reportable = false;

    for (int kind = 0; kind < VERBS_KINDS; kind++) {
        unsigned count = 0;

        util_list_for_each (object, &ucontext->objects[kind], struct verbs_object, node)
            count += !object->library_owned;
        owns |= !util_list_empty(&ucontext->objects[kind]);
        /* Healthy programs leave a CQ, which holds neither their memory nor a peer. */
        reportable |= count && kind != VERBS_CQ;
        if (count)
            list = verbs_text("%s%s%u %s%s", list.text, list.text[0] ? ", " : "", count,
                              kinds[kind].name, count == 1 ? "" : "s");
    }
    if (reportable && !verbs_device(&ucontext->ibv.context)->inherited &&
        verbs_device(&ucontext->ibv.context)->faults.health != FAULT_REMOVED)
        util_explain("%s, the program leaked %s", when, list.text);
    return owns;
}

static void on_exit_of_process(struct engine_hooks *hooks)
{
    struct verbs_device *device = UTIL_CONTAINER(hooks, struct verbs_device, hooks);

    if (!util_explaining)
        return;
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        util_list_for_each (qp, &ucontext->objects[VERBS_QP], struct verbs_qp, object.node)
            verbs_qp_sum_up_flushes(qp);
        report_leaks(ucontext, "at exit");
    }
    util_log_repeats();
}

static void unlock_memory_of(struct verbs_ucontext *ucontext)
{
    for (int kind = 0; kind < VERBS_KINDS; kind++)
        util_list_for_each (object, &ucontext->objects[kind], struct verbs_object, node)
            if (object->locked_bytes)
                verbs_set_locked(object, 0);
}

/* The parent keeps its QPs and its events. The child's copies can only be destroyed. */
static void on_fork(struct engine_hooks *hooks)
{
    struct verbs_device *device = UTIL_CONTAINER(hooks, struct verbs_device, hooks);

    snapshot_forked(verbs_snapshot());
    device->shown_port = NULL;
    verbs_forget_peers(device);
    verbs_pages_forked();
    fault_restart(&device->faults);
    counters_close(&device->counters);
    device->shown = false;
    util_table_clear(&device->xrc_srqs); /* their numbers are the parent's */
    verbs_forward_forked(device);
    device->inherited = !util_list_empty(&device->contexts);
    util_list_for_each (ucontext, &device->contexts, struct verbs_ucontext, node) {
        verbs_async_renew(ucontext);
        unlock_memory_of(ucontext);
        util_list_for_each (channel, &ucontext->objects[VERBS_CHANNEL], struct verbs_channel,
                            object.node)
            verbs_channel_renew(channel);
        util_list_for_each (qp, &ucontext->objects[VERBS_QP], struct verbs_qp, object.node)
            verbs_qp_orphan(qp, true);
    }
}

void verbs_contexts_init(struct verbs_device *device)
{
    util_list_init(&device->contexts);
    util_list_init(&device->abandoned);
    util_list_init(&device->xrc_inboxes);
    device->counters_listener.watch.ready = on_counters_reader;
    device->hooks = (struct engine_hooks){.forked = on_fork, .exiting = on_exit_of_process};
    ENGINE_HOLD(device->engine);
    engine_add_hooks(device->engine, &device->hooks);
}

int verbs_open_device(struct verbs_device *device, struct verbs_context **context)
{
    ENGINE_HOLD(device->engine);
    struct verbs_ucontext *ucontext = calloc(1, sizeof(*ucontext));

    if (!ucontext)
        return -ENOMEM;
    int error = verbs_queue_open(&ucontext->async);
    if (error) {
        free(ucontext);
        return error;
    }
    for (int kind = 0; kind < VERBS_KINDS; kind++)
        util_list_init(&ucontext->objects[kind]);
    ucontext->ibv.sz = sizeof(ucontext->ibv);
    ucontext->ibv.context = (struct ibv_context){
        .device = &device->ibv,
        .cmd_fd = -1,
        .async_fd = ucontext->async.fd,
        .num_comp_vectors = (int)verbs_limit(device, PROFILE_NUM_COMP_VECTORS),
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    verbs_show_counters(device);
    verbs_publish_context(ucontext);
    util_list_append(&device->contexts, &ucontext->node);
    *context = &ucontext->ibv;
    return 0;
}

void verbs_close_device(struct ibv_context *context)
{
    struct verbs_ucontext *ucontext = verbs_ucontext(context);
    struct verbs_device *device = verbs_device(context);

    ENGINE_HOLD(device->engine);
    util_list_remove(&ucontext->node);
    bool leaked = report_leaks(ucontext, "at ibv_close_device");

    /* As with an adapter, what is left stops working, but its memory stays the program's. */
    util_list_for_each (qp, &ucontext->objects[VERBS_QP], struct verbs_qp, object.node)
        verbs_qp_orphan(qp, false);
    verbs_async_close(ucontext);
    unlock_memory_of(ucontext);
    if (leaked)
        util_list_append(&device->abandoned, &ucontext->node);
    else
        free(ucontext);
}
