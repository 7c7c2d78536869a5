/*
 * usage: verbs_accommodations NAME [without-cause]
 *
 * Makes one mistake that the device forgives, or meets one difference that it hides. It prints
 * "forgiven" or "refused", having checked that either happened as documented, and stays for its
 * counters to be read.
 */
#include <linux/netlink.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rig/rig.h"

static bool succeeds(struct end *end, enum ibv_wc_status or_else)
{
    enum ibv_wc_status status = rig_next(end->send_cq).status;

    CHECK(status == IBV_WC_SUCCESS || status == or_else);
    return status == IBV_WC_SUCCESS;
}

static bool made(const void *object, int or_else)
{
    CHECK(object || errno == or_else);
    return object;
}

static bool reads(struct pair p, int error, enum ibv_wc_status or_else)
{
    CHECK(!error || error == EINVAL);
    return !error && succeeds(p.a, or_else);
}

/* The pause is the mistake. A refusal is waited for, so that no slow start can hide it. */
static bool late_receive(void)
{
    struct pair p = PAIR(.rnr_retries = 0);

    POST(p.a, SEND, .length = 8);
    if (!(rig.port.flags & IBV_QPF_GRH_REQUIRED)) {
        for (uint64_t end = util_now() + 20 * UTIL_MS; util_now() < end;)
            EMPTY(p.a->send_cq);
        RECEIVE(p.b, .length = 8);
    }
    return succeeds(p.a, IBV_WC_RNR_RETRY_EXC_ERR);
}

static bool read_depth(void)
{
    struct pair p = rig_pair(SETUP(.reads = 16), SETUP(.reads = 1));

    for (int round = 0; round < 100; round++) {
        for (int i = 0; i < 16; i++)
            POST(p.a, RDMA_READ, .length = 8);
        for (int i = 0; i < 16; i++)
            if (!succeeds(p.a, IBV_WC_REM_INV_REQ_ERR))
                return false;
    }
    return true;
}

/* One Read too many, posted by itself. A thread that loses the CPU between posts gets by. */
static bool one_read_too_many(void)
{
    int passed = 0;

    for (int round = 0; round < 40; round++) {
        struct pair p = rig_pair(SETUP(.reads = 2), SETUP(.reads = 1));

        POST(p.a, RDMA_READ, .length = 8);
        POST(p.a, RDMA_READ, .length = 8);
        if (succeeds(p.a, IBV_WC_REM_INV_REQ_ERR))
            passed += succeeds(p.a, IBV_WC_REM_INV_REQ_ERR);
    }
    return passed > 6;
}

static bool lid_address(void)
{
    return made(ibv_create_ah(rig.pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}), EINVAL);
}

static bool path_mtu(void)
{
    struct end *end = rig_end(SETUP());
    struct ibv_qp_attr attr;

    end->peer = rig_card(end);
    rig_raise(end, IBV_QPS_INIT);
    int mask = rig_transition(end, IBV_QPS_RTR, &attr);
    attr.path_mtu = rig.port.active_mtu + 1;
    CHECK(attr.path_mtu <= IBV_MTU_4096);
    errno = ibv_modify_qp(end->qp, &attr, mask);
    return made(errno ? NULL : end, EINVAL);
}

static bool inline_read(void)
{
    struct pair p = PAIR();

    return reads(p, TRY_POST(p.a, RDMA_READ, .length = 8, .flags = IBV_SEND_INLINE), 0);
}

static bool flush_read(void)
{
    struct pair p = PAIR();
    struct ibv_sge sge = rig_piece(p.a->mr, 0, 8);
    struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_RDMA_READ,
                                   .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma.rkey = 0xff};

    OK(ibv_post_send(p.a->qp, &wr, &bad));
    return succeeds(p.a, IBV_WC_REM_ACCESS_ERR);
}

