/* missed-wakeup and unacked-event */
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

/* Leaves a completion in b's CQ. */
static void deliver(struct pair *pair, unsigned flags)
{
    post_receive(&pair->b, bytes(pair->b.mr, 0, 8));
    post(&pair->a, IBV_WR_SEND, bytes(pair->a.mr, 0, 8), IBV_SEND_SIGNALED | flags);
    next_success(&pair->a);
}

static int set_with(int descriptor)
{
    int set = epoll_create1(0);

    check(!epoll_ctl(set, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN}), "epoll_ctl");
    return set;
}

static int wait_on(struct end *end, int milliseconds)
{
    return poll(&(struct pollfd){end->channel->fd, POLLIN}, 1, milliseconds);
}

static pthread_t spawn(void *(*function)(void *), void *argument)
{
    pthread_t thread;

    check_verb(pthread_create(&thread, NULL, function, argument), "pthread_create");
    return thread;
}

BROKEN(never_armed, "missed-wakeup", "hangs")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    await_event(&pair.b); /* reported */
}

BROKEN(in_a_child_on_its_parents_channel, "missed-wakeup", "no-iwarp no-rxe no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    if (fork()) {
        wait(NULL);
        return;
    }
    make_qp(&pair.a);
    make_qp(&pair.b);
    connect_by_hand(&pair.a, &pair.b);
    connect_by_hand(&pair.b, &pair.a);
    deliver(&pair, 0);
    wait_on(&pair.b, 300); /* reported */
}

BROKEN(asleep_in_poll, "missed-wakeup", "hangs")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    wait_on(&pair.b, -1); /* reported */
}

BROKEN(asleep_in_select, "missed-wakeup", "hangs")
{
    struct pair pair = {0};
    fd_set readable;

    connect_pair(&pair);
    deliver(&pair, 0);
    FD_ZERO(&readable);
    FD_SET(pair.b.channel->fd, &readable);
    select(pair.b.channel->fd + 1, &readable, NULL, NULL, NULL); /* reported */
}

BROKEN(asleep_in_a_nested_epoll_set, "missed-wakeup", "hangs")
{
    struct pair pair = {0};
    struct epoll_event event;

    connect_pair(&pair);
    deliver(&pair, 0);
    epoll_wait(set_with(set_with(pair.b.channel->fd)), &event, 1, -1); /* reported */
}

BROKEN(short_sleeps_that_never_poll, "missed-wakeup", "hangs")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    while (!wait_on(&pair.b, 10)) /* reported */
        continue;
}

BROKEN(a_timeout_hides_it, "missed-wakeup", "no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    wait_on(&pair.b, 100); /* reported */
    next_success(&pair.b);
    close_pair(&pair);
}

BROKEN(takes_one_completion_for_each_event, "missed-wakeup", "warning no-rxe no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    arm(&pair.b);
    deliver(&pair, 0);
    deliver(&pair, 0);
    for (int i = 0; i < 2; i++) {
        await_event(&pair.b); /* reported */
        arm(&pair.b);         /* reported */
        next_success(&pair.b);
    }
    close_pair(&pair);
}

enum {
    SELDOM_MESSAGES = 5
};

static void *send_seldom(void *argument)
{
    struct pair *pair = argument;

    for (int i = 0; i < SELDOM_MESSAGES; i++) {
        usleep(40000);
        post(&pair->a, IBV_WR_SEND, bytes(pair->a.mr, 0, 8), IBV_SEND_SIGNALED);
        next_success(&pair->a);
    }
    return NULL;
}

BROKEN(polls_then_arms_and_the_peer_sends_seldom, "missed-wakeup", "warning no-rxe no-threads")
{
    struct pair pair = {0};
    struct ibv_wc wc;

    connect_pair(&pair);
    for (int i = 0; i < SELDOM_MESSAGES; i++)
        post_receive(&pair.b, bytes(pair.b.mr, 0, 8));
    pthread_t sender = spawn(send_seldom, &pair);
    for (int i = 0; i < SELDOM_MESSAGES; i++) {
        while (!poll_once(&pair.b, &wc)) {
            arm(&pair.b);         /* reported */
            await_event(&pair.b); /* reported */
        }
    }
    pthread_join(sender, NULL);
    close_pair(&pair);
}

