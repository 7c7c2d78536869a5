/* Connecting two ends through librdmacm, which is the only way on iWARP. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "rig.h"

static int destroy_channel(void *channel)
{
    rdma_destroy_event_channel(channel);
    return 0;
}

static struct rdma_event_channel *new_channel(void)
{
    return rig_keep(MADE(rdma_create_event_channel()), destroy_channel);
}

static struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;

    OK(rdma_create_id(new_channel(), &id, NULL, RDMA_PS_TCP));
    return KEEP(id, rdma_destroy_id);
}

struct rdma_cm_id *rig_cm_expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    CHECK(rig_readable(channel->fd, RIG_PATIENCE));
    OK(rdma_get_cm_event(channel, &event));

    struct rdma_cm_event copy = *event;

    OK(rdma_ack_cm_event(event));
    if (copy.event != type)
        rig_fail("%s came with status %d, not %s", rdma_event_str(copy.event), copy.status,
                 rdma_event_str(type));
    return copy.id;
}

static struct rdma_conn_param offer(const struct end *end)
{
    return (struct rdma_conn_param){.responder_resources = end->setup.reads,
                                    .initiator_depth = end->setup.reads,
                                    .qp_num = end->qp->qp_num};
}

struct rdma_cm_id *rig_cm_resolve(struct rdma_cm_id **listener)
{
    struct sockaddr_in loopback = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};

    *listener = new_id();
    struct rdma_cm_id *active = new_id();

    OK(rdma_bind_addr(*listener, (struct sockaddr *)&loopback));
    OK(rdma_listen(*listener, 1));
    OK(rdma_resolve_addr(active, NULL, rdma_get_local_addr(*listener), RIG_PATIENCE / UTIL_MS));
    rig_cm_expect(active->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    OK(rdma_resolve_route(active, RIG_PATIENCE / UTIL_MS));
    rig_cm_expect(active->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return active;
}

void rig_join_by_cm(struct end *a, struct end *b)
{
    int saved = errno; /* librdmacm changes it, and a test watches what verbs do to it */
    struct rdma_conn_param request = offer(a), reply = offer(b);
    struct rdma_cm_id *listener, *active = rig_cm_resolve(&listener);

    a->peer = rig_card(b);
    b->peer = rig_card(a);
    rig_raise(a, IBV_QPS_INIT);
    rig_raise(b, IBV_QPS_INIT);
    OK(rdma_connect(active, &request));

    struct rdma_cm_id *passive =
        KEEP(rig_cm_expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST), rdma_destroy_id);

    OK(rdma_accept(passive, &reply));
    rig_cm_expect(active->channel, RDMA_CM_EVENT_ESTABLISHED);
    rig_cm_expect(passive->channel, RDMA_CM_EVENT_ESTABLISHED);
    rig_release(listener);
    errno = saved;
}
