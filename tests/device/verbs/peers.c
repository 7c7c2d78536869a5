/*
 * usage: verbs_peers CASE [NUMBER]
 *
 * Processes of one host that are stopped, starved, dead or at a resource limit.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

#define MIB ((size_t)1 << 20)
#define LIFE_SECONDS 240
/* Several times what any QP here allows for all its tries. It can only hide a fault. */
#define STOP_MICROSECONDS 400000

static pid_t child;
static int control;
static unsigned number;

/* Returns true in the child. Each side then has the device open and `control` to the other. */
static bool split(void)
{
    int ends[2];

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    child = fork();
    CHECK(child >= 0);
    alarm(LIFE_SECONDS);
    control = ends[!child];
    close(ends[!!child]);
    rig_open(NULL);
    return !child;
}

static void expect_exit(pid_t process)
{
    int status;

    CHECK(waitpid(process, &status, 0) > 0);
    EQUAL(status, 0);
}

static void finish(void)
{
    rig_meet(control);
    if (child)
        expect_exit(child);
}

static void await_stop(void)
{
    int status;

    EQUAL(waitpid(child, &status, WUNTRACED), child);
    CHECK(WIFSTOPPED(status));
}

static void resume_later(void)
{
    usleep(STOP_MICROSECONDS);
    OK(kill(child, SIGCONT));
}

static struct end *connected(struct setup setup)
{
    struct end *end = rig_end(setup);

    rig_connect_over(control, end);
    rig_meet(control);
    return end;
}

static void expect_seeded(const void *data, size_t length, uint64_t seed)
{
    uint8_t *wanted = MADE(malloc(length));

    rig_fill(wanted, length, seed);
    SAME(data, wanted, length);
    free(wanted);
}

/* More than a link holds, with no retry to spare: before the first packet, and again later. */
static void stopped_responder(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.size = 8 * MIB + 8, .timeout = 12, .retries = 0));

    for (uint64_t round = 0; round < 2; round++) {
        if (responder) {
            RECEIVE(end, .id = round);
            raise(SIGSTOP);
            RECEIVED(end, round, SUCCESS);
            expect_seeded(end->data, 8 * MIB, round);
            continue;
        }
        await_stop();
        rig_fill(end->data, 8 * MIB, round);
        POST(end, RDMA_READ, .id = 1, .local = 8 * MIB, .remote = 8 * MIB, .length = 8);
        POST(end, RDMA_WRITE, .id = 2, .length = 8 * MIB);
        POST(end, SEND, .id = 3);
        resume_later();
        for (uint64_t id = 1; id <= 3; id++)
            SENT(end, id, SUCCESS);
    }
    finish();
}

/* The device has read the request, and may be keeping its ACK for the answer. */
static void breakpoint(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.timeout = 12, .retries = 0));

    RECEIVE(end, .id = 1);
    rig_meet(control);
    for (int round = 0; round < 50; round++) {
        if (responder) {
            RECEIVED(end, 1, SUCCESS);
            if (round == 49)
                raise(SIGSTOP);
            RECEIVE(end, .id = 1);
        }
        POST(end, SEND, .id = 2);
        if (!responder && round == 49) {
            await_stop();
            resume_later();
        }
        SENT(end, 2, SUCCESS);
        if (!responder) {
            RECEIVED(end, 1, SUCCESS);
            RECEIVE(end, .id = 1);
        }
    }
    finish();
}

static void stopped_requester(void)
{
    bool requester = split();
    struct end *end = connected(SETUP(.size = 8 * MIB, .timeout = 12, .retries = 0));

    if (requester) {
        POST(end, RDMA_READ, .id = 1, .length = 8 * MIB);
        raise(SIGSTOP);
        SENT(end, 1, SUCCESS);
    } else {
        await_stop();
        resume_later();
    }
    finish();
}

static void killed_while_stopped(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.timeout = 12, .retries = 1));

    if (responder)
        raise(SIGSTOP);
    await_stop();
    POST(end, RDMA_WRITE, .id = 1, .length = 8);
    usleep(STOP_MICROSECONDS);
    EMPTY(end->send_cq);
    OK(kill(child, SIGKILL));
    SENT(end, 1, RETRY_EXC_ERR);
}

/* A child that is made without fork's handlers keeps all the dead process's sockets open. */
static void killed_with_helper(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.timeout = 12, .retries = 1));

    if (responder) {
        if (!syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0))
            _exit(read(control, &(char){0}, 1) != 0);
        raise(SIGKILL);
    }
    EQUAL(waitpid(child, NULL, 0), child);
    POST(end, RDMA_WRITE, .id = 1, .length = 8);
    SENT(end, 1, RETRY_EXC_ERR);
}

