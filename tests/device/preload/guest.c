/* usage: preload_guest CASE. Does what programs do to a library that lives in their process. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/verbs/rig/rig.h"

enum {
    LENGTH = 20000,
    FORKS = 20,
};

static void exchange(void)
{
    struct pair pair = PAIR();

    rig_exchange(pair.a, pair.b, LENGTH);
}

static void reap(pid_t child)
{
    int status;

    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static atomic_bool stop;

static void *keep_exchanging(void *argument)
{
    struct pair *pair = argument;

    for (uint64_t end = util_now() + RIG_PATIENCE; !stop && util_now() < end;)
        rig_exchange(pair->a, pair->b, LENGTH);
    return NULL;
}

/* Runs `child` in one fork after another, while a thread keeps a connection busy. */
static void fork_in_traffic(void (*child)(void))
{
    struct pair pair = PAIR();
    pthread_t thread;

    OK(pthread_create(&thread, NULL, keep_exchanging, &pair));
    for (int i = 0; i < FORKS; i++) {
        pid_t pid = fork();

        if (!pid) {
            child();
            i % 2 ? exit(0) : _exit(0);
        }
        reap(pid);
    }
    stop = true;
    OK(pthread_join(thread, NULL));
    rig_exchange(pair.a, pair.b, LENGTH);
}

static struct end *kept;

static void read_memory(void)
{
    static uint8_t wanted[LENGTH];

    rig_fill(wanted, LENGTH, 5);
    SAME(kept->data, wanted, LENGTH);
}

static void fork_reads_memory(void)
{
    kept = rig_end(SETUP());
    rig_fill(kept->data, LENGTH, 5);
    fork_in_traffic(read_memory);
}

static void open_again(void)
{
    rig_open(NULL);
    exchange();
}

static void fork_starts_afresh(void)
{
    fork_in_traffic(open_again);
}

static void fork_uses_the_context(void)
{
    fork_in_traffic(exchange);
}

static void close_everything(void)
{
    for (int fd = 3; fd < 1024; fd++)
        close(fd);

    /* The program's own files now have the numbers that Verbena's had. */
    int own[32];
    for (size_t i = 0; i < UTIL_COUNT(own); i++)
        own[i] = memfd_create("own", 0);
    open_again();
    REFUSED(ibv_create_cq(rig.context, -1, NULL, NULL, 0), EINVAL);
    for (size_t i = 0; i < UTIL_COUNT(own); i++) {
        char target[64] = "", link[32];

        snprintf(link, sizeof(link), "/proc/self/fd/%d", own[i]);
        CHECK(readlink(link, target, sizeof(target) - 1) > 0 && strstr(target, "memfd:own"));
        EQUAL(lseek(own[i], 0, SEEK_END), 0);
    }
}

static void fork_closes_every_descriptor(void)
{
    fork_in_traffic(close_everything);
}

static void children_inherit_nothing(void)
{
    struct pair pair = PAIR();

    rig_exchange(pair.a, pair.b, LENGTH);
    /* The standard three, and the one with which ls lists them. */
    EQUAL(system("test $(ls /proc/self/fd | wc -l) = 4"), 0);
    pid_t pid = vfork();
    if (!pid)
        _exit(0);
    reap(pid);
    rig_exchange(pair.a, pair.b, LENGTH);
}

static sigjmp_buf recovery;
static volatile sig_atomic_t faults;
static int *volatile nowhere;

static void recover(int number)
{
    faults += number == SIGSEGV;
    siglongjmp(recovery, 1);
}

static void lose_a_region(void)
{
    struct pair pair = PAIR();
    uint8_t *page = rig_pages(4096);
    struct ibv_mr *mr = rig_mr(rig.pd, page, 4096, RIG_ACCESS);

    OK(mprotect(page, 4096, PROT_NONE));
    POST(pair.a, RDMA_WRITE, .length = 64, .address = (uintptr_t)page, .rkey = mr->rkey);
    CHECK(rig_next(pair.a->send_cq).status != IBV_WC_SUCCESS);
}

/* The program's handler gets the program's fault, and not the device's. */
static void check_handler(void)
{
    struct sigaction seen;

    lose_a_region();
    EQUAL(faults, 0);
    if (!sigsetjmp(recovery, 1))
        *nowhere = 1;
    EQUAL(faults, 1);
    OK(sigaction(SIGSEGV, NULL, &seen));
    CHECK(seen.sa_handler == recover);
    exchange();
}

