verbena_unit_test(util SOURCES test_util.c USES util)
verbena_unit_test(intervals SOURCES test_intervals.c USES util)
verbena_unit_test(unix SOURCES test_unix.c USES util)