BROKEN(polls_then_arms, "missed-wakeup", "warning no-rxe no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    arm(&pair.b);         /* reported */
    await_event(&pair.b); /* reported */
    next_success(&pair.b);
    close_pair(&pair);
}

BROKEN(polls_then_arms_with_epoll, "missed-wakeup", "warning no-rxe no-iwarp")
{
    struct pair pair = {0};
    struct epoll_event event;

    connect_pair(&pair);
    deliver(&pair, 0);
    arm(&pair.b);                                            /* reported */
    epoll_wait(set_with(pair.b.channel->fd), &event, 1, -1); /* reported */
    next_success(&pair.b);
    await_event(&pair.b);
    close_pair(&pair);
}

BROKEN(polls_then_arms_on_an_adapter, "missed-wakeup", "hangs rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    arm(&pair.b);         /* reported */
    await_event(&pair.b); /* reported */
}

LEGAL(arms_then_polls, "clean")
{
    struct pair pair = {0};
    struct ibv_wc wc;

    connect_pair(&pair);
    for (int i = 0; i < 200; i++) {
        post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 8), IBV_SEND_SIGNALED);
        while (!poll_once(&pair.a, &wc)) {
            arm(&pair.a);
            if (poll_once(&pair.a, &wc))
                break;
            await_event(&pair.a);
        }
    }
    close_pair(&pair);
}

LEGAL(idle_on_an_empty_cq, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.b, bytes(pair.b.mr, 0, 8));
    wait_on(&pair.b, 500);
    close_pair(&pair);
}

LEGAL(waits_for_solicited_only, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    check_verb(ibv_req_notify_cq(pair.b.cq, 1), "ibv_req_notify_cq");
    deliver(&pair, 0);
    wait_on(&pair.b, 500);
    deliver(&pair, IBV_SEND_SOLICITED);
    await_event(&pair.b);
    close_pair(&pair);
}

LEGAL(polls_with_short_sleeps, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 0; i < 50; i++) {
        deliver(&pair, 0);
        wait_on(&pair.b, 10);
        next_success(&pair.b);
    }
    close_pair(&pair);
}

static void signal_later(int signal, long milliseconds, long period)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
    struct itimerspec when = {{0, period * 1000000}, {0, milliseconds * 1000000}};
    timer_t timer;

    check(!timer_create(CLOCK_MONOTONIC, &event, &timer) && !timer_settime(timer, 0, &when, NULL),
          "setting a timer");
}

/* As on a busy machine. */
LEGAL(a_short_sleep_ends_late, "clean no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    deliver(&pair, 0);
    signal_later(SIGCONT, 100, 100);
    signal_later(SIGSTOP, 10, 0);
    wait_on(&pair.b, 30);
    next_success(&pair.b);
    close_pair(&pair);
}

LEGAL(sleeps_on_something_else, "clean")
{
    struct pair pair = {0};
    struct epoll_event event;

    connect_pair(&pair);
    deliver(&pair, 0);
    epoll_wait(set_with(pair.a.channel->fd), &event, 1, 500);
    next_success(&pair.b);
    close_pair(&pair);
}

/* As UCX does: one channel for both CQs, and only that of receives is armed. */
LEGAL(wakes_for_another_cq, "clean no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct end second = pair.a;
    second.cq = ibv_create_cq(second.context, 32, NULL, second.channel, 0);
    make_qp(&second);
    connect_by_hand(&second, &second);
    post_receive(&second, bytes(second.mr, 64, 8));
    arm(&second);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 8), IBV_SEND_SIGNALED);
    wait_on(&pair.a, 500);
    next_success(&pair.a);
    destroy_qp(&second);
    check_verb(ibv_destroy_cq(second.cq), "ibv_destroy_cq");
    close_pair(&pair);
}

static void *take_an_event(void *end)
{
    await_event(end);
    return NULL;
}

