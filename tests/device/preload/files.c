/* Reaches the device's files in the ways that only C programs do. */
#undef NDEBUG
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/verbena0"
#define PORT DEVICE "/ports/1"

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static void list_by_library(void)
{
    struct dirent **names;
    glob_t found;

    assert(scandir(PORT "/gid_attrs", &names, is_visible, alphasort) == 2);
    assert(!strcmp(names[0]->d_name, "ndevs") && !strcmp(names[1]->d_name, "types"));
    assert(names[0]->d_type == DT_DIR);
    free(names[0]), free(names[1]), free(names);
    assert(!glob("/sys/class/infiniband/*/ports/*/st*", 0, NULL, &found));
    assert(found.gl_pathc == 1 && !strcmp(found.gl_pathv[0], PORT "/state"));
    globfree(&found);
}

static void list_twice(void)
{
    DIR *folder = opendir("/dev/infiniband/");
    struct stat status;

    for (int pass = 0; pass < 2; pass++, rewinddir(folder)) {
        int nodes = 0;

        errno = 0;
        for (struct dirent *entry; (entry = readdir(folder));) {
            assert(!fstatat(dirfd(folder), entry->d_name, &status, 0));
            nodes += S_ISCHR(status.st_mode);
        }
        assert(nodes == 2 && errno == 0);
    }
    assert(!closedir(folder));
}

static void read_below_a_descriptor(void)
{
    char text[32] = "";
    int folder = open(PORT "/gids", O_RDONLY | O_DIRECTORY);
    int file = openat(folder, "../link_layer", O_RDONLY);
    FILE *stream = fopen("//sys/class/./infiniband/verbena0/ports/1/gid_attrs/types/3", "r");

    assert(read(file, text, sizeof(text)) == 9 && !strcmp(text, "Ethernet\n"));
    assert(fgets(text, sizeof(text), stream) && !strcmp(text, "RoCE v2\n"));
    assert(!close(file) && !close(folder) && !fclose(stream));
}

static void follow_links(void)
{
    char text[PATH_MAX] = "", path[PATH_MAX];
    struct stat link, target;
    int class = open("/sys/class/infiniband", O_RDONLY | O_DIRECTORY);
    int handle = open(DEVICE, O_PATH | O_NOFOLLOW);
    ssize_t length = readlink(DEVICE, text, sizeof(text));

    assert(!strcmp(text, "../../devices/pci7662:10/7662:10:00.0/7662:11:00.0/infiniband/verbena0"));
    assert(readlinkat(class, "verbena0", path, 5) == 5 && !memcmp(path, "../..", 5));
    assert(readlinkat(handle, "", path, sizeof(path)) == length);
    assert(!lstat(DEVICE, &link) && S_ISLNK(link.st_mode) && link.st_size == length);
    assert(!fstatat(class, "verbena0/device", &link, AT_SYMLINK_NOFOLLOW) && S_ISLNK(link.st_mode));
    assert(!lstat(DEVICE "/", &link) && !stat(DEVICE, &target) && link.st_ino == target.st_ino);
    assert(open(DEVICE, O_RDONLY | O_NOFOLLOW) == -1 && errno == ELOOP);
    assert(readlink(PORT, path, sizeof(path)) == -1 && errno == EINVAL);
    assert(realpath(DEVICE "/device/../../..", path) && !strcmp(path, "/sys/devices"));
    assert(!realpath(DEVICE "/absent/..", path) && errno == ENOENT);
    assert(!close(class) && !close(handle));
}

static void scan_and_reopen(void)
{
    struct dirent64 **names;
    char text[32];
    int folder = open(DEVICE, O_RDONLY | O_DIRECTORY);
    FILE *stream = fopen("/dev/null", "r");

    assert(scandirat64(folder, "device/infiniband_verbs", &names, NULL, alphasort64) == 3);
    assert(!strcmp(names[2]->d_name, "uverbs0"));
    free(names[0]), free(names[1]), free(names[2]), free(names);
    assert(freopen(DEVICE "/device/numa_node", "r", stream) == stream);
    assert(fgets(text, sizeof(text), stream) && !strcmp(text, "-1\n"));
    assert(!freopen64(DEVICE "/absent", "r", stream) && errno == ENOENT);
    assert(!close(folder));
}

