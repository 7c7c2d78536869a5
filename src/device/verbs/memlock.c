/*
 * Locked memory. The device pins nothing, but under a profile it keeps the kernel's account
 * (ib_umem_get): whole pages, counted once for each object, for all devices of the process.
 */
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/sys.h"
#include "device/verbs/internal.h"

/* The inode of the first user namespace: PROC_USER_INIT_INO in Linux. */
#define INITIAL_USER_NAMESPACE 0xeffffffdU

/* A capability within another user namespace, as in a rootless container, does not count. */
static bool has_ipc_lock(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    struct stat namespace;

    if (util_syscall(SYS_capget, (long)&header, (long)sets, 0, 0, 0) ||
        !(sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)))
        return false;
    return stat("/proc/self/ns/user", &namespace) || namespace.st_ino == INITIAL_USER_NAMESPACE;
}

uint64_t verbs_bytes_to_lock(const struct verbs_device *device, uintptr_t start, uint64_t length)
{
    uint64_t page = (uint64_t)getpagesize();

    return device->profile && length ? (start % page + length + page - 1) / page * page : 0;
}

int verbs_check_memlock(const struct verbs_device *device, const char *verb, uint64_t bytes,
                        uint64_t released)
{
    struct rlimit limit;
    uint64_t locked = 0;

    if (!bytes || getrlimit(RLIMIT_MEMLOCK, &limit))
        return 0;
    for (const struct verbs_device *each = verbs_devices; each; each = each->next)
        locked += each->locked_bytes;
    locked -= released;
    if (locked + bytes <= limit.rlim_cur || has_ipc_lock())
        return 0;
    return util_refuse(limit.rlim_cur ? ENOMEM : EPERM,
                       "%s: %s would lock %" PRIu64 " KiB on top of %" PRIu64
                       " KiB, and ulimit -l is %" PRIu64 " KiB; raise it, or grant CAP_IPC_LOCK",
                       verb, verbs_adapter(device).text, bytes / 1024, locked / 1024,
                       (uint64_t)limit.rlim_cur / 1024);
}

void verbs_set_locked(struct verbs_object *object, uint64_t bytes)
{
    object->device->locked_bytes += bytes - object->locked_bytes;
    object->locked_bytes = bytes;
}
