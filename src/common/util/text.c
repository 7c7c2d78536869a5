#include "common/util/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The length of the printable UTF-8 character at `text`, or 0. It does not depend on the locale. */
static size_t printable_length(const uint8_t *text, size_t length)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};

    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    size_t size = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    if (text[0] < 0xc0 || text[0] > 0xf4 || size > length)
        return 0;
    uint32_t code = text[0] & (0x7f >> size);
    for (size_t i = 1; i < size; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[size] && code <= 0x10ffff && !surrogate ? size : 0;
}

char *util_text_printable(char *out, size_t size, const char *text, size_t length)
{
    size_t used = 0;

    for (size_t i = 0; i < length;) {
        size_t whole = printable_length((const uint8_t *)text + i, length - i);
        size_t needed = whole ? whole : 4;

        if (used + needed >= size)
            break;
        if (whole)
            memcpy(out + used, text + i, whole);
        else
            snprintf(out + used, size - used, "\\x%02x", (uint8_t)text[i]);
        used += needed;
        i += whole ? whole : 1;
    }
    out[used] = '\0';
    return out;
}

bool util_text_number(const char *text, uint64_t limit, uint64_t *value)
{
    char *end;

    text += strspn(text, " \t");
    if (!isdigit((unsigned char)text[0]))
        return false;
    errno = 0;
    *value = strtoull(text, &end, text[0] == '0' && (text[1] | 0x20) == 'x' ? 16 : 10);
    return !errno && !end[strspn(end, " \t\r\n")] && *value <= limit;
}

bool util_is_text(const void *start, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)start)[i] < '\t')
            return false;
    return true;
}
