# The tests compile the programs that need another toolchain. This is the part that they share.
add_library(traffic SHARED programs/traffic.c)
target_include_directories(traffic PRIVATE ${PROJECT_SOURCE_DIR}/tests)
verbena_uses(traffic USES rig)
set_target_properties(traffic PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)

# Never built: it tells the linters and editors where those toolchains keep their headers.
pkg_check_modules(mpi QUIET ompi-c)
find_program(javac javac)
if(mpi_FOUND AND javac)
  file(REAL_PATH ${javac} jdk)
  get_filename_component(jdk ${jdk}/../../include ABSOLUTE)
  add_library(application_sources OBJECT EXCLUDE_FROM_ALL
              programs/collectives.c programs/collective_times.c programs/traffic_jni.c)
  target_include_directories(application_sources SYSTEM PRIVATE
                             ${mpi_INCLUDE_DIRS} ${jdk} ${jdk}/linux)
endif()
pkg_check_modules(rpma QUIET librpma)
if(rpma_FOUND)
  add_library(rpma_source OBJECT EXCLUDE_FROM_ALL programs/rpma_file.c)
  target_include_directories(rpma_source PRIVATE ${PROJECT_SOURCE_DIR}/tests)
endif()
