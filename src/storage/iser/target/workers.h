/* Threads that do what may wait, so that the target's own thread never does. */
#pragma once

#include <pthread.h>

#include "common/util/list.h"

#define ISER_WORKERS_MAX 8

struct iser_job {
    struct util_list node;
    void (*run)(struct iser_job *job);
};

struct iser_workers {
    pthread_mutex_t lock;
    pthread_cond_t wanted;
    struct util_list waiting, finished;
    pthread_t threads[ISER_WORKERS_MAX];
    unsigned limit; /* with 0, or if no thread can start, the caller runs its jobs */
    unsigned count, unfinished;
    bool quitting;
    int wake_fd; /* an eventfd, written when `finished` gets its first job */
};

void iser_workers_init(struct iser_workers *workers, int wake_fd);
void iser_workers_submit(struct iser_workers *workers, struct iser_job *job);

/* Makes `jobs` the list of those that have finished. */
void iser_workers_collect(struct iser_workers *workers, struct util_list *jobs);

/* Waits for every job, and ends the threads. */
void iser_workers_stop(struct iser_workers *workers);
