verbena_folder(monitor
  SOURCES catalog.c cluster.c drivers.c ethtool.c files.c history.c http.c json.c local.c metrics.c
          model.c names.c netlink.c paint.c pattern.c programs.c prometheus.c samples.c screen.c
          server.c sflow.c suspects.c sysfs.c table.c vector.c views.c watch.c when.c
  USES counters wire util
  PACKAGES jansson libcurl libmicrohttpd libmnl ncursesw
  IN_COMMAND)
target_link_libraries(vb_monitor PUBLIC m)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/monitoring DESTINATION ${CMAKE_INSTALL_DATADIR}/verbena)
