/*
 * Keeps the program's libraries from the kernel's RDMA netlink. librdmacm asks it for the number of
 * the rdma_cm device; a stock kernel loads its RDMA modules to answer, and librdmacm then refuses
 * our node, whose number differs. Without an answer it goes by sysfs, which is ours.
 */
#include <linux/netlink.h>
#include <sys/socket.h>

#include "device/preload/preload.h"
#include "device/verbs/accommodation.h"

/*
 * `rdma` and Verbena's monitor mean the kernel's devices, and both ask through libmnl. rdma-core's
 * libnl cannot be named instead: it may be linked in, renamed, or behind another wrapper.
 */
PRELOAD_EXPORT int socket(int domain, int type, int protocol)
{
    if (UTIL_UNLIKELY(domain == AF_NETLINK && protocol == NETLINK_RDMA) &&
        !preload_code_is_in(__builtin_return_address(0), "libmnl")) {
        if (preload_started())
            verbs_count_process_accommodation(VERBS_RDMA_NETLINK);
        return (int)preload_minus_one(-EPROTONOSUPPORT);
    }
    return PRELOAD_NEXT(socket)(domain, type, protocol);
}
