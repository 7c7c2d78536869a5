/*
 * One end of a connection, which does what its arguments say, step by step:
 *
 *     why_stage NAME PEER STEP[=VALUE]...
 *
 * The ends meet through files in the working directory. It uses plain verbs, so it runs on any
 * device. A step that waits for ever prints "staged" first.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#include "harness/check.h"

enum {
    BUFFER_SIZE = 8192,
    QKEY = 7,
    FIRST_PSN = 100,
    LIFETIME_S = 300,
};

/* What a step such as size=4096 sets for later steps. */
static long qps = 1, depth = 8, cqe = 64, size = 64, gid = 1, mtu = IBV_MTU_1024, timeout = 14,
            retry = 7, rnr = 7, split, srq, channels, ud, uc, qkey = QKEY, pause_ms = 20, wrong_qp,
            wrong_psn, wrong_gid;

static struct card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t rkey, numbers[65000];
} own, peer;

static const char *name, *peer_name;
static char buffer[BUFFER_SIZE];
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_qp *qp[65000];
static struct rdma_cm_id *id;
static uint64_t last_wr_id;

static const char *file_of(const char *who, const char *what)
{
    static char path[256];

    snprintf(path, sizeof(path), "%s.%s", who, what);
    return path;
}

static void tell(const char *what)
{
    FILE *file = fopen(file_of(name, what), "w");

    CHECK(file && !fclose(file));
}

static void await(const char *what)
{
    while (access(file_of(peer_name, what), F_OK))
        usleep(20000);
}

static void staged(void)
{
    printf("staged %d\n", getpid());
    tell("staged");
}

static struct ibv_cq *make_cq(bool with_channel)
{
    struct ibv_cq *cq = ibv_create_cq(context, (int)cqe, NULL,
                                      with_channel ? ibv_create_comp_channel(context) : NULL, 0);

    CHECK(cq);
    return cq;
}

static void open_device(const char *value)
{
    (void)value;
    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context && (pd = ibv_alloc_pd(context)));
    mr = ibv_reg_mr(pd, buffer, sizeof(buffer),
                    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
    CHECK(mr && !ibv_query_gid(context, 1, (int)gid, &own.gid));
    own.address = (uintptr_t)buffer;
    own.rkey = mr->rkey;
    recv_cq = make_cq(channels);
    send_cq = split ? make_cq(channels) : recv_cq;
}

