/*
 * The calls of librdmacm. Whether its functions call each other through ours depends on how it was
 * linked, so only the outermost call is followed, and the id is read when that returns.
 */
#include "watch/layer/snapshot.h"

/* The thread is inside a call. It stays set if that is cancelled, so it is not the only sign. */
static WATCH_THREAD_LOCAL bool inside;

/* WATCH_REAL, and the whole of a call that librdmacm makes for itself. */
#define CM_REAL(function, failure, ...)         \
    WATCH_REAL(function, failure);              \
    if (is_nested(__builtin_return_address(0))) \
    return real(__VA_ARGS__)

static bool is_nested(const void *caller)
{
    /* After a tail call in librdmacm, the return address is in our wrapper of the outer one. */
    return inside && (watch_code_is_in(caller, "librdmacm") || watch_code_is_ours(caller));
}

static void enter(struct watch_call *call, bool may_sleep)
{
    (may_sleep ? watch_before_waiting : watch_before)(call);
    inside = true;
}

static void leave(struct watch_call *call, int error)
{
    inside = false;
    watch_returned(call, error);
}

static struct watch_cm_id *find_id(const struct rdma_cm_id *handle)
{
    return watch_find(handle, WATCH_CM_ID);
}

WATCH_EXPORT struct rdma_event_channel *rdma_create_event_channel(void)
{
    CM_REAL(rdma_create_event_channel, NULL);
    struct watch_call call = WATCH_CALL(rdma_create_event_channel, NULL);

    enter(&call, false);
    struct rdma_event_channel *handle = real();

    leave(&call, watch_error_if_null(handle));
    struct watch_cm_channel *channel = handle ? watch_new(WATCH_CM_CHANNEL, handle, NULL) : NULL;

    if (channel) {
        channel->fd = handle->fd;
        watch_add(&call, &channel->object);
    }
    watch_after(&call);
    return handle;
}

WATCH_EXPORT void rdma_destroy_event_channel(struct rdma_event_channel *handle)
{
    __auto_type real = WATCH_NEXT(rdma_destroy_event_channel);
    struct watch_call call =
        WATCH_CALL(rdma_destroy_event_channel, watch_find(handle, WATCH_CM_CHANNEL));

    if (call.object)
        watch_before_destroying(&call);
    if (real)
        real(handle);
    if (call.object)
        watch_after_destroying(&call, 0);
}

static int id_made(struct watch_call *call, int result, struct rdma_cm_id *const *handle,
                   enum watch_cm_state state)
{
    leave(call, watch_error(result));
    struct watch_cm_id *id = result ? NULL : watch_id_created(call, *handle, state);

    if (id && (*handle)->event)
        watch_note_cm_event(id, (*handle)->event);
    watch_after(call);
    return result;
}

WATCH_EXPORT int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **handle,
                                void *context, enum rdma_port_space space)
{
    CM_REAL(rdma_create_id, -1, channel, handle, context, space);
    struct watch_call call = WATCH_CALL(rdma_create_id, watch_find(channel, WATCH_CM_CHANNEL));

    enter(&call, false);
    return id_made(&call, real(channel, handle, context, space), handle, WATCH_CM_IDLE);
}

WATCH_EXPORT int rdma_create_ep(struct rdma_cm_id **handle, struct rdma_addrinfo *address,
                                struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    CM_REAL(rdma_create_ep, -1, handle, address, pd, attr);
    struct watch_call call = WATCH_CALL(rdma_create_ep, NULL);

    enter(&call, true);
    return id_made(&call, real(handle, address, pd, attr), handle,
                   address->ai_flags & RAI_PASSIVE ? WATCH_CM_BOUND : WATCH_CM_RESOLVED);
}

WATCH_EXPORT int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **handle)
{
    CM_REAL(rdma_get_request, -1, listener, handle);
    struct watch_call call = WATCH_CALL(rdma_get_request, find_id(listener));

    enter(&call, true);
    return id_made(&call, real(listener, handle), handle, WATCH_CM_REQUESTED);
}

WATCH_EXPORT int rdma_destroy_id(struct rdma_cm_id *handle)
{
    CM_REAL(rdma_destroy_id, -1, handle);
    struct watch_call call = WATCH_CALL(rdma_destroy_id, find_id(handle));

    watch_before_destroying(&call);
    inside = true;
    int result = real(handle);

    inside = false;
    watch_after_destroying(&call, watch_error(result));
    return result;
}

WATCH_EXPORT void rdma_destroy_ep(struct rdma_cm_id *handle)
{
    __auto_type real = WATCH_NEXT(rdma_destroy_ep);
    struct watch_call call = WATCH_CALL(rdma_destroy_ep, find_id(handle));
    bool was_inside = inside;

    if (call.object)
        watch_before_destroying(&call);
    inside = true;
    if (real)
        real(handle);
    inside = was_inside;
    if (call.object)
        watch_after_destroying(&call, 0);
}

