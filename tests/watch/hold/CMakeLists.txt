add_library(hold_at_end MODULE hold_at_end.c)
target_link_libraries(hold_at_end PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(hold_at_end PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)
