verbena_folder(crc SOURCES crc.c USES util wire)
