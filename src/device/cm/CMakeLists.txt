file(GLOB sources CONFIGURE_DEPENDS *.c)
verbena_folder(cm SOURCES ${sources} USES broker capture counters engine host iwarp roce snapshot verbs wire)
