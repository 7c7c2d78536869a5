/* cm_blocking CASE ADDRESS: rdma_get_cm_event among signals, threads and fork. Exits 0 if all is
 * well. */
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/asleep.h"
#include "harness/check.h"

enum {
    WAITERS = 8,
    TICKS = 5
};

static struct rdma_event_channel *channel;
static struct sockaddr_in address = {.sin_family = AF_INET};
static atomic_int signals;
static atomic_int waiter; /* the thread that is about to call rdma_get_cm_event, or is in it */

static struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;

    CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
    return id;
}

static void cause_event(void)
{
    CHECK(!rdma_resolve_addr(new_id(), NULL, (struct sockaddr *)&address, 2000));
}

static void *await_event(void *unused)
{
    struct rdma_cm_event *event;

    waiter = gettid();
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
    rdma_ack_cm_event(event);
    return unused;
}

static void count_signal(int number)
{
    signals++;
}

static void tick(int flags)
{
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal, .sa_flags = flags},
                     NULL));
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
}

static void interrupted(void)
{
    struct rdma_cm_event *event;

    tick(0);
    CHECK(rdma_get_cm_event(channel, &event) == -1 && errno == EINTR);
}

static void *cause_event_after_ticks(void *unused)
{
    sigset_t all;

    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    while (signals < TICKS)
        usleep(1000);
    cause_event();
    return unused;
}

static void restarted(void)
{
    pthread_t thread;

    CHECK(!pthread_create(&thread, NULL, cause_event_after_ticks, NULL));
    tick(SA_RESTART);
    await_event(NULL);
    CHECK(!pthread_join(thread, NULL));
}

static void cancelled(void)
{
    pthread_t thread;
    void *result;

    for (int i = 0; i < 50; i++) {
        waiter = 0;
        CHECK(!pthread_create(&thread, NULL, await_event, NULL));
        /* In turn: on its way into the call, and blocked in it. */
        if (i % 2)
            await_asleep(&waiter);
        CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);
    }
    cause_event();
    await_event(NULL);
}

static void many_waiters(void)
{
    pthread_t threads[WAITERS];

    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < WAITERS; i++)
            CHECK(!pthread_create(&threads[i], NULL, await_event, NULL));
        for (int i = 0; i < WAITERS; i++)
            cause_event();
        for (int i = 0; i < WAITERS; i++)
            CHECK(!pthread_join(threads[i], NULL));
    }
}

static struct rdma_cm_id *listener(void)
{
    struct rdma_cm_id *id = new_id();

    CHECK(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, 1));
    return id;
}

static atomic_bool reader_failed;
static sem_t acknowledged;

/* Like rping's, but slow to come back. It has its own copy of the channel, which will be freed. */
static void *read_for_ever(void *copy)
{
    struct rdma_cm_event *event;

    for (waiter = gettid(); !rdma_get_cm_event(copy, &event); waiter = gettid()) {
        waiter = 0;
        rdma_ack_cm_event(event);
        sem_post(&acknowledged);
        usleep(1000);
    }
    reader_failed = true;
    return NULL;
}

static pthread_t start_reader(void)
{
    static struct rdma_event_channel copy;
    pthread_t thread;

    copy = *channel;
    CHECK(!sem_init(&acknowledged, 0, 0) && !pthread_create(&thread, NULL, read_for_ever, &copy));
    return thread;
}

static struct rdma_cm_id *expect(struct rdma_event_channel *from, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    CHECK(!rdma_get_cm_event(from, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void closed_after_disconnect(void)
{
    struct ibv_qp_init_attr qp = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC}, other_qp = qp;
    struct rdma_event_channel *servers = channel;

    address.sin_port = rdma_get_src_port(listener());
    CHECK(channel = rdma_create_event_channel());
    cause_event();
    struct rdma_cm_id *client = expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(client, 2000));
    expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    CHECK(!rdma_create_qp(client, NULL, &qp) && !rdma_connect(client, NULL));
    struct rdma_cm_id *server = expect(servers, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(!rdma_create_qp(server, NULL, &other_qp) && !rdma_accept(server, NULL));
    expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(servers, RDMA_CM_EVENT_ESTABLISHED);
    rdma_destroy_qp(server);
    start_reader();
    CHECK(!rdma_destroy_id(server) && !sem_wait(&acknowledged));
    rdma_destroy_qp(client);
    CHECK(!rdma_destroy_id(client));
    rdma_destroy_event_channel(channel);
    await_asleep(&waiter);
    CHECK(!reader_failed);
}

static void closed_and_signalled(void)
{
    signal(SIGUSR1, count_signal);
    pthread_t reader = start_reader();

    await_asleep(&waiter);
    rdma_destroy_event_channel(channel);
    pthread_kill(reader, SIGUSR1);
    CHECK(!pthread_join(reader, NULL) && reader_failed);
}

/* The child cannot use its parent's channel, does not keep its port, and can start afresh. */
static void forked(void)
{
    struct rdma_cm_id *id = listener(), *refused;
    int ready[2], gone[2], status;
    char byte = 0;

    address.sin_port = rdma_get_src_port(id);
    CHECK(!pipe(ready) && !pipe(gone));
    pid_t child = fork();
    if (!child) {
        close(gone[1]);
        CHECK(rdma_create_id(channel, &refused, NULL, RDMA_PS_TCP) && errno == EACCES);
        CHECK(channel = rdma_create_event_channel());
        CHECK(rdma_bind_addr(new_id(), (struct sockaddr *)&address) && errno == EADDRINUSE);
        CHECK(write(ready[1], &byte, 1) == 1 && read(gone[0], &byte, 1) == 1);
        listener();
        _exit(0);
    }
    close(ready[1]);
    CHECK(read(ready[0], &byte, 1) == 1 && !rdma_destroy_id(id) && write(gone[1], &byte, 1) == 1);
    CHECK(waitpid(child, &status, 0) == child && !status);
}

/* Starting the broker must not show as a child, and calls that succeed leave errno alone. */
static void childless(void)
{
    signal(SIGCHLD, count_signal);
    struct rdma_cm_id *id = new_id();
    errno = EDOM;
    CHECK(!rdma_listen(id, 1) && errno == EDOM);
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD && !signals);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"interrupted", interrupted},
        {"restarted", restarted},
        {"cancelled", cancelled},
        {"many_waiters", many_waiters},
        {"forked", forked},
        {"childless", childless},
        {"closed_after_disconnect", closed_after_disconnect},
        {"closed_and_signalled", closed_and_signalled},
    };

    CHECK(argc == 3 && inet_pton(AF_INET, argv[2], &address.sin_addr) == 1);
    CHECK(channel = rdma_create_event_channel());
    for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
        if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}
