verbena_test_program(ports_pair SOURCES pair.c USES rig)
verbena_test_program(ports_watch SOURCES watch.c USES rig)
