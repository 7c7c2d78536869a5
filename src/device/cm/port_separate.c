/*
 * Ports in a space of RDMA's own, as the kernel has them on RoCE. An id holds the abstract name of
 * its space, number and reach, and then checks that no name with an overlapping reach is held.
 */
#include <fcntl.h>

#include "common/host/host.h"
#include "common/util/random.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/cm/internal.h"
#include "device/cm/port.h"

enum {
    PRIVILEGED_PORTS = 1024,
    FIRST_EPHEMERAL = 32768,
    EPHEMERAL_PORTS = 28232,
};

static bool is_ipv6_only(const struct cm_reach *reach)
{
    return reach->ipv6_only && IN6_IS_ADDR_UNSPECIFIED(&reach->address);
}

static struct util_unix_name name_of(const struct cm_port *port, const struct cm_reach *reach)
{
    return util_unix_name("verbena-port-%x-%s%s", port->id->space,
                          util_endpoint_text(&reach->address, port->number).text,
                          is_ipv6_only(reach) ? "-only" : "");
}

static bool same_reach(const struct cm_reach *a, const struct cm_reach *b)
{
    return util_address_equal(&a->address, &b->address) && is_ipv6_only(a) == is_ipv6_only(b);
}

/* The port of this process that has the name, which address reuse has let `port` share. */
static const struct cm_port *sibling_at(const struct cm_port *port, const struct cm_reach *reach)
{
    for (const struct cm_port *other = cm_ports_numbered(port->cm, port->number); other;
         other = other->next)
        if (cm_ports_meet(port, other) && same_reach(&other->reach, reach))
            return other;
    return NULL;
}

static bool is_in_the_way(const struct cm_port *port, struct cm_reach reach)
{
    if (same_reach(&reach, &port->reach) || !cm_reaches_overlap(&reach, &port->reach) ||
        (port->chosen && sibling_at(port, &reach)))
        return false;
    struct util_unix_name name = name_of(port, &reach);
    return util_unix_name_is_held(&name);
}

static bool overlaps_another(const struct cm_port *port)
{
    if (is_in_the_way(port, (struct cm_reach){in6addr_any, false}) ||
        is_in_the_way(port, (struct cm_reach){in6addr_any, true}) ||
        is_in_the_way(port, (struct cm_reach){cm_ipv4_wildcard(), false}))
        return true;
    for (unsigned i = 0; cm_is_wildcard(&port->reach.address) && i < HOST_MAX_ADDRESSES; i++) {
        const struct host_address *each = host_list_at(host_whole(), i);

        if (each && is_in_the_way(port, (struct cm_reach){each->address, false}))
            return true;
    }
    return false;
}

static int hold_name(struct cm_port *port)
{
    struct util_unix_name name = name_of(port, &port->reach);
    const struct cm_port *sibling = port->chosen ? sibling_at(port, &port->reach) : NULL;

    port->fd = sibling ? (int)util_syscall(SYS_fcntl, sibling->fd, F_DUPFD_CLOEXEC, 0, 0, 0)
                       : util_unix_bind(SOCK_SEQPACKET, &name);
    if (port->fd < 0)
        return port->fd;
    if (!overlaps_another(port))
        return 0;
    util_close(&port->fd);
    return -EADDRINUSE;
}

int cm_port_hold_separate(struct cm_port *port)
{
    unsigned start = util_random() % EPHEMERAL_PORTS;

    if (port->chosen && port->number < PRIVILEGED_PORTS && cm_port_try(port) == -EACCES)
        return -EACCES;
    if (port->chosen)
        return hold_name(port);
    for (unsigned i = 0; i < EPHEMERAL_PORTS; i++) {
        port->number = FIRST_EPHEMERAL + (start + i) % EPHEMERAL_PORTS;
        int error = hold_name(port);
        if (error != -EADDRINUSE)
            return error;
    }
    port->number = 0;
    return -EADDRINUSE;
}