static void make_qps(const char *value)
{
    if (!context)
        open_device(value);
    struct ibv_srq *shared =
        srq ? ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {16, 1, 0}}) : NULL;

    for (long i = 0; i < qps; i++) {
        qp[i] = ibv_create_qp(
            pd, &(struct ibv_qp_init_attr){.send_cq = send_cq,
                                           .recv_cq = recv_cq,
                                           .srq = shared,
                                           .cap = {(uint32_t)depth, (uint32_t)depth, 1, 1, 64},
                                           .qp_type = ud   ? IBV_QPT_UD
                                                      : uc ? IBV_QPT_UC
                                                           : IBV_QPT_RC});
        CHECK(qp[i]);
        CHECK(!ibv_modify_qp(qp[i],
                             &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT,
                                                   .port_num = 1,
                                                   .qkey = QKEY,
                                                   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE |
                                                                      IBV_ACCESS_REMOTE_READ},
                             IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                                 (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
        own.numbers[i] = qp[i]->qp_num;
    }
    FILE *file = fopen(file_of(name, "card"), "w");

    CHECK(file && fwrite(&own, sizeof(own), 1, file) == 1 && !fclose(file));
    printf("qp 0x%06x rkey %u\n", qp[0]->qp_num, mr->rkey);
    tell("made");
}

static struct ibv_ah_attr path_to_peer(void)
{
    struct ibv_ah_attr path = {
        .is_global = 1,
        .port_num = 1,
        .grh = {.dgid = peer.gid, .sgid_index = (uint8_t)gid, .hop_limit = 64}};

    path.grh.dgid.raw[15] += (uint8_t)wrong_gid;
    return path;
}

static void to_rtr(const char *value)
{
    if (!qp[0])
        make_qps(value);
    await("made");
    FILE *file = fopen(file_of(peer_name, "card"), "r");

    CHECK(file && fread(&peer, sizeof(peer), 1, file) == 1 && !fclose(file));
    for (long i = 0; i < qps; i++)
        CHECK(!ibv_modify_qp(
            qp[i],
            &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR,
                                  .path_mtu = (enum ibv_mtu)mtu,
                                  .dest_qp_num = peer.numbers[i] ^ (uint32_t)wrong_qp,
                                  .rq_psn = FIRST_PSN + (uint32_t)wrong_psn,
                                  .max_dest_rd_atomic = 1,
                                  .min_rnr_timer = 26,
                                  .ah_attr = path_to_peer()},
            IBV_QP_STATE |
                (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
                (ud || uc ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
}

static void to_rts(const char *value)
{
    to_rtr(value);
    for (long i = 0; i < qps; i++)
        CHECK(!ibv_modify_qp(qp[i],
                             &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS,
                                                   .sq_psn = FIRST_PSN,
                                                   .timeout = (uint8_t)timeout,
                                                   .retry_cnt = (uint8_t)retry,
                                                   .rnr_retry = (uint8_t)rnr,
                                                   .max_rd_atomic = 1},
                             IBV_QP_STATE | IBV_QP_SQ_PSN |
                                 (ud || uc ? 0
                                           : IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                 IBV_QP_MAX_QP_RD_ATOMIC)));
}

static void set_state(const char *value)
{
    CHECK(!ibv_modify_qp(
        qp[0], &(struct ibv_qp_attr){.qp_state = strcmp(value, "SQD") ? IBV_QPS_ERR : IBV_QPS_SQD},
        IBV_QP_STATE));
}

static long count_of(const char *value)
{
    return *value ? strtol(value, NULL, 0) : 1;
}

static void post_receives(const char *value)
{
    struct ibv_sge sge = {(uintptr_t)buffer, sizeof(buffer), mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;

    for (long i = 0; i < qps * count_of(value); i++)
        CHECK(!(srq ? ibv_post_srq_recv(qp[0]->srq, &wr, &bad)
                    : ibv_post_recv(qp[i % qps], &wr, &bad)));
}

/* As many programs do, it does not look at what the post returns. */
static void post(const char *value, enum ibv_wr_opcode opcode, unsigned flags, uint32_t rkey)
{
    struct ibv_sge sge = {(uintptr_t)buffer, (uint32_t)size, mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags},
                       *bad;
    struct ibv_ah_attr path = path_to_peer();

    wr.wr.rdma.remote_addr = peer.address;
    wr.wr.rdma.rkey = rkey;
    if (opcode == IBV_WR_SEND_WITH_IMM)
        memcpy(&wr.imm_data, "IMMD", sizeof(wr.imm_data));
    if (ud) {
        wr.wr.ud.ah = ibv_create_ah(pd, &path);
        wr.wr.ud.remote_qpn = peer.numbers[0];
        wr.wr.ud.remote_qkey = (uint32_t)qkey;
    }
    for (long i = 0; i < qps * count_of(value); i++) {
        wr.wr_id = ++last_wr_id;
        ibv_post_send(qp[i % qps], &wr, &bad);
    }
}

static void post_sends(const char *value)
{
    post(value, IBV_WR_SEND, IBV_SEND_SIGNALED, 0);
}

static void post_secret(const char *value)
{
    for (size_t i = 0; i + 8 <= sizeof(buffer); i += 8)
        memcpy(buffer + i, "PAYLOAD", 8);
    post(value, IBV_WR_SEND_WITH_IMM, IBV_SEND_SIGNALED | IBV_SEND_INLINE, 0);
}

static void post_writes(const char *value)
{
    post(value, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, peer.rkey);
}

static void post_reads(const char *value)
{
    post(value, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, peer.rkey);
}

static void post_unsignalled(const char *value)
{
    if (!strcmp(value, "send"))
        post("", IBV_WR_SEND, 0, 0);
    else
        post(value, IBV_WR_RDMA_WRITE, 0, peer.rkey);
}

static void post_bad_write(const char *value)
{
    post(value, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, ~peer.rkey);
}

static struct ibv_cq *cq_named(const char *value)
{
    return strcmp(value, "send") ? recv_cq : send_cq;
}

static void arm(const char *value)
{
    CHECK(!ibv_req_notify_cq(cq_named(value), !strcmp(value, "solicited")));
}

static void take_completion(const char *value)
{
    struct ibv_wc wc;

    while (!ibv_poll_cq(cq_named(value), 1, &wc))
        usleep(10000);
    printf("%s\n", ibv_wc_status_str(wc.status));
}

static void get_event(const char *value)
{
    struct ibv_cq *cq;
    void *cookie;

    CHECK(!ibv_get_cq_event(cq_named(value)->channel, &cq, &cookie));
}

static void get_async_event(const char *value)
{
    struct ibv_async_event event;

    (void)value;
    CHECK(!ibv_get_async_event(context, &event));
}

static void destroy_qp(const char *value)
{
    if (!strcmp(value, "staged"))
        staged();
    CHECK(!ibv_destroy_qp(qp[0]));
}

static void destroy_cq(const char *value)
{
    destroy_qp("");
    staged();
    CHECK(!ibv_destroy_cq(cq_named(value)));
}

static void block(const char *value)
{
    staged();
    for (;;)
        get_event(value);
}

/* It pauses a little, since the tests share their CPUs. */
static void spin(const char *value)
{
    struct ibv_wc wc;

    staged();
    while (ibv_poll_cq(cq_named(value), 1, &wc) >= 0 &&
           (strcmp(value, "both") != 0 || ibv_poll_cq(send_cq, 1, &wc) >= 0))
        usleep((useconds_t)pause_ms * 1000);
    pause();
}

static void stream(const char *value)
{
    staged();
    for (struct ibv_wc wc;; usleep(1000)) {
        post_writes(value);
        while (!ibv_poll_cq(send_cq, 1, &wc))
            usleep(100);
    }
}

/* It posts again whenever the queue is full, and looks only for messages meanwhile. */
static void flood(const char *value)
{
    staged();
    for (struct ibv_wc wc; ibv_poll_cq(recv_cq, 1, &wc) >= 0; usleep(5000))
        post_writes(value);
}

static void sleep_on(const char *value)
{
    int fd = recv_cq && recv_cq->channel ? recv_cq->channel->fd : 0, epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    fd_set readable;

    staged();
    if (!strcmp(value, "epoll_once"))
        event.events |= EPOLLONESHOT;
    if (strstr(value, "epoll"))
        CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    for (;;) {
        FD_ZERO(&readable);
        FD_SET(fd, &readable);
        if (!strcmp(value, "poll"))
            poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000);
        else if (!strcmp(value, "select"))
            select(fd + 1, &readable, NULL, NULL, NULL);
        else if (strstr(value, "epoll"))
            epoll_wait(epoll, &event, 1, -1);
        else if (!strcmp(value, "delay"))
            sleep(LIFETIME_S);
        else
            pause();
    }
}

static void stop(const char *value)
{
    staged();
    raise(SIGSTOP);
    sleep_on(value);
}

static void *show_thread(void *unused)
{
    printf("thread %d\n", gettid());
    for (;;)
        pause();
    return unused;
}

static void start_thread(const char *value)
{
    pthread_t thread;

    (void)value;
    CHECK(!pthread_create(&thread, NULL, show_thread, NULL));
}

static pthread_t main_thread;

static void *sleep_alone(void *how)
{
    CHECK(!pthread_join(main_thread, NULL));
    sleep_on(how);
    return NULL;
}

static void end_main_thread(const char *value)
{
    pthread_t thread;

    main_thread = pthread_self();
    CHECK(!pthread_create(&thread, NULL, sleep_alone, (void *)value));
    pthread_exit(NULL);
}

static void connect_to_itself(const char *value)
{
    peer_name = name;
    to_rts(value);
}

static void fork_and_wait(const char *value)
{
    (void)value;
    while (fork())
        pause();
    alarm(LIFETIME_S);
}

static struct sockaddr *make_id(const char *address)
{
    static struct sockaddr_in where = {.sin_family = AF_INET};
    const char *port = strchr(address, ':');
    char host[32] = "";

    CHECK(port && port - address < (long)sizeof(host));
    memcpy(host, address, (size_t)(port - address));
    where.sin_port = htons((uint16_t)strtol(port + 1, NULL, 10));
    CHECK(inet_pton(AF_INET, host, &where.sin_addr) == 1);
    CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
    return (struct sockaddr *)&where;
}

static void get_cm_event(const char *value)
{
    struct rdma_cm_event *event;

    CHECK(!rdma_get_cm_event(id->channel, &event));
    if (strcmp(value, "unacked") != 0)
        rdma_ack_cm_event(event);
}

static void cm_listen(const char *value)
{
    struct sockaddr *address = make_id(value);

    CHECK(!rdma_bind_addr(id, address) && !rdma_listen(id, 4));
}

static void cm_resolve(const char *value)
{
    struct sockaddr *address = make_id(value);

    CHECK(!rdma_resolve_addr(id, NULL, address, 60000));
}

static void cm_connect(const char *value)
{
    cm_resolve(value);
    get_cm_event("");
    CHECK(!rdma_resolve_route(id, 60000));
    get_cm_event("");
    CHECK(!rdma_create_qp(
        id, NULL, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
    CHECK(!rdma_connect(id, NULL));
}

static void cm_accept(const char *value)
{
    struct rdma_cm_event *event;

    (void)value;
    CHECK(!rdma_get_cm_event(id->channel, &event));
    id = event->id;
    rdma_ack_cm_event(event);
    CHECK(!rdma_create_qp(
        id, NULL, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}));
    CHECK(!rdma_accept(id, NULL));
}

static void cm_send(const char *value)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;

    (void)value;
    CHECK(!ibv_post_send(id->qp, &wr, &bad));
}

static void cm_destroy(const char *value)
{
    (void)value;
    staged();
    CHECK(!rdma_destroy_id(id));
}

#define SETTING(variable)            \
    {                                \
#variable, NULL, &(variable) \
    }

static const struct step {
    const char *name;
    void (*run)(const char *value);
    long *setting;
} steps[] = {
    SETTING(qps),
    SETTING(depth),
    SETTING(cqe),
    SETTING(size),
    SETTING(gid),
    SETTING(mtu),
    SETTING(timeout),
    SETTING(retry),
    SETTING(rnr),
    SETTING(split),
    SETTING(srq),
    SETTING(channels),
    SETTING(ud),
    SETTING(uc),
    SETTING(qkey),
    SETTING(pause_ms),
    SETTING(wrong_qp),
    SETTING(wrong_psn),
    SETTING(wrong_gid),
    {"tell", tell, NULL},
    {"await", await, NULL},
    {"open", open_device, NULL},
    {"init", make_qps, NULL},
    {"rtr", to_rtr, NULL},
    {"rts", to_rts, NULL},
    {"state", set_state, NULL},
    {"recv", post_receives, NULL},
    {"send", post_sends, NULL},
    {"secret", post_secret, NULL},
    {"write", post_writes, NULL},
    {"read", post_reads, NULL},
    {"unsignalled", post_unsignalled, NULL},
    {"bad_write", post_bad_write, NULL},
    {"arm", arm, NULL},
    {"take", take_completion, NULL},
    {"event", get_event, NULL},
    {"async", get_async_event, NULL},
    {"destroy_qp", destroy_qp, NULL},
    {"destroy_cq", destroy_cq, NULL},
    {"block", block, NULL},
    {"spin", spin, NULL},
    {"stream", stream, NULL},
    {"flood", flood, NULL},
    {"sleep", sleep_on, NULL},
    {"end_main", end_main_thread, NULL},
    {"loop", connect_to_itself, NULL},
    {"accept", cm_accept, NULL},
    {"cm_send", cm_send, NULL},
    {"stop", stop, NULL},
    {"thread", start_thread, NULL},
    {"fork", fork_and_wait, NULL},
    {"listen", cm_listen, NULL},
    {"resolve", cm_resolve, NULL},
    {"connect", cm_connect, NULL},
    {"cm_event", get_cm_event, NULL},
    {"cm_destroy", cm_destroy, NULL},
};

int main(int argc, char **argv)
{
    CHECK(argc >= 3);
    setlinebuf(stdout);
    alarm(LIFETIME_S);
    name = argv[1];
    peer_name = argv[2];
    for (char **word = argv + 3; *word; word++) {
        char *value = *word;
        const char *key = strsep(&value, "=");
        const struct step *step = steps;

        while (strcmp(step->name, key) != 0)
            CHECK(++step < steps + sizeof(steps) / sizeof(*steps));
        if (step->run)
            step->run(value ?: "");
        else
            *step->setting = count_of(value ?: "");
    }
    return 0;
}
