verbena_unit_test(crc SOURCES test_crc.c USES crc PACKAGES zlib)
