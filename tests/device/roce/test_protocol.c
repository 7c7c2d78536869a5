/* Single rules of the RC protocol, on the simulated network, where time and loss are exact. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "endpoint.h"
#include "simulation.h"

enum {
    SIZE = 4 * 1024 * 1024,
    MTU = 1024,
    FIRST_PSN = 100,
    LOG_SIZE = 8192
};

/* IBA 9.7.6.1.3: the timeout is 4.096 microseconds times two to the power of the attribute. */
#define TIMEOUT_14 (UINT64_C(4096) << 14)

static _Alignas(8) uint8_t memory[2][SIZE];
static struct endpoint a, b;
static struct endpoint_settings settings;

static struct seen {
    struct verbena_ib packet;
    uint64_t time;
} seen[LOG_SIZE];
static unsigned seen_count;
static bool (*loses)(const struct verbena_ib *packet);

static bool watch(const struct verbena_ib *packet)
{
    if (seen_count < LOG_SIZE)
        seen[seen_count++] = (struct seen){*packet, simulation_time};
    return !loses || !loses(packet);
}

static unsigned count(uint8_t opcode, int syndrome)
{
    unsigned found = 0;

    for (unsigned i = 0; i < seen_count; i++)
        found += seen[i].packet.opcode == opcode &&
                 (syndrome < 0 || seen[i].packet.syndrome == syndrome);
    return found;
}

static int set_up(void **unused)
{
    simulation_start(1, &(struct simulation_weather){.slicing = 1000, .latency = 10 * UTIL_US});
    simulation_filter = watch;
    seen_count = 0;
    loses = NULL;
    memset(memory, 0, sizeof(memory));
    settings = (struct endpoint_settings){IBV_MTU_1024,   FIRST_PSN,           .timeout = 14,
                                          .retry_cnt = 3, .min_rnr_timer = 14, .rd_atomic = 4};
    endpoint_open(&a, 0, IBV_QPT_RC, memory[0], SIZE);
    endpoint_open(&b, 1, IBV_QPT_RC, memory[1], SIZE);
    return 0;
}

static int tear_down(void **unused)
{
    endpoint_close(&a);
    endpoint_close(&b);
    return 0;
}

static void make_strict(void)
{
    simulation_hosts[0].roce.device->strict = simulation_hosts[1].roce.device->strict = true;
}

static void connect_both(void)
{
    endpoint_connect(&a, b.qp->qp_num, &settings);
    endpoint_connect(&b, a.qp->qp_num, &settings);
}

static void post_from(struct endpoint *from, enum ibv_wr_opcode opcode, uint32_t length)
{
    struct ibv_send_wr wr = {.opcode = opcode, .wr.rdma = {(uintptr_t)b.memory, b.mr->rkey}};

    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.compare_add = 5;
        wr.wr.atomic.rkey = b.mr->rkey;
    }
    endpoint_post(from, wr, 0, length);
}

/* Runs until the endpoint's next send completes. Returns how long that took. */
static uint64_t await(struct endpoint *end, enum ibv_wc_status status)
{
    uint64_t start = simulation_time;
    struct ibv_wc wc;

    while (verbs_poll_cq(end->send_cq, 1, &wc) == 0)
        assert_true(simulation_step());
    assert_int_equal(wc.status, status);
    return simulation_time - start;
}

static bool everything(const struct verbena_ib *packet)
{
    return true;
}

static void silence_uses_up_retry_cnt_one_timeout_at_a_time(void **unused)
{
    connect_both();
    loses = everything;
    post_from(&a, IBV_WR_RDMA_WRITE, 64);
    assert_int_equal(await(&a, IBV_WC_RETRY_EXC_ERR), 4 * TIMEOUT_14);
    assert_true(count(VERBENA_OP_WRITE_ONLY, -1) >= 4);
}

static void a_timeout_of_zero_never_gives_up(void **unused)
{
    settings.timeout = 0;
    connect_both();
    loses = everything;
    post_from(&a, IBV_WR_RDMA_WRITE, 64);
    simulation_run_for(60 * UTIL_SECOND);
    loses = NULL;
    await(&a, IBV_WC_SUCCESS);
}

static bool first_packet_once(const struct verbena_ib *packet)
{
    return seen_count == 1;
}

