file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
verbena_folder(rules SOURCES ${sources} USES findings host notice profile snapshot unmapping util)
verbena_small_frames(vb_rules)
set_target_properties(vb_rules PROPERTIES C_VISIBILITY_PRESET hidden)
# The wrappers define libc's functions by their plain names. A site may leave out `incidental`.
target_compile_options(vb_rules PRIVATE -U_FORTIFY_SOURCE -U_FILE_OFFSET_BITS -U_TIME_BITS
  -Wno-missing-field-initializers)
# A sanitizer calls free and mmap while it starts, before instrumented code can run.
set_source_files_properties(memory/allocator.c memory/calls.c PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=address,thread)
# The library's own memory goes back to whichever allocator serves the program.
target_link_options(vb_rules INTERFACE
  LINKER:--export-dynamic-symbol=free LINKER:--export-dynamic-symbol=realloc)
# See memory/calls.c.
target_link_options(vb_rules INTERFACE LINKER:--wrap=syscall)
