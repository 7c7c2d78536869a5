verbena_test_program(guide_probe SOURCES probe.c PACKAGES libibverbs)
target_include_directories(guide_probe PRIVATE ${PROJECT_SOURCE_DIR}/examples)
