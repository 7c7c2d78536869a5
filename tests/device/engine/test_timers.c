/* The timer heap, against a plain array. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/util/random.h"
#include "device/engine/engine.h"

enum {
    TIMERS = 200,
    SEED = 3
};

static struct engine_timer timers[TIMERS];
static uint64_t expected[TIMERS]; /* UTIL_NEVER while not armed */
static unsigned fired;
static struct engine engine;

static uint64_t earliest(void)
{
    uint64_t found = UTIL_NEVER;

    for (int i = 0; i < TIMERS; i++)
        found = UTIL_MIN(found, expected[i]);
    return found;
}

static void on_timer(struct engine_timer *timer)
{
    assert_int_equal(expected[timer - timers], earliest());
    assert_true(expected[timer - timers] <= engine.time);
    expected[timer - timers] = UTIL_NEVER;
    fired++;
}

static void timers_fire_once_in_order_however_they_are_moved(void **unused)
{
    uint64_t seed = SEED;

    print_message("seed %d\n", SEED);
    engine_init(&engine, NULL);
    for (int i = 0; i < TIMERS; i++) {
        timers[i].expired = on_timer;
        expected[i] = UTIL_NEVER;
    }
    for (int step = 0; step < 100000; step++) {
        uint64_t which = util_seeded(&seed) % TIMERS, action = util_seeded(&seed) % 8;

        if (action < 5) {
            expected[which] = engine.time + util_seeded(&seed) % 1000;
            engine_timer_set(&engine, &timers[which], expected[which]);
        } else if (action < 7) {
            expected[which] = UTIL_NEVER;
            engine_timer_cancel(&engine, &timers[which]);
        } else {
            engine.time += util_seeded(&seed) % 30;
            engine_timers_run(&engine);
            assert_true(earliest() > engine.time);
        }
        assert_int_equal(engine_timers_next(&engine), earliest());
    }
    assert_true(fired > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(timers_fire_once_in_order_however_they_are_moved)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
