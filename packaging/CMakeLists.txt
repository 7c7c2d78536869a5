# What `make install` adds to the programs, libraries and manual pages.
include(CMakePackageConfigHelpers)

# find_package(verbena) gives verbena::wire and verbena::iser.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/verbena)
foreach(library wire iser)
  set_target_properties(verbena-${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS verbena-${library} EXPORT verbena
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(EXPORT verbena NAMESPACE verbena:: FILE verbena-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(verbena-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES verbena-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/verbena-config-version.cmake
        DESTINATION ${package_dir})

install(FILES completion.bash RENAME verbena
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)

# They keep their places, so that the links between them still work.
file(GLOB texts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md)
install(FILES ${texts} ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples TYPE DOC
        PATTERN CMakeLists.txt EXCLUDE)
