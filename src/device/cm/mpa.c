/* The handshake on iWARP: ids become MPA connections, and listeners accept on their TCP socket. */
#include <stdlib.h>

#include "common/host/host.h"
#include "common/util/sys.h"
#include "device/cm/presence.h"
#include "device/engine/pause.h"
#include "device/iwarp/iwarp.h"
#include "device/verbs/failure.h"

/* How long connections wait for a descriptor before they are refused. */
#define DESCRIPTOR_PATIENCE (2 * UTIL_SECOND)
#define PROBE_PAUSE UTIL_SECOND

enum {
    ACCEPTS_PER_ROUND = 32,
    /* Connections that have yet to send their MPA Request. One more ends the oldest. */
    MAX_PENDING = 512,
};

/* An id's handshake_state; also a pending accept, which has no id yet. */
struct mpa {
    struct cm_id *id;
    struct iwarp_connection *connection; /* NULL in a listener */

    /* During the handshake. */
    struct engine_timer probe;
    struct cm_presence presence; /* of an initiator */

    /* A pending accept. */
    struct mpa *listener;
    struct util_list node;
    struct cm_endpoint local, peer;

    /* A listener. */
    struct engine_listener socket;
    struct util_list pending_accepts;
    unsigned pending_count;
    uint64_t exhausted_since; /* when accept began to fail, or 0 */
};

static struct iwarp_offer offer_of(const struct cm_parameters *parameters)
{
    return (struct iwarp_offer){
        .ird = parameters->responder_resources,
        .ord = parameters->initiator_depth,
        .private_length = parameters->private_length,
        .private_data = parameters->private_data,
    };
}

static struct cm_parameters parameters_of(const struct iwarp_offer *offer)
{
    struct cm_parameters parameters = {
        .responder_resources = offer->ord,
        .initiator_depth = offer->ird,
        .private_length = offer->private_length,
    };

    if (offer->private_length)
        memcpy(parameters.private_data, offer->private_data, offer->private_length);
    return parameters;
}

static void leave_listener(struct mpa *pending)
{
    util_list_remove(&pending->node);
    pending->listener->pending_count--;
    pending->listener = NULL;
}

static void close_pending(struct mpa *pending, const char *reason)
{
    if (reason)
        cm_explain(pending->listener->id, "the connection from %s is closed: %s",
                   util_endpoint_text(&pending->peer.address, pending->peer.port).text, reason);
    leave_listener(pending);
    iwarp_release(pending->connection);
    free(pending);
}

static void on_request(struct mpa *pending, const struct iwarp_offer *offer)
{
    struct cm_parameters parameters = parameters_of(offer);

    pending->id = cm_request(pending->listener->id, cm_device_at(&pending->local.address),
                             &pending->local, &pending->peer, &parameters);
    if (!pending->id) {
        close_pending(pending, "the backlog is full");
        return;
    }
    pending->id->handshake_state = pending;
    leave_listener(pending);
}

/* The kernel's choice of event for each error. */
static enum cm_event_type failure_event(const struct cm_id *id, int error)
{
    if (id->state != CM_CONNECTING)
        return CM_EVENT_CONNECT_ERROR;
    if (error == -ECONNREFUSED || error == -ECONNRESET)
        return CM_EVENT_REJECTED;
    if (error == -ETIMEDOUT || error == -EHOSTUNREACH || error == -ENETUNREACH)
        return CM_EVENT_UNREACHABLE;
    return CM_EVENT_CONNECT_ERROR;
}

static void on_event(void *owner, const struct iwarp_event *event)
{
    struct mpa *mpa = owner;
    struct cm_parameters parameters = {0};

    if (event->type == IWARP_REQUESTED) {
        on_request(mpa, event->offer);
        return;
    }
    if (!mpa->id) {
        close_pending(mpa, event->reason);
        return;
    }
    cm_presence_hide(&mpa->presence);
    if (event->offer)
        parameters = parameters_of(event->offer);
    if (event->type == IWARP_ESTABLISHED) {
        cm_report(mpa->id, CM_EVENT_ESTABLISHED, 0, &parameters);
    } else if (event->type == IWARP_CLOSED) {
        cm_report(mpa->id, CM_EVENT_DISCONNECTED, 0, NULL);
    } else {
        cm_explain(mpa->id, "the connection failed: %s", event->reason);
        cm_report(mpa->id, failure_event(mpa->id, event->error), event->error, &parameters);
    }
}

/* Listening */

static struct cm_endpoint endpoint_of(const struct sockaddr_storage *address)
{
    struct cm_endpoint endpoint = {0};

    endpoint.address = util_address_of((const struct sockaddr *)address, &endpoint.port);
    if (address->ss_family == AF_INET6)
        endpoint.scope = ((const struct sockaddr_in6 *)address)->sin6_scope_id;
    return endpoint;
}

/* A wildcard's socket also hears addresses that none of the run's devices has, or has any more. */
static bool has_device(const struct in6_addr *address)
{
    const struct verbs_device *device = cm_device_at(address);

    return !verbs_is_removed(device) &&
           (!verbs_devices->shares_host || verbs_gid_index(device, address) >= 0);
}

