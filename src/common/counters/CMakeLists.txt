verbena_folder(counters SOURCES reader.c share.c writer.c USES host util)
