cmake_minimum_required(VERSION 3.20)
project(verbena VERSION 0.1.0 DESCRIPTION "RDMA in user space that you can see into" LANGUAGES C)

option(VERBENA_TESTS "Build the tests" OFF)
option(VERBENA_WERROR "Treat warnings in the source as errors" OFF)
option(VERBENA_LTO "Optimise the preloaded library across its files (with GCC)" ON)
option(VERBENA_FUZZ "Link the fuzz targets with libFuzzer (needs clang)" OFF)
set(VERBENA_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()

include(cmake/Verbena.cmake)

# Each folder that has a CMakeLists.txt describes itself. The command comes last: it links them all.
verbena_add_folders(src/* src/*/* EXCEPT src/cli)
add_subdirectory(src/cli)
verbena_optimise_across(verbena-preload vb_crc vb_engine vb_verbs vb_roce vb_wire)
verbena_add_folders(examples man packaging)

if(VERBENA_TESTS)
  enable_testing()
  include(cmake/Testing.cmake)
  verbena_add_folders(tests/* tests/*/* bench)
endif()
