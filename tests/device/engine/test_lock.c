/* The lock, and fork with several engines. A waiter has no timeout, so a lost wake-up hangs. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/engine/internal.h"

enum {
    THREADS = 6,
    ROUNDS = 20000
};

static struct engine engines[2];
static unsigned count;

/* A holder that yields now and then sends the others to sleep. */
static void *add(void *polls)
{
    for (int round = 0; round < ROUNDS; round++) {
        (polls ? engine_lock_to_poll : engine_lock)(engines);
        unsigned seen = count;
        if (round % 1000 == 0)
            sched_yield();
        count = seen + 1;
        engine_unlock(engines);
    }
    return NULL;
}

static void contending_threads_exclude_each_other_and_all_finish(void **state)
{
    pthread_t threads[THREADS];

    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, add, i % 2 ? engines : NULL);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(count, THREADS * ROUNDS);
}

static void *try_briefly(void *engine)
{
    return engine_lock_until(engine, util_now() + UTIL_MS) ? engine : NULL;
}

static void *wait_for_lock(void *engine)
{
    engine_lock(engine);
    engine_unlock(engine);
    return NULL;
}

static void a_waiter_that_gives_up_leaves_the_next_its_wake_up(void **state)
{
    pthread_t patient, brief;
    void *taken;

    engine_lock(engines);
    pthread_create(&patient, NULL, wait_for_lock, engines);
    pthread_create(&brief, NULL, try_briefly, engines);
    pthread_join(brief, &taken);
    assert_null(taken);
    assert_true(engine_lock_is_mine(&engines[0]));
    assert_false(engine_lock_is_mine(&engines[1]));
    engine_unlock(engines);
    pthread_join(patient, NULL);
}

static void on_fork(struct engine_hooks *hooks)
{
    count++;
}

static void a_child_finds_every_engine_unlocked_and_without_timers(void **state)
{
    static struct engine_hooks hooks[] = {{.forked = on_fork}, {.forked = on_fork}};
    static struct engine_timer timers[2];
    int status;

    count = 0;
    for (int i = 0; i < 2; i++) {
        engine_add_hooks(&engines[i], &hooks[i]);
        engine_timer_set(&engines[i], &timers[i], UTIL_SECOND);
    }
    pid_t child = fork();
    bool unlocked = engine_try_lock(&engines[0]) && engine_try_lock(&engines[1]);
    if (!child)
        _exit(!unlocked || count != 2 || timers[0].armed || timers[1].armed);
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_true(unlocked && count == 0 && timers[0].armed && timers[1].armed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(contending_threads_exclude_each_other_and_all_finish),
        cmocka_unit_test(a_waiter_that_gives_up_leaves_the_next_its_wake_up),
        cmocka_unit_test(a_child_finds_every_engine_unlocked_and_without_timers),
    };

    engine_init(&engines[0], NULL);
    engine_init(&engines[1], NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
