verbena_folder(host SOURCES addresses.c guid.c routes.c user.c USES util IN_COMMAND)
