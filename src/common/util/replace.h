/* Writing a regular file under another name, and putting it in place when it is whole. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* The functions return a negative errno on failure. */
struct util_replacement {
    int old;                                   /* the file that is replaced, open; or -1 */
    char temporary[PATH_MAX], final[PATH_MAX]; /* `temporary` is empty unless that file exists */
};

/* Returns the new file, in the folder of the one that `name` leads to. */
int util_replacement_open(struct util_replacement *replacement, const char *name, mode_t mode);

/* Puts the new file in place as it is. -EEXIST: another file has taken the name meanwhile. */
int util_replacement_rename(struct util_replacement *replacement);

/* The same, with the old file's owner and its access or less, and so that it survives a crash. */
int util_replacement_commit(struct util_replacement *replacement, int fd);

/* Removes the new file unless it is in place, and closes the old one. It may be called again. */
void util_replacement_close(struct util_replacement *replacement);

/* Whether `path` leads to the open file. */
bool util_file_is_at(int fd, const char *path);
