/*
 * Streams whose ends change hands while they run. In each round the main thread deals the ends out
 * to the workers afresh, so that the device moves them between engines, and disturbs them.
 *
 * Every message is numbered and checked. Nothing here would survive a resend or a reordering: UC
 * and UD have none, and RC has retry_cnt 0. So the windows are small enough for any UDP socket.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"
#include "stress.h"

enum {
    WORKERS = 3,
    WINDOW = 4,
    SLOT = 6000,
    DATAGRAM = 900,
    ROUNDS_PER_SET = 6,
    LEAST_PER_ROUND = 50, /* messages of each stream */
};

/* Long enough for the device to notice who uses what. */
#define ROUND_TIME (100 * UTIL_MS)

static const struct kind {
    enum ibv_qp_type type;
    bool one_cq, srq, events;
    bool one_sided; /* each Write is read back, and nobody touches the target's CQs */
} kinds[] = {
    {IBV_QPT_RC},
    {IBV_QPT_RC, .one_cq = true, .events = true},
    {IBV_QPT_RC, .srq = true, .events = true},
    {IBV_QPT_RC, .one_sided = true},
    {IBV_QPT_UC},
    {IBV_QPT_UD},
};

struct side {
    pthread_mutex_t lock; /* held by the thread that drives it */
    atomic_uint owner;
    struct end *end;
};

static struct stream {
    const struct kind *kind; /* NULL while there is none */
    struct side sender, receiver;
    uint64_t posted, completed;
    atomic_ulong received;
} streams[UTIL_COUNT(kinds)];

static struct ibv_comp_channel *channel;
static atomic_bool finished;
static atomic_ulong events;

#define for_each_stream(each) \
    for (struct stream * (each) = streams; (each) < streams + UTIL_COUNT(streams); (each)++)

static uint32_t length_of(const struct stream *stream, uint64_t number)
{
    return util_seeded(&number) % (number % 2                         ? 32
                                   : stream->kind->type == IBV_QPT_RC ? SLOT
                                                                      : DATAGRAM);
}

static size_t slot_of(uint64_t number)
{
    return number % WINDOW * SLOT;
}

static void check_message(const struct stream *stream, const uint8_t *got, uint64_t number)
{
    uint8_t wanted[SLOT];

    rig_fill(wanted, length_of(stream, number), number);
    SAME(got, wanted, length_of(stream, number));
}

static void send_one(struct stream *stream, uint64_t number)
{
    struct end *end = stream->sender.end;
    uint32_t length = length_of(stream, number);
    size_t slot = slot_of(number);

    rig_fill(end->data + slot, length, number);
    if (!stream->kind->one_sided) {
        POST(end, SEND, .id = number, .local = slot, .length = length);
        return;
    }
    POST(end, RDMA_WRITE, .local = slot, .remote = slot, .length = length, .unsignalled = true);
    POST(end, RDMA_READ, .id = number, .local = (size_t)WINDOW * SLOT + slot, .remote = slot,
         .length = length);
}

static void drive_sender(struct stream *stream)
{
    struct end *end = stream->sender.end;
    struct ibv_wc wc;

    while (stream->posted < UTIL_MIN(stream->completed, stream->received) + WINDOW)
        send_one(stream, stream->posted++);
    while (ibv_poll_cq(end->send_cq, 1, &wc)) {
        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.wr_id, stream->completed++);
        if (stream->kind->one_sided)
            check_message(stream, end->data + (size_t)WINDOW * SLOT + slot_of(wc.wr_id),
                          stream->received++);
    }
}

static void drive_receiver(struct stream *stream)
{
    struct end *end = stream->receiver.end;
    uint32_t header = stream->kind->type == IBV_QPT_UD ? RIG_GRH : 0;
    struct ibv_wc wc;

    if (stream->kind->one_sided)
        return;
    if (stream->kind->events)
        OK(ibv_req_notify_cq(end->recv_cq, 0));
    while (ibv_poll_cq(end->recv_cq, 1, &wc)) {
        uint64_t number = stream->received;

        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.byte_len, header + length_of(stream, number));
        check_message(stream, end->data + slot_of(number) + header, number);
        RECEIVE(end, .local = slot_of(number), .length = SLOT);
        stream->received++;
    }
}

static void drive(struct stream *stream, struct side *side, unsigned worker)
{
    if (side->owner != worker || pthread_mutex_trylock(&side->lock))
        return;
    if (stream->kind)
        (side == &stream->sender ? drive_sender : drive_receiver)(stream);
    pthread_mutex_unlock(&side->lock);
}

