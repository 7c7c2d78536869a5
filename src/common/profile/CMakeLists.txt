verbena_folder(profile SOURCES adapters.c profile.c IN_COMMAND)
