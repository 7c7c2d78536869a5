/* The lines of a file of /proc. As sys.h, it allocates nothing and leaves errno alone. */
#pragma once

#include "common/util/base.h"

struct util_lines {
    int fd; /* the caller closes it */
    size_t at, end;
    char block[1024], line[256];
};

/* Returns 0 or a negative errno. A file that cannot be opened has no lines. */
int util_lines_open(struct util_lines *lines, const char *path);

/* The next line, without its newline and cut to fit; or NULL. */
char *util_lines_next(struct util_lines *lines);
