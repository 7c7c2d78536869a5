/* usage: watch_on_adapter CASE [NUMBER...]: programs on the mock adapter, for a preloaded layer. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/base.h"
#include "common/util/clock.h"
#include "setup.h"
#include "vendor.h"

static long resident_pages(void)
{
    FILE *file = fopen("/proc/self/statm", "r");
    char line[128];

    CHECK(file && fgets(line, sizeof(line), file));
    fclose(file);
    return strtol(strchr(line, ' '), NULL, 10);
}

static void write_often(struct ibv_qp *qp, long count, long signal_each, bool batches)
{
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);
    struct ibv_sge sge = {.length = LENGTH};
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE}, *bad;
    struct ibv_wc wc;

    for (long i = 0, next = signal_each; i < count; i++) {
        bool signalled = i + 1 == next;

        ex->wr_id = wr.wr_id = (uint64_t)i;
        ex->wr_flags = wr.send_flags = signalled ? IBV_SEND_SIGNALED : 0;
        if (batches) {
            ibv_wr_start(ex);
            ibv_wr_rdma_write(ex, 0, 0);
            ibv_wr_set_sge(ex, 0, 0, LENGTH);
        }
        CHECK(!(batches ? ibv_wr_complete(ex) : ibv_post_send(qp, &wr, &bad)));
        if (signalled) {
            CHECK(ibv_poll_cq(qp->send_cq, 1, &wc) == 1);
            next += signal_each;
        }
    }
}

/* Prints the CPU time of a request in ns: COUNT SIGNAL_EACH BATCHES. */
static void cost(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);
    long count = strtol(words[0], NULL, 10);
    uint64_t start = util_clock(CLOCK_THREAD_CPUTIME_ID);

    write_often(qp, count, strtol(words[1], NULL, 10), *words[2] == '1');
    printf("%.1f\n", (double)(util_clock(CLOCK_THREAD_CPUTIME_ID) - start) / (double)count);
}

static void churn(struct ibv_cq *cq, long rounds)
{
    for (long i = 0; i < rounds; i++) {
        struct ibv_qp *qp = make_qp(cq, NULL);

        write_often(qp, 1000, 8, i & 1);
        ibv_destroy_qp(qp);
    }
}

/* Prints by how many KiB the process grows over ten million requests on ten thousand QPs. */
static void growth(char **words)
{
    struct ibv_cq *cq = make_cq();

    churn(cq, 100);
    long before = resident_pages();

    churn(cq, 10000);
    printf("%ld\n", (resident_pages() - before) * getpagesize() / 1024);
}

enum {
    EACH = 50000
};

static struct ibv_qp *shared;
static atomic_int in_flight;

static void *post_and_poll(void *unused)
{
    struct ibv_wc wc[3];

    for (int i = 0; i < EACH || in_flight;) {
        if (i < EACH && in_flight < DEPTH / 2) {
            in_flight++;
            CHECK(!(i++ & 1 ? post_writes(shared, "1 2s")
                            : ibv_wr_complete(build_writes(shared, "1 2s"))));
        } else {
            int got = ibv_poll_cq(shared->send_cq, 3, wc);

            in_flight -= got;
            if (!got)
                sched_yield();
        }
    }
    return NULL;
}

/* Three threads post to one QP and poll its CQ, while other QPs of that CQ come and go. */
static void threads(char **words)
{
    pthread_t others[3];

    shared = make_qp(make_cq(), NULL);
    for (size_t i = 0; i < UTIL_COUNT(others); i++)
        CHECK(!pthread_create(&others[i], NULL, post_and_poll, NULL));
    for (int i = 0; i < 2000; i++)
        ibv_destroy_qp(make_qp(shared->send_cq, NULL));
    for (size_t i = 0; i < UTIL_COUNT(others); i++)
        pthread_join(others[i], NULL);
}

static void stay(void)
{
    printf("ready %d\n", getpid());
    fflush(stdout);
    sleep(600);
}

static void threads_and_stay(char **words)
{
    threads(words);
    stay();
}

static void exposes_its_qp(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);

    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp.in = qp}, MLX5DV_OBJ_QP);
    stay();
}

static void makes_a_devx_qp(char **words)
{
    mlx5dv_devx_obj_create(context, "\x05\x00", 2, (char[16]){0}, 16);
    stay();
}

static void post_send(struct ibv_qp *qp, uint64_t id, unsigned flags, struct ibv_ah *ah)
{
    struct ibv_sge sge = {.length = LENGTH};
    struct ibv_send_wr wr = {.wr_id = id,
                             .sg_list = &sge,
                             .num_sge = 1,
                             .opcode = IBV_WR_SEND,
                             .send_flags = flags,
                             .wr.ud.ah = ah},
                       *bad;

    CHECK(!ibv_post_send(qp, &wr, &bad));
}

