/* When a polling thread backs off, and what the engine's thread does next, under a fake clock. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "device/engine/internal.h"

static struct engine *engine;
static uint64_t now = UTIL_SECOND, yield_takes;
static unsigned yields, sleeps;
static bool has_work, may_block;
static sem_t falling_asleep;

static uint64_t read_clock(void)
{
    return now;
}

/* In place of libc's. */
int sched_yield(void)
{
    yields++;
    now += yield_takes;
    return 0;
}

static bool on_poll(struct engine_poller *poller)
{
    return has_work;
}

/* To claim that there is work keeps the thread from blocking. */
static bool on_sleep(struct engine_poller *poller, bool sleeping)
{
    sleeps += sleeping;
    if (sleeping && may_block)
        sem_post(&falling_asleep);
    return !may_block;
}

static void poll_times(unsigned count, uint64_t apart)
{
    for (; count; count--) {
        now += apart;
        engine_lock_to_poll(engine);
        engine_poll(engine);
        engine_unlock(engine);
    }
}

/* Leaves a fresh engine that has just had work. */
static int set_up(void **state)
{
    static struct engine engines[16];
    static struct engine_poller pollers[UTIL_COUNT(engines)];
    static unsigned used;

    engine = &engines[used];
    pollers[used] = (struct engine_poller){.poll = on_poll, .sleep = on_sleep};
    engine_init(engine, read_clock);
    engine_add_poller(engine, &pollers[used++]);
    now += UTIL_SECOND;
    has_work = true;
    poll_times(1, 0);
    has_work = may_block = false;
    yields = sleeps = 0;
    yield_takes = 0;
    return engine_start(engine);
}

/* The clock is read only now and then, so it takes many polls to be sure of a decision. */
static void spin_for(uint64_t time)
{
    poll_times(time / 100, 100);
}

static void oversubscribe(void)
{
    yield_takes = 3 * UTIL_MS;
    for (int polls = 0; polls < 1000 && !yields; polls++)
        poll_times(1, 100);
    assert_int_equal(yields, 1);
    yields = 0;
}

static void a_poller_yields_only_after_30_us_without_work(void **state)
{
    spin_for(29 * UTIL_US);
    assert_int_equal(yields, 0);
    spin_for(10 * UTIL_US);
    assert_true(yields > 0);

    yields = 0;
    has_work = true;
    spin_for(UTIL_MS);
    assert_int_equal(yields + sleeps, 0);
}

static void after_a_slow_yield_it_sleeps_instead_for_a_while(void **state)
{
    oversubscribe();
    spin_for(99 * UTIL_MS);
    assert_int_equal(yields, 0);
    assert_true(sleeps > 100);

    yield_takes = 0;
    spin_for(2 * UTIL_MS);
    sleeps = 0;
    spin_for(UTIL_MS);
    assert_true(yields > 0);
    assert_int_equal(sleeps, 0);
}

static void a_thread_that_computes_between_polls_never_sleeps(void **state)
{
    oversubscribe();
    poll_times(5000, 10 * UTIL_US);
    assert_int_equal(yields + sleeps, 0);
}

static void *poll_in_no_time(void *unused)
{
    poll_times(6500, 0);
    return NULL;
}

static void another_threads_polls_do_not_put_it_to_sleep(void **state)
{
    pthread_t other;

    oversubscribe();
    poll_times(65, 10 * UTIL_US);
    pthread_create(&other, NULL, poll_in_no_time, NULL);
    pthread_join(other, NULL);
    sleeps = 0;
    poll_times(650, 10 * UTIL_US);
    assert_int_equal(sleeps, 0);
}

static void *poll_until_asleep(void *unused)
{
    oversubscribe();
    for (int polls = 0; polls < 100000 && !sleeps; polls++)
        poll_times(1, 100);
    return NULL;
}

