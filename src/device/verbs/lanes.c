/* The lanes' members and ties, and moving them between engines. */
#include "common/util/random.h"
#include "device/verbs/internal.h"

#define BIT(index) (UINT64_C(1) << (index))

static void set_engine(struct engine **place, struct engine *engine)
{
    __atomic_store_n(place, engine, __ATOMIC_RELEASE);
}

static void forget_user(struct verbs_lane *lane)
{
    __atomic_store_n(&lane->user, NULL, __ATOMIC_RELAXED);
}

/* Moving */

static void move_cq(struct verbs_cq *cq, struct engine *to)
{
    if (cq->engine == to)
        return;
    if (cq->arming) {
        engine_count_armed(cq->engine, -1);
        engine_count_armed(to, 1);
    }
    engine_timer_move(cq->engine, to, &cq->moderation.timer);
    set_engine(&cq->engine, to);
}

static void move_qp(struct verbs_qp *qp, struct engine *to)
{
    engine_timer_move(qp->engine, to, &qp->overrun);
    set_engine(&qp->engine, to);
    if (qp->transport->move)
        qp->transport->move(qp);
}

int verbs_lanes_serve(struct verbs_lanes *lanes, struct engine *engine)
{
    int error = 0;

    verbs_for_each_device (device, lanes)
        error = error ?: device->transport->serve(device, engine);
    return error;
}

void verbs_lanes_move(struct verbs_lanes *lanes, uint64_t mask, struct engine *to)
{
    bool moved = false;

    verbs_for_each_lane (index, mask) {
        struct verbs_lane *lane = &lanes->lane[index];

        if (lane->engine == to)
            continue;
        if (!moved)
            engine_now(to);
        moved = true;
        set_engine(&lane->engine, to);
        forget_user(lane);
        util_list_for_each (cq, &lane->cqs, struct verbs_cq, lane_node)
            move_cq(cq, to);
        util_list_for_each (qp, &lane->qps, struct verbs_qp, lane_node)
            move_qp(qp, to);
    }
    verbs_for_each_device (device, lanes)
        if (moved && device->transport->lanes_moved)
            device->transport->lanes_moved(device);
}

uint64_t verbs_lanes_on(const struct verbs_device *device, const struct engine *engine)
{
    uint64_t mask = 0;

    for (unsigned index = 0; index < VERBS_LANES; index++)
        mask |= device->lanes->lane[index].engine == engine ? BIT(index) : 0;
    return mask;
}

/*
 * The data path changes these for the whole device: a window is bound or invalidated, an XRC QP
 * takes any SRQ, faults count packets, and the worst device keeps its state.
 */
static bool may_spread(struct verbs_device *device)
{
    return !device->counts[VERBS_MW] && !device->counts[VERBS_XRCD] &&
           !device->faults.spoils_packets && !device->worst.on && device->transport->may_spread &&
           device->transport->may_spread(device);
}

bool verbs_lanes_may_spread(const struct verbs_lanes *lanes)
{
    verbs_for_each_device (device, lanes)
        if (!may_spread(device))
            return false;
    return true;
}

void verbs_lanes_reconsider(struct verbs_device *device)
{
    if (device->engine->sibling && !verbs_lanes_may_spread(device->lanes))
        verbs_lanes_move(device->lanes, UINT64_MAX, device->engine);
}

/* Groups */

uint64_t verbs_lanes_group(const struct verbs_lanes *lanes, uint64_t mask)
{
    for (uint64_t followed = 0, fresh; (fresh = mask & ~followed); followed |= fresh)
        verbs_for_each_lane (index, fresh)
            mask |= lanes->lane[index].ties;
    return mask;
}

bool verbs_lanes_are_pinned(const struct verbs_lanes *lanes, uint64_t mask)
{
    verbs_for_each_lane (index, mask)
        if (lanes->lane[index].pins)
            return true;
    return false;
}

