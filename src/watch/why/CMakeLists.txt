file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(why SOURCES ${sources} USES snapshot util PACKAGES jansson IN_COMMAND)
