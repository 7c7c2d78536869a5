file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
verbena_folder(roce SOURCES ${sources}
               USES broker capture counters crc engine fault host ipv4_id snapshot util verbs wire)
