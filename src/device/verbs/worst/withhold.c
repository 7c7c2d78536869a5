/*
 * Receives, Reads and atomics land in the device's own memory. When one finishes, its CQ takes the
 * data over: see stage.c.
 */
#include <unistd.h>

#include "common/util/sys.h"
#include "device/verbs/worst/internal.h"

/* A request whose buffers the device fills. */
struct sink {
    struct verbs_qp *qp;
    struct verbs_cq *cq;
    struct worst_data **data;
    const struct ibv_sge *sge;
    const struct verbs_pd *pd;
};

static struct sink sink_of_receive(struct verbs_qp *qp)
{
    return (struct sink){qp, worst_recv_cq(qp), &qp->worst->receive, qp->recv->sge, qp->rq->pd};
}

static struct sink sink_of_request(struct verbs_qp *qp, const struct verbs_wqe *wqe)
{
    return (struct sink){qp, verbs_cq(qp->ibv.send_cq), &qp->worst->response, wqe->sge, qp->pd};
}

static struct verbs_mr *region_of(const struct verbs_qp *qp, uint32_t lkey)
{
    struct verbs_key *key = verbs_key_find(qp->device, lkey);

    return key && !key->window ? UTIL_CONTAINER(key, struct verbs_mr, key) : NULL;
}

/* Finds where the bytes belong. A region may have gone since the first of them came. */
static void find_pieces(const struct sink *sink, struct worst_data *data)
{
    uint32_t offset = data->offset, left = data->length;

    for (const struct ibv_sge *sge = sink->sge; left; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        uint32_t length = UTIL_MIN(left, sge->length - offset);
        void *memory = NULL;
        bool gone = verbs_key_check(sge->lkey, sink->pd, NULL, sge->addr + offset, length,
                                    IBV_ACCESS_LOCAL_WRITE, &memory);

        data->pieces[data->count++] = (struct worst_piece){
            .mr = gone ? NULL : region_of(sink->qp, sge->lkey),
            .range = {.start = (uintptr_t)memory, .end = (uintptr_t)memory + length},
        };
        left -= length;
        offset = 0;
    }
}

static void finish(const struct sink *sink, bool keep)
{
    struct worst_data *data = *sink->data;

    if (!data)
        return;
    *sink->data = NULL;
    if (keep && data->length) {
        find_pieces(sink, data);
        worst_withhold(sink->cq, data);
    } else {
        worst_return_block(sink->qp->device, data);
    }
}

/* Room for `length` more bytes of the message, or NULL for want of memory. */
static char *extend(const struct sink *sink, uint32_t offset, uint32_t length)
{
    struct worst_data *old = *sink->data, *data = old;
    uint32_t used = old ? old->length : 0;

    if (!old || length > old->capacity - used) {
        data = worst_take_block(sink->qp->device, used + length);
        if (!data)
            return NULL;
        data->offset = offset - used;
        if (old) {
            memcpy(data->bytes, old->bytes, used);
            worst_return_block(sink->qp->device, old);
        }
        *sink->data = data;
    }
    data->length = used + length;
    return data->bytes + used;
}

/* A request whose memory is protected must fail now, since its completion will claim the data. */
static bool is_writable(const struct verbs_device *device, const struct verbs_iov *iov)
{
    const struct notice_listener *listener = verbs_listener(device);
    uintptr_t page = (uintptr_t)getpagesize();

    if (listener && listener->under_valgrind)
        return true;
    for (const struct iovec *part = iov->iov; part < iov->iov + iov->count; part++) {
        uintptr_t at = (uintptr_t)part->iov_base, end = at + part->iov_len;

        for (; at < end; at = (at | (page - 1)) + 1)
            if (!verbs_guard_probe((void *)at, true))
                return false;
    }
    return true;
}

