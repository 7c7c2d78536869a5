/* Listeners on RoCE: which requests reach the program, and which are rejected. */
#include <stdlib.h>

#include "common/host/host.h"
#include "device/cm/ib.h"

enum {
    MTU_SHIFT = 4
};

struct listener {
    struct util_list node; /* in cm->ib_listeners */
    struct cm_id *id;
    struct broker_service service;
    bool full; /* --explain has been told, and no request has fitted since */
};

static bool hears(const struct cm_id *id, const struct verbs_device *device)
{
    return device == id->device || cm_is_wildcard(&id->local.address);
}

/* Withdraws from the brokers of the devices before `end`. */
static void withdraw(const struct cm_id *id, const struct verbs_device *end)
{
    for (struct verbs_device *device = verbs_devices; device != end; device = device->next) {
        if (hears(id, device)) {
            broker_unlisten(device->broker, id->handle);
            broker_release(device->broker);
        }
    }
}

static int announce(struct listener *listener, struct verbs_device *device)
{
    struct cm_id *id = listener->id;
    int error = cm_ib_hold(id->cm, device, false);

    if (error)
        return cm_refuse(id, -error, "rdma_listen: the broker cannot be reached: %s",
                         strerror(-error));
    error = broker_listen(device->broker, id->handle, &listener->service);
    if (error)
        broker_release(device->broker);
    return error;
}

int cm_ib_listen(struct cm_id *id)
{
    struct listener *listener = id->handshake_state = calloc(1, sizeof(*listener));

    if (!listener)
        return -ENOMEM;
    listener->id = id;
    listener->service.id = verbena_cm_service_id(id->space, id->local.port);
    listener->service.address = id->local.address;
    listener->service.ipv6_only = id->ipv6_only;
    util_list_append(&id->cm->ib_listeners, &listener->node);
    for (struct verbs_device *device = verbs_devices; device; device = device->next) {
        int error = hears(id, device) ? announce(listener, device) : 0;

        if (error) {
            withdraw(id, device);
            cm_ib_forget_listener(id);
            return error;
        }
    }
    return 0;
}

void cm_ib_forget_listener(struct cm_id *id)
{
    struct listener *listener = id->handshake_state;

    util_list_remove(&listener->node);
    free(listener);
    id->handshake_state = NULL;
}

void cm_ib_unlisten(struct cm_id *id)
{
    withdraw(id, NULL);
    cm_ib_forget_listener(id);
}

static struct listener *listener_for(struct cm *cm, const struct verbena_cm *request,
                                     const struct verbena_cm_ip *header)
{
    bool datagram = request->mad.attribute == VERBENA_CM_SIDR_REQ;

    util_list_for_each (listener, &cm->ib_listeners, struct listener, node)
        if (cm_is_datagram(listener->id) == datagram &&
            broker_service_covers(&listener->service, request->service_id, &header->destination))
            return listener;
    return NULL;
}

/* The type of QP that serves a request, or 0. */
static enum ibv_qp_type qp_type_for(const struct cm_id *listener, const struct verbena_cm *request)
{
    enum ibv_qp_type type = 0;

    if (cm_is_datagram(listener))
        return IBV_QPT_UD;
    if (request->transport == VERBENA_CM_TRANSPORT_RC)
        type = IBV_QPT_RC;
    else if (request->transport == VERBENA_CM_TRANSPORT_UC)
        type = IBV_QPT_UC;
    else if (request->transport == VERBENA_CM_TRANSPORT_EXTENDED &&
             request->extended_transport == 1)
        type = IBV_QPT_XRC_RECV;
    /* A listener without a type of its own takes any. */
    return !listener->qp_type || listener->qp_type == type ? type : 0;
}

/* The packet's own addresses make the path: they are the ones known to work. */
static struct cm_path_record path_of(struct cm_ib *ib, const struct cm_id *listener,
                                     const struct broker_packet *packet,
                                     const struct verbena_cm *request)
{
    struct cm_id passive = *listener;

    passive.device = ib->device;
    passive.local.address = packet->route.destination;
    struct cm_path_record path = cm_path_to(&passive, &packet->route.source);
    if (cm_is_datagram(listener))
        return path;
    path.route.flow_label = request->primary.flow_label;
    path.route.traffic_class = request->primary.traffic_class;
    path.ack_timeout = request->primary.ack_timeout;
    return path;
}

