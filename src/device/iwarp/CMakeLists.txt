verbena_folder(iwarp
  SOURCES connection.c deliver.c frame.c input.c negotiate.c output.c qp.c setup.c stream.c
  USES util host engine wire counters capture crc fault verbs)
