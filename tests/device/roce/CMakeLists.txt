verbena_unit_test(roce_simulation SOURCES test_simulation.c simulation.c endpoint.c USES roce)
verbena_unit_test(roce_protocol SOURCES test_protocol.c simulation.c endpoint.c USES roce)
verbena_unit_test(roce_scheduling SOURCES test_scheduling.c simulation.c endpoint.c USES roce)
verbena_unit_test(roce_ring SOURCES test_ring.c simulation.c endpoint.c USES roce)
verbena_unit_test(roce_trains SOURCES test_trains.c simulation.c USES roce)

verbena_test_program(roce_ending SOURCES ending.c USES rig)
verbena_test_program(roce_small_sends SOURCES small_sends.c USES rig)
