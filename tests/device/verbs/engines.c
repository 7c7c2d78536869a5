/*
 * usage: verbs_engines CASE NUMBER [END]
 *
 * What must hold although QPs lie in lanes, and move between engines.
 */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

enum {
    ENDS = 2,
    COUNT = 4000, /* several times what a ring or a socket holds */
    LENGTH = 1000,
    SLOT = LENGTH + RIG_GRH,
    FEW_FILES = 200,
};

static unsigned number, chosen_end;
static pid_t child;
static int control;
static struct end *ends[ENDS];

/* QP numbers */

static struct ibv_qp *new_qp(struct ibv_cq *cq)
{
    return MADE(ibv_create_qp(
        rig.pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC}));
}

/* QPs come and go on one CQ, beside NUMBER that stay, on that CQ and on 100 others. */
static void numbers_rest(void)
{
    static uint32_t last_round[1 << 16];
    struct ibv_cq *cqs[101];

    rig_open(NULL);
    for (size_t i = 0; i < UTIL_COUNT(cqs); i++)
        cqs[i] = rig_cq(1, NULL);
    for (unsigned i = 0; i < number; i++)
        last_round[(uint16_t)new_qp(cqs[i % UTIL_COUNT(cqs)])->qp_num] = UINT32_MAX;
    for (uint32_t round = 1; round < 100000; round++) {
        struct ibv_qp *qp = new_qp(cqs[0]);
        uint32_t *last = &last_round[(uint16_t)qp->qp_num];

        CHECK(!*last || (*last < round && round - *last > (65000 - number) / 2));
        *last = round;
        OK(ibv_destroy_qp(qp));
    }
}

/* Two processes, with two connections */

/* Returns true in the child. */
static bool split(void)
{
    int pair[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    child = fork();
    CHECK(child >= 0);
    alarm(2 * RIG_PATIENCE / UTIL_SECOND);
    control = pair[!child];
    close(pair[!!child]);
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){FEW_FILES, FEW_FILES}));
    rig_open(NULL);
    for (size_t i = 0; i < ENDS; i++) {
        ends[i] = rig_end(SETUP(.type = number, .depth = 2 * COUNT, .size = 2UL * COUNT * SLOT));
        rig_connect_over(control, ends[i]);
        for (uint64_t id = 0; id < 2UL * COUNT && !child; id++)
            RECEIVE(ends[i], .id = id, .local = id * SLOT, .length = SLOT);
    }
    rig_meet(control);
    return !child;
}

static void finish(void)
{
    int status;

    rig_meet(control);
    if (!child)
        return;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void send_on(struct end *end, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++) {
        rig_fill(end->data, LENGTH, id);
        POST(end, SEND, .id = id, .length = LENGTH);
        SENT(end, id, SUCCESS);
    }
}

static void expect_on(struct end *end, uint64_t first, uint64_t count)
{
    uint8_t wanted[LENGTH];

    for (uint64_t id = first; id < first + count; id++) {
        RECEIVED(end, id, SUCCESS);
        rig_fill(wanted, LENGTH, id);
        SAME(end->data + id * SLOT + (number == IBV_QPT_UD ? RIG_GRH : 0), wanted, LENGTH);
    }
}

static void transfer(uint64_t first, uint64_t count)
{
    for (size_t i = 0; i < ENDS; i++)
        (child ? send_on : expect_on)(ends[i], first, count);
}

static void stop_child(void)
{
    int status;

    if (!child) {
        raise(SIGSTOP);
        return;
    }
    EQUAL(waitpid(child, &status, WUNTRACED), child);
    CHECK(WIFSTOPPED(status));
}

static void use_up_descriptors(void)
{
    while (dup(control) >= 0)
        continue;
    EQUAL(errno, EMFILE);
}

/* Giving each connection an engine */

static atomic_bool spread_out;

static void *poll_alone(void *argument)
{
    const struct end *end = argument;

    while (!spread_out)
        EMPTY(end->send_cq);
    return NULL;
}

