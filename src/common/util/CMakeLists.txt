verbena_folder(util SOURCES endpoint.c log.c memory.c random.c replace.c table.c text.c units.c
                            unix.c IN_COMMAND)
target_link_libraries(vb_util PUBLIC Threads::Threads)
