# Each NAME.c holds cases (see cases.h), and becomes the program rules_NAME.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  verbena_test_program(rules_${name} SOURCES ${source} PACKAGES librdmacm libibverbs)
  target_include_directories(rules_${name} PRIVATE ${PROJECT_SOURCE_DIR}/examples/rules)
  # A tail call leaves no frame, and so no line to expect.
  target_compile_options(rules_${name} PRIVATE -g -O1 -fno-optimize-sibling-calls -fno-sanitize=all)
endforeach()