static void spread_while(void (*meanwhile)(void))
{
    pthread_t threads[ENDS];
    uint64_t deadline = util_now() + RIG_PATIENCE;

    for (size_t i = 0; i < ENDS; i++)
        OK(pthread_create(&threads[i], NULL, poll_alone, ends[i]));
    while (rig_count_engines() < 2) {
        CHECK(util_now() < deadline);
        meanwhile();
    }
    spread_out = true;
    for (size_t i = 0; i < ENDS; i++)
        OK(pthread_join(threads[i], NULL));
}

static void pause_briefly(void)
{
    usleep(1000);
}

static void spread(void)
{
    spread_while(pause_briefly);
}

static void visit_all(void)
{
    for (size_t i = 0; i < ENDS; i++)
        EMPTY(ends[i]->send_cq);
}

/* A third thread uses both workers' queues, as an acceptor does that posts the first receives. */
static void visited_workers(void)
{
    rig_open(NULL);
    for (size_t i = 0; i < ENDS; i++)
        ends[i] = rig_end(SETUP());
    spread_while(visit_all);
}

/* What waits for a stopped receiver stays ahead of what its QP sends from another engine. */
static void move_with_backlog(void (*gather)(void))
{
    bool receiver = split();

    if (!receiver)
        spread();
    stop_child();
    if (receiver) {
        expect_on(ends[chosen_end], 0, 2UL * COUNT);
    } else {
        send_on(ends[chosen_end], 0, COUNT);
        gather();
        send_on(ends[chosen_end], COUNT, COUNT);
        OK(kill(child, SIGCONT));
    }
    finish();
}

static void allocate_window(void)
{
    KEEP(ibv_alloc_mw(rig.pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
}

static void straddle(void)
{
    rig_end(SETUP(.send_cq = ends[0]->send_cq, .recv_cq = ends[1]->recv_cq));
}

static void backlog_meets_window(void)
{
    move_with_backlog(allocate_window);
}

static void backlog_meets_straddling_qp(void)
{
    move_with_backlog(straddle);
}

/* One side has a ring and no descriptor for another, when the receiver gets a second engine. */
static void ring_without_descriptors(bool in_receiver)
{
    bool receiver = split();

    transfer(0, 1);
    if (receiver)
        spread();
    if (receiver == in_receiver)
        use_up_descriptors();
    /* The receiver's device alone takes these, and its connections keep their engines. */
    for (uint64_t id = 1; id < 20; id++) {
        rig_meet(control);
        if (!receiver)
            transfer(id, 1);
        usleep(1000);
    }
    stop_child();
    if (receiver) {
        transfer(1, 2UL * COUNT - 1);
    } else {
        transfer(20, 2UL * COUNT - 20);
        OK(kill(child, SIGCONT));
    }
    finish();
}

static void sender_without_descriptors(void)
{
    ring_without_descriptors(false);
}

static void receiver_without_descriptors(void)
{
    ring_without_descriptors(true);
}

/* On the wire: the receiver's second engine cannot have its socket. */
static void socket_without_descriptor(void)
{
    enum {
        WINDOW = 20
    };
    bool receiver = split();

    if (receiver) {
        spread();
        use_up_descriptors();
    }
    for (uint64_t id = 0; id < COUNT; id += WINDOW) {
        rig_meet(control);
        transfer(id, WINDOW);
    }
    finish();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"numbers_rest", numbers_rest},
                 {"visited_workers", visited_workers},
                 {"backlog_meets_window", backlog_meets_window},
                 {"backlog_meets_straddling_qp", backlog_meets_straddling_qp},
                 {"sender_without_descriptors", sender_without_descriptors},
                 {"receiver_without_descriptors", receiver_without_descriptors},
                 {"socket_without_descriptor", socket_without_descriptor}};

    number = argc > 2 ? (unsigned)strtoul(argv[2], NULL, 0) : 0;
    chosen_end = argc > 3 ? (unsigned)strtoul(argv[3], NULL, 0) % ENDS : 0;
    for (size_t i = 0; argc > 1 && i < UTIL_COUNT(cases); i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    fprintf(stderr, "usage: %s CASE NUMBER [END]\n", argv[0]);
    return 2;
}
