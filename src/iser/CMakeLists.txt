set(sources
    chap.c keys.c link.c pdu.c rdma.c tcp.c url.c
    initiator/command.c initiator/disk.c initiator/login.c initiator/regions.c
    initiator/requests.c initiator/session.c
    target/connection.c target/login.c target/portal.c target/target.c target/task.c
    target/workers.c)

verbena_folder(iser SOURCES ${sources} copy.c USES scsi wire util
               PACKAGES librdmacm libibverbs libisal nettle IN_COMMAND)

# The public library is the same code.
add_library(verbena-iser SHARED ${sources})
verbena_strict(verbena-iser)
target_link_libraries(verbena-iser PRIVATE vb_scsi vb_wire vb_util PkgConfig::librdmacm
                      PkgConfig::libibverbs PkgConfig::libisal PkgConfig::nettle)
set(map ${CMAKE_CURRENT_SOURCE_DIR}/verbena-iser.map)
target_link_options(verbena-iser PRIVATE -Wl,--version-script=${map})
set_target_properties(verbena-iser PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${map})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(verbena-iser.pc.in verbena-iser.pc @ONLY)
install(TARGETS verbena-iser)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbena-iser.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${PROJECT_SOURCE_DIR}/include/verbena/iser.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbena)

# The build tree has a pkg-config file too.
file(RELATIVE_PATH pc_to_include ${PROJECT_BINARY_DIR}/lib/pkgconfig ${PROJECT_SOURCE_DIR}/include)
configure_file(verbena-iser.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/verbena-iser.pc @ONLY)
