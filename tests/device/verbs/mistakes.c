/*
 * usage: verbs_mistakes NAME
 *
 * Makes one common mistake. It prints, as NAME=NUMBER lines, the values that only it can know and
 * that an explanation should hold. The request that fails has the id 4242.
 */
#include <inttypes.h>

#include "rig/rig.h"

#define ID 4242

static void (*mistake)(void);
static struct pair p;

/* glibc hands constructors the arguments of main. */
#define MISTAKE(name)                                                            \
    static void name(void);                                                      \
    __attribute__((constructor)) static void offer_##name(int argc, char **argv) \
    {                                                                            \
        if (argc == 2 && !strcmp(argv[1], #name))                                \
            mistake = name;                                                      \
    }                                                                            \
    static void name(void)

static void show(const char *name, uint64_t value)
{
    printf("%s=%" PRIu64 "\n", name, value);
}

static void use(struct pair pair)
{
    p = pair;
    show("a", p.a->qp->qp_num);
    show("b", p.b->qp->qp_num);
}

static struct ibv_mr *region(struct end *end, struct ibv_pd *pd, unsigned access)
{
    struct ibv_mr *mr = rig_mr(pd, end->data, 1000, access);

    show("key", mr->rkey);
    show("start", (uintptr_t)mr->addr);
    return mr;
}

static void stop_at(enum ibv_qp_state state)
{
    use(PAIR());
    OK(rig_move(p.a, IBV_QPS_RESET));
    rig_raise(p.a, state);
}

static void botch_transition(enum ibv_qp_state from, enum ibv_qp_state to, int toggled)
{
    struct ibv_qp_attr attr;

    stop_at(from);

    int mask = rig_transition(p.a, to, &attr);

    EQUAL(ibv_modify_qp(p.a->qp, &attr, mask ^ toggled), EINVAL);
}

MISTAKE(none)
{
    use(PAIR());
    rig_exchange(p.a, p.b, 5000);
}

MISTAKE(missing_attribute)
{
    botch_transition(IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER);
}

MISTAKE(extra_attribute)
{
    botch_transition(IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_QKEY);
}

MISTAKE(skipped_state)
{
    botch_transition(IBV_QPS_INIT, IBV_QPS_RTS, 0);
}

MISTAKE(send_before_rts)
{
    stop_at(IBV_QPS_RTR);
    EQUAL(TRY_POST(p.a, SEND, .id = ID), EINVAL);
}

MISTAKE(receive_in_reset)
{
    stop_at(IBV_QPS_RESET);
    EQUAL(TRY_RECEIVE(p.a, .id = ID), EINVAL);
}

MISTAKE(queue_too_deep)
{
    struct ibv_cq *cq = rig_cq(1, NULL);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {7654321, 1, 1, 1}, .qp_type = IBV_QPT_RC};

    show("limit", rig.device.max_qp_wr);
    REFUSED(ibv_create_qp(rig.pd, &init), EINVAL);
}

MISTAKE(send_queue_full)
{
    use(PAIR());
    show("limit", p.a->cap.max_send_wr);
    for (uint32_t i = 0; i < p.a->cap.max_send_wr; i++)
        POST(p.a, SEND, .unsignalled = true);
    EQUAL(TRY_POST(p.a, SEND, .id = ID), ENOMEM);
}

MISTAKE(list_too_long)
{
    struct ibv_sge list[99] = {0};

    use(PAIR());
    show("limit", p.a->cap.max_send_sge);
    EQUAL(TRY_POST(p.a, SEND, .id = ID, .list = list, .count = 99), EINVAL);
}

MISTAKE(inline_too_long)
{
    use(PAIR());
    show("limit", p.a->cap.max_inline_data);
    CHECK(TRY_POST(p.a, SEND, .id = ID, .length = 7777, .flags = IBV_SEND_INLINE));
}

MISTAKE(remote_write_without_local_write)
{
    REFUSED(ibv_reg_mr(rig.pd, rig_pages(4096), 4096, IBV_ACCESS_REMOTE_WRITE), EINVAL);
}

MISTAKE(address_without_grh)
{
    REFUSED(ibv_create_ah(rig.pd, &(struct ibv_ah_attr){.port_num = 1}), EINVAL);
}

MISTAKE(pd_still_in_use)
{
    rig_mr(rig.pd, rig_pages(4096), 4096, 0);
    EQUAL(ibv_dealloc_pd(rig.pd), EBUSY);
}

MISTAKE(stale_local_key)
{
    use(PAIR());

    struct ibv_mr *mr = region(p.a, rig.pd, 0), stale = *mr;

    rig_release(mr);
    POST(p.a, RDMA_WRITE, .id = ID, .mr = &stale, .length = 8);
    SENT(p.a, ID, LOC_PROT_ERR);
}

MISTAKE(local_range_too_long)
{
    use(PAIR());
    POST(p.a, RDMA_WRITE, .id = ID, .mr = region(p.a, rig.pd, 0), .length = 1234);
    SENT(p.a, ID, LOC_PROT_ERR);
}

MISTAKE(local_key_of_another_pd)
{
    use(PAIR());
    POST(p.a, RDMA_WRITE, .id = ID, .mr = region(p.a, rig_pd(), 0), .length = 8);
    SENT(p.a, ID, LOC_PROT_ERR);
}

MISTAKE(receive_buffer_not_writable)
{
    use(PAIR());
    RECEIVE(p.b, .id = ID, .mr = region(p.b, rig.pd, 0), .length = 8);
    POST(p.a, SEND, .id = ID, .length = 8);
    SENT(p.a, ID, REM_OP_ERR);
}

MISTAKE(wrong_remote_key)
{
    use(PAIR());
    POST(p.a, RDMA_WRITE, .id = ID, .length = 8, .rkey = 0x12345678);
    SENT(p.a, ID, REM_ACCESS_ERR);
}

MISTAKE(remote_range_too_long)
{
    use(PAIR());
    POST(p.a, RDMA_WRITE, .id = ID, .length = 1234, .rkey = region(p.b, rig.pd, RIG_ACCESS)->rkey);
    SENT(p.a, ID, REM_ACCESS_ERR);
}

MISTAKE(region_lacks_the_right)
{
    use(PAIR());
    POST(p.a, RDMA_READ, .id = ID, .length = 8, .rkey = region(p.b, rig.pd, 0)->rkey);
    SENT(p.a, ID, REM_ACCESS_ERR);
}

MISTAKE(qp_lacks_the_right)
{
    use(PAIR(.access = 0));
    POST(p.a, RDMA_WRITE, .id = ID, .length = 8);
    SENT(p.a, ID, REM_INV_REQ_ERR);
}

MISTAKE(misaligned_atomic)
{
    use(PAIR());
    show("address", p.a->peer.address + 4);
    POST(p.a, ATOMIC_FETCH_AND_ADD, .id = ID, .remote = 4, .length = 8);
    SENT(p.a, ID, REM_INV_REQ_ERR);
}

MISTAKE(receive_too_short)
{
    use(PAIR());
    RECEIVE(p.b, .id = ID, .length = 100);
    POST(p.a, SEND, .id = ID, .length = 777);
    SENT(p.a, ID, REM_INV_REQ_ERR);
}

MISTAKE(no_receive)
{
    use(PAIR(.rnr_retries = 0));
    POST(p.a, SEND, .id = ID, .length = 8);
    SENT(p.a, ID, RNR_RETRY_EXC_ERR);
}

MISTAKE(nobody_answers)
{
    use(PAIR(.timeout = 10, .retries = 3));
    OK(rig_move(p.b, IBV_QPS_RESET));
    POST(p.a, SEND, .id = ID, .length = 8);
    SENT(p.a, ID, RETRY_EXC_ERR);
}

MISTAKE(wrong_psn)
{
    use((struct pair){rig_end(SETUP(.timeout = 12)), rig_end(SETUP())});
    rig_connect(p.b, rig_card(p.a));
    show("expected", p.a->setup.psn);
    p.a->setup.psn += 10;
    show("sent", p.a->setup.psn);
    rig_connect(p.a, rig_card(p.b));
    POST(p.a, RDMA_WRITE, .id = ID, .length = 8);
    SENT(p.a, ID, RETRY_EXC_ERR);
}

MISTAKE(lid_for_an_address)
{
    for (int i = 0; i < 1000; i++)
        KEEP(ibv_create_ah(rig.pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}),
             ibv_destroy_ah);
}

