#include "device/roce/handover.h"

#include <stdlib.h>

#include "common/host/user.h"
#include "common/util/sys.h"
#include "device/broker/protocol.h"

#define RETRY_PAUSE UTIL_SECOND

/* It comes with the table's file. One byte in return says that the table is mapped. */
struct offer {
    uint32_t version, prefix;
};

/* Another process's table. */
struct held {
    struct roce_handovers *handovers;
    struct util_list node;
    struct engine_watch watch;
    const struct broker_acks *acks; /* NULL until the offer has come */
    uint8_t prefix;
};

/* Giving */

void roce_handover_end(struct roce_handover *handover)
{
    if (!handover->connected)
        return;
    handover->connected = handover->peer->has_final_acks = false;
    util_list_remove(&handover->node);
    engine_unwatch(handover->peer->roce->engine, &handover->watch);
    util_close(&handover->watch.fd);
}

void roce_handover_check(struct roce_handover *handover)
{
    if (!handover->connected)
        return;
    long result = util_recv(handover->watch.fd, &(char){0}, 1, MSG_DONTWAIT);

    if (result > 0)
        handover->peer->has_final_acks = true;
    else if (result != -EAGAIN)
        roce_handover_end(handover);
}

static bool on_answer(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    roce_handover_check(UTIL_CONTAINER(watch, struct roce_handover, watch));
    return false;
}

void roce_handover_begin(struct roce_handovers *handovers, struct roce_handover *handover)
{
    const struct broker_lease *lease = handovers->barriers->lease;
    struct engine *engine = handover->peer->roce->engine;

    if (!handover->peer->local || handover->connected || engine->time < handover->retry_time)
        return;
    int saved = errno, fd = roce_barrier_connect(handovers->barriers, handover->peer);
    struct offer offer = {BROKER_VERSION, lease->prefix};

    handover->retry_time = engine->time + RETRY_PAUSE;
    handover->watch = (struct engine_watch){.ready = on_answer, .fd = fd};
    handover->connected = fd >= 0 && host_peer_is_own_user(fd) &&
                          !util_send_files(fd, &offer, sizeof(offer), &lease->acks_fd, 1) &&
                          !engine_watch(engine, &handover->watch, EPOLLIN);
    if (handover->connected)
        util_list_append(&handovers->given, &handover->node);
    else
        util_close(&handover->watch.fd);
    errno = saved;
}

/* Holding */

static void release(struct held *held)
{
    util_list_remove(&held->node);
    engine_unwatch(held->handovers->barriers->roce->engine, &held->watch);
    util_close(&held->watch.fd);
    broker_acks_unmap(held->acks);
    free(held);
}

static void take_acks(const struct held *held)
{
    for (uint32_t i = 0; i < held->acks->used && i < BROKER_MAX_ACKS; i++) {
        const struct broker_ack *entry = &held->acks->entries[i];
        uint64_t state = __atomic_load_n(&entry->state, __ATOMIC_ACQUIRE);
        struct verbena_route route = {.source = entry->local, .destination = entry->remote};
        uint32_t qp_number = entry->dest_qp;

        /* A process that has only dropped us as its peer may be giving the entry to another QP. */
        util_full_fence();
        if (state && state == __atomic_load_n(&entry->state, __ATOMIC_RELAXED))
            roce_receive_final_ack(held->handovers->barriers->roce, &route, held->prefix, qp_number,
                                   (uint32_t)state);
    }
}

void roce_handovers_take_from(struct roce_handovers *handovers, uint8_t prefix)
{
    util_list_for_each (held, &handovers->held, struct held, node)
        if (held->acks && held->prefix == prefix)
            take_acks(held);
}

/* Returns false if the connection brings no table, as one that only looks at our process does not.
 */
static bool take_offer(struct held *held)
{
    struct offer offer;
    int fd;
    long size = util_receive_files(held->watch.fd, &offer, sizeof(offer), &fd, 1, 0);

    if (size == sizeof(offer) && offer.version == BROKER_VERSION) {
        held->acks = broker_acks_map(fd);
        held->prefix = (uint8_t)offer.prefix;
    }
    util_close(&fd);
    if (held->acks)
        util_send(held->watch.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return held->acks || size == -EAGAIN;
}

static bool on_held(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct held *held = UTIL_CONTAINER(watch, struct held, watch);
    struct roce_barriers *barriers = held->handovers->barriers;

    if (!held->acks && take_offer(held))
        return false;
    if (held->acks) {
        /* An ACK must not overtake the responses that went before it. */
        barriers->catch_up(barriers->roce);
        take_acks(held);
        roce_for_each (roce, barriers->roce)
            roce_receive_done(roce);
    }
    release(held);
    return true;
}

static bool on_connection(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct roce_handovers *handovers = UTIL_CONTAINER(watch, struct roce_handovers, listener.watch);
    struct engine *engine = handovers->barriers->roce->engine;
    int fd = broker_accept(watch->fd);
    struct held *held = fd < 0 ? NULL : malloc(sizeof(*held));

    if (fd < 0 && fd != -EACCES && fd != -EAGAIN)
        engine_listener_back_off(engine, &handovers->listener);
    if (!held) {
        util_close(&fd);
        return false;
    }
    *held = (struct held){.handovers = handovers, .watch = {.ready = on_held, .fd = fd}};
    util_list_append(&handovers->held, &held->node);
    if (engine_watch(engine, &held->watch, EPOLLIN) || !take_offer(held))
        release(held);
    return false;
}

void roce_handovers_init(struct roce_handovers *handovers, struct roce_barriers *barriers)
{
    *handovers = (struct roce_handovers){.barriers = barriers,
                                         .listener.watch = {.ready = on_connection, .fd = -1}};
    util_list_init(&handovers->given);
    util_list_init(&handovers->held);
}

int roce_handovers_open(struct roce_handovers *handovers)
{
    struct engine_watch *watch = &handovers->listener.watch;

    watch->fd = handovers->barriers->listener;
    return watch->fd < 0 ? 0 : engine_watch(handovers->barriers->roce->engine, watch, EPOLLIN);
}

void roce_handovers_close(struct roce_handovers *handovers)
{
    engine_listener_stop(handovers->barriers->roce->engine, &handovers->listener);
    util_list_for_each (handover, &handovers->given, struct roce_handover, node)
        roce_handover_end(handover);
    util_list_for_each (held, &handovers->held, struct held, node)
        release(held);
}