static bool third_packet_once(const struct verbena_ib *packet)
{
    return packet->psn == FIRST_PSN + 2 && seen_count == 3;
}

static void a_gap_gets_one_nak_and_is_sent_again_from_there(void **unused)
{
    connect_both();
    loses = third_packet_once;
    memset(a.memory, 7, 8 * MTU);
    post_from(&a, IBV_WR_RDMA_WRITE, 8 * MTU);
    assert_true(await(&a, IBV_WC_SUCCESS) < UTIL_MS);
    assert_memory_equal(a.memory, b.memory, 8 * MTU + 1);
    assert_int_equal(count(VERBENA_OP_ACK, VERBENA_NAK_SEQUENCE), 1);
    assert_int_equal(seen[8].packet.psn, FIRST_PSN + 2);
    assert_int_equal(seen[9].packet.psn, FIRST_PSN + 2);
    assert_int_equal(count(VERBENA_OP_WRITE_FIRST, -1), 1);
}

static bool first_atomic_ack(const struct verbena_ib *packet)
{
    return packet->opcode == VERBENA_OP_ATOMIC_ACK && count(VERBENA_OP_ATOMIC_ACK, -1) == 1;
}

static void a_repeated_atomic_is_answered_and_not_run_again(void **unused)
{
    connect_both();
    loses = first_atomic_ack;
    b.memory[0] = 30;
    post_from(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    await(&a, IBV_WC_SUCCESS);
    assert_int_equal(count(VERBENA_OP_FETCH_ADD, -1), 2);
    assert_int_equal(a.memory[0], 30);
    assert_int_equal(b.memory[0], 35);
}

static void strict_rnr_waits_as_told_and_then_fails(void **unused)
{
    settings.rnr_retry = 2;
    connect_both();
    make_strict();
    post_from(&a, IBV_WR_SEND, 64);
    /* Timer code 14 is 1.28 ms (IBA table 45); each try takes a round trip too. */
    assert_int_equal(await(&a, IBV_WC_RNR_RETRY_EXC_ERR), (2 * 1280 + 3 * 20) * UTIL_US);
    assert_int_equal(count(VERBENA_OP_ACK, VERBENA_AETH_RNR | 14), 3);
}

static void a_receive_that_is_late_by_less_than_200_ms_is_forgiven(void **unused)
{
    connect_both();
    post_from(&a, IBV_WR_SEND, 64);
    simulation_run_for(195 * UTIL_MS);
    endpoint_receive(&b, 0, 0, 64);
    await(&a, IBV_WC_SUCCESS);
    post_from(&a, IBV_WR_SEND, 64);
    assert_in_range(await(&a, IBV_WC_RNR_RETRY_EXC_ERR), 200 * UTIL_MS, 202 * UTIL_MS);
}

static void an_ack_during_an_rnr_pause_leaves_the_qp_idle(void **unused)
{
    struct verbena_route route = {0};
    struct ibv_wc wc;

    settings.rnr_retry = 7;
    connect_both();
    post_from(&a, IBV_WR_SEND, 0);
    simulation_run_for(100 * UTIL_US);
    assert_int_equal(count(VERBENA_OP_ACK, VERBENA_AETH_RNR | 14), 1);

    /* A second copy of the Send arrives late, and finds a receive. */
    endpoint_receive(&b, 0, 0, 64);
    route.source = verbs_qp(b.qp)->path.destination;
    roce_receive(&simulation_hosts[1].roce,
                 &(struct roce_arrival){.packet = seen[0].packet, .route = &route, .psns = 1});
    roce_receive_done(&simulation_hosts[1].roce);
    assert_true(await(&a, IBV_WC_SUCCESS) < UTIL_MS);
    simulation_run_for(10 * TIMEOUT_14);
    assert_int_equal(verbs_poll_cq(a.send_cq, 1, &wc), 0);
    assert_int_equal(verbs_qp(a.qp)->state, IBV_QPS_RTS);
}

static void a_read_is_answered_before_a_later_atomic_runs(void **unused)
{
    connect_both();
    b.memory[0] = 30;
    endpoint_post(&a,
                  (struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ,
                                       .wr.rdma = {(uintptr_t)b.memory, b.mr->rkey}},
                  8, 8);
    post_from(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    await(&a, IBV_WC_SUCCESS);
    await(&a, IBV_WC_SUCCESS);
    assert_int_equal(a.memory[8], 30);
    assert_int_equal(b.memory[0], 35);
}

static void one_long_read_needs_only_one_slot_at_the_responder(void **unused)
{
    endpoint_connect(&a, b.qp->qp_num, &settings);
    settings.rd_atomic = 1;
    endpoint_connect(&b, a.qp->qp_num, &settings);
    simulation_start(1, &(struct simulation_weather){.no_room = 500, .latency = 10 * UTIL_US});
    make_strict();
    memset(b.memory, 9, SIZE);
    post_from(&a, IBV_WR_RDMA_READ, SIZE);
    await(&a, IBV_WC_SUCCESS);
    assert_true(memcmp(a.memory, b.memory, SIZE) == 0);
}

static void acks_are_coalesced(void **unused)
{
    connect_both();
    for (int i = 0; i < ENDPOINT_DEPTH; i++)
        post_from(&a, IBV_WR_RDMA_WRITE, 8);
    for (int i = 0; i < ENDPOINT_DEPTH; i++)
        await(&a, IBV_WC_SUCCESS);
    assert_in_range(count(VERBENA_OP_ACK, -1), 1, ENDPOINT_DEPTH / 4);
}

static void the_window_holds_back_a_long_write(void **unused)
{
    connect_both();
    loses = everything;
    post_from(&a, IBV_WR_RDMA_WRITE, SIZE);
    simulation_run_for(UTIL_MS);
    assert_in_range(seen_count, 1, SIZE / MTU / 4);
    loses = NULL;
    await(&a, IBV_WC_SUCCESS);
}

static bool to_nobody(const struct verbena_ib *packet)
{
    return packet->dest_qp == (b.qp->qp_num ^ 0x8000);
}

static void a_dead_qp_does_not_keep_the_window_from_its_neighbours(void **unused)
{
    struct endpoint lonely;

    settings.timeout = 20; /* 4 s */
    connect_both();
    loses = to_nobody;
    endpoint_open(&lonely, 0, IBV_QPT_RC, memory[0], SIZE);
    endpoint_connect(&lonely, b.qp->qp_num ^ 0x8000, &settings);
    post_from(&lonely, IBV_WR_RDMA_WRITE, SIZE);
    post_from(&a, IBV_WR_RDMA_WRITE, 64 * MTU);
    assert_true(await(&a, IBV_WC_SUCCESS) < 200 * UTIL_MS);
    await(&lonely, IBV_WC_RETRY_EXC_ERR);
    endpoint_close(&lonely);
}

/* It takes most of a window that has grown, while nobody else waits. */
static void strand_a_write(struct endpoint *lonely)
{
    struct endpoint_settings patient = settings;

    connect_both();
    post_from(&a, IBV_WR_RDMA_WRITE, SIZE);
    await(&a, IBV_WC_SUCCESS);
    loses = to_nobody;
    patient.timeout = 20; /* 4 s */
    endpoint_open(lonely, 0, IBV_QPT_RC, memory[0], SIZE);
    endpoint_connect(lonely, b.qp->qp_num ^ 0x8000, &patient);
    post_from(lonely, IBV_WR_RDMA_WRITE, 250 * MTU);
    for (int i = 0; i < 3; i++)
        post_from(lonely, IBV_WR_RDMA_WRITE, 250 * MTU);
    simulation_run_for(UTIL_MS);
}

static void nor_from_a_neighbour_that_comes_later(void **unused)
{
    struct endpoint lonely;

    settings.timeout = 20;
    strand_a_write(&lonely);
    post_from(&a, IBV_WR_RDMA_WRITE, SIZE);
    assert_true(await(&a, IBV_WC_SUCCESS) < 200 * UTIL_MS);
    endpoint_close(&lonely);
}

static void waiting_for_the_window_uses_up_no_retry(void **unused)
{
    struct endpoint lonely;

    settings.timeout = 10;
    settings.retry_cnt = 0;
    strand_a_write(&lonely);
    post_from(&a, IBV_WR_RDMA_WRITE, SIZE);
    await(&a, IBV_WC_SUCCESS);
    endpoint_close(&lonely);
}

static void a_timeout_runs_from_the_send_and_not_from_the_post(void **unused)
{
    struct endpoint lonely;

    settings.retry_cnt = 0;
    strand_a_write(&lonely);
    loses = everything;
    seen_count = 0;
    post_from(&a, IBV_WR_RDMA_READ, 100 * MTU);
    await(&a, IBV_WC_RETRY_EXC_ERR);
    unsigned request = 0;
    while (request < seen_count && seen[request].packet.opcode != VERBENA_OP_READ_REQUEST)
        request++;
    assert_true(request < seen_count);
    assert_int_equal(simulation_time - seen[request].time, TIMEOUT_14);
    endpoint_close(&lonely);
}

static void a_read_that_passes_the_window_asks_for_one_packet(void **unused)
{
    struct endpoint lonely;

    settings.timeout = 10;
    strand_a_write(&lonely);
    memset(memory[1], 0x5a, 100 * MTU);
    seen_count = 0;
    post_from(&a, IBV_WR_RDMA_READ, 100 * MTU);
    await(&a, IBV_WC_SUCCESS);
    assert_int_equal(seen[0].packet.opcode, VERBENA_OP_READ_REQUEST);
    assert_int_equal(seen[0].packet.dma_length, MTU);
    assert_memory_equal(memory[0], memory[1], 100 * MTU);
    endpoint_close(&lonely);
}

static void no_more_reads_are_outstanding_than_agreed(void **unused)
{
    connect_both();
    loses = everything;
    for (int i = 0; i < 10; i++)
        post_from(&a, IBV_WR_RDMA_READ, 8);
    simulation_run_for(UTIL_MS);
    assert_int_equal(count(VERBENA_OP_READ_REQUEST, -1), settings.rd_atomic);
}

/* The requester may have four under way, and the responder takes two. */
static void connect_with_unequal_depths(void)
{
    endpoint_connect(&a, b.qp->qp_num, &settings);
    settings.rd_atomic = 2;
    endpoint_connect(&b, a.qp->qp_num, &settings);
}

/* Hands the responder three requests in one round, as a batch or a ring does. */
static void request_three_at_once(enum ibv_wr_opcode opcode)
{
    struct verbena_route route = {.source = verbs_qp(b.qp)->path.destination};

    loses = everything;
    for (int i = 0; i < 3; i++)
        post_from(&a, opcode, 8);
    loses = NULL;
    for (int i = 0; i < 3; i++)
        roce_receive(&simulation_hosts[1].roce,
                     &(struct roce_arrival){.packet = seen[i].packet, .route = &route, .psns = 1});
    roce_receive_done(&simulation_hosts[1].roce);
    await(&a, IBV_WC_SUCCESS);
    await(&a, IBV_WC_SUCCESS);
}

static void strict_refuses_a_read_beyond_max_dest_rd_atomic(void **unused)
{
    connect_with_unequal_depths();
    make_strict();
    request_three_at_once(IBV_WR_RDMA_READ);
    await(&a, IBV_WC_REM_INV_REQ_ERR);
}

static void an_atomic_beyond_max_dest_rd_atomic_is_forgiven_and_counted(void **unused)
{
    connect_with_unequal_depths();
    request_three_at_once(IBV_WR_ATOMIC_FETCH_AND_ADD);
    await(&a, IBV_WC_SUCCESS);
    assert_int_equal(b.memory[0], 15);
    assert_int_equal(verbs_qp(b.qp)->counters->count.read_depth_forgiven, 1);
}

static void a_lost_first_packet_is_not_taken_for_a_wrong_psn(void **unused)
{
    connect_both();
    loses = first_packet_once;
    post_from(&a, IBV_WR_RDMA_WRITE, 8 * MTU);
    util_explaining = true;
    await(&a, IBV_WC_SUCCESS);
    util_explaining = false;
    assert_int_equal(verbs_qp(b.qp)->explained, 0);
}

static void two_devices_move_data_and_count_apart(void **unused)
{
    struct counters_set after[2], before[2];

    for (int i = 0; i < 2; i++)
        before[i] = simulation_counters(simulation_hosts[i].roce.device);
    assert_ptr_not_equal(a.context->device, b.context->device);
    connect_both();
    memset(a.memory, 3, 5000);
    post_from(&a, IBV_WR_RDMA_WRITE, 5000);
    await(&a, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, b.memory, 5001);
    for (int i = 0; i < 2; i++)
        after[i] = simulation_counters(simulation_hosts[i].roce.device);
    assert_int_equal(after[0].tx_payload_bytes - before[0].tx_payload_bytes, 5000);
    assert_int_equal(after[0].rx_payload_bytes, before[0].rx_payload_bytes);
    assert_int_equal(after[1].rx_payload_bytes - before[1].rx_payload_bytes, 5000);
    assert_int_equal(after[1].tx_payload_bytes, before[1].tx_payload_bytes);
}

/* The protocol cannot tell --fault from the network, so a first loss at the tail costs a timeout.
 */
static void an_injected_loss_is_recovered_as_a_real_one_is(void **unused)
{
    struct fault_state *faults = &simulation_hosts[0].roce.device->faults;

    connect_both();
    fault_add(faults, &(struct fault_spec){1, {{.kind = FAULT_DROP, .chance = FAULT_CERTAIN}}}, "",
              0);
    post_from(&a, IBV_WR_RDMA_WRITE, 8);
    assert_int_equal(seen_count, 0);
    fault_add(faults, &(struct fault_spec){1, {{.kind = FAULT_DROP, .chance = 1}}}, "", 0);
    uint64_t taken = await(&a, IBV_WC_SUCCESS);
    *faults = (struct fault_state){0};
    assert_int_equal(taken, TIMEOUT_14 + 20 * UTIL_US);
}

static uint16_t last_id = 1000;

static void arrive_from(const struct in6_addr *source, uint16_t id, struct endpoint *to,
                        struct verbena_ib packet)
{
    struct simulation_host *host = &simulation_hosts[to->host];
    struct verbena_route route = {.source = *source,
                                  .destination = host->address.address,
                                  .source_port = 60000,
                                  .destination_port = VERBENA_ROCE_PORT};
    uint8_t bytes[VERBENA_IB_HEADERS_MAX + 8 + VERBENA_ICRC_SIZE] = {0};

    packet.pkey = VERBENA_PKEY_DEFAULT;
    packet.dest_qp = to->qp->qp_num;
    size_t covered = verbena_ib_build(bytes, &packet) + packet.payload_length;
    size_t length = covered + VERBENA_ICRC_SIZE;

    verbena_icrc_finish(bytes + covered, verbena_icrc_begin(&route, id, length, bytes, covered), 0);
    engine_enter(&host->engine);
    roce_packets_receive(&host->stage, &route, bytes, length, 0, roce_packets_deliver);
    roce_packets_receive_done(&host->stage);
    engine_leave(&host->engine);
}

/* A packet as an adapter sends it, with an IPv4 id that is `jump` beyond the one before. */
static void arrive_after_jump(struct endpoint *to, struct verbena_ib packet, uint16_t jump)
{
    arrive_from(&simulation_hosts[!to->host].address.address, last_id += jump, to, packet);
}

/* With an id that nothing has led its receiver to expect. */
static void arrive_with_new_id(struct endpoint *to, struct verbena_ib packet)
{
    arrive_after_jump(to, packet, 1000);
}

static void answer_once(uint8_t syndrome, uint32_t psn, enum ibv_wc_status status)
{
    loses = everything;
    post_from(&a, IBV_WR_RDMA_WRITE, 8);
    arrive_with_new_id(&a, (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_ACK,
                                               .psn = psn,
                                               .syndrome = syndrome});
    await(&a, status);
}

static void an_ack_or_nak_with_a_new_id_need_not_come_twice(void **unused)
{
    connect_both();
    answer_once(VERBENA_AETH_NO_CREDITS, FIRST_PSN, IBV_WC_SUCCESS);
    answer_once(VERBENA_NAK_REMOTE_ACCESS, FIRST_PSN + 1, IBV_WC_REM_ACCESS_ERR);
}

static void but_one_with_an_unknown_syndrome_is_doubted(void **unused)
{
    connect_both();
    answer_once(VERBENA_AETH_NAK | 9, FIRST_PSN, IBV_WC_RETRY_EXC_ERR);
}

static void with_no_retries_a_request_with_a_new_id_gets_an_rnr_nak(void **unused)
{
    struct verbena_ib send = {
        .opcode = VERBENA_RC | VERBENA_OP_SEND_ONLY, .psn = FIRST_PSN, .payload_length = 8};
    struct ibv_wc wc;

    settings.retry_cnt = 0;
    settings.rnr_retry = 7;
    connect_both();
    endpoint_receive(&b, 1, 0, 8);
    arrive_with_new_id(&b, send);
    assert_int_equal(verbs_poll_cq(b.recv_cq, 1, &wc), 0);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_ACK, VERBENA_AETH_RNR | 1), 1);
    arrive_with_new_id(&b, send);
    assert_int_equal(verbs_poll_cq(b.recv_cq, 1, &wc), 1);
}

