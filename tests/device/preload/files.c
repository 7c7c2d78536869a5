/* Reaches the device's files in the ways that only C programs do. */
#undef NDEBUG
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PORT "/sys/class/infiniband/verbena0/ports/1"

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
    be_refused();
    reach_other_files();
    return 0;
}