static void touch_all(struct verbs_qp *qp, const struct verbs_iov *iov, enum notice_touch how)
{
    for (uint32_t i = 0; i < iov->count; i++)
        worst_touch(qp->device, how == NOTICE_PLACES ? NULL : qp, iov->iov[i].iov_base,
                    iov->iov[i].iov_len, how);
}

static void show_now(const struct sink *sink)
{
    finish(sink, true);
    worst_show_all(sink->cq);
}

static void divert(const struct sink *sink, uint32_t offset, uint32_t length, struct verbs_iov *iov)
{
    const struct worst_data *data = *sink->data;

    /* On UC, a message that lost a packet leaves its receive to the next one. */
    if (data && offset != data->offset + data->length)
        finish(sink, false);
    else if (data && length > WORST_MOST_OF_MESSAGE - data->length)
        show_now(sink);
    if (!length)
        return;
    char *room = length <= WORST_MOST_OF_MESSAGE && is_writable(sink->qp->device, iov)
                     ? extend(sink, offset, length)
                     : NULL;

    if (room) {
        iov->count = 1;
        iov->iov[0] = (struct iovec){room, length};
    } else {
        show_now(sink);
        touch_all(sink->qp, iov, NOTICE_PLACES);
    }
}

/* Returns false if an entry has a region's rkey for its lkey, and that is not forgiven. */
static bool check_lkeys(struct verbs_qp *qp, const struct verbs_wqe *wqe, const struct ibv_sge *sge,
                        uint32_t count)
{
    for (; count--; sge++) {
        struct verbs_mr *mr = sge->length ? region_of(qp, sge->lkey) : NULL;

        if (mr && sge->lkey == mr->key.key &&
            !verbs_forgive(qp, wqe, mr, VERBS_SWAPPED_KEY,
                           "an SGE has the region's rkey 0x%08x in place of its lkey 0x%08x",
                           mr->key.key, mr->key.lkey))
            return false;
    }
    return true;
}

UTIL_OUT_OF_LINE enum ibv_wc_status worst_map_send(struct verbs_qp *qp, struct verbs_wqe *wqe,
                                                   uint32_t offset, uint32_t length,
                                                   struct verbs_iov *iov)
{
    struct sink sink = sink_of_request(qp, wqe);

    if (wqe->flags & IBV_SEND_INLINE)
        return IBV_WC_SUCCESS;
    if (!offset && !check_lkeys(qp, wqe, wqe->sge, wqe->num_sge))
        return verbs_send_failed(qp, wqe, IBV_WC_LOC_PROT_ERR, "it has an rkey for an lkey");
    if (verbs_wqe_is_rd_atomic(wqe))
        divert(&sink, offset, length, iov);
    else
        touch_all(qp, iov, NOTICE_READS);
    return IBV_WC_SUCCESS;
}

UTIL_OUT_OF_LINE enum ibv_wc_status worst_map_recv(struct verbs_qp *qp, uint32_t offset,
                                                   uint32_t length, struct verbs_iov *iov)
{
    struct sink sink = sink_of_receive(qp);

    if (!offset && !check_lkeys(qp, NULL, qp->recv->sge, qp->recv->num_sge))
        return verbs_recv_failed(qp, IBV_WC_LOC_PROT_ERR, "it has an rkey for an lkey");
    divert(&sink, offset, length, iov);
    return IBV_WC_SUCCESS;
}

UTIL_OUT_OF_LINE void worst_send_done(struct verbs_qp *qp, const struct verbs_wqe *wqe,
                                      bool has_data)
{
    struct sink sink = sink_of_request(qp, wqe);

    if (verbs_wqe_is_rd_atomic(wqe))
        finish(&sink, has_data);
}

UTIL_OUT_OF_LINE void worst_recv_done(struct verbs_qp *qp, bool has_data)
{
    struct sink sink = sink_of_receive(qp);

    finish(&sink, has_data);
}

void worst_abandon(struct worst_qp *worst)
{
    UTIL_KEEP_ERRNO;

    free(worst->receive);
    free(worst->response);
    worst->receive = worst->response = NULL;
}
