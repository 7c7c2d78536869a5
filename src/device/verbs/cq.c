/* Completion queues. */
#include "device/verbs/internal.h"
#include "device/verbs/mixing.h"

#define STAMP_FLAGS \
    (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)

enum {
    NEWEST_ENTRIES = 1024 /* bounds a search */
};

static int check_size(const struct verbs_device *device, const char *verb, int64_t entries)
{
    if (entries < 1)
        return util_refuse(EINVAL, "%s: cqe is %" PRId64 ", and must be from 1 to %" PRIu64, verb,
                           entries, verbs_limit(device, PROFILE_MAX_CQE));
    return verbs_check_limit(device, verb, "cqe", (uint64_t)entries, PROFILE_MAX_CQE);
}

/* An adapter writes completions into the program's memory, which the kernel locks. */
static uint64_t bytes_to_lock(const struct verbs_device *device, uint32_t entries)
{
    uint64_t slots = util_power_of_two(entries + 1);

    return device->profile ? verbs_bytes_to_lock(device, 0, slots * device->profile->cqe_size) : 0;
}

/* Gives the CQ room for `entries`, and keeps what it holds. */
static int size_cq(const struct verbs_device *device, struct verbs_cq *cq, uint32_t entries,
                   bool stamped)
{
    uint32_t slots = util_power_of_two(entries + 1), count = cq->tail - cq->head;
    struct verbs_cqe *fresh = util_malloc_apart(slots * sizeof(*fresh));
    uint64_t *stamps = stamped ? util_malloc_apart(slots * sizeof(*stamps)) : NULL;

    if (!fresh || (stamped && !stamps)) {
        free(fresh);
        free(stamps);
        return -ENOMEM;
    }
    for (uint32_t i = 0; i < count; i++) {
        fresh[i] = cq->entries[(cq->head + i) & cq->mask];
        if (stamped)
            stamps[i] = cq->stamps[(cq->head + i) & cq->mask];
    }
    free(cq->entries);
    free(cq->stamps);
    cq->entries = fresh;
    cq->stamps = stamps;
    cq->mask = slots - 1;
    cq->solicited_end -= cq->head;
    cq->head = 0;
    cq->tail = count;
    cq->capacity = device->worst.on ? entries : cq->mask;
    cq->ibv.cqe = (int)UTIL_MIN(cq->capacity, verbs_limit(device, PROFILE_MAX_CQE));
    return 0;
}

static int check_attributes(const struct ibv_context *context,
                            const struct ibv_cq_init_attr_ex *attr, uint32_t flags)
{
    const struct verbs_device *device = verbs_device(context);
    uint64_t unknown = attr->wc_flags & ~(uint64_t)(IBV_WC_STANDARD_FLAGS | STAMP_FLAGS);

    if (attr->comp_vector >= (uint32_t)context->num_comp_vectors)
        return util_refuse(EINVAL, "ibv_create_cq: comp_vector is %d, and %s has vectors 0 to %d",
                           (int)attr->comp_vector,
                           verbs_limit_owner(device, PROFILE_NUM_COMP_VECTORS).text,
                           context->num_comp_vectors - 1);
    if (attr->comp_mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
        return util_refuse(EINVAL, "ibv_create_cq_ex: unknown comp_mask 0x%x", attr->comp_mask);
    if (flags & ~(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN))
        return util_refuse(EOPNOTSUPP, "ibv_create_cq_ex: unknown flags 0x%x", flags);
    if (unknown)
        return util_refuse(
            EOPNOTSUPP, "ibv_create_cq_ex: the wc_flags 0x%" PRIx64 " are not supported", unknown);
    if ((attr->wc_flags & STAMP_FLAGS) &&
        verbs_check_feature(device, "ibv_create_cq_ex", PROFILE_TIMESTAMPS))
        return -EOPNOTSUPP;
    return check_size(device, "ibv_create_cq", (int32_t)attr->cqe)
               ?: verbs_check_memlock(device, "ibv_create_cq", bytes_to_lock(device, attr->cqe), 0);
}

static void on_period(struct engine_timer *timer);

int verbs_create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr,
                    struct ibv_cq_ex **out)
{
    ENGINE_HOLD(verbs_engine(context));
    uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
    const struct verbs_device *device = verbs_device(context);
    int error = check_attributes(context, attr, flags)
                    ?: verbs_check_device("ibv_create_cq", context, "completion channel",
                                          attr->channel ? attr->channel->context : NULL);

