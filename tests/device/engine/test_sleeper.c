/* When a thread that sleeps for an event serves the engine, and how the engine's takes over. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "device/engine/internal.h"

static struct engine simulated, real;
static uint64_t now = UTIL_SECOND;

static uint64_t read_clock(void)
{
    return now;
}

/* Returns whether the wait may serve. */
static bool wait_after(uint64_t gap, uint64_t length)
{
    struct engine_sleeper sleeper = {0};

    now += gap;
    bool serves = engine_sleeper_begin(&simulated, &sleeper);

    simulated.sleepers.trusted |= serves; /* as engine_sleeper_serve would */
    now += length;
    engine_sleeper_end(&simulated, &sleeper);
    return serves;
}

static unsigned waits_until(bool serves, uint64_t gap)
{
    unsigned waits = 1;

    while (wait_after(gap, 10 * UTIL_US) != serves && waits < 1000)
        waits++;
    return waits;
}

static void only_a_streak_of_short_close_waits_serves(void **state)
{
    engine_init(&simulated, read_clock);
    assert_int_equal(engine_start(&simulated), 0);
    assert_int_equal(waits_until(true, UTIL_MS), 1000);
    assert_int_equal(waits_until(true, 10 * UTIL_US), 8);
    assert_int_equal(waits_until(false, 50 * UTIL_US), 1000);

    wait_after(0, 2 * UTIL_MS);
    assert_int_equal(waits_until(true, 10 * UTIL_US), 8);

    /* A program that computes between its waits has to wait longer each time. */
    assert_in_range(waits_until(false, 100 * UTIL_US), 2, 12);
    assert_in_range(waits_until(true, 100 * UTIL_US), 15, 16);
    assert_false(wait_after(UTIL_MS, 0));
    assert_in_range(waits_until(true, 100 * UTIL_US), 28, 32);
}

static pthread_t served_by;
static int served; /* an eventfd */

static bool on_arrival(struct engine_watch *watch, uint32_t events)
{
    if (eventfd_read(watch->fd, &(eventfd_t){0}))
        return false;
    served_by = pthread_self();
    eventfd_write(served, 1);
    return true;
}

static struct engine_watch arrivals = {.ready = on_arrival, .data = true};

/* Returns whether this thread has served the arrival. */
static bool await_arrival(bool comes)
{
    struct pollfd fds[1 + ENGINE_SLEEPER_FDS] = {{.fd = served, .events = POLLIN}};
    struct engine_sleeper sleeper = {.fds = fds, .count = 1, .deadline = UTIL_NEVER};

    engine_lock(&real);
    bool serves = engine_sleeper_begin(&real, &sleeper);

    if (comes)
        eventfd_write(arrivals.fd, 1);
    if (serves)
        engine_sleeper_serve(&real, &sleeper);
    engine_unlock(&real);
    if (comes)
        eventfd_read(served, &(eventfd_t){0});
    engine_lock(&real);
    engine_sleeper_end(&real, &sleeper);
    bool own = pthread_equal(served_by, pthread_self());
    engine_unlock(&real);
    return own;
}

static void exchange_until_it_serves(void)
{
    while (!await_arrival(true))
        continue;
}

static void expect_the_thread_to_serve(void)
{
    eventfd_write(arrivals.fd, 1);
    assert_int_equal(poll(&(struct pollfd){.fd = served, .events = POLLIN}, 1, 60000), 1);
    eventfd_read(served, &(eventfd_t){0});
}

static void the_thread_takes_over_when_the_program_leaves(void **state)
{
    exchange_until_it_serves();
    expect_the_thread_to_serve();
}

static void the_thread_takes_over_when_nothing_comes(void **state)
{
    exchange_until_it_serves();
    await_arrival(false);
    expect_the_thread_to_serve();
}

static sigjmp_buf escape;

/* The signal is blocked but for the sleep. */
static void jump(int signal)
{
    siglongjmp(escape, 1);
}

static void the_thread_takes_over_when_a_handler_jumps_out(void **state)
{
    static struct pollfd fds[ENGINE_SLEEPER_FDS];
    static sigset_t none, blocked;
    static struct engine_sleeper sleeper = {.fds = fds, .mask = &none, .deadline = UTIL_NEVER};

    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGUSR1, jump);
    raise(SIGUSR1);
    if (!sigsetjmp(escape, 1)) {
        for (;;) {
            exchange_until_it_serves();
            engine_lock(&real);
            if (engine_sleeper_begin(&real, &sleeper))
                engine_sleeper_serve(&real, &sleeper);
            engine_unlock(&real);
        }
    }
    expect_the_thread_to_serve();
    exchange_until_it_serves();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_streak_of_short_close_waits_serves),
        cmocka_unit_test(the_thread_takes_over_when_the_program_leaves),
        cmocka_unit_test(the_thread_takes_over_when_nothing_comes),
        cmocka_unit_test(the_thread_takes_over_when_a_handler_jumps_out),
    };

    alarm(120);
    served = eventfd(0, 0);
    arrivals.fd = eventfd(0, EFD_NONBLOCK);
    engine_init(&real, NULL);
    engine_lock(&real);
    int error = engine_watch(&real, &arrivals, EPOLLIN);
    engine_unlock(&real);
    return error ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}
