add_library(hung_driver MODULE hung_driver.c)
set_target_properties(hung_driver PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)
