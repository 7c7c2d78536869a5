verbena_test_program(preload_guest SOURCES guest.c USES rig)
verbena_test_program(preload_files SOURCES files.c)

# A program that is not linked with libibverbs, and a plug-in that only its RUNPATH leads to.
add_library(preload_plugin MODULE plugin.c)
set_target_properties(preload_plugin PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/plugins)
verbena_uses(preload_plugin PACKAGES libibverbs)
verbena_test_program(preload_loader SOURCES loader.c)
target_link_libraries(preload_loader PUBLIC ${CMAKE_DL_LIBS})
set_target_properties(preload_loader PROPERTIES BUILD_RPATH $ORIGIN/plugins)
add_dependencies(preload_loader preload_plugin)

add_library(preload_buffer MODULE buffer.c)
set_target_properties(preload_buffer PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/plugins)
verbena_test_program(preload_replaced SOURCES replaced.c USES rig)
target_link_libraries(preload_replaced PUBLIC ${CMAKE_DL_LIBS})
set_target_properties(preload_replaced PROPERTIES BUILD_RPATH $ORIGIN/plugins)
add_library(preload_shim MODULE shim.c)
add_library(preload_header_shim MODULE shim.c)
target_compile_definitions(preload_header_shim PRIVATE HEADER)
set_target_properties(preload_shim preload_header_shim PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/plugins)
add_dependencies(preload_replaced preload_buffer preload_shim preload_header_shim)

verbena_test_program(preload_small_stack SOURCES small_stack.c USES rig PACKAGES librdmacm)
