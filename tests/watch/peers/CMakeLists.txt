verbena_test_program(peers_end SOURCES end.c USES rig)
target_compile_options(peers_end PRIVATE -g -O1 -fno-optimize-sibling-calls)
verbena_test_program(peers_cm_end SOURCES cm_end.c USES rig)
target_compile_options(peers_cm_end PRIVATE -g -O1 -fno-optimize-sibling-calls)
