verbena_unit_test(iser_text SOURCES text.c USES iser)

# These see only the public library.
verbena_test_program(iser_api SOURCES api.c api_rig.c PACKAGES cmocka)
verbena_test_program(iser_load SOURCES load.c)
verbena_test_program(iser_rights SOURCES rights.c)
set_target_properties(iser_rights PROPERTIES C_VISIBILITY_PRESET default ENABLE_EXPORTS ON)
target_link_libraries(iser_rights PUBLIC verbena-iser)
target_link_libraries(iser_api PUBLIC verbena-iser)
target_link_libraries(iser_load PUBLIC verbena-iser)

verbena_test_program(iser_raw SOURCES raw.c PACKAGES librdmacm libibverbs)
