/* Contexts, the objects that they own, and what becomes of those at close, fork and exit. */
#include "device/verbs/owner.h"

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/verbs/internal.h"

static const struct {
    const char *name;
    uint32_t limit;
} kinds[VERBS_KINDS] = {
    [VERBS_QP] = {"QP", VERBS_MAX_QP},
    [VERBS_SRQ] = {"SRQ", VERBS_MAX_OBJECTS},
    [VERBS_CQ] = {"CQ", VERBS_MAX_OBJECTS},
    [VERBS_CHANNEL] = {"completion channel", VERBS_MAX_OBJECTS},
    [VERBS_MW] = {"MW", VERBS_MAX_KEYS / 2},
    [VERBS_MR] = {"MR", VERBS_MAX_KEYS / 2},
    [VERBS_AH] = {"AH", VERBS_MAX_OBJECTS},
    [VERBS_XRCD] = {"XRC domain", VERBS_MAX_OBJECTS},
    [VERBS_PD] = {"PD", VERBS_MAX_OBJECTS},
    [VERBS_TD] = {"thread domain", VERBS_MAX_OBJECTS},
};

struct util_list verbs_owners = {&verbs_owners, &verbs_owners};

/* Contexts that were closed with objects left, which the program may still hold handles to. */
static struct util_list abandoned = {&abandoned, &abandoned};

static uint32_t counts[VERBS_KINDS];
static uint32_t last_handle;
static bool shown, inherited;
static const struct verbs_object *excused;

static bool on_counters_reader(struct engine_watch *watch, uint32_t events);
static struct engine_watch counters_watch = {.ready = on_counters_reader};

static void on_counters_retry(struct engine_timer *timer UTIL_UNUSED)
{
    if (shown)
        engine_watch(&counters_watch, EPOLLIN);
}

static bool on_counters_reader(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    static struct engine_timer retry = {.expired = on_counters_retry};

    if (!counters_serve()) {
        engine_unwatch(watch);
        engine_timer_set(&retry, engine_now() + 100 * UTIL_MS);
    }
    return false;
}

static void on_fork(void);
static void on_exit_of_process(void);
static struct engine_hooks hooks = {.forked = on_fork, .exiting = on_exit_of_process};

/* The device works without its counters being shown, so a failure is not an error. */
void verbs_show_counters(void)
{
    if (shown || !verbs_settings.device_name)
        return;
    bool roce = verbs_settings.transport->type == IBV_TRANSPORT_IB;

    shown = true;
    engine_add_hooks(&hooks);
    if (counters_open(verbs_settings.device_name, roce ? "roce" : "iwarp", &host_gid(0)->address,
                      verbs_port_mtu()))
        return;
    counters_watch.fd = counters_descriptor();
    engine_watch(&counters_watch, EPOLLIN);
}

int verbs_check_quota(enum verbs_kind kind)
{
    if (counts[kind] >= kinds[kind].limit)
        return util_refuse(ENOMEM, "cannot create another %s: a process may have %u",
                           kinds[kind].name, kinds[kind].limit);
    return 0;
}

uint32_t verbs_adopt(struct ibv_context *context, struct verbs_object *object, enum verbs_kind kind)
{
    verbs_show_counters();
    object->kind = kind;
    util_list_init(&object->unread_events);
    util_list_append(&verbs_owner(context)->objects[kind], &object->node);
    counts[kind]++;
    return ++last_handle;
}

void verbs_disown(struct verbs_object *object)
{
    util_list_remove(&object->node);
    counts[object->kind]--;
    if (object == excused)
        excused = NULL;
}

void verbs_excuse_pd(struct ibv_pd *pd)
{
    engine_enter();
    excused = &verbs_pd(pd)->object;
    engine_leave();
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
static bool report_leaks(struct verbs_owner *owner, const char *when)
{
    struct verbs_text list = {""};
    bool owns = false, worth_telling = false;

    for (int kind = 0; kind < VERBS_KINDS; kind++) {
        unsigned count = 0;

        util_list_for_each (object, &owner->objects[kind], struct verbs_object, node)
            count += object != excused;
        owns |= !util_list_empty(&owner->objects[kind]);
        /* A CQ alone holds neither the program's memory nor a peer, and healthy programs leave one.
         */
        worth_telling |= count && kind != VERBS_CQ;
        if (count)
            list = verbs_text("%s%s%u %s%s", list.text, list.text[0] ? ", " : "", count,
                              kinds[kind].name, count == 1 ? "" : "s");
    }
    if (worth_telling && !inherited)
        util_explain("%s, the program leaked %s", when, list.text);
    return owns;
}

static void on_exit_of_process(void)
{
    if (!util_explaining)
        return;
    util_list_for_each (owner, &verbs_owners, struct verbs_owner, node) {
        util_list_for_each (qp, &owner->objects[VERBS_QP], struct verbs_qp, object.node)
            verbs_qp_sum_up_flushes(qp);
        report_leaks(owner, "at exit");
    }
    util_log_repeats();
}

/* The parent keeps its QPs and its events. The child's copies can only be destroyed. */
static void on_fork(void)
{
    counters_forget();
    shown = false;
    verbs_xrc_srqs_forget();
    inherited = !util_list_empty(&verbs_owners);
    util_list_for_each (owner, &verbs_owners, struct verbs_owner, node) {
        verbs_async_renew(owner);
        util_list_for_each (channel, &owner->objects[VERBS_CHANNEL], struct verbs_channel,
                            object.node)
            verbs_channel_renew(channel);
        util_list_for_each (qp, &owner->objects[VERBS_QP], struct verbs_qp, object.node)
            verbs_qp_orphan(qp, true);
    }
}

static int open_device(struct ibv_device *device, struct verbs_context **context)
{
    struct verbs_owner *owner = calloc(1, sizeof(*owner));

    if (!owner)
        return -ENOMEM;
    int error = verbs_queue_open(&owner->async);
    if (error) {
        free(owner);
        return error;
    }
    for (int kind = 0; kind < VERBS_KINDS; kind++)
        util_list_init(&owner->objects[kind]);
    owner->ibv.sz = sizeof(owner->ibv);
    owner->ibv.context = (struct ibv_context){
        .device = device,
        .cmd_fd = -1,
        .async_fd = owner->async.fd,
        .num_comp_vectors = 1,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    util_list_append(&verbs_owners, &owner->node);
    engine_add_hooks(&hooks);
    verbs_show_counters();
    *context = &owner->ibv;
    return 0;
}

int verbs_open_device(struct ibv_device *device, struct verbs_context **context)
{
    return VERBS_LOCKED(open_device(device, context));
}

void verbs_close_device(struct ibv_context *context)
{
    struct verbs_owner *owner = verbs_owner(context);

    engine_enter();
    util_list_remove(&owner->node);
    bool leaked = report_leaks(owner, "at ibv_close_device");

    /* As with an adapter, what is left stops working, but its memory stays the program's. */
    util_list_for_each (qp, &owner->objects[VERBS_QP], struct verbs_qp, object.node)
        verbs_qp_orphan(qp, false);
    verbs_async_close(owner);
    if (leaked)
        util_list_append(&abandoned, &owner->node);
    else
        free(owner);
    engine_leave();
}
