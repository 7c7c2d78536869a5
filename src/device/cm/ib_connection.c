/* Around an exchange: packets in and out, timers, exit messages, and reasons for --explain. */
#include <netinet/ip.h>
#include <stdlib.h>

#include "common/host/host.h"
#include "common/util/random.h"
#include "device/capture/capture.h"
#include "device/cm/ib.h"
#include "device/cm/presence.h"
#include "device/roce/roce.h"

/* The time for the rest of a killed container to die after its broker. */
#define DEATH_DELAY (200 * UTIL_MS)
#define STALL_WORTH_TELLING (2 * UTIL_SECOND)
#define RELISTEN_PATIENCE (2 * UTIL_SECOND)

enum {
    MAX_CONNECTIONS = 1 << 19,
};

static struct cm_ib_connection *connection_of(struct cm_exchange *exchange)
{
    return UTIL_CONTAINER(exchange, struct cm_ib_connection, exchange);
}

static uint64_t peer_key_of(struct cm_ib *ib, const struct in6_addr *peer, uint32_t remote_id)
{
    uint64_t key = ib->secret;

    for (size_t i = 0; i < UTIL_COUNT(peer->s6_addr32); i++) {
        key ^= peer->s6_addr32[i];
        key = util_seeded(&key);
    }
    return (key | UINT64_C(1) << 63) ^ remote_id;
}

/* Out */

static void transmit(struct cm_ib *ib, const struct verbena_route *route, const uint8_t *mad)
{
    struct broker_packet packet = {.route = *route};
    struct verbena_cm message;

    if (ib->lease->udp_fd >= 0 && !host_has_lost(&route->destination)) {
        roce_send_mad(ib->device, route, mad, VERBENA_MAD_SIZE);
    } else if (ib->device->port_active && !verbena_cm_parse(&message, mad, VERBENA_MAD_SIZE)) {
        broker_packet_build(&packet, &message);
        broker_route(ib->device->broker, &packet);
    }
}

void cm_ib_answer(struct cm_ib *ib, const struct broker_packet *packet,
                  const struct verbena_cm *answer)
{
    struct verbena_route route = broker_route_back(&packet->route);
    uint8_t mad[VERBENA_MAD_SIZE];

    route.hop_limit = IPDEFTTL;
    verbena_cm_build(mad, answer);
    transmit(ib, &route, mad);
}

static void on_send(struct cm_exchange *exchange, const uint8_t *mad)
{
    struct cm_ib *ib = connection_of(exchange)->ib;
    struct verbena_route route = connection_of(exchange)->path.route;
    route.flow_label = 0;

    transmit(ib, &route, mad);
}

static void set_exit_message(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    struct cm_ib *ib = connection_of(exchange)->ib;
    struct broker_packet packet = {.route = connection_of(exchange)->path.route};

    if (!message) {
        broker_cancel_on_exit(ib->device->broker, exchange->local_id);
        return;
    }
    broker_packet_build(&packet, message);
    broker_send_on_exit(ib->device->broker, exchange->local_id, &packet);
}

static void explain_rejection(const struct cm_id *id, int reason)
{
    const char *name = verbena_cm_reason_name(reason), *meaning = "";

    if (reason == VERBENA_CM_REJ_INVALID_SERVICE_ID)
        meaning = ": nothing listens on that address and port";
    else if (reason == VERBENA_CM_REJ_CONSUMER)
        meaning = ": the peer's program called rdma_reject, destroyed the id, or ended";
    else if (reason == VERBENA_CM_REJ_TIMEOUT)
        meaning = ": the peer gave up, destroyed the id, or ended";
    cm_explain(id, "rejected with reason %d (%s)%s", reason, name ? name : "unknown", meaning);
}

static void explain_unreachable(const struct cm_id *id, const struct cm_exchange *exchange,
                                int status)
{
    const unsigned seconds = CM_EXCHANGE_PATIENCE / UTIL_SECOND;

    if (status == VERBENA_SIDR_UNSUPPORTED)
        cm_explain(id, "unreachable: nothing listens on that address and port");
    else if (status > 0)
        cm_explain(id, "unreachable: the peer refused the query, with status %d", status);
    else if (exchange->extended)
        cm_explain(id, "unreachable: the peer asked us to wait, and its program never answered");
    else if (id->state == CM_ACCEPTED)
        cm_explain(id, "unreachable: the peer did not confirm the connection in %u s", seconds);
    else
        cm_explain(id,
                   "unreachable: no answer to the request in %u s; nothing serves UDP port %d "
                   "there, a firewall drops it, or the listener's backlog is full",
                   seconds, VERBENA_ROCE_PORT);
}

