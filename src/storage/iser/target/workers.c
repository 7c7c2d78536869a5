#include "storage/iser/target/workers.h"

#include <signal.h>
#include <sys/eventfd.h>

void iser_workers_init(struct iser_workers *workers, int wake_fd)
{
    *workers = (struct iser_workers){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .wanted = PTHREAD_COND_INITIALIZER,
        .limit = ISER_WORKERS_MAX,
        .wake_fd = wake_fd,
    };
    util_list_init(&workers->waiting);
    util_list_init(&workers->finished);
}

/* Called, and returns, with the lock held. */
static void run_first(struct iser_workers *workers)
{
    struct iser_job *job = util_list_first(&workers->waiting, struct iser_job, node);

    util_list_remove(&job->node);
    pthread_mutex_unlock(&workers->lock);
    job->run(job);
    pthread_mutex_lock(&workers->lock);
    if (util_list_empty(&workers->finished))
        eventfd_write(workers->wake_fd, 1);
    util_list_append(&workers->finished, &job->node);
    workers->unfinished--;
}

static void *work(void *argument)
{
    struct iser_workers *workers = argument;

    pthread_mutex_lock(&workers->lock);
    while (!workers->quitting || !util_list_empty(&workers->waiting)) {
        if (util_list_empty(&workers->waiting))
            pthread_cond_wait(&workers->wanted, &workers->lock);
        else
            run_first(workers);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

/* The program's signals are not for these threads. */
static void add_thread(struct iser_workers *workers)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!pthread_create(&workers->threads[workers->count], NULL, work, workers))
        workers->count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A write past RLIMIT_FSIZE must fail, as it does in a worker, and not end the program. */
static void run_in_caller(struct iser_workers *workers)
{
    sigset_t too_large, before;

    sigemptyset(&too_large);
    sigaddset(&too_large, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &too_large, &before);
    run_first(workers);
    sigtimedwait(&too_large, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void iser_workers_submit(struct iser_workers *workers, struct iser_job *job)
{
    pthread_mutex_lock(&workers->lock);
    util_list_append(&workers->waiting, &job->node);
    if (++workers->unfinished > workers->count && workers->count < workers->limit)
        add_thread(workers);
    if (!workers->count)
        run_in_caller(workers);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->wanted);
}

void iser_workers_collect(struct iser_workers *workers, struct util_list *jobs)
{
    util_list_init(jobs);
    pthread_mutex_lock(&workers->lock);
    /* The new head joins the ring, and the old one leaves it. */
    util_list_append(&workers->finished, jobs);
    util_list_remove(&workers->finished);
    pthread_mutex_unlock(&workers->lock);
}

void iser_workers_stop(struct iser_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->quitting = true;
    pthread_cond_broadcast(&workers->wanted);
    pthread_mutex_unlock(&workers->lock);
    while (workers->count)
        pthread_join(workers->threads[--workers->count], NULL);
    workers->quitting = false;
}
