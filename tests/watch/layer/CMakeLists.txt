# Named as a wheel names its copies, so that the layer takes them for libibverbs and libmlx5.
add_library(watch_adapter SHARED adapter.c)
add_library(watch_vendor SHARED vendor.c)
set_target_properties(watch_adapter PROPERTIES OUTPUT_NAME ibverbs-ada)
set_target_properties(watch_vendor PROPERTIES OUTPUT_NAME mlx5-ada)
target_link_options(watch_adapter PRIVATE
  "SHELL:-Xlinker \"--version-script=${CMAKE_CURRENT_SOURCE_DIR}/adapter.map\"")

# The layer with one observer, which checks what it is told and keeps a log.
add_library(watch_audit SHARED audit.c)
target_link_libraries(watch_audit PRIVATE vb_layer)
target_link_options(watch_audit PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions
  "SHELL:-Xlinker \"--version-script=${PROJECT_SOURCE_DIR}/src/watch/layer/layer.map\"")
set_target_properties(watch_audit PROPERTIES OUTPUT_NAME verbena-check-ad)

add_library(watch_plugin MODULE plugin.c)
target_link_libraries(watch_plugin PRIVATE watch_adapter)
set_target_properties(watch_plugin PROPERTIES BUILD_RPATH $ORIGIN)
set_target_properties(watch_adapter watch_vendor watch_audit watch_plugin PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/plugins)

verbena_unit_test(watch_pairing SOURCES test_pairing.c setup.c)
verbena_unit_test(watch_objects SOURCES test_objects.c setup.c)
foreach(test test_watch_pairing test_watch_objects)
  target_link_libraries(${test} PUBLIC watch_audit watch_vendor watch_adapter Threads::Threads)
  target_link_options(${test} PRIVATE LINKER:--no-as-needed)
endforeach()

verbena_test_program(watch_on_adapter SOURCES on_adapter.c setup.c)
target_link_libraries(watch_on_adapter PUBLIC watch_vendor watch_adapter)
verbena_test_program(watch_guest SOURCES guest.c USES rig)
target_link_libraries(watch_guest PUBLIC watch_vendor)
verbena_test_program(watch_loader SOURCES loader.c)
set_target_properties(watch_on_adapter watch_guest watch_loader PROPERTIES
                      BUILD_RPATH $ORIGIN/plugins)
add_dependencies(watch_loader watch_plugin)
