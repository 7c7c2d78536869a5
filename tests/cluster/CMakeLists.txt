verbena_test_program(cluster_mesh SOURCES mesh.c USES rig)
verbena_test_program(cluster_lids SOURCES lids.c USES rig)
