file(GLOB sources CONFIGURE_DEPENDS */*.c)
verbena_folder(monitor
  SOURCES ${sources}
  USES counters record wire util
  PACKAGES jansson libcurl libmicrohttpd libmnl ncursesw
  IN_COMMAND)
target_link_libraries(vb_monitor PUBLIC m)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/monitoring DESTINATION ${CMAKE_INSTALL_DATADIR}/verbena)
