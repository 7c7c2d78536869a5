/*
 * Two RC endpoints work through a random mix of requests, both ways at once, over packets in
 * bad weather, over rings, or changing between the two.
 * Usage: test_roce_simulation [SCHEDULES [FIRST_SEED]]
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/random.h"
#include "endpoint.h"
#include "harness/check.h"
#include "simulation.h"

enum {
    REQUESTS = 24,
    LONGEST = 300 * 1024, /* a Read of three parts */
    AREA = 1024 * 1024,
    /* Each side's memory: what it sends and the peer reads; its own results; the peer's; a counter.
     */
    SOURCE = 0,
    RESULTS = AREA,
    ARRIVED = 2 * AREA,
    COUNTER = 3 * AREA,
    MEMORY = COUNTER + 8,
    UNTOUCHED = 0xee,
    MAX_STEPS = 2000000,
};

struct request {
    enum ibv_wr_opcode opcode;
    uint32_t offset, length; /* the same place in each area */
    uint64_t original;       /* what an atomic must find */
};

struct side {
    struct endpoint end;
    struct request requests[REQUESTS];
    unsigned posted, completed;
    unsigned receives_posted, receives_completed; /* positions in the peer's requests */
    uint32_t used;
    uint64_t count; /* the peer's counter, after all of this side's atomics */
};

static uint64_t schedules = 4000, first_seed = 1, seed;
static _Alignas(8) uint8_t memory[2][MEMORY];
static unsigned wraps;

