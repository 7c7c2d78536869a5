file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
verbena_folder(verbs SOURCES ${sources}
               USES counters engine fault host notice profile snapshot record util wire)
