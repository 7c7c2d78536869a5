verbena_folder(demo SOURCES client.c link.c pair.c server.c USES util
               PACKAGES libibverbs librdmacm IN_COMMAND)
