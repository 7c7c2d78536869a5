add_executable(read_capture read_capture.c)
verbena_strict(read_capture)
verbena_uses(read_capture USES wire PACKAGES libpcap)
