verbena_unit_test(wire_captured SOURCES captured.c USES wire PACKAGES libpcap)
verbena_unit_test(wire_round_trip SOURCES round_trip.c USES wire util)
