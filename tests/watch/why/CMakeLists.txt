verbena_test_program(why_stage SOURCES stage.c PACKAGES libibverbs librdmacm)
