verbena_folder(snapshot SOURCES writer.c USES host util)
