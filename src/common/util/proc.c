#include "common/util/proc.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/sys.h"
#include "common/util/text.h"

bool util_read_file(char *text, size_t size, const char *format, ...)
{
    char path[256];

    UTIL_FORMAT(path, format);
    int fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC, 0, 0);
    long length = util_read(fd, text, size - 1);

    util_close(&fd);
    if (length > 0 && text[length - 1] == '\n')
        length--;
    text[UTIL_MAX(length, 0)] = '\0';
    return length > 0;
}

char util_process_state(pid_t pid, pid_t *parent)
{
    char text[128];

    if (pid)
        util_read_file(text, sizeof(text), "/proc/%d/stat", pid);
    else
        util_read_file(text, sizeof(text), "/proc/self/stat");
    const char *end_of_name = strrchr(text, ')');

    if (!end_of_name || strlen(end_of_name) < sizeof(") S"))
        return 0;
    if (parent)
        *parent = (pid_t)strtol(end_of_name + strlen(") S"), NULL, 10);
    return end_of_name[2];
}

pid_t util_process_of_thread(pid_t thread)
{
    static const char field[] = "\nTgid:";
    char text[256];

    util_read_file(text, sizeof(text), "/proc/%d/status", thread);
    const char *line = strstr(text, field);

    return line ? (pid_t)strtol(line + strlen(field), NULL, 10) : 0;
}
