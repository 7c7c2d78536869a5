set(sources address.c cm.c ddp.c frame.c ib.c icrc.c iser.c mad.c mpa.c opcodes.c packet.c route.c
    sampling.c sflow.c tunnels.c)

verbena_folder(wire SOURCES ${sources} PACKAGES libisal)

# The public library is the same code.
verbena_public_library(wire SOURCES ${sources} LINKS PkgConfig::libisal)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/verbena/wire
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/verbena)
