/* XRC: one connection, many SRQs. */
#include <endian.h>
#include <fcntl.h>
#include <signal.h>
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

/* A second process with an SRQ, and this one with an SRQ and a connection, in one file's domain. */
struct shared {
    struct target ours;
    struct pair p;
    uint32_t theirs;
    pid_t child;
    int link;
};

/* The child runs `owner`, which is told the receive QP's number. */
static struct shared share(void (*owner)(struct target *target, int link, uint32_t qp),
                           struct setup sender)
{
    int file = fileno(KEEP(fdopen(memfd_create("domain", MFD_CLOEXEC), "r"), fclose));
    struct ibv_xrcd *xrcd = KEEP(try_domain(file, O_CREAT), ibv_close_xrcd);
    struct shared s = {.ours = target_in(xrcd)};
    int link[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, link));
    s.child = fork();
    if (!s.child) {
        check_on_failure = NULL;
        close(link[0]);
        rig_open(NULL);
        struct target target = target_in(MADE(try_domain(file, 0)));
        uint32_t number = target.number;

        rig_trade(link[1], &number, sizeof(number));
        owner(&target, link[1], number);
        _exit(0);
    }
    close(link[1]);
    s.link = link[0];
    sender.type = IBV_QPT_XRC_SEND;
    s.p =
        rig_pair(sender, SETUP(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd, .timeout = sender.timeout));
    s.theirs = s.p.b->qp->qp_num;
    rig_trade(s.link, &s.theirs, sizeof(s.theirs));
    CHECK(s.theirs != s.ours.number);
    RECEIVE(&s.ours.end, .id = 99, .length = 16384);
    return s;
}

/* The child has found what it expected, and nothing has landed here. */
static void finish(struct shared *s)
{
    int status;

    close(s->link);
    EQUAL(waitpid(s->child, &status, 0), s->child);
    EQUAL(status, 0);
    EMPTY(s->ours.end.recv_cq);
    ZERO(s->ours.end.data, 16384);
}

enum {
    LONGEST = 20 << 20
};
static const uint32_t lengths[] = {1, 0, 9000, LONGEST, 64, LONGEST - 1, 4096};

static void receive_every_length(struct target *target, int link, uint32_t qp)
{
    uint8_t *sent = rig_pages(LONGEST + 8);
    struct ibv_mr *to[UTIL_COUNT(lengths)];

    rig_fill(sent, LONGEST + 8, 7);
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        to[i] = rig_mr(target->end.mr->pd, rig_pages(lengths[i] + 1), lengths[i] + 1, RIG_ACCESS);
        RECEIVE(&target->end, .id = i, .mr = to[i], .length = lengths[i] + 1);
    }
    rig_meet(link);
    for (size_t i = 0; i < UTIL_COUNT(lengths); i++) {
        struct ibv_wc wc = RECEIVED(&target->end, i, SUCCESS);

        EQUAL(wc.byte_len, lengths[i]);
        EQUAL(wc.qp_num, qp);
        EQUAL(wc.wc_flags, IBV_WC_WITH_IMM);
        EQUAL(be32toh(wc.imm_data), 100 + i);
        SAME(to[i]->addr, sent + i, lengths[i]);
    }
}

TEST(sends_for_another_process_land_there_in_order_with_no_rnr_retry, XRC)
{
    struct shared s = share(receive_every_length, SETUP(.size = LONGEST + 8, .rnr_retries = 0));

    rig_fill(s.p.a->data, LONGEST + 8, 7);
    rig_meet(s.link);
    for (uint32_t i = 0; i < UTIL_COUNT(lengths); i++)
        POST(s.p.a, SEND_WITH_IMM, .id = i, .local = i, .length = lengths[i], .imm = 100 + i,
             .srq = s.theirs);
    for (uint32_t i = 0; i < UTIL_COUNT(lengths); i++)
        SENT(s.p.a, i, SUCCESS);
    finish(&s);
}

static void receive_when_told(struct target *target, int link, uint32_t qp UTIL_UNUSED)
{
    uint8_t *sent = rig_pages(9000);

    rig_fill(sent, 9000, 7);
    rig_meet(link);
    RECEIVE(&target->end, .id = 1, .length = 9000);
    EQUAL(RECEIVED(&target->end, 1, SUCCESS).byte_len, 9000);
    SAME(target->end.data, sent, 9000);
}

TEST(a_send_waits_for_another_processs_receive_and_so_does_the_next, XRC)
{
    struct shared s = share(receive_when_told, SETUP());

    rig_fill(s.p.a->data, 9000, 7);
    POST(s.p.a, SEND, .id = 1, .length = 9000, .srq = s.theirs);
    POST(s.p.a, SEND, .id = 2, .length = 0, .srq = s.ours.number);
    for (int i = 0; i < 20; i++)
        rig_settle();
    EMPTY(s.p.a->send_cq);
    EMPTY(s.ours.end.recv_cq);
    rig_meet(s.link);
    SENT(s.p.a, 1, SUCCESS);
    SENT(s.p.a, 2, SUCCESS);
    RECEIVED(&s.ours.end, 99, SUCCESS);
    finish(&s);
}

static void receive_at_once(struct target *target, int link, uint32_t qp UTIL_UNUSED)
{
    RECEIVE(&target->end, .id = 1, .length = 8);
    rig_meet(link);
    RECEIVED(&target->end, 1, SUCCESS);
}

TEST(a_send_outwaits_its_retries_for_a_stopped_process, XRC)
{
    struct shared s = share(receive_at_once, SETUP(.timeout = 14)); /* 8 tries take 0.54 s */

    rig_meet(s.link);
    OK(kill(s.child, SIGSTOP));
    EQUAL(waitpid(s.child, NULL, WUNTRACED), s.child);
    POST(s.p.a, SEND, .id = 1, .length = 8, .srq = s.theirs);
    rig_readable(s.link, 800 * UTIL_MS);
    OK(kill(s.child, SIGCONT));
    SENT(s.p.a, 1, SUCCESS);
    finish(&s);
}

static void receive_too_little(struct target *target, int link UTIL_UNUSED, uint32_t qp)
{
    RECEIVE(&target->end, .id = 1, .length = 8999);
    EQUAL(RECEIVED(&target->end, 1, LOC_LEN_ERR).qp_num, qp);
    ZERO(target->end.data + 8999, 1);
}

TEST(a_send_too_long_for_another_process_fails_at_both_ends, XRC)
{
    struct shared s = share(receive_too_little, SETUP());

    POST(s.p.a, SEND, .id = 1, .length = 9000, .srq = s.theirs);
    SENT(s.p.a, 1, REM_INV_REQ_ERR);
    STATE(s.p.b, ERR);
    finish(&s);
}

static void post_and_end(struct target *target, int link UTIL_UNUSED, uint32_t qp UTIL_UNUSED)
{
    RECEIVE(&target->end, .length = 8);
}

TEST(a_send_for_a_process_that_has_ended_is_refused, XRC)
{
    struct shared s = share(post_and_end, SETUP());

    OK(waitid(P_PID, (id_t)s.child, &(siginfo_t){0}, WEXITED | WNOWAIT));
    POST(s.p.a, SEND, .id = 1, .length = 8, .srq = s.theirs);
    SENT(s.p.a, 1, REM_INV_REQ_ERR);
    finish(&s);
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
