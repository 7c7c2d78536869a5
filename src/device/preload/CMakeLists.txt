file(GLOB sources CONFIGURE_DEPENDS *.c)
# A sanitizer calls dlsym, free and mmap while it starts, before instrumented code can run.
set_source_files_properties(dlopen.c heap.c next.c syscall.c unmapping.c PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=address,thread)

add_library(verbena-preload SHARED ${sources})
verbena_strict(verbena-preload)
verbena_small_frames(verbena-preload)
verbena_uses(verbena-preload USES broker capture config engine fault host unmapping notice verbs cm roce iwarp sniffer)
target_link_libraries(verbena-preload PUBLIC ${CMAKE_DL_LIBS})

# The wrappers define libc's functions by their plain names, and get null paths whatever libc's
# headers promise.
target_compile_options(verbena-preload PRIVATE
  -U_FORTIFY_SOURCE -U_FILE_OFFSET_BITS -U_TIME_BITS -fno-delete-null-pointer-checks)
set(map ${CMAKE_CURRENT_SOURCE_DIR}/preload.map)
set_target_properties(verbena-preload PROPERTIES
  C_VISIBILITY_PRESET hidden LINK_DEPENDS ${map}
  LIBRARY_OUTPUT_DIRECTORY ${VERBENA_PRIVATE_BUILD_DIR})
target_link_options(verbena-preload PRIVATE
  "SHELL:-Xlinker \"--version-script=${map}\""
  LINKER:--exclude-libs,ALL LINKER:--as-needed LINKER:-Bsymbolic-functions
  LINKER:-z,now LINKER:-z,nodelete)

# The library's own system calls go to direct.c. Its own memory and thread come from whichever
# library serves the program, though that may stand before us.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS direct.c)
file(STRINGS direct.c direct REGEX "^DIRECT")
list(TRANSFORM direct REPLACE "^[A-Z_]+\\(([a-z0-9_]+).*" "\\1")
list(TRANSFORM direct PREPEND LINKER:--wrap=)
target_link_options(verbena-preload PRIVATE ${direct} LINKER:--wrap=syscall
  LINKER:--export-dynamic-symbol=free LINKER:--export-dynamic-symbol=realloc
  LINKER:--export-dynamic-symbol=pthread_create LINKER:--export-dynamic-symbol=dlsym)

# clang leaves a sanitizer's runtime to the program.
if(NOT VERBENA_SANITIZE)
  target_link_options(verbena-preload PRIVATE LINKER:-z,defs)
endif()
install(TARGETS verbena-preload LIBRARY DESTINATION ${VERBENA_PRIVATE_DIR})

# All that `verbena run` needs.
add_custom_target(verbena_device)
add_dependencies(verbena_device verbena verbena-preload verbena-broker)
