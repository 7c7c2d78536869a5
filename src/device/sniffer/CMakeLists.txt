verbena_folder(sniffer SOURCES sniffer.c USES util engine counters capture broker verbs)