static void tie(struct verbs_lanes *lanes, uint64_t mask, struct engine *engine)
{
    verbs_for_each_lane (index, mask)
        lanes->lane[index].ties |= mask;
    if (!lanes->root->sibling)
        return;
    uint64_t group = verbs_lanes_group(lanes, mask);
    struct engine *to = verbs_lanes_are_pinned(lanes, group) ? lanes->root : engine;
    bool moves_qps = false;

    verbs_for_each_lane (index, group)
        moves_qps |= lanes->lane[index].engine != to && !util_list_empty(&lanes->lane[index].qps);
    if (moves_qps && verbs_lanes_serve(lanes, to))
        verbs_lanes_move(lanes, UINT64_MAX, lanes->root);
    else
        verbs_lanes_move(lanes, group, to);
}

/* Keeps only the ties that a QP needs, or that are to last. */
static void loosen(struct verbs_lanes *lanes, uint64_t mask)
{
    verbs_for_each_lane (index, mask) {
        struct verbs_lane *lane = &lanes->lane[index];

        verbs_for_each_lane (other, lane->ties & ~lane->lasting_ties & ~BIT(index))
            if (!lane->needs[other] && !lanes->lane[other].needs[index])
                lane->ties &= ~BIT(other);
    }
}

void verbs_lanes_tie(struct verbs_device *device, uint64_t mask)
{
    verbs_for_each_lane (index, mask)
        device->lanes->lane[index].lasting_ties |= mask;
    if (mask)
        tie(device->lanes, mask, device->lanes->lane[__builtin_ctzll(mask)].engine);
}

void verbs_lanes_pin(struct verbs_qp *qp)
{
    qp->lane->pins += !qp->pinned;
    qp->pinned = true;
    verbs_lanes_tie(qp->device, BIT(qp->lane->index));
}

/* Members */

static void leave(struct verbs_lane *lane)
{
    struct verbs_lanes *lanes = lane->lanes;

    if (--lane->members || lane == &lanes->unused)
        return;
    verbs_for_each_lane (index, lane->ties) {
        lanes->lane[index].ties &= ~BIT(lane->index);
        lanes->lane[index].lasting_ties &= ~BIT(lane->index);
    }
    lane->ties = BIT(lane->index);
    lane->lasting_ties = 0;
    lane->user_count = 0;
    lane->last_users = lane->used_time = 0;
    forget_user(lane);
}

static void join(struct verbs_lane **place, struct verbs_lane *lane)
{
    lane->members++;
    forget_user(lane);
    __atomic_store_n(place, lane, __ATOMIC_RELEASE);
}

void verbs_lanes_add_cq(struct verbs_device *device, struct verbs_cq *cq)
{
    cq->engine = device->engine;
    util_list_init(&cq->lane_node);
    join(&cq->lane, &device->lanes->unused);
}

void verbs_lanes_add_srq(struct verbs_device *device, struct verbs_srq *srq)
{
    join(&srq->lane, &device->lanes->unused);
}

/* The lane of an object that a QP names, as a mask; or 0 if there is no such object or lane. */
static uint64_t mask_of(struct verbs_lane *const *place)
{
    return place && *place != &(*place)->lanes->unused ? BIT((*place)->index) : 0;
}

/* The lanes of the QP's CQs and SRQ. */
static uint64_t named_by(const struct verbs_qp *qp)
{
    return mask_of(qp->ibv.send_cq ? &verbs_cq(qp->ibv.send_cq)->lane : NULL) |
           mask_of(qp->ibv.recv_cq ? &verbs_cq(qp->ibv.recv_cq)->lane : NULL) |
           mask_of(qp->ibv.srq ? &verbs_srq(qp->ibv.srq)->lane : NULL);
}

/* Of those that have a rested number: one of the group's; else the emptiest, in rotation. */
static struct verbs_lane *choose_lane(struct verbs_device *device, uint64_t group)
{
    struct verbs_lanes *lanes = device->lanes;
    struct verbs_lane *best = NULL;

    verbs_for_each_lane (index, group)
        if (verbs_numbers_has_rested(&device->numbers, index))
            return &lanes->lane[index];
    for (unsigned step = 1; step <= VERBS_LANES; step++) {
        struct verbs_lane *lane = &lanes->lane[(lanes->last_given + step) % VERBS_LANES];

        if (verbs_numbers_has_rested(&device->numbers, lane->index) &&
            (!best || lane->members < best->members))
            best = lane;
    }
    lanes->last_given = best->index; /* NOLINT(clang-analyzer-core.NullDereference) */
    return best;
}

