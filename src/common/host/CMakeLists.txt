verbena_folder(host SOURCES addresses.c cluster.c guid.c mappings.c routes.c user.c USES util IN_COMMAND)
