verbena_unit_test(monitor_model SOURCES test_model.c USES monitor)
verbena_test_program(hold_qps SOURCES hold_qps.c PACKAGES libibverbs)
