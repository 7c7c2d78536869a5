verbena_unit_test(fault SOURCES test_fault.c USES fault)
