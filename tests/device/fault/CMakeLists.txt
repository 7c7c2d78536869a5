verbena_unit_test(fault SOURCES test_fault.c USES fault)
verbena_test_program(fault_subject SOURCES subject.c PACKAGES librdmacm libibverbs)
