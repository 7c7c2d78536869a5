#include "device/verbs/forward.h"

#include "common/host/user.h"
#include "common/util/endpoint.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/verbs/internal.h"

enum {
    QUANTUM = 256 * 1024, /* the most that one system call moves */
};

/* What goes ahead of a message's bytes. The answer is one byte, an enum verbs_forwarding. */
struct header {
    uint32_t srq_number, qp_number, source_qp;
    uint32_t length, flags, immediate, solicited;
};

/* A message on its way, at either end. */
struct transfer {
    struct engine_watch watch;
    struct header header;
    char *data;
    size_t moved; /* of the header and the data together */
};

/* A message that a receive QP hands over. */
struct verbs_forward {
    struct transfer transfer;
    struct verbs_qp *qp;
    size_t capacity;
    enum verbs_forwarding result; /* PENDING until there is an answer */
};

/* Where the messages for this process's SRQs of one domain come in. */
struct verbs_inbox {
    struct engine_listener listener;
    struct util_list node; /* in the device's xrc_inboxes */
    struct util_list deliveries;
    struct verbs_device *device;
    uint64_t file_device, inode;
    uint32_t srqs;
};

struct delivery {
    struct transfer transfer;
    struct util_list node;
    struct verbs_inbox *inbox;
};

/* Devices that divide a host's addresses among them are adapters apart, and share no domain. */
static struct util_unix_name inbox_name(const struct verbs_device *device,
                                        const struct verbs_xrcd *xrcd, uint32_t srq_number)
{
    return util_unix_name(
        "verbena-xrc1-%02x-%u-%" PRIx64 "-%" PRIx64 "-%s", srq_number >> 16,
        host_outer_uid(geteuid()), xrcd->device, xrcd->inode,
        device->shares_host ? util_address_text(&verbs_main_address(device)->address).text : "");
}

static bool is_whole(const struct transfer *transfer)
{
    return transfer->moved == sizeof(transfer->header) + transfer->header.length;
}

/* Moves the next bytes of the header or the data. Returns false if the other end has gone. */
static bool move(struct transfer *transfer, bool sending)
{
    const size_t ahead = sizeof(transfer->header);
    bool in_header = transfer->moved < ahead;
    char *at = in_header ? (char *)&transfer->header + transfer->moved
                         : transfer->data + (transfer->moved - ahead);
    size_t rest = ahead + (in_header ? 0 : transfer->header.length) - transfer->moved;
    size_t size = UTIL_MIN(rest, QUANTUM);
    long count = sending ? util_send(transfer->watch.fd, at, size, MSG_NOSIGNAL)
                         : util_recv(transfer->watch.fd, at, size, 0);

    if (count > 0)
        transfer->moved += (size_t)count;
    return count > 0 || count == -EAGAIN;
}

static void disconnect(struct engine *engine, struct transfer *transfer)
{
    engine_unwatch(engine, &transfer->watch);
    util_close(&transfer->watch.fd);
}

/* The receive QP's process */

void verbs_forward_cancel(struct verbs_qp *qp)
{
    if (!qp->forward)
        return;
    disconnect(qp->engine, &qp->forward->transfer);
    free(qp->forward->transfer.data);
    free(qp->forward);
    qp->forward = NULL;
}

/* Sends what the socket takes, and waits for room or the answer. Returns false if it cannot. */
static bool push(struct verbs_forward *forward)
{
    struct transfer *transfer = &forward->transfer;

    for (int step = 0; step < 2 && !is_whole(transfer); step++)
        if (!move(transfer, true))
            return false;
    return !engine_watch(forward->qp->engine, &transfer->watch,
                         is_whole(transfer) ? EPOLLIN : EPOLLOUT);
}

static bool on_owner(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct verbs_forward *forward = UTIL_CONTAINER(watch, struct verbs_forward, transfer.watch);
    struct verbs_qp *qp = forward->qp;
    uint8_t answer = VERBS_FORWARD_NO_SRQ;

    if (is_whole(&forward->transfer) ? util_recv(watch->fd, &answer, 1, 0) == -EAGAIN
                                     : push(forward))
        return true;
    disconnect(qp->engine, &forward->transfer);
    forward->result = answer == VERBS_FORWARD_PENDING || answer > VERBS_FORWARD_FAILED
                          ? VERBS_FORWARD_FAILED
                          : answer;
    qp->transport->resume(qp);
    return true;
}

