#include "storage/scsi/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "common/util/replace.h"

/*
 * QEMU takes a shared OFD lock on byte 100 + N while it uses permission N, and on byte 200 + N
 * while it denies that to others. Then it tests the opposite bytes for other holders.
 */
enum {
    USES = 100,
    DENIES = 200,
    WRITE = 1,
    RESIZE = 3
};

static bool take(int fd, short type, off_t byte)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};

    return !fcntl(fd, F_OFD_SETLK, &lock) || (errno != EAGAIN && errno != EACCES);
}

static bool is_free(int fd, off_t byte)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};

    return fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK;
}

static bool claim(int fd, bool writes, off_t permission)
{
    if (writes)
        return take(fd, F_WRLCK, USES + permission) && take(fd, F_WRLCK, DENIES + permission);
    return take(fd, F_RDLCK, DENIES + permission) && is_free(fd, USES + permission);
}

int scsi_image_lock(int fd, const char *path, bool writes)
{
    if (flock(fd, (writes ? LOCK_EX : LOCK_SH) | LOCK_NB) && errno == EWOULDBLOCK)
        return -EBUSY;
    /* A copy may have replaced the file between our open and our lock. */
    return claim(fd, writes, WRITE) && claim(fd, writes, RESIZE) &&
                   (!path || util_file_is_at(fd, path))
               ? 0
               : -EBUSY;
}

void scsi_image_unlock(int fd)
{
    flock(fd, LOCK_UN);
    fcntl(fd, F_OFD_SETLK,
          &(struct flock){.l_type = F_UNLCK, .l_start = USES, .l_len = DENIES + RESIZE + 1 - USES});
}
