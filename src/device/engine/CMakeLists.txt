verbena_folder(engine SOURCES life.c lock.c poll.c sources.c thread.c timer.c USES util)
