verbena_unit_test(counters SOURCES test_counters.c USES counters record)