LEGAL(another_thread_polls_and_arms, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    pthread_t sleeper = spawn(take_an_event, &pair.b);
    deliver(&pair, 0);
    usleep(900000); /* long enough to be suspected */
    next_success(&pair.b);
    arm(&pair.b);
    deliver(&pair, 0);
    pthread_join(sleeper, NULL);
    close_pair(&pair);
}

LEGAL(another_thread_polls_and_ends_the_process, "clean no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    spawn(take_an_event, &pair.b);
    deliver(&pair, 0);
    usleep(900000); /* long enough to be suspected */
    next_success(&pair.b);
    _exit(0);
}

static void *sleep_in_poll(void *end)
{
    wait_on(end, -1);
    return NULL;
}

LEGAL(sleeper_is_cancelled, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    pthread_t sleepers[] = {spawn(take_an_event, &pair.b), spawn(sleep_in_poll, &pair.b)};
    for (int i = 0; i < 2; i++) {
        pthread_cancel(sleepers[i]);
        pthread_join(sleepers[i], NULL);
    }
    deliver(&pair, 0);
    usleep(500000);
    close_pair(&pair);
}

static void read_an_event(struct end *end)
{
    struct ibv_cq *cq;
    void *context;

    arm(end);
    post(end, IBV_WR_RDMA_WRITE, bytes(end->mr, 0, 8), IBV_SEND_SIGNALED);
    check(!ibv_get_cq_event(end->channel, &cq, &context), "ibv_get_cq_event");
    next_success(end);
}

LEGAL(acknowledges_in_a_batch, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 0; i < 5; i++)
        read_an_event(&pair.a);
    if (!ibv_destroy_cq(pair.a.cq))
        errx(1, "a CQ that is in use was destroyed");
    ibv_ack_cq_events(pair.a.cq, 5);
    close_pair(&pair);
}

LEGAL(event_is_never_read, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    arm(&pair.b);
    deliver(&pair, 0);
    close_pair(&pair);
}

static void *acknowledge_later(void *cq)
{
    usleep(900000); /* long enough to be suspected */
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

LEGAL(another_thread_acknowledges, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    read_an_event(&pair.a);
    pthread_t helper = spawn(acknowledge_later, pair.a.cq);
    close_pair(&pair);
    pthread_join(helper, NULL);
}

static _Thread_local struct ibv_cq *to_acknowledge;

/*
 * The rules call this between counting the events and looking for other threads. It stands for a
 * thread that acknowledges and ends just then.
 */
__attribute__((visibility("default"))) pid_t getpid(void)
{
    struct ibv_cq *cq = to_acknowledge;

    to_acknowledge = NULL;
    if (cq)
        ibv_ack_cq_events(cq, 1);
    return (pid_t)syscall(SYS_getpid);
}

LEGAL(acknowledged_while_the_rule_looks, "clean no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    read_an_event(&pair.a);
    destroy_qp(&pair.a);
    to_acknowledge = pair.a.cq;
    close_pair(&pair);
}

static void *give_up(void *unused)
{
    sleep(2);
    _exit(0);
}

BROKEN(a_watchdog_ends_the_wait, "unacked-event", "no-threads")
{
    struct pair pair = {0};

    connect_pair(&pair);
    read_an_event(&pair.a);
    spawn(give_up, NULL);
    close_pair(&pair); /* reported */
}

BROKEN(asynchronous_event, "unacked-event", "hangs no-iwarp no-rxe")
{
    struct pair pair = {.b.shared_receives = true};
    struct ibv_async_event event;

    connect_pair(&pair);
    check_verb(ibv_modify_qp(pair.b.qp, &(struct ibv_qp_attr){IBV_QPS_ERR}, IBV_QP_STATE),
               "modify");
    check(!ibv_get_async_event(pair.b.context, &event), "ibv_get_async_event"); /* reported */
    destroy_qp(&pair.b);                                                        /* reported */
}

BROKEN(cm_event, "unacked-event", "hangs iwarp")
{
    struct pair pair = {0};
    struct rdma_cm_event *event;

    connect_pair(&pair);
    rdma_disconnect(pair.a.id);
    check(!rdma_get_cm_event(pair.b.id->channel, &event), "rdma_get_cm_event"); /* reported */
    close_pair(&pair);                                                          /* reported */
}
