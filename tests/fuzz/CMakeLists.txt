# Every NAME.c here is a libFuzzer target. Its first line, /* uses: FOLDER... */, names the folders
# of src/ that it links. Inputs in seeds/NAME/ start its corpus.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_custom_target(fuzzers)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  file(STRINGS ${source} first LIMIT_COUNT 1)
  if(NOT first MATCHES "^/\\* uses: ([a-z0-9_ ]+) \\*/$")
    message(FATAL_ERROR "${source} must start with /* uses: FOLDER... */")
  endif()
  separate_arguments(folders UNIX_COMMAND "${CMAKE_MATCH_1}")
  verbena_fuzz_target(${name} SOURCES ${source} USES ${folders})

  # Other builds compile it too, so that it keeps up with the code and the linters see it.
  if(NOT VERBENA_FUZZ)
    add_library(fuzz_${name} OBJECT ${source})
    target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    verbena_uses(fuzz_${name} USES ${folders})
  endif()
  add_dependencies(fuzzers fuzz_${name})
endforeach()