static void admit(struct mpa *listener, int fd, const struct sockaddr_storage *peer)
{
    struct mpa *pending = calloc(1, sizeof(*pending));
    struct sockaddr_storage local;
    socklen_t size = sizeof(local);

    if (!pending || getsockname(fd, (struct sockaddr *)&local, &size) < 0)
        util_close(&fd);
    else
        pending->local = endpoint_of(&local);
    if (fd >= 0 && !has_device(&pending->local.address))
        util_close(&fd);
    if (fd < 0 || !(pending->connection = iwarp_adopt(cm_device_at(&pending->local.address), fd,
                                                      on_event, pending))) {
        free(pending);
        return;
    }
    if (listener->pending_count == MAX_PENDING)
        close_pending(util_list_first(&listener->pending_accepts, struct mpa, node),
                      "it has sent no MPA Request, and too many others are waiting");
    pending->peer = endpoint_of(peer);
    pending->listener = listener;
    util_list_append(&listener->pending_accepts, &pending->node);
    listener->pending_count++;

    int error = iwarp_await(pending->connection);

    if (error)
        close_pending(pending, strerror(-error));
}

/* Shutting a listener down resets the connections in its queue, and needs no descriptor. */
static void refuse_waiting(struct mpa *listener, int error)
{
    cm_refuse(listener->id, -error, "connections are refused: accept: %s", strerror(-error));
    shutdown(listener->socket.watch.fd, SHUT_RD);
    listen(listener->socket.watch.fd, SOMAXCONN);
    listener->exhausted_since = 0;
}

static void back_off(struct mpa *listener, int error)
{
    uint64_t now = engine_now(listener->id->engine);

    listener->exhausted_since = listener->exhausted_since ?: now;
    if (now - listener->exhausted_since < DESCRIPTOR_PATIENCE)
        cm_explain(listener->id, "a connection has to wait: accept: %s", strerror(-error));
    else
        refuse_waiting(listener, error);
    engine_listener_back_off(listener->id->engine, &listener->socket);
}

static bool on_acceptable(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct mpa *listener = UTIL_CONTAINER(watch, struct mpa, socket.watch);

    for (int i = 0; i < ACCEPTS_PER_ROUND; i++) {
        struct sockaddr_storage peer;
        socklen_t size = sizeof(peer);
        int fd = (int)util_syscall(SYS_accept4, watch->fd, (long)&peer, (long)&size,
                                   SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

        if (fd >= 0) {
            listener->exhausted_since = 0;
            admit(listener, fd, &peer);
        } else if (fd != -ECONNABORTED) {
            if (fd != -EAGAIN)
                back_off(listener, fd);
            break;
        }
    }
    return true;
}

/* Gives the id its state, and returns its socket or a negative errno. */
static int adopt_socket(struct cm_id *id)
{
    struct mpa *mpa = calloc(1, sizeof(*mpa));
    int fd = mpa ? cm_take_socket(id) : -ENOMEM;

    if (fd < 0) {
        free(mpa);
        return fd;
    }
    mpa->id = id;
    mpa->socket.watch = (struct engine_watch){.ready = on_acceptable, .fd = -1};
    util_list_init(&mpa->pending_accepts);
    id->handshake_state = mpa;
    /* A listener's connections inherit it. */
    util_set_option(fd, IPPROTO_IP, IP_TOS, id->tos);
    util_set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, id->tos);
    return fd;
}

/* The backlog counts requests, not TCP connections, so the kernel's queue is as long as it can be.
 */
static int mpa_listen(struct cm_id *id)
{
    /* After a failure the program may try again. */
    if (!id->handshake_state) {
        int fd = adopt_socket(id);

        if (fd < 0)
            return cm_refuse(id, -fd, "rdma_listen: %s", strerror(-fd));
        ((struct mpa *)id->handshake_state)->socket.watch.fd = fd;
    }

    struct mpa *listener = id->handshake_state;

    /* Accepted connections inherit it, and then leave the port free for the next listener. */
    util_set_option(listener->socket.watch.fd, SOL_SOCKET, SO_REUSEADDR, 1);

    int error = listen(listener->socket.watch.fd, SOMAXCONN) < 0
                    ? -errno
                    : engine_watch(id->engine, &listener->socket.watch, EPOLLIN);

    return error ? cm_refuse(id, -error, "rdma_listen: TCP cannot listen: %s", strerror(-error))
                 : 0;
}

/* Connecting */

static int check_qp(const struct cm_id *id, const char *call, uint32_t number)
{
    const char *problem = iwarp_check_qp(id->device, number);

    return problem ? cm_refuse(id, EINVAL, "%s: QP 0x%06x: %s", call, number, problem) : 0;
}

/* The socket's family decides how an IPv4 peer is written. */
static socklen_t peer_address(const struct cm_id *id, int fd, struct sockaddr_storage *address)
{
    if (util_get_option(fd, SOL_SOCKET, SO_DOMAIN) == AF_INET)
        return util_socket_address(address, &id->peer.address, id->peer.port);
    *(struct sockaddr_in6 *)address = (struct sockaddr_in6){
        .sin6_family = AF_INET6,
        .sin6_port = htons(id->peer.port),
        .sin6_addr = id->peer.address,
        .sin6_scope_id = id->peer.scope,
    };
    return sizeof(struct sockaddr_in6);
}

