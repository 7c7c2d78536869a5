/* Trains of packets, against the parser library's ICRC over each whole packet. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/util/random.h"
#include "device/roce/packet/internal.h"
#include "simulation.h"
#include "wire/bytes.h"

enum {
    COUNT = 12,
    MTU = 1024,
    SIZE = MTU + PACKET_BARE_OVERHEAD,
    FIRST_PSN = 0xfffffb,
    MOST = COUNT * (ROCE_MAX_MTU + PACKET_BARE_OVERHEAD),
};

static uint8_t packets[MOST];
static uint8_t payload[MOST], received[MOST];
static struct verbena_route route;
static struct packet_stage *const stage = &simulation_hosts[0].stage;

static struct burst {
    uint32_t psn, psns;
    bool ack_request;
} bursts[COUNT];
static unsigned burst_count;

static void build(bool ipv4, uint32_t mtu, uint16_t id)
{
    uint8_t bth[VERBENA_IB_HEADERS_MAX];
    uint64_t seed = mtu;

    for (size_t i = 0; i < sizeof(payload); i++)
        payload[i] = (uint8_t)util_seeded(&seed);
    route = (struct verbena_route){
        .source = ipv4 ? util_address_from_ipv4("\12\0\0\1") : in6addr_loopback,
        .destination = ipv4 ? util_address_from_ipv4("\12\0\0\2") : in6addr_loopback,
        .source_port = 50000 + (id > 0), /* a sender whose ids count up is another */
        .destination_port = VERBENA_ROCE_PORT};
    verbena_ib_build(bth, &(struct verbena_ib){.opcode = VERBENA_RC | VERBENA_OP_WRITE_MIDDLE,
                                               .pkey = VERBS_PKEY,
                                               .dest_qp = 0x123456,
                                               .psn = FIRST_PSN});
    roce_train_build(stage, &(struct packet_train){&route, bth, id, mtu, COUNT}, packets, payload);
}

static uint32_t icrc_of(const uint8_t *packet, size_t size, uint16_t id)
{
    return verbena_icrc_begin(&route, id, size, packet, size - VERBENA_ICRC_SIZE);
}

static void each_packet_has_its_psn_payload_and_icrc(void **unused)
{
    for (int ipv4 = 0; ipv4 < 2; ipv4++) {
        for (size_t mtu = 256; mtu <= ROCE_MAX_MTU; mtu *= 2) {
            size_t size = mtu + PACKET_BARE_OVERHEAD;

            build(ipv4, mtu, 250);
            for (unsigned i = 0; i < COUNT; i++) {
                struct verbena_ib packet;

                assert_int_equal(verbena_ib_parse(&packet, packets + i * size, size), VERBENA_OK);
                assert_int_equal(packet.psn, (FIRST_PSN + i) & VERBENA_PSN_MASK);
                assert_false(packet.ack_request);
                assert_memory_equal(packet.payload, payload + i * mtu, mtu);
                assert_int_equal(packet.icrc, icrc_of(packets + i * size, size, 250 + i));
            }
        }
    }
}

static void note(struct packet_stage *unused, struct roce_arrival *arrival)
{
    const struct verbena_ib *packet = &arrival->packet;
    size_t index = (packet->psn - FIRST_PSN) & VERBENA_PSN_MASK;

    assert_int_equal(packet->payload_length, arrival->psns * MTU);
    if (index < COUNT)
        memcpy(received + index * MTU, packet->payload, packet->payload_length);
    bursts[burst_count++] = (struct burst){index, arrival->psns, packet->ack_request};
}

static void take(void)
{
    burst_count = 0;
    roce_packets_receive(stage, &route, packets, (size_t)COUNT * SIZE, SIZE, note);
    roce_packets_receive_done(stage);
}

static void expect_burst(unsigned number, uint32_t index, uint32_t psns)
{
    assert_int_equal(bursts[number].psn, index);
    assert_int_equal(bursts[number].psns, psns);
}

/* Changes one byte of packet `index`, and gives it the ICRC that goes with that. */
static void rewrite(size_t index, size_t byte, uint8_t change)
{
    uint8_t *packet = packets + index * SIZE;

    packet[byte] ^= change;
    wire_put32le(packet + SIZE - VERBENA_ICRC_SIZE, icrc_of(packet, SIZE, index));
}

static void a_datagram_of_middles_arrives_as_one_burst(void **unused)
{
    for (int ipv4 = 0; ipv4 < 2; ipv4++) {
        build(ipv4, MTU, 0);
        take();
        assert_int_equal(burst_count, 1);
        expect_burst(0, 0, COUNT);
        assert_memory_equal(received, payload, (size_t)COUNT * MTU);
    }
}

static void the_first_packet_gives_away_an_unexpected_id(void **unused)
{
    build(true, MTU, 0xfffa);
    take();
    assert_int_equal(burst_count, 2);
    expect_burst(1, 1, COUNT - 1);
}

static void any_flipped_bit_loses_its_packet_and_no_other(void **unused)
{
    build(true, MTU, 0);
    for (size_t bit = 0; bit < 8 * (size_t)SIZE; bit++) {
        uint64_t errors = roce_port_counters(stage->roce)->icrc_errors;

        if (bit / 8 == 4) /* FECN and BECN, which the ICRC leaves out */
            continue;
        packets[5 * (size_t)SIZE + bit / 8] ^= 1 << bit % 8;
        take();
        packets[5 * (size_t)SIZE + bit / 8] ^= 1 << bit % 8;
        assert_int_equal(roce_port_counters(stage->roce)->icrc_errors, errors + 1);
        assert_int_equal(burst_count, 2);
        expect_burst(0, 0, 5);
        expect_burst(1, 6, COUNT - 6);
    }
}

static void another_qp_or_psn_is_not_joined(void **unused)
{
    for (size_t byte = 7; byte <= 11; byte += 4) {
        build(true, MTU, 0);
        rewrite(5, byte, 0x40);
        take();
        assert_int_equal(burst_count, 3);
        expect_burst(0, 0, 5);
        expect_burst(2, 6, COUNT - 6);
    }
}

static void a_request_for_an_ack_ends_its_burst(void **unused)
{
    build(true, MTU, 0);
    rewrite(5, 8, 0x80);
    take();
    assert_int_equal(burst_count, 2);
    expect_burst(0, 0, 6);
    assert_true(bursts[0].ack_request && !bursts[1].ack_request);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_packet_has_its_psn_payload_and_icrc),
        cmocka_unit_test(a_datagram_of_middles_arrives_as_one_burst),
        cmocka_unit_test(the_first_packet_gives_away_an_unexpected_id),
        cmocka_unit_test(any_flipped_bit_loses_its_packet_and_no_other),
        cmocka_unit_test(another_qp_or_psn_is_not_joined),
        cmocka_unit_test(a_request_for_an_ack_ends_its_burst),
    };

    simulation_start(0, &(struct simulation_weather){0});
    return cmocka_run_group_tests(tests, NULL, NULL);
}
