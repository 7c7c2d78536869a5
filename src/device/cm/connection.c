/* Listening, connecting and disconnecting: the rules that both handshakes share. */
#include <errno.h>

#include "device/cm/internal.h"
#include "device/cm/port.h"

#define LONGEST_DEFERRAL (100 * UTIL_MS)
#define LONGEST_PAUSE (10 * UTIL_MS)

enum {
    MAX_BACKLOG = 1024
};

static int check_service(const struct cm_id *id, const char *call)
{
    if (id->cm->handshake->over_tcp && id->qp_type != IBV_QPT_RC)
        return cm_refuse(id, EOPNOTSUPP,
                         "%s: iWARP has only reliable connections; use RDMA_PS_TCP, or --transport "
                         "roce",
                         call);
    return 0;
}

static int check_depths(const struct cm_id *id, const char *call, const struct cm_parameters *offer)
{
    unsigned most = (unsigned)verbs_limit(id->device, PROFILE_MAX_RD_ATOM);

    if (!cm_is_datagram(id) && UTIL_MAX(offer->responder_resources, offer->initiator_depth) > most)
        return cm_refuse(id, EINVAL,
                         "%s: responder_resources is %u and initiator_depth %u; %s allows %u", call,
                         offer->responder_resources, offer->initiator_depth,
                         verbs_limit_owner(id->device, PROFILE_MAX_RD_ATOM).text, most);
    return 0;
}

int cm_listen(struct cm_id *id, uint32_t backlog)
{
    int error = check_service(id, "rdma_listen");

    if (!error && id->state == CM_IDLE)
        error = cm_bind_anywhere(id);
    if (error)
        return error;
    if (id->state != CM_BOUND)
        return cm_wrong_state(id, "rdma_listen", "a bound id");
    error = cm_check_address(id, "rdma_listen", &id->local.address);
    if (!error)
        error = cm_port_check_alone(id);
    if (error)
        return error;
    id->backlog = backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG;
    error = id->cm->handshake->listen(id);
    if (error)
        return error;
    cm_set_state(id, CM_LISTENING);
    cm_presence_show(id->engine, &id->port->presence, &id->port->reach.address,
                     cm_presence_key(id->space, id->local.port));
    return 0;
}

struct cm_id *cm_request(struct cm_id *listener, struct verbs_device *device,
                         const struct cm_endpoint *local, const struct cm_endpoint *peer,
                         const struct cm_parameters *parameters)
{
    if (!cm_listener_has_room(listener))
        return NULL;
    struct cm_id *id = cm_allocate(listener->cm, listener->space, listener->qp_type);
    if (!id)
        return NULL;
    struct cm_event event = {
        .type = CM_EVENT_CONNECT_REQUEST,
        .cookie = listener->cookie,
        .handle = id->handle,
        .parameters = *parameters,
    };
    if (cm_queue(listener, &event, id, NULL)) {
        cm_destroy(id);
        return NULL;
    }
    listener->requests++;
    id->family = util_address_is_ipv4(&local->address) ? AF_INET : AF_INET6;
    id->local = *local;
    cm_set_device(id, device);
    id->peer = *peer;
    id->tos = listener->tos;
    id->ack_timeout = listener->ack_timeout;
    id->has_ack_timeout = listener->has_ack_timeout;
    cm_set_state(id, CM_REQUESTED);
    return id;
}

static enum cm_state state_after(enum cm_event_type type)
{
    switch (type) {
    case CM_EVENT_ADDR_RESOLVED:
        return CM_ADDRESS_RESOLVED;
    case CM_EVENT_ADDR_ERROR:
        return CM_BOUND;
    case CM_EVENT_ROUTE_RESOLVED:
        return CM_ROUTE_RESOLVED;
    case CM_EVENT_CONNECT_RESPONSE:
        return CM_RESPONDED;
    case CM_EVENT_ESTABLISHED:
        return CM_CONNECTED;
    default:
        return CM_CLOSED;
    }
}

static bool has_unpolled_success(const struct cm_id *id)
{
    const struct verbs_qp *qp = verbs_qp_find(id->device, id->qp_number);

    return qp && verbs_qp_has_unpolled_success(qp);
}

static void queue_deferred(struct cm_id *id)
{
    id->disconnect_deferred = false;
    engine_timer_cancel(id->engine, &id->timer);
    cm_queue(id,
             &(struct cm_event){
                 .type = CM_EVENT_DISCONNECTED, .cookie = id->cookie, .handle = id->handle},
             NULL, NULL);
}

static void check_deferred(struct engine_timer *timer)
{
    struct cm_id *id = UTIL_CONTAINER(timer, struct cm_id, timer);
    uint64_t now = id->engine->time, waited = now - id->wait_start;

    if (waited < LONGEST_DEFERRAL && has_unpolled_success(id))
        engine_timer_set(id->engine, timer, now + UTIL_MIN(waited, LONGEST_PAUSE));
    else
        queue_deferred(id);
}

/*
 * On an adapter a program sees a peer's last completion well before its DISCONNECTED. Here both can
 * arrive while the program is off the CPU, and libfabric crashes if it meets them in the other
 * order. So that event waits a little while the QP has completions that nobody has polled.
 */
static bool defer_disconnect(struct cm_id *id)
{
    id->disconnect_deferred = has_unpolled_success(id);
    if (id->disconnect_deferred) {
        verbs_count_accommodation(id->device, NULL, VERBS_DEFERRED_DISCONNECT);
        cm_start_wait(id, check_deferred, UTIL_MS);
    }
    return id->disconnect_deferred;
}

