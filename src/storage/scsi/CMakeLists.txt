verbena_folder(scsi SOURCES block.c disk.c file.c inquiry.c lock.c mode.c sense.c USES util wire)
