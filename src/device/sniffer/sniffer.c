/*
 * A sniffer owns a socket pair, and the broker passes the writing end to every process. An eventfd
 * lies unread in that end, for each writer to peek at: there they count what did not fit.
 */
#include "device/sniffer/sniffer.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/counters/counters.h"
#include "common/util/sys.h"
#include "common/util/unix.h"
#include "device/broker/client.h"
#include "device/capture/capture.h"

#define RECEIVE_CHECK (200 * UTIL_US)
#define IDLE_CHECK (20 * UTIL_MS)

enum {
    MESSAGES_PER_ROUND = 32,
    /* RoCE's numbers have a prefix above these 16 bits, and 0 and 1 are special. */
    FIRST_NUMBER = 2,
    LAST_NUMBER = 0xffff,
};

/* A device's raw_transport_state, while it has its one sniffer flow. */
struct sniffer {
    struct verbs_qp *qp;
    struct engine_watch frames, drops;
    int writing_end;
    struct engine_timer retry; /* armed while frames wait for a receive */
    uint64_t waiting_since;
    size_t at, end;
    uint8_t message[CAPTURE_TAP_MESSAGE];
};

static void on_tap(int fd)
{
    uint32_t version = 0;
    int drops;

    util_receive_files(fd, &version, sizeof(version), &drops, 1, MSG_PEEK);
    if (version == CAPTURE_TAP_VERSION && drops >= 0) {
        capture_add_tap(fd, drops);
        verbs_lanes_reconsider(verbs_devices);
    } else {
        util_close(&drops);
        util_close(&fd);
    }
}

void sniffer_attach(struct verbs_device *device)
{
    broker_on_tap(device->broker, on_tap);
}

static void deliver(struct verbs_qp *qp, const uint8_t *frame, uint32_t length)
{
    struct verbs_iov iov;
    enum ibv_wc_status status = verbs_map_recv(qp, 0, length, true, &iov);

    if (!status && !verbs_scatter(&iov, frame))
        status = verbs_recv_memory_gone(qp);
    if (status)
        verbs_rq_fail(qp, status);
    else
        verbs_rq_done(qp, &(struct verbs_arrival){.opcode = IBV_WC_RECV, .length = length});
}

/* A device that has all the host's addresses stands for the first device of every program. */
static bool passes(const struct verbs_device *device, const struct capture_tap_frame *frame)
{
    if (!device->shares_host)
        return !frame->later_device;
    return verbs_gid_index(device, &frame->source) >= 0 ||
           verbs_gid_index(device, &frame->destination) >= 0;
}

/* Returns false if a frame has to wait for a receive. */
static bool deliver_message(struct sniffer *sniffer)
{
    struct verbs_qp *qp = sniffer->qp;
    struct capture_tap_frame frame;

    while (sniffer->end - sniffer->at >= sizeof(frame)) {
        const uint8_t *bytes = sniffer->message + sniffer->at + sizeof(frame);

        memcpy(&frame, bytes - sizeof(frame), sizeof(frame));
        if (frame.length > sniffer->end - sniffer->at - sizeof(frame))
            break;
        if (qp->state >= IBV_QPS_RTR && qp->state != IBV_QPS_ERR && passes(qp->device, &frame)) {
            if (!verbs_rq_claim(qp))
                return false;
            deliver(qp, bytes, frame.length);
        }
        sniffer->at += sizeof(frame) + frame.length;
        sniffer->waiting_since = 0;
    }
    sniffer->at = sniffer->end = 0;
    return true;
}

/* Without a receive the frames stay in the socket, and the writers drop what does not fit. */
static void wait_for_receives(struct sniffer *sniffer)
{
    struct engine *engine = sniffer->qp->engine;

    sniffer->waiting_since = sniffer->waiting_since ?: engine->time;
    engine_unwatch(engine, &sniffer->frames);
    engine_timer_set(
        engine, &sniffer->retry,
        engine->time + UTIL_MIN(RECEIVE_CHECK + engine->time - sniffer->waiting_since, IDLE_CHECK));
}

static bool on_frames(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct sniffer *sniffer = UTIL_CONTAINER(watch, struct sniffer, frames);
    int count = 0;

    for (; count < MESSAGES_PER_ROUND; count++) {
        long size = util_recv(watch->fd, sniffer->message, sizeof(sniffer->message), 0);

        if (size <= 0)
            break;
        sniffer->end = (size_t)size;
        if (!deliver_message(sniffer)) {
            wait_for_receives(sniffer);
            return true;
        }
    }
    return count > 0;
}

static void on_retry(struct engine_timer *timer)
{
    struct sniffer *sniffer = UTIL_CONTAINER(timer, struct sniffer, retry);

    if (!deliver_message(sniffer) || engine_watch(sniffer->qp->engine, &sniffer->frames, EPOLLIN))
        wait_for_receives(sniffer);
}

