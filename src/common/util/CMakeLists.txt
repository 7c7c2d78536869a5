verbena_folder(util SOURCES apart.c endpoint.c intervals.c lines.c listeners.c log.c memory.c names.c
                            proc.c random.c replace.c sealed.c table.c text.c thread.c units.c unix.c
               IN_COMMAND)
target_link_libraries(vb_util PUBLIC Threads::Threads)