/* Returns whether the object had no lane, and has this one now. */
static bool adopt(struct verbs_lane **place, struct verbs_lane *lane)
{
    if (!place || mask_of(place))
        return false;
    leave(*place);
    join(place, lane);
    return true;
}

static void adopt_cq(struct verbs_cq *cq, struct verbs_lane *lane)
{
    if (!cq || !adopt(&cq->lane, lane))
        return;
    util_list_append(&lane->cqs, &cq->lane_node);
    move_cq(cq, lane->engine);
}

void verbs_lanes_add_qp(struct verbs_qp *qp)
{
    struct verbs_lanes *lanes = qp->device->lanes;
    uint64_t named = named_by(qp);
    struct verbs_lane *lane = choose_lane(qp->device, verbs_lanes_group(lanes, named));

    tie(lanes, named | BIT(lane->index),
        named           ? lanes->lane[__builtin_ctzll(named)].engine
        : lane->members ? lane->engine
                        : lanes->root);
    adopt_cq(verbs_cq(qp->ibv.send_cq), lane);
    adopt_cq(verbs_cq(qp->ibv.recv_cq), lane);
    adopt(qp->ibv.srq ? &verbs_srq(qp->ibv.srq)->lane : NULL, lane);
    join(&qp->lane, lane);
    qp->engine = lane->engine;
    util_list_append(&lane->qps, &qp->lane_node);
    verbs_for_each_lane (index, named_by(qp))
        lane->needs[index]++;
}

void verbs_lanes_remove_cq(struct verbs_cq *cq)
{
    util_list_remove(&cq->lane_node);
    leave(cq->lane);
}

void verbs_lanes_remove_srq(struct verbs_srq *srq)
{
    leave(srq->lane);
}

void verbs_lanes_remove_qp(struct verbs_qp *qp)
{
    verbs_for_each_lane (index, named_by(qp))
        qp->lane->needs[index]--;
    loosen(qp->lane->lanes, named_by(qp) | BIT(qp->lane->index));
    qp->lane->pins -= qp->pinned;
    util_list_remove(&qp->lane_node);
    leave(qp->lane);
}

/* The child has none of the engines' threads. The devices' hooks have orphaned every QP by now. */
static void on_fork(struct engine_hooks *hooks)
{
    struct verbs_lanes *lanes = UTIL_CONTAINER(hooks, struct verbs_lanes, hooks);

    verbs_lanes_move(lanes, UINT64_MAX, lanes->root);
    verbs_placement_init(lanes);
    lanes->last_given = (unsigned)util_random() % VERBS_LANES;
}

static void init_lane(struct verbs_lanes *lanes, struct verbs_lane *lane, unsigned index)
{
    *lane = (struct verbs_lane){
        .engine = lanes->root, .lanes = lanes, .index = index, .ties = BIT(index)};
    util_list_init(&lane->qps);
    util_list_init(&lane->cqs);
}

int verbs_lanes_attach(struct verbs_device *device)
{
    for (const struct verbs_device *other = verbs_devices; other; other = other->next)
        if (other->engine == device->engine)
            device->lanes = other->lanes;
    if (device->lanes)
        return 0;
    struct verbs_lanes *lanes = device->lanes = util_alloc_apart(sizeof(*lanes));

    if (!lanes)
        return -ENOMEM;
    lanes->root = device->engine;
    for (unsigned index = 0; index < VERBS_LANES; index++)
        init_lane(lanes, &lanes->lane[index], index);
    init_lane(lanes, &lanes->unused, 0);
    /* So that the QP numbers differ from those of the last process that had their top byte. */
    lanes->last_given = (unsigned)util_random() % VERBS_LANES;
    verbs_placement_init(lanes);
    lanes->hooks.forked = on_fork;
    engine_add_hooks(lanes->root, &lanes->hooks);
    return 0;
}
