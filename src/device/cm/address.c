/* Binding, and the resolution of addresses and routes. */
#include <errno.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/broker/client.h"
#include "device/cm/internal.h"
#include "device/cm/port.h"
#include "device/verbs/gids.h"

#define LONGEST_PAUSE (50 * UTIL_MS)
#define SOLICIT_PAUSE UTIL_SECOND
#define BOUND_MARKER_LIFETIME (500 * UTIL_MS)

enum {
    DEFAULT_ACK_TIMEOUT = 17, /* half a second, as the kernel has it */
    HOP_LIMIT = 64,
    FLOW_LABEL_MASK = 0xfffff,
};

/* The device that has the address, or NULL. */
static struct verbs_device *owner_of(const struct in6_addr *address)
{
    for (struct verbs_device *device = verbs_devices; device && !cm_is_wildcard(address);
         device = device->next)
        if (verbs_gid_index(device, address) >= 0 && device->faults.health != FAULT_REMOVED)
            return device;
    return NULL;
}

struct verbs_device *cm_device_at(const struct in6_addr *address)
{
    return owner_of(address) ?: verbs_devices;
}

/* If no device has the usual loopback address, the first one's single address stands for it. */
static const struct in6_addr *loopback_substitute(void)
{
    return host_list_only(verbs_devices->addresses);
}

/*
 * In the kernel a bind to loopback attaches no device, and libfabric takes that as its cue to look
 * for a better address. So it is here, unless there is none.
 */
bool cm_has_device(const struct cm_id *id)
{
    if (id->state <= CM_LISTENING && cm_is_loopback(&id->local.address))
        return cm_is_loopback(&verbs_main_address(id->device)->address);
    return !cm_is_wildcard(&id->local.address);
}

bool cm_has_path(const struct cm_id *id)
{
    return id->state >= CM_ROUTE_RESOLVED && !id->cm->handshake->over_tcp;
}

static bool is_ip(const struct sockaddr *address)
{
    return address->sa_family == AF_INET || address->sa_family == AF_INET6;
}

static struct cm_endpoint endpoint_of(const struct sockaddr *address)
{
    struct cm_endpoint endpoint = {0};

    endpoint.address = util_address_of(address, &endpoint.port);
    if (IN6_IS_ADDR_LINKLOCAL(&endpoint.address))
        endpoint.scope = ((const struct sockaddr_in6 *)address)->sin6_scope_id;
    return endpoint;
}

int cm_check_address(const struct cm_id *id, const char *call, const struct in6_addr *address)
{
    if (cm_is_wildcard(address) || owner_of(address))
        return 0;
    if (host_confined())
        return cm_refuse(id, EADDRNOTAVAIL, "%s: --address allows only %s, not %s", call,
                         util_address_text(host_confined()).text, util_address_text(address).text);
    return cm_refuse(id, EADDRNOTAVAIL, "%s: %s is %s", call, util_address_text(address).text,
                     IN6_IS_ADDR_LINKLOCAL(address)
                         ? "link-local, and the device has no such addresses"
                     : host_is_local(address) ? "on none of this run's devices"
                                              : "not an address of this host");
}

static int bind_endpoint(struct cm_id *id, const char *call, sa_family_t family,
                         const struct cm_endpoint *local)
{
    int error = cm_port_hold(id, call, local);
    if (error)
        return error;
    id->family = family;
    cm_set_device(id, cm_device_at(&local->address));
    cm_set_state(id, CM_BOUND);
    return 0;
}

static void unmark_bound(struct engine_timer *timer)
{
    util_close(&UTIL_CONTAINER(timer, struct cm_id, timer)->bound_marker);
}

/*
 * VERBS_LATE_LISTENER. Some servers, such as qperf's, tell the client their port between
 * rdma_bind_addr and rdma_listen, and count on being quicker than its request. On a shared CPU they
 * may not be. So for a moment after a bind, the broker does not reject requests for that port.
 */
static void mark_bound(struct cm_id *id)
{
    if (!id->device->broker || engine_start(id->engine))
        return;
    id->bound_marker =
        broker_mark_bound(id->device->broker, verbena_cm_service_id(id->space, id->local.port));
    cm_start_wait(id, unmark_bound, BOUND_MARKER_LIFETIME);
}

