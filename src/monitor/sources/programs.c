/* Keeps the counters of the programs that run on Verbena or are traced, until they end. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "monitor/sources/program.h"

#define MAX_PROGRAMS 8192

struct monitor_programs {
    const struct monitor_local_options *options;
    pthread_mutex_t lock;   /* never held while waiting for a process */
    struct util_table open; /* by their records' ids */
    struct monitor_accounts accounts;
    /* The records that could not be read since the last reading, and the first of them. */
    unsigned missed;
    pid_t missed_pid;
    enum record_problem problem;
    /* A process that we found may also wait at the seat, and must not be counted again. */
    uint64_t recently_ended[1024];
    size_t ended_count;
};

static void note_missed(struct monitor_programs *programs, pid_t pid, enum record_problem problem)
{
    if (programs->missed++)
        return;
    programs->missed_pid = pid;
    programs->problem = problem;
}

static void forget(struct monitor_programs *programs, struct monitor_program *program)
{
    programs->recently_ended[programs->ended_count++ % UTIL_COUNT(programs->recently_ended)] =
        program->view.id;
    util_table_remove(&programs->open, program->view.id);
    record_view_close(&program->view);
    free(program);
}

static int by_origin_and_pid(const void *left, const void *right)
{
    const struct monitor_program *a = *(void *const *)left, *b = *(void *const *)right;

    return a->origin != b->origin ? (int)a->origin - (int)b->origin : a->view.pid - b->view.pid;
}

/* Closes the accounts of ended programs, and reads the others if there is a reading. */
static void sweep(struct monitor_programs *programs, const struct monitor_reading *reading)
{
    struct monitor_sweep sweep = {programs->options, &programs->accounts, reading, {0}};
    struct monitor_program **list = util_resize(NULL, programs->open.count, sizeof(*list));
    size_t count = 0;

    util_table_for_each (slot, &programs->open)
        list[count++] = slot->value;
    qsort(list, count, sizeof(*list), by_origin_and_pid);
    for (size_t i = 0; i < count; i++) {
        bool ended = !record_view_alive(&list[i]->view);

        if ((ended || reading) && !monitor_program_read(list[i], &sweep, ended))
            note_missed(programs, list[i]->view.pid, RECORD_DAMAGED);
        if (ended)
            forget(programs, list[i]);
    }
    util_table_clear(&sweep.device_qps);
    free(list);
}

static bool has_seen(const struct monitor_programs *programs, uint64_t id)
{
    if (util_table_get(&programs->open, id))
        return true;
    for (size_t i = 0; i < UTIL_COUNT(programs->recently_ended); i++)
        if (programs->recently_ended[i] == id)
            return true;
    return false;
}

static bool is_known(void *context, uint64_t id)
{
    struct monitor_programs *programs = context;

    pthread_mutex_lock(&programs->lock);
    bool known = has_seen(programs, id);
    pthread_mutex_unlock(&programs->lock);
    return known;
}

static void keep(void *context, const struct record_view *view)
{
    struct monitor_programs *programs = context;
    struct monitor_program *program = util_allocate(sizeof(*program));

    monitor_program_init(program, view);
    pthread_mutex_lock(&programs->lock);
    /* Each takes a descriptor, and adapters and clients need some too. */
    bool full = programs->open.count >= (size_t)UTIL_MIN(MAX_PROGRAMS, sysconf(_SC_OPEN_MAX) / 2);
    if (full)
        note_missed(programs, view->pid, RECORD_NO_ROOM);
    if (full || has_seen(programs, view->id)) {
        record_view_close(&program->view);
        free(program);
    } else {
        util_put(&programs->open, view->id, program);
    }
    pthread_mutex_unlock(&programs->lock);
}

static void miss(void *context, pid_t pid, enum record_problem problem)
{
    struct monitor_programs *programs = context;

    pthread_mutex_lock(&programs->lock);
    note_missed(programs, pid, problem);
    pthread_mutex_unlock(&programs->lock);
}

static void report_missed(const struct monitor_programs *programs,
                          struct monitor_snapshot *snapshot)
{
    char who[32] = "a process", more[48] = "";

    snapshot->unread_processes = programs->missed;
    if (!programs->missed)
        return;
    if (programs->missed_pid)
        snprintf(who, sizeof(who), "process %d", programs->missed_pid);
    if (programs->missed > 1)
        snprintf(more, sizeof(more), "; %u more could not be read", programs->missed - 1);
    snprintf(snapshot->note, sizeof(snapshot->note), "%s is left out: its record of counters %s%s",
             who, record_problem_text(programs->problem), more);
}

void monitor_programs_read(struct monitor_programs *programs, const struct monitor_reading *reading)
{
    counters_find(&(struct record_finder){is_known, keep, miss, programs});
    pthread_mutex_lock(&programs->lock);
    monitor_accounts_begin(&programs->accounts);
    sweep(programs, reading);
    monitor_accounts_show(&programs->accounts, reading);
    report_missed(programs, reading->snapshot);
    programs->missed = 0;
    pthread_mutex_unlock(&programs->lock);
}

/* What cannot be read here is counted by the readings that find it. */
void monitor_programs_admit(struct monitor_programs *programs, int seat)
{
    counters_seat_receive(seat, &(struct record_finder){is_known, keep, NULL, programs});
    pthread_mutex_lock(&programs->lock);
    sweep(programs, NULL);
    pthread_mutex_unlock(&programs->lock);
}

struct monitor_programs *monitor_programs_new(const struct monitor_local_options *options)
{
    struct monitor_programs *programs = util_allocate(sizeof(*programs));

    programs->options = options;
    pthread_mutex_init(&programs->lock, NULL);
    return programs;
}

void monitor_programs_free(struct monitor_programs *programs)
{
    util_table_for_each (slot, &programs->open) {
        record_view_close(&((struct monitor_program *)slot->value)->view);
        free(slot->value);
    }
    util_table_clear(&programs->open);
    monitor_accounts_clear(&programs->accounts);
    free(programs);
}
