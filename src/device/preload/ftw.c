/* nftw and ftw, for a walk that starts in the tree: libc's own open folders out of our reach. */
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/table.h"
#include "device/preload/preload.h"
#include "device/preload/tree.h"

typedef int new_visitor(const char *path, const struct stat *status, int type, struct FTW *where);
typedef int old_visitor(const char *path, const struct stat *status, int type);

struct tour {
    new_visitor *visit;
    old_visitor *visit_old;
    int flags;
    struct util_table seen; /* folders by inode, since links lead in circles */
    char path[PATH_MAX];
};

static int report(struct tour *tour, const struct stat *status, int type, struct FTW where)
{
    return tour->visit ? tour->visit(tour->path, status, type, &where)
                       : tour->visit_old(tour->path, status, type);
}

static bool means(const struct tour *tour, int result, int action)
{
    return tour->flags & FTW_ACTIONRETVAL && result == action;
}

static int visit_path(struct tour *tour, struct FTW where);

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the tree */
static int visit_contents(struct tour *tour, int level)
{
    size_t length = strlen(tour->path);
    struct FTW where = {(int)length + 1, level + 1};
    DIR *stream = opendir(tour->path);
    int result = stream ? 0 : -1;

    for (const struct dirent *entry; !result && (entry = readdir(stream));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        size_t room = sizeof(tour->path) - length;
        bool fits = (size_t)snprintf(tour->path + length, room, "/%s", entry->d_name) < room;
        result = fits ? visit_path(tour, where) : (int)preload_minus_one(-ENAMETOOLONG);
    }
    tour->path[length] = '\0';
    if (stream)
        closedir(stream);
    return means(tour, result, FTW_SKIP_SIBLINGS) ? 0 : result;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static int visit_path(struct tour *tour, struct FTW where)
{
    struct stat status;
    int result = 0;

    if (preload_stat_as_program(tour->path, &status, !(tour->flags & FTW_PHYS)))
        return where.level ? report(tour, &(struct stat){0}, FTW_NS, where) : -1;
    if (!S_ISDIR(status.st_mode)) {
        result = report(tour, &status, S_ISLNK(status.st_mode) ? FTW_SL : FTW_F, where);
    } else if (!util_table_get(&tour->seen, status.st_ino)) {
        if (!(tour->flags & FTW_PHYS))
            result = (int)preload_minus_one(util_table_put(&tour->seen, status.st_ino, tour));
        if (!result && !(tour->flags & FTW_DEPTH))
            result = report(tour, &status, FTW_D, where);
        result = result ?: visit_contents(tour, where.level);
        if (!result && tour->flags & FTW_DEPTH)
            result = report(tour, &status, FTW_DP, where);
    }
    return means(tour, result, FTW_SKIP_SUBTREE) ? 0 : result;
}

static int walk_ours(const char *path, new_visitor *visit, old_visitor *visit_old, int flags)
{
    size_t length = strlen(path);

    /* No folder of ours can be the working directory. */
    if (flags & FTW_CHDIR || length >= PATH_MAX)
        return (int)preload_minus_one(flags & FTW_CHDIR ? -EOPNOTSUPP : -ENAMETOOLONG);
    struct tour *tour = calloc(1, sizeof(*tour));
    if (!tour)
        return -1;
    tour->visit = visit;
    tour->visit_old = visit_old;
    tour->flags = flags;
    while (path[length - 1] == '/')
        length--;
    snprintf(tour->path, sizeof(tour->path), "%.*s", (int)length, path);
    int result =
        visit_path(tour, (struct FTW){(int)(strrchr(tour->path, '/') + 1 - tour->path), 0});
    if (means(tour, result, FTW_SKIP_SIBLINGS))
        result = 0;
    util_table_clear(&tour->seen);
    free(tour);
    return result;
}

#define WALKERS(suffix)                                                                          \
    PRELOAD_EXPORT int nftw##suffix(                                                             \
        const char *path,                                                                        \
        int (*visit)(const char *, const struct stat##suffix *, int, struct FTW *),              \
        int descriptors, int flags)                                                              \
    {                                                                                            \
        struct preload_tree_place place;                                                         \
        if (preload_tree_claims(&place, AT_FDCWD, path))                                         \
            return walk_ours(path, (new_visitor *)visit, NULL, flags);                           \
        return PRELOAD_NEXT(nftw##suffix)(place.path, visit, descriptors, flags);                \
    }                                                                                            \
    PRELOAD_EXPORT int ftw##suffix(const char *path,                                             \
                                   int (*visit)(const char *, const struct stat##suffix *, int), \
                                   int descriptors)                                              \
    {                                                                                            \
        struct preload_tree_place place;                                                         \
        if (preload_tree_claims(&place, AT_FDCWD, path))                                         \
            return walk_ours(path, NULL, (old_visitor *)visit, 0);                               \
        return PRELOAD_NEXT(ftw##suffix)(place.path, visit, descriptors);                        \
    }

WALKERS()
WALKERS(64)
