# The cases that test_stacks.py and test_tools.py judge in ways of their own.
foreach(name stacks tools)
  verbena_test_program(memory_${name} SOURCES ${name}.c PACKAGES librdmacm libibverbs)
  target_include_directories(memory_${name} PRIVATE ${PROJECT_SOURCE_DIR}/examples/rules)
  target_compile_options(memory_${name} PRIVATE -g -O2 -fomit-frame-pointer
                         -fno-optimize-sibling-calls -fno-sanitize=all)
  target_link_libraries(memory_${name} PUBLIC ${CMAKE_DL_LIBS})
endforeach()
set_target_properties(memory_stacks PROPERTIES BUILD_RPATH $ORIGIN/plugins)

# Two libraries of the same shape, so that the second comes to lie where the first was.
foreach(name first other)
  add_library(memory_${name} MODULE plugin.c)
  target_compile_definitions(memory_${name} PRIVATE IS_${name})
  target_compile_options(memory_${name} PRIVATE -g -O0 -fno-sanitize=all)
  set_target_properties(memory_${name} PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/plugins)
  add_dependencies(memory_stacks memory_${name})
endforeach()

# Never built: it tells the linters and editors where MPI keeps its headers.
pkg_check_modules(mpi QUIET ompi-c)
if(mpi_FOUND)
  add_library(memory_mpi_source OBJECT EXCLUDE_FROM_ALL mpi_heap.c)
  target_include_directories(memory_mpi_source SYSTEM PRIVATE ${mpi_INCLUDE_DIRS})
endif()
