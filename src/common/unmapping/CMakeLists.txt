verbena_folder(unmapping SOURCES calls.c cutting.c libraries.c USES host util)
verbena_small_frames(vb_unmapping)
