verbena_unit_test(cm_exchange SOURCES test_exchange.c USES cm)

foreach(program shell churn blocking)
  verbena_test_program(cm_${program} SOURCES ${program}.c PACKAGES librdmacm libibverbs)
endforeach()

add_library(cm_any_family MODULE any_family.c)
target_link_libraries(cm_any_family PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(cm_any_family PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)
