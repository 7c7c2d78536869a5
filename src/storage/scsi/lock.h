/* Locks on an image, which meet those of flock(1), of POSIX locks on the whole file, and of QEMU.
 */
#pragma once

#include <stdbool.h>

/*
 * Keeps out writers, and for `writes` also readers that forbid writers. The lock lasts as long as
 * the open file. Returns 0, or -EBUSY if another holds the image or if `path`, which may be NULL,
 * has stopped naming it. A file system without locks gives 0.
 */
int scsi_image_lock(int fd, const char *path, bool writes);

/* For an open file that another process shares. */
void scsi_image_unlock(int fd);
