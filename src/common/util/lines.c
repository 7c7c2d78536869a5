#include "common/util/lines.h"

#include <fcntl.h>

#include "common/util/sys.h"

int util_lines_open(struct util_lines *lines, const char *path)
{
    lines->fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC, 0, 0);
    lines->at = lines->end = 0;
    return UTIL_MIN(lines->fd, 0);
}

char *util_lines_next(struct util_lines *lines)
{
    for (size_t used = 0;;) {
        if (lines->at == lines->end) {
            long count = util_read(lines->fd, lines->block, sizeof(lines->block));

            if (count <= 0)
                return NULL;
            lines->at = 0;
            lines->end = (size_t)count;
        }
        char next = lines->block[lines->at++];

        if (next == '\n') {
            lines->line[used] = '\0';
            return lines->line;
        }
        if (used < sizeof(lines->line) - 1)
            lines->line[used++] = next;
    }
}
