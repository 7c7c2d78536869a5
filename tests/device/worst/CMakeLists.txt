verbena_test_program(worst_habits SOURCES habits.c USES rig)
verbena_test_program(worst_promises SOURCES promises.c USES rig)