void cm_report(struct cm_id *id, enum cm_event_type type, int status,
               const struct cm_parameters *parameters)
{
    struct cm_event event = {
        .type = type,
        .status = status,
        .cookie = id->cookie,
        .handle = id->handle,
    };
    bool peer_left = type == CM_EVENT_DISCONNECTED && id->state == CM_CONNECTED;

    if (id->disconnect_deferred)
        queue_deferred(id);
    cm_set_state(id, state_after(type));
    /* The program has no name for a request that it has not accepted; rdma_accept will fail. */
    if (!id->cookie || (peer_left && defer_disconnect(id)))
        return;
    if (parameters)
        event.parameters = *parameters;
    if (type == CM_EVENT_ESTABLISHED && cm_is_datagram(id)) {
        struct cm_path_record path = cm_path_to(id, &id->peer.address);

        event.destination = cm_address_vector(id->device, &path);
    }
    cm_queue(id, &event, NULL, NULL);
}

static void note_qp(struct cm_id *id, uint32_t number)
{
    struct verbs_qp *qp = verbs_qp_find(id->device, number);

    id->qp_number = number;
    if (qp && qp->transport->note_cm)
        qp->transport->note_cm(qp);
}

int cm_connect(struct cm_id *id, const struct cm_parameters *parameters)
{
    if (id->state != CM_ROUTE_RESOLVED)
        return cm_wrong_state(id, "rdma_connect", "an id with a resolved route");
    int error = check_service(id, "rdma_connect");
    if (!error)
        error = check_depths(id, "rdma_connect", parameters);
    if (error)
        return error;
    note_qp(id, parameters->qp_number);
    cm_set_state(id, CM_CONNECTING);
    error = id->cm->handshake->connect(id, parameters);
    if (error)
        cm_set_state(id, CM_ROUTE_RESOLVED);
    return error;
}

int cm_accept(struct cm_id *id, uint64_t cookie, const struct cm_parameters *parameters)
{
    static const struct cm_parameters nothing;

    if (id->state != CM_REQUESTED)
        return cm_wrong_state(id, "rdma_accept", "the id of a request that is still open");
    int error = check_depths(id, "rdma_accept", parameters);
    if (!error) {
        id->cookie = cookie;
        note_qp(id, parameters->qp_number);
        cm_set_state(id, cm_is_datagram(id) ? CM_CONNECTED : CM_ACCEPTED);
        error = id->cm->handshake->accept(id, parameters);
    }
    if (!error)
        return 0;
    /* As in the kernel, the peer hears of a failed accept as a rejection. */
    id->cookie = 0;
    if (id->state != CM_CLOSED) {
        cm_set_state(id, CM_REQUESTED);
        cm_reject(id, &nothing, 0);
    }
    return error;
}

int cm_confirm(struct cm_id *id)
{
    /* MPA needs no such step. Allowing it lets a program with its own QP run on either wire. */
    if (!id->cm->handshake->confirm && id->state >= CM_CONNECTED)
        return 0;
    if (!id->cm->handshake->confirm || (id->state != CM_RESPONDED && id->state != CM_CLOSED))
        return cm_wrong_state(id, "rdma_establish", "an id that has had a CONNECT_RESPONSE");
    int error = id->cm->handshake->confirm(id);
    if (!error && id->state == CM_RESPONDED)
        cm_set_state(id, CM_CONNECTED);
    return error;
}

int cm_reject(struct cm_id *id, const struct cm_parameters *parameters, uint8_t reason)
{
    enum {
        CONSUMER = 28,
        UNSUPPORTED_VENDOR_OPTION = 35
    };

    if (reason && reason != CONSUMER && reason != UNSUPPORTED_VENDOR_OPTION)
        return cm_refuse(id, EINVAL, "rdma_reject: a program may not give reason %u", reason);
    if (id->state != CM_REQUESTED && id->state != CM_RESPONDED)
        return cm_wrong_state(id, "rdma_reject", "the id of a request that is still open");
    int error = id->cm->handshake->reject(id, parameters, reason ? reason : CONSUMER);
    if (!error)
        cm_set_state(id, CM_CLOSED);
    return error;
}

int cm_notify(struct cm_id *id, enum ibv_event_type event)
{
    if (event != IBV_EVENT_COMM_EST || !id->cm->handshake->notify)
        return cm_refuse(id, EINVAL, "rdma_notify takes only IBV_EVENT_COMM_EST, on RoCE");
    /* Programs expect this race, so it is no mistake. */
    if (id->state == CM_CONNECTED)
        return -EISCONN;
    if (id->state != CM_ACCEPTED)
        return cm_wrong_state(id, "rdma_notify", "an accepted id");
    id->cm->handshake->notify(id);
    return 0;
}

int cm_disconnect(struct cm_id *id)
{
    if (id->state < CM_CONNECTING)
        return cm_wrong_state(id, "rdma_disconnect", "an id that has begun to connect");
    if (id->disconnect_deferred)
        queue_deferred(id);
    if ((id->state == CM_ACCEPTED || id->state == CM_CONNECTED) && !cm_is_datagram(id)) {
        cm_set_state(id, CM_DISCONNECTING);
        id->cm->handshake->disconnect(id);
    }
    return 0;
}

int cm_qp_attributes(struct cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
    if (!cm_has_device(id))
        return cm_wrong_state(id, "rdma_init_qp_attr", "an id with a specific local address");
    attr->port_num = VERBS_PORT;
    return id->cm->handshake->qp_attributes(id, attr, mask);
}
