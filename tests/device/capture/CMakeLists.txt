verbena_unit_test(capture SOURCES test_capture.c USES capture PACKAGES libpcap)
