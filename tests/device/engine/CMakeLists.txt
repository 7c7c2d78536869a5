verbena_unit_test(engine_timers SOURCES test_timers.c USES engine)
