/* The ICRC over the bulk of a payload, with the copy of it in the same pass. */
#pragma once

#include "util/base.h"

enum {
    ICRC_BLOCK = 128
};

/*
 * verbena_icrc_extend over `length` bytes, a multiple of ICRC_BLOCK and not 0. Unless `to` is NULL
 * it also copies them there, and the sum is that of the copy even if `from` is changing. It needs
 * the device lock.
 */
uint32_t roce_icrc_blocks(uint32_t icrc, void *to, const void *from, size_t length);
