verbena_folder(findings SOURCES reader.c table.c writer.c USES util IN_COMMAND)
verbena_small_frames(vb_findings)
