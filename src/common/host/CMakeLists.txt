verbena_folder(host
  SOURCES addresses.c changes.c cluster.c guid.c interfaces.c mappings.c routes.c shares.c user.c
  USES util IN_COMMAND)
