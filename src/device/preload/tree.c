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

/* Until a folder of ours has been opened, only a path with one of our names needs a look. */
static atomic_bool folder_opened;

/* What follows `folder` in `path`: "" or "/...". NULL if the path is not in or at the folder. */
static const char *below(const char *path, const char *folder)
{
    size_t length = strlen(folder);

    if (strncmp(path, folder, length) != 0 || (path[length] && path[length] != '/'))
        return NULL;
    return path + length;
}

static bool on_our_bus(const char *path, const char *start)
{
    size_t length = strlen(start);

    return !strncmp(path, start, length) && strncmp(path + length, "00", 2) != 0;
}

static bool in_tree(const char *path)
{
    return below(path, PRELOAD_TREE_CLASS) || below(path, PRELOAD_TREE_VERBS_CLASS) ||
           below(path, PRELOAD_TREE_CM_CLASS) || below(path, PRELOAD_TREE_NODES) ||
           on_our_bus(path, "/sys/devices/pci" PRELOAD_TREE_DOMAIN) ||
           on_our_bus(path, "/sys/bus/pci/devices/" PRELOAD_TREE_DOMAIN) ||
           on_our_bus(path, "/sys/class/pci_bus/" PRELOAD_TREE_DOMAIN);
}

struct search {
    mode_t type; /* 0 until it is found */
    dev_t device;
    char text[PRELOAD_TREE_TEXT_SIZE + 1];
};

static void take(const struct preload_tree_entry *entry, void *context)
{
    struct search *search = context;

    search->type = entry->type;
    search->device = entry->device;
    if (entry->text)
        snprintf(search->text, sizeof(search->text), entry->type == S_IFREG ? "%s\n" : "%s",
                 entry->text);
}

/* Looks for the last name in `path`, and leaves the path of its folder there. */
static bool look_for_last(char *path, struct search *search)
{
    char *slash = strrchr(path, '/');

    *search = (struct search){0};
    *slash = '\0';
    preload_tree_list(path, slash + 1, take, search);
    return search->type;
}

static int find(const char *path, struct search *search)
{
    char copy[PRELOAD_TREE_PATH_SIZE];

    snprintf(copy, sizeof(copy), "%s", path);
    if (look_for_last(copy, search))
        return 0;
    return look_for_last(copy, search) && search->type != S_IFDIR ? -ENOTDIR : -ENOENT;
}

/* Takes one step from the path in `buffer`. Returns false if there is no room. */
static bool step(char buffer[PRELOAD_TREE_PATH_SIZE], const char *name, size_t length)
{
    size_t used = strlen(buffer);

    if (length == 2 && !strncmp(name, "..", 2)) {
        while (used && buffer[--used] != '/')
            ;
        buffer[used] = '\0';
    } else if (length != 1 || *name != '.') {
        if (used + length + sizeof("//.") > PRELOAD_TREE_PATH_SIZE)
            return false;
        buffer[used] = '/';
        *(char *)mempcpy(buffer + used + 1, name, length) = '\0';
    }
    return true;
}

/*
 * Follows the link at `buffer`, if it is one: no target holds another. Returns false if the way
 * ends here, and then leaves a path that gives the reason.
 */
static UTIL_OUT_OF_LINE bool pass_through(char buffer[PRELOAD_TREE_PATH_SIZE], bool goes_on)
{
    struct search found;

    if (find(buffer, &found))
        return false;
    if (found.type == S_IFLNK) {
        step(buffer, "..", 2);
        for (const char *at = found.text; *at; at += *at == '/') {
            step(buffer, at, strcspn(at, "/"));
            at += strcspn(at, "/");
        }
    } else if (found.type != S_IFDIR && goes_on) {
        memcpy(buffer + strlen(buffer), "/.", sizeof("/."));
        return false;
    }
    return true;
}

