/* Paths, descriptors and folders of the tree. */
#include "device/preload/tree.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/util/hash.h"
#include "common/util/sys.h"
#include "device/preload/preload.h"

#define MEMFD_NAME "verbena-tree:"
#define MEMFD_LINK "/memfd:" MEMFD_NAME
#define MEMFD_MODE (S_ISVTX | 0444)

/* Until a folder of ours has been opened, no relative path needs a look. */
static atomic_bool folder_opened;

/* What follows `folder` in `path`: "" or "/...". NULL if the path is not in or at the folder. */
static const char *below(const char *path, const char *folder)
{
    size_t length = strlen(folder);

    if (strncmp(path, folder, length) != 0 || (path[length] && path[length] != '/'))
        return NULL;
    return path + length;
}

static bool in_tree(const char *path)
{
    return below(path, PRELOAD_TREE_CLASS) || below(path, PRELOAD_TREE_VERBS_CLASS) ||
           below(path, PRELOAD_TREE_CM_CLASS) || below(path, PRELOAD_TREE_NODES);
}

/* Follows `path` from what `buffer` holds. Returns whether the way led through the tree. */
static bool follow(char buffer[PRELOAD_TREE_PATH_SIZE], const char *path)
{
    size_t used = strlen(buffer);
    bool touched = in_tree(buffer);

    for (size_t length; *(path += strspn(path, "/")); path += length) {
        length = strcspn(path, "/");
        if (length == 2 && !strncmp(path, "..", 2)) {
            while (used && buffer[--used] != '/')
                ;
        } else if (length != 1 || *path != '.') {
            if (used + length + 2 > PRELOAD_TREE_PATH_SIZE)
                return false;
            buffer[used++] = '/';
            memcpy(buffer + used, path, length);
            used += length;
        }
        buffer[used] = '\0';
        touched = touched || in_tree(buffer);
    }
    if (!used)
        memcpy(buffer, "/", 2);
    return touched;
}

bool preload_tree_claims(struct preload_tree_place *place, int directory, const char *path)
{
    bool near = false;

    if (path && *path == '/') {
        place->buffer[0] = '\0';
        near = strstr(path, "/infiniband") || strstr(path, "/rdma_cm");
    } else if (path && *path && directory >= 0 && folder_opened) {
        near = preload_tree_claims_descriptor(place, directory);
    }
    near = near && follow(place->buffer, path);
    place->path = near ? place->buffer : path;
    return near && in_tree(place->buffer);
}

bool preload_tree_may_own(mode_t mode, nlink_t links)
{
    return !links && mode == (S_IFREG | MEMFD_MODE);
}

bool preload_tree_claims_descriptor(struct preload_tree_place *place, int fd)
{
    char link[32], *text = place->buffer;

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    long length = util_syscall(SYS_readlinkat, AT_FDCWD, (long)link, (long)text,
                               PRELOAD_TREE_PATH_SIZE - 1, 0);
    text[UTIL_MAX(length, 0)] = '\0';
    if (strncmp(text, MEMFD_LINK, strlen(MEMFD_LINK)) != 0)
        return false;
    text[strcspn(text, " ")] = '\0'; /* " (deleted)" */
    memmove(text, text + strlen(MEMFD_LINK), strlen(text) - strlen(MEMFD_LINK) + 1);
    place->path = text;
    return true;
}

struct search {
    const char *path;
    mode_t type; /* 0 until it is found */
    dev_t device;
    bool through_file;
    char text[160];
};

static void match(const struct preload_tree_entry *entry, void *context)
{
    struct search *search = context;
    const char *rest = below(entry->path, search->path);

    if (!rest) {
        search->through_file |= entry->type != S_IFDIR && below(search->path, entry->path);
        return;
    }
    search->type = *rest ? S_IFDIR : entry->type;
    search->device = *rest ? 0 : entry->device;
    if (search->type == S_IFREG)
        snprintf(search->text, sizeof(search->text), "%s\n", entry->text);
}

static int find(const char *path, struct search *search)
{
    *search = (struct search){.path = path};
    preload_tree_walk(match, search);
    return search->type ? 0 : search->through_file ? -ENOTDIR : -ENOENT;
}

static ino_t inode(const char *path, size_t length)
{
    return (ino_t)(util_hash(UTIL_HASH_START, path, length) >> 32 | 1);
}

int preload_tree_stat(const char *path, struct stat *status)
{
    struct search found;
    struct stat real;
    int error = find(path, &found);

    if (error)
        return error;
    *status = (struct stat){
        .st_ino = inode(path, strlen(path)),
        .st_mode = found.type | (found.type == S_IFDIR   ? 0555
                                 : found.type == S_IFCHR ? 0666
                                                         : 0444),
        .st_nlink = 1,
        .st_rdev = found.device,
        .st_size = (off_t)strlen(found.text),
        .st_blksize = 4096,
    };
    /* librdmacm compares the number with what the kernel says, if the kernel has RDMA. */
    if (found.type == S_IFCHR &&
        !util_syscall(SYS_newfstatat, AT_FDCWD, (long)path, (long)&real, 0, 0))
        status->st_rdev = real.st_rdev;
    return 0;
}

