verbena_folder(snapshot SOURCES peers.c reader.c silence.c writer.c
               USES host util)
verbena_small_frames(vb_snapshot)
