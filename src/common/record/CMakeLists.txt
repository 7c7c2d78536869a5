verbena_folder(record SOURCES finder.c record.c USES host util)
