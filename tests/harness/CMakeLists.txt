verbena_test_program(hold_qps SOURCES hold_qps.c PACKAGES libibverbs)

# Each folder of tests/ that holds pytest files is one CTest test, e2e_FOLDER. pytest
# descends, so such a folder has no other below it.
set(VERBENA_PYTHON /usr/bin/python3 CACHE FILEPATH "The Python that runs the end-to-end tests")

set(tests ${PROJECT_SOURCE_DIR}/tests)
file(GLOB_RECURSE areas CONFIGURE_DEPENDS RELATIVE ${tests} ${tests}/test_*.py)
list(TRANSFORM areas REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES areas)
foreach(folder IN LISTS areas)
  get_filename_component(area ${folder} NAME)
  add_test(NAME e2e_${area} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND ${VERBENA_PYTHON} -B -m pytest -q tests/${folder}
                   --skip-report=${PROJECT_BINARY_DIR}/skipped-${area}.txt)
  set_tests_properties(e2e_${area} PROPERTIES LABELS e2e TIMEOUT 7200
                       ENVIRONMENT VERBENA_TEST_BUILD=${PROJECT_BINARY_DIR})
endforeach()