/* The reason for which no program could accept a request, or 0. */
static uint16_t fault_in(struct cm_ib *ib, const struct cm_id *listener,
                         const struct cm_path_record *path, const struct verbena_cm *request)
{
    if (verbs_gid_index(ib->device, &path->route.source) < 0)
        return VERBENA_CM_REJ_INVALID_GID;
    if (!qp_type_for(listener, request))
        return VERBENA_CM_REJ_INVALID_TRANSPORT;
    if (cm_is_datagram(listener))
        return 0;
    if (request->path_mtu < IBV_MTU_256 || request->path_mtu > IBV_MTU_4096 ||
        (request->path_mtu > path->mtu && !host_is_local(&path->route.destination)))
        return VERBENA_CM_REJ_INVALID_MTU;
    return 0;
}

static void reject_request(struct cm_ib *ib, const struct broker_packet *packet,
                           const struct verbena_cm *request, uint16_t reason, enum ibv_mtu mtu)
{
    uint8_t supported = mtu << MTU_SHIFT;
    struct verbena_cm answer;

    broker_answer_unclaimed(request, &answer);
    answer.reason = reason;
    if (reason == VERBENA_CM_REJ_INVALID_MTU) {
        answer.info = &supported;
        answer.info_length = sizeof(supported);
    }
    cm_ib_answer(ib, packet, &answer);
}

/* Short of memory it does nothing, and the peer asks again. */
static void admit(struct cm_ib *ib, struct cm_id *listener, const struct cm_path_record *path,
                  const struct verbena_cm *request, const struct verbena_cm_ip *header)
{
    struct cm_endpoint local = {.address = path->route.source, .port = listener->local.port};
    struct cm_endpoint peer = {.address = header->source, .port = header->source_port};
    struct cm_parameters offer = cm_exchange_offer(request);
    struct cm_ib_connection *connection;

    if (cm_ib_open(ib->cm, ib->device, path, false, &connection))
        return;
    if (!cm_ib_file(connection, request->local_id))
        connection->id = cm_request(listener, ib->device, &local, &peer, &offer);
    if (connection->id) {
        connection->id->handshake_state = connection;
        connection->id->qp_type = qp_type_for(listener, request);
        connection->id->tos = path->route.traffic_class;
        cm_exchange_requested(&connection->exchange, request);
    }
    cm_ib_update(connection);
}

void cm_ib_request(struct cm_ib *ib, const struct broker_packet *packet,
                   const struct verbena_cm *request)
{
    struct verbena_cm_ip header;
    struct listener *listener = NULL;

    /* The header chooses the listener, so it must name the address that the packet came to. */
    if (!verbena_cm_ip_parse(&header, request->private_data, request->private_length) &&
        util_address_equal(&header.destination, &packet->route.destination) &&
        util_address_is_ipv4(&header.source) == util_address_is_ipv4(&header.destination))
        listener = listener_for(ib->cm, request, &header);
    if (!listener) {
        reject_request(ib, packet, request, VERBENA_CM_REJ_INVALID_SERVICE_ID, 0);
        return;
    }
    struct cm_id *id = listener->id;
    if (id->state != CM_LISTENING) /* rdma_listen still waits for another broker */
        return;
    struct cm_path_record path = path_of(ib, id, packet, request);
    uint16_t reason = fault_in(ib, id, &path, request);

    if (reason) {
        cm_explain(id, "rejected a request from %s: %s",
                   util_address_text(&path.route.destination).text, verbena_cm_reason_name(reason));
        reject_request(ib, packet, request, reason, path.mtu);
    } else if (cm_listener_has_room(id)) {
        listener->full = false;
        admit(ib, id, &path, request, &header);
    } else if (!listener->full) {
        /* As in the kernel, silence lets the peer try again. */
        listener->full = true;
        cm_explain(id, "ignored a request from %s: the backlog of %u is full of unread requests",
                   util_address_text(&path.route.destination).text, id->backlog);
    }
}