int preload_tree_access(const char *path, int mode)
{
    struct stat status;
    int error = preload_tree_stat(path, &status);

    return error ?: (unsigned)mode & ~status.st_mode & S_IRWXO ? -EACCES : 0;
}

long preload_tree_read(const char *path, char *buffer, size_t size)
{
    struct search found;
    int error = find(path, &found);
    size_t length = UTIL_MIN(size, strlen(found.text));

    if (error || found.type == S_IFDIR)
        return error ?: -EISDIR;
    memcpy(buffer, found.text, length);
    return (long)length;
}

/* RLIMIT_FSIZE holds for a memfd too, and a write past it would raise SIGXFSZ. */
static int fill(int fd, const void *bytes, size_t length)
{
    struct rlimit limit;

    if (!getrlimit(RLIMIT_FSIZE, &limit) &&
        (rlim_t)lseek(fd, 0, SEEK_CUR) + length > limit.rlim_cur)
        return -EFBIG;
    long result = util_write(fd, bytes, length);
    return result < 0 ? (int)result : 0;
}

/* An open folder holds struct dirent records, so its file offset is the place in the listing. */
struct listing {
    const char *path;
    int fd, error;
    struct dirent last;
};

static void list_name(struct listing *listing, const char *name, size_t length, mode_t type,
                      ino_t number)
{
    struct dirent entry = {.d_ino = number, .d_reclen = sizeof(entry), .d_type = IFTODT(type)};

    memcpy(entry.d_name, name, length);
    if (strcmp(entry.d_name, listing->last.d_name) != 0)
        listing->error = listing->error ?: fill(listing->fd, &entry, sizeof(entry));
    listing->last = entry;
}

static void list_entry(const struct preload_tree_entry *entry, void *context)
{
    struct listing *listing = context;
    const char *name = below(entry->path, listing->path);

    if (!name || !*name++)
        return;
    size_t length = strcspn(name, "/");
    list_name(listing, name, length, name[length] ? S_IFDIR : entry->type,
              inode(entry->path, (size_t)(name - entry->path) + length));
}

static int list_folder(int fd, const char *path)
{
    struct listing listing = {.path = path, .fd = fd};

    folder_opened = true;
    list_name(&listing, ".", 1, S_IFDIR, inode(path, strlen(path)));
    list_name(&listing, "..", 2, S_IFDIR, inode(path, (size_t)(strrchr(path, '/') - path)));
    preload_tree_walk(list_entry, &listing);
    return listing.error;
}

int preload_tree_open(const char *path, int flags)
{
    struct search found;
    char name[PRELOAD_TREE_PATH_SIZE + sizeof(MEMFD_NAME)];
    int error = find(path, &found);

    if (error)
        return error == -ENOENT && flags & O_CREAT ? -EACCES : error;
    if (flags & O_DIRECTORY && found.type != S_IFDIR)
        return -ENOTDIR;
    if ((flags & O_ACCMODE) != O_RDONLY && found.type != S_IFCHR)
        return found.type == S_IFDIR ? -EISDIR : -EACCES;
    snprintf(name, sizeof(name), MEMFD_NAME "%s", path);
    int fd = (int)util_syscall(SYS_memfd_create, (long)name,
                               MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0), 0, 0, 0);
    if (fd < 0)
        return fd;
    error =
        found.type == S_IFDIR ? list_folder(fd, path) : fill(fd, found.text, strlen(found.text));
    if (error) {
        util_close(&fd);
        return error;
    }
    util_syscall(SYS_lseek, fd, 0, SEEK_SET, 0, 0);
    util_syscall(SYS_fchmod, fd, MEMFD_MODE, 0, 0, 0);
    util_syscall(SYS_fcntl, fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK, 0, 0);
    return fd;
}

/* Callers keep an entry while they read other folders, so each one that was ever read stays. */
struct dirent *preload_tree_read_folder(int fd)
{
    static struct kept {
        struct kept *next;
        struct dirent entry;
    } * _Atomic all;
    struct dirent entry;

    if (util_read(fd, &entry, sizeof(entry)) != sizeof(entry))
        return NULL;
    for (struct kept *kept = all; kept; kept = kept->next)
        if (kept->entry.d_ino == entry.d_ino && !strcmp(kept->entry.d_name, entry.d_name))
            return &kept->entry;
    struct kept *kept = malloc(sizeof(*kept));
    if (!kept)
        return NULL;
    *kept = (struct kept){all, entry};
    while (!atomic_compare_exchange_weak(&all, &kept->next, kept))
        ;
    return &kept->entry;
}
