verbena_folder(counters SOURCES share.c writer.c USES util)