static enum verbs_forwarding connect_to_owner(struct verbs_forward *forward)
{
    struct verbs_qp *qp = forward->qp;
    uint32_t number = forward->transfer.header.srq_number;
    struct util_unix_name name = inbox_name(qp->device, qp->xrcd, number);
    int fd = util_unix_connect(SOCK_STREAM, &name);

    if (fd >= 0 && host_peer_is_own_user(fd)) {
        forward->transfer.watch.fd = fd;
        return VERBS_FORWARD_TAKEN;
    }
    if (fd >= 0 || fd == -ECONNREFUSED) {
        util_close(&fd);
        return VERBS_FORWARD_NO_SRQ;
    }
    verbs_qp_explain(qp, "the peer's Send waits: cannot connect to the process of SRQ 0x%06x: %s",
                     number, strerror(-fd));
    return VERBS_FORWARD_NOT_READY;
}

static bool gather(struct verbs_forward *forward, uint32_t offset, const void *data,
                   uint32_t length)
{
    size_t end = (size_t)offset + length;

    if (end > forward->capacity) {
        size_t capacity = UTIL_MIN(UTIL_MAX(end, 2 * forward->capacity), VERBS_MAX_MESSAGE);
        char *grown = realloc(forward->transfer.data, capacity);

        if (!grown)
            return false;
        forward->transfer.data = grown;
        forward->capacity = capacity;
    }
    if (length)
        memcpy(forward->transfer.data + offset, data, length);
    return true;
}

/* Acts on the owner's answer. A failure stands, since its request may be sent again. */
static enum verbs_forwarding take_result(struct verbs_qp *qp)
{
    enum verbs_forwarding result = qp->forward->result;

    if (result == VERBS_FORWARD_TAKEN)
        verbs_forward_cancel(qp);
    else if (result == VERBS_FORWARD_NOT_READY)
        qp->forward->result = VERBS_FORWARD_PENDING;
    return result;
}

static enum verbs_forwarding hand_over(struct verbs_forward *forward,
                                       const struct verbs_arrival *arrival)
{
    struct transfer *transfer = &forward->transfer;

    transfer->header = (struct header){.srq_number = transfer->header.srq_number,
                                       .qp_number = forward->qp->ibv.qp_num,
                                       .source_qp = arrival->source_qp,
                                       .length = arrival->length,
                                       .flags = arrival->flags,
                                       .immediate = arrival->immediate,
                                       .solicited = arrival->solicited};
    transfer->moved = 0;
    if (push(forward))
        return VERBS_FORWARD_PENDING;
    disconnect(forward->qp->engine, transfer);
    return VERBS_FORWARD_NO_SRQ;
}

static enum verbs_forwarding take_part(struct verbs_qp *qp, uint32_t srq_number, uint32_t offset,
                                       const void *data, uint32_t length,
                                       const struct verbs_arrival *arrival)
{
    if (qp->forward && qp->forward->result != VERBS_FORWARD_PENDING)
        return take_result(qp);
    if (!offset) {
        verbs_forward_cancel(qp);
        qp->forward = malloc(sizeof(*qp->forward));
        if (!qp->forward)
            return VERBS_FORWARD_FAILED;
        *qp->forward = (struct verbs_forward){
            .transfer = {.watch = {.ready = on_owner, .fd = -1}, .header.srq_number = srq_number},
            .qp = qp,
            .result = VERBS_FORWARD_PENDING};
    }
    struct verbs_forward *forward = qp->forward;

    if (!forward || qp->recv || forward->transfer.header.srq_number != srq_number ||
        offset > forward->capacity)
        return VERBS_FORWARD_NO_SRQ; /* the message began for another */
    if ((uint64_t)offset + length > VERBS_MAX_MESSAGE)
        return VERBS_FORWARD_TOO_LONG;
    enum verbs_forwarding result =
        forward->transfer.watch.fd < 0 ? connect_to_owner(forward) : VERBS_FORWARD_TAKEN;

    if (result != VERBS_FORWARD_TAKEN)
        return result;
    if (!gather(forward, offset, data, length))
        return VERBS_FORWARD_FAILED;
    return arrival ? hand_over(forward, arrival) : VERBS_FORWARD_TAKEN;
}

