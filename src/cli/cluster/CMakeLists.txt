file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(cluster SOURCES ${sources} USES util host PACKAGES libmnl IN_COMMAND)
