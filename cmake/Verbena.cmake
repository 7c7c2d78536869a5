# Compiler settings, the layout of the build tree, and the functions that src/ uses.

set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries go, below the prefix")
include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE VERBENA_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
add_compile_options(-Wall -fno-semantic-interposition)

if(VERBENA_SANITIZE)
  add_compile_options(-fsanitize=${VERBENA_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${VERBENA_SANITIZE})
endif()
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  add_link_options(-fno-lto) # see verbena_optimise_across
endif()
if(VERBENA_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# The build tree has the shape of an installed one, so that the command finds the preloaded library
# and the broker by one relative path in both.
set(VERBENA_PRIVATE_DIR lib/verbena)
set(VERBENA_PRIVATE_BUILD_DIR ${PROJECT_BINARY_DIR}/${VERBENA_PRIVATE_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# verbena_add_folders(GLOB... [EXCEPT FOLDER])
function(verbena_add_folders)
  cmake_parse_arguments(ARG "" EXCEPT "" ${ARGN})
  list(TRANSFORM ARG_UNPARSED_ARGUMENTS APPEND /CMakeLists.txt OUTPUT_VARIABLE patterns)
  file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    if(NOT folder STREQUAL "${ARG_EXCEPT}")
      add_subdirectory(${folder})
    endif()
  endforeach()
endfunction()

# verbena_strict(TARGET): the warnings that all source outside tests/ is held to.
function(verbena_strict target)
  target_compile_options(${target} PRIVATE
    -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wundef -Wformat=2
    -Wwrite-strings -Wimplicit-fallthrough $<$<BOOL:${VERBENA_WERROR}>:-Werror>)
endfunction()

# verbena_small_frames(TARGET): for code that runs on other programs' threads, whose stacks may be
# 16 KiB. A frame has room for one path. Inlining at link time merges frames, so that is checked too.
function(verbena_small_frames target)
  if(NOT VERBENA_SANITIZE AND NOT VERBENA_FUZZ)
    target_compile_options(${target} PRIVATE -Wframe-larger-than=5120)
    if(CMAKE_C_COMPILER_ID STREQUAL GNU)
      target_link_options(${target} PRIVATE -Wframe-larger-than=5120
                          $<$<BOOL:${VERBENA_WERROR}>:-Werror=frame-larger-than=5120>)
    endif()
  endif()
endfunction()

# verbena_uses(TARGET [USES FOLDER...] [PACKAGES PKG_CONFIG_NAME...])
function(verbena_uses target)
  cmake_parse_arguments(ARG "" "" "USES;PACKAGES" ${ARGN})
  list(TRANSFORM ARG_USES PREPEND vb_)
  target_link_libraries(${target} PUBLIC ${ARG_USES})
  foreach(package IN LISTS ARG_PACKAGES)
    if(NOT TARGET PkgConfig::${package})
      pkg_check_modules(${package} REQUIRED QUIET IMPORTED_TARGET GLOBAL ${package})
    endif()
    target_link_libraries(${target} PUBLIC PkgConfig::${package})
  endforeach()
endfunction()

# verbena_folder(NAME SOURCES FILE... [USES FOLDER...] [PACKAGES PKG_CONFIG_NAME...] [IN_COMMAND])
#
# Builds one folder of src/ as the static library vb_NAME. USES is the list of folders that it may
# call. IN_COMMAND links it into the verbena command.
function(verbena_folder name)
  cmake_parse_arguments(ARG IN_COMMAND "" "SOURCES;USES;PACKAGES" ${ARGN})
  add_library(vb_${name} STATIC ${ARG_SOURCES})
  verbena_strict(vb_${name})
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  if(folder MATCHES "^src/device/")
    verbena_small_frames(vb_${name})
  endif()
  verbena_uses(vb_${name} USES ${ARG_USES} PACKAGES ${ARG_PACKAGES})
  if(ARG_IN_COMMAND)
    set_property(GLOBAL APPEND PROPERTY VERBENA_COMMAND_FOLDERS ${name})
  endif()
endfunction()

# verbena_public_library(NAME SOURCES FILE... LINKS LIBRARY...)
#
# Builds and installs libverbena-NAME, with <verbena/NAME.h> and with the folder's verbena-NAME.map
# and verbena-NAME.pc.in.
function(verbena_public_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  set(library verbena-${name})
  set(map ${CMAKE_CURRENT_SOURCE_DIR}/${library}.map)
  add_library(${library} SHARED ${ARG_SOURCES})
  verbena_strict(${library})
  target_link_libraries(${library} PRIVATE ${ARG_LINKS})
  target_link_options(${library} PRIVATE -Wl,--version-script=${map})
  set_target_properties(${library} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                        LINK_DEPENDS ${map})

  file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
       ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${library}.pc.in ${library}.pc @ONLY)
  install(TARGETS ${library})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library}.pc
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  install(FILES ${PROJECT_SOURCE_DIR}/include/verbena/${name}.h
          DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbena)

  # The build tree has a pkg-config file too.
  file(RELATIVE_PATH pc_to_include ${PROJECT_BINARY_DIR}/lib/pkgconfig ${PROJECT_SOURCE_DIR}/include)
  configure_file(${library}.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/${library}.pc @ONLY)
endfunction()

# verbena_optimise_across(LIBRARY FOLDER...): link-time optimisation for LIBRARY alone. A message
# crosses many small functions in different files, and inlining them saves a fifth of its time. The
# folders' objects also hold plain code, which everything else links.
function(verbena_optimise_across library)
  if(NOT VERBENA_LTO OR VERBENA_SANITIZE OR NOT CMAKE_C_COMPILER_ID STREQUAL GNU)
    return()
  endif()
  foreach(folder IN LISTS ARGN)
    # UTIL_FLAT does not inline a function that has been merged with its copy in another file.
    target_compile_options(${folder} PRIVATE -flto -ffat-lto-objects -fno-ipa-icf)
  endforeach()
  get_target_property(options ${library} LINK_OPTIONS)
  list(TRANSFORM options REPLACE ^-fno-lto$ -flto=2)
  set_target_properties(${library} PROPERTIES LINK_OPTIONS "${options}")
endfunction()