int cm_bind(struct cm_id *id, const struct sockaddr *address)
{
    if (!is_ip(address))
        return cm_refuse(id, EINVAL, "rdma_bind_addr: family %u is neither IPv4 nor IPv6",
                         address->sa_family);
    if (id->state != CM_IDLE)
        return cm_wrong_state(id, "rdma_bind_addr", "an id that is not bound");
    struct cm_endpoint local = endpoint_of(address);
    const struct in6_addr *confined = loopback_substitute();
    struct in6_addr loopback = cm_loopback_like(confined ? confined : &local.address);
    bool probe = confined && util_address_equal(&local.address, &loopback) && !owner_of(&loopback);

    /*
     * libfabric finds nothing unless it can bind to loopback. Under --address 127.0.0.5 that means
     * the run's own address; under any other, the id can be bound, but neither listen nor connect.
     */
    if (probe && cm_is_loopback(confined))
        local.address = *confined;
    int error = probe ? 0 : cm_check_address(id, "rdma_bind_addr", &local.address);
    if (!error)
        error = bind_endpoint(id, "rdma_bind_addr", address->sa_family, &local);
    if (!error)
        mark_bound(id);
    return error;
}

int cm_bind_anywhere(struct cm_id *id)
{
    struct cm_endpoint any = {.address = cm_ipv4_wildcard()};

    return bind_endpoint(id, "rdma_listen", AF_INET, &any);
}

/* Waiting for a neighbour */

static void check_neighbor(struct engine_timer *timer)
{
    struct cm_id *id = UTIL_CONTAINER(timer, struct cm_id, timer);
    uint64_t now = id->engine->time;

    if (host_neighbor_is_known(&id->peer.address)) {
        cm_report(id, CM_EVENT_ADDR_RESOLVED, 0, NULL);
    } else if (now >= id->wait_end) {
        cm_explain(id, "address resolution failed: %s did not answer %s in %u ms",
                   util_address_text(&id->peer.address).text,
                   util_address_is_ipv4(&id->peer.address) ? "ARP" : "neighbour discovery",
                   (unsigned)((id->wait_end - id->wait_start) / UTIL_MS));
        id->peer = (struct cm_endpoint){0};
        cm_report(id, CM_EVENT_ADDR_ERROR, -ETIMEDOUT, NULL);
    } else {
        if (now >= id->solicited + SOLICIT_PAUSE) {
            host_neighbor_solicit(&id->peer.address);
            id->solicited = now;
        }
        engine_timer_set(id->engine, timer, now + UTIL_MIN(now - id->wait_start, LONGEST_PAUSE));
    }
}

static int await_neighbor(struct cm_id *id, uint32_t timeout_ms)
{
    int error = engine_start(id->engine);

    if (error)
        return error;
    cm_set_state(id, CM_RESOLVING);
    cm_start_wait(id, check_neighbor, UTIL_MS);
    id->wait_end = id->wait_start + timeout_ms * UTIL_MS;
    id->solicited = 0;
    return 0;
}

/* Resolving */

/* The wildcard means this host. Under --address, so does loopback, and only that address answers.
 */
static struct in6_addr real_destination(const struct in6_addr *wanted, const struct in6_addr *local)
{
    struct in6_addr loopback = cm_loopback_like(wanted);
    const struct in6_addr *confined = loopback_substitute();
    bool any = cm_is_wildcard(wanted);

    if (confined && util_address_is_ipv4(confined) == util_address_is_ipv4(wanted) &&
        (any ||
         (util_address_equal(wanted, &loopback) && !cm_is_loopback(confined) && !owner_of(wanted))))
        return *confined;
    if (!any)
        return *wanted;
    return cm_is_wildcard(local) ? loopback : *local;
}

/* The address for a peer to which the kernel would send from `routed`, or NULL if there is none. */
static const struct in6_addr *choose_source(const struct in6_addr *peer,
                                            const struct host_address *routed)
{
    bool local = host_is_local(peer);

    /* From any address of loopback the kernel sends as 127.0.0.1, which is the first device's. */
    for (struct verbs_device *device = verbs_devices->next; local && device; device = device->next)
        if (verbs_gid_index(device, peer) >= 0)
            return peer;
    if (owner_of(&routed->address))
        return &routed->address;
    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        const struct host_address *main = verbs_main_address(device);

        if (device->faults.health != FAULT_REMOVED &&
            util_address_is_ipv4(&main->address) == util_address_is_ipv4(peer) &&
            (local || main->ifindex == routed->ifindex || main->way_out == routed->ifindex))
            return &main->address;
    }
    return NULL;
}

