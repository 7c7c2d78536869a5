/* Writing a regular file under another name, and putting it in place when it is whole. */
#pragma once

#include <limits.h>
#include <stdbool.h>

struct iser_replacement {
    int old; /* the file that is replaced, open and locked; or -1 */
    char temporary[PATH_MAX], final[PATH_MAX]; /* `temporary` is empty unless that file exists */
};

/* Returns the new file, open and locked, or a negative errno. It is private if it replaces one. */
int iser_replacement_open(struct iser_replacement *replacement, const char *name);

/*
 * Gives the new file the old one's access or less, flushes it and renames it. Returns 0 or a
 * negative errno: -EEXIST if another file has taken the name meanwhile.
 */
int iser_replacement_commit(struct iser_replacement *replacement, int fd);

/* Removes the new file unless it is in place, and closes the old one. */
void iser_replacement_close(struct iser_replacement *replacement);
