/* Where a target listens: a TCP socket, an RDMA CM listener, or both on one port number. */
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/util/endpoint.h"
#include "storage/iser/target/target.h"
#include "storage/iser/url.h"

#define BACKLOG 128
#define PORT_TRIES 16
#define ACCEPT_BACKOFF (250 * UTIL_MS)

/* Connections that never log in must not keep out those that would. */
static bool make_room(void *context)
{
    struct verbena_iser_target *target = context;

    return !target->stopping &&
           (target->connection_count < ISER_CONNECTIONS_MAX || iser_connection_evict(target));
}

static void watch_socket(struct iser_portal *portal, uint64_t resume_time)
{
    struct epoll_event event = {resume_time ? 0 : EPOLLIN, {.ptr = &portal->socket_watch}};

    epoll_ctl(portal->target->poller, EPOLL_CTL_MOD, portal->socket, &event);
    portal->resume_time = resume_time;
}

uint64_t iser_portal_resume(struct iser_portal *portal)
{
    if (portal->resume_time && portal->target->now >= portal->resume_time)
        watch_socket(portal, 0);
    return portal->resume_time ? portal->resume_time : UTIL_NEVER;
}

static void socket_ready(struct iser_watch *watch)
{
    struct iser_portal *portal = UTIL_CONTAINER(watch, struct iser_portal, socket_watch);
    int fd = accept4(portal->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (fd < 0) {
        bool exhausted = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;

        if (exhausted && !iser_connection_evict(portal->target)) {
            iser_target_log(portal->target, "cannot accept a connection: %s", strerror(errno));
            watch_socket(portal, util_now() + ACCEPT_BACKOFF);
        }
        return;
    }
    if (!make_room(portal->target)) {
        close(fd);
        return;
    }
    struct iser_link *link = iser_tcp_adopt(portal->target->poller, fd);
    if (link)
        iser_connection_start(portal->target, link);
}

static void accepted(void *target, struct iser_link *link)
{
    /* This request has been rejected, but the next may then find what it needs. */
    if (link->error == -EMFILE || link->error == -ENOMEM)
        iser_connection_evict(target);
    iser_connection_start(target, link);
}

static void events_ready(struct iser_watch *watch)
{
    struct iser_portal *portal = UTIL_CONTAINER(watch, struct iser_portal, events_watch);

    iser_rdma_dispatch(portal->events, portal->target->poller, make_room, accepted, portal->target);
}

static uint16_t *port_of(struct sockaddr_storage *address)
{
    return &((struct sockaddr_in *)address)->sin_port;
}

/* Both store the port that they got in `address`. */

static int listen_rdma(struct iser_portal *portal, struct sockaddr_storage *address)
{
    portal->events = iser_rdma_channel();
    if (!portal->events || rdma_create_id(portal->events, &portal->id, NULL, RDMA_PS_TCP))
        return -errno;
    if (rdma_bind_addr(portal->id, (struct sockaddr *)address) || rdma_listen(portal->id, BACKLOG))
        return errno == ENODEV ? -iser_rdma_device_error(EADDRNOTAVAIL) : -errno;
    *port_of(address) = rdma_get_src_port(portal->id);
    return iser_watch_add(portal->target->poller, portal->events->fd, &portal->events_watch);
}

static int listen_tcp(struct iser_portal *portal, struct sockaddr_storage *address)
{
    socklen_t size =
        address->ss_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);

    portal->socket = socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (portal->socket < 0 ||
        setsockopt(portal->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(portal->socket, (struct sockaddr *)address, size) || listen(portal->socket, BACKLOG) ||
        getsockname(portal->socket, (struct sockaddr *)address, &size))
        return -errno;
    return iser_watch_add(portal->target->poller, portal->socket, &portal->socket_watch);
}

/* Whether the listener has the TCP port. One on every address has it if any device is iWARP. */
static bool on_iwarp(const struct rdma_cm_id *id)
{
    if (id->verbs)
        return id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    bool found = false;
    for (struct ibv_device **device = devices; device && *device; device++)
        found |= (*device)->transport_type == IBV_TRANSPORT_IWARP;
    if (devices)
        ibv_free_device_list(devices);
    return found;
}

void iser_portal_close(struct iser_portal *portal)
{
    if (portal->socket >= 0) {
        epoll_ctl(portal->target->poller, EPOLL_CTL_DEL, portal->socket, NULL);
        close(portal->socket);
    }
    if (portal->id)
        rdma_destroy_id(portal->id);
    if (portal->events) {
        epoll_ctl(portal->target->poller, EPOLL_CTL_DEL, portal->events->fd, NULL);
        rdma_destroy_event_channel(portal->events);
    }
}

/* Returns the port, or a negative errno. */
static int open_portal(struct verbena_iser_target *target, struct iser_portal *portal,
                       enum iser_scheme scheme, struct sockaddr_storage address)
{
    *portal = (struct iser_portal){
        .target = target,
        .socket_watch.ready = socket_ready,
        .events_watch.ready = events_ready,
        .socket = -1,
    };
    int error = scheme == ISER_SCHEME_ISCSI ? 0 : listen_rdma(portal, &address);
    if (!error &&
        (scheme == ISER_SCHEME_ISCSI || (scheme == ISER_SCHEME_NONE && !on_iwarp(portal->id))))
        error = listen_tcp(portal, &address);
    if (error)
        iser_portal_close(portal);
    return error ? error : ntohs(*port_of(&address));
}

static const char *explain(int error)
{
    switch (error) {
    case ENODEV:
        return "this host has no RDMA device; 'verbena run' provides one";
    case EADDRNOTAVAIL:
        return "it is not an address of this host, or no RDMA device has it";
    default:
        return strerror(error);
    }
}

int verbena_iser_target_listen(struct verbena_iser_target *target, const char *text,
                               unsigned *protocols)
{
    struct sockaddr_storage address;
    struct iser_url url;
    const char *problem = iser_url_parse(&url, text);

    if (!problem && (*url.target || *url.credentials.initiator.user))
        problem = "it should be ADDRESS:PORT alone";
    if (!problem)
        problem = util_endpoint_parse(url.portal, "127.0.0.1", ISCSI_PORT, &address);
    if (problem)
        return iser_target_fail(target, EINVAL, "cannot listen on '%s': %s", text, problem);
    if (target->portal_count == ISER_PORTALS_MAX)
        return iser_target_fail(target, ENOSPC, "a target listens in at most 8 places");

    struct iser_portal *portal = &target->portals[target->portal_count];
    int port = open_portal(target, portal, url.scheme, address);
    /* RoCE adapters have a port space of their own, so the port that we got may be TCP's. */
    for (int i = 0; port == -EADDRINUSE && !*port_of(&address) && i < PORT_TRIES; i++)
        port = open_portal(target, portal, url.scheme, address);
    if (port < 0)
        return iser_target_fail(target, -port, "cannot listen on %s: %s", text, explain(-port));
    target->portal_count++;
    if (protocols)
        *protocols = (portal->id ? VERBENA_ISER_OVER_RDMA : 0) |
                     (portal->socket >= 0 ? VERBENA_ISER_OVER_TCP : 0);
    return port;
}
