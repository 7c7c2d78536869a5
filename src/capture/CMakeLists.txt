verbena_folder(capture SOURCES capture.c file.c members.c stream.c USES util wire IN_COMMAND)