    if (error)
        return error;
    struct verbs_cq *cq =
        verbs_check_quota(context, VERBS_CQ) ? NULL : util_alloc_apart(sizeof(*cq));
    if (!cq || (device->worst.on && worst_create_cq(cq, device)) ||
        size_cq(device, cq, attr->cqe, (attr->wc_flags & STAMP_FLAGS) || cq->worst)) {
        free(cq ? cq->worst : NULL);
        free(cq);
        return -ENOMEM;
    }
    verbs_lanes_add_cq(verbs_device(context), cq);
    cq->ibv.context = context;
    cq->ibv.channel = attr->channel;
    cq->ibv.cq_context = attr->cq_context;
    cq->ibv.handle = verbs_adopt(context, &cq->object, VERBS_CQ);
    verbs_set_locked(&cq->object, bytes_to_lock(device, attr->cqe));
    cq->moderation.timer = (struct engine_timer){.expired = on_period, .own_lock = true};
    pthread_mutex_init(&cq->ibv.mutex, NULL);
    pthread_cond_init(&cq->ibv.cond, NULL);
    pthread_mutex_init(&cq->poll_lock, NULL);
    verbs_cq_ex_init(&cq->ex);
    cq->ignore_overrun = flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    util_list_init(&cq->channel_node);
    if (attr->channel)
        attr->channel->refcnt = (int)++verbs_channel(attr->channel)->object.users;
    verbs_publish_cq(cq);
    *out = &cq->ex;
    return 0;
}

int verbs_resize_cq(struct ibv_cq *handle, int entries)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_cq *cq = verbs_cq(handle);
    const struct verbs_device *device = cq->object.device;

    if (check_size(device, "ibv_resize_cq", entries))
        return -EINVAL;
    /* On an adapter this is a slow command, which the requests posted before it outrun. */
    if (cq->worst)
        worst_ring_device(cq->object.device);
    verbs_cq_compact(cq);
    if ((uint32_t)entries < cq->tail - cq->head)
        return util_refuse(EINVAL,
                           "ibv_resize_cq: the CQ holds %u completions, more than the %d asked for",
                           cq->tail - cq->head, entries);
    uint64_t bytes = bytes_to_lock(device, (uint32_t)entries);
    int error = verbs_check_memlock(device, "ibv_resize_cq", bytes, cq->object.locked_bytes)
                    ?: size_cq(device, cq, (uint32_t)entries, cq->stamps);

    if (!error)
        verbs_set_locked(&cq->object, bytes);
    cq->shown->size = (uint32_t)handle->cqe;
    return error;
}

static void disarm(struct verbs_cq *cq)
{
    if (cq->arming)
        engine_count_armed(cq->engine, -1);
    cq->shown->arming = cq->arming = VERBS_UNARMED;
    if (cq->moderation.held)
        engine_timer_cancel(cq->engine, &cq->moderation.timer);
    cq->moderation.held = 0;
}

static int retire_cq(struct verbs_cq *cq)
{
    int error = verbs_check_unused(&cq->object, "ibv_destroy_cq", "QPs or SRQs");

    if (error)
        return error;
    if (cq->worst)
        worst_free_cq(cq);
    disarm(cq);
    verbs_cq_compact(cq);
    if (cq->ibv.channel)
        verbs_leave_channel(cq);
    verbs_withdraw_events(cq->ibv.context, &cq->object);
    verbs_lanes_remove_cq(cq);
    verbs_disown(&cq->object);
    cq->shown->destroying = true;
    return 0;
}

int verbs_destroy_cq(struct ibv_cq *handle)
{
    struct verbs_cq *cq = verbs_cq(handle);
    int error = VERBS_LOCKED(handle->context, retire_cq(cq));

    if (error)
        return error;
    verbs_await_acks("ibv_destroy_cq", &handle->mutex, &handle->cond,
                     &handle->comp_events_completed, cq->events_read);
    verbs_await_acks("ibv_destroy_cq", &handle->mutex, &handle->cond,
                     &handle->async_events_completed, cq->object.events);
    verbs_unpublish(&cq->shown->block);
    free(cq->entries);
    free(cq->stamps);
    free(cq);
    return 0;
}

/* Drops purged entries first, so that the one at the head can be used. */
static inline bool is_empty(struct verbs_cq *cq)
{
    if (UTIL_UNLIKELY(cq->purges.count))
        verbs_cq_skip_purged(cq);
    return cq->head == cq->tail;
}

/*
 * Whether the CQ holds a completion of the kind that it is armed for, which has raised no event.
 * Programs take an event, arm and then poll, and some expect a new completion for each event.
 */
static bool holds_awaited(struct verbs_cq *cq)
{
    return !is_empty(cq) && cq->unreported &&
           (cq->arming == VERBS_ARMED || cq->solicited_end - cq->head - 1 < cq->tail - cq->head);
}