static void shrink_barrier_socket(void)
{
    unsigned found = 0;

    for (int fd = 0; fd < 100; fd++) {
        struct sockaddr_un name = {0};

        if (!getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof(name) - 1}) &&
            strstr(name.sun_path + 1, "-barrier"))
            found += !setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){0}, sizeof(int));
    }
    EQUAL(found, 1);
}

/* With the smallest buffer, one stopped peer does what some fifty do with the usual one. */
static void beside_stopped(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.timeout = 12, .retries = 1));

    if (responder) {
        raise(SIGSTOP);
    } else {
        struct pair p = PAIR(.timeout = 12, .retries = 1);

        shrink_barrier_socket();
        await_stop();
        POST(end, RDMA_WRITE, .id = 1, .length = 8);
        usleep(2 * STOP_MICROSECONDS);
        OK(rig_move(p.b, IBV_QPS_ERR));
        POST(p.a, RDMA_WRITE, .id = 2, .length = 8);
        SENT(p.a, 2, RETRY_EXC_ERR);
        OK(kill(child, SIGCONT));
        SENT(end, 1, SUCCESS);
    }
    finish();
}

static void qp_gone(void)
{
    bool responder = split();
    struct end *end = connected(SETUP(.timeout = 12, .retries = 1));

    if (responder) {
        rig_end(SETUP());
        rig_release(end->qp);
        raise(SIGSTOP);
    } else {
        await_stop();
        POST(end, RDMA_WRITE, .id = 1, .length = 8);
        resume_later();
        SENT(end, 1, RETRY_EXC_ERR);
    }
    finish();
}

/* Several times what a ring holds. Each send completes while the receiver is stopped. */
static void stopped_unreliable(void)
{
    enum {
        COUNT = 4000,
        LENGTH = 1000,
        SLOT = LENGTH + RIG_GRH
    };
    bool receiver = split();
    struct end *end =
        connected(SETUP(.type = number, .depth = COUNT, .size = (size_t)COUNT * SLOT));

    if (receiver) {
        for (uint64_t id = 0; id < COUNT; id++)
            RECEIVE(end, .id = id, .local = id * SLOT, .length = SLOT);
        raise(SIGSTOP);
        for (uint64_t id = 0; id < COUNT; id++) {
            RECEIVED(end, id, SUCCESS);
            expect_seeded(end->data + id * SLOT + (number == IBV_QPT_UD ? RIG_GRH : 0), LENGTH, id);
        }
    } else {
        await_stop();
        for (uint64_t id = 0; id < COUNT; id++) {
            rig_fill(end->data, LENGTH, id);
            POST(end, SEND, .id = id, .length = LENGTH);
            SENT(end, id, SUCCESS);
        }
        OK(kill(child, SIGCONT));
    }
    finish();
}

/* The same, but the sender is killed before the receiver reads any. */
static void ended_unreliable(void)
{
    enum {
        COUNT = 4000,
        LENGTH = 1000,
        SLOT = LENGTH + RIG_GRH
    };
    pid_t sender;
    int ends[2], status;

    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    child = fork();
    sender = child ? fork() : -1;
    alarm(LIFE_SECONDS);
    if (child && sender) {
        EQUAL(waitpid(sender, &status, 0), sender);
        OK(kill(child, SIGCONT));
        EQUAL(status, SIGKILL);
        expect_exit(child);
        return;
    }
    control = ends[!child];
    rig_open(NULL);
    struct end *end = rig_end(SETUP(.type = number, .depth = COUNT, .size = (size_t)COUNT * SLOT));

    rig_connect_over(control, end);
    for (uint64_t id = 0; !child && id < COUNT; id++)
        RECEIVE(end, .id = id, .local = id * SLOT, .length = SLOT);
    rig_meet(control);
    if (child) {
        OK(kill(child, SIGSTOP));
        for (uint64_t id = 0; id < COUNT; id++) {
            rig_fill(end->data, LENGTH, id);
            POST(end, SEND, .id = id, .length = LENGTH);
            SENT(end, id, SUCCESS);
        }
        raise(SIGKILL);
    }
    for (uint64_t id = 0; id < COUNT; id++) {
        RECEIVED(end, id, SUCCESS);
        expect_seeded(end->data + id * SLOT + (number == IBV_QPT_UD ? RIG_GRH : 0), LENGTH, id);
    }
}

