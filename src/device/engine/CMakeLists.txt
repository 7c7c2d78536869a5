verbena_folder(engine SOURCES life.c lock.c pause.c poll.c sleeper.c sources.c thread.c timer.c USES util)
