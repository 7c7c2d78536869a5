/*
 * Gives each thread's groups of lanes one engine, and different threads different ones.
 *
 * Once a second thread has used a lane, a review looks at who has used which since the last. Any
 * placement is correct, so this is only about speed. A process with one thread has no reviews, nor
 * has one that is idle.
 */
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "device/verbs/internal.h"

/* Reviews come quickly while a move waits for its confirmation, and ever more slowly otherwise. */
#define SHORTEST_PERIOD (2 * UTIL_MS)
#define LONGEST_PERIOD (64 * UTIL_MS)
/* A lane that no thread has used for this long has no claim to its engine. */
#define ABANDONED_AFTER UTIL_SECOND

enum {
    ENGINES_PER_CPU = 2
};

/* The engine that each thread has been given in this review. */
struct plan {
    struct verbs_lanes *lanes;
    uint64_t now;
    uint64_t used, steady; /* lanes that have users; the same as when they last had any */
    uint64_t moved;
    uint32_t taken; /* a bit for each engine */
    bool waiting;   /* a move lacks its confirmation */
    unsigned count;
    struct {
        void *thread;
        struct engine *engine;
    } homes[VERBS_LANES];
};

/* The order in which groups choose. New ones start on the root, so being there says the least. */
enum turn {
    PRIVATE_AWAY, /* one thread has used it, and it has left the root */
    PINNED,
    PRIVATE,
    SHARED_AWAY,
    SHARED,
    PASSIVE, /* no thread has used it */
    TURNS,
};

static struct verbs_lane *first_of(struct verbs_lanes *lanes, uint64_t group)
{
    return &lanes->lane[__builtin_ctzll(group)];
}

/* Noting the users */

static void note_user(struct verbs_lane *lane, void *thread)
{
    struct verbs_lanes *lanes = lane->lanes;
    struct engine_timer *timer = &lanes->reviews[lane->engine->index].timer;
    void *only = __atomic_load_n(&lanes->only_user, __ATOMIC_RELAXED);

    for (unsigned i = 0; i < lane->user_count; i++)
        if (lane->users[i] == thread)
            return;
    if (lane->user_count == VERBS_LANE_USERS || lane == &lanes->unused)
        return;
    lane->users[lane->user_count++] = thread;
    /* Until there are several, every lane is on the root, whose lock orders these stores. */
    if (only != lanes)
        __atomic_store_n(&lanes->only_user, only && only != thread ? lanes : thread,
                         __ATOMIC_RELAXED);
    if (only && only != thread && !timer->armed && !lanes->root->simulated)
        engine_timer_set(lane->engine, timer, engine_now(lane->engine) + lanes->period);
}

UTIL_OUT_OF_LINE struct engine *verbs_lane_enter(struct verbs_lane *const *place,
                                                 struct engine *engine)
{
    while (engine != (*place)->engine) {
        struct engine *next = (*place)->engine;

        engine_unlock(engine);
        engine_lock(engine = next);
    }
    __atomic_store_n(&(*place)->user, __builtin_thread_pointer(), __ATOMIC_RELAXED);
    note_user(*place, __builtin_thread_pointer());
    return engine;
}

/* Choosing engines */

/* The kernel gives out the lowest free descriptor, so the one in the middle tells. */
bool verbs_has_spare_descriptors(void)
{
    struct rlimit limit = {0};

    util_syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, 0, (long)&limit, 0);
    return util_syscall(SYS_fcntl, (long)(limit.rlim_cur / 2), F_GETFD, 0, 0, 0) == -EBADF;
}

static struct engine *home_of(const struct plan *plan, const void *thread)
{
    for (unsigned i = 0; i < plan->count; i++)
        if (plan->homes[i].thread == thread)
            return plan->homes[i].engine;
    return NULL;
}

/*
 * The home of one of the group's users, and the group's own engine if that is one. It is NULL while
 * any of them has none, or a thread that visits every worker's group would pull them all together.
 */
static struct engine *home_of_users(const struct plan *plan, uint64_t group)
{
    struct engine *found = NULL;

    verbs_for_each_lane (index, group) {
        const struct verbs_lane *lane = &plan->lanes->lane[index];

        for (unsigned i = 0; i < lane->user_count; i++) {
            struct engine *home = home_of(plan, lane->users[i]);

            if (!home)
                return NULL;
            found = !found || home == lane->engine ? home : found;
        }
    }
    return found;
}

