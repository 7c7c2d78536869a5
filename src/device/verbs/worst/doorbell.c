/*
 * A late doorbell. The transport learns of requests when the thread that posted them finds a CQ
 * empty, by when it has done whatever it does straight after a post; or else when a timer expires.
 */
#include "common/util/proc.h"
#include "common/util/sys.h"
#include "device/verbs/worst/internal.h"

/* A program that does not poll would wait for each request, so every expiry halves the next wait.
 */
#define FIRST_WAIT (8 * UTIL_MS)
#define FIRST_WAIT_WITH_CHANNEL UTIL_MS
#define LEAST_WAIT (20 * UTIL_US)

/* On a busy machine, a wait is extended until the poster has had this much of a CPU. */
#define POSTERS_SHARE (200 * UTIL_US)
#define EXTENSION (500 * UTIL_US)

enum {
    MOST_POLLS = 16, /* for which a seed holds a QP back */
    MOST_EXTENSIONS = 200,
};

void worst_doorbell_stop(struct worst_qp *worst)
{
    util_list_remove(&worst->node);
    engine_timer_cancel(worst->qp->engine, &worst->at_latest);
    worst->qp->sq->rung = worst->qp->sq->posted;
}

void worst_ring(struct verbs_qp *qp)
{
    if (qp->sq->rung == qp->sq->posted)
        return;
    worst_doorbell_stop(qp->worst);
    qp->transport->kick(qp);
}

static bool is_due(struct worst_qp *worst)
{
    if (!pthread_equal(worst->poster, pthread_self()))
        return false;
    if (!worst->polls_to_wait)
        return true;
    worst->polls_to_wait--;
    return false;
}

/* Ringing for one QP may fail another, which then leaves its list. */
static void ring_all(struct util_list *due)
{
    while (!util_list_empty(due)) {
        struct worst_qp *worst = util_list_first(due, struct worst_qp, node);

        util_list_remove(&worst->node);
        worst_ring(worst->qp);
    }
}

void worst_note_empty_poll(void)
{
    struct util_list due;

    util_list_init(&due);
    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        util_list_for_each (worst, &device->worst_state.waiting, struct worst_qp, node) {
            if (is_due(worst)) {
                util_list_remove(&worst->node);
                util_list_append(&due, &worst->node);
            }
        }
    }
    ring_all(&due);
}

void worst_ring_device(struct verbs_device *device)
{
    ring_all(&device->worst_state.waiting);
    engine_run_idle_tasks(device->engine);
}

static void on_exit_of_process(struct engine_hooks *hooks)
{
    worst_ring_device(UTIL_CONTAINER(hooks, struct verbs_device, worst_state.hooks));
}

static bool poster_lacks_cpu(struct worst_qp *worst)
{
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;

    if (util_process_state(worst->poster_id, NULL) != 'R')
        return false;
    uint64_t cpu_time = util_clock(worst->poster_clock);

    if (!worst->extensions)
        worst->cpu_time = cpu_time;
    return cpu_time - worst->cpu_time < POSTERS_SHARE;
}

static void on_timer(struct engine_timer *timer)
{
    struct worst_qp *worst = UTIL_CONTAINER(timer, struct worst_qp, at_latest);

    if (worst->patience > EXTENSION && worst->extensions < MOST_EXTENSIONS &&
        poster_lacks_cpu(worst)) {
        worst->extensions++;
        engine_timer_set(worst->qp->engine, timer, engine_now(worst->qp->engine) + EXTENSION);
        return;
    }
    worst->patience = UTIL_MAX(worst->patience / 2, LEAST_WAIT);
    worst_ring(worst->qp);
}

static bool has_channel(const struct ibv_cq *cq)
{
    return cq && cq->channel;
}

void worst_doorbell_init(struct worst_qp *worst)
{
    const struct ibv_qp *qp = &worst->qp->ibv;

    util_list_init(&worst->node);
    worst->at_latest.expired = on_timer;
    worst->patience =
        has_channel(qp->send_cq) || has_channel(qp->recv_cq) ? FIRST_WAIT_WITH_CHANNEL : FIRST_WAIT;
}

static void note_poster(struct worst_qp *worst)
{
    clockid_t clock;

    worst->poster = pthread_self();
    /* Unlike the id, the clock costs no system call. */
    if (pthread_getcpuclockid(worst->poster, &clock) || clock == worst->poster_clock)
        return;
    worst->poster_clock = clock;
    worst->poster_id = gettid();
}

static void note_post(struct ibv_cq *cq)
{
    if (!has_channel(cq))
        return;
    verbs_cq(cq)->worst->posted = true;
    verbs_cq(cq)->worst->careless &= !verbs_cq(cq)->arming;
}

UTIL_OUT_OF_LINE void worst_posted(struct verbs_qp *qp)
{
    struct worst_qp *worst = qp->worst;
    uint64_t wait = worst->patience;

    note_poster(worst);
    note_post(qp->ibv.send_cq);
    note_post(qp->ibv.recv_cq);
    if (worst->at_latest.armed)
        return;
    worst->extensions = 0;
    if (qp->device->worst.seeded) {
        worst->polls_to_wait = (uint32_t)(util_seeded(&worst->random) % MOST_POLLS);
        wait += wait * worst->polls_to_wait / MOST_POLLS;
    }
    engine_timer_set(qp->engine, &worst->at_latest, engine_now(qp->engine) + wait);
    util_list_append(&qp->device->worst_state.waiting, &worst->node);
    /* Added no earlier, so that it runs before the transport's own, which ends connections. */
    qp->device->worst_state.hooks.exiting = on_exit_of_process;
    engine_add_hooks(qp->device->engine, &qp->device->worst_state.hooks);
}