enum verbs_forwarding verbs_forward(struct verbs_qp *qp, uint32_t srq_number, uint32_t offset,
                                    const void *data, uint32_t length,
                                    const struct verbs_arrival *arrival)
{
    static const char *const reasons[] = {
        [VERBS_FORWARD_NO_SRQ] = "no running process of this user has it in the QP's XRC domain",
        [VERBS_FORWARD_TOO_LONG] = "the message is longer than the receive in that SRQ's process",
        [VERBS_FORWARD_FAILED] = "the receive failed in that SRQ's process, or memory ran out",
    };
    UTIL_KEEP_ERRNO;
    UTIL_HOLD_CANCELLATION;
    enum verbs_forwarding result = take_part(qp, srq_number, offset, data, length, arrival);

    if (reasons[result])
        verbs_qp_explain(qp, "refused the peer's Send for SRQ 0x%06x: %s", srq_number,
                         reasons[result]);
    return result;
}

/* The SRQ's process */

static enum verbs_forwarding receive(struct verbs_qp *qp, const struct transfer *transfer)
{
    const struct header *header = &transfer->header;
    struct verbs_iov iov;

    if (!verbs_rq_claim(qp))
        return VERBS_FORWARD_NOT_READY;
    enum ibv_wc_status status = verbs_map_recv(qp, 0, header->length, true, &iov);

    if (!status && !verbs_scatter(&iov, transfer->data))
        status = verbs_recv_memory_gone(qp);
    if (status) {
        verbs_rq_complete_in_error(qp, status);
        return status == IBV_WC_LOC_LEN_ERR ? VERBS_FORWARD_TOO_LONG : VERBS_FORWARD_FAILED;
    }
    verbs_rq_done(qp, &(struct verbs_arrival){.opcode = IBV_WC_RECV,
                                              .length = header->length,
                                              .flags = header->flags & IBV_WC_WITH_IMM,
                                              .immediate = header->immediate,
                                              .source_qp = header->source_qp,
                                              .solicited = header->solicited});
    return qp->rq->cq->overrun ? VERBS_FORWARD_FAILED : VERBS_FORWARD_TAKEN;
}

static enum verbs_forwarding deliver(const struct delivery *delivery)
{
    struct verbs_device *device = delivery->inbox->device;
    const struct header *header = &delivery->transfer.header;
    struct verbs_srq *srq = util_table_get(&device->xrc_srqs, header->srq_number);

    if (!srq || srq->inbox != delivery->inbox)
        return VERBS_FORWARD_NO_SRQ;
    /* It stands for the other process's QP. Being in ERR, it is not failed by a CQ's overrun. */
    struct verbs_qp *proxy = calloc(1, sizeof(*proxy) + srq->rq.stride);

    if (!proxy)
        return VERBS_FORWARD_FAILED;
    proxy->ibv.qp_num = header->qp_number;
    proxy->state = IBV_QPS_ERR;
    proxy->device = device;
    proxy->engine = device->engine;
    proxy->rq = &srq->rq;
    proxy->shared_recv = (struct verbs_recv *)(proxy + 1);
    struct worst_qp worst = {.qp = proxy};

    proxy->worst = device->worst.on ? &worst : NULL;
    enum verbs_forwarding result = receive(proxy, &delivery->transfer);

    free(proxy);
    return result;
}

static void end_delivery(struct delivery *delivery)
{
    disconnect(delivery->inbox->device->engine, &delivery->transfer);
    util_list_remove(&delivery->node);
    free(delivery->transfer.data);
    free(delivery);
}

