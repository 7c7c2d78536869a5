verbena_folder(fault SOURCES fault.c parse.c USES util IN_COMMAND)