static void lower_limit(int resource, rlim_t value)
{
    struct rlimit limit;

    OK(getrlimit(resource, &limit));
    limit.rlim_cur = value;
    OK(setrlimit(resource, &limit));
}

/* The child meets its limit before the first packet. A datagram gets no second chance. */
static void talk_under(void (*limit)(void))
{
    bool limited = split();
    struct end *ends[] = {connected(SETUP(.type = IBV_QPT_UD)),
                          connected(SETUP(.timeout = 14, .retries = 0))};
    const uint32_t lengths[] = {200, 30000};

    for (int i = 0; i < 2; i++) {
        rig_fill(ends[i]->data, lengths[i], 5);
        RECEIVE(ends[i], .id = 1, .local = 32768, .length = 32768);
    }
    if (limited)
        limit();
    rig_meet(control);
    for (int i = 0; i < 2; i++) {
        POST(ends[i], SEND, .id = 2, .length = lengths[i]);
        SENT(ends[i], 2, SUCCESS);
        RECEIVED(ends[i], 1, SUCCESS);
        SAME(ends[i]->data + 32768 + (i ? 0 : RIG_GRH), ends[i]->data, lengths[i]);
    }
    finish();
    _exit(0); /* a sanitizer's work at exit needs what the limit denies */
}

static void leave_descriptors(void)
{
    int last = -1;

    lower_limit(RLIMIT_NOFILE, 100);
    for (int fd; (fd = dup(control)) >= 0;)
        last = fd;
    for (unsigned i = 0; i < number; i++)
        OK(close(last--));
}

static void forbid_files(void)
{
    lower_limit(RLIMIT_FSIZE, 4096);
}

static void forbid_mappings(void)
{
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    char line[128];

    lower_limit(RLIMIT_AS,
                strtoul(MADE(fgets(line, sizeof(line), file)), NULL, 10) * getpagesize() + MIB);
    fclose(file);
}

static void few_descriptors(void)
{
    talk_under(leave_descriptors);
}

/* For a process that lacks port 4791. */
static void no_link(void)
{
    rig_open(NULL);

    struct pair p = PAIR(.timeout = 12, .retries = 1);

    control = STDERR_FILENO;
    leave_descriptors();
    POST(p.a, RDMA_WRITE, .id = 1, .length = 8);
    SENT(p.a, 1, GENERAL_ERR);
    _exit(0);
}

static void small_files(void)
{
    talk_under(forbid_files);
}

static void little_memory(void)
{
    talk_under(forbid_mappings);
}

/* What the rings that this process maps hold in memory, in KiB. */
static size_t ring_memory(void)
{
    FILE *file = MADE(fopen("/proc/self/smaps", "r"));
    bool in_ring = false;
    size_t total = 0;

    for (char line[512]; fgets(line, sizeof(line), file);) {
        in_ring |= strstr(line, "verbena-ring") != NULL;
        if (in_ring && !strncmp(line, "Rss:", 4)) {
            total += strtoul(line + 4, NULL, 10);
            in_ring = false;
        }
    }
    fclose(file);
    return total;
}

static void *watch_limit(void *unused)
{
    for (struct rlimit limit;;) {
        OK(getrlimit(RLIMIT_NOFILE, &limit));
        EQUAL(limit.rlim_cur, 100);
    }
    return NULL;
}

/* The user has more descriptors in flight than the soft limit, which must stay as it is. */
static void many_in_flight(void)
{
    int ends[2];
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } file = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = &file,
                             .msg_controllen = sizeof(file)};

    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    for (int i = 0; i < 120; i++)
        EQUAL(sendmsg(ends[0], &message, MSG_DONTWAIT), 1);
    rig_open(NULL);

    struct pair p = PAIR();

    lower_limit(RLIMIT_NOFILE, 100);
    OK(pthread_create(&(pthread_t){0}, NULL, watch_limit, NULL));
    rig_exchange(p.a, p.b, 30000);
    CHECK(ring_memory() > 0);
    _exit(0);
}

static void no_thread(void)
{
    lower_limit(RLIMIT_NPROC, 1);
    rig_open(NULL);

    struct ibv_cq *cq = rig_cq(4, NULL);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};

    CHECK(!ibv_create_qp(rig.pd, &init));
    printf("%m\n");
    _exit(0);
}