static void with_no_retries_a_response_with_a_new_id_is_asked_for_again(void **unused)
{
    settings.retry_cnt = 0;
    connect_both();
    memset(b.memory, 7, 8);
    loses = everything;
    post_from(&a, IBV_WR_RDMA_READ, 8);
    loses = NULL;
    arrive_with_new_id(&a, (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_READ_RESPONSE_ONLY,
                                               .psn = FIRST_PSN,
                                               .payload_length = 8});
    await(&a, IBV_WC_SUCCESS);
    assert_memory_equal(a.memory, b.memory, 8);
}

/* The kernel's iSER initiator on rxe, whose QP would not survive a NAK, sends after a pause. */
static void send_with_new_id_through_cm(void)
{
    struct ibv_wc wc;

    connect_both();
    verbs_qp(b.qp)->transport->note_cm(verbs_qp(b.qp));
    loses = everything;
    endpoint_receive(&b, 1, 0, 8);
    arrive_with_new_id(&b, (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_SEND_ONLY,
                                               .psn = FIRST_PSN,
                                               .payload_length = 8});
    assert_int_equal(verbs_poll_cq(b.recv_cq, 1, &wc), 0);
    assert_int_equal(seen_count, 1);
    assert_int_equal(seen[0].packet.opcode, VERBENA_RC | VERBENA_OP_WRITE_ONLY);
    assert_int_equal(seen[0].packet.psn, FIRST_PSN - 1);
}