static void enter_from_real_folders(void)
{
    struct dirent **names;
    int here = open(".", O_PATH), class = open("/sys/class", O_RDONLY | O_DIRECTORY);

    assert(scandirat(class, "infiniband", &names, NULL, alphasort) == 3);
    assert(!strcmp(names[2]->d_name, "verbena0"));
    free(names[0]), free(names[1]), free(names[2]), free(names);
    assert(!faccessat(class, "../class/misc/rdma_cm/abi_version", R_OK, 0));
    assert(!chdir("/") && !access("dev/infiniband/uverbs0", W_OK));
    assert(!chdir("/proc") && access("infiniband", F_OK) == -1 && errno == ENOENT);
    assert(!fchdir(here) && !close(here) && !close(class));
}

static unsigned met[FTW_SLN + 1], states;

static int meet(const char *path, const struct stat *status, int type, struct FTW *where)
{
    met[type]++;
    states += !strcmp(path + where->base, "state") && S_ISREG(status->st_mode);
    return strcmp(path + where->base, "gid_attrs") ? FTW_CONTINUE : FTW_SKIP_SUBTREE;
}

static void walk(void)
{
    assert(!nftw("/sys/class/infiniband", meet, 8, FTW_PHYS));
    assert(met[FTW_D] == 1 && met[FTW_SL] == 1 && !states);
    /* The links lead in a circle, and yet each folder comes once. */
    assert(!nftw("/sys/class/infiniband/", meet, 8, FTW_ACTIONRETVAL));
    assert(states == 1 && !met[FTW_NS] && !met[FTW_DP]);
    assert(nftw(PORT, meet, 8, FTW_DEPTH) == FTW_SKIP_SUBTREE && met[FTW_DP] == 4);
    assert(nftw(PORT "/absent", meet, 8, 0) == -1 && errno == ENOENT);
}

static void be_refused(void)
{
    const char *volatile nothing = NULL;
    struct statx status;

    assert(open(PORT "/state", O_WRONLY) == -1 && errno == EACCES);
    assert(open(PORT "/gids/999", O_RDONLY) == -1 && errno == ENOENT);
    assert(open(PORT "/state/x", O_RDONLY) == -1 && errno == ENOTDIR);
    assert(!opendir(PORT "/state") && errno == ENOTDIR);
    assert(access(PORT "/state", W_OK) == -1 && errno == EACCES);
    assert(access("/sys/class/infiniband/mlx5_0", F_OK) == -1 && errno == ENOENT);
    /* Rust's library asks in this way whether the kernel has statx. */
    assert(statx(0, nothing, 0, STATX_ALL, &status) == -1 && errno == EFAULT);
}

/* libc has older versions of both, which would fail here. */
static void reach_other_files(void)
{
    char *root = realpath("/proc/..", NULL);
    glob_t found;

    assert(root && !strcmp(root, "/"));
    free(root);
    assert(!symlink("absent", "dangling"));
    assert(!glob("dangling", 0, NULL, &found));
    globfree(&found);
}

int main(void)
{
    struct stat node;

    /* What UCX demands of a device. */
    assert(!stat("/dev/infiniband/uverbs0", &node) && S_ISCHR(node.st_mode));
    assert(!access("/dev/infiniband/uverbs0", R_OK | W_OK));
    list_by_library();
    list_twice();
    read_below_a_descriptor();
    follow_links();
    scan_and_reopen();
    enter_from_real_folders();
    walk();
    be_refused();
    reach_other_files();
    return 0;
}