static void *use_verbs(void *unused)
{
    rig_open(NULL);

    struct pair p = PAIR(.size = 200000);

    for (int i = 0; i < 100; i++) {
        POST(p.a, RDMA_WRITE, .id = 1, .length = 100000);
        POST(p.a, RDMA_READ, .id = 2, .local = 100000, .length = 100000);
        SENT(p.a, 1, SUCCESS);
        SENT(p.a, 2, SUCCESS);
    }
    POST(p.a, RDMA_WRITE, .id = 3, .length = 100000, .rkey = p.b->mr->rkey ^ 0x5500);
    SENT(p.a, 3, REM_ACCESS_ERR);
    rig_close();
    return NULL;
}

static void small_stack(void)
{
    pthread_attr_t attr;
    pthread_t thread;

    OK(pthread_attr_init(&attr));
    OK(pthread_attr_setstacksize(&attr, PTHREAD_STACK_MIN));
    OK(pthread_create(&thread, &attr, use_verbs, NULL));
    OK(pthread_join(thread, NULL));
}

static void idle_ring(void)
{
    rig_open(NULL);

    struct pair p = PAIR(.size = 2 * MIB);

    for (uint64_t round = 0; round < 2; round++) {
        uint64_t started = util_now();

        rig_fill(p.a->data, 2 * MIB, round);
        rig_exchange(p.a, p.b, 2 * MIB);
        CHECK(ring_memory() > 0);
        while (ring_memory() > 6 * (size_t)getpagesize() / 1024) {
            CHECK(util_now() - started < RIG_PATIENCE);
            usleep(20000);
        }
    }
}

enum {
    MOST_PROCESSES = 64,
    PART = 65536,
    PARTS = 4
};

struct meeting {
    pthread_barrier_t barrier;
    struct card cards[MOST_PROCESSES][MOST_PROCESSES];
};

static void write_to_all(struct meeting *meeting, unsigned me)
{
    struct end *ends[MOST_PROCESSES];

    alarm(LIFE_SECONDS);
    rig_open(NULL);

    struct ibv_cq *cq = rig_cq(MOST_PROCESSES * PARTS, NULL);
    struct ibv_mr *source = rig_mr(rig.pd, rig_pages(PART), PART, 0);

    rig_fill(source->addr, PART, me);
    for (unsigned i = 0; i < number; i++) {
        ends[i] = rig_end(SETUP(.send_cq = cq, .recv_cq = cq, .timeout = 14));
        meeting->cards[me][i] = rig_card(ends[i]);
    }
    pthread_barrier_wait(&meeting->barrier);
    for (unsigned i = 0; i < number; i++)
        rig_connect(ends[i], meeting->cards[i][me]);
    pthread_barrier_wait(&meeting->barrier);
    for (unsigned i = 0; i < number * PARTS; i++)
        POST(ends[(me + i / PARTS) % number], RDMA_WRITE, .mr = source, .length = PART);
    for (unsigned i = 0; i < number * PARTS; i++)
        HERE(rig_expect(cq, 0, IBV_WC_SUCCESS));
    pthread_barrier_wait(&meeting->barrier);
    for (unsigned i = 0; i < number; i++)
        expect_seeded(ends[i]->data, PART, i);
}

static void all_to_all(void)
{
    struct meeting *meeting =
        mmap(NULL, sizeof(*meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attr;

    CHECK(meeting != MAP_FAILED && number && number <= MOST_PROCESSES);
    OK(pthread_barrierattr_init(&attr));
    OK(pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED));
    OK(pthread_barrier_init(&meeting->barrier, &attr, number));
    for (unsigned me = 0; me < number; me++) {
        if (fork() == 0) {
            write_to_all(meeting, me);
            exit(0);
        }
    }
    for (unsigned i = 0; i < number; i++)
        expect_exit(-1);
}

int main(int argc, char **argv)
{
#define CASE(name)  \
    {               \
#name, name \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(stopped_responder),
                 CASE(breakpoint),
                 CASE(stopped_requester),
                 CASE(killed_while_stopped),
                 CASE(qp_gone),
                 CASE(stopped_unreliable),
                 CASE(few_descriptors),
                 CASE(small_files),
                 CASE(little_memory),
                 CASE(no_thread),
                 CASE(small_stack),
                 CASE(idle_ring),
                 CASE(ended_unreliable),
                 CASE(many_in_flight),
                 CASE(killed_with_helper),
                 CASE(beside_stopped),
                 CASE(no_link),
                 CASE(all_to_all)};

    number = argc > 2 ? strtoul(argv[2], NULL, 0) : 0;
    for (size_t i = 0; argc > 1 && i < UTIL_COUNT(cases); i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    fprintf(stderr, "usage: %s CASE [NUMBER]\n", argv[0]);
    return 2;
}
