verbena_folder(journal SOURCES handover.c qp.c reader.c writer.c USES host util)
verbena_small_frames(vb_journal)
