/* The transport's table. A QP's transport_state is its connection, or NULL while it has none. */
#include "common/counters/counters.h"
#include "common/util/random.h"
#include "device/iwarp/connection.h"

enum {
    FIRST_NUMBER = 2,
    NUMBERS = (1 << 24) - FIRST_NUMBER,
};

/* No number goes on the wire. A random start keeps those of different processes apart in `stat`. */
static int create(struct verbs_qp *qp)
{
    struct iwarp_device *iwarp = qp->device->transport_state;

    if (!iwarp->last_qp_number)
        iwarp->last_qp_number = (uint32_t)util_random();
    do
        qp->ibv.qp_num = FIRST_NUMBER + ++iwarp->last_qp_number % NUMBERS;
    while (verbs_qp_find(qp->device, qp->ibv.qp_num));
    qp->transport_state = NULL;
    return 0;
}

/* Posts that wait to share a system call would have left an adapter already. */
static void send_delayed_posts(struct verbs_qp *qp, enum ibv_qp_state from)
{
    struct iwarp_connection *connection = qp->transport_state;
    enum ibv_qp_state to = qp->state;

    if (!connection || connection->depth || !connection->out.deferred || from != IBV_QPS_RTS)
        return;
    qp->state = from;
    iwarp_flush(connection);
    if (qp->state == from || to == IBV_QPS_RESET)
        qp->state = to;
}

/* A connection does not outlive its QP. */
static void destroy(struct verbs_qp *qp)
{
    send_delayed_posts(qp, qp->state);

    struct iwarp_connection *connection = qp->transport_state;

    if (!connection)
        return;
    iwarp_enter(connection);
    iwarp_drop_qp(connection);
    iwarp_leave(connection);
}

static int modify(struct verbs_qp *qp, enum ibv_qp_state from, int mask UTIL_UNUSED)
{
    if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET) {
        send_delayed_posts(qp, from);
        destroy(qp);
    }
    return 0;
}

static void kick(struct verbs_qp *qp)
{
    struct iwarp_connection *connection = qp->transport_state;

    if (connection && iwarp_is_streaming(connection))
        iwarp_kick(connection);
}

static void move(struct verbs_qp *qp)
{
    struct iwarp_connection *connection = qp->transport_state;

    if (!connection)
        return;
    iwarp_enter(connection);
    iwarp_follow_qp(connection);
    iwarp_leave(connection);
}

/* The capture has one buffer and one order. */
static bool may_spread(struct verbs_device *device UTIL_UNUSED)
{
    return !capture_active;
}

/* The connections' own hook closes the sockets. */
static void forget(struct verbs_qp *qp)
{
    struct iwarp_connection *connection = qp->transport_state;

    if (connection)
        iwarp_drop_qp(connection);
}

const char *iwarp_check_qp(const struct verbs_device *device, uint32_t number)
{
    const struct verbs_qp *qp = verbs_qp_find(device, number);

    if (!qp || qp->transport != &iwarp_transport)
        return "this process has no such QP, and iWARP connects only real ones";
    if (qp->transport_state)
        return "it has a connection already";
    if (qp->state == IBV_QPS_ERR)
        return "it has been disconnected or has failed; reset it first";
    return NULL;
}

const struct verbs_transport iwarp_transport = {
    .type = IBV_TRANSPORT_IWARP,
    .qp_types = 1U << IBV_QPT_RC,
    .opcodes = 1U << IBV_WR_SEND | 1U << IBV_WR_SEND_WITH_INV | 1U << IBV_WR_RDMA_WRITE |
               1U << IBV_WR_RDMA_WRITE_WITH_IMM | 1U << IBV_WR_RDMA_READ |
               1U << IBV_WR_ATOMIC_CMP_AND_SWP | 1U << IBV_WR_ATOMIC_FETCH_AND_ADD |
               1U << IBV_WR_LOCAL_INV | 1U << IBV_WR_BIND_MW,
    .manages_states = true,
    .create = create,
    .modify = modify,
    .destroy = destroy,
    .kick = kick,
    .forget = forget,
    .may_spread = may_spread,
    .serve = iwarp_serve,
    .move = move,
};
