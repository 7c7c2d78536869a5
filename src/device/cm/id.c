/* The life of an id: its handle, state and options, and how messages name it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/counters/counters.h"
#include "common/util/log.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "device/cm/internal.h"
#include "device/cm/port.h"
#include "device/engine/pause.h"
#include "device/verbs/publish.h"
#include "device/verbs/transport.h"

enum {
    MAX_IDS = 1 << 18,
    MAX_ACK_TIMEOUT = 31,
};

static const struct {
    const char *phrase;
    enum counters_endpoint_state shown;
    enum snapshot_cm_state published;
} states[] = {
    [CM_IDLE] = {"has no address", COUNTERS_ENDPOINT_IDLE, SNAPSHOT_CM_IDLE},
    [CM_BOUND] = {"is bound", COUNTERS_ENDPOINT_BOUND, SNAPSHOT_CM_IDLE},
    [CM_LISTENING] = {"is listening", COUNTERS_ENDPOINT_LISTEN, SNAPSHOT_CM_LISTENING},
    [CM_RESOLVING] = {"is still resolving its address", COUNTERS_ENDPOINT_BOUND, SNAPSHOT_CM_IDLE},
    [CM_ADDRESS_RESOLVED] = {"has a resolved address and no route", COUNTERS_ENDPOINT_RESOLVED,
                             SNAPSHOT_CM_RESOLVED},
    [CM_ROUTE_RESOLVED] = {"has a resolved route", COUNTERS_ENDPOINT_RESOLVED,
                           SNAPSHOT_CM_RESOLVED},
    [CM_CONNECTING] = {"is connecting", COUNTERS_ENDPOINT_CONNECTING, SNAPSHOT_CM_CONNECTING},
    [CM_RESPONDED] = {"is waiting for rdma_establish", COUNTERS_ENDPOINT_CONNECTING,
                      SNAPSHOT_CM_ACCEPTED},
    [CM_REQUESTED] = {"is waiting for rdma_accept", COUNTERS_ENDPOINT_CONNECTING,
                      SNAPSHOT_CM_REQUESTED},
    [CM_ACCEPTED] = {"has been accepted", COUNTERS_ENDPOINT_CONNECTING, SNAPSHOT_CM_ACCEPTED},
    [CM_CONNECTED] = {"is connected", COUNTERS_ENDPOINT_ESTABLISHED, SNAPSHOT_CM_CONNECTED},
    [CM_DISCONNECTING] = {"is disconnecting", COUNTERS_ENDPOINT_DISCONNECTING, SNAPSHOT_CM_CLOSED},
    [CM_CLOSED] = {"has lost or ended its connection", COUNTERS_ENDPOINT_CLOSED,
                   SNAPSHOT_CM_CLOSED},
};

static void end_wait(struct cm_id *id)
{
    engine_timer_cancel(id->engine, &id->timer);
    util_close(&id->bound_marker);
}

/* The slots of the counters stay as they are: they are the parent's. */
static void on_fork(struct engine_hooks *hooks)
{
    struct cm *cm = UTIL_CONTAINER(hooks, struct cm, hooks);

    util_table_for_each (slot, &cm->ids)
        cm_forget_events(slot->value);
    util_table_for_each (slot, &cm->ids) {
        struct cm_id *id = slot->value;

        if (id->handshake_state)
            cm->handshake->forget(id);
        end_wait(id);
        cm_leave_all(id);
        cm_port_release(id);
        free(id);
    }
    util_table_clear(&cm->ids);
    cm->busy = false;
}

void cm_init(struct cm *cm, const struct cm_handshake *handshake, bool separate_ports)
{
    cm->engine = verbs_devices->engine;
    cm->handshake = handshake;
    cm->separate_ports = separate_ports;
    cm->hooks.forked = on_fork;
    util_list_init(&cm->ib_listeners);
    engine_enter(cm->engine);
    engine_add_hooks(cm->engine, &cm->hooks);
    verbs_devices->links.failed_over = cm_on_failover;
    verbs_devices->links.context = cm;
    engine_leave(cm->engine);
}

void cm_enter(struct cm *cm)
{
    engine_enter(cm->engine);
    while (cm->busy)
        engine_sleep(cm->engine, 200 * UTIL_US);
    cm->busy = true;
}

void cm_leave(struct cm *cm)
{
    cm->busy = false;
    engine_leave(cm->engine);
}

struct cm_id *cm_allocate(struct cm *cm, enum cm_space space, enum ibv_qp_type qp_type)
{
    struct cm_id *id = cm->ids.count < MAX_IDS ? malloc(sizeof(*id)) : NULL;

    if (!id)
        return NULL;
    do
        cm->last_id = cm->last_id % INT32_MAX + 1;
    while (cm_find(cm, cm->last_id));
    *id = (struct cm_id){.cm = cm,
                         .engine = cm->engine,
                         .device = verbs_devices,
                         .handle = cm->last_id,
                         .space = space,
                         .qp_type = qp_type,
                         .bound_marker = -1};
    util_list_init(&id->channel_node);
    util_list_init(&id->events);
    util_list_init(&id->groups);
    if (util_table_put(&cm->ids, id->handle, id)) {
        free(id);
        return NULL;
    }
    id->shown = snapshot_add_cm_id(verbs_snapshot());
    return id;
}

