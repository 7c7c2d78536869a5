#include "device/broker/daemon/router.h"

#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"

#define RESEND_PAUSE (100 * UTIL_MS)
#define BURST_PAUSE UTIL_MS

enum {
    MAX_CLAIMS = 1 << 18, /* of each kind, for one process */
    DREQ_TRIES = 8,
    REJ_TRIES = 2, /* nothing answers a REJ */
    BURST = 64,    /* a default socket buffer holds a few such bursts */
};

struct exit_message {
    struct util_list node;
    struct broker_packet packet;
    uint32_t local_id, remote_id;
    unsigned tries;
    uint64_t due;
};

void broker_router_init(struct broker_router *router)
{
    util_list_init(&router->exit_messages);
}

/* Stores a copy under the key, in place of what was there. */
static bool keep(struct util_table *table, uint32_t key, const void *value, size_t size)
{
    return (table->count < MAX_CLAIMS || util_table_get(table, key)) &&
           util_table_put_copy(table, key, value, size);
}

static bool keep_exit_message(struct broker_claims *claims, const struct broker_message *message)
{
    struct verbena_cm last;

    if (!broker_packet_parse(&message->packet, &last))
        return false;
    struct exit_message exit_message = {
        .packet = message->packet,
        .local_id = last.local_id,
        .remote_id = last.remote_id,
        .tries = last.mad.attribute == VERBENA_CM_DREQ ? DREQ_TRIES : REJ_TRIES,
    };
    return keep(&claims->exit_messages, message->key, &exit_message, sizeof(exit_message));
}

bool broker_router_note(struct broker_router *router, uint8_t prefix,
                        const struct broker_message *message)
{
    struct broker_claims *claims = &router->claims[prefix];

    switch (message->type) {
    case BROKER_LISTEN:
        return keep(&claims->services, message->key, &message->service, sizeof(message->service));
    case BROKER_UNLISTEN:
        free(util_table_remove(&claims->services, message->key));
        return true;
    case BROKER_ON_EXIT:
        return keep_exit_message(claims, message);
    case BROKER_CANCEL:
        free(util_table_remove(&claims->exit_messages, message->key));
        return true;
    default:
        return false;
    }
}

static void settle(struct broker_router *router, uint32_t local_id)
{
    struct exit_message *exit_message = util_table_remove(&router->unanswered, local_id);

    if (exit_message)
        util_list_remove(&exit_message->node);
    free(exit_message);
}

void broker_router_disconnect(struct broker_router *router, uint8_t prefix)
{
    struct broker_claims *claims = &router->claims[prefix];

    util_table_for_each (slot, &claims->exit_messages) {
        struct exit_message *exit_message = slot->value;

        settle(router, exit_message->local_id);
        /* The list is in order of time, and this one is due now. */
        if (util_table_put(&router->unanswered, exit_message->local_id, exit_message))
            free(exit_message);
        else
            util_list_append(router->exit_messages.next, &exit_message->node);
    }
    util_table_free_all(&claims->services);
    util_table_clear(&claims->exit_messages);
    claims->present = false;
}

/* The next two return a prefix, or 0. */
static uint8_t find_listener(const struct broker_router *router, const struct verbena_cm *request)
{
    struct verbena_cm_ip header;

    if (verbena_cm_ip_parse(&header, request->private_data, request->private_length))
        return 0;
    for (unsigned prefix = 1; prefix < BROKER_SOCKETS; prefix++)
        util_table_for_each (slot, &router->claims[prefix].services)
            if (broker_service_covers(slot->value, request->service_id, &header.destination))
                return prefix;
    return 0;
}

static uint8_t find_connection(const struct broker_router *router, const struct in6_addr *peer,
                               uint32_t remote_id)
{
    for (unsigned prefix = 1; prefix < BROKER_SOCKETS; prefix++)
        util_table_for_each (slot, &router->claims[prefix].exit_messages) {
            const struct exit_message *exit_message = slot->value;

            if (exit_message->remote_id == remote_id &&
                util_address_equal(&exit_message->packet.route.destination, peer))
                return prefix;
        }
    return 0;
}

static uint8_t find_owner(const struct broker_router *router, const struct in6_addr *peer,
                          const struct verbena_cm *message)
{
    uint8_t prefix;

    switch (message->mad.attribute) {
    case VERBENA_CM_REQ:
        /* A repeat may outlive the listener, and must not then be rejected. */
        prefix = find_listener(router, message);
        return prefix ? prefix : find_connection(router, peer, message->local_id);
    case VERBENA_CM_SIDR_REQ:
        return find_listener(router, message);
    case VERBENA_CM_SIDR_REP:
        return broker_id_prefix(message->local_id);
    case VERBENA_CM_REJ:
        /* A peer that gives up before our answer does not know our ID. */
        if (!message->remote_id)
            return find_connection(router, peer, message->local_id);
        UTIL_FALLTHROUGH;
    default:
        return broker_id_prefix(message->remote_id);
    }
}

bool broker_router_route(struct broker_router *router, const struct broker_packet *packet)
{
    struct verbena_cm message;

    if (!broker_packet_parse(packet, &message))
        return true;
    if (message.mad.attribute == VERBENA_CM_DREP)
        settle(router, message.remote_id);
    uint8_t prefix = find_owner(router, &packet->route.source, &message);
    if (!router->claims[prefix].present)
        return false;
    router->deliver(prefix, packet);
    return true;
}

void broker_router_refuse(struct broker_router *router, const struct broker_packet *packet)
{
    struct broker_packet back = {.route = broker_route_back(&packet->route)};
    struct verbena_cm message, answer;

    if (!broker_packet_parse(packet, &message) || !broker_answer_unclaimed(&message, &answer))
        return;
    broker_packet_build(&back, &answer);
    router->transmit(&back);
}

uint64_t broker_router_run(struct broker_router *router, uint64_t now)
{
    for (unsigned sent = 0; !util_list_empty(&router->exit_messages); sent++) {
        struct exit_message *exit_message =
            util_list_first(&router->exit_messages, struct exit_message, node);
        struct broker_packet packet = exit_message->packet;

        if (exit_message->due > now)
            return exit_message->due;
        if (sent == BURST)
            return now + BURST_PAUSE;
        exit_message->due = now + RESEND_PAUSE;
        util_list_remove(&exit_message->node);
        util_list_append(&router->exit_messages, &exit_message->node);
        if (!--exit_message->tries)
            settle(router, exit_message->local_id);
        router->transmit(&packet);
    }
    return UTIL_NEVER;
}
