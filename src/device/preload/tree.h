/*
 * The devices' files in /sys and /dev. They exist only in our answers to libc's calls, and hide any
 * real ones. An open one is a memfd whose name holds its path, so that nothing has to be remembered
 * about descriptors. Functions return a negative errno on failure, and leave errno alone.
 */
#pragma once

#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/util/base.h"

#define PRELOAD_TREE_CLASS "/sys/class/infiniband"
#define PRELOAD_TREE_VERBS_CLASS "/sys/class/infiniband_verbs"
#define PRELOAD_TREE_CM_CLASS "/sys/class/misc/rdma_cm"
#define PRELOAD_TREE_NODES "/dev/infiniband"
/* The devices' PCI domain. Its bus 0, the only one that Hyper-V's random domains use, is not ours.
 */
#define PRELOAD_TREE_DOMAIN "7662:"

enum {
    PRELOAD_TREE_PATH_SIZE = 512,
    PRELOAD_TREE_TEXT_SIZE = 384,
};

/* What there is (sysfs.c) */

struct preload_tree_entry {
    const char *name;
    mode_t type;      /* S_IFREG, S_IFCHR, S_IFDIR or S_IFLNK */
    const char *text; /* of a regular file, without the newline; or a link's target */
    dev_t device;
};

typedef void preload_tree_visitor(const struct preload_tree_entry *entry, void *context);

/* Visits a folder's entries, or `only` that one. Its path has no link, dot or spare slash. */
void preload_tree_list(const char *folder, const char *only, preload_tree_visitor *visit,
                       void *context);

/* Finding it (tree.c) */

struct preload_tree_place {
    const char *path; /* ours, or else the one to give to libc */
    char buffer[PRELOAD_TREE_PATH_SIZE];
};

/*
 * Whether `path`, taken from `directory` as by openat, lies in the tree. It may be NULL. The place
 * has the tree's links resolved, but for a last one if `follow` is false.
 */
bool preload_tree_locate(struct preload_tree_place *place, int directory, const char *path,
                         bool follow);

static inline bool preload_tree_claims(struct preload_tree_place *place, int directory,
                                       const char *path)
{
    return preload_tree_locate(place, directory, path, true);
}

/* Evaluates `ours` if the path lies in the tree, and otherwise `other`. Both use `place.path`. */
#define PRELOAD_BY_PATH(directory, path, follow, ours, other)                    \
    ({                                                                           \
        struct preload_tree_place place;                                         \
        preload_tree_locate(&place, directory, path, follow) ? (ours) : (other); \
    })

/* Whether the descriptor came from preload_tree_open. */
bool preload_tree_claims_descriptor(struct preload_tree_place *place, int fd);

/* Whether what fstat said of a descriptor makes that worth asking. */
bool preload_tree_may_own(mode_t mode, nlink_t links);

int preload_tree_stat(const char *path, struct stat *status);
int preload_tree_access(const char *path, int mode);
int preload_tree_open(const char *path, int flags);

/* Reads the start of a file with no descriptor, and returns the length. */
long preload_tree_read(const char *path, char *buffer, size_t size);

/* Likewise for a link's target. */
long preload_tree_read_link(const char *path, char *buffer, size_t size);

/* stat or lstat with the tree in view, which the library's own calls bypass. It sets errno. */
int preload_stat_as_program(const char *path, void *status, bool follow);

/* Serves freopen. It sets errno, as that does. */
FILE *preload_tree_reopen(const char *path, const char *mode, FILE *stream);

/* The next entry of an open folder, or NULL. It is valid for the life of the process. */
struct dirent *preload_tree_read_folder(int fd);