/* Returns the number of receives that complete once the peer has acknowledged the empty Write. */
static int received_after_ack(uint16_t jump)
{
    struct ibv_wc wc;

    arrive_after_jump(&b,
                      (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_ACK,
                                          .psn = FIRST_PSN - 1,
                                          .syndrome = VERBENA_AETH_NO_CREDITS},
                      jump);
    return verbs_poll_cq(b.recv_cq, 1, &wc);
}

static void through_the_cm_a_new_id_is_confirmed_by_an_ack_and_not_a_resend(void **unused)
{
    send_with_new_id_through_cm();
    /* Linux's ids may go on by one for each of its ticks. */
    simulation_run_for(200 * UTIL_MS);
    assert_int_equal(received_after_ack(50), 1);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_ACK, VERBENA_NAK_SEQUENCE), 0);
}

static void an_ack_that_does_not_confirm_the_id_leads_to_a_nak(void **unused)
{
    send_with_new_id_through_cm();
    assert_int_equal(received_after_ack(IPV4_ID_STEP + 1), 0);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_ACK, VERBENA_NAK_SEQUENCE), 1);
}

static void a_packet_is_not_held_for_ever(void **unused)
{
    send_with_new_id_through_cm();
    simulation_run_for(60 * UTIL_SECOND);
    assert_int_equal(received_after_ack(1), 0);
}

