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

void *util_sealed_create(const char *name, size_t size, int *fd)
{
    struct rlimit limit;
    void *memory = NULL;

    *fd = -1;
    /* Growing the file past the limit would kill the program with SIGXFSZ. */
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size) {
        errno = EFBIG;
        return NULL;
    }
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && !ftruncate(*fd, (off_t)size) &&
        !util_syscall(SYS_fcntl, *fd, F_ADD_SEALS, SEALS, 0, 0))
        memory = map(*fd, size, PROT_READ | PROT_WRITE);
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
