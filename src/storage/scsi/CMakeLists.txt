verbena_folder(scsi SOURCES block.c disk.c file.c inquiry.c mode.c sense.c USES util wire)
