/* The text of failures and log lines, which may quote what a peer or a user wrote. */
#pragma once

#include <stdarg.h>

#include "common/util/base.h"

#define ISER_REASON_MAX 512

/* Like vsnprintf, but escapes what is not printable. An argument may lie in `out`. */
void iser_reason_format(char *out, size_t size, const char *format, va_list arguments)
    UTIL_PRINTF(3, 0);
