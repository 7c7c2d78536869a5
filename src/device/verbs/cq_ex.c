/* The extended way to poll a CQ: one completion at a time, read through functions. */
#include "device/verbs/internal.h"

static struct verbs_cq *whole(struct ibv_cq_ex *cq)
{
    return UTIL_CONTAINER(cq, struct verbs_cq, ex);
}

/* These two return a positive errno, as the interface has it. */
static int next_poll(struct ibv_cq_ex *handle)
{
    struct verbs_cq *cq = whole(handle);
    int taken = verbs_cq_poll(cq, 1, &cq->current, &cq->current_stamp);

    if (taken <= 0)
        return taken ? -taken : ENOENT;
    handle->status = cq->current.status;
    handle->wr_id = cq->current.wr_id;
    return 0;
}

int verbs_start_poll(struct ibv_cq_ex *handle, struct ibv_poll_cq_attr *attr)
{
    if (attr && attr->comp_mask)
        return -util_refuse(EINVAL, "ibv_start_poll: unknown comp_mask 0x%x", attr->comp_mask);
    pthread_mutex_lock(&whole(handle)->poll_lock);
    int error = next_poll(handle);
    if (error)
        pthread_mutex_unlock(&whole(handle)->poll_lock);
    return error;
}

static void end_poll(struct ibv_cq_ex *handle)
{
    pthread_mutex_unlock(&whole(handle)->poll_lock);
}

#define READER(type, field)                        \
    static type read_##field(struct ibv_cq_ex *cq) \
    {                                              \
        return whole(cq)->current.field;           \
    }

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned int, wc_flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

static uint64_t read_completion_ts(struct ibv_cq_ex *cq)
{
    return whole(cq)->current_stamp;
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *cq)
{
    return util_clock(CLOCK_REALTIME) - (util_now() - whole(cq)->current_stamp);
}

void verbs_cq_ex_init(struct ibv_cq_ex *cq)
{
    cq->start_poll = verbs_start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_opcode = read_opcode;
    cq->read_vendor_err = read_vendor_err;
    cq->read_byte_len = read_byte_len;
    cq->read_imm_data = read_imm_data;
    cq->read_qp_num = read_qp_num;
    cq->read_src_qp = read_src_qp;
    cq->read_wc_flags = read_wc_flags;
    cq->read_slid = read_slid;
    cq->read_sl = read_sl;
    cq->read_dlid_path_bits = read_dlid_path_bits;
    cq->read_completion_ts = read_completion_ts;
    cq->read_completion_wallclock_ns = read_completion_wallclock_ns;
}
