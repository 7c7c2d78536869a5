/*
 * Which engine runs a QP, a CQ or an SRQ.
 *
 * Each belongs to a lane for life. On RoCE six bits of a QP's number name its lane, so a packet
 * shows it. A QP ties its lane to those of its CQs and SRQ, and a set of tied lanes is a group,
 * which is always on one engine. So that engine's lock guards all that the QP's traffic changes.
 *
 * Every lane starts on the root. Posting and polling note which threads use a lane, and placement.c
 * then gives each thread's groups an engine of their own. A group moves only under every lock.
 */
#pragma once

#include "device/engine/engine.h"

struct verbs_cq;
struct verbs_device;
struct verbs_qp;
struct verbs_srq;

enum {
    VERBS_LANES = 64,
    VERBS_LANE_SHIFT = 10,
    VERBS_LANE_USERS = 4, /* that are told apart */
};

static inline unsigned verbs_lane_of(uint32_t qp_number)
{
    return (qp_number >> VERBS_LANE_SHIFT) % VERBS_LANES;
}

/* Declares `lane`, for the index of each bit of a mask. The body must not `break`. */
#define verbs_for_each_lane(lane, mask)                                \
    for (uint64_t lane##_left = (mask), (lane) = 0;                    \
         lane##_left && ((lane) = __builtin_ctzll(lane##_left), true); \
         lane##_left &= lane##_left - 1)

struct verbs_lane {
    _Alignas(UTIL_APART) struct engine *engine;
    /* The thread that last used it. Only that thread sets it, and only under `engine`'s lock. */
    void *user;
    void *users[VERBS_LANE_USERS]; /* since the last review */
    unsigned user_count;

    /* Changing the rest takes every lock. */
    struct verbs_lanes *lanes;
    unsigned index;
    uint64_t ties;               /* it has its own bit */
    uint64_t lasting_ties;       /* those of them that last until it is empty */
    uint32_t needs[VERBS_LANES]; /* its QPs that have a CQ or an SRQ in each lane */
    uint32_t members;
    uint32_t pins; /* QPs that must run on the root */
    struct util_list qps, cqs;
    uintptr_t last_users; /* a sum of them, from the last review that found any */
    uint64_t used_time;   /* of that review */
};

/* One for all the devices that share a root. */
struct verbs_lanes {
    struct verbs_lane lane[VERBS_LANES];
    struct verbs_lane unused; /* on the root: the CQs and SRQs that no QP has named yet */
    struct engine *root;
    unsigned last_given;
    struct engine_hooks hooks;

    /* placement.c */
    void *only_user; /* the one thread that has used any; NULL for none; else this structure */
    uint64_t period;
    unsigned most_engines;
    struct verbs_review {
        _Alignas(UTIL_APART) struct engine_timer timer;
        struct verbs_lanes *lanes;
    } reviews[ENGINE_MAX];
};

/* Declares `each`, for the devices that have these lanes. */
#define verbs_for_each_device(each, lanes_)                                         \
    for (struct verbs_device * (each) = verbs_devices; each; (each) = (each)->next) \
        if ((each)->lanes == (lanes_))

/* The data path */

/* Trades the lock of `engine` for that of the lane at `place`, and notes the thread as its user. */
struct engine *verbs_lane_enter(struct verbs_lane *const *place, struct engine *engine);

/*
 * The caller has read the engine of the lane at `place` without a lock, and locked it. Returns the
 * lane's engine, whose lock it then holds. A move clears `user`, so one test covers both concerns.
 */
static inline struct engine *verbs_lane_confirm(struct verbs_lane *const *place,
                                                struct engine *engine)
{
    return UTIL_LIKELY(__atomic_load_n(&(*place)->user, __ATOMIC_RELAXED) ==
                       __builtin_thread_pointer())
               ? engine
               : verbs_lane_enter(place, engine);
}

/* Takes the lock of a QP or CQ with engine_lock or engine_lock_to_poll, and returns its engine. */
#define VERBS_LOCK(object, lock)                                                      \
    ({                                                                                \
        struct engine *likely = __atomic_load_n(&(object)->engine, __ATOMIC_ACQUIRE); \
        lock(likely);                                                                 \
        verbs_lane_confirm(&(object)->lane, likely);                                  \
    })

/* The rest needs every lock. */

/* Sets device->lanes. Returns 0 or -ENOMEM. */
int verbs_lanes_attach(struct verbs_device *device);

/* A new object has these called first, and may then be used under VERBS_LOCK. */
void verbs_lanes_add_cq(struct verbs_device *device, struct verbs_cq *cq);
void verbs_lanes_add_srq(struct verbs_device *device, struct verbs_srq *srq);
/* For a QP that knows its CQs and SRQ. */
void verbs_lanes_add_qp(struct verbs_qp *qp);

void verbs_lanes_remove_cq(struct verbs_cq *cq);
void verbs_lanes_remove_srq(struct verbs_srq *srq);
void verbs_lanes_remove_qp(struct verbs_qp *qp);

/* The QP's group stays on the root for as long as the QP lasts. */
void verbs_lanes_pin(struct verbs_qp *qp);

/* Makes one group of these lanes, until they are empty. */
void verbs_lanes_tie(struct verbs_device *device, uint64_t mask);

/* Whether groups may leave the root. Call the second, at once, when that may have changed. */
bool verbs_lanes_may_spread(const struct verbs_lanes *lanes);
void verbs_lanes_reconsider(struct verbs_device *device);

/* The mask of an engine's lanes. */
uint64_t verbs_lanes_on(const struct verbs_device *device, const struct engine *engine);

/*
 * Whether the process has used less than half of its descriptors. Only then may it spend more for
 * speed: a QP that found none for its new ring would lose the lossless link that it has.
 */
bool verbs_has_spare_descriptors(void);

/* Between lanes.c and placement.c */

uint64_t verbs_lanes_group(const struct verbs_lanes *lanes, uint64_t mask);
bool verbs_lanes_are_pinned(const struct verbs_lanes *lanes, uint64_t mask);
/* Has the transports serve the engine. Returns 0, or a negative errno if no group may go there. */
int verbs_lanes_serve(struct verbs_lanes *lanes, struct engine *engine);
/* Call that first, unless every lane goes to the root. */
void verbs_lanes_move(struct verbs_lanes *lanes, uint64_t mask, struct engine *to);
void verbs_placement_init(struct verbs_lanes *lanes);
