set(sources cm.c ddp.c frame.c ib.c icrc.c iser.c mad.c mpa.c opcodes.c packet.c route.c sflow.c)

verbena_folder(wire SOURCES ${sources} PACKAGES libisal)

# The public library is the same code.
add_library(verbena-wire SHARED ${sources})
verbena_strict(verbena-wire)
target_link_libraries(verbena-wire PRIVATE PkgConfig::libisal)
set(map ${CMAKE_CURRENT_SOURCE_DIR}/verbena-wire.map)
target_link_options(verbena-wire PRIVATE -Wl,--version-script=${map})
set_target_properties(verbena-wire PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${map})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(verbena-wire.pc.in verbena-wire.pc @ONLY)
install(TARGETS verbena-wire)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbena-wire.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${PROJECT_SOURCE_DIR}/include/verbena/wire.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbena)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/verbena/wire
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbena)

# The build tree has a pkg-config file too.
file(RELATIVE_PATH pc_to_include ${PROJECT_BINARY_DIR}/lib/pkgconfig ${PROJECT_SOURCE_DIR}/include)
configure_file(verbena-wire.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/verbena-wire.pc @ONLY)