static void other_senders_doubts_leave_a_held_packet_alone(void **unused)
{
    send_with_new_id_through_cm();
    for (uint8_t host = 100; host < 200; host++) {
        struct in6_addr other = simulation_hosts[0].address.address;

        other.s6_addr[15] = host;
        arrive_from(&other, last_id + 1, &b,
                    (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_SEND_ONLY});
    }
    assert_int_equal(received_after_ack(1), 1);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_ACK, VERBENA_NAK_SEQUENCE), 0);
}

static void a_held_packet_waits_for_every_lock_if_its_qp_has_moved(void **unused)
{
    struct simulation_host *host = &simulation_hosts[1];
    struct roce_device *roce = host->stage.roce;
    struct ibv_wc wc;

    send_with_new_id_through_cm();
    roce->foreign_lanes = UINT64_MAX;
    engine_enter(&host->engine);
    roce_packets_receive_done(&host->stage);
    assert_true(roce->strays.armed);
    assert_int_equal(host->stage.doubt_count, 1);
    engine_timer_cancel(&host->engine, &roce->strays);
    roce->catching_up = true;
    roce_packets_receive_done(&host->stage);
    roce->catching_up = false;
    roce->foreign_lanes = 0;
    engine_leave(&host->engine);
    assert_int_equal(verbs_poll_cq(b.recv_cq, 1, &wc), 0);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_ACK, VERBENA_NAK_SEQUENCE), 1);
}

