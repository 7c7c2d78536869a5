/*
 * Two connected QPs in one process, on the first RDMA device: RoCE, InfiniBand or iWARP. It is the
 * part of the examples that has no mistake, and it uses nothing of Verbena's.
 */
#pragma once

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    BUFFER_SIZE = 16384,
    PATIENCE_S = 60,
    ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
};

static struct {
    bool wr;             /* post by ibv_wr_*, not by ibv_post_send */
    const char *address; /* iWARP: a local address of the device */
} settings = {.address = "127.0.0.1"};

struct end {
    /* Set these before connect_pair, or leave them 0 for the default. */
    enum ibv_qp_type type;         /* RC. UC and UD are not for iWARP. */
    int send_depth, receive_depth; /* 16 */
    int cq_size;                   /* both depths together */
    int inline_size;               /* none */
    bool shared_receives;          /* take receives from an SRQ */
    int reads, peer_reads;         /* under way at once, from this end and to it: 4 */
    bool no_rnr_retry;             /* a Send that meets no receive fails at once */
    enum ibv_mtu mtu;              /* the port's. Not for iWARP, nor is the next. */
    uint32_t first_psn, peer_first_psn;

    /* connect_pair makes these. close_pair destroys those that are not NULL. */
    struct ibv_context *context;
    struct rdma_cm_id *id; /* on iWARP */
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq; /* for both queues */
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_ah *ah; /* on UD */
    char *buffer;      /* BUFFER_SIZE zeros, which the peer may read and write */
    struct ibv_mr *mr;

    /* Where Reads, Writes and atomics go: at first, to the peer's buffer. */
    uint64_t remote_address;
    uint32_t rkey, peer_qp;
    uint64_t posted; /* the last wr_id */
};

/* On iWARP, `a` must send first. */
struct pair {
    struct end a, b;
};

/* For calls that set errno. */
static inline void check(bool succeeded, const char *call)
{
    if (!succeeded)
        err(1, "%s", call);
}

/* For verbs that return the error's number, which a few drivers negate. */
static inline void check_verb(int error, const char *call)
{
    if (error)
        errx(1, "%s: %s", call, strerror(abs(error)));
}

static inline bool is_iwarp(const struct end *end)
{
    return end->context->device->transport_type == IBV_TRANSPORT_IWARP;
}

static inline unsigned access_of(const struct end *end)
{
    return ALL_ACCESS | (is_iwarp(end) ? 0 : IBV_ACCESS_REMOTE_ATOMIC);
}

static inline struct ibv_mr *register_memory(struct end *end, void *memory, size_t length)
{
    struct ibv_mr *mr = ibv_reg_mr(end->pd, memory, length, access_of(end));

    check(mr, "ibv_reg_mr");
    return mr;
}

static inline uint64_t operations_of(const struct end *end)
{
    uint64_t all = IBV_QP_EX_WITH_SEND;

    if (end->type != IBV_QPT_UD)
        all |= IBV_QP_EX_WITH_RDMA_WRITE;
    if (end->type == IBV_QPT_RC)
        all |= IBV_QP_EX_WITH_RDMA_READ;
    if (end->type == IBV_QPT_RC && !is_iwarp(end))
        all |= IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_IMM |
               IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
    return all;
}

