/*
 * libfabric finds its connected endpoints by listing interfaces, and passes over loopback, which no
 * adapter can use. Our device can. Where that is all it has, libfabric sees an alias of lo too.
 */
#include <ifaddrs.h>
#include <pthread.h>

#include "common/host/host.h"
#include "device/preload/preload.h"
#include "device/verbs/accommodation.h"
#include "device/verbs/device.h"

/* The bounds of this library's code, from the linker. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

/* freeifaddrs frees a list as one block, and so leaves this last item alone. */
static struct {
    struct ifaddrs item;
    struct sockaddr_storage address, mask;
    char name[IF_NAMESIZE];
} alias = {.name = "lo:rdma"};

static void make_alias(void)
{
    const struct host_address *main = verbs_main_address(verbs_devices);
    const struct in6_addr *own = &main->address;
    struct in6_addr ones = *own;

    if (strcmp(main->interface, "lo") != 0)
        return;
    for (size_t i = util_address_is_ipv4(own) ? 12 : 0; i < sizeof(ones); i++)
        ones.s6_addr[i] = 0xff;
    util_socket_address(&alias.address, own, 0);
    util_socket_address(&alias.mask, &ones, 0);
    alias.item = (struct ifaddrs){
        .ifa_name = alias.name,
        .ifa_flags = IFF_UP | IFF_RUNNING,
        .ifa_addr = (struct sockaddr *)&alias.address,
        .ifa_netmask = (struct sockaddr *)&alias.mask,
    };
}

static bool is_ours(const char *code)
{
    return code >= __ehdr_start && code < __etext;
}

bool preload_code_is_libfabric(const char *code)
{
    /* We call getifaddrs ourselves, holding locks under which dladdr's must not be taken. */
    if (is_ours(code))
        return false;
    return preload_code_is_in(code, "libfabric") || preload_code_is_in(code, "libverbs-fi");
}

PRELOAD_EXPORT int getifaddrs(struct ifaddrs **list)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int result = PRELOAD_NEXT(getifaddrs)(list);

    if (result || !*list || !preload_started() ||
        !preload_code_is_libfabric(__builtin_return_address(0)))
        return result;
    /* Until it frees the list, it binds to each address to see which have a device. */
    util_probing = true;
    pthread_once(&once, make_alias);
    while (*list)
        list = &(*list)->ifa_next;
    if (alias.item.ifa_name) {
        *list = &alias.item;
        verbs_count_process_accommodation(VERBS_LOOPBACK_ALIAS);
    }
    return 0;
}

PRELOAD_EXPORT void freeifaddrs(struct ifaddrs *list)
{
    if (!is_ours(__builtin_return_address(0)))
        util_probing = false;
    PRELOAD_NEXT(freeifaddrs)(list);
}