static void on_report(struct cm_exchange *exchange, enum cm_event_type type, int status,
                      const struct cm_parameters *parameters)
{
    struct cm_id *id = connection_of(exchange)->id;

    if (!id)
        return;
    if (type == CM_EVENT_REJECTED)
        explain_rejection(id, status);
    else if (type == CM_EVENT_UNREACHABLE)
        explain_unreachable(id, exchange, status);
    else if (type == CM_EVENT_DISCONNECTED && status)
        cm_explain(id, "disconnected, though the peer never answered the request to disconnect");
    cm_report(id, type, status, parameters);
}

/* A connection's life */

static void remember(const struct cm_ib_connection *connection)
{
    struct cm_ib *ib = connection->ib;
    bool rejected = connection->exchange.state == CM_EXCHANGE_ANSWERED;

    ib->past[ib->next_past++ % CM_IB_PAST_REQUESTS] = (struct past_request){
        .peer_key = connection->peer_key,
        .until = ib->engine->time + CM_EXCHANGE_PATIENCE,
        .reason = rejected ? VERBENA_CM_REJ_CONSUMER : VERBENA_CM_REJ_STALE_CONNECTION,
    };
}

void cm_ib_update(struct cm_ib_connection *connection)
{
    struct cm_ib *ib = connection->ib;
    const struct cm_exchange *exchange = &connection->exchange;
    bool wanted = connection->id || exchange->state == CM_EXCHANGE_DREQ_SENT;

    engine_timer_set(ib->engine, &connection->timer, wanted ? exchange->deadline : UTIL_NEVER);
    if (wanted)
        return;
    /* A query that comes again has lost its answer, and only the program can give another. */
    if (connection->peer_key && !exchange->datagram && exchange->state != CM_EXCHANGE_IDLE)
        remember(connection);
    util_table_remove(&ib->requests, connection->peer_key);
    util_table_remove(&ib->connections, exchange->local_id);
    free(connection);
    if (!ib->connections.count)
        cm_presence_hide(&ib->presence);
    broker_release(ib->device->broker);
}

/* Whether the silence is that of a process which does not run: the peer, or until now this one. */
static bool is_stalled(const struct cm_ib_connection *connection)
{
    struct cm_ib *ib = connection->ib;
    const struct cm_exchange *exchange = &connection->exchange;
    const struct cm_id *id = connection->id;

    if (!id || (exchange->state != CM_EXCHANGE_REQ_SENT && exchange->state != CM_EXCHANGE_REP_SENT))
        return false;
    return ib->engine->time > exchange->deadline + UTIL_SECOND ||
           cm_presence_is_stalled(&connection->path.route.destination,
                                  exchange->state == CM_EXCHANGE_REQ_SENT
                                      ? cm_presence_key(id->space, id->peer.port)
                                      : broker_id_prefix(exchange->remote_id));
}

static void on_timer(struct engine_timer *timer)
{
    struct cm_ib_connection *connection = UTIL_CONTAINER(timer, struct cm_ib_connection, timer);
    uint64_t now = connection->ib->engine->time;

    if (is_stalled(connection)) {
        connection->exchange.give_up =
            UTIL_MAX(connection->exchange.give_up, now + CM_EXCHANGE_PATIENCE);
        if (now > connection->opened + STALL_WORTH_TELLING)
            verbs_accommodate(connection->ib->device, NULL, VERBS_STOPPED_PEER,
                              "CM id %u: a process of the handshake does not run",
                              connection->id->handle);
    }
    cm_exchange_expire(&connection->exchange, now);
    cm_ib_update(connection);
}

/* A peer takes a recent ID for a repeat, so they come in a random order that visits each once. */
static uint32_t new_local_id(struct cm_ib *ib, uint8_t prefix)
{
    enum {
        SERIAL_MASK = 0xffffff
    };

    if (!ib->id_stride) {
        ib->id_stride = util_random() | 1;
        ib->last_id = util_random();
    }
    do
        ib->last_id = (uint32_t)prefix << 24 | ((ib->last_id + ib->id_stride) & SERIAL_MASK);
    while (util_table_get(&ib->connections, ib->last_id));
    return ib->last_id;
}