static void fail_with_seed(void)
{
    fail_msg("seed %" PRIu64, seed);
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

static bool needs_receive(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
           opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static uint32_t choose_length(uint32_t mtu, uint32_t room)
{
    uint32_t kind = simulation_random(400);

    if (kind == 0 && room > 2 * LONGEST)
        return LONGEST - simulation_random(3 * mtu);
    if (kind < 200)
        return (1 + simulation_random(4)) * mtu - 1 + simulation_random(3);
    return kind < 240 ? 0 : simulation_random(kind < 320 ? 64 : 4 * mtu);
}

static void plan(struct side *side, uint32_t mtu)
{
    for (struct request *request = side->requests; request < side->requests + REQUESTS; request++) {
        request->opcode = simulation_random(IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
        request->offset = side->used;
        request->length = is_atomic(request->opcode) ? 8 : choose_length(mtu, AREA - side->used);
        request->original = side->count;
        side->count += is_atomic(request->opcode);
        side->used += util_align(request->length + 1, 8);
    }
    memset(side->end.memory + RESULTS, UNTOUCHED, side->used);
}

static void post(struct side *side, const struct side *peer)
{
    const struct request *request = &side->requests[side->posted];
    bool rd_atomic = request->opcode >= IBV_WR_RDMA_READ;
    uintptr_t base = (uintptr_t)peer->end.memory;
    struct ibv_send_wr wr = {.wr_id = side->posted,
                             .opcode = request->opcode,
                             .send_flags = simulation_random(10) ? 0 : IBV_SEND_FENCE,
                             .imm_data = htobe32(side->posted)};

    if (is_atomic(request->opcode)) {
        wr.wr.atomic.remote_addr = base + COUNTER;
        wr.wr.atomic.rkey = peer->end.mr->rkey;
        wr.wr.atomic.compare_add =
            request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 1 : request->original;
        wr.wr.atomic.swap = request->original + 1;
    } else {
        wr.wr.rdma.remote_addr = base + (rd_atomic ? SOURCE : ARRIVED) + request->offset;
        wr.wr.rdma.rkey = peer->end.mr->rkey;
    }
    if (!rd_atomic && request->length <= ENDPOINT_INLINE && simulation_random(2))
        wr.send_flags |= IBV_SEND_INLINE;
    endpoint_post(&side->end, wr, (rd_atomic ? RESULTS : SOURCE) + request->offset,
                  request->length);
    side->posted++;
}

static unsigned next_receive(const struct side *peer, unsigned position)
{
    while (position < REQUESTS && !needs_receive(peer->requests[position].opcode))
        position++;
    return position;
}

/* The bytes are the sender's, and the one after them is as it was. */
static void check_copy(const struct side *to, size_t area, const struct side *from,
                       const struct request *request)
{
    const uint8_t *copy = to->end.memory + area + request->offset;

    CHECK(memcmp(copy, from->end.memory + SOURCE + request->offset, request->length) == 0);
    CHECK(copy[request->length] == UNTOUCHED);
}

static void reap_sends(struct side *side, struct side *peer)
{
    struct ibv_wc wc;

    while (verbs_poll_cq(side->end.send_cq, 1, &wc) == 1) {
        const struct request *request = &side->requests[side->completed];

        CHECK(wc.status == IBV_WC_SUCCESS);
        CHECK(wc.wr_id == side->completed++);
        if (is_atomic(request->opcode))
            CHECK(memcmp(side->end.memory + RESULTS + request->offset, &request->original, 8) == 0);
        else if (request->opcode == IBV_WR_RDMA_READ)
            check_copy(side, RESULTS, peer, request);
        else
            check_copy(peer, ARRIVED, side, request);
        /* Anything that is placed a second time now shows at the end. */
        if (request->opcode == IBV_WR_RDMA_WRITE)
            memset(peer->end.memory + ARRIVED + request->offset, UNTOUCHED, request->length);
    }
}

static void reap_receives(struct side *side, const struct side *peer)
{
    struct ibv_wc wc;

    while (verbs_poll_cq(side->end.recv_cq, 1, &wc) == 1) {
        unsigned position = next_receive(peer, side->receives_completed);
        const struct request *request = &peer->requests[position];

        CHECK(wc.status == IBV_WC_SUCCESS);
        CHECK(wc.wr_id == position && wc.byte_len == request->length);
        CHECK(request->opcode == IBV_WR_SEND ? !wc.wc_flags : be32toh(wc.imm_data) == position);
        check_copy(side, ARRIVED, peer, request);
        side->receives_completed = position + 1;
    }
}

/* Returns whether the side has anything left to do. */
static bool act(struct side *side, struct side *peer, bool idle)
{
    while (side->posted < REQUESTS && (idle || simulation_random(3) == 0)) {
        post(side, peer);
        idle = false;
    }
    /* Receives come late now and then, so RNR is part of the weather. */
    unsigned position = next_receive(peer, side->receives_posted);
    if (position < REQUESTS && simulation_random(2)) {
        endpoint_receive(&side->end, position, ARRIVED + peer->requests[position].offset,
                         peer->requests[position].length);
        side->receives_posted = position + 1;
    }
    reap_sends(side, peer);
    reap_receives(side, peer);
    return side->completed < REQUESTS || next_receive(peer, side->receives_completed) < REQUESTS;
}

static unsigned some(unsigned most)
{
    return simulation_random(4) ? simulation_random(most) : 0;
}

static void start(struct side *sides)
{
    simulation_start(seed, &(struct simulation_weather){0});
    struct simulation_weather weather = {some(150),
                                         some(100),
                                         some(150),
                                         some(50),
                                         simulation_random(1000),
                                         some(100),
                                         UTIL_US * (1 + simulation_random(200)),
                                         seed % 3 == 1,
                                         seed % 3 == 2 ? 1 + simulation_random(300) : 0};
    struct endpoint_settings settings = {
        .mtu = IBV_MTU_256 + simulation_random(5),
        .psn = simulation_random(2) ? 0xffffff - simulation_random(20) : simulation_random(1 << 24),
        .timeout = 14 + simulation_random(4),
        .retry_cnt = 7,
        .rnr_retry = 7,
        .min_rnr_timer = 1 + simulation_random(12),
        .rd_atomic = 1 + simulation_random(8)};

    simulation_start(~seed, &weather);
    for (int i = 0; i < 2; i++) {
        endpoint_open(&sides[i].end, i, IBV_QPT_RC, memory[i], MEMORY);
        sides[i].end.splits = simulation_random(2);
        plan(&sides[i], 128U << settings.mtu);
        memset(memory[i] + COUNTER, 0, 8);
        memset(memory[!i] + ARRIVED, UNTOUCHED, sides[i].used);
    }
    for (int i = 0; i < 2; i++)
        endpoint_connect(&sides[i].end, sides[!i].end.qp->qp_num, &settings);
}

static void check_end(struct side *side, struct side *peer)
{
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;
    struct ibv_wc wc;

    CHECK(verbs_poll_cq(side->end.send_cq, 1, &wc) == 0 &&
          verbs_poll_cq(side->end.recv_cq, 1, &wc) == 0);
    CHECK(memcmp(peer->end.memory + COUNTER, &side->count, 8) == 0);
    for (const struct request *request = side->requests; request < side->requests + REQUESTS;
         request++)
        for (uint32_t i = 0; request->opcode == IBV_WR_RDMA_WRITE && i < request->length; i += 251)
            CHECK(peer->end.memory[ARRIVED + request->offset + i] == UNTOUCHED);
    verbs_query_qp(side->end.qp, &attr, &init);
    CHECK(attr.qp_state == IBV_QPS_RTS);
    wraps += attr.sq_psn < verbs_qp(side->end.qp)->attr.sq_psn;
}

static void run_schedule(void)
{
    struct side sides[2] = {0};
    bool idle = true;

    start(sides);
    for (unsigned steps = 0;; steps++) {
        bool busy = act(&sides[0], &sides[1], idle);

        if (!act(&sides[1], &sides[0], idle) && !busy)
            break;
        CHECK(steps < MAX_STEPS);
        idle = !simulation_step();
    }
    /* Let the stragglers arrive: neither they nor any timer may change anything. */
    simulation_run_for(10 * UTIL_SECOND);
    check_end(&sides[0], &sides[1]);
    check_end(&sides[1], &sides[0]);
    endpoint_close(&sides[0].end);
    endpoint_close(&sides[1].end);
}

static void every_message_arrives_once_in_order_and_intact(void **unused)
{
    uint64_t filler = 7;

    for (int i = 0; i < 2; i++)
        for (size_t at = 0; at < AREA; at += 8)
            memcpy(&memory[i][SOURCE + at], &(uint64_t){util_seeded(&filler)}, 8);
    print_message("seeds %" PRIu64 " to %" PRIu64 "\n", first_seed, first_seed + schedules - 1);
    for (seed = first_seed; seed < first_seed + schedules; seed++)
        run_schedule();
    if (schedules < 100)
        return;

    /* The weather really was bad, in every way. */
    const struct simulation_totals *totals = &simulation_totals;
    assert_true(totals->single && totals->merged && totals->ring_reads && totals->switches &&
                totals->lost && totals->duplicated && totals->reordered && totals->corrupted);
    assert_true(wraps > schedules / 2);
    for (int i = 0; i < 2; i++) {
        struct counters_set port = simulation_counters(simulation_hosts[i].roce.device);

        assert_true(port.sequence_naks_sent && port.rnr_naks_sent && port.timeouts &&
                    port.duplicates && port.icrc_errors);
        assert_int_equal(port.tx_payload_bytes,
                         simulation_counters(simulation_hosts[!i].roce.device).rx_payload_bytes);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_message_arrives_once_in_order_and_intact)};

    if (argc > 1)
        schedules = strtoull(argv[1], NULL, 0);
    if (argc > 2)
        first_seed = strtoull(argv[2], NULL, 0);
    check_on_failure = fail_with_seed;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