int verbs_req_notify_cq(struct ibv_cq *handle, int solicited_only)
{
    struct verbs_cq *cq = verbs_cq(handle);

    if (!handle->channel)
        return 0;
    if (UTIL_UNLIKELY(cq->worst != NULL))
        worst_before_arming(cq);
    VERBS_LOCK(cq, engine_lock);
    if (!cq->arming)
        engine_count_armed(cq->engine, 1);
    cq->arming = UTIL_MAX(cq->arming, solicited_only ? VERBS_ARMED_SOLICITED : VERBS_ARMED);
    cq->shown->arming = (uint8_t)cq->arming;
    cq->shown->ever_armed = true;
    /* The specification leaves this open. NVIDIA's adapters do it, and UCX relies on that. */
    if (holds_awaited(cq) && !cq->moderation.held) {
        verbs_count_accommodation(cq->object.device, NULL, VERBS_EVENT_ON_ARMING);
        if (cq->moderation.period && cq->arming == VERBS_ARMED)
            cq->moderation.held = cq->tail - cq->head - 1;
        verbs_cq_fire(cq);
        cq->late_event = !cq->arming;
    }
    engine_unlock(cq->engine);
    return 0;
}

static void raise_event(struct verbs_cq *cq)
{
    cq->unreported = cq->late_event = false;
    cq->solicited_end = cq->head;
    disarm(cq);
    verbs_notify_channel(cq);
}

static void on_period(struct engine_timer *timer)
{
    raise_event(UTIL_CONTAINER(timer, struct verbs_cq, moderation.timer));
}

static bool is_due(const struct verbs_cq *cq)
{
    return !cq->moderation.period ||
           (cq->moderation.count && cq->moderation.held >= cq->moderation.count);
}

void verbs_cq_fire(struct verbs_cq *cq)
{
    cq->moderation.held += cq->moderation.period != 0;
    if (is_due(cq))
        raise_event(cq);
    else if (!cq->moderation.timer.armed)
        engine_timer_set(cq->engine, &cq->moderation.timer,
                         engine_now(cq->engine) + cq->moderation.period * UTIL_US);
}

int verbs_modify_cq(struct ibv_cq *handle, const struct ibv_modify_cq_attr *attr)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_cq *cq = verbs_cq(handle);
    const struct verbs_device *device = cq->object.device;
    const struct ibv_moderate_cq *asked = &attr->moderate;

    if (verbs_check_feature(device, "ibv_modify_cq", PROFILE_CQ_MODERATION))
        return -EOPNOTSUPP;
    if (attr->attr_mask != IBV_CQ_ATTR_MODERATE)
        return util_refuse(attr->attr_mask ? EOPNOTSUPP : EINVAL,
                           "ibv_modify_cq: attr_mask is 0x%x, and must be IBV_CQ_ATTR_MODERATE",
                           attr->attr_mask);
    if (verbs_check_limit(device, "ibv_modify_cq", "cq_count", asked->cq_count,
                          PROFILE_MAX_CQ_COUNT) ||
        verbs_check_limit(device, "ibv_modify_cq", "cq_period", asked->cq_period,
                          PROFILE_MAX_CQ_PERIOD))
        return -EINVAL;
    cq->moderation.count = asked->cq_count;
    cq->moderation.period = asked->cq_period;
    if (cq->moderation.held && is_due(cq))
        raise_event(cq);
    return 0;
}

struct notice_cq verbs_cq_state(struct ibv_cq *handle)
{
    ENGINE_HOLD(verbs_engine(handle->context));
    struct verbs_cq *cq = verbs_cq(handle);

    verbs_cq_compact(cq);
    return (struct notice_cq){
        .completions = cq->tail - cq->head, .armed = cq->arming, .late_event = cq->late_event};
}

bool verbs_cq_has_entries(struct ibv_cq *cq)
{
    return cq && verbs_cq(cq)->head != verbs_cq(cq)->tail;
}

bool verbs_cq_is_armed(struct ibv_cq *cq)
{
    return cq && verbs_cq(cq)->arming != VERBS_UNARMED;
}

static bool holds_success_of(const struct verbs_cq *cq, uint32_t qp_number)
{
    uint32_t count = cq ? UTIL_MIN(cq->tail - cq->head, NEWEST_ENTRIES) : 0;

    for (uint32_t back = 1; back <= count; back++) {
        const struct ibv_wc *wc = &cq->entries[(cq->tail - back) & cq->mask].wc;

        if (wc->qp_num == qp_number && wc->status == IBV_WC_SUCCESS)
            return true;
    }
    return false;
}

