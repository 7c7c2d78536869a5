verbena_folder(collector SOURCES children.c collector.c journals.c sockets.c USES journal util
               IN_COMMAND)
