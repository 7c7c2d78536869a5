/* The InfiniBand CM as a handshake: the program's calls, and the attributes for its QP. */
#include "device/cm/ib.h"

#include "common/host/host.h"

enum {
    PERMISSIVE_LID = 0xffff,
    RNR_TIMER_SHORT = 12,  /* 0.64 ms */
    RNR_TIMER_LONGEST = 0, /* 655 ms, as the kernel always has it */
    RNR_RETRY_ENDLESS = 7,
};

static struct cm_ib_connection *connection_of(const struct cm_id *id)
{
    return id->state == CM_LISTENING ? NULL : id->handshake_state;
}

static int check_room(const struct cm_id *id, const char *call, enum verbena_cm_type type,
                      const struct cm_parameters *offer)
{
    size_t room = cm_exchange_room(type);

    if (offer->private_length > room)
        return cm_refuse(id, EINVAL,
                         "%s: %u bytes of private data do not fit; on RoCE a %s holds %zu", call,
                         offer->private_length, verbena_cm_type_name(type), room);
    return 0;
}

static struct verbena_cm request_of(const struct cm_id *id, const struct cm_path_record *path)
{
    struct verbena_cm request = {
        .mad.attribute = cm_is_datagram(id) ? VERBENA_CM_SIDR_REQ : VERBENA_CM_REQ,
        .service_id = verbena_cm_service_id(id->space, id->peer.port),
        .path_mtu = path->mtu,
        .primary.local_gid = path->route.source,
        .primary.remote_gid = path->route.destination,
        .primary.local_lid = PERMISSIVE_LID,
        .primary.remote_lid = PERMISSIVE_LID,
        .primary.flow_label = path->route.flow_label,
        .primary.traffic_class = path->route.traffic_class,
        .primary.hop_limit = path->route.hop_limit,
        .primary.ack_timeout = path->ack_timeout,
    };

    if (id->qp_type == IBV_QPT_UC)
        request.transport = VERBENA_CM_TRANSPORT_UC;
    if (id->qp_type == IBV_QPT_XRC_SEND) {
        request.transport = VERBENA_CM_TRANSPORT_EXTENDED;
        request.extended_transport = 1;
    }
    return request;
}

static int ib_connect(struct cm_id *id, const struct cm_parameters *offer)
{
    struct cm_path_record path = cm_path_to(id, &id->peer.address);
    struct verbena_cm request = request_of(id, &path);
    struct verbena_cm_ip header = {
        .source_port = id->local.port,
        .source = id->local.address,
        .destination = id->peer.address,
    };
    struct cm_ib_connection *connection;
    int error = check_room(id, "rdma_connect", request.mad.attribute, offer);

    if (error)
        return error;
    error =
        cm_ib_open(id->cm, id->device, &path, !host_is_local(&path.route.destination), &connection);
    if (error == -EADDRINUSE) {
        cm_explain(id, "unreachable: without UDP port %d no answer could come", VERBENA_ROCE_PORT);
        cm_report(id, CM_EVENT_UNREACHABLE, error, NULL);
        return 0;
    }
    if (error)
        return cm_refuse(id, -error, "rdma_connect: %s", strerror(-error));
    connection->id = id;
    id->handshake_state = connection;
    cm_exchange_connect(&connection->exchange, &request, &header, offer, engine_now(id->engine));
    cm_ib_update(connection);
    return 0;
}

static int ib_accept(struct cm_id *id, const struct cm_parameters *offer)
{
    struct cm_ib_connection *connection = connection_of(id);
    int error = check_room(id, "rdma_accept",
                           cm_is_datagram(id) ? VERBENA_CM_SIDR_REP : VERBENA_CM_REP, offer);

    if (error)
        return error;
    cm_exchange_accept(&connection->exchange, offer, engine_now(id->engine));
    cm_ib_update(connection);
    return 0;
}

static int ib_reject(struct cm_id *id, const struct cm_parameters *offer, uint8_t reason)
{
    struct cm_ib_connection *connection = connection_of(id);
    int error = check_room(id, "rdma_reject",
                           cm_is_datagram(id) ? VERBENA_CM_SIDR_REP : VERBENA_CM_REJ, offer);

    if (error)
        return error;
    cm_exchange_reject(&connection->exchange, offer, reason);
    cm_ib_update(connection);
    return 0;
}

static int ib_confirm(struct cm_id *id)
{
    struct cm_ib_connection *connection = connection_of(id);

    /* A peer that has come and gone was connected all the same, and an event will say so. */
    if (id->state == CM_CLOSED && !(connection && connection->exchange.disconnected))
        return cm_refuse(id, EINVAL, "rdma_establish: the connection has failed meanwhile");
    cm_exchange_confirm(&connection->exchange);
    cm_ib_update(connection);
    return 0;
}

