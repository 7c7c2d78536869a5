#include "common/util/log.h"

#include <stdio.h>
#include <string.h>

#include "common/util/sys.h"
#include "common/util/text.h"

enum {
    LINE_SIZE = 2048
};

bool util_explaining;
static int log_fd = STDERR_FILENO;

void util_log_to(int fd)
{
    log_fd = fd;
}

void util_vlog(const char *format, va_list arguments)
{
    char text[LINE_SIZE], line[LINE_SIZE] = "verbena: ";
    size_t length = strlen(line);
    int saved = errno;

    vsnprintf(text, sizeof(text), format, arguments);
    util_text_printable(line + length, sizeof(line) - length, text, strlen(text));
    length = strlen(line);
    line[length++] = '\n';
    util_write(log_fd, line, length);
    errno = saved;
}

void util_log(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    util_vlog(format, arguments);
    va_end(arguments);
}

int util_refuse(int error, const char *format, ...)
{
    if (util_explaining) {
        va_list arguments;

        va_start(arguments, format);
        util_vlog(format, arguments);
        va_end(arguments);
    }
    return -error;
}
