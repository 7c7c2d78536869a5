#include "adapter.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum {
    ENTRIES = 4096
};

struct adapter adapter = {.next_qp = 0x100, .accepts = -1};

struct cq {
    struct ibv_cq_ex ex;
    pthread_spinlock_t lock;
    bool armed;
    uint32_t added, taken;
    struct ibv_wc current, entries[ENTRIES];
};

struct qp {
    struct ibv_qp_ex ex;
    bool extended;
    enum ibv_qp_state state;
    int built, signalled;
    uint64_t ids[64];
};

struct channel {
    struct ibv_comp_channel ibv;
    struct ibv_cq *fired;
};

static struct ibv_device device = {.name = "mock0", .transport_type = IBV_TRANSPORT_IB};
static struct ibv_async_event pending;

void adapter_complete(struct ibv_cq *handle, struct ibv_qp *qp, struct ibv_wc wc)
{
    struct cq *cq = (struct cq *)handle;

    if (qp)
        wc.qp_num = qp->qp_num;
    if (wc.status) {
        wc.opcode = (enum ibv_wc_opcode)(cq->added & 1 ? IBV_WC_RECV : IBV_WC_SEND);
        wc.byte_len = 0xdeadbeef;
    }
    if (wc.status && qp)
        ((struct qp *)qp)->state = IBV_QPS_ERR;
    pthread_spin_lock(&cq->lock);
    cq->entries[cq->added++ % ENTRIES] = wc;
    pthread_spin_unlock(&cq->lock);
    if (cq->armed) {
        cq->armed = false;
        ((struct channel *)handle->channel)->fired = handle;
        eventfd_write(handle->channel->fd, 1);
    }
}

void adapter_raise(struct ibv_async_event event)
{
    pending = event;
}

static bool accepts(void)
{
    return adapter.accepts < 0 || (adapter.accepts && adapter.accepts--);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    for (; wr; wr = wr->next) {
        if (!accepts()) {
            *bad = wr;
            return ENOMEM;
        }
        if (adapter.completes && wr->send_flags & IBV_SEND_SIGNALED)
            adapter_complete(qp->send_cq, qp,
                             (struct ibv_wc){.wr_id = wr->wr_id, .opcode = IBV_WC_RDMA_WRITE});
    }
    if (adapter.posted)
        adapter.posted(qp);
    return 0;
}

static int take_receives(struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    while (wr && accepts())
        wr = wr->next;
    *bad = wr;
    return wr ? ENOMEM : 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return take_receives(wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return take_receives(wr, bad);
}

static int poll_cq(struct ibv_cq *handle, int count, struct ibv_wc *wc)
{
    struct cq *cq = (struct cq *)handle;
    int got = 0;

    pthread_spin_lock(&cq->lock);
    while (got < count && cq->taken != cq->added)
        wc[got++] = cq->entries[cq->taken++ % ENTRIES];
    pthread_spin_unlock(&cq->lock);
    return got;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    ((struct cq *)cq)->armed = true;
    return 0;
}

static int next_poll(struct ibv_cq_ex *handle)
{
    struct cq *cq = (struct cq *)handle;

    if (!poll_cq(ibv_cq_ex_to_cq(handle), 1, &cq->current))
        return ENOENT;
    handle->wr_id = cq->current.wr_id;
    handle->status = cq->current.status;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    return next_poll(cq);
}

static void end_poll(struct ibv_cq_ex *cq)
{
}

#define READER(type, field)                        \
    static type read_##field(struct ibv_cq_ex *cq) \
    {                                              \
        return ((struct cq *)cq)->current.field;   \
    }

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, qp_num)
READER(uint32_t, byte_len)

/* As in the real drivers, a field that was not asked for has no reader. */
static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct cq *cq = calloc(1, sizeof(*cq));

    adapter.wc_flags = attr->wc_flags;
    pthread_spin_init(&cq->lock, 0);
    cq->ex = (struct ibv_cq_ex){
        .context = context,
        .channel = attr->channel,
        .cqe = (int)attr->cqe,
        .start_poll = start_poll,
        .next_poll = next_poll,
        .end_poll = end_poll,
        .read_opcode = read_opcode,
        .read_qp_num = attr->wc_flags & IBV_WC_EX_WITH_QP_NUM ? read_qp_num : NULL,
        .read_byte_len = attr->wc_flags & IBV_WC_EX_WITH_BYTE_LEN ? read_byte_len : NULL,
    };
    return &cq->ex;
}

static void wr_start(struct ibv_qp_ex *qp)
{
    ((struct qp *)qp)->built = ((struct qp *)qp)->signalled = 0;
}

static void wr_rdma_write(struct ibv_qp_ex *handle, uint32_t rkey, uint64_t address)
{
    struct qp *qp = (struct qp *)handle;

    qp->built++;
    if (handle->wr_flags & IBV_SEND_SIGNALED)
        qp->ids[qp->signalled++ % 64] = handle->wr_id;
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t qkey)
{
}

