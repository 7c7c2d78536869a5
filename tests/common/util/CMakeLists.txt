verbena_unit_test(util SOURCES test_util.c USES util)
