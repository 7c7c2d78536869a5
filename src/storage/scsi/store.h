/* Where a disk keeps its bytes. */
#pragma once

#include "common/util/base.h"

/*
 * Each returns 0 or a negative errno, and may be called from several threads at once. Ranges are
 * whole blocks inside the store. All but `read` may be NULL; without `write` the disk is read-only.
 */
struct scsi_store_ops {
    int (*read)(void *context, void *data, size_t length, uint64_t offset);
    int (*write)(void *context, const void *data, size_t length, uint64_t offset);
    /* Makes every finished write durable. */
    int (*flush)(void *context);
    /* Frees a range, which then reads as zeros. After -EOPNOTSUPP zeros are written instead. */
    int (*discard)(void *context, uint64_t length, uint64_t offset);
    /* Like `read`, but fails rather than wait. */
    int (*try_read)(void *context, void *data, size_t length, uint64_t offset);
    /* Whether the byte at `offset` is allocated, and where that stops being so. */
    int (*extent)(void *context, uint64_t offset, bool *allocated, uint64_t *end);
    void (*close)(void *context);
};

struct scsi_store {
    struct scsi_store_ops ops;
    void *context;
    uint64_t size;
    uint32_t block_size; /* a power of two, from 512 to 4096 */
};

/*
 * Opens and locks a regular file or a block device. A `block_size` of 0 takes the device's own, or
 * 512. Returns 0, or a negative errno with a phrase in *reason.
 */
int scsi_file_open(struct scsi_store *store, const char *path, bool read_only, uint32_t block_size,
                   const char **reason);
