/* Looking into an adapter's CQ, which can only be done by taking its completions and keeping them.
 */
#include <stdlib.h>

#include "common/util/sys.h"
#include "watch/layer/internal.h"

struct watch_held {
    struct ibv_wc current; /* what ibv_wc_read_* give while `serving` */
    bool serving;
    bool started; /* the device's own poll is between its start and its end */
    uint32_t first, count, capacity;
    struct entry {
        struct ibv_wc wc;
        uint64_t qp_serial;
    } entries[];
};

static uint64_t serial_of_qp(const struct watch_cq *cq, const struct ibv_wc *wc)
{
    struct watch_qp *qp = watch_find_qp(cq->object.context->device, wc->qp_num);

    return qp ? qp->object.serial : 0;
}

/* Makes room for one more at the end. */
static bool make_room(struct watch_cq *cq)
{
    struct watch_held *held = cq->held;

    if (held && held->first + held->count < held->capacity)
        return true;
    uint32_t count = held ? held->count : 0, capacity = UTIL_MAX(16, 2 * count);
    struct watch_held *larger = calloc(1, sizeof(*larger) + capacity * sizeof(struct entry));

    if (!larger)
        return false;
    if (held)
        memcpy(larger->entries, held->entries + held->first, count * sizeof(struct entry));
    larger->count = count;
    larger->capacity = capacity;
    cq->held = larger;
    free(held);
    return true;
}

static int take_all(struct watch_cq *cq)
{
    /* What a program leaves in a CQ for good must not grow without bound here. */
    while (!cq->held || cq->held->count <= cq->size) {
        if (!make_room(cq))
            return -1;
        struct entry *entry = &cq->held->entries[cq->held->first + cq->held->count];

        watch_asking = true;
        int got = cq->real_poll(cq->object.handle, 1, &entry->wc);

        watch_asking = false;
        if (got <= 0)
            return got;
        entry->qp_serial = serial_of_qp(cq, &entry->wc);
        cq->held->count++;
    }
    return 0;
}

int watch_cq_look(struct watch_cq *cq, struct ibv_wc *first, int most)
{
    UTIL_KEEP_ERRNO;

    if (cq->object.dying || cq->object.inherited || cq->object.context->object.dying ||
        cq->unseen || cq->has_extras || (cq->extended && cq->lock.holder) ||
        !watch_try_lock(&cq->lock))
        return -1;
    int count = take_all(cq) < 0 ? -1 : (int)cq->held->count;

    for (int i = 0; i < count && i < most; i++)
        first[i] = cq->held->entries[cq->held->first + (uint32_t)i].wc;
    watch_unlock(&cq->lock);
    return count;
}

/* Drivers purge a destroyed QP's completions, and programs rely on that. */
static bool pop(struct watch_cq *cq, struct ibv_wc *wc)
{
    struct watch_held *held = cq->held;

    while (held->count) {
        const struct entry *entry = &held->entries[held->first];

        held->first = --held->count ? held->first + 1 : 0;
        if (!entry->qp_serial || entry->qp_serial == serial_of_qp(cq, &entry->wc)) {
            *wc = entry->wc;
            return true;
        }
    }
    return false;
}

int watch_held_poll(struct watch_cq *cq, int count, struct ibv_wc *wc)
{
    int got = 0;

    while (got < count && pop(cq, &wc[got]))
        got++;
    if (got && got == count)
        return got;
    int more = cq->real_poll(cq->object.handle, count - got, wc + got);

    return more < 0 && got ? got : got + more;
}

int watch_held_start(struct watch_cq *cq, struct ibv_poll_cq_attr *attr)
{
    struct ibv_cq_ex *handle = cq->object.handle;
    struct watch_held *held = cq->held;

    held->serving = pop(cq, &held->current);
    if (held->serving) {
        handle->wr_id = held->current.wr_id;
        handle->status = held->current.status;
        return 0;
    }
    int result = cq->real_ex.start_poll(handle, attr);

    held->started = !result;
    return result;
}

int watch_held_next(struct watch_cq *cq)
{
    return cq->held->started ? cq->real_ex.next_poll(cq->object.handle)
                             : watch_held_start(cq, &(struct ibv_poll_cq_attr){0});
}

void watch_held_end(struct watch_cq *cq)
{
    if (cq->held->started)
        cq->real_ex.end_poll(cq->object.handle);
    cq->held->serving = cq->held->started = false;
}

#define READERS(X)                \
    X(enum ibv_wc_opcode, opcode) \
    X(uint32_t, vendor_err)       \
    X(uint32_t, byte_len)         \
    X(__be32, imm_data)           \
    X(uint32_t, qp_num)           \
    X(uint32_t, src_qp)           \
    X(unsigned, wc_flags)         \
    X(uint32_t, slid)             \
    X(uint8_t, sl)                \
    X(uint8_t, dlid_path_bits)

#define READER(type, field)                                                      \
    static type read_##field(struct ibv_cq_ex *handle)                           \
    {                                                                            \
        struct watch_cq *cq = watch_find(handle, WATCH_CQ);                      \
        return cq->held && cq->held->serving ? cq->held->current.field           \
                                             : cq->real_ex.read_##field(handle); \
    }
READERS(READER)

void watch_wrap_readers(struct watch_cq *cq)
{
    struct ibv_cq_ex *handle = cq->object.handle;

#define REPLACE(type, field)                         \
    cq->real_ex.read_##field = handle->read_##field; \
    handle->read_##field = handle->read_##field ? read_##field : NULL;
    READERS(REPLACE)
}