static int wr_complete(struct ibv_qp_ex *handle)
{
    struct qp *qp = (struct qp *)handle;

    if (adapter.accepts >= 0 && adapter.accepts < qp->built)
        return ENOMEM;
    for (int i = 0; adapter.completes && i < qp->signalled; i++)
        adapter_complete(handle->qp_base.send_cq, &handle->qp_base,
                         (struct ibv_wc){.wr_id = qp->ids[i], .opcode = IBV_WC_RDMA_WRITE});
    return 0;
}

static struct ibv_qp *make_qp(struct ibv_context *context, const struct ibv_qp_init_attr *attr)
{
    struct qp *qp = calloc(1, sizeof(*qp));

    qp->ex = (struct ibv_qp_ex){
        .qp_base = {.context = context,
                    .send_cq = attr->send_cq,
                    .recv_cq = attr->recv_cq,
                    .qp_num = __atomic_fetch_add(&adapter.next_qp, 1, __ATOMIC_RELAXED),
                    .qp_type = attr->qp_type},
        .wr_start = wr_start,
        .wr_rdma_write = wr_rdma_write,
        .wr_rdma_read = wr_rdma_write,
        .wr_set_sge = wr_set_sge,
        .wr_set_ud_addr = wr_set_ud_addr,
        .wr_complete = wr_complete,
        .wr_abort = wr_start,
    };
    return &qp->ex.qp_base;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp *qp = make_qp(context, (struct ibv_qp_init_attr *)attr);

    ((struct qp *)qp)->extended = attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    return qp;
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    struct ibv_srq *srq = calloc(1, sizeof(*srq));

    srq->context = context;
    return srq;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[] = {&device, NULL};

    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *handle)
{
    struct verbs_context *whole = calloc(1, sizeof(*whole));

    whole->sz = sizeof(*whole);
    whole->create_cq_ex = create_cq_ex;
    whole->create_qp_ex = create_qp_ex;
    whole->create_srq_ex = create_srq_ex;
    whole->context = (struct ibv_context){
        .device = handle,
        .ops = {.post_send = post_send,
                .post_recv = post_recv,
                .post_srq_recv = post_srq_recv,
                .poll_cq = poll_cq,
                .req_notify_cq = req_notify_cq},
        .async_fd = -1,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &whole->context;
}

int ibv_close_device(struct ibv_context *context)
{
    free(verbs_get_ctx(context));
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){.vendor_id = 0x2c9, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
    struct ibv_port_attr *attr = (struct ibv_port_attr *)out;

    attr->state = IBV_PORT_ACTIVE;
    attr->active_mtu = IBV_MTU_1024;
    attr->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    *gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = calloc(1, sizeof(*pd));

    pd->context = context;
    return pd;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    static struct ibv_ah only;

    return &only;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    static uint32_t keys;
    struct ibv_mr *mr = calloc(1, sizeof(*mr));

    keys += 2;
    *mr = (struct ibv_mr){pd->context, pd, address, length, .lkey = keys, .rkey = keys + 1};
    return mr;
}

/* As in libibverbs, this comes back through the layer. */
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    __typeof__(&ibv_reg_mr_iova2) volatile other = ibv_reg_mr_iova2;

    return other(pd, address, length, (uintptr_t)address, (unsigned)access);
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address, size_t length,
                 int access)
{
    mr->lkey += 1000;
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel = calloc(1, sizeof(*channel));

    channel->ibv = (struct ibv_comp_channel){context, eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC)};
    return &channel->ibv;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context)
{
    uint64_t one;

    if (read(channel->fd, &one, sizeof(one)) < 0)
        return -1;
    *cq = ((struct channel *)channel)->fired;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    *event = pending;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    return ibv_cq_ex_to_cq(create_cq_ex(
        context, &(struct ibv_cq_init_attr_ex){.cqe = (uint32_t)size, .channel = channel}));
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    return create_srq_ex(pd->context, NULL);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    return make_qp(pd->context, attr);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return ((struct qp *)qp)->extended ? (struct ibv_qp_ex *)qp : NULL;
}

/* Like mlx5, it puts its own wr_complete back. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    qp->state = ((struct qp *)qp)->state = attr->qp_state;
    ((struct qp *)qp)->ex.wr_complete = wr_complete;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    qp->state = attr->qp_state = ((struct qp *)qp)->state;
    return 0;
}

#define DESTROYER(name, type)     \
    int name(struct type *object) \
    {                             \
        free(object);             \
        return 0;                 \
    }

DESTROYER(ibv_dealloc_pd, ibv_pd)
DESTROYER(ibv_dereg_mr, ibv_mr)
DESTROYER(ibv_destroy_cq, ibv_cq)
DESTROYER(ibv_destroy_srq, ibv_srq)
DESTROYER(ibv_destroy_qp, ibv_qp)

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}