static void on_probe_due(struct engine_timer *timer)
{
    struct mpa *mpa = UTIL_CONTAINER(timer, struct mpa, probe);
    const struct cm_id *id = mpa->id;

    if (id->state != CM_CONNECTING && id->state != CM_ACCEPTED)
        return;
    engine_timer_set(id->engine, timer, id->engine->time + PROBE_PAUSE);
    if (cm_presence_is_stalled(&id->peer.address, cm_presence_key(id->space, id->peer.port)))
        iwarp_wait_longer(mpa->connection);
}

static void start_probing(struct mpa *mpa)
{
    mpa->probe.expired = on_probe_due;
    engine_timer_set(mpa->id->engine, &mpa->probe, engine_now(mpa->id->engine) + PROBE_PAUSE);
}

static int mpa_connect(struct cm_id *id, const struct cm_parameters *parameters)
{
    struct iwarp_offer offer = offer_of(parameters);
    struct sockaddr_storage peer;
    int error = check_qp(id, "rdma_connect", parameters->qp_number);

    if (error)
        return error;

    int fd = id->handshake_state ? -EINVAL : adopt_socket(id);

    if (fd < 0)
        return cm_refuse(id, -fd, "rdma_connect: %s",
                         fd == -EINVAL ? "an iWARP id connects once; make a new one"
                                       : strerror(-fd));

    struct mpa *mpa = id->handshake_state;
    socklen_t size = peer_address(id, fd, &peer);

    if (!(mpa->connection = iwarp_adopt(id->device, fd, on_event, mpa)))
        return cm_refuse(id, ENOMEM, "rdma_connect: memory is short");
    start_probing(mpa);
    if (host_is_local(&id->peer.address))
        cm_presence_show(id->engine, &mpa->presence, &id->local.address,
                         cm_presence_key(id->space, id->local.port));
    iwarp_connect(mpa->connection, (struct sockaddr *)&peer, size, parameters->qp_number, &offer);
    return 0;
}

static struct iwarp_connection *connection_of(const struct cm_id *id)
{
    return ((struct mpa *)id->handshake_state)->connection;
}

static int mpa_accept(struct cm_id *id, const struct cm_parameters *parameters)
{
    struct iwarp_offer offer = offer_of(parameters);
    int error = check_qp(id, "rdma_accept", parameters->qp_number);

    if (error)
        return error;
    start_probing(id->handshake_state);
    iwarp_accept(connection_of(id), parameters->qp_number, &offer);
    return 0;
}

static int mpa_reject(struct cm_id *id, const struct cm_parameters *parameters,
                      uint8_t reason UTIL_UNUSED)
{
    struct iwarp_offer offer = offer_of(parameters);

    iwarp_reject(connection_of(id), &offer);
    return 0;
}

static void mpa_disconnect(struct cm_id *id)
{
    iwarp_disconnect(connection_of(id));
    cm_report(id, CM_EVENT_DISCONNECTED, 0, NULL);
}

/* The connection moves the QP to RTS, so that step names no state. */
static int mpa_qp_attributes(struct cm_id *id UTIL_UNUSED, struct ibv_qp_attr *attr, int *mask)
{
    *mask = IBV_QP_PORT;
    if (attr->qp_state == IBV_QPS_INIT || attr->qp_state == IBV_QPS_RTR) {
        *mask |= IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
        attr->qp_access_flags =
            IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    } else if (attr->qp_state != IBV_QPS_RTS) {
        return cm_refuse(id, EINVAL, "rdma_init_qp_attr: the state must be INIT, RTR or RTS");
    }
    return 0;
}

static void mpa_forget(struct cm_id *id)
{
    struct mpa *mpa = id->handshake_state;

    if (!mpa->connection) {
        util_list_for_each (pending, &mpa->pending_accepts, struct mpa, node)
            free(pending);
        util_close(&mpa->socket.watch.fd);
    }
    cm_presence_hide(&mpa->presence);
    free(mpa);
    id->handshake_state = NULL;
}

static void mpa_destroy(struct cm_id *id)
{
    struct mpa *mpa = id->handshake_state;

    if (mpa->connection) {
        engine_timer_cancel(id->engine, &mpa->probe);
        iwarp_release(mpa->connection);
    } else {
        util_list_for_each (pending, &mpa->pending_accepts, struct mpa, node)
            close_pending(pending, NULL);
        engine_listener_stop(id->engine, &mpa->socket);
    }
    mpa_forget(id);
}

const struct cm_handshake cm_mpa_handshake = {
    .over_tcp = true,
    .listen = mpa_listen,
    .connect = mpa_connect,
    .accept = mpa_accept,
    .reject = mpa_reject,
    .disconnect = mpa_disconnect,
    .qp_attributes = mpa_qp_attributes,
    .destroy = mpa_destroy,
    .forget = mpa_forget,
};
