/* Known work for `verbena trace`, on plain verbs: trace_work MODE [COUNT] [--wr] [--threads] */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "start.h"

#define PAYLOAD "not for the record"

static unsigned long count;

static void fill(struct end *end)
{
    for (size_t at = 0; at + sizeof(PAYLOAD) <= BUFFER_SIZE; at += sizeof(PAYLOAD))
        memcpy(end->buffer + at, PAYLOAD, sizeof(PAYLOAD));
}

static void exchange(struct pair *pair, enum ibv_wr_opcode opcode, size_t size, unsigned flags)
{
    post_receive(&pair->b, bytes(pair->b.mr, 0, BUFFER_SIZE));
    post(&pair->a, opcode, bytes(pair->a.mr, 0, size), IBV_SEND_SIGNALED | flags);
    next_success(&pair->a);
    next_success(&pair->b);
}

/* Sends of 1 to 10 bytes, 8 Writes of 1000 of which the last is signalled, and 3 Reads of 5000. */
static void mix(struct pair *pair)
{
    struct end *a = &pair->a;

    a->inline_size = 64;
    connect_pair(pair);
    for (size_t size = 1; size <= 10; size++)
        exchange(pair, IBV_WR_SEND, size, size % 2 ? IBV_SEND_INLINE : 0);
    for (int i = 1; i <= 8; i++)
        post(a, IBV_WR_RDMA_WRITE, bytes(a->mr, 0, 1000), i == 8 ? IBV_SEND_SIGNALED : 0);
    next_success(a);
    for (size_t i = 0; i < 3; i++)
        post(a, IBV_WR_RDMA_READ, bytes(a->mr, i * 5000, 5000), IBV_SEND_SIGNALED);
    for (int i = 0; i < 3; i++)
        next_success(a);
}

static void mixed(void)
{
    struct pair pair = {0};

    mix(&pair);
    close_pair(&pair);
}

static void killed(void)
{
    mix(&(struct pair){0});
    raise(SIGKILL);
}

static void datagrams(void)
{
    struct pair pair = {.a.type = IBV_QPT_UD, .b.type = IBV_QPT_UD};

    connect_pair(&pair);
    for (int i = 0; i < 5; i++)
        exchange(&pair, IBV_WR_SEND, 100, 0);
    close_pair(&pair);
}

static void wait_for_a_signal(void)
{
    puts("ready");
    sleep(PATIENCE_S);
}

static void holds(void)
{
    struct pair pair = {.a.inline_size = 64};

    connect_pair(&pair);
    fill(&pair.a);
    pair.a.posted = UINT64_C(0x6b72616d6c6c6168); /* "hallmark", for the next wr_id but one */
    pair.a.posted--;
    exchange(&pair, IBV_WR_SEND, 60, IBV_SEND_INLINE);
    exchange(&pair, IBV_WR_SEND, 4000, 0);
    wait_for_a_signal();
    close_pair(&pair);
}

/* 20 good Writes, one with a wrong rkey, and two that are flushed behind it. */
static void fail_once(void)
{
    struct pair pair = {0};
    struct end *a = &pair.a;
    struct ibv_sge sge;
    struct ibv_send_wr list[3];

    connect_pair(&pair);
    sge = bytes(a->mr, 0, 100);
    for (int i = 0; i < 20; i++) {
        post(a, IBV_WR_RDMA_WRITE, sge, IBV_SEND_SIGNALED);
        next_success(a);
    }
    a->rkey = 0xbad00;
    for (int i = 0; i < 3; i++) {
        list[i] = request(a, IBV_WR_RDMA_WRITE, &sge, IBV_SEND_SIGNALED);
        list[i].next = i < 2 ? &list[i + 1] : NULL;
    }
    check_verb(post_list(a, list), "posting");
    for (int i = 0; i < 3; i++)
        next_completion(a);
    if (!count)
        wait_for_a_signal();
    close_pair(&pair);
}

static void fails(void)
{
    for (unsigned long i = 0; i < count || !i; i++)
        fail_once();
}

static void flushes(void)
{
    struct pair pair = {0};

    connect_pair(&pair);
    exchange(&pair, IBV_WR_SEND, 8, 0);
    for (int i = 0; i < 5; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 0, 8));
    check_verb(
        ibv_modify_qp(pair.b.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE),
        "ibv_modify_qp");
    for (int i = 0; i < 5; i++)
        next_completion(&pair.b);
    close_pair(&pair);
}

static void send_bursts(struct pair *pair, unsigned long bursts)
{
    for (unsigned long i = 0; i < bursts; i++) {
        for (int j = 0; j < 10; j++)
            post_receive(&pair->b, bytes(pair->b.mr, 8 * (size_t)j, 8));
        for (int j = 0; j < 10; j++)
            post(&pair->a, IBV_WR_SEND, bytes(pair->a.mr, 0, 8), j == 9 ? IBV_SEND_SIGNALED : 0);
        for (int j = 0; j < 10; j++)
            next_success(&pair->b);
        next_success(&pair->a);
    }
}

/* COUNT Sends of 8 bytes, of which every tenth is signalled. */
static void streams(void)
{
    struct pair pair = {0};

    connect_pair(&pair);
    uint64_t began = util_now();

    send_bursts(&pair, count / 10);
    printf("%.1f ns a request\n", (double)(util_now() - began) / (2.0 * (double)count));
    close_pair(&pair);
}

/* The same, but it waits for SIGUSR1 after the first fifth and at the end. */
static void pauses(void)
{
    struct pair pair = {0};
    sigset_t go;

    sigemptyset(&go);
    sigaddset(&go, SIGUSR1);
    sigprocmask(SIG_BLOCK, &go, NULL);
    connect_pair(&pair);
    for (unsigned long part = 1; part <= 4; part += 3) {
        send_bursts(&pair, count / 50 * part);
        printf("pid %d after part %lu\n", getpid(), part);
        sigtimedwait(&go, NULL, &(struct timespec){PATIENCE_S, 0});
    }
    close_pair(&pair);
}

/* COUNT connections, one after another, each with one Send of 100 bytes. */
static void connects(void)
{
    for (unsigned long i = 0; i < count; i++) {
        struct pair pair = {0};

        connect_pair(&pair);
        exchange(&pair, IBV_WR_SEND, 100, 0);
        close_pair(&pair);
    }
}

/* The mixed work, and then the same in a child and after exec. */
static void forks(void)
{
    mix(&(struct pair){0});
    pid_t child = fork();

    if (child && waitpid(child, NULL, 0) == child)
        execl("/proc/self/exe", "trace_work", "mixed", NULL);
    mixed();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*function)(void);
    } modes[] = {{"mixed", mixed},     {"killed", killed}, {"datagrams", datagrams},
                 {"holds", holds},     {"fails", fails},   {"flushes", flushes},
                 {"streams", streams}, {"pauses", pauses}, {"connects", connects},
                 {"forks", forks}};
    bool counted = argc > 2 && argv[2][0] != '-';

    count = counted ? strtoul(argv[2], NULL, 10) : 0;
    for (size_t i = 0; argc > 1 && i < sizeof(modes) / sizeof(*modes); i++)
        if (!strcmp(argv[1], modes[i].name))
            return start(modes[i].function, argv + 2 + counted);
    errx(2, "no such mode");
}
