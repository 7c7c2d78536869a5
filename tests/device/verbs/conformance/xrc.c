/* XRC: one connection, many SRQs. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "suite.h"

struct target {
    struct end end; /* with no QP of its own: only its SRQ, CQ and buffer are used */
    uint32_t number;
};

static struct ibv_xrcd *try_domain(int file, int flags)
{
    struct ibv_xrcd_init_attr init = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file,
                                      flags};

    return ibv_open_xrcd(rig.context, &init);
}

static struct ibv_xrcd *domain(void)
{
    return KEEP(try_domain(-1, O_CREAT), ibv_close_xrcd);
}

static struct target target_in(struct ibv_xrcd *xrcd)
{
    struct ibv_pd *pd = rig_pd();
    struct target target = {.end = {.recv_cq = rig_cq(16, NULL), .data = rig_pages(16384)}};
    struct ibv_srq_init_attr_ex init = {.attr = {8, 1},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                        .srq_type = IBV_SRQT_XRC,
                                        .pd = pd,
                                        .xrcd = xrcd,
                                        .cq = target.end.recv_cq};

    target.end.mr = rig_mr(pd, target.end.data, 16384, RIG_ACCESS);
    target.end.setup.srq = KEEP(ibv_create_srq_ex(rig.context, &init), ibv_destroy_srq);
    OK(ibv_get_srq_num(target.end.setup.srq, &target.number));
    return target;
}

static struct pair connection(struct ibv_xrcd *xrcd)
{
    return rig_pair(SETUP(.type = IBV_QPT_XRC_SEND), SETUP(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd));
}

static void send_to(struct pair p, struct target *target)
{
    RECEIVE(&target->end, .id = 1, .length = 9000);
    POST(p.a, SEND, .id = 2, .length = 9000, .srq = target->number);
    SENT(p.a, 2, SUCCESS);

    struct ibv_wc wc = RECEIVED(&target->end, 1, SUCCESS);

    EQUAL(wc.byte_len, 9000);
    EQUAL(wc.qp_num, p.a->peer.qp);
    SAME(target->end.data, p.a->data, 9000);
}

TEST(a_send_reaches_the_srq_that_it_names, XRC)
{
    struct ibv_xrcd *xrcd = domain();
    struct target first = target_in(xrcd), second = target_in(xrcd);
    struct pair p = connection(xrcd);

    CHECK(rig.device.device_cap_flags & IBV_DEVICE_XRC);
    send_to(p, &second);
    ZERO(first.end.data, 9000);
    send_to(p, &first);
    EQUAL(ibv_close_xrcd(xrcd), EBUSY);
}

TEST(remote_keys_belong_to_the_named_srqs_pd, XRC)
{
    struct ibv_xrcd *xrcd = domain();
    struct target target = target_in(xrcd), other = target_in(xrcd);
    struct pair p = connection(xrcd);

    p.a->peer.address = (uintptr_t)target.end.data;
    p.a->peer.rkey = target.end.mr->rkey;
    POST(p.a, RDMA_WRITE, .id = 1, .length = 9000, .srq = target.number);
    POST(p.a, RDMA_READ, .id = 2, .local = 9000, .length = 9000, .srq = target.number);
    POST(p.a, ATOMIC_FETCH_AND_ADD, .id = 3, .local = 20000, .remote = 10000, .length = 8,
         .operand = 5, .srq = target.number);
    for (uint64_t id = 1; id <= 3; id++)
        SENT(p.a, id, SUCCESS);
    SAME(p.a->data + 9000, p.a->data, 9000);
    EQUAL(*(uint64_t *)(target.end.data + 10000), 5);
    POST(p.a, RDMA_WRITE, .id = 4, .length = 8, .srq = other.number);
    SENT(p.a, 4, REM_ACCESS_ERR);
}

TEST(an_srq_of_another_domain_is_out_of_reach, XRC)
{
    struct target target = target_in(domain());
    struct pair p = connection(domain());

    RECEIVE(&target.end, .length = 8);
    POST(p.a, SEND, .id = 1, .length = 8, .srq = target.number);
    SENT(p.a, 1, REM_INV_REQ_ERR);
    EMPTY(target.end.recv_cq);
}

