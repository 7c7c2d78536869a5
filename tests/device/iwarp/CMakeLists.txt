verbena_test_program(iwarp_actor SOURCES actor.c PACKAGES libibverbs librdmacm)
