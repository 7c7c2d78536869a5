#include "common/host/mappings.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>

#include "common/util/lines.h"
#include "common/util/sys.h"

/* "START-END rwxp OFFSET MAJOR:MINOR INODE", and perhaps part of a name. */
static struct host_mapping parse(char *line)
{
    struct host_mapping mapping;

    mapping.start = strtoull(line, &line, 16);
    mapping.end = strtoull(line + 1, &line, 16);
    mapping.readable = line[1] == 'r';
    mapping.writable = line[2] == 'w';
    mapping.shared = line[4] == 's';
    mapping.offset = strtoull(line + 5, &line, 16);
    unsigned major = (unsigned)strtoul(line, &line, 16);
    unsigned minor = (unsigned)strtoul(line + 1, &line, 16);
    mapping.device = makedev(major, minor);
    mapping.inode = strtoull(line, NULL, 10);
    return mapping;
}

bool host_visit_mappings(uintptr_t from,
                         bool (*visit)(const struct host_mapping *mapping, void *context),
                         void *context)
{
    struct util_lines lines;

    if (util_lines_open(&lines, "/proc/self/maps"))
        return false;
    for (char *line; (line = util_lines_next(&lines));) {
        struct host_mapping mapping = parse(line);

        if (mapping.end > from && !visit(&mapping, context))
            break;
    }
    util_close(&lines.fd);
    return true;
}

bool host_mapping_name(const struct host_mapping *mapping, char *name, size_t size)
{
    char link[64];

    snprintf(link, sizeof(link), "/proc/self/map_files/%jx-%jx", (uintmax_t)mapping->start,
             (uintmax_t)mapping->end);
    long length = util_syscall(SYS_readlinkat, AT_FDCWD, (long)link, (long)name, (long)size, 0);
    if (length < 0 || (size_t)length == size)
        return false;
    name[length] = '\0';
    return true;
}