static void ib_notify(struct cm_id *id)
{
    cm_exchange_notify(&connection_of(id)->exchange);
    cm_ib_update(connection_of(id));
}

static void ib_disconnect(struct cm_id *id)
{
    cm_exchange_disconnect(&connection_of(id)->exchange, engine_now(id->engine));
    cm_ib_update(connection_of(id));
}

static void ib_destroy(struct cm_id *id)
{
    struct cm_ib_connection *connection = connection_of(id);

    if (!connection) {
        cm_ib_unlisten(id);
        return;
    }
    connection->id = NULL;
    cm_exchange_abandon(&connection->exchange, engine_now(id->engine));
    cm_ib_update(connection);
}

/* Connections go all at once, with those that have no id. */
static void ib_forget(struct cm_id *id)
{
    if (id->state <= CM_LISTENING)
        cm_ib_forget_listener(id);
}

/* QP attributes */

static int attributes_for_init(const struct cm_id *id, struct ibv_qp_attr *attr)
{
    const struct cm_ib_connection *connection = connection_of(id);
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

    if (cm_is_datagram(id)) {
        attr->qkey = CM_UDP_QKEY;
        return mask | IBV_QP_QKEY;
    }
    if (connection)
        attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (connection && connection->exchange.responder_resources)
        attr->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
                                 (verbs_has_flush(id->device) ? VERBS_FLUSH_RIGHTS : 0);
    return mask | IBV_QP_ACCESS_FLAGS;
}

static int attributes_for_rtr(const struct cm_ib_connection *connection, struct ibv_qp_attr *attr)
{
    const struct cm_exchange *exchange = &connection->exchange;
    enum ibv_qp_type type = connection->id->qp_type;
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;

    attr->ah_attr = cm_address_vector(connection->id->device, &connection->path);
    attr->path_mtu = exchange->path_mtu;
    attr->dest_qp_num = exchange->remote_qp;
    attr->rq_psn = exchange->receive_psn;
    if (type != IBV_QPT_RC && type != IBV_QPT_XRC_RECV)
        return mask;
    attr->max_dest_rd_atomic = UTIL_MIN(exchange->responder_resources,
                                        verbs_limit(connection->id->device, PROFILE_MAX_RD_ATOM));
    /* A peer that counts its retries relies on the long wait; for the others it is only slow. */
    attr->min_rnr_timer =
        exchange->peer_rnr_retry_count % RNR_RETRY_ENDLESS ? RNR_TIMER_LONGEST : RNR_TIMER_SHORT;
    return mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

static int attributes_for_rts(const struct cm_ib_connection *connection, struct ibv_qp_attr *attr)
{
    const struct cm_exchange *exchange = &connection->exchange;
    const struct cm_id *id = connection->id;
    int mask = IBV_QP_STATE | IBV_QP_SQ_PSN;

    attr->sq_psn = exchange->send_psn;
    if (id->qp_type == IBV_QPT_UC)
        return mask;
    attr->timeout = id->has_ack_timeout ? id->ack_timeout : connection->path.ack_timeout;
    if (id->qp_type == IBV_QPT_XRC_RECV)
        return mask | IBV_QP_TIMEOUT;
    attr->retry_cnt = exchange->retry_count;
    attr->rnr_retry = exchange->rnr_retry_count;
    attr->max_rd_atomic =
        UTIL_MIN(exchange->initiator_depth, verbs_limit(id->device, PROFILE_MAX_RD_ATOM));
    return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
}

static int ib_qp_attributes(struct cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
    const struct cm_ib_connection *connection = connection_of(id);

    if (attr->qp_state == IBV_QPS_INIT || cm_is_datagram(id)) {
        *mask = attributes_for_init(id, attr);
        return 0;
    }
    if (attr->qp_state != IBV_QPS_RTR && attr->qp_state != IBV_QPS_RTS)
        return cm_refuse(id, EINVAL, "rdma_init_qp_attr knows only the states INIT, RTR and RTS");
    if (!connection || !connection->exchange.remote_id)
        return cm_wrong_state(id, "rdma_init_qp_attr for RTR or RTS",
                              "an id that has heard from its peer");
    *mask = attr->qp_state == IBV_QPS_RTR ? attributes_for_rtr(connection, attr)
                                          : attributes_for_rts(connection, attr);
    return 0;
}

const struct cm_handshake cm_ib_handshake = {
    .listen = cm_ib_listen,
    .connect = ib_connect,
    .accept = ib_accept,
    .reject = ib_reject,
    .disconnect = ib_disconnect,
    .qp_attributes = ib_qp_attributes,
    .destroy = ib_destroy,
    .forget = ib_forget,
    .confirm = ib_confirm,
    .notify = ib_notify,
};
