file(GLOB sources CONFIGURE_DEPENDS *.c)
get_property(folders GLOBAL PROPERTY VERBENA_COMMAND_FOLDERS)

add_executable(verbena ${sources})
verbena_strict(verbena)
verbena_uses(verbena USES ${folders})
set_target_properties(verbena PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK bin/verbena ${PROJECT_BINARY_DIR}/verbena SYMBOLIC)
install(TARGETS verbena)
