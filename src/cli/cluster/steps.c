#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "cli/cluster/internal.h"
#include "common/util/log.h"
#include "common/util/sys.h"

struct cluster_text cluster_text(const char *format, ...)
{
    struct cluster_text result;
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(result.text, sizeof(result.text), format, arguments);
    va_end(arguments);
    return result;
}

/* AppArmor and containers may grant a user namespace, and then deny what is done inside it. */
void cluster_report(const char *step)
{
    bool denied = errno == EPERM || errno == EACCES || errno == ENOSPC || errno == ENOSYS;

    util_log("cannot %s: %s; %s", step,
             errno == ENOSPC ? "a limit in /proc/sys/user is reached" : strerror(errno),
             denied ? "a cluster needs user namespaces, which are denied or restricted here, so "
                      "give each program its own 'verbena run --address 127.0.0.N' instead"
                    : "no cluster was made");
}

int cluster_must(long result, const char *step)
{
    if (result >= 0)
        return (int)result;
    cluster_report(step);
    _exit(1);
}

int cluster_write(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    bool written = fd >= 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text);

    util_close(&fd);
    return written ? 0 : -1;
}
