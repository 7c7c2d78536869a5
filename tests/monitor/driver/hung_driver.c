/* Preloaded, it makes a read of any file below $HUNG_FOLDER block while the file "hung" exists. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LONGEST_HANG 30000 /* hundredths of a second */

__attribute__((visibility("default"))) ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset)
{
    char link[32], path[PATH_MAX] = "";
    const char *folder = getenv("HUNG_FOLDER");

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    if (folder && readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, folder))
        for (int i = 0; i < LONGEST_HANG && !access("hung", F_OK); i++)
            usleep(10000);
    return syscall(SYS_pread64, fd, buf, nbytes, offset);
}
