verbena_unit_test(monitor_model SOURCES test_model.c USES monitor)
verbena_test_program(judge_hosts SOURCES judge_hosts.c USES monitor)
verbena_test_program(count_as_layer SOURCES count_as_layer.c USES counters record util)