TEST(a_read_keeps_its_pd_while_a_send_to_another_srq_is_under_way, XRC)
{
    enum {
        LONG = 8 << 20
    };
    struct ibv_xrcd *xrcd = domain();
    struct target source = target_in(xrcd), sink = target_in(xrcd);
    struct pair p = rig_pair(SETUP(.type = IBV_QPT_XRC_SEND, .size = 2 * LONG, .reads = 16),
                             SETUP(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd, .reads = 16));
    struct ibv_mr *from = rig_mr(source.end.mr->pd, rig_pages(LONG), LONG, RIG_ACCESS);
    struct ibv_mr *to = rig_mr(sink.end.mr->pd, rig_pages(LONG), LONG, RIG_ACCESS);

    rig_fill(from->addr, LONG, 7);
    RECEIVE(&sink.end, .id = 1, .mr = to, .length = LONG);
    POST(p.a, RDMA_READ, .id = 2, .length = LONG, .address = (uintptr_t)from->addr,
         .rkey = from->rkey, .srq = source.number);
    POST(p.a, SEND, .id = 3, .local = LONG, .length = LONG, .srq = sink.number);
    SENT(p.a, 2, SUCCESS);
    SENT(p.a, 3, SUCCESS);
    SAME(p.a->data, from->addr, LONG);
}

TEST(a_send_for_another_process_does_not_land_in_this_one, XRC)
{
    int file = fileno(KEEP(fdopen(memfd_create("domain", MFD_CLOEXEC), "r"), fclose));
    struct ibv_xrcd *xrcd = KEEP(try_domain(file, O_CREAT), ibv_close_xrcd);
    int link[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, link));
    pid_t child = fork();
    if (!child) {
        check_on_failure = NULL;
        close(link[0]);
        rig_open(NULL);
        struct target theirs = target_in(MADE(try_domain(file, 0)));

        rig_trade(link[1], &theirs.number, sizeof(theirs.number));
        _exit(read(link[1], &(char){0}, 1) != 0);
    }
    struct target ours = target_in(xrcd);
    struct pair p = connection(xrcd);
    uint32_t number = 0;

    close(link[1]);
    rig_trade(link[0], &number, sizeof(number));
    CHECK(number != ours.number);
    RECEIVE(&ours.end, .length = 8);
    POST(p.a, SEND, .id = 1, .length = 8, .srq = number);
    rig_next(p.a->send_cq);
    EMPTY(ours.end.recv_cq);
    close(link[0]);
    EQUAL(waitpid(child, NULL, 0), child);
}

TEST(each_half_takes_only_its_own_work, XRC)
{
    struct pair p = connection(domain());

    CHECK(TRY_RECEIVE(p.a, .length = 8));
    CHECK(TRY_POST(p.b, SEND, .length = 8));
}

TEST(a_file_names_one_domain, XRC)
{
    int file = fileno(KEEP(fdopen(memfd_create("domain", MFD_CLOEXEC), "r"), fclose));

    CHECK(!try_domain(file, 0));

    struct ibv_xrcd *first = KEEP(try_domain(file, O_CREAT | O_EXCL), ibv_close_xrcd);
    struct ibv_xrcd *second = KEEP(try_domain(file, 0), ibv_close_xrcd);
    struct target target = target_in(first);

    CHECK(!try_domain(file, O_CREAT | O_EXCL));
    send_to(connection(second), &target);
}

TEST(a_receive_qp_lives_until_its_last_handle_goes, XRC)
{
    struct ibv_xrcd *xrcd = domain();
    struct target target = target_in(xrcd);
    struct pair p = connection(xrcd);
    struct ibv_qp_open_attr attr = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
                                                 IBV_QP_OPEN_ATTR_TYPE,
                                    .qp_num = p.b->qp->qp_num,
                                    .xrcd = xrcd,
                                    .qp_type = IBV_QPT_XRC_RECV};

    KEEP(ibv_open_qp(rig.context, &attr), ibv_destroy_qp);
    rig_release(p.b->qp);
    send_to(p, &target);
}