/* The sleep has no limit here, so only `wake` can end it. */
static void expect_woken_by(void (*wake)(void))
{
    struct timespec limit = util_timespec(util_clock(CLOCK_REALTIME) + 60 * UTIL_SECOND);
    pthread_t poller;

    may_block = true;
    sleeps = 0;
    engine->polling.oversubscribed_until = 0;
    engine->polling.longest_sleep = 3600 * UTIL_SECOND;
    sem_init(&falling_asleep, 0, 0);
    pthread_create(&poller, NULL, poll_until_asleep, NULL);
    assert_int_equal(sem_timedwait(&falling_asleep, &limit), 0);
    engine_lock(engine);
    assert_int_equal(engine->polling.sleepers, 1);
    wake();
    engine_unlock(engine);
    assert_int_equal(pthread_timedjoin_np(poller, NULL, &limit), 0);
}

static void complete(void)
{
    engine_note_completion(engine);
}

static void another_threads_completion_wakes_a_sleeping_poller(void **state)
{
    expect_woken_by(complete);
    expect_woken_by(complete); /* the first wake-up must not linger */
}

static bool on_ready(struct engine_watch *watch, uint32_t events)
{
    return eventfd_read(watch->fd, &(eventfd_t){0}) == 0;
}

static struct engine_watch watch = {.ready = on_ready, .data = true};

static void make_ready(void)
{
    eventfd_write(watch.fd, 1);
}

static void a_descriptor_wakes_a_sleeping_poller(void **state)
{
    watch.fd = eventfd(0, EFD_NONBLOCK);
    assert_int_equal(engine_watch(engine, &watch, EPOLLIN), 0);
    expect_woken_by(make_ready);
    assert_false(on_ready(&watch, EPOLLIN)); /* the poller has served it */
}

static void ignore(struct engine_timer *timer)
{
}

static void a_busy_ring_does_not_starve_timers(void **state)
{
    struct engine_timer timer = {.expired = ignore};

    has_work = true;
    engine_timer_set(engine, &timer, now + 20 * UTIL_US);
    spin_for(19 * UTIL_US);
    assert_true(timer.armed);
    spin_for(10 * UTIL_US);
    assert_false(timer.armed);
}

static enum engine_mode after(uint64_t time, bool polls, bool worked)
{
    now += time;
    if (polls)
        poll_times(1, 0);
    engine_now(engine);
    return engine_thread_choose(engine, worked);
}

static void the_thread_stands_by_only_while_the_program_polls(void **state)
{
    assert_int_equal(after(UTIL_MS, true, false), ENGINE_STAND_BY);
    assert_int_equal(after(UTIL_MS, false, false), ENGINE_SLEEP);
}

static unsigned rounds_until_standby(void)
{
    unsigned rounds = 0;

    while (rounds < 100 && after(UTIL_US, true, false) != ENGINE_STAND_BY)
        rounds++;
    return rounds;
}

static void an_armed_cq_or_a_write_without_completion_keeps_it_serving(void **state)
{
    engine_count_armed(engine, 1);
    assert_int_equal(rounds_until_standby(), 100);
    engine_count_armed(engine, -1);
    assert_in_range(rounds_until_standby(), 1, 10);

    engine->thread.serving = true;
    engine_note_write(engine, true);
    assert_int_equal(rounds_until_standby(), 0);
    engine_note_write(engine, false);
    assert_in_range(rounds_until_standby(), 1, 10);
}

/* The thread places one Write in each round, and the program polls after every `count`. */
static bool stands_by_amid_writes(unsigned count)
{
    engine_thread_alert(engine);
    engine->thread.serving = true;
    for (unsigned write = 1; write <= 20 * count; write++) {
        engine_note_write(engine, false);
        if (after(UTIL_US, write % count == 0, true) == ENGINE_STAND_BY)
            return true;
    }
    return false;
}

static void stand_by_until_a_write(uint64_t time)
{
    uint64_t began = now;

    now += time;
    engine_now(engine);
    engine->thread.serving = true;
    engine_note_write(engine, false);
    engine_thread_judge_standby(engine, began);
}

