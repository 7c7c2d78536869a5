verbena_folder(crc SOURCES crc.c USES util wire)
verbena_folder(ipv4_id SOURCES ipv4_id.c USES util wire)
