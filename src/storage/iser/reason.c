#include "storage/iser/reason.h"

#include <stdio.h>
#include <string.h>

#include "common/util/text.h"

void iser_reason_format(char *out, size_t size, const char *format, va_list arguments)
{
    char raw[4 * ISER_REASON_MAX];

    vsnprintf(raw, sizeof(raw), format, arguments);
    util_text_printable(out, size, raw, strlen(raw));
}