int cm_ib_open(struct cm *cm, struct verbs_device *device, const struct cm_path_record *path,
               bool needs_udp, struct cm_ib_connection **connection)
{
    static const struct cm_exchange_calls calls = {on_send, on_report, set_exit_message};
    int error = cm_ib_hold(cm, device, needs_udp);

    if (error)
        return error;
    struct cm_ib *ib = util_table_get(&cm->ib_devices, device->index);
    struct cm_ib_connection *made =
        ib->connections.count < MAX_CONNECTIONS ? malloc(sizeof(*made)) : NULL;
    uint32_t local_id = new_local_id(ib, ib->lease->prefix);
    if (!made || util_table_put(&ib->connections, local_id, made)) {
        free(made);
        broker_release(ib->device->broker);
        return -ENOMEM;
    }
    *made = (struct cm_ib_connection){
        .exchange.calls = &calls,
        .exchange.local_id = local_id,
        .exchange.receive_psn = util_random() & VERBENA_PSN_MASK,
        .exchange.guid = be64toh(verbs_device_guid(device)),
        .ib = ib,
        .path = *path,
        .opened = engine_now(ib->engine),
        .timer.expired = on_timer,
    };
    if (host_is_local(&path->route.destination))
        cm_presence_show(ib->engine, &ib->presence, ib->lease->scope, ib->lease->prefix);
    *connection = made;
    return 0;
}

int cm_ib_file(struct cm_ib_connection *connection, uint32_t remote_id)
{
    struct cm_ib *ib = connection->ib;
    connection->peer_key = peer_key_of(ib, &connection->path.route.destination, remote_id);
    return util_table_put(&ib->requests, connection->peer_key, connection);
}

/* In */

static void account_for(struct cm_ib *ib, const struct broker_packet *packet)
{
    const struct verbena_route *route = &packet->route;

    ib->device->counters.port->rx_packets++;
    ib->device->counters.port->rx_bytes +=
        util_frame_overhead(&route->source) + UTIL_UDP_HEADER_SIZE + BROKER_PACKET_SIZE;
    if (!capture_active)
        return;
    capture_received(route, packet->ip_id, packet->bytes, BROKER_PACKET_SIZE);
    capture_flush();
}

static struct cm_ib_connection *addressee(struct cm_ib *ib, const struct in6_addr *peer,
                                          const struct verbena_cm *message)
{
    uint16_t type = message->mad.attribute;
    uint32_t local_id = type == VERBENA_CM_SIDR_REP ? message->local_id : message->remote_id;
    struct cm_ib_connection *connection =
        local_id ? util_table_get(&ib->connections, local_id)
                 : util_table_get(&ib->requests, peer_key_of(ib, peer, message->local_id));

    return connection && util_address_equal(&connection->path.route.destination, peer) ? connection
                                                                                       : NULL;
}

/* The reason with which to reject a late copy of a REQ, or 0. */
static uint16_t recall(struct cm_ib *ib, const struct in6_addr *peer,
                       const struct verbena_cm *request)
{
    uint64_t key = peer_key_of(ib, peer, request->local_id);

    for (size_t i = 0; i < CM_IB_PAST_REQUESTS; i++)
        if (ib->past[i].peer_key == key && ib->past[i].until > ib->engine->time)
            return ib->past[i].reason;
    return 0;
}

static void on_unclaimed(struct cm_ib *ib, const struct broker_packet *packet,
                         const struct verbena_cm *message)
{
    uint16_t type = message->mad.attribute;
    uint16_t reason = type == VERBENA_CM_REQ ? recall(ib, &packet->route.source, message) : 0;
    struct verbena_cm answer;

    if (!reason && (type == VERBENA_CM_REQ || type == VERBENA_CM_SIDR_REQ)) {
        cm_ib_request(ib, packet, message);
    } else if (broker_answer_unclaimed(message, &answer)) {
        if (reason)
            answer.reason = reason;
        cm_ib_answer(ib, packet, &answer);
    }
}

/*
 * A server that we are connected to may be between two listeners: perftest's is, and counts on
 * winning the race. So for a while its lack of one is not final, and the REQ is simply repeated.
 */