static void settle_users(struct plan *plan, uint64_t group, struct engine *engine)
{
    plan->taken |= 1U << engine->index;
    verbs_for_each_lane (index, group) {
        const struct verbs_lane *lane = &plan->lanes->lane[index];

        for (unsigned i = 0; i < lane->user_count && plan->count < UTIL_COUNT(plan->homes); i++) {
            if (home_of(plan, lane->users[i]))
                continue;
            plan->homes[plan->count].thread = lane->users[i];
            plan->homes[plan->count++].engine = engine;
        }
    }
}

static bool is_abandoned(const struct plan *plan, const struct verbs_lane *lane)
{
    return !lane->used_time || plan->now - lane->used_time >= ABANDONED_AFTER;
}

/* Where the group's users have another, which they have not used since the last review; or NULL. */
static struct engine *earlier_home(const struct plan *plan, uint64_t group)
{
    const struct verbs_lane *own = first_of(plan->lanes, group & plan->used);

    verbs_for_each_lane (index, ~plan->used) {
        const struct verbs_lane *lane = &plan->lanes->lane[index];

        if (lane->last_users == own->last_users && !is_abandoned(plan, lane) &&
            !(plan->taken >> lane->engine->index & 1))
            return lane->engine;
    }
    return NULL;
}

/* An engine that no thread needs, which may be a new one; or NULL. */
static struct engine *vacant_engine(const struct plan *plan)
{
    struct verbs_lanes *lanes = plan->lanes;
    uint32_t occupied = plan->taken;
    unsigned count = 0;

    for (const struct verbs_lane *lane = lanes->lane; lane < lanes->lane + VERBS_LANES; lane++)
        occupied |= (uint32_t)!is_abandoned(plan, lane) << lane->engine->index;
    engine_for_each (engine, lanes->root) {
        if (!(occupied >> engine->index & 1))
            return engine;
        count++;
    }
    if (!lanes->most_engines)
        lanes->most_engines =
            ENGINES_PER_CPU * (unsigned)UTIL_MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
    return count < lanes->most_engines ? engine_add(lanes->root) : NULL;
}

/* A process that lacks the descriptors, memory or threads goes on as it is. */
static bool move(struct plan *plan, uint64_t group, struct engine *to)
{
    if (!verbs_has_spare_descriptors() || engine_start(to) || verbs_lanes_serve(plan->lanes, to))
        return false;
    verbs_lanes_move(plan->lanes, group, to);
    plan->moved |= group;
    return true;
}

/* A group moves only if two reviews in a row have found the same users. */
static void place_used(struct plan *plan, uint64_t group)
{
    struct engine *engine = first_of(plan->lanes, group)->engine;
    struct engine *home = home_of_users(plan, group);

    if (home ? home == engine : !(plan->taken >> engine->index & 1)) {
        settle_users(plan, group, engine);
        return;
    }
    if (!home && !engine->contended)
        return;
    if (group & plan->used & ~plan->steady) {
        plan->waiting = true;
        return;
    }
    home = home ?: earlier_home(plan, group) ?: vacant_engine(plan);
    if (home && move(plan, group, home))
        settle_users(plan, group, home);
}

static bool are_connected(const struct verbs_qp *a, const struct verbs_qp *b)
{
    return b && a != b && b->state >= IBV_QPS_RTR &&
           util_address_equal(&a->path.destination, &b->path.source) &&
           (a->transport->manages_states || b->attr.dest_qp_num == a->ibv.qp_num);
}

/* The QP's peer, if that is in this process. On iWARP only its ports tell. */
static const struct verbs_qp *peer_of(const struct verbs_qp *qp)
{
    verbs_for_each_device (device, qp->device->lanes) {
        const struct verbs_qp *peer =
            qp->transport->manages_states
                ? verbs_qp_find_by_ports(device, qp->path.destination_port, qp->path.source_port)
                : verbs_qp_find(device, qp->attr.dest_qp_num);

        if (are_connected(qp, peer))
            return peer;
    }
    return NULL;
}

