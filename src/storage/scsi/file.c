/* A regular file or a block device as a store, through the page cache. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "storage/scsi/lock.h"
#include "storage/scsi/store.h"

struct file {
    int fd;
    bool in_memory;
    pthread_mutex_t flushing;
    int flush_error;
};

static int file_read(void *context, void *data, size_t length, uint64_t offset)
{
    const struct file *file = context;

    for (size_t done = 0; done < length;) {
        ssize_t count = pread(file->fd, (char *)data + done, length - done, (off_t)(offset + done));

        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return -EIO; /* somebody truncated the image */
        else if (errno != EINTR)
            return -errno;
    }
    return 0;
}

static int file_try_read(void *context, void *data, size_t length, uint64_t offset)
{
    const struct file *file = context;
    struct iovec piece = {data, length};

    if (file->in_memory)
        return file_read(context, data, length, offset);
    return preadv2(file->fd, &piece, 1, (off_t)offset, RWF_NOWAIT) == (ssize_t)length ? 0 : -EAGAIN;
}

static int file_write(void *context, const void *data, size_t length, uint64_t offset)
{
    const struct file *file = context;

    for (size_t done = 0; done < length;) {
        ssize_t count =
            pwrite(file->fd, (const char *)data + done, length - done, (off_t)(offset + done));

        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return -ENOSPC;
        else if (errno != EINTR)
            return -errno;
    }
    return 0;
}

/*
 * Linux reports a failed writeback to one caller, once, and drops the pages. A later flush would
 * then report success for data that is gone, so flushes are serialized and the first error stays.
 */
static int file_flush(void *context)
{
    struct file *file = context;

    pthread_mutex_lock(&file->flushing);
    if (fdatasync(file->fd) && !file->flush_error)
        file->flush_error = -errno;
    int error = file->flush_error;
    pthread_mutex_unlock(&file->flushing);
    return error;
}

static int file_discard(void *context, uint64_t length, uint64_t offset)
{
    const struct file *file = context;

    if (!fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                   (off_t)length))
        return 0;
    /* A device refuses a range that is not made of its own sectors. */
    return errno == EINVAL ? -EOPNOTSUPP : -errno;
}

static int file_extent(void *context, uint64_t offset, bool *allocated, uint64_t *end)
{
    const struct file *file = context;
    off_t next = lseek(file->fd, (off_t)offset, SEEK_HOLE);

    if (next < 0)
        return -errno;
    *allocated = (uint64_t)next > offset;
    if (!*allocated) {
        next = lseek(file->fd, (off_t)offset, SEEK_DATA);
        if (next < 0 && errno != ENXIO)
            return -errno;
    }
    *end = next < 0 ? UINT64_MAX : (uint64_t)next;
    return 0;
}

static void file_close(void *context)
{
    struct file *file = context;

    close(file->fd);
    pthread_mutex_destroy(&file->flushing);
    free(file);
}

static int refuse(int error, const char *phrase, const char **reason)
{
    *reason = phrase ? phrase : strerror(error);
    return -error;
}

static int measure(struct scsi_store *store, struct file *file, const char **reason)
{
    struct stat status;
    struct statfs system;
    int sector = 512;

    if (fstat(file->fd, &status) || fstatfs(file->fd, &system))
        return refuse(errno, NULL, reason);
    if (S_ISREG(status.st_mode)) {
        store->size = (uint64_t)status.st_size;
        store->ops.extent = file_extent;
        file->in_memory = system.f_type == TMPFS_MAGIC;
    } else if (!S_ISBLK(status.st_mode)) {
        return refuse(EINVAL, "it is neither a regular file nor a block device", reason);
    } else if (ioctl(file->fd, BLKGETSIZE64, &store->size) || ioctl(file->fd, BLKSSZGET, &sector)) {
        return refuse(errno, NULL, reason);
    }
    if (!store->block_size)
        store->block_size = (uint32_t)sector;
    return 0;
}

int scsi_file_open(struct scsi_store *store, const char *path, bool read_only, uint32_t block_size,
                   const char **reason)
{
    /* O_EXCL keeps us off a mounted device, and O_NONBLOCK from waiting at a FIFO. */
    int fd = open(path, (read_only ? O_RDONLY : O_RDWR | O_EXCL) | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return refuse(errno, errno == EBUSY ? "it is mounted or otherwise in use" : NULL, reason);
    struct file *file = malloc(sizeof(*file));
    if (!file) {
        close(fd);
        return refuse(ENOMEM, NULL, reason);
    }
    *file = (struct file){.fd = fd, .flushing = PTHREAD_MUTEX_INITIALIZER};
    *store = (struct scsi_store){
        .ops = {.read = file_read, .try_read = file_try_read, .close = file_close},
        .context = file,
        .block_size = block_size,
    };
    if (!read_only) {
        store->ops.write = file_write;
        store->ops.flush = file_flush;
        store->ops.discard = file_discard;
    }
    int error = measure(store, file, reason);
    if (!error && fcntl(fd, F_SETFL, 0))
        error = refuse(errno, NULL, reason);
    if (!error && scsi_image_lock(fd, path, !read_only))
        error = refuse(EBUSY,
                       "it is locked, because it is being served already, copied, or used by a "
                       "program such as QEMU",
                       reason);
    if (error)
        file_close(file);
    return error;
}
