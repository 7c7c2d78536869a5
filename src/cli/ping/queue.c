/* QPs, and probes through them. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "cli/ping/host.h"
#include "common/util/clock.h"

#define QKEY 0x76706e67
#define SPIN_TIME (300 * UTIL_US) /* keeps wake-ups out of the round trips */

/* The first PING_QUEUE_DEPTH are for receives. So no send carries what another peer sent. */
struct ping_slot {
    uint8_t grh[sizeof(struct ibv_grh)];
    uint8_t data[PING_MAX_SIZE];
};

static int post_receive(struct ping_queue *queue, uint64_t number)
{
    struct ping_slot *slot = &queue->slots[number];
    struct ibv_sge piece = {(uintptr_t)(queue->id ? slot->data : slot->grh),
                            queue->id ? sizeof(slot->data) : sizeof(*slot), queue->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = number, .sg_list = &piece, .num_sge = 1}, *bad;

    return -ibv_post_recv(queue->qp, &request, &bad);
}

static int start_datagram_qp(struct ibv_qp *qp, uint8_t port)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = port, .qkey = QKEY};
    int error =
        ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);

    attr.qp_state = IBV_QPS_RTR;
    error = error ?: ibv_modify_qp(qp, &attr, IBV_QP_STATE);
    attr.qp_state = IBV_QPS_RTS;
    return -(error ?: ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

static int create_qp(struct ping_queue *queue, uint8_t port)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = queue->send_cq,
        .recv_cq = queue->receive_cq,
        .cap = {PING_QUEUE_DEPTH, PING_QUEUE_DEPTH, 1, 1, 0},
        .qp_type = queue->id ? IBV_QPT_RC : IBV_QPT_UD,
        .sq_sig_all = 1,
    };

    if (queue->id)
        queue->qp = rdma_create_qp(queue->id, queue->pd, &attr) ? NULL : queue->id->qp;
    else
        queue->qp = ibv_create_qp(queue->pd, &attr);
    if (!queue->qp)
        return -(errno ?: ENOMEM);
    return queue->id ? 0 : start_datagram_qp(queue->qp, port);
}

static int open_queue(struct ping_queue *queue, uint8_t port)
{
    struct ibv_context *context = queue->context;
    size_t size = sizeof(*queue->slots) * 2 * PING_QUEUE_DEPTH;

    queue->slots = calloc(1, size);
    queue->pd = queue->slots ? ibv_alloc_pd(context) : NULL;
    queue->mr =
        queue->pd ? ibv_reg_mr(queue->pd, queue->slots, size, IBV_ACCESS_LOCAL_WRITE) : NULL;
    queue->channel = queue->mr ? ibv_create_comp_channel(context) : NULL;
    queue->send_cq =
        queue->channel ? ibv_create_cq(context, PING_QUEUE_DEPTH, NULL, NULL, 0) : NULL;
    queue->receive_cq =
        queue->send_cq ? ibv_create_cq(context, PING_QUEUE_DEPTH, NULL, queue->channel, 0) : NULL;
    int error = queue->receive_cq ? create_qp(queue, port) : -(errno ?: ENOMEM);
    for (unsigned i = 0; i < PING_QUEUE_DEPTH && !error; i++)
        error = post_receive(queue, i);
    return error;
}

int ping_queue_add(struct ping_host *host, struct ibv_context *context, uint8_t port,
                   struct rdma_cm_id *id)
{
    if (host->queue_count == PING_MAX_QUEUES) {
        ping_iwarp_close(id);
        return -EMFILE;
    }
    struct ping_queue *queue = &host->queues[host->queue_count++];
    *queue = (struct ping_queue){.context = context, .id = id};
    int error = open_queue(queue, port);
    if (error)
        ping_queue_remove_last(host);
    return error;
}

void ping_queue_remove_last(struct ping_host *host)
{
    struct ping_queue *queue = &host->queues[--host->queue_count];

    if (queue->qp && queue->id)
        rdma_destroy_qp(queue->id);
    else if (queue->qp)
        ibv_destroy_qp(queue->qp);
    if (queue->receive_cq)
        ibv_destroy_cq(queue->receive_cq);
    if (queue->send_cq)
        ibv_destroy_cq(queue->send_cq);
    if (queue->channel)
        ibv_destroy_comp_channel(queue->channel);
    if (queue->mr)
        ibv_dereg_mr(queue->mr);
    if (queue->pd)
        ibv_dealloc_pd(queue->pd);
    ping_iwarp_close(queue->id);
    free(queue->slots);
}

