verbena_folder(monitor
  SOURCES catalog.c drivers.c ethtool.c history.c json.c local.c model.c names.c netlink.c pattern.c
          programs.c sysfs.c table.c views.c when.c
  USES counters util
  PACKAGES jansson libmnl
  IN_COMMAND)
target_link_libraries(vb_monitor PUBLIC m)