static bool on_drops(struct engine_watch *watch, uint32_t events UTIL_UNUSED)
{
    struct sniffer *sniffer = UTIL_CONTAINER(watch, struct sniffer, drops);
    uint64_t drops;

    if (util_read(watch->fd, &drops, sizeof(drops)) == sizeof(drops))
        VERBS_COUNT(sniffer->qp, sniffer_drops, drops);
    return false;
}

static void close_sniffer(struct sniffer *sniffer)
{
    engine_timer_cancel(sniffer->qp->engine, &sniffer->retry);
    engine_unwatch(sniffer->qp->engine, &sniffer->frames);
    engine_unwatch(sniffer->qp->engine, &sniffer->drops);
    util_close(&sniffer->frames.fd);
    util_close(&sniffer->drops.fd);
    util_close(&sniffer->writing_end);
    sniffer->qp->device->raw_transport_state = NULL;
    free(sniffer);
}

static int open_sniffer(struct sniffer *sniffer, struct verbs_qp *qp)
{
    uint32_t version = CAPTURE_TAP_VERSION;
    int ends[2] = {-1, -1};
    int error = 0;

    qp->device->raw_transport_state = sniffer;
    sniffer->qp = qp;
    sniffer->retry.expired = on_retry;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        error = -errno;
    sniffer->frames = (struct engine_watch){.ready = on_frames, .fd = ends[0], .data = true};
    sniffer->writing_end = ends[1];
    sniffer->drops =
        (struct engine_watch){.ready = on_drops, .fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    if (error || sniffer->drops.fd < 0)
        return error ? error : -errno;
    util_set_option(ends[1], SOL_SOCKET, SO_SNDBUF, INT_MAX / 2); /* as much as is allowed */
    error = util_send_files(ends[0], &version, sizeof(version), &sniffer->drops.fd, 1);
    error = error ?: engine_watch(qp->engine, &sniffer->frames, EPOLLIN);
    error = error ?: engine_watch(qp->engine, &sniffer->drops, EPOLLIN);
    return error ? error : broker_offer_tap(qp->device->broker, ends[1]);
}

static int start(struct verbs_qp *qp)
{
    const struct broker_lease *lease;
    int error = broker_hold(qp->device->broker, false, &lease);
    struct sniffer *sniffer = qp->device->raw_transport_state;

    if (error)
        return error;
    if (sniffer) {
        broker_release(qp->device->broker);
        return util_refuse(EBUSY,
                           "QP 0x%06x: ibv_create_flow: a process has one sniffer flow at a time, "
                           "and QP 0x%06x has it",
                           qp->ibv.qp_num, sniffer->qp->ibv.qp_num);
    }
    sniffer = calloc(1, sizeof(*sniffer));
    error = sniffer ? open_sniffer(sniffer, qp) : -ENOMEM;
    if (!error)
        return 0;
    if (sniffer)
        close_sniffer(sniffer);
    broker_release(qp->device->broker);
    return util_refuse(-error, "QP 0x%06x: ibv_create_flow: the sniffer cannot start: %s",
                       qp->ibv.qp_num, strerror(-error));
}

static int sniff(struct verbs_qp *qp, bool on)
{
    struct sniffer *sniffer = qp->device->raw_transport_state;

    if (on)
        return start(qp);
    on_drops(&sniffer->drops, EPOLLIN);
    broker_offer_tap(qp->device->broker, -1);
    close_sniffer(sniffer);
    broker_release(qp->device->broker);
    return 0;
}

static int create(struct verbs_qp *qp)
{
    for (uint32_t number = FIRST_NUMBER; number <= LAST_NUMBER; number++) {
        if (!verbs_qp_find(qp->device, number)) {
            qp->ibv.qp_num = number;
            return 0;
        }
    }
    return util_refuse(ENOMEM, "ibv_create_qp: every number for a raw-packet QP is taken");
}

static int modify(struct verbs_qp *qp UTIL_UNUSED, enum ibv_qp_state from UTIL_UNUSED,
                  int mask UTIL_UNUSED)
{
    return 0;
}

/* Verbs takes the flow away before the QP, and accepts no request to send. */
static void nothing(struct verbs_qp *qp UTIL_UNUSED)
{
}

/* Verbs has no call for a count of drops, and a raw-packet QP no other use for a PSN. */
static void query(struct verbs_qp *qp, struct ibv_qp_attr *attr)
{
    struct sniffer *sniffer = qp->device->raw_transport_state;

    if (sniffer && sniffer->qp == qp)
        on_drops(&sniffer->drops, EPOLLIN);
    attr->rq_psn = qp->counters->count.sniffer_drops & 0xffffff;
}

static void forget(struct verbs_qp *qp)
{
    struct sniffer *sniffer = qp->device->raw_transport_state;

    if (sniffer && sniffer->qp == qp)
        close_sniffer(sniffer);
}

const struct verbs_transport sniffer_transport = {
    .type = IBV_TRANSPORT_IB,
    .qp_types = 1U << IBV_QPT_RAW_PACKET,
    .create = create,
    .modify = modify,
    .destroy = nothing,
    .kick = nothing,
    .query = query,
    .sniff = sniff,
    .forget = forget,
};
