verbena_folder(capture SOURCES capture.c file.c members.c stream.c taps.c USES util host wire IN_COMMAND)
