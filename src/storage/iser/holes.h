/* Where a LUN or a file has holes, for a caller that goes through it in order. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <verbena/iser.h>

/* From the last offset that was looked up until `end`, all is a hole, or all counts as data. */
struct iser_span {
    uint64_t end;
    bool hole;
};

/* A LUN has holes only if it promises that they read as zeros. Returns 0 or a negative errno. */
int iser_lun_span(struct verbena_iser_session *session, uint32_t lun,
                  const struct verbena_iser_lun_info *info, uint64_t offset, struct iser_span *out);

/* Moves the file's position. */
struct iser_span iser_file_span(int fd, uint64_t offset);