static inline void make_qp(struct end *end)
{
    struct ibv_qp_init_attr_ex attr = {
        .qp_type = end->type,
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .srq = end->srq,
        .cap = {end->send_depth, end->srq ? 0 : end->receive_depth, 2, 2, end->inline_size},
        .pd = end->pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (settings.wr ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .send_ops_flags = settings.wr ? operations_of(end) : 0,
    };

    if (end->id)
        check(!rdma_create_qp_ex(end->id, &attr), "rdma_create_qp_ex");
    end->qp = end->id ? end->id->qp : ibv_create_qp_ex(end->context, &attr);
    check(end->qp, "ibv_create_qp_ex");
}

static inline void make_end(struct end *end, struct ibv_context *context)
{
    end->type = end->type ?: IBV_QPT_RC;
    end->send_depth = end->send_depth ?: 16;
    end->receive_depth = end->receive_depth ?: 16;
    end->cq_size = end->cq_size ?: end->send_depth + end->receive_depth;
    end->reads = end->reads ?: 4;
    end->peer_reads = end->peer_reads ?: 4;

    end->context = context;
    end->pd = ibv_alloc_pd(context);
    check(end->pd, "ibv_alloc_pd");
    end->channel = ibv_create_comp_channel(context);
    check(end->channel, "ibv_create_comp_channel");
    end->cq = ibv_create_cq(context, end->cq_size, NULL, end->channel, 0);
    check(end->cq, "ibv_create_cq");
    if (end->shared_receives) {
        struct ibv_srq_init_attr attr = {.attr = {.max_wr = end->receive_depth, .max_sge = 2}};

        end->srq = ibv_create_srq(end->pd, &attr);
        check(end->srq, "ibv_create_srq");
    }
    make_qp(end);
    end->buffer = calloc(1, BUFFER_SIZE);
    check(end->buffer, "calloc");
    end->mr = register_memory(end, end->buffer, BUFFER_SIZE);
}

/* The way from the first port to itself. On RoCE that is by a RoCEv2 GID, of IPv4 if it has one. */
static inline struct ibv_ah_attr path_to_self(struct ibv_context *context,
                                              const struct ibv_port_attr *port)
{
    struct ibv_ah_attr path = {.port_num = 1, .dlid = port->lid, .grh.hop_limit = 64};
    struct ibv_gid_entry entry;

    for (int i = 0; i < port->gid_tbl_len; i++) {
        if (ibv_query_gid_ex(context, 1, i, &entry, 0) || entry.gid_type != IBV_GID_TYPE_ROCE_V2)
            continue;
        path.is_global = 1;
        path.grh.sgid_index = i;
        path.grh.dgid = entry.gid;
        if (!entry.gid.global.subnet_prefix)
            break;
    }
    return path;
}

static inline void connect_by_hand(struct end *end, const struct end *peer)
{
    struct ibv_port_attr port;

    check_verb(ibv_query_port(end->context, 1, &port), "ibv_query_port");
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = access_of(end),
        .qkey = 1,
        .ah_attr = path_to_self(end->context, &port),
        .path_mtu = end->mtu ?: port.active_mtu,
        .dest_qp_num = peer->qp->qp_num,
        .sq_psn = end->first_psn,
        .rq_psn = end->peer_first_psn,
        .max_rd_atomic = end->reads,
        .max_dest_rd_atomic = end->peer_reads,
        .min_rnr_timer = 12,
        .rnr_retry = end->no_rnr_retry ? 0 : 7,
        .timeout = 14,
        .retry_cnt = 7,
    };
    const bool rc = end->type == IBV_QPT_RC, ud = end->type == IBV_QPT_UD;
    const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
        [IBV_QPS_RTR] = (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                        (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT : 0) |
                        (rc ? IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
    };

    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        attr.qp_state = state;
        check_verb(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | masks[state]), "ibv_modify_qp");
    }
    if (ud) {
        end->ah = ibv_create_ah(end->pd, &attr.ah_attr);
        check(end->ah, "ibv_create_ah");
    }
}

