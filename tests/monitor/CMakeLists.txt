verbena_unit_test(monitor_model SOURCES test_model.c USES monitor)
