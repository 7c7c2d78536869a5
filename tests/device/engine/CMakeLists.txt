verbena_unit_test(engine_timers SOURCES test_timers.c USES engine)
verbena_unit_test(engine_policy SOURCES test_policy.c USES engine)
verbena_unit_test(engine_lock SOURCES test_lock.c USES engine)
verbena_unit_test(engine_sleeper SOURCES test_sleeper.c USES engine)
