/*
 * usage: verbs_stress sharing|moving ROUNDS SEED
 *
 * This is `sharing`; stress_moving.c has the other.
 *
 * Workers share one QP pair, one SRQ and one CQ, and check all their data. Meanwhile wreckers put
 * traffic on QPs of their own, on the same CQ, and destroy those QPs and their regions under it.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "rig/rig.h"
#include "stress.h"

#define WORKERS 3
#define WRECKERS 2
#define SLOT 20000
#define RECEIVES 4
#define WRECKAGE (256U << 10)

/* A completion's id is the index of the worker that waits for it, or one of these. */
enum {
    WRECKED = WORKERS,
    FIRST_RECEIVE,
};

/* Both shared buffers start with this. */
struct shared {
    struct {
        uint64_t counter;
        uint8_t out[SLOT], back[SLOT];
    } workers[WORKERS];
    uint64_t inbox[RECEIVES];
};

#define OFFSET(worker, member) ((uint8_t *)&near->workers[worker].member - (uint8_t *)near)

static struct pair pair;
static struct shared *near;
static struct ibv_cq *cq;
static atomic_uint completed[WORKERS], working = WORKERS;
static atomic_ulong received, ticket_sum;
static uint64_t rounds, seed;

static void post_receive(uint64_t slot)
{
    RECEIVE(pair.b, .id = FIRST_RECEIVE + slot, .length = 8,
            .local = offsetof(struct shared, inbox) + 8 * slot);
}

/* Handles whatever the shared CQ holds, whoever it is for. */
static void dispatch(void)
{
    struct ibv_wc wcs[4];
    int count = ibv_poll_cq(cq, UTIL_COUNT(wcs), wcs);

    CHECK(count >= 0);
    for (const struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
        if (wc->wr_id == WRECKED)
            continue;
        EQUAL(wc->status, IBV_WC_SUCCESS);
        if (wc->wr_id < WORKERS) {
            completed[wc->wr_id]++;
            continue;
        }
        ticket_sum += ((struct shared *)pair.b->data)->inbox[wc->wr_id - FIRST_RECEIVE];
        post_receive(wc->wr_id - FIRST_RECEIVE);
        received++;
    }
    if (!count)
        usleep(20);
}

static void await(size_t worker)
{
    uint64_t deadline = util_now() + RIG_PATIENCE;

    while (!completed[worker]) {
        CHECK(util_now() < deadline);
        dispatch();
    }
    completed[worker]--;
}

static void *work(void *argument)
{
    size_t me = (uintptr_t)argument;
    uint64_t state = seed + me;

    for (uint64_t round = 0; round < rounds; round++) {
        uint32_t length = util_seeded(&state) % SLOT;

        rig_fill(near->workers[me].out, length, state);
        POST(pair.a, RDMA_WRITE, .id = me, .local = OFFSET(me, out), .remote = OFFSET(me, out),
             .length = length, .unsignalled = true);
        POST(pair.a, RDMA_READ, .id = me, .local = OFFSET(me, back), .remote = OFFSET(me, out),
             .length = length, .unsignalled = true);
        POST(pair.a, ATOMIC_FETCH_AND_ADD, .id = me, .local = OFFSET(me, counter), .length = 8,
             .operand = 1);
        await(me);
        SAME(near->workers[me].back, near->workers[me].out, length);
        POST(pair.a, SEND, .id = me, .local = OFFSET(me, counter), .length = 8);
        await(me);
    }
    working--;
    return NULL;
}

static void wreck_once(uint64_t *state)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
    struct setup setup = SETUP(.send_cq = cq, .recv_cq = cq, .size = WRECKAGE);
    struct end *ends[] = {rig_end(setup), rig_end(setup)};

    rig_join(ends[0], ends[1]);
    for (size_t i = 0; i < 6; i++) {
        RECEIVE(ends[!(i % 2)], .id = WRECKED, .length = WRECKAGE);
        OK(rig_send(ends[i % 2], (struct work){opcodes[util_seeded(state) % 3], .id = WRECKED,
                                               .length = util_seeded(state) % WRECKAGE}));
    }
    for (uint64_t polls = util_seeded(state) % 4; polls; polls--)
        dispatch();

    struct end *victim = ends[util_seeded(state) % 2];

    switch (util_seeded(state) % 4) {
    case 0:
        /* From here on the memory is the program's again, as the sanitizers will check. */
        rig_release(victim->mr);
        memset(victim->data, 0, WRECKAGE);
        break;
    case 1:
        rig_release(victim->qp);
        memset(victim->data, 0, WRECKAGE);
        break;
    default:
        OK(rig_move(victim, util_seeded(state) % 2 ? IBV_QPS_ERR : IBV_QPS_RESET));
    }
    for (int i = 0; i < 8; i++)
        dispatch();
    rig_release_all();
}

static void *wreck(void *argument)
{
    uint64_t state = seed + (uintptr_t)argument;

    for (uint64_t round = 0; round < rounds / 8 || (working && round < rounds); round++)
        wreck_once(&state);
    return NULL;
}

static void stress_sharing(void)
{
    pthread_t threads[WORKERS + WRECKERS];

    cq = rig_cq(16384, NULL);
    pair = rig_pair(
        SETUP(.send_cq = cq, .size = sizeof(struct shared)),
        SETUP(.recv_cq = cq, .size = sizeof(struct shared), .srq = rig_srq(rig.pd, RECEIVES)));
    near = (struct shared *)pair.a->data;
    for (uint64_t slot = 0; slot < RECEIVES; slot++)
        post_receive(slot);
    for (uintptr_t i = 0; i < UTIL_COUNT(threads); i++)
        OK(pthread_create(&threads[i], NULL, i < WORKERS ? work : wreck, (void *)i));
    for (size_t i = 0; i < UTIL_COUNT(threads); i++)
        OK(pthread_join(threads[i], NULL));

    /* Each addition drew another ticket, and each ticket was sent once. */
    uint64_t total = WORKERS * rounds, deadline = util_now() + RIG_PATIENCE;

    while (received < total && util_now() < deadline)
        dispatch();
    EQUAL(received, total);
    EQUAL(ticket_sum, total * (total - 1) / 2);
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    rounds = strtoull(argv[2], NULL, 0);
    seed = strtoull(argv[3], NULL, 0);
    rig_open(NULL);
    if (strcmp(argv[1], "moving") == 0)
        stress_moving(rounds, seed);
    else
        stress_sharing();
    rig_close();
    return 0;
}
