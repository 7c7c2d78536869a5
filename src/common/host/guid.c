/* The node GUID: a hash of which boot of which machine, and which network namespace, this is. */
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "common/host/internal.h"
#include "common/util/hash.h"
#include "common/util/sys.h"

static uint64_t derive(void)
{
    char boot[64];
    struct stat namespace;
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    long length = util_read(fd, boot, sizeof(boot));
    uint64_t hash = util_hash(UTIL_HASH_START, boot, length > 0 ? (size_t)length : 0);

    util_close(&fd);
    if (length > 0 && stat("/proc/self/ns/net", &namespace) == 0)
        hash = util_hash(hash, &namespace.st_ino, sizeof(namespace.st_ino));
    else
        hash = util_hash(hash, &host_gid(0)->address, sizeof(struct in6_addr));
    /* The first byte marks an EUI-64 that is locally administered. */
    return UINT64_C(0x02) << 56 | (hash ^ hash >> 56) << 8 >> 8;
}

uint64_t host_guid(void)
{
    static _Atomic uint64_t guid;

    if (!guid) {
        struct host_caller caller = host_enter();

        guid = derive();
        host_leave(caller);
    }
    return guid;
}
