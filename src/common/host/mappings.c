#include "common/host/mappings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/sysmacros.h>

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
    char block[1024], line[128] = "";
    size_t used = 0;
    bool more = true;
    int fd = (int)util_syscall(SYS_openat, AT_FDCWD, (long)"/proc/self/maps", O_CLOEXEC, 0, 0);

    if (fd < 0)
        return false;
    for (long count; more && (count = util_read(fd, block, sizeof(block))) > 0;)
        for (long i = 0; more && i < count; i++) {
            if (block[i] != '\n') {
                if (used < sizeof(line) - 1)
                    line[used++] = block[i];
                continue;
            }
            line[used] = '\0';
            used = 0;
            struct host_mapping mapping = parse(line);
            more = mapping.end <= from || visit(&mapping, context);
        }
    util_close(&fd);
    return true;
}