bool verbs_qp_has_unpolled_success(const struct verbs_qp *qp)
{
    return holds_success_of(verbs_cq(qp->ibv.recv_cq), qp->ibv.qp_num) ||
           holds_success_of(verbs_cq(qp->ibv.send_cq), qp->ibv.qp_num);
}

/* The program has seen a completion, so the send slots up to it are free again. */
static inline void free_send_slots(const struct verbs_cqe *entry)
{
    struct verbs_sq *sq = entry->sq;
    uint32_t end = entry->sq_end;

    if (!sq)
        return;
    sq->shown->sq.freed = end;
    __atomic_store_n(&sq->freed, end, __ATOMIC_RELEASE);
}

void verbs_cq_overrun(struct verbs_cq *cq, struct verbs_qp *qp)
{
    verbs_cq_compact(cq);
    if (!cq->overrun && cq->tail - cq->head < cq->capacity)
        return;
    if (cq->ignore_overrun) {
        free_send_slots(&cq->entries[cq->head++ & cq->mask]);
        cq->shown->taken++;
        return;
    }
    if (!cq->overrun) {
        cq->shown->overrun = cq->overrun = true;
        util_explain("CQ %u overran: it holds %u completions, and QP 0x%06x had one more; poll it "
                     "sooner, or create it larger",
                     cq->object.number, cq->capacity, qp->ibv.qp_num);
        verbs_tell(
            qp->device, qp, NULL,
            &(struct notice){
                .kind = NOTICE_CQ_OVERRUN, .cq = &cq->ibv, .length = cq->capacity, .text = ""});
        verbs_raise(
            cq->ibv.context, &cq->object,
            (struct ibv_async_event){.element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR});
    }
    /* The transport is in mid-step, so the QP fails just afterwards. */
    if (qp->state != IBV_QPS_ERR)
        engine_timer_set(cq->engine, &qp->overrun, 0);
}

/* Takes entries from the head, none of which a purge concerns. */
static inline void take_run(struct verbs_cq *cq, uint32_t count, struct ibv_wc *wc, uint64_t *stamp)
{
    const struct verbs_cqe *entries = cq->entries;
    uint32_t head = cq->head, mask = cq->mask;

    for (cq->head += count; count; count--, head++) {
        *wc++ = entries[head & mask].wc;
        free_send_slots(&entries[head & mask]);
        if (stamp && cq->stamps)
            *stamp = cq->stamps[head & mask];
    }
}

static int UTIL_COLD take_among_purged(struct verbs_cq *cq, int count, struct ibv_wc *wc,
                                       uint64_t *stamp)
{
    int taken = 0;

    while (!is_empty(cq) && taken < count)
        take_run(cq, 1, &wc[taken++], stamp);
    return taken;
}

static inline int take(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp)
{
    int taken = UTIL_MIN(count, (int)(cq->tail - cq->head));

    if (UTIL_UNLIKELY(cq->purges.count || count < 0))
        taken = take_among_purged(cq, count, wc, stamp);
    else
        take_run(cq, (uint32_t)taken, wc, stamp);
    cq->shown->polls++;
    cq->shown->taken += (uint32_t)taken;
    /* Starting over keeps a large CQ that is polled in time within a few cache lines and pages. */
    if (cq->head == cq->tail)
        cq->head = cq->tail = cq->solicited_end = 0;
    else if (taken)
        cq->unreported = true; /* the program may arm next, and sleep for the rest */
    return UTIL_UNLIKELY(cq->overrun) && taken == 0 ? -EOVERFLOW : taken;
}

bool verbs_cq_is_empty(struct verbs_cq *cq)
{
    return is_empty(cq);
}

int verbs_cq_take(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp)
{
    return take(cq, count, wc, stamp);
}

int verbs_cq_poll(struct verbs_cq *cq, int count, struct ibv_wc *wc, uint64_t *stamp)
{
    if (UTIL_UNLIKELY(cq->worst != NULL))
        return worst_poll(cq, count, wc, stamp);
    struct engine *engine = VERBS_LOCK(cq, engine_lock_to_poll);

    if (is_empty(cq)) {
        engine_poll(engine);
        if (UTIL_UNLIKELY(cq->engine != engine))
            engine = verbs_lane_enter(&cq->lane, engine);
    }
    int taken = take(cq, count, wc, stamp);
    engine_unlock(engine);
    return taken;
}

UTIL_FLAT int verbs_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
    return verbs_cq_poll(verbs_cq(cq), count, wc, NULL);
}
