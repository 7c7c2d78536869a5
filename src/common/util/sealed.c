#include "common/util/sealed.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/util/sys.h"

#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static void *map(int fd, size_t size, int protection)
{
    void *memory = mmap(NULL, size, protection, MAP_SHARED, fd, 0);

    return memory == MAP_FAILED ? NULL : memory;
}

int util_sealed_file(const char *name, size_t size)
{
    struct rlimit limit;

    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size)
        return -EFBIG;
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    int error = fd < 0 || ftruncate(fd, (off_t)size)
                    ? -errno
                    : (int)util_syscall(SYS_fcntl, fd, F_ADD_SEALS, SEALS, 0, 0);

    if (error)
        util_close(&fd);
    return error ?: fd;
}

void *util_sealed_create(const char *name, size_t size, int *fd)
{
    *fd = util_sealed_file(name, size);
    void *memory = *fd < 0 ? NULL : map(*fd, size, PROT_READ | PROT_WRITE);

    if (*fd < 0)
        errno = -*fd;
    if (!memory)
        util_close(fd);
    return memory;
}

void *util_sealed_map(int fd, size_t size, int protection)
{
    long seals = util_syscall(SYS_fcntl, fd, F_GET_SEALS, 0, 0, 0);

    if (seals < 0 || (seals & SEALS) != SEALS || lseek(fd, 0, SEEK_END) != (off_t)size)
        return NULL;
    return map(fd, size, protection);
}
