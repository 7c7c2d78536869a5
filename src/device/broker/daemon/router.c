#include "device/broker/daemon/router.h"

#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/endpoint.h"

#define WILL_PAUSE (100 * UTIL_MS)
#define BURST_PAUSE UTIL_MS

enum {
    MAX_CLAIMS = 1 << 18, /* of each kind, for one process */
    DREQ_TRIES = 8,
    REJ_TRIES = 2, /* nothing answers a REJ */
    BURST = 64,    /* a default socket buffer holds a few such bursts */
};

struct will {
    struct util_list node;
    struct broker_packet packet;
    uint32_t local_id, remote_id;
    unsigned tries;
    uint64_t due;
};

void broker_router_init(struct broker_router *router)
{
    util_list_init(&router->wills);
}

/* Stores a copy under the key, in place of what was there. */
static bool keep(struct util_table *table, uint32_t key, const void *value, size_t size)
{
    free(util_table_remove(table, key));
    void *copy = table->count < MAX_CLAIMS ? malloc(size) : NULL;
    if (copy && !util_table_put(table, key, memcpy(copy, value, size)))
        return true;
    free(copy);
    return false;
}

static bool keep_will(struct broker_claims *claims, const struct broker_message *message)
{
    struct verbena_cm last;

    if (!broker_packet_parse(&message->packet, &last))
        return false;
    struct will will = {
        .packet = message->packet,
        .local_id = last.local_id,
        .remote_id = last.remote_id,
        .tries = last.mad.attribute == VERBENA_CM_DREQ ? DREQ_TRIES : REJ_TRIES,
    };
    return keep(&claims->wills, message->key, &will, sizeof(will));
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
    case BROKER_WILL:
        return keep_will(claims, message);
    case BROKER_REVOKE:
        free(util_table_remove(&claims->wills, message->key));
        return true;
    default:
        return false;
    }
}

static void settle(struct broker_router *router, uint32_t local_id)
{
    struct will *will = util_table_remove(&router->unanswered, local_id);

    if (will)
        util_list_remove(&will->node);
    free(will);
}

void broker_router_bury(struct broker_router *router, uint8_t prefix)
{
    struct broker_claims *claims = &router->claims[prefix];

    util_table_for_each (slot, &claims->services)
        free(slot->value);
    util_table_for_each (slot, &claims->wills) {
        struct will *will = slot->value;

        settle(router, will->local_id);
        /* The list is in order of time, and this one is due now. */
        if (util_table_put(&router->unanswered, will->local_id, will))
            free(will);
        else
            util_list_append(router->wills.next, &will->node);
    }
    util_table_clear(&claims->services);
    util_table_clear(&claims->wills);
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
        util_table_for_each (slot, &router->claims[prefix].wills) {
            const struct will *will = slot->value;

            if (will->remote_id == remote_id &&
                util_address_equal(&will->packet.route.destination, peer))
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
    for (unsigned sent = 0; !util_list_empty(&router->wills); sent++) {
        struct will *will = util_list_first(&router->wills, struct will, node);
        struct broker_packet packet = will->packet;

        if (will->due > now)
            return will->due;
        if (sent == BURST)
            return now + BURST_PAUSE;
        will->due = now + WILL_PAUSE;
        util_list_remove(&will->node);
        util_list_append(&router->wills, &will->node);
        if (!--will->tries)
            settle(router, will->local_id);
        router->transmit(&packet);
    }
    return UTIL_NEVER;
}
