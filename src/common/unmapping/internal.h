#pragma once

#include "common/unmapping/unmapping.h"

/* For MADV_REMOVE, which punches a hole in whatever is mapped in the range. */
void unmapping_remove(struct unmapping *loss, uintptr_t address, size_t length);

/* It ignores the calls that cut no file. */
void unmapping_cutting_syscall(struct unmapping *loss, long number, const long word[6]);
