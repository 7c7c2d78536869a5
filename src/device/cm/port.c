/* The ports that this process holds, and the rules between its own ids. */
#include "device/cm/port.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "common/util/table.h"
#include "device/cm/internal.h"

bool cm_port_may_be_held(const struct cm *cm, uint16_t number)
{
    return atomic_load(&cm->held_ports[number / 8]) >> number % 8 & 1;
}

struct cm_port *cm_ports_numbered(const struct cm *cm, uint16_t number)
{
    return util_table_get(&cm->ports, number);
}

bool cm_reaches_overlap(const struct cm_reach *a, const struct cm_reach *b)
{
    return util_address_covers(&a->address, a->ipv6_only, &b->address) ||
           util_address_covers(&b->address, b->ipv6_only, &a->address);
}

bool cm_ports_meet(const struct cm_port *port, const struct cm_port *other)
{
    bool same_space =
        port->cm->separate_ports ? port->id->space == other->id->space : port->type == other->type;

    return port != other && same_space && cm_reaches_overlap(&port->reach, &other->reach);
}

/* An id of this process that keeps `port` from being held, or NULL. */
static const struct cm_id *rival_of(const struct cm_port *port, bool may_share)
{
    for (const struct cm_port *other = cm_ports_numbered(port->cm, port->number); other;
         other = other->next)
        if (cm_ports_meet(port, other) &&
            !(may_share && other->id->reuse_address && other->id->state != CM_LISTENING))
            return other->id;
    return NULL;
}

/* Under --address a wildcard stands for that address; one that excludes it gets only loopback. */
static struct cm_reach reach_of(const struct cm_id *id, const struct in6_addr *address)
{
    struct cm_reach reach = {*address, id->ipv6_only};
    const struct in6_addr *confined = host_confined();

    if (confined && cm_is_wildcard(address))
        reach.address = util_address_covers(address, id->ipv6_only, confined)
                            ? *confined
                            : cm_loopback_like(address);
    return reach;
}

static int refuse(const struct cm_port *port, const char *call, int error)
{
    const struct cm_id *id = port->id;
    struct util_endpoint_text where = util_endpoint_text(&port->reach.address, port->number);
    const char *protocol = port->type == SOCK_STREAM ? "TCP" : "UDP";

    if (error == EADDRINUSE && !port->number)
        return cm_refuse(id, EADDRNOTAVAIL, "%s: the host has no ephemeral port left", call);
    if (error == EADDRINUSE && port->cm->separate_ports)
        return cm_refuse(id, error, "%s: an id of another process holds %s", call, where.text);
    if (error == EADDRINUSE)
        return cm_refuse(
            id, error, "%s: a socket or another process's id holds %s port %s%s", call, protocol,
            where.text,
            id->cm->handshake->over_tcp ? "" : "; --port-space separate ignores sockets' ports");
    if (error == EACCES)
        return cm_refuse(id, error, "%s: port %u needs privilege on this host", call, port->number);
    return cm_refuse(id, error, "%s: cannot hold %s: %s", call, where.text, strerror(error));
}

static int acquire(struct cm_port *port, const char *call)
{
    const struct cm_id *rival = rival_of(port, port->id->reuse_address);

    if (rival)
        return cm_refuse(port->id, EADDRINUSE, "%s: id %u of this process holds port %u", call,
                         rival->handle, port->number);
    int error = port->cm->separate_ports ? cm_port_hold_separate(port) : cm_port_hold_unified(port);
    if (error)
        return refuse(port, call, -error);
    port->next = cm_ports_numbered(port->cm, port->number);
    if (util_table_put(&port->cm->ports, port->number, port))
        return -ENOMEM;
    atomic_fetch_or(&port->cm->held_ports[port->number / 8], 1 << port->number % 8);
    return 0;
}

int cm_port_hold(struct cm_id *id, const char *call, const struct cm_endpoint *local)
{
    struct cm_port *port = malloc(sizeof(*port));

    if (!port)
        return -ENOMEM;
    if (!id->has_ipv6_only)
        id->ipv6_only = IN6_IS_ADDR_UNSPECIFIED(&local->address) && cm_port_default_ipv6_only();
    *port = (struct cm_port){
        .cm = id->cm,
        .id = id,
        .reach = reach_of(id, &local->address),
        .number = local->port,
        .type = cm_is_datagram(id) ? SOCK_DGRAM : SOCK_STREAM,
        .fd = -1,
        .chosen = local->port,
    };
    id->port = port; /* already, so that a child that is forked meanwhile closes the socket */
    int error = acquire(port, call);
    if (error) {
        cm_port_release(id);
        return error;
    }
    id->local = *local;
    id->local.port = port->number;
    return 0;
}

void cm_port_release(struct cm_id *id)
{
    struct cm_port *port = id->port;

    if (!port)
        return;
    struct cm_port *first = cm_ports_numbered(port->cm, port->number), **link = &first;
    while (*link && *link != port)
        link = &(*link)->next;
    if (*link)
        *link = port->next;
    util_table_remove(&port->cm->ports, port->number);
    if (first)
        util_table_put(&port->cm->ports, port->number, first);
    else
        atomic_fetch_and(&port->cm->held_ports[port->number / 8], ~(1 << port->number % 8));
    cm_presence_hide(&port->presence);
    if (!port->taken)
        util_close(&port->fd);
    free(port);
    id->port = NULL;
}

int cm_port_check_alone(const struct cm_id *id)
{
    const struct cm_id *rival = rival_of(id->port, false);

    if (rival)
        return cm_refuse(id, EADDRINUSE, "rdma_listen: id %u of this process shares the port",
                         rival->handle);
    return 0;
}

int cm_port_set_ipv6_only(struct cm_id *id, bool ipv6_only)
{
    struct cm_endpoint local = id->local;
    bool before = id->ipv6_only;

    id->ipv6_only = ipv6_only;
    if (!id->port || before == ipv6_only || !IN6_IS_ADDR_UNSPECIFIED(&local.address))
        return 0;
    /* IPV6_V6ONLY cannot be changed on a bound socket. */
    cm_port_release(id);
    int error = cm_port_hold(id, "RDMA_OPTION_ID_AFONLY", &local);
    if (error) {
        id->ipv6_only = before;
        if (cm_port_hold(id, "RDMA_OPTION_ID_AFONLY", &local))
            cm_set_state(id, CM_IDLE);
    }
    return error;
}

int cm_take_socket(struct cm_id *id)
{
    if (!id->port || id->port->taken)
        return -EINVAL;
    id->port->taken = true;
    return id->port->fd;
}
