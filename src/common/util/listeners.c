/* Finds abstract Unix sockets by the start of their names. */
#include "common/util/listeners.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int util_unix_listeners(const char *prefix, struct util_unix_name **names)
{
    FILE *sockets = fopen("/proc/net/unix", "re");
    char line[512];
    int count = 0;

    *names = NULL;
    if (!sockets)
        return -errno;
    while (count >= 0 && fgets(line, sizeof(line), sockets)) {
        char *name = strstr(line, " @");

        /* Connections bear their listener's name, but not its flag. */
        if (!name || strncmp(name + 2, prefix, strlen(prefix)) != 0 || !strstr(line, " 00010000 "))
            continue;
        name[strcspn(name, "\n")] = '\0';
        struct util_unix_name *more =
            count & (count - 1) ? *names
                                : reallocarray(*names, 2 * (size_t)count + 1, sizeof(*more));

        if (more)
            more[count] = util_unix_name("%s", name + 2);
        else
            free(*names);
        *names = more;
        count = more ? count + 1 : -ENOMEM;
    }
    fclose(sockets);
    return count;
}
