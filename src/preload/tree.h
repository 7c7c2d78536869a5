/*
 * The device's files in /sys and /dev. They exist only in our answers to libc's calls, and hide any
 * real ones. An open one is a memfd whose name holds its path, so that nothing has to be remembered
 * about descriptors. Functions return a negative errno on failure, and leave errno alone.
 */
#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include "util/base.h"

#define TREE_CLASS "/sys/class/infiniband"
#define TREE_VERBS_CLASS "/sys/class/infiniband_verbs"
#define TREE_CM_CLASS "/sys/class/misc/rdma_cm"
#define TREE_NODES "/dev/infiniband"
#define TREE_UVERBS "uverbs0"

enum {
    TREE_PATH_SIZE = 512,
};

/* What there is (sysfs.c) */

struct tree_entry {
    const char *path;
    mode_t type;      /* S_IFREG, S_IFCHR, or S_IFDIR for a folder that is empty */
    const char *text; /* of a regular file, without the newline */
    dev_t device;
};

/* Visits every file, those of one folder together. Other folders are implied by the paths. */
void tree_walk(void (*visit)(const struct tree_entry *entry, void *context), void *context);

/* Finding it (tree.c) */

struct tree_place {
    const char *path; /* ours, or else the one to give to libc */
    char buffer[TREE_PATH_SIZE];
};

/* Whether `path`, taken from `directory` as by openat, lies in the tree. It may be NULL. */
bool tree_claims(struct tree_place *place, int directory, const char *path);

/* Whether the descriptor came from tree_open. */
bool tree_claims_descriptor(struct tree_place *place, int fd);

/* Whether what fstat said of a descriptor makes that worth asking. */
bool tree_may_own(mode_t mode, nlink_t links);

int tree_stat(const char *path, struct stat *status);
int tree_access(const char *path, int mode);
int tree_open(const char *path, int flags);

/* The next entry of an open folder, or NULL. It is valid for the life of the process. */
struct dirent *tree_read_folder(int fd);
