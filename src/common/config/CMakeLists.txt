verbena_folder(config SOURCES devices.c launch.c paths.c settings.c USES profile util IN_COMMAND)
target_compile_definitions(vb_config PRIVATE VERBENA_PRIVATE_DIR="${VERBENA_PRIVATE_DIR}")
