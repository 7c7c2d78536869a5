/* iWARP has no datagrams, so each path is a connection. Only the client makes one. */
#include <errno.h>
#include <poll.h>

#include "cli/ping/host.h"
#include "common/util/clock.h"

#define PATIENCE_MS 5000

/* Each id has an event channel of its own. */
static int open_id(struct rdma_cm_id **id)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();

    *id = NULL;
    if (channel && !rdma_create_id(channel, id, NULL, RDMA_PS_TCP))
        return 0;
    int error = -(errno ?: ENODEV);
    if (channel)
        rdma_destroy_event_channel(channel);
    return error;
}

void ping_iwarp_close(struct rdma_cm_id *id)
{
    if (!id)
        return;
    struct rdma_event_channel *channel = id->channel;
    rdma_destroy_id(id);
    rdma_destroy_event_channel(channel);
}

static int open_bound_id(const struct in6_addr *address, struct rdma_cm_id **id)
{
    struct sockaddr_storage local;
    int error = open_id(id);

    util_socket_address(&local, address, 0);
    return error ?: rdma_bind_addr(*id, (struct sockaddr *)&local) ? -errno : 0;
}

struct ibv_device *ping_iwarp_device(const struct in6_addr *address)
{
    struct rdma_cm_id *id;
    int error = open_bound_id(address, &id);
    struct ibv_device *device = !error && id && id->verbs ? id->verbs->device : NULL;

    ping_iwarp_close(id);
    return device && device->transport_type == IBV_TRANSPORT_IWARP ? device : NULL;
}

/* The caller acknowledges the event. */
static int next_event(struct rdma_cm_id *id, struct rdma_cm_event **event)
{
    int error = ping_await(id->channel->fd, POLLIN, util_now() + PATIENCE_MS * UTIL_MS);

    return error ?: rdma_get_cm_event(id->channel, event) ? -(errno ?: EIO) : 0;
}

/* `result` is that of the call which leads to the event. */
static int expect(struct rdma_cm_id *id, int result, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = NULL;
    int error = result ? -errno : next_event(id, &event);

    if (!event)
        return error;
    if (event->event != type)
        error = event->status < 0 ? event->status : -ECONNREFUSED;
    rdma_ack_cm_event(event);
    return error;
}

int ping_iwarp_listen(const struct in6_addr *address, struct rdma_cm_id **listener)
{
    int error = open_bound_id(address, listener);

    if (!error && rdma_listen(*listener, 1))
        error = -errno;
    if (error) {
        ping_iwarp_close(*listener);
        *listener = NULL;
    }
    return error;
}

int ping_iwarp_accept(struct ping_host *host, struct rdma_cm_id *listener, uint64_t token)
{
    struct rdma_cm_event *event = NULL;
    int error = next_event(listener, &event);

    if (!event)
        return error;
    struct rdma_cm_id *id = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->id : NULL;
    bool invited = id && event->param.conn.private_data_len >= sizeof(token) &&
                   !memcmp(event->param.conn.private_data, &token, sizeof(token));
    rdma_ack_cm_event(event);
    struct rdma_event_channel *channel = invited ? rdma_create_event_channel() : NULL;
    if (!channel || rdma_migrate_id(id, channel)) {
        error = invited ? -errno : -ECONNREFUSED;
        if (id)
            rdma_destroy_id(id);
        if (channel)
            rdma_destroy_event_channel(channel);
        return error;
    }
    if ((error = ping_queue_add(host, id->verbs, 0, id)))
        return error;
    error = expect(id, rdma_accept(id, &(struct rdma_conn_param){0}), RDMA_CM_EVENT_ESTABLISHED);
    if (error)
        ping_queue_remove_last(host);
    return error;
}

int ping_iwarp_connect(struct ping_host *host, const struct in6_addr *from,
                       const struct in6_addr *to, uint16_t port, uint64_t token)
{
    struct rdma_conn_param offer = {.private_data = &token, .private_data_len = sizeof(token)};
    struct sockaddr_storage local, remote;
    struct rdma_cm_id *id;
    int error = open_id(&id);

    if (!id)
        return error;
    util_socket_address(&local, from, 0);
    util_socket_address(&remote, to, port);
    error = expect(
        id,
        rdma_resolve_addr(id, (struct sockaddr *)&local, (struct sockaddr *)&remote, PATIENCE_MS),
        RDMA_CM_EVENT_ADDR_RESOLVED);
    error = error ?: expect(id, rdma_resolve_route(id, PATIENCE_MS), RDMA_CM_EVENT_ROUTE_RESOLVED);
    if (error) {
        ping_iwarp_close(id);
        return error;
    }
    if ((error = ping_queue_add(host, id->verbs, 0, id)))
        return error;
    error = expect(id, rdma_connect(id, &offer), RDMA_CM_EVENT_ESTABLISHED);
    if (error)
        ping_queue_remove_last(host);
    return error;
}