/* A Send that is turned away, as libfabric expects of EFA, and then a Write and a Read. */
static void uses_srd(char **words)
{
    struct ibv_cq *cq = make_cq();
    struct ibv_qp_init_attr_ex attr = {.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {DEPTH, DEPTH, 1, 1},
                                       .qp_type = IBV_QPT_DRIVER,
                                       .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
    struct ibv_qp *qp = efadv_create_qp_ex(context, &attr, NULL, 0);
    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);
    struct ibv_ah *ah = ibv_create_ah(
        pd, &(struct ibv_ah_attr){.is_global = 1, .grh.dgid.raw = {0xfe, 0x80, [15] = 9}});

    ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE);
    adapter.completes = false;
    post_send(qp, 1, IBV_SEND_SIGNALED, ah);
    adapter_complete(
        cq, NULL,
        (struct ibv_wc){.wr_id = 1, .status = IBV_WC_RNR_RETRY_EXC_ERR, .qp_num = qp->qp_num});
    adapter.completes = true;
    ibv_wr_start(ex);
    ex->wr_flags = IBV_SEND_SIGNALED;
    for (uint32_t i = 1; i <= 2; i++) {
        (i == 1 ? ibv_wr_rdma_write : ibv_wr_rdma_read)(ex, 0, 0);
        ibv_wr_set_sge(ex, 0, 0, i * 100);
        ibv_wr_set_ud_addr(ex, ah, 1, 1);
    }
    CHECK(!ibv_wr_complete(ex) && drain(cq) == 3);
    stay();
}

static void poll_and_stay(struct ibv_cq *cq)
{
    printf("ready %d\n", getpid());
    fflush(stdout);
    for (int i = 0; i < 30000; i++) {
        drain(cq);
        usleep(20000);
    }
}

/* A Send to another host that never completes: TIMEOUT, with retry_cnt 0 and rnr_retry 7. */
static void sends_far(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTS, .timeout = (uint8_t)strtol(words[0], NULL, 10), .rnr_retry = 7};

    ibv_modify_qp(qp, &attr, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
    adapter.completes = false;
    post_send(qp, 1, IBV_SEND_SIGNALED, NULL);
    poll_and_stay(qp->send_cq);
}

static void connect_to_itself(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTS,
        .port_num = 1,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.is_global = 1, .grh.dgid.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1}},
    };

    move(qp, IBV_QPS_RESET);
    ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_AV | IBV_QP_DEST_QPN);
}

/* It had receives before its reset, and has none afterwards. */
static void reuses_its_qp(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);

    post_receives(qp, NULL, "1 2");
    connect_to_itself(qp);
    adapter.completes = false;
    post_send(qp, 3, IBV_SEND_SIGNALED, NULL);
    poll_and_stay(qp->send_cq);
}

/* As UCX does, it moves the QP on by the adapter's own commands. */
static void connects_unseen(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);

    move(qp, IBV_QPS_INIT);
    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp.in = qp}, MLX5DV_OBJ_QP);
    poll_and_stay(qp->send_cq);
}

static void fails_with_equal_ids(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);

    adapter.completes = false;
    post_writes(qp, words[0]);
    FAILED(qp, 0, REM_ACCESS_ERR);
    drain(qp->send_cq);
}

/* The child posts twice on a QP of its own with the CQ that it inherited, and once on the parent's.
 */
static void forks(char **words)
{
    struct ibv_qp *qp = make_qp(make_cq(), NULL);

    write_often(qp, 5, 1, false);
    if (!fork()) {
        CHECK(!close_range(3, ~0U, 0));
        write_often(qp, 1, 1, true);
        write_often(make_qp(qp->send_cq, NULL), 2, 1, true);
        ibv_destroy_qp(qp);
    }
    stay();
}

static void *outlive_main(void *main_thread)
{
    pthread_join(*(pthread_t *)main_thread, NULL);
    puts("last");
    return NULL;
}

static void main_ends_first(char **words)
{
    static pthread_t self, other;

    self = pthread_self();
    CHECK(!pthread_create(&other, NULL, outlive_main, &self));
    pthread_exit(NULL);
}

int main(int argc, char **argv)
{
#define CASE(name)  \
    {               \
#name, name \
    }
    static const struct {
        const char *name;
        void (*run)(char **words);
    } cases[] = {CASE(cost),
                 CASE(growth),
                 CASE(threads),
                 CASE(threads_and_stay),
                 CASE(exposes_its_qp),
                 CASE(makes_a_devx_qp),
                 CASE(forks),
                 CASE(main_ends_first),
                 CASE(uses_srd),
                 CASE(sends_far),
                 CASE(reuses_its_qp),
                 CASE(connects_unseen),
                 CASE(fails_with_equal_ids)};

    open_adapter();
    adapter.completes = true;
    for (size_t i = 0; argc > 1 && i < UTIL_COUNT(cases); i++) {
        if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run(argv + 2);
            return 0;
        }
    }
    return 2;
}