/* Reads what has come. Returns false if the message can never be whole. */
static bool pull(struct transfer *transfer)
{
    if (!transfer->data) {
        if (!move(transfer, false))
            return false;
        if (transfer->moved < sizeof(transfer->header))
            return true;
        if (transfer->header.length <= VERBS_MAX_MESSAGE)
            transfer->data = malloc(UTIL_MAX(transfer->header.length, 1));
    }
    return transfer->data && (is_whole(transfer) || move(transfer, false));
}

static bool on_message(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct delivery *delivery = UTIL_CONTAINER(watch, struct delivery, transfer.watch);

    if (pull(&delivery->transfer)) {
        if (!is_whole(&delivery->transfer))
            return true;
        uint8_t answer = (uint8_t)deliver(delivery);

        util_send(watch->fd, &answer, 1, MSG_NOSIGNAL);
    }
    end_delivery(delivery);
    return true;
}

static bool on_connection(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct verbs_inbox *inbox = UTIL_CONTAINER(watch, struct verbs_inbox, listener.watch);
    struct engine *engine = inbox->device->engine;
    int fd = util_accept(watch->fd);

    if (fd < 0) {
        if (fd != -EAGAIN)
            engine_listener_back_off(engine, &inbox->listener);
        return false;
    }
    struct delivery *delivery = host_peer_is_own_user(fd) ? malloc(sizeof(*delivery)) : NULL;

    if (!delivery) {
        util_close(&fd);
        return false;
    }
    *delivery =
        (struct delivery){.transfer.watch = {.ready = on_message, .fd = fd}, .inbox = inbox};
    util_list_append(&inbox->deliveries, &delivery->node);
    if (!engine_watch(engine, &delivery->transfer.watch, EPOLLIN))
        return on_message(&delivery->transfer.watch, EPOLLIN);
    end_delivery(delivery);
    return false;
}

static void close_inbox(struct verbs_inbox *inbox)
{
    util_list_for_each (delivery, &inbox->deliveries, struct delivery, node)
        end_delivery(delivery);
    engine_listener_stop(inbox->device->engine, &inbox->listener);
    util_close(&inbox->listener.watch.fd);
    util_list_remove(&inbox->node);
    free(inbox);
}

static int open_inbox(struct verbs_device *device, struct verbs_srq *srq)
{
    struct util_unix_name name = inbox_name(device, srq->xrcd, srq->number);
    struct verbs_inbox *inbox = malloc(sizeof(*inbox));

    if (!inbox)
        return -ENOMEM;
    int fd = util_unix_bind(SOCK_STREAM, &name);

    *inbox = (struct verbs_inbox){.listener.watch = {.ready = on_connection, .fd = fd},
                                  .device = device,
                                  .file_device = srq->xrcd->device,
                                  .inode = srq->xrcd->inode,
                                  .srqs = 1};
    util_list_init(&inbox->deliveries);
    util_list_append(&device->xrc_inboxes, &inbox->node);
    int error = fd < 0 ? fd : (int)util_syscall(SYS_listen, fd, SOMAXCONN, 0, 0, 0);

    error = error ?: engine_watch(device->engine, &inbox->listener.watch, EPOLLIN);
    if (error) {
        close_inbox(inbox);
        return util_refuse(-error,
                           "ibv_create_srq_ex: cannot listen for the other processes of the XRC "
                           "domain at @%s: %s",
                           name.address.sun_path + 1, strerror(-error));
    }
    srq->inbox = inbox;
    return 0;
}

int verbs_forward_offer(struct verbs_device *device, struct verbs_srq *srq)
{
    if (srq->xrcd->fd < 0)
        return 0;
    util_list_for_each (inbox, &device->xrc_inboxes, struct verbs_inbox, node) {
        if (inbox->file_device == srq->xrcd->device && inbox->inode == srq->xrcd->inode) {
            inbox->srqs++;
            srq->inbox = inbox;
            return 0;
        }
    }
    return open_inbox(device, srq);
}

void verbs_forward_withdraw(struct verbs_srq *srq)
{
    if (srq->inbox && !--srq->inbox->srqs)
        close_inbox(srq->inbox);
}

void verbs_forward_forked(struct verbs_device *device)
{
    util_list_for_each (inbox, &device->xrc_inboxes, struct verbs_inbox, node)
        close_inbox(inbox);
}
