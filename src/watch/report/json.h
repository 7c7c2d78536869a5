/* The file of --json: one finding a line. */
#pragma once

#include <sys/types.h>

#include "watch/report/finding.h"

struct report_json {
    int fd;      /* -1 if there is none, and then nothing is written */
    bool stream; /* what is written cannot be changed, so a line waits for its final count */
    off_t size;
    int error; /* the first errno */
};

struct report_json_line {
    char *text;     /* in a stream: all before the count */
    off_t count_at; /* in a file */
    uint64_t count;
};

/* Makes or empties the file. Returns 0 or a negative errno. */
int report_json_open(struct report_json *json, const char *path);

/* A regular file is whole after each of these three, so that the command may be killed. */
void report_json_add(struct report_json *json, struct report_json_line *line,
                     const struct report_finding *finding);
void report_json_recount(struct report_json *json, struct report_json_line *line, uint64_t count);
/* The count is final. Frees what the line holds. */
void report_json_finish(struct report_json *json, struct report_json_line *line);

/* Returns 0, or the negative errno of the first write that failed. */
int report_json_close(struct report_json *json);