/* Replaces a wildcard in *local with the address that packets to the peer leave from. */
static int find_source(const struct cm_id *id, const struct in6_addr *peer, struct in6_addr *local)
{
    struct host_address source;

    if (!cm_is_wildcard(local) && cm_is_multicast(peer))
        return 0;
    if (IN6_IS_ADDR_LINKLOCAL(peer))
        return cm_refuse(
            id, EADDRNOTAVAIL,
            "rdma_resolve_addr: %s is link-local, and the device has no such addresses",
            util_address_text(peer).text);
    int error = host_route(host_confined(), peer, &source);
    if (error)
        return cm_refuse(id, -error, "rdma_resolve_addr: no route to %s: %s",
                         util_address_text(peer).text, strerror(-error));
    const struct in6_addr *chosen = cm_is_wildcard(local) ? choose_source(peer, &source) : local;
    if (!chosen)
        return cm_refuse(id, ENODEV,
                         "rdma_resolve_addr: the route to %s leaves by %s, which has no device",
                         util_address_text(peer).text, source.interface);
    *local = *chosen;
    if (util_address_is_ipv4(local) != util_address_is_ipv4(peer) ||
        (cm_is_loopback(local) && !host_is_local(peer)))
        return cm_refuse(id, EINVAL, "rdma_resolve_addr: %s cannot be reached from %s",
                         util_address_text(peer).text, util_address_text(local).text);
    return 0;
}

static int check_resolvable(const struct cm_id *id, const struct sockaddr *source,
                            const struct sockaddr *destination)
{
    sa_family_t family = id->state == CM_IDLE ? source->sa_family : id->family;

    if (id->state != CM_IDLE && id->state != CM_BOUND)
        return cm_wrong_state(id, "rdma_resolve_addr", "an id that is at most bound");
    if (!is_ip(destination))
        return cm_refuse(id, EINVAL, "rdma_resolve_addr: family %u is neither IPv4 nor IPv6",
                         destination->sa_family);
    if (family != AF_UNSPEC && family != destination->sa_family)
        return cm_refuse(id, EINVAL,
                         "rdma_resolve_addr: the source has family %u, and the destination %u",
                         family, destination->sa_family);
    return 0;
}

int cm_resolve_address(struct cm_id *id, const struct sockaddr *source,
                       const struct sockaddr *destination, uint32_t timeout_ms)
{
    int error = check_resolvable(id, source, destination);

    if (error)
        return error;
    struct cm_endpoint local =
        id->state == CM_IDLE && is_ip(source) ? endpoint_of(source) : id->local;
    struct cm_endpoint peer = endpoint_of(destination);

    peer.address = real_destination(&peer.address, &local.address);
    error = find_source(id, &peer.address, &local.address);
    if (!error)
        error = cm_check_address(id, "rdma_resolve_addr", &local.address);
    if (!error && id->state == CM_IDLE)
        error = bind_endpoint(id, "rdma_resolve_addr", destination->sa_family, &local);
    if (error)
        return error;
    id->local.address = local.address;
    id->peer = peer;
    cm_set_device(id, cm_device_at(&local.address));
    if (!cm_is_multicast(&peer.address) && !host_is_local(&peer.address) &&
        !host_neighbor_is_known(&peer.address))
        return await_neighbor(id, timeout_ms);
    cm_report(id, CM_EVENT_ADDR_RESOLVED, 0, NULL);
    return 0;
}

int cm_resolve_route(struct cm_id *id)
{
    if (id->state != CM_ADDRESS_RESOLVED)
        return cm_wrong_state(id, "rdma_resolve_route", "an id with a resolved address");
    cm_report(id, CM_EVENT_ROUTE_RESOLVED, 0, NULL);
    return 0;
}

/* Paths */

struct cm_path_record cm_path_to(const struct cm_id *id, const struct in6_addr *remote)
{
    const struct host_address *source =
        verbs_gid(id->device, verbs_gid_index(id->device, &id->local.address))
            ?: verbs_main_address(id->device);
    struct cm_path_record path = {
        .route.source = id->local.address,
        .route.destination = *remote,
        .route.flow_label = (id->local.port * 31U + id->peer.port) & FLOW_LABEL_MASK,
        .route.traffic_class = id->tos,
        .route.hop_limit = HOP_LIMIT,
        .ack_timeout = id->has_ack_timeout ? id->ack_timeout : DEFAULT_ACK_TIMEOUT,
        .mtu = IBV_MTU_256,
    };

    /* iWARP's ids have no path record. */
    unsigned bytes = id->cm->handshake->over_tcp ? 0 : host_path_mtu_to(source, remote);

    for (; bytes > 256; bytes /= 2)
        path.mtu++;
    return path;
}

struct ibv_ah_attr cm_address_vector(const struct verbs_device *device,
                                     const struct cm_path_record *path)
{
    struct ibv_ah_attr vector = {
        .grh.flow_label = path->route.flow_label,
        .grh.sgid_index =
            UTIL_MAX(verbs_sgid_index(device, &path->route.source, VERBS_GID_ROUTABLE), 0),
        .grh.hop_limit = path->route.hop_limit,
        .grh.traffic_class = path->route.traffic_class,
        .is_global = 1,
        .port_num = VERBS_PORT,
    };

    memcpy(vector.grh.dgid.raw, &path->route.destination, sizeof(path->route.destination));
    return vector;
}
