/* The files given to `analyze`. Several taps need two passes, so each file can be read again. */
#pragma once

#include "inspect/source/source.h"

#define INSPECT_FILES_MAX 1024

struct inspect_file {
    const char *path;
    char *name; /* printable */
    /* Open for the first pass. A pipe's stays open, since the spool points to its names. */
    struct inspect_source *source;
    bool is_pipe;
    bool partial; /* it is cut short or damaged */
    int link;
    int spool;     /* a temporary file with a pipe's records, or -1 */
    uint8_t *head; /* a pipe's first records, in the spool's form */
    size_t head_size;
    bool head_overflowed;

    /* From the first pass. */
    uint64_t frames;
    uint64_t frames_before; /* in the files that were named before it */
    uint64_t first_time, last_time;
};

bool inspect_file_open(struct inspect_file *file, const char *path,
                       struct inspect_problem *problem);
void inspect_file_close(struct inspect_file *file);

/* Keeps a record that was taken from a pipe, as long as they are few. */
void inspect_file_keep(struct inspect_file *file, const struct inspect_record *record);

/* Copies what is left of a pipe to the spool. It can be read again even if this fails. */
bool inspect_file_spool(struct inspect_file *file, struct inspect_problem *problem);

/* A new source at the first record, which the caller closes. A pipe must have been spooled. */
struct inspect_source *inspect_file_reopen(const struct inspect_file *file,
                                           struct inspect_problem *problem);