/* The target of Writes and Reads within the process goes where the thread is that sends them. */
static void place_passive(struct plan *plan, uint64_t group)
{
    bool abandoned = true;

    verbs_for_each_lane (index, group)
        abandoned &= is_abandoned(plan, &plan->lanes->lane[index]);
    verbs_for_each_lane (index, group) {
        struct verbs_lane *lane = &plan->lanes->lane[index];
        const struct verbs_qp *peer =
            util_list_empty(&lane->qps)
                ? NULL
                : peer_of(util_list_first(&lane->qps, struct verbs_qp, lane_node));

        if (!peer || !((abandoned ? plan->used : plan->moved) >> peer->lane->index & 1))
            continue;
        if (peer->engine != lane->engine)
            move(plan, group, peer->engine);
        return;
    }
}

static enum turn turn_of(const struct plan *plan, uint64_t group)
{
    bool away = first_of(plan->lanes, group)->engine != plan->lanes->root;
    const void *thread = NULL;

    if (verbs_lanes_are_pinned(plan->lanes, group))
        return PINNED;
    verbs_for_each_lane (index, group & plan->used) {
        const struct verbs_lane *lane = &plan->lanes->lane[index];

        if (lane->user_count > 1 || (thread && thread != lane->users[0]))
            return away ? SHARED_AWAY : SHARED;
        thread = lane->users[0];
    }
    return !thread ? PASSIVE : away ? PRIVATE_AWAY : PRIVATE;
}

static void place_all(struct plan *plan)
{
    struct verbs_lanes *lanes = plan->lanes;

    for (enum turn turn = 0; turn < TURNS; turn++) {
        for (uint64_t left = UINT64_MAX, group; left; left &= ~group) {
            group = verbs_lanes_group(lanes, left & -left);
            if (turn_of(plan, group) != turn)
                continue;
            if (turn != PINNED && turn != PASSIVE)
                place_used(plan, group);
            else if (turn == PASSIVE && lanes->root->sibling)
                place_passive(plan, group);
            else if (turn == PINNED && !(plan->taken & 1) && (group & plan->used))
                settle_users(plan, group, lanes->root);
        }
    }
}

/* The review */

/* Returns the one thread that has used any lane, if all lanes are on the root; else `lanes`. */
static void *take_stock(struct plan *plan)
{
    struct verbs_lanes *lanes = plan->lanes;
    void *only = NULL;

    for (struct verbs_lane *lane = lanes->lane; lane < lanes->lane + VERBS_LANES; lane++) {
        uintptr_t users = 0;

        for (unsigned i = 0; i < lane->user_count; i++) {
            users += (uintptr_t)lane->users[i];
            only = only && only != lane->users[i] ? lanes : lane->users[i];
        }
        if (lane->members && lane->engine != lanes->root)
            only = lanes;
        if (!users)
            continue;
        plan->used |= UINT64_C(1) << lane->index;
        plan->steady |= (uint64_t)(users == lane->last_users) << lane->index;
        lane->last_users = users;
        lane->used_time = plan->now;
    }
    return only;
}

static void forget_users(struct verbs_lanes *lanes)
{
    for (struct verbs_lane *lane = lanes->lane; lane < lanes->lane + VERBS_LANES; lane++) {
        lane->user_count = 0;
        __atomic_store_n(&lane->user, NULL, __ATOMIC_RELAXED);
    }
}

static void review(struct engine_timer *timer)
{
    struct verbs_lanes *lanes = UTIL_CONTAINER(timer, struct verbs_review, timer)->lanes;
    struct plan plan = {.lanes = lanes, .now = engine_now(lanes->root)};
    void *only = take_stock(&plan);

    if (verbs_lanes_may_spread(lanes))
        place_all(&plan);
    __atomic_store_n(&lanes->only_user, only, __ATOMIC_RELAXED);
    lanes->period = plan.waiting || plan.moved || only != lanes
                        ? SHORTEST_PERIOD
                        : UTIL_MIN(2 * lanes->period, LONGEST_PERIOD);
    forget_users(lanes);
    engine_for_each (engine, lanes->root) {
        engine->contended = false;
        engine_timer_cancel(engine, &lanes->reviews[engine->index].timer);
    }
}

void verbs_placement_init(struct verbs_lanes *lanes)
{
    for (unsigned i = 0; i < ENGINE_MAX; i++)
        lanes->reviews[i] = (struct verbs_review){.timer.expired = review, .lanes = lanes};
    lanes->only_user = NULL;
    lanes->period = SHORTEST_PERIOD;
    forget_users(lanes);
}
