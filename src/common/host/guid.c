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
        hash = util_hash(hash, &host_list_main(host_whole())->address, sizeof(struct in6_addr));
    return hash;
}

uint64_t host_guid(struct host_list *list)
{
    static _Atomic uint64_t of_host;

    if (!of_host) {
        struct host_caller caller = host_enter();

        of_host = derive();
        host_leave(caller);
    }
    const struct in6_addr *mark = host_list_mark(list);
    uint64_t hash = mark ? util_hash(of_host, mark, sizeof(*mark)) : of_host;

    /* The first byte marks an EUI-64 that is locally administered. */
    return UINT64_C(0x02) << 56 | (hash ^ hash >> 56) << 8 >> 8;
}
