#include "common/util/replace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/util/random.h"

#define POSIX_ACL "system.posix_acl_access"
#define NFS4_ACL "system.nfs4_acl"

/* The length of a path's folder, with its last slash. */
static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');

    return slash ? (int)(slash + 1 - path) : 0;
}

int util_replacement_open(struct util_replacement *replacement, const char *name, mode_t mode)
{
    char path[PATH_MAX], *final = replacement->final;
    bool replaces = replacement->old >= 0;

    if (replaces && !realpath(name, final))
        return -errno;
    if ((!replaces && snprintf(final, PATH_MAX, "%s", name) >= PATH_MAX) ||
        snprintf(path, sizeof(path), "%.*s.verbena-%016" PRIx64, folder_length(final), final,
                 util_random()) >= PATH_MAX)
        return -ENAMETOOLONG;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return -errno;
    memcpy(replacement->temporary, path, sizeof(path));
    return fd;
}

/* Returns 1 if `from` has the attribute, 0 if not, or a negative errno. A `to` of -1 only asks. */
static int copy_attribute(int from, int to, const char *name)
{
    char *value = malloc(XATTR_SIZE_MAX);
    ssize_t length = value ? fgetxattr(from, name, value, XATTR_SIZE_MAX) : -1;
    int result = 1;

    if (length < 0)
        result = errno == ENODATA || errno == ENOTSUP ? 0 : -errno;
    else if (to >= 0 && fsetxattr(to, name, value, (size_t)length, 0))
        result = -errno;
    free(value);
    return result;
}

/*
 * Only root may give a file away, and only a member may give it to a group. In another group, the
 * file grants only what both the old group and all others had; or, as an ACL may deny anyone,
 * nothing.
 */
static int copy_access(int from, int to)
{
    struct stat old;

    if (fstat(from, &old) || (fremovexattr(to, POSIX_ACL) && errno != ENODATA && errno != ENOTSUP))
        return -errno;
    bool same_group = !fchown(to, (uid_t)-1, old.st_gid);
    int acl = copy_attribute(from, same_group ? to : -1, POSIX_ACL);
    if (!acl)
        acl = copy_attribute(from, same_group ? to : -1, NFS4_ACL);
    if (acl < 0)
        return acl;
    mode_t common = acl ? 0 : old.st_mode & old.st_mode >> 3 & S_IRWXO;
    mode_t mode = same_group ? old.st_mode & 0777 : (old.st_mode & S_IRWXU) | common << 3 | common;
    /* An ACL has set the mode. */
    if (!(acl && same_group) && fchmod(to, mode))
        return -errno;
    return fchown(to, old.st_uid, (gid_t)-1) && errno != EPERM && errno != EINVAL ? -errno : 0;
}

bool util_file_is_at(int fd, const char *path)
{
    struct stat opened, named;

    return !fstat(fd, &opened) && !stat(path, &named) && opened.st_dev == named.st_dev &&
           opened.st_ino == named.st_ino;
}

/* Replaces no file but the one that is open. */
static int put_in_place(const struct util_replacement *replacement)
{
    const char *from = replacement->temporary, *to = replacement->final;

    if (replacement->old >= 0 && util_file_is_at(replacement->old, to))
        return rename(from, to) ? -errno : 0;
    if (!renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE))
        return 0;
    if (errno != EINVAL)
        return -errno;
    /* NFS does not know the flag. */
    if (!faccessat(AT_FDCWD, to, F_OK, AT_SYMLINK_NOFOLLOW))
        return -EEXIST;
    return rename(from, to) ? -errno : 0;
}

int util_replacement_rename(struct util_replacement *replacement)
{
    int error = put_in_place(replacement);

    if (!error)
        *replacement->temporary = '\0';
    return error;
}

/* Makes a rename last. A folder that we may not read cannot be flushed. */
static bool flush_folder(const char *path)
{
    char folder[PATH_MAX + 1];

    snprintf(folder, sizeof(folder), "%.*s.", folder_length(path), path);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES;
    int error = fsync(fd) && errno != EINVAL ? errno : 0;
    close(fd);
    errno = error;
    return !error;
}

int util_replacement_commit(struct util_replacement *replacement, int fd)
{
    int error = replacement->old >= 0 ? copy_access(replacement->old, fd) : 0;

    if (!error)
        error = fsync(fd) && errno != EINVAL ? -errno : util_replacement_rename(replacement);
    if (error)
        return error;
    return flush_folder(replacement->final) ? 0 : -errno;
}

void util_replacement_close(struct util_replacement *replacement)
{
    if (*replacement->temporary)
        unlink(replacement->temporary);
    if (replacement->old >= 0)
        close(replacement->old);
    *replacement->temporary = '\0';
    replacement->old = -1;
}