/* A call on an id. Another thread may get its event, and destroy the id, before it returns. */
struct step {
    struct watch_call call;
    enum watch_cm_state before, during;
    uint64_t serial;
};

#define SAME_STATE ((enum watch_cm_state)(WATCH_CM_CLOSED + 1))

static void begin_step(struct step *step)
{
    struct watch_cm_id *id = (struct watch_cm_id *)step->call.object;
    bool connects = step->call.verb == WATCH_rdma_connect || step->call.verb == WATCH_rdma_accept;

    if (id) {
        WATCH_HOLD(&watch.lock);
        step->serial = id->object.serial;
        step->before = id->state;
        if (step->during != SAME_STATE && (id->state != WATCH_CM_CLOSED || connects))
            id->state = step->during;
        if (connects && step->call.connect) {
            id->ours = *step->call.connect;
            id->ours.private_data = NULL;
            id->has_ours = true;
        }
        watch_sync_id(id);
    }
    enter(&step->call, id && !id->channel);
}

/* Returns the event of a synchronous call, or NULL. */
static const struct rdma_cm_event *settle_step(const struct step *step, struct watch_cm_id *id)
{
    WATCH_HOLD(&watch.lock);
    bool failed = step->call.error;

    if (id->object.serial != step->serial || id->object.dying)
        return NULL;
    if (failed && id->state == step->during)
        id->state = step->before;
    watch_sync_id(id);
    /* The peer of an iWARP QP may send at once, so the program may post at once. */
    if (!failed && step->call.verb == WATCH_rdma_accept && id->qp && id->device &&
        id->device->is_iwarp && id->qp->state < IBV_QPS_RTS) {
        id->qp->state = IBV_QPS_RTS;
        watch_changed(&id->qp->object);
    }
    const struct rdma_cm_event *event = ((struct rdma_cm_id *)id->object.handle)->event;

    if (id->channel || !event || step->during == SAME_STATE)
        return NULL;
    return !failed || event->status ? event : NULL;
}

static int end_step(struct step *step, int result)
{
    struct watch_cm_id *id = (struct watch_cm_id *)step->call.object;

    leave(&step->call, watch_error(result));
    const struct rdma_cm_event *event = id ? settle_step(step, id) : NULL;

    if (event)
        watch_note_cm_event(id, event);
    watch_after(&step->call);
    return result;
}

/* The whole of a call on `handle`, which puts it in a state unless it fails. */
#define STEP(verb, state, real_call, ...)                                                       \
    ({                                                                                          \
        struct step step = {WATCH_CALL(verb, find_id(handle), __VA_ARGS__), .during = (state)}; \
        step.call.name = __func__;                                                              \
        begin_step(&step);                                                                      \
        end_step(&step, real_call);                                                             \
    })

WATCH_EXPORT int rdma_migrate_id(struct rdma_cm_id *handle, struct rdma_event_channel *channel)
{
    CM_REAL(rdma_migrate_id, -1, handle, channel);

    return STEP(rdma_migrate_id, SAME_STATE, real(handle, channel));
}

WATCH_EXPORT int rdma_bind_addr(struct rdma_cm_id *handle, struct sockaddr *address)
{
    CM_REAL(rdma_bind_addr, -1, handle, address);

    return STEP(rdma_bind_addr, WATCH_CM_BOUND, real(handle, address), .address = address);
}

WATCH_EXPORT int rdma_resolve_addr(struct rdma_cm_id *handle, struct sockaddr *source,
                                   struct sockaddr *peer, int timeout)
{
    CM_REAL(rdma_resolve_addr, -1, handle, source, peer, timeout);

    return STEP(rdma_resolve_addr, WATCH_CM_RESOLVING, real(handle, source, peer, timeout),
                .address = peer);
}

WATCH_EXPORT int rdma_resolve_route(struct rdma_cm_id *handle, int timeout)
{
    CM_REAL(rdma_resolve_route, -1, handle, timeout);

    return STEP(rdma_resolve_route, WATCH_CM_RESOLVING, real(handle, timeout));
}

WATCH_EXPORT int rdma_listen(struct rdma_cm_id *handle, int backlog)
{
    CM_REAL(rdma_listen, -1, handle, backlog);

    return STEP(rdma_listen, WATCH_CM_LISTENING, real(handle, backlog), .number = backlog);
}

WATCH_EXPORT int rdma_create_qp(struct rdma_cm_id *handle, struct ibv_pd *pd,
                                struct ibv_qp_init_attr *attr)
{
    CM_REAL(rdma_create_qp, -1, handle, pd, attr);
    struct ibv_qp_init_attr_ex asked = watch_qp_attributes(pd, attr);