static bool read_scatter(void)
{
    struct pair p = PAIR();
    struct ibv_sge list[] = {rig_piece(p.a->mr, 0, 8), rig_piece(p.a->mr, 100, 8)};
    bool done = reads(p, TRY_POST(p.a, RDMA_READ, .list = list, .count = 2), 0);

    EQUAL(done, rig.device.max_sge_rd > 1);
    return done;
}

static bool read_sink_access(void)
{
    struct pair p = PAIR();
    struct ibv_mr *mr = rig_mr(rig.pd, rig_pages(4096), 4096, IBV_ACCESS_LOCAL_WRITE);

    POST(p.a, RDMA_READ, .length = 8, .mr = mr);
    return succeeds(p.a, IBV_WC_LOC_PROT_ERR);
}

static bool iova_offset(void)
{
    CHECK(ibv_reg_mr_iova(rig.pd, rig_pages(4096) + 8, 100, 0x100008, IBV_ACCESS_LOCAL_WRITE));
    return made(ibv_reg_mr_iova(rig.pd, rig_pages(4096), 100, 0x100008, 0), EINVAL);
}

static bool registers_read_only_page(size_t pages)
{
    size_t page = (size_t)getpagesize();
    uint8_t *memory = rig_pages(pages * page);

    OK(mprotect(memory + page, page, PROT_READ));
    CHECK(ibv_reg_mr(rig.pd, memory, pages * page, 0));
    return made(ibv_reg_mr(rig.pd, memory, pages * page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
}

/* Small and large regions are searched in different ways. */
static bool inaccessible_pages(void)
{
    bool small = registers_read_only_page(3);

    EQUAL(registers_read_only_page(1000), small);
    return small;
}

static bool swapped_key(void)
{
    struct pair remote = PAIR(), local = PAIR();
    struct ibv_sge sge = {(uintptr_t)local.a->data, 8, local.a->mr->rkey};

    POST(remote.a, RDMA_WRITE, .length = 8, .rkey = remote.b->mr->lkey);
    POST(local.a, RDMA_WRITE, .list = &sge, .count = 1);
    bool served = rig_next(remote.a->send_cq).status == IBV_WC_SUCCESS;
    EQUAL(rig_next(local.a->send_cq).status, served ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
    return served;
}

static bool with_cause;

static bool event_on_arming(void)
{
    struct ibv_comp_channel *channel = ibv_create_comp_channel(rig.context);
    struct ibv_cq *cq = ibv_create_cq(rig.context, 4, NULL, channel, 0);
    struct end *end = rig_end(SETUP(.send_cq = cq, .recv_cq = cq));

    /* A flush completes within the call. */
    rig_raise(end, IBV_QPS_INIT);
    if (with_cause)
        RECEIVE(end, .length = 8);
    OK(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    OK(ibv_req_notify_cq(cq, 0));
    return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 0) == 1;
}

static bool rdma_netlink(void)
{
    return socket(AF_NETLINK, SOCK_RAW, with_cause ? NETLINK_RDMA : NETLINK_ROUTE) < 0;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        bool (*is_forgiven)(void);
    } mistakes[] = {
        {"late-receive", late_receive},
        {"read-depth", read_depth},
        {"one-read-too-many", one_read_too_many},
        {"lid-address", lid_address},
        {"path-mtu", path_mtu},
        {"inline-read", inline_read},
        {"flush-read", flush_read},
        {"read-scatter", read_scatter},
        {"read-sink-access", read_sink_access},
        {"iova-offset", iova_offset},
        {"inaccessible-pages", inaccessible_pages},
        {"swapped-key", swapped_key},
        {"event-on-arming", event_on_arming},
        {"rdma-netlink", rdma_netlink},
    };

    CHECK(argc >= 2);
    with_cause = argc == 2;
    rig_open(NULL);
    for (size_t i = 0; i < UTIL_COUNT(mistakes); i++) {
        if (strcmp(argv[1], mistakes[i].name) == 0) {
            puts(mistakes[i].is_forgiven() ? "forgiven" : "refused");
            fflush(stdout);
            pause();
        }
    }
    return 2;
}