static void a_stream_of_writes_is_left_to_a_program_that_polls(void **state)
{
    assert_false(stands_by_amid_writes(1));
    assert_false(stands_by_amid_writes(3));
    assert_true(stands_by_amid_writes(16));
}

static void but_ever_more_seldom_if_it_then_waits_for_them(void **state)
{
    for (uint64_t hold = 250 * UTIL_MS; hold <= 8 * UTIL_SECOND; hold *= 2) {
        stand_by_until_a_write(40 * UTIL_MS);
        now += hold - UTIL_MS;
        assert_false(stands_by_amid_writes(16));
        now += UTIL_MS;
        assert_true(stands_by_amid_writes(16));
    }
    stand_by_until_a_write(UTIL_SECOND);
    assert_true(stands_by_amid_writes(16));
    stand_by_until_a_write(2 * UTIL_MS);
    now += 250 * UTIL_MS;
    assert_true(stands_by_amid_writes(16));
}

static enum engine_mode after_polling(uint64_t time, uint64_t apart)
{
    enum engine_mode mode = ENGINE_SLEEP;

    for (uint64_t end = now + time; now < end;)
        mode = after(apart, true, false);
    return mode;
}

static void a_cq_that_stays_armed_while_the_program_spins_does_not(void **state)
{
    engine_count_armed(engine, 1);
    assert_int_equal(after_polling(19 * UTIL_MS, UTIL_US), ENGINE_SLEEP);
    assert_int_equal(after_polling(2 * UTIL_MS, UTIL_US), ENGINE_STAND_BY);

    engine_sleeper_begin(engine, &(struct engine_sleeper){0});
    assert_int_equal(after_polling(19 * UTIL_MS, UTIL_US), ENGINE_SLEEP);
    assert_int_equal(after_polling(2 * UTIL_MS, UTIL_US), ENGINE_STAND_BY);
}

static void polls_between_short_sleeps_on_an_armed_cq_are_no_spin(void **state)
{
    engine_count_armed(engine, 1);
    assert_int_equal(after_polling(21 * UTIL_MS, UTIL_US), ENGINE_STAND_BY);
    for (int round = 0; round < 300; round++)
        assert_int_equal(after(UTIL_MS, true, false), ENGINE_SLEEP);
}

static void it_spins_for_50_us_after_work_once_the_program_is_away(void **state)
{
    after(0, true, false);
    assert_int_equal(after(UTIL_MS, false, true), ENGINE_SLEEP);
    assert_int_equal(after(2 * UTIL_MS, false, true), ENGINE_BUSY_POLL);
    assert_int_equal(after(49 * UTIL_US, false, false), ENGINE_BUSY_POLL);
    assert_int_equal(after(2 * UTIL_US, false, false), ENGINE_SLEEP);

    engine_lock(engine); /* the program posts, and so needs its CPU */
    engine_unlock(engine);
    assert_int_equal(after(0, false, true), ENGINE_SLEEP);
}

#define TEST(name) cmocka_unit_test_setup(name, set_up)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_poller_yields_only_after_30_us_without_work),
        TEST(after_a_slow_yield_it_sleeps_instead_for_a_while),
        TEST(a_thread_that_computes_between_polls_never_sleeps),
        TEST(another_threads_polls_do_not_put_it_to_sleep),
        TEST(another_threads_completion_wakes_a_sleeping_poller),
        TEST(a_descriptor_wakes_a_sleeping_poller),
        TEST(a_busy_ring_does_not_starve_timers),
        TEST(the_thread_stands_by_only_while_the_program_polls),
        TEST(an_armed_cq_or_a_write_without_completion_keeps_it_serving),
        TEST(a_cq_that_stays_armed_while_the_program_spins_does_not),
        TEST(a_stream_of_writes_is_left_to_a_program_that_polls),
        TEST(but_ever_more_seldom_if_it_then_waits_for_them),
        TEST(polls_between_short_sleeps_on_an_armed_cq_are_no_spin),
        TEST(it_spins_for_50_us_after_work_once_the_program_is_away),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
