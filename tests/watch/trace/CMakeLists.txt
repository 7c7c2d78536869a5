verbena_unit_test(journal SOURCES test_journal.c USES journal)
verbena_test_program(trace_work SOURCES work.c PACKAGES librdmacm libibverbs)
target_include_directories(trace_work PRIVATE ${PROJECT_SOURCE_DIR}/examples/rules)
verbena_test_program(trace_journals SOURCES journals.c USES journal)

# Never built: it tells the linters and editors where MPI keeps its headers.
pkg_check_modules(mpi QUIET ompi-c)
if(mpi_FOUND)
  add_library(trace_mpi_source OBJECT EXCLUDE_FROM_ALL mpi_ring.c)
  target_include_directories(trace_mpi_source SYSTEM PRIVATE ${mpi_INCLUDE_DIRS})
endif()