    return STEP(rdma_create_qp, SAME_STATE, real(handle, pd, attr), .create_qp = &asked);
}

WATCH_EXPORT int rdma_create_qp_ex(struct rdma_cm_id *handle, struct ibv_qp_init_attr_ex *attr)
{
    CM_REAL(rdma_create_qp_ex, -1, handle, attr);
    struct ibv_qp_init_attr_ex asked = watch_qp_attributes_ex(attr);

    return STEP(rdma_create_qp, SAME_STATE, real(handle, attr), .create_qp = &asked);
}

WATCH_EXPORT void rdma_destroy_qp(struct rdma_cm_id *handle)
{
    __auto_type real = WATCH_NEXT(rdma_destroy_qp);

    if (real && is_nested(__builtin_return_address(0)))
        real(handle);
    else if (real)
        STEP(rdma_destroy_qp, SAME_STATE, (real(handle), 0));
}

WATCH_EXPORT int rdma_connect(struct rdma_cm_id *handle, struct rdma_conn_param *parameters)
{
    CM_REAL(rdma_connect, -1, handle, parameters);

    return STEP(rdma_connect, WATCH_CM_CONNECTING, real(handle, parameters), .connect = parameters);
}

WATCH_EXPORT int rdma_accept(struct rdma_cm_id *handle, struct rdma_conn_param *parameters)
{
    CM_REAL(rdma_accept, -1, handle, parameters);
    /* A datagram service has answered a look-up, and no event follows. */
    enum watch_cm_state state =
        handle->qp_type == IBV_QPT_UD ? WATCH_CM_ESTABLISHED : WATCH_CM_CONNECTING;

    return STEP(rdma_accept, state, real(handle, parameters), .connect = parameters);
}

WATCH_EXPORT int rdma_reject(struct rdma_cm_id *handle, const void *data, uint8_t length)
{
    CM_REAL(rdma_reject, -1, handle, data, length);

    return STEP(rdma_reject, WATCH_CM_CLOSED, real(handle, data, length));
}

WATCH_EXPORT int rdma_reject_ece(struct rdma_cm_id *handle, const void *data, uint8_t length)
{
    CM_REAL(rdma_reject_ece, -1, handle, data, length);

    return STEP(rdma_reject, WATCH_CM_CLOSED, real(handle, data, length));
}

WATCH_EXPORT int rdma_establish(struct rdma_cm_id *handle)
{
    CM_REAL(rdma_establish, -1, handle);

    return STEP(rdma_establish, SAME_STATE, real(handle));
}

WATCH_EXPORT int rdma_disconnect(struct rdma_cm_id *handle)
{
    CM_REAL(rdma_disconnect, -1, handle);

    return STEP(rdma_disconnect, WATCH_CM_DISCONNECTING, real(handle));
}

/* A request's event counts for the listener: it is that id which cannot be destroyed meanwhile. */
static struct watch_cm_id *owner_of(const struct rdma_cm_event *event)
{
    return find_id(event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->listen_id : event->id);
}

static void note_event(struct watch_call *call, const struct rdma_cm_event *event)
{
    struct watch_cm_id *owner = owner_of(event);
    struct watch_cm_id *id = event->event == RDMA_CM_EVENT_CONNECT_REQUEST
                                 ? watch_id_created(call, event->id, WATCH_CM_REQUESTED)
                                 : owner;

    call->cm_event = event;
    call->result = (struct watch_object *)id;
    watch_lock(&watch.lock);
    watch_snapshot_read(call->object);
    if (owner) {
        owner->object.events_got++;
        watch_snapshot_update(&owner->object);
    }
    watch_unlock(&watch.lock);
    if (id)
        watch_note_cm_event(id, event);
}

WATCH_EXPORT int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    CM_REAL(rdma_get_cm_event, -1, channel, event);
    struct watch_call call = WATCH_CALL(rdma_get_cm_event, watch_find(channel, WATCH_CM_CHANNEL));

    enter(&call, true);
    int result = real(channel, event);

    leave(&call, watch_error(result));
    if (!result)
        note_event(&call, *event);
    watch_after(&call);
    return result;
}

WATCH_EXPORT int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    CM_REAL(rdma_ack_cm_event, -1, event);
    struct watch_cm_id *owner = event ? owner_of(event) : NULL;

    if (owner) {
        WATCH_HOLD(&watch.lock);
        /* The event of a synchronous call was never counted. */
        owner->object.events_acked += owner->object.events_acked != owner->object.events_got;
        watch_snapshot_update(&owner->object);
    }
    return real(event);
}