static inline struct rdma_cm_id *expect(struct rdma_event_channel *events,
                                        enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    check(!rdma_get_cm_event(events, &event), "rdma_get_cm_event");
    if (event->event != type)
        errx(1, "%s, status %d", rdma_event_str(event->event), event->status);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static inline struct rdma_cm_id *make_id(void)
{
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *id;

    check(events, "rdma_create_event_channel");
    check(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
    return id;
}

static inline struct rdma_conn_param terms_of(const struct end *end)
{
    return (struct rdma_conn_param){.initiator_depth = end->reads,
                                    .responder_resources = end->peer_reads};
}

/* Makes `a`, with a route to a new listener, which it returns. */
static inline struct rdma_cm_id *find_route(struct end *a)
{
    struct rdma_cm_id *listener = make_id();
    struct addrinfo *found;

    if (getaddrinfo(settings.address, "0", NULL, &found))
        errx(1, "%s is not an address", settings.address);
    check(!rdma_bind_addr(listener, found->ai_addr), "rdma_bind_addr");
    freeaddrinfo(found);
    check(!rdma_listen(listener, 1), "rdma_listen");

    a->id = make_id();
    check(!rdma_resolve_addr(a->id, NULL, rdma_get_local_addr(listener), PATIENCE_S * 1000),
          "rdma_resolve_addr");
    expect(a->id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    check(!rdma_resolve_route(a->id, PATIENCE_S * 1000), "rdma_resolve_route");
    expect(a->id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    make_end(a, a->id->verbs);
    return listener;
}

/* iWARP has no other way to connect. */
static inline void connect_by_cm(struct end *a, struct end *b)
{
    struct rdma_cm_id *listener = find_route(a);
    struct rdma_conn_param terms = terms_of(a);
    check(!rdma_connect(a->id, &terms), "rdma_connect");

    b->id = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    make_end(b, b->id->verbs);
    terms = terms_of(b);
    check(!rdma_accept(b->id, &terms), "rdma_accept");
    expect(a->id->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(b->id->channel, RDMA_CM_EVENT_ESTABLISHED);
    check(!rdma_destroy_id(listener), "rdma_destroy_id");
}

static inline void aim_at(struct end *end, const struct ibv_mr *mr)
{
    end->remote_address = (uintptr_t)mr->addr;
    end->rkey = mr->rkey;
}

static inline void connect_pair(struct pair *pair)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);

    if (!devices || !devices[0])
        errx(1, "there is no RDMA device");
    if (devices[0]->transport_type == IBV_TRANSPORT_IWARP) {
        connect_by_cm(&pair->a, &pair->b);
    } else {
        struct ibv_context *context = ibv_open_device(devices[0]);

        check(context, "ibv_open_device");
        make_end(&pair->a, context);
        make_end(&pair->b, context);
        connect_by_hand(&pair->a, &pair->b);
        connect_by_hand(&pair->b, &pair->a);
    }
    ibv_free_device_list(devices);
    aim_at(&pair->a, pair->b.mr);
    aim_at(&pair->b, pair->a.mr);
    pair->a.peer_qp = pair->b.qp->qp_num;
    pair->b.peer_qp = pair->a.qp->qp_num;
}

static inline void destroy_qp(struct end *end)
{
    if (end->qp && end->id)
        rdma_destroy_qp(end->id);
    else if (end->qp)
        check_verb(ibv_destroy_qp(end->qp), "ibv_destroy_qp");
    end->qp = NULL;
}

static inline void close_end(struct end *end)
{
    destroy_qp(end);
    if (end->ah)
        check_verb(ibv_destroy_ah(end->ah), "ibv_destroy_ah");
    if (end->srq)
        check_verb(ibv_destroy_srq(end->srq), "ibv_destroy_srq");
    if (end->cq)
        check_verb(ibv_destroy_cq(end->cq), "ibv_destroy_cq");
    if (end->channel)
        check_verb(ibv_destroy_comp_channel(end->channel), "ibv_destroy_comp_channel");
    if (end->mr)
        check_verb(ibv_dereg_mr(end->mr), "ibv_dereg_mr");
    free(end->buffer);
    if (end->pd)
        check_verb(ibv_dealloc_pd(end->pd), "ibv_dealloc_pd");
    if (end->id) {
        struct rdma_event_channel *events = end->id->channel;

        check(!rdma_destroy_id(end->id), "rdma_destroy_id");
        rdma_destroy_event_channel(events);
    }
}

static inline void close_pair(struct pair *pair)
{
    close_end(&pair->a);
    close_end(&pair->b);
    if (!pair->a.id)
        check(!ibv_close_device(pair->a.context), "ibv_close_device");
}
