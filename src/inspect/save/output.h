/* A file that a command writes, which takes the place of an older one only when told to. */
#pragma once

#include "common/util/replace.h"
#include "inspect/source/source.h"

struct inspect_output {
    int fd;
    bool regular;
    struct util_replacement replacement; /* its `final` is the file's name in any case */
};

/* Refuses an output that is the source's own file, under any name. "-" is standard output. */
bool inspect_check_output(const struct inspect_source *source, const char *path,
                          struct inspect_problem *problem);

/*
 * "-", devices and pipes are written as they are. A file gets at most `mode`, and belongs to the
 * caller even if another user has put one in its way.
 */
bool inspect_output_open(struct inspect_output *output, const char *path, mode_t mode,
                         struct inspect_problem *problem);

/* Replaces any older file. Writing may go on. */
bool inspect_output_commit(struct inspect_output *output, struct inspect_problem *problem);

/* What was not committed is dropped if there is an older file. Returns 0 or an errno. */
int inspect_output_close(struct inspect_output *output);
