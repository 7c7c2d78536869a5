/*
 * The CRC over the bulk of a payload, with the copy of it in the same pass. A sum is in the form
 * that verbena_icrc_extend and verbena_crc32c use. No function needs a lock.
 */
#pragma once

#include "common/util/base.h"

enum crc_kind {
    CRC_32,  /* RoCE's ICRC */
    CRC_32C, /* MPA's */
};

enum {
    CRC_BLOCK = 128
};

/*
 * Extends `sum` over `length` bytes, a multiple of CRC_BLOCK and not 0. Unless `to` is NULL it also
 * copies them there, and the sum is that of the copy even if `from` is changing.
 */
uint32_t crc_blocks(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length);

/* The way that crc_blocks takes on some of the CPUs for which crc_can_fold holds. */
bool crc_can_fold(void);
uint32_t crc_fold(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length);

/* crc_blocks for any length. */
uint32_t crc_extend(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length);

/* What it does to a sum if the last four bytes that went into it are XORed with `change`. */
uint32_t crc_of_change(enum crc_kind kind, const uint8_t change[4]);
