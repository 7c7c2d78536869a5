/*
 * The device's files in /sys and /dev. They exist only in our answers to libc's calls, and hide any
 * real ones. An open one is a memfd whose name holds its path, so that nothing has to be remembered
 * about descriptors. Functions return a negative errno on failure, and leave errno alone.
 */
#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include "common/util/base.h"

#define PRELOAD_TREE_CLASS "/sys/class/infiniband"
#define PRELOAD_TREE_VERBS_CLASS "/sys/class/infiniband_verbs"
#define PRELOAD_TREE_CM_CLASS "/sys/class/misc/rdma_cm"
#define PRELOAD_TREE_NODES "/dev/infiniband"
#define PRELOAD_TREE_UVERBS "uverbs0"

enum {
    PRELOAD_TREE_PATH_SIZE = 512,
};

/* What there is (sysfs.c) */

struct preload_tree_entry {
    const char *path;
    mode_t type;      /* S_IFREG, S_IFCHR, or S_IFDIR for a folder that is empty */
    const char *text; /* of a regular file, without the newline */
    dev_t device;
};

/* Visits every file, those of one folder together. Other folders are implied by the paths. */
void preload_tree_walk(void (*visit)(const struct preload_tree_entry *entry, void *context),
                       void *context);

/* Finding it (tree.c) */

struct preload_tree_place {
    const char *path; /* ours, or else the one to give to libc */
    char buffer[PRELOAD_TREE_PATH_SIZE];
};

/* Whether `path`, taken from `directory` as by openat, lies in the tree. It may be NULL. */
bool preload_tree_claims(struct preload_tree_place *place, int directory, const char *path);

/* Whether the descriptor came from preload_tree_open. */
bool preload_tree_claims_descriptor(struct preload_tree_place *place, int fd);

/* Whether what fstat said of a descriptor makes that worth asking. */
bool preload_tree_may_own(mode_t mode, nlink_t links);

int preload_tree_stat(const char *path, struct stat *status);
int preload_tree_access(const char *path, int mode);
int preload_tree_open(const char *path, int flags);

/* Reads the start of a file with no descriptor, and returns the length. */
long preload_tree_read(const char *path, char *buffer, size_t size);

/* The next entry of an open folder, or NULL. It is valid for the life of the process. */
struct dirent *preload_tree_read_folder(int fd);
