verbena_folder(engine SOURCES life.c lock.c pause.c poll.c sources.c thread.c timer.c USES util)