static void a_doubtful_ack_for_the_empty_write_causes_no_resend(void **unused)
{
    send_with_new_id_through_cm();
    post_from(&b, IBV_WR_SEND, 8);
    assert_int_equal(received_after_ack(IPV4_ID_STEP), 1);
    assert_int_equal(count(VERBENA_RC | VERBENA_OP_SEND_ONLY, -1), 1);
}

static void with_no_retries_at_all_nothing_is_held(void **unused)
{
    struct ibv_wc wc;

    settings.retry_cnt = 0;
    connect_both();
    verbs_qp(b.qp)->transport->note_cm(verbs_qp(b.qp));
    endpoint_receive(&b, 1, 0, 8);
    arrive_with_new_id(&b, (struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_SEND_ONLY,
                                               .psn = FIRST_PSN,
                                               .payload_length = 8});
    assert_int_equal(verbs_poll_cq(b.recv_cq, 1, &wc), 1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(two_devices_move_data_and_count_apart),
        TEST(an_injected_loss_is_recovered_as_a_real_one_is),
        TEST(silence_uses_up_retry_cnt_one_timeout_at_a_time),
        TEST(a_timeout_of_zero_never_gives_up),
        TEST(a_gap_gets_one_nak_and_is_sent_again_from_there),
        TEST(a_repeated_atomic_is_answered_and_not_run_again),
        TEST(strict_rnr_waits_as_told_and_then_fails),
        TEST(a_receive_that_is_late_by_less_than_200_ms_is_forgiven),
        TEST(an_ack_during_an_rnr_pause_leaves_the_qp_idle),
        TEST(a_read_is_answered_before_a_later_atomic_runs),
        TEST(one_long_read_needs_only_one_slot_at_the_responder),
        TEST(strict_refuses_a_read_beyond_max_dest_rd_atomic),
        TEST(an_atomic_beyond_max_dest_rd_atomic_is_forgiven_and_counted),
        TEST(a_lost_first_packet_is_not_taken_for_a_wrong_psn),
        TEST(an_ack_or_nak_with_a_new_id_need_not_come_twice),
        TEST(but_one_with_an_unknown_syndrome_is_doubted),
        TEST(with_no_retries_a_request_with_a_new_id_gets_an_rnr_nak),
        TEST(with_no_retries_a_response_with_a_new_id_is_asked_for_again),
        TEST(through_the_cm_a_new_id_is_confirmed_by_an_ack_and_not_a_resend),
        TEST(an_ack_that_does_not_confirm_the_id_leads_to_a_nak),
        TEST(a_packet_is_not_held_for_ever),
        TEST(other_senders_doubts_leave_a_held_packet_alone),
        TEST(a_held_packet_waits_for_every_lock_if_its_qp_has_moved),
        TEST(a_doubtful_ack_for_the_empty_write_causes_no_resend),
        TEST(with_no_retries_at_all_nothing_is_held),
        TEST(acks_are_coalesced),
        TEST(the_window_holds_back_a_long_write),
        TEST(a_dead_qp_does_not_keep_the_window_from_its_neighbours),
        TEST(nor_from_a_neighbour_that_comes_later),
        TEST(waiting_for_the_window_uses_up_no_retry),
        TEST(a_timeout_runs_from_the_send_and_not_from_the_post),
        TEST(a_read_that_passes_the_window_asks_for_one_packet),
        TEST(no_more_reads_are_outstanding_than_agreed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
