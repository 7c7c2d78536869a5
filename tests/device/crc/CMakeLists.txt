verbena_unit_test(crc SOURCES test_crc.c USES crc PACKAGES zlib)
verbena_unit_test(ipv4_id SOURCES test_ipv4_id.c USES ipv4_id)
