file(GLOB sources CONFIGURE_DEPENDS *.c)
# A sanitizer calls dlsym while it starts, before instrumented code can run.
set_source_files_properties(next.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=address,thread)

add_library(vb_layer OBJECT ${sources})
verbena_strict(vb_layer)
verbena_small_frames(vb_layer)
verbena_uses(vb_layer USES counters journal snapshot util)
set_target_properties(vb_layer PROPERTIES C_VISIBILITY_PRESET hidden)

set(map ${CMAKE_CURRENT_SOURCE_DIR}/layer.map)
foreach(library verbena-watch verbena-check)
  add_library(${library} SHARED)
  target_link_libraries(${library} PRIVATE vb_layer)
  set_target_properties(${library} PROPERTIES LINK_DEPENDS ${map}
                        LIBRARY_OUTPUT_DIRECTORY ${VERBENA_PRIVATE_BUILD_DIR})
  target_link_options(${library} PRIVATE
    "SHELL:-Xlinker \"--version-script=${map}\"" -static-libgcc
    LINKER:--exclude-libs,ALL LINKER:--as-needed LINKER:-Bsymbolic-functions
    LINKER:-z,now LINKER:-z,nodelete)
  # clang leaves a sanitizer's runtime to the program.
  if(NOT VERBENA_SANITIZE)
    target_link_options(${library} PRIVATE LINKER:-z,defs)
  endif()
  install(TARGETS ${library} LIBRARY DESTINATION ${VERBENA_PRIVATE_DIR})
endforeach()

# Nothing refers to an observer or a wrapper, so every object of the rules is named.
target_sources(verbena-check PRIVATE $<$<TARGET_EXISTS:vb_rules>:$<TARGET_OBJECTS:vb_rules>>)
target_link_libraries(verbena-check PRIVATE $<TARGET_NAME_IF_EXISTS:vb_rules>)
