file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(ping SOURCES ${sources} USES util PACKAGES jansson libibverbs librdmacm IN_COMMAND)