static int qp_type_for(unsigned space, unsigned wanted)
{
    switch (space) {
    case CM_SPACE_TCP:
        return IBV_QPT_RC;
    case CM_SPACE_UDP:
    case CM_SPACE_IPOIB:
        return IBV_QPT_UD;
    case CM_SPACE_IB:
        return (int)wanted;
    default:
        return util_refuse(EINVAL, "rdma_create_id: 0x%x is not a port space", space);
    }
}

int cm_create(struct cm_channel *channel, uint64_t cookie, unsigned space, unsigned qp_type,
              struct cm_id **id)
{
    int type = qp_type_for(space, qp_type);

    if (type < 0)
        return type;
    *id = cm_allocate(channel->cm, space, type);
    if (!*id)
        return util_refuse(ENOMEM, "rdma_create_id: the process has %u ids, and the limit is %d",
                           channel->cm->ids.count, MAX_IDS);
    (*id)->cookie = cookie;
    cm_migrate(*id, channel);
    return 0;
}

void cm_destroy(struct cm_id *id)
{
    if (id->handshake_state)
        id->cm->handshake->destroy(id);
    end_wait(id);
    cm_drop_events(id, NULL);
    cm_leave_all(id);
    cm_port_release(id);
    cm_set_device(id, NULL);
    util_list_remove(&id->channel_node);
    util_table_remove(&id->cm->ids, id->handle);
    verbs_unpublish(&id->shown->block);
    free(id);
}

struct cm_id *cm_find(const struct cm *cm, uint32_t handle)
{
    return util_table_get(&cm->ids, handle);
}

void cm_set_device(struct cm_id *id, struct verbs_device *device)
{
    if (id->slot && id->device != device) {
        counters_endpoint_release(&id->device->counters, id->slot);
        id->slot = NULL;
    }
    id->device = device;
    if (device)
        cm_note_interface(id);
}

void cm_start_wait(struct cm_id *id, void (*expired)(struct engine_timer *timer), uint64_t delay)
{
    id->wait_start = engine_now(id->engine);
    id->timer.expired = expired;
    engine_timer_set(id->engine, &id->timer, id->wait_start + delay);
}

static void publish(const struct cm_id *id)
{
    struct snapshot_cm_id *shown = id->shown;

    shown->local = id->local.address;
    shown->local_port = id->local.port;
    shown->peer = id->peer.address;
    shown->peer_port = id->peer.port;
    shown->port = id->device->shown_port->block.id;
    shown->qp_number = id->qp_number;
    shown->state_time = engine_now(id->engine);
    shown->state = states[id->state].published;
}

void cm_set_state(struct cm_id *id, enum cm_state state)
{
    id->state = state;
    end_wait(id);
    if (!id->slot) {
        verbs_show_counters(id->device);
        id->slot = counters_endpoint_acquire(&id->device->counters);
    }
    id->slot->local = id->local.address;
    id->slot->local_port = id->local.port;
    id->slot->peer = id->peer.address;
    id->slot->peer_port = id->peer.port;
    id->slot->port_space = id->space;
    id->slot->qp = id->qp_number;
    id->slot->state = states[state].shown;
    publish(id);
}

int cm_set_option(struct cm_id *id, enum cm_option option, int value)
{
    switch (option) {
    case CM_OPTION_TOS:
        id->tos = value;
        return 0;
    case CM_OPTION_REUSE_ADDRESS:
        if (id->state != CM_IDLE && (!value || id->state == CM_LISTENING))
            return cm_wrong_state(id, "RDMA_OPTION_ID_REUSEADDR", "an id that is not bound");
        id->reuse_address = value;
        return 0;
    case CM_OPTION_IPV6_ONLY:
        if (id->state != CM_IDLE && id->state != CM_BOUND)
            return cm_wrong_state(id, "RDMA_OPTION_ID_AFONLY", "an id that is at most bound");
        id->has_ipv6_only = true;
        return cm_port_set_ipv6_only(id, value);
    case CM_OPTION_ACK_TIMEOUT:
        if (id->qp_type != IBV_QPT_RC && id->qp_type != IBV_QPT_XRC_SEND)
            return cm_refuse(id, EINVAL, "RDMA_OPTION_ID_ACK_TIMEOUT is for reliable connections");
        id->ack_timeout = UTIL_MIN(value, MAX_ACK_TIMEOUT);
        id->has_ack_timeout = true;
        return 0;
    }
    return -ENOSYS;
}

/* Messages */

static int explain(const struct cm_id *id, int error, const char *reason)
{
    struct util_endpoint_text local = util_endpoint_text(&id->local.address, id->local.port);
    struct util_endpoint_text peer = util_endpoint_text(&id->peer.address, id->peer.port);

    if (id->state == CM_IDLE)
        return util_refuse(error, "CM id %u: %s", id->handle, reason);
    if (IN6_IS_ADDR_UNSPECIFIED(&id->peer.address))
        return util_refuse(error, "CM id %u (%s): %s", id->handle, local.text, reason);
    return util_refuse(error, "CM id %u (%s, peer %s): %s", id->handle, local.text, peer.text,
                       reason);
}

void cm_explain(const struct cm_id *id, const char *format, ...)
{
    char reason[512];

    UTIL_FORMAT(reason, format);
    explain(id, 0, reason);
}

int cm_refuse(const struct cm_id *id, int error, const char *format, ...)
{
    char reason[512];

    UTIL_FORMAT(reason, format);
    return explain(id, error, reason);
}

int cm_wrong_state(const struct cm_id *id, const char *call, const char *needs)
{
    return cm_refuse(id, EINVAL, "%s needs %s, and this one %s", call, needs,
                     states[id->state].phrase);
}