int ping_send_probe(const struct ping_target *target, const struct ping_probe *probe, unsigned size)
{
    struct ping_queue *queue = target->queue;
    struct ibv_wc done[PING_QUEUE_DEPTH];
    int count = ibv_poll_cq(queue->send_cq, PING_QUEUE_DEPTH, done);

    queue->finished_sends += UTIL_MAX(count, 0);
    if (queue->posted_sends - queue->finished_sends == PING_QUEUE_DEPTH)
        return -ENOBUFS;
    uint8_t *data = queue->slots[PING_QUEUE_DEPTH + queue->posted_sends % PING_QUEUE_DEPTH].data;
    struct ibv_sge piece = {(uintptr_t)data, size, queue->mr->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &piece,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_SEND,
                                        .wr.ud = {target->ah, target->qpn, QKEY}};

    memcpy(data, probe, sizeof(*probe));
    int error = -ibv_post_send(queue->qp, &request, &bad);
    queue->posted_sends += !error;
    return error;
}

static bool take_arrival(struct ping_queue *queue, struct ping_arrival *arrival)
{
    struct ibv_wc done;

    do {
        if (ibv_poll_cq(queue->receive_cq, 1, &done) != 1)
            return false;
    } while (done.status != IBV_WC_SUCCESS);
    const struct ping_slot *slot = &queue->slots[done.wr_id];
    unsigned before = queue->id ? 0 : sizeof(slot->grh);

    *arrival = (struct ping_arrival){.queue = queue,
                                     .size = done.byte_len - before,
                                     .lid = done.slid,
                                     .has_grh = done.wc_flags & IBV_WC_GRH};
    /* One that is too short has no token. */
    if (done.byte_len >= before + sizeof(arrival->probe))
        memcpy(&arrival->probe, slot->data, sizeof(arrival->probe));
    memcpy(arrival->grh, slot->grh, sizeof(slot->grh));
    post_receive(queue, done.wr_id);
    return true;
}

static bool take_any(struct ping_host *host, struct ping_arrival *arrival)
{
    for (unsigned i = 0; i < host->queue_count; i++)
        if (take_arrival(&host->queues[i], arrival))
            return true;
    return false;
}

/* Returns whether `fd` is readable. */
static bool sleep_on_queues(struct ping_host *host, int fd, uint64_t nanoseconds)
{
    struct pollfd watched[PING_MAX_QUEUES + 1];
    struct timespec left = util_timespec(nanoseconds);

    for (unsigned i = 0; i < host->queue_count; i++)
        watched[i] = (struct pollfd){host->queues[i].channel->fd, POLLIN, 0};
    watched[host->queue_count] = (struct pollfd){fd, POLLIN, 0};
    ppoll(watched, host->queue_count + 1, &left, NULL);
    for (unsigned i = 0; i < host->queue_count; i++) {
        struct ibv_cq *cq;
        void *unused;

        if (watched[i].revents && !ibv_get_cq_event(host->queues[i].channel, &cq, &unused))
            ibv_ack_cq_events(cq, 1);
    }
    return watched[host->queue_count].revents;
}

int ping_receive_probe(struct ping_host *host, int fd, uint64_t deadline,
                       struct ping_arrival *arrival)
{
    uint64_t spin_end = util_now() + SPIN_TIME;
    bool armed = false, readable = false;

    for (;;) {
        uint64_t now = util_now();

        if (take_any(host, arrival))
            return 0;
        if (readable || now >= deadline)
            return readable ? -EAGAIN : -ETIMEDOUT;
        if (now < spin_end)
            continue;
        if (armed)
            readable = sleep_on_queues(host, fd, deadline - now);
        for (unsigned i = 0; !armed && i < host->queue_count; i++)
            ibv_req_notify_cq(host->queues[i].receive_cq, 0);
        armed = !armed;
    }
}
