verbena_unit_test(scsi_file SOURCES file.c USES scsi)
target_link_options(test_scsi_file PRIVATE -Wl,--wrap=fdatasync)