/* All workers read the one channel. */
static void take_event(void)
{
    struct ibv_cq *cq;
    void *context;

    if (ibv_get_cq_event(channel, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
        events++;
    }
}

static void *work(void *argument)
{
    unsigned me = (unsigned)(uintptr_t)argument;

    for (unsigned pass = 0; !finished; pass++) {
        for_each_stream (stream) {
            drive(stream, &stream->sender, me);
            drive(stream, &stream->receiver, me);
        }
        take_event();
        if (pass % 64 == 0)
            usleep(20);
    }
    return NULL;
}

/* The main thread */

static void make_stream(struct stream *stream, const struct kind *kind)
{
    struct setup sender = SETUP(.type = kind->type, .retries = 0, .timeout = 20), receiver = sender;

    receiver.recv_cq = rig_cq(64, kind->events ? channel : NULL);
    receiver.send_cq = kind->one_cq ? receiver.recv_cq : NULL;
    receiver.srq = kind->srq ? rig_srq(rig.pd, WINDOW) : NULL;

    struct pair pair = rig_pair(sender, receiver);

    for (uint64_t number = 0; number < WINDOW && !kind->one_sided; number++)
        RECEIVE(pair.b, .local = slot_of(number), .length = SLOT);
    stream->sender.end = pair.a;
    stream->receiver.end = pair.b;
    stream->posted = stream->completed = 0;
    stream->received = 0;
    stream->kind = kind;
}

/* Destroys the streams in mid-flight, and makes new ones unless the test has finished. */
static void replace_streams(void)
{
    for_each_stream (stream) {
        pthread_mutex_lock(&stream->sender.lock);
        pthread_mutex_lock(&stream->receiver.lock);
        stream->kind = NULL;
    }
    rig_release_all();
    for_each_stream (stream) {
        const struct kind *kind = &kinds[stream - streams];

        if (!finished && (!rig.iwarp || kind->type == IBV_QPT_RC))
            make_stream(stream, kind);
        pthread_mutex_unlock(&stream->sender.lock);
        pthread_mutex_unlock(&stream->receiver.lock);
    }
}

/* From the moment a region is deregistered its memory is the program's, whichever engine wrote. */
static void deregister_under_writes(void)
{
    struct pair pair = PAIR(.size = SLOT);

    for (int i = 0; i < WINDOW; i++)
        POST(pair.a, RDMA_WRITE, .length = SLOT);
    rig_release(pair.b->mr);
    memset(pair.b->data, 0, SLOT);
    for (int i = 0; i < WINDOW; i++)
        rig_next(pair.a->send_cq);
    ZERO(pair.b->data, SLOT);
}

/* A QP with CQs of two streams, which are likely to be on two engines. */
static void straddle(uint64_t *state)
{
    struct stream *a = &streams[util_seeded(state) % 3], *b = &streams[util_seeded(state) % 3];

    rig_end(SETUP(.send_cq = a->sender.end->send_cq, .recv_cq = b->receiver.end->recv_cq));
}

static void fork_and_exit(void)
{
    int status;
    pid_t child = fork();

    if (!child)
        _exit(ibv_poll_cq(streams[0].sender.end->send_cq, 1, &(struct ibv_wc){0}) < 0);
    CHECK(waitpid(child, &status, 0) == child);
    EQUAL(status, 0);
}

static void disturb(uint64_t round, uint64_t *state)
{
    switch (round % ROUNDS_PER_SET) {
    case 1:
        deregister_under_writes();
        break;
    case 2: /* brings every QP back to the first engine */
        OK(ibv_dealloc_mw(MADE(ibv_alloc_mw(rig.pd, IBV_MW_TYPE_2))));
        break;
    case 3:
        fork_and_exit();
        break;
    case 4:
        straddle(state);
        break;
    default:
        break;
    }
}

/* Lets every stream advance, while regions come and go. */
static void let_run(void)
{
    static uint8_t memory[64];
    uint64_t start = util_now();

    for_each_stream (stream) {
        uint64_t goal = stream->received + LEAST_PER_ROUND;

        while (stream->kind && (stream->received < goal || util_now() < start + ROUND_TIME)) {
            CHECK(util_now() < start + RIG_PATIENCE);
            OK(ibv_dereg_mr(MADE(ibv_reg_mr(rig.pd, memory, sizeof(memory), RIG_ACCESS))));
            usleep(2000);
        }
    }
}

void stress_moving(uint64_t rounds, uint64_t seed)
{
    pthread_t threads[WORKERS];
    uint64_t deadline = util_now() + RIG_PATIENCE;

    channel = MADE(ibv_create_comp_channel(rig.context));
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    for_each_stream (stream) {
        pthread_mutex_init(&stream->sender.lock, NULL);
        pthread_mutex_init(&stream->receiver.lock, NULL);
    }
    for (uintptr_t i = 0; i < WORKERS; i++)
        OK(pthread_create(&threads[i], NULL, work, (void *)i));
    for (uint64_t round = 0; round < rounds || rig_count_engines() < 2; round++) {
        CHECK(round < rounds || util_now() < deadline);
        if (round % ROUNDS_PER_SET == 0)
            replace_streams();
        disturb(round, &seed);
        for_each_stream (stream) {
            stream->sender.owner = util_seeded(&seed) % WORKERS;
            stream->receiver.owner = util_seeded(&seed) % WORKERS;
        }
        let_run();
    }
    finished = true;
    for (size_t i = 0; i < WORKERS; i++)
        OK(pthread_join(threads[i], NULL));
    CHECK(events > 0);
    replace_streams();
    OK(ibv_destroy_comp_channel(channel));
}
