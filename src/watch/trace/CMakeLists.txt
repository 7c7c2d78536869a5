file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(trace SOURCES ${sources} USES collector journal util PACKAGES jansson IN_COMMAND)
