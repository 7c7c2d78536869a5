verbena_folder(fault SOURCES fault.c message.c parse.c values.c USES util IN_COMMAND)
