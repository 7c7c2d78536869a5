/*
 * usage: verbs_sleepers CASE call | poll | epoll processes | threads ROUNDS
 *
 * Two ends that sleep for each other's messages: in ibv_get_cq_event, in poll, or in an
 * edge-triggered epoll. A quick exchange makes the sleeper serve the device, so each case starts
 * with one, and then does what ends that. A lost wake-up leaves both ends asleep.
 */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

enum {
    QUICK = 300, /* round trips */
    RECEIVES = 4,
    FLAG = 64, /* offsets in an end's buffer */
    SCRATCH = 128,
};

struct side {
    struct end *end;
    struct ibv_comp_channel *channel;
    bool first;
    int set, control;
    uint32_t sent, received;
    unsigned seed;
};

static const char *way;
static unsigned rounds;
static void (*play)(struct side *side);

static bool sleeps_in(const char *name)
{
    return !strcmp(way, name);
}

static void open_side(struct side *side, bool first, int control)
{
    struct ibv_comp_channel *channel = rig_channel();
    struct ibv_cq *cq = rig_cq(64, channel);

    *side = (struct side){.end = rig_end(SETUP(.send_cq = cq, .recv_cq = cq)),
                          .channel = channel,
                          .first = first,
                          .set = epoll_create1(0),
                          .control = control,
                          .seed = first};
    OK(epoll_ctl(side->set, EPOLL_CTL_ADD, channel->fd,
                 &(struct epoll_event){.events = EPOLLIN | EPOLLET}));
    if (!sleeps_in("call"))
        OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    OK(ibv_req_notify_cq(cq, 0));
}

/* Returns false if a signal interrupted it. A descriptor that is readable must give an event. */
static bool take_event(struct side *side, int milliseconds)
{
    struct pollfd channel = {.fd = side->channel->fd, .events = POLLIN};
    struct ibv_cq *cq;
    int ready = sleeps_in("poll") ? poll(&channel, 1, milliseconds)
                : sleeps_in("epoll")
                    ? epoll_wait(side->set, &(struct epoll_event){0}, 1, milliseconds)
                    : 1;

    if (ready < 0 || (ready && ibv_get_cq_event(side->channel, &cq, &(void *){0}))) {
        EQUAL(errno, EINTR);
        return false;
    }
    EQUAL(ready, 1);
    CHECK(cq == side->end->recv_cq);
    ibv_ack_cq_events(cq, 1);
    OK(ibv_req_notify_cq(cq, 0));
    return true;
}

/* Returns false if a signal interrupted it. */
static bool await(struct side *side, enum ibv_wc_opcode opcode)
{
    for (struct ibv_wc wc;;) {
        if (ibv_poll_cq(side->end->recv_cq, 1, &wc) == 0) {
            if (!take_event(side, side->first ? -1 : 60000))
                return false;
            continue;
        }
        EQUAL(wc.status, IBV_WC_SUCCESS);
        if (wc.opcode == IBV_WC_RECV) {
            EQUAL(opcode, IBV_WC_RECV);
            EQUAL(*(uint32_t *)(side->end->data + 8), ++side->received);
            RECEIVE(side->end, .local = 8, .length = 8);
        }
        if (wc.opcode == opcode)
            return true;
    }
}

static void send_next(struct side *side)
{
    *(uint32_t *)side->end->data = ++side->sent;
    POST(side->end, SEND, .length = 8, .flags = IBV_SEND_INLINE, .unsignalled = side->sent % 8);
}

static void compute(uint64_t nanoseconds)
{
    for (uint64_t end = util_now() + nanoseconds; util_now() < end;)
        continue;
}

static void round_trip(struct side *side, uint64_t pause)
{
    if (!side->first)
        CHECK(await(side, IBV_WC_RECV));
    if (pause)
        compute(pause);
    send_next(side);
    if (side->first)
        CHECK(await(side, IBV_WC_RECV));
}

static void exchange_quickly(struct side *side)
{
    for (int i = 0; i < QUICK; i++)
        round_trip(side, 0);
}

/* Pauses of every length up to 4 ms meet each step of the hand-over, at both ends. */
static void pausing(struct side *side)
{
    for (unsigned i = 0; i < rounds * QUICK; i++) {
        uint64_t longest = (4 * UTIL_MS) >> rand_r(&side->seed) % 8;

        round_trip(side, rand_r(&side->seed) % 100 ? 0 : (uint64_t)rand_r(&side->seed) % longest);
    }
}

/* The first end reads and writes the other's memory, while that makes no call or sleeps. */
static void access_peer(struct side *side, uint8_t value)
{
    POST(side->end, RDMA_READ, .length = 8, .local = SCRATCH, .remote = SCRATCH);
    CHECK(await(side, IBV_WC_RDMA_READ));
    side->end->data[FLAG] = value;
    POST(side->end, RDMA_WRITE, .length = 1, .local = FLAG, .remote = FLAG);
    CHECK(await(side, IBV_WC_RDMA_WRITE));
}

static __attribute__((no_sanitize("thread"))) void watch_flag(struct side *side, uint8_t value)
{
    while (*(volatile uint8_t *)&side->end->data[FLAG] != value)
        usleep(100);
}

