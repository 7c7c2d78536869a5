verbena_folder(counters SOURCES reader.c share.c traced.c writer.c USES record host util)