/* Follows `path` from what `buffer` holds. Returns whether the way led through the tree. */
static bool resolve(char buffer[PRELOAD_TREE_PATH_SIZE], const char *path, bool follow)
{
    bool touched = in_tree(buffer);

    while (*(path += strspn(path, "/"))) {
        size_t length = strcspn(path, "/");

        if (!step(buffer, path, length))
            return false;
        path += length;
        if (!in_tree(buffer))
            continue;
        touched = true;
        if ((*path || follow) && !pass_through(buffer, *path))
            break;
    }
    if (!*buffer)
        memcpy(buffer, "/", 2);
    return touched;
}

static bool has_our_name(const char *path)
{
    return strstr(path, "infiniband") || strstr(path, "rdma_cm") ||
           strstr(path, PRELOAD_TREE_DOMAIN);
}

/* Puts the path of a folder of the machine, such as /sys/class, in `buffer`, if it fits. */
static UTIL_OUT_OF_LINE bool start_at(char buffer[PRELOAD_TREE_PATH_SIZE], int directory)
{
    char link[32] = "/proc/self/cwd";

    if (directory != AT_FDCWD)
        snprintf(link, sizeof(link), "/proc/self/fd/%d", directory);
    long length =
        util_syscall(SYS_readlinkat, AT_FDCWD, (long)link, (long)buffer, PRELOAD_TREE_PATH_SIZE, 0);
    if (length <= 0 || length == PRELOAD_TREE_PATH_SIZE || *buffer != '/')
        return false;
    buffer[length == 1 ? 0 : length] = '\0';
    return true;
}

bool preload_tree_locate(struct preload_tree_place *place, int directory, const char *path,
                         bool follow)
{
    bool near = false;

    if (path && *path == '/') {
        place->buffer[0] = '\0';
        near = has_our_name(path);
    } else if (path && *path) {
        near =
            (directory >= 0 && folder_opened && preload_tree_claims_descriptor(place, directory)) ||
            (has_our_name(path) && start_at(place->buffer, directory));
    }
    near = near && resolve(place->buffer, path, follow);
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

static ino_t inode(const char *path)
{
    return (ino_t)(util_hash(UTIL_HASH_START, path, strlen(path)) >> 32 | 1);
}

int preload_tree_stat(const char *path, struct stat *status)
{
    struct search found;
    struct stat real;
    int error = find(path, &found);

    if (error)
        return error;
    *status = (struct stat){
        .st_ino = inode(path),
        .st_mode = found.type | (found.type == S_IFDIR   ? 0555
                                 : found.type == S_IFLNK ? 0777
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

static long copy_text(const struct search *found, char *buffer, size_t size)
{
    size_t length = UTIL_MIN(size, strlen(found->text));

    memcpy(buffer, found->text, length);
    return (long)length;
}

long preload_tree_read(const char *path, char *buffer, size_t size)
{
    struct search found;
    int error = find(path, &found);

    return error ?: found.type == S_IFDIR ? -EISDIR : copy_text(&found, buffer, size);
}

long preload_tree_read_link(const char *path, char *buffer, size_t size)
{
    struct search found;
    int error = find(path, &found);

    return error ?: found.type == S_IFLNK && size ? copy_text(&found, buffer, size) : -EINVAL;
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
};

static void list_name(struct listing *listing, const char *name, mode_t type)
{
    char path[PRELOAD_TREE_PATH_SIZE];
    struct dirent entry = {.d_reclen = sizeof(entry), .d_type = IFTODT(type)};

    snprintf(path, sizeof(path), "%s", listing->path);
    step(path, name, strlen(name));
    entry.d_ino = inode(path);
    snprintf(entry.d_name, sizeof(entry.d_name), "%s", name);
    listing->error = listing->error ?: fill(listing->fd, &entry, sizeof(entry));
}

static void list_entry(const struct preload_tree_entry *entry, void *context)
{
    list_name(context, entry->name, entry->type);
}

static int list_folder(int fd, const char *path)
{
    struct listing listing = {.path = path, .fd = fd};

    folder_opened = true;
    list_name(&listing, ".", S_IFDIR);
    list_name(&listing, "..", S_IFDIR);
    preload_tree_list(path, NULL, list_entry, &listing);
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
    if (found.type == S_IFLNK && !(flags & O_PATH))
        return -ELOOP;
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
