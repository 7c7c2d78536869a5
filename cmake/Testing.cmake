# The functions that tests/ uses.

# verbena_unit_test(NAME SOURCES FILE... [USES FOLDER...] [PACKAGES NAME...]): a cmocka program.
function(verbena_unit_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PACKAGES" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(test_${name} PRIVATE TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
  verbena_uses(test_${name} USES ${ARG_USES} PACKAGES cmocka ${ARG_PACKAGES})
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 300)
endfunction()

# verbena_test_program(NAME SOURCES FILE... [USES FOLDER...] [PACKAGES NAME...]): a program that the
# Python tests run. It lands in BUILD/programs.
function(verbena_test_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PACKAGES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)
  verbena_uses(${name} USES ${ARG_USES} PACKAGES ${ARG_PACKAGES})
  target_link_libraries(${name} PUBLIC Threads::Threads)
endfunction()

# verbena_fuzz_target(NAME SOURCES FILE... [USES FOLDER...]): built as BUILD/fuzz/NAME when
# VERBENA_FUZZ is on.
function(verbena_fuzz_target name)
  if(NOT VERBENA_FUZZ)
    return()
  endif()
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PACKAGES" ${ARGN})
  add_executable(fuzz_${name} ${ARG_SOURCES})
  target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  set_target_properties(fuzz_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzz)
  verbena_uses(fuzz_${name} USES ${ARG_USES} PACKAGES ${ARG_PACKAGES})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()