static void away(struct side *side)
{
    for (unsigned round = 1; round <= rounds; round++) {
        exchange_quickly(side);
        if (side->first)
            access_peer(side, (uint8_t)round);
        else if (round % 2)
            watch_flag(side, (uint8_t)round);
        round_trip(side, 0);
    }
}

/* Signals. They come from early in a sleep on. Halfway, a handler of the other kind is added. */

static void ignore(int signal)
{
}

static void handle(int signal, void (*handler)(int), int flags)
{
    OK(sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

static void set_alarms(long first, long then)
{
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, then}, {0, first}}, NULL));
}

static void interrupted(struct side *side)
{
    handle(SIGALRM, ignore, sleeps_in("call") ? 0 : SA_RESTART);
    for (unsigned round = 0; round < rounds; round++) {
        handle(SIGUSR1, round < rounds / 2 ? SIG_DFL : ignore, SA_RESTART);
        exchange_quickly(side);
        if (!side->first) {
            set_alarms(200, 20000);
            CHECK(!await(side, IBV_WC_RECV));
            set_alarms(0, 0);
        }
        rig_meet(side->control);
    }
}

static void restarted(struct side *side)
{
    handle(SIGALRM, ignore, SA_RESTART);
    for (unsigned round = 0; round < rounds; round++) {
        handle(SIGUSR1, round < rounds / 2 ? SIG_DFL : ignore, 0);
        exchange_quickly(side);
        set_alarms(200, 200);
        round_trip(side, side->first ? 3 * UTIL_MS : 0);
        set_alarms(0, 0);
    }
}

static sem_t has_met;

static void *sleep_for_ever(void *side)
{
    exchange_quickly(side);
    rig_meet(((struct side *)side)->control);
    OK(sem_post(&has_met));
    await(side, IBV_WC_RECV);
    return NULL;
}

static void cancelled(struct side *side)
{
    OK(sem_init(&has_met, 0, 0));
    for (unsigned round = 1; round <= rounds; round++) {
        pthread_t thread;
        void *result;

        if (side->first) {
            exchange_quickly(side);
            rig_meet(side->control);
            access_peer(side, (uint8_t)round);
        } else {
            OK(pthread_create(&thread, NULL, sleep_for_ever, side));
            OK(sem_wait(&has_met));
            watch_flag(side, (uint8_t)round);
            OK(pthread_cancel(thread));
            OK(pthread_join(thread, &result));
            CHECK(result == PTHREAD_CANCELED);
            /* It may have been woken by an event of the exchange, and not yet have armed again. */
            OK(ibv_req_notify_cq(side->end->recv_cq, 0));
        }
        rig_meet(side->control);
    }
}

/* A call of the program's own keeps its time limit. */
static void timed(struct side *side)
{
    for (unsigned round = 0; round < rounds; round++) {
        int milliseconds = 1 + (int)round % 4;
        struct pollfd never = {.fd = side->control, .events = POLLPRI};

        exchange_quickly(side);
        uint64_t start = util_now();
        EQUAL(poll(&never, 1, milliseconds), 0);
        CHECK(util_now() - start >= (uint64_t)milliseconds * UTIL_MS);
    }
}

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* For the benchmark: the median one-way latency. */
static void latency(struct side *side)
{
    uint64_t *times = MADE(calloc(rounds, sizeof(*times)));

    for (unsigned i = 0; i < rounds; i++) {
        uint64_t start = util_now();

        round_trip(side, 0);
        times[i] = util_now() - start;
    }
    qsort(times, rounds, sizeof(*times), compare);
    uint64_t median = times[rounds / 2];

    if (side->first)
        printf("%.2f us\n", (double)median / 2000);
    free(times);
}

static void *run(void *argument)
{
    struct side *side = argument;

    for (int i = 0; i < RECEIVES; i++)
        RECEIVE(side->end, .local = 8, .length = 8);
    rig_meet(side->control);
    play(side);
    rig_meet(side->control);
    return NULL;
}

static void run_threads(const int controls[2])
{
    struct side first, second;
    pthread_t thread;

    rig_open(NULL);
    open_side(&first, true, controls[0]);
    open_side(&second, false, controls[1]);
    rig_join(first.end, second.end);
    OK(pthread_create(&thread, NULL, run, &second));
    run(&first);
    OK(pthread_join(thread, NULL));
    rig_close();
}

static void run_processes(const int controls[2])
{
    pid_t child = fork();
    struct side side;
    int status = 0;

    CHECK(child >= 0);
    close(controls[!!child]);
    rig_open(NULL);
    open_side(&side, child, controls[!child]);
    rig_connect_over(side.control, side.end);
    run(&side);
    rig_close();
    CHECK(!child || (waitpid(child, &status, 0) == child && status == 0));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*play)(struct side *side);
    } cases[] = {{"pausing", pausing},     {"away", away},           {"interrupted", interrupted},
                 {"restarted", restarted}, {"cancelled", cancelled}, {"timed", timed},
                 {"latency", latency}};
    int controls[2];

    CHECK(argc == 5);
    for (size_t i = 0; i < UTIL_COUNT(cases); i++)
        if (!strcmp(argv[1], cases[i].name))
            play = cases[i].play;
    CHECK(play);
    way = argv[2];
    rounds = (unsigned)strtoul(argv[4], NULL, 10);
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, controls));
    (!strcmp(argv[3], "threads") ? run_threads : run_processes)(controls);
    return 0;
}
