#include "device/cm/presence.h"

#include <inttypes.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/cm/kinds.h"

static struct util_unix_name name_of(const struct in6_addr *address, uint64_t key)
{
    return util_unix_name(
        "verbena-cm/%s/%" PRIx64,
        address && !cm_is_wildcard(address) ? util_address_text(address).text : "", key);
}

static int probe(const struct in6_addr *address, uint64_t key)
{
    struct util_unix_name name = name_of(address, key);

    return util_unix_connect(SOCK_STREAM, &name);
}

static bool on_probe(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    int fd = util_accept(watch->fd);

    /* With no descriptor to spare, the probe would stay, and look like a stall. */
    if (fd < 0 && fd != -EAGAIN)
        cm_presence_hide(UTIL_CONTAINER(watch, struct cm_presence, watch));
    util_close(&fd);
    return false;
}

void cm_presence_show(struct engine *engine, struct cm_presence *presence,
                      const struct in6_addr *address, uint64_t key)
{
    if (presence->watch.ready && presence->key == key)
        return;
    cm_presence_hide(presence);
    struct util_unix_name name = name_of(address, key);
    int fd = util_unix_bind(SOCK_STREAM, &name);
    if (fd < 0)
        return;
    *presence = (struct cm_presence){{.ready = on_probe, .fd = fd}, engine, key};
    if (util_syscall(SYS_listen, fd, 0, 0, 0, 0) ||
        engine_watch(presence->engine, &presence->watch, EPOLLIN))
        cm_presence_hide(presence);
}

void cm_presence_hide(struct cm_presence *presence)
{
    if (!presence->watch.ready)
        return;
    engine_unwatch(presence->engine, &presence->watch);
    util_close(&presence->watch.fd);
    *presence = (struct cm_presence){0};
}

bool cm_presence_is_stalled(const struct in6_addr *address, uint64_t key)
{
    if (!host_is_local(address))
        return false;
    int fd = probe(address, key);
    if (fd == -ECONNREFUSED)
        fd = probe(NULL, key);
    bool stalled = fd == -EAGAIN;
    util_close(&fd);
    return stalled;
}
