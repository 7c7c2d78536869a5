verbena_folder(notice SOURCES find.c)