MISTAKE(cq_overrun)
{
    use(rig_pair(SETUP(.send_cq = rig_cq(4, NULL)), SETUP()));
    show("limit", p.a->send_cq->cqe);
    for (int i = 0; i <= p.a->send_cq->cqe; i++)
        POST(p.a, RDMA_WRITE, .length = 8);
    EVENT(CQ_ERR, p.a->send_cq);
}

MISTAKE(datagram_too_long)
{
    use(PAIR(.type = IBV_QPT_UD));
    show("limit", rig.mtu);
    if (!TRY_POST(p.a, SEND, .id = ID, .length = 7777))
        SENT(p.a, ID, LOC_LEN_ERR);
}

MISTAKE(no_room_for_the_grh)
{
    use(PAIR(.type = IBV_QPT_UD));
    RECEIVE(p.b, .id = ID, .length = 500);
    POST(p.a, SEND, .length = 500);
    RECEIVED(p.b, ID, LOC_LEN_ERR);
}

MISTAKE(wrong_qkey)
{
    use(PAIR(.type = IBV_QPT_UD));
    POST(p.a, SEND, .length = 8, .qkey = 0x12345678, .unsignalled = true);
    rig_exchange(p.a, p.b, 100);
}

MISTAKE(many_flushed)
{
    use(PAIR());
    for (uint64_t id = 0; id < 23; id++)
        RECEIVE(p.a, .id = id);
    POST(p.a, RDMA_WRITE, .id = ID, .length = 8, .rkey = 0x12345678);
    for (uint64_t id = 0; id < 23; id++)
        RECEIVED(p.a, id, WR_FLUSH_ERR);
}

MISTAKE(leak)
{
    use(PAIR());
    rig_mr(rig.pd, p.a->data, 8, 0);
    exit(0);
}

int main(int argc, char **argv)
{
    if (!mistake) {
        fprintf(stderr, "usage: %s NAME\n", argv[0]);
        return 2;
    }
    rig_open(NULL);
    mistake();
    rig_close();
    return 0;
}