static bool may_listen_again(const struct cm_ib_connection *asking, const struct verbena_cm *answer)
{
    struct cm_ib *ib = asking->ib;
    if (answer->mad.attribute != VERBENA_CM_REJ ||
        answer->reason != VERBENA_CM_REJ_INVALID_SERVICE_ID ||
        asking->exchange.state != CM_EXCHANGE_REQ_SENT ||
        ib->engine->time > asking->opened + RELISTEN_PATIENCE)
        return false;
    util_table_for_each (slot, &ib->connections) {
        const struct cm_ib_connection *other = slot->value;

        if (other->exchange.state == CM_EXCHANGE_ESTABLISHED && !other->peer_key &&
            other->exchange.service_id == asking->exchange.service_id &&
            util_address_equal(&other->path.route.destination, &asking->path.route.destination))
            return true;
    }
    return false;
}

/* A broker may serve several of our devices, and gives a wildcard listener's requests to any. */
static struct cm_ib *receiver_of(struct cm_ib *told, const struct broker_packet *packet)
{
    if (!verbs_devices->next)
        return told;
    struct cm_ib *own =
        util_table_get(&told->cm->ib_devices, cm_device_at(&packet->route.destination)->index);

    return own && broker_is_held(own->device->broker) ? own : told;
}

static void on_packet(struct broker_receiver *receiver, const struct broker_packet *packet)
{
    struct cm_ib *ib = receiver_of(UTIL_CONTAINER(receiver, struct cm_ib, receiver), packet);
    struct verbena_cm message;

    if (!ib->lease || !ib->device->port_active || !broker_packet_parse(packet, &message))
        return;
    account_for(ib, packet);
    uint64_t now = engine_now(ib->engine);
    struct cm_ib_connection *connection = addressee(ib, &packet->route.source, &message);
    if (!connection) {
        on_unclaimed(ib, packet, &message);
        return;
    }
    if (may_listen_again(connection, &message)) {
        verbs_count_accommodation(ib->device, NULL, VERBS_LATE_LISTENER);
        return;
    }
    cm_exchange_receive(&connection->exchange, &message, now);
    cm_ib_update(connection);
}

/* Nobody sends the disconnects of processes that died together with their broker. */
static void check_peers(struct engine_timer *timer)
{
    struct cm_ib *ib = UTIL_CONTAINER(timer, struct cm_ib, peer_check);
    util_table_for_each (slot, &ib->connections) {
        struct cm_ib_connection *connection = slot->value;
        struct cm_exchange *exchange = &connection->exchange;

        if (connection->id && exchange->remote_id && !exchange->datagram &&
            broker_prefix_is_vacant(ib->device->broker, &connection->path.route.destination,
                                    broker_id_prefix(exchange->remote_id))) {
            cm_exchange_peer_died(exchange, ib->engine->time);
            cm_ib_update(connection);
        }
    }
}

static void on_broker_replaced(struct broker_receiver *receiver)
{
    struct cm_ib *ib = UTIL_CONTAINER(receiver, struct cm_ib, receiver);
    engine_timer_set(ib->engine, &ib->peer_check, ib->engine->time + DEATH_DELAY);
}

static void on_fork(struct engine_hooks *hooks)
{
    struct cm_ib *ib = UTIL_CONTAINER(hooks, struct cm_ib, hooks);

    util_table_free_all(&ib->connections);
    util_table_clear(&ib->requests);
    cm_presence_hide(&ib->presence);
    ib->lease = NULL;
    ib->id_stride = 0;
}

int cm_ib_hold(struct cm *cm, struct verbs_device *device, bool needs_udp)
{
    struct cm_ib *ib = util_table_get(&cm->ib_devices, device->index);

    if (!ib) {
        ib = calloc(1, sizeof(*ib));
        if (!ib || util_table_put(&cm->ib_devices, device->index, ib)) {
            free(ib);
            return -ENOMEM;
        }
        ib->cm = cm;
        ib->device = device;
        ib->engine = device->engine;
        ib->receiver = (struct broker_receiver){on_packet, on_broker_replaced};
        ib->hooks.forked = on_fork;
        ib->secret = util_random();
        ib->peer_check.expired = check_peers;
        engine_add_hooks(ib->engine, &ib->hooks);
        broker_set_receiver(device->broker, &ib->receiver);
    }
    return broker_hold(device->broker, needs_udp, &ib->lease);
}
