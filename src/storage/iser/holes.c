#include "storage/iser/holes.h"

#include <errno.h>
#include <unistd.h>

#include "storage/iser/initiator/session.h"

int iser_lun_span(struct verbena_iser_session *session, uint32_t lun,
                  const struct verbena_iser_lun_info *info, uint64_t offset, struct iser_span *out)
{
    uint64_t lba = offset / info->block_size, blocks = UINT64_MAX;
    int error = 0;

    out->hole = false;
    if (info->unmapped_reads_zeros)
        error = iser_lba_status(session, lun, lba, &out->hole, &blocks);
    out->end = offset + UTIL_MIN(blocks, info->size / info->block_size - lba) * info->block_size;
    return error;
}

struct iser_span iser_file_span(int fd, uint64_t offset)
{
    off_t start = (off_t)offset, next = lseek(fd, start, SEEK_DATA);

    if (next < 0 && errno == ENXIO)
        next = lseek(fd, 0, SEEK_END);
    if (next > start)
        return (struct iser_span){(uint64_t)next, true};
    if (next == start)
        next = lseek(fd, start, SEEK_HOLE);
    return (struct iser_span){next > start ? (uint64_t)next : UINT64_MAX, false};
}
