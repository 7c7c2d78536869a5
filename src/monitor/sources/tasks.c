/* One thread takes the tasks in turn, which is cheapest. If it is held up, the rest get their own.
 */
#include "monitor/sources/tasks.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"

#define MAX_WORKERS 64
#define DESCRIPTORS_PER_WORKER 64 /* of the limit; one holds about five */
#define STACK_SIZE (1 << 20)
#define TIME_ALONE (50 * UTIL_MS)

struct job {
    struct monitor_task task;
    enum {
        WAITING,
        RUNNING,
        FINISHED,
        CANCELLED,
    } state;
};

struct monitor_batch {
    struct monitor_batch *next;
    const struct monitor_task_kind *kind;
    pthread_t workers[MAX_WORKERS];
    size_t worker_count, count;
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ended;
    size_t unfinished;
    struct job jobs[];
};

static void *work(void *context)
{
    struct monitor_batch *batch = context;

    pthread_mutex_lock(&batch->lock);
    for (struct job *job = batch->jobs; job < batch->jobs + batch->count; job++) {
        if (job->state != WAITING)
            continue;
        job->state = RUNNING;
        pthread_mutex_unlock(&batch->lock);
        batch->kind->run(job->task.data);
        pthread_mutex_lock(&batch->lock);
        job->state = FINISHED;
        batch->unfinished--;
    }
    bool last = !batch->unfinished;
    pthread_mutex_unlock(&batch->lock);
    if (last)
        pthread_cond_signal(&batch->ended);
    return NULL;
}

/* `cpus` may be NULL. */
static void add_workers(struct monitor_batch *batch, size_t wanted, const cpu_set_t *cpus)
{
    size_t most = UTIL_MIN(sysconf(_SC_OPEN_MAX) / DESCRIPTORS_PER_WORKER + 1, MAX_WORKERS);
    pthread_attr_t attributes;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    if (cpus)
        pthread_attr_setaffinity_np(&attributes, sizeof(*cpus), cpus);
    while (batch->worker_count < UTIL_MIN(wanted, most) &&
           !pthread_create(&batch->workers[batch->worker_count], &attributes, work, batch))
        batch->worker_count++;
    pthread_attr_destroy(&attributes);
}

/* The first runs on the CPU that the caller is about to leave, whose caches are warm. */
static void add_first_worker(struct monitor_batch *batch)
{
    cpu_set_t here;

    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    add_workers(batch, 1, &here);
    add_workers(batch, 1, NULL);
}

/* It may be late only because something else holds that CPU. */
static void unpin_first_worker(const struct monitor_batch *batch)
{
    cpu_set_t allowed;

    if (batch->worker_count && !sched_getaffinity(0, sizeof(allowed), &allowed))
        pthread_setaffinity_np(batch->workers[0], sizeof(allowed), &allowed);
}

/* Returns how many jobs are left. */
static size_t wait_for_jobs(struct monitor_batch *batch, uint64_t deadline)
{
    struct timespec end = util_timespec(deadline);

    pthread_mutex_lock(&batch->lock);
    while (batch->unfinished &&
           !pthread_cond_clockwait(&batch->ended, &batch->lock, CLOCK_MONOTONIC, &end))
        continue;
    size_t left = batch->unfinished;
    pthread_mutex_unlock(&batch->lock);
    return left;
}

void monitor_tasks_clear(struct monitor_tasks *tasks)
{
    for (struct monitor_batch **link = &tasks->late, *batch; (batch = *link);) {
        if (wait_for_jobs(batch, 0)) {
            link = &batch->next;
            continue;
        }
        *link = batch->next;
        while (batch->worker_count)
            pthread_join(batch->workers[--batch->worker_count], NULL);
        for (size_t i = 0; i < batch->count; i++)
            if (batch->jobs[i].task.data)
                batch->kind->discard(batch->jobs[i].task.data);
        free(batch);
    }
}

static bool still_hangs(const struct monitor_tasks *tasks, const struct monitor_task_kind *kind,
                        uint64_t key)
{
    bool found = false;

    for (struct monitor_batch *batch = tasks->late; batch; batch = batch->next) {
        pthread_mutex_lock(&batch->lock);
        for (size_t i = 0; batch->kind == kind && i < batch->count; i++)
            found |= batch->jobs[i].task.key == key && batch->jobs[i].state == RUNNING;
        pthread_mutex_unlock(&batch->lock);
    }
    return found;
}

/* Hands back the data of the finished jobs, and starts no more. */
static void settle(struct monitor_batch *batch, struct monitor_task *list)
{
    pthread_mutex_lock(&batch->lock);
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = &batch->jobs[i];

        if (job->state == WAITING) {
            job->state = CANCELLED;
            batch->unfinished--;
        }
        if (job->state == FINISHED)
            job->task.data = NULL;
        else
            list[i].data = NULL;
    }
    pthread_mutex_unlock(&batch->lock);
}

void monitor_tasks_run(struct monitor_tasks *tasks, const struct monitor_task_kind *kind,
                       struct monitor_task *list, size_t count, uint64_t deadline)
{
    struct monitor_batch *batch = util_allocate(sizeof(*batch) + count * sizeof(*batch->jobs));

    batch->kind = kind;
    batch->count = count;
    pthread_mutex_init(&batch->lock, NULL);
    pthread_cond_init(&batch->ended, NULL);
    for (size_t i = 0; i < count; i++) {
        bool hangs = still_hangs(tasks, kind, list[i].key);

        batch->jobs[i] = (struct job){list[i], hangs ? CANCELLED : WAITING};
        batch->unfinished += !hangs;
    }
    if (batch->unfinished)
        add_first_worker(batch);
    if (!batch->worker_count)
        work(batch);
    size_t left = wait_for_jobs(batch, UTIL_MIN(deadline, util_now() + TIME_ALONE));
    if (left) {
        unpin_first_worker(batch);
        add_workers(batch, left, NULL);
        wait_for_jobs(batch, deadline);
    }
    settle(batch, list);
    batch->next = tasks->late;
    tasks->late = batch;
    monitor_tasks_clear(tasks);
}