static void handler_set_before(void)
{
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover}, NULL));
    check_handler();
}

static void handler_set_after(void)
{
    exchange();
    OK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover}, NULL));
    check_handler();
}

static void handler_set_by_signal(void)
{
    exchange();
    CHECK(signal(SIGSEGV, recover) == SIG_DFL);
    check_handler();
}

static void crash(void)
{
    exchange();
    *nowhere = 1;
}

/* A signal that the program blocks must stay pending, and not end the process in our thread. */
static void blocked_signals_wait(void)
{
    sigset_t set;
    int number;

    exchange();
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    OK(sigprocmask(SIG_BLOCK, &set, NULL));
    OK(kill(getpid(), SIGTERM));
    exchange();
    OK(sigwait(&set, &number));
}

static void expect_port(enum ibv_event_type type)
{
    struct ibv_async_event event;

    CHECK(rig_readable(rig.context->async_fd, RIG_PATIENCE));
    OK(ibv_get_async_event(rig.context, &event));
    EQUAL(event.event_type, type);
    EQUAL(event.element.port_num, 1);
    ibv_ack_async_event(&event);
}

static void outage(void)
{
    expect_port(IBV_EVENT_PORT_ERR);
    expect_port(IBV_EVENT_PORT_ACTIVE);
    exchange();
}

static void third_registration_fails(void)
{
    uint8_t *page = rig_pages(4096);

    KEEP(ibv_reg_mr(rig.pd, page, 4096, 0), ibv_dereg_mr);
    KEEP(ibv_reg_mr_iova(rig.pd, page, 4096, 0, 0), ibv_dereg_mr);
    REFUSED(ibv_reg_mr(rig.pd, page, 4096, 0), ENOMEM);
    exchange();
}

static int post_batch(struct end *end, uint64_t id)
{
    ibv_wr_start(end->ex);
    end->ex->wr_id = id;
    end->ex->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(end->ex, end->peer.rkey, end->peer.address);
    ibv_wr_set_sge(end->ex, end->mr->lkey, (uintptr_t)end->data, 8);
    return ibv_wr_complete(end->ex);
}

/* A call that is made to fail posts nothing. */
static void second_and_third_posts_fail(void)
{
    struct end *a = PAIR(.send_ops = IBV_QP_EX_WITH_RDMA_WRITE).a;

    POST(a, RDMA_WRITE, .id = 1, .length = 8);
    EQUAL(TRY_POST(a, RDMA_WRITE, .id = 2, .length = 8), ENOMEM);
    EQUAL(post_batch(a, 3), ENOMEM);
    OK(post_batch(a, 4));
    SENT(a, 1, SUCCESS);
    SENT(a, 4, SUCCESS);
}

static void old_structures_are_not_overrun(void)
{
    uint8_t bytes[sizeof(struct ibv_port_attr) + 16];
    struct ibv_port_attr *port = (struct ibv_port_attr *)memset(bytes, 0xa5, sizeof(bytes));

    OK((ibv_query_port)(rig.context, 1, (struct _compat_ibv_port_attr *)port));
    EQUAL(port->link_layer, IBV_LINK_LAYER_ETHERNET);
    EQUAL(port->port_cap_flags2, 0xa5a5);
    OK(verbs_get_ctx(rig.context)->query_port(rig.context, 1, port, sizeof(bytes)));
    ZERO(bytes + sizeof(*port), 16);
}

#define CASE(name)  \
    {               \
#name, name \
    }

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(exchange),
    CASE(fork_reads_memory),
    CASE(fork_starts_afresh),
    CASE(fork_uses_the_context),
    CASE(fork_closes_every_descriptor),
    CASE(children_inherit_nothing),
    CASE(handler_set_before),
    CASE(handler_set_after),
    CASE(handler_set_by_signal),
    CASE(lose_a_region),
    CASE(crash),
    CASE(blocked_signals_wait),
    CASE(outage),
    CASE(third_registration_fails),
    CASE(second_and_third_posts_fail),
    CASE(old_structures_are_not_overrun),
};

int main(int argc, char **argv)
{
    for (size_t i = 0; argc == 2 && i < UTIL_COUNT(cases); i++)
        if (!strcmp(argv[1], cases[i].name)) {
            rig_open(NULL);
            cases[i].run();
            rig_close();
            puts("passed");
            return 0;
        }
    return 2;
}
