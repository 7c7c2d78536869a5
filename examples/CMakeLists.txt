# The examples are built with the tests, so that they keep compiling. Each folder describes itself.
if(VERBENA_TESTS)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endif()
