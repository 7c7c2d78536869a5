/* Seeded round trips: random headers survive building and parsing. SEED chooses other ones. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <verbena/wire.h>

#include "common/util/random.h"

#define ROUNDS 3000

static uint64_t seed;

static uint32_t below(uint32_t limit)
{
    return (uint32_t)(util_seeded(&seed) % limit);
}

static void scramble(void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)below(256);
}

static struct verbena_route random_route(void)
{
    struct verbena_route route;

    scramble(&route, sizeof(route));
    route.destination_port = VERBENA_ROCE_PORT;
    route.hop_limit |= 1;
    route.flow_label &= 0xfffff;
    if (below(2)) {
        memcpy(&route.source, "\0\0\0\0\0\0\0\0\0\0\xff\xff", 12);
        memcpy(&route.destination, &route.source, 12);
        route.flow_label = 0;
    }
    return route;
}

static struct verbena_ib random_packet(void)
{
    struct verbena_ib ib = {.solicited = below(2),
                            .ack_request = below(2),
                            .pkey = below(65536),
                            .dest_qp = below(1 << 24),
                            .psn = below(1 << 24)};

    do
        ib.opcode = (uint8_t)below(256);
    while (!verbena_opcodes[ib.opcode].name);

    unsigned headers = ib.headers = verbena_opcodes[ib.opcode].headers;

#define FILL(header, member, mask) \
    (ib.member = headers & (header) ? util_seeded(&seed) & (mask) : 0)
    FILL(VERBENA_DETH, qkey, UINT32_MAX);
    FILL(VERBENA_DETH, source_qp, 0xffffff);
    FILL(VERBENA_XRCETH, xrc_srq, 0xffffff);
    FILL(VERBENA_FETH, flush_selectivity, 3);
    FILL(VERBENA_FETH, flush_placement, 15);
    FILL(VERBENA_RETH | VERBENA_ATOMIC_ETH, address, UINT64_MAX);
    FILL(VERBENA_RETH | VERBENA_ATOMIC_ETH, rkey, UINT32_MAX);
    FILL(VERBENA_RETH, dma_length, UINT32_MAX);
    FILL(VERBENA_ATOMIC_ETH, swap_add, UINT64_MAX);
    FILL(VERBENA_ATOMIC_ETH, compare, UINT64_MAX);
    FILL(VERBENA_AETH, syndrome, 0xff);
    FILL(VERBENA_AETH, msn, 0xffffff);
    FILL(VERBENA_ATOMIC_ACK_ETH, original, UINT64_MAX);
    FILL(VERBENA_IMMDT, immediate, UINT32_MAX);
    FILL(VERBENA_IETH, invalidate_rkey, UINT32_MAX);
    ib.payload_length = ib.payload_captured = below(300);
    ib.pad = (uint8_t)verbena_ib_pad(ib.payload_length);
    return ib;
}

static void every_opcode_survives_a_whole_frame(void **state)
{
    (void)state;
    for (unsigned round = 0; round < ROUNDS; round++) {
        struct verbena_route route = random_route();
        struct verbena_ib ib = random_packet();
        size_t headers = verbena_opcodes[ib.opcode].header_length;
        size_t length = headers + ib.payload_length + ib.pad + VERBENA_ICRC_SIZE;
        uint16_t id = (uint16_t)below(65536);
        uint8_t bytes[512], *bth = bytes + verbena_route_build_udp(bytes, &route, id, length);
        struct verbena_frame frame;
        struct verbena_packet packet;

        assert_int_equal(verbena_ib_build(bth, &ib), headers);
        scramble(bth + headers, ib.payload_length);
        verbena_icrc_finish(
            bth + headers + ib.payload_length,
            verbena_icrc_begin(&route, id, length, bth, headers + ib.payload_length), ib.pad);
        length += (size_t)(bth - bytes);
        assert_int_equal(verbena_frame_parse(&frame, VERBENA_LINK_ETHERNET, bytes, length, length),
                         0);
        assert_true(verbena_frame_next(&frame, &packet));
        assert_int_equal(packet.icrc, VERBENA_CHECK_GOOD);
        assert_memory_equal(&frame.route, &route, offsetof(struct verbena_route, hop_limit) + 1);
        assert_int_equal(frame.route.flow_label, route.flow_label);
        ib.payload = bth + headers;
        assert_memory_equal(&packet.ib, &ib, offsetof(struct verbena_ib, icrc));
        assert_false(verbena_frame_next(&frame, &packet));
    }
}

static void no_flipped_bit_passes_for_another_ipv4_id(void **state)
{
    static uint8_t bytes[4096 + 28];
    struct verbena_icrc_solver solver = {0};
    struct verbena_route route = {.destination.s6_addr = {[10] = 0xff, 0xff}};
    uint32_t sent = verbena_icrc_begin(&route, 5, sizeof(bytes) + 4, bytes, sizeof(bytes));

    (void)state;
    for (size_t bit = 0; bit < 8 * sizeof(bytes); bit += bit == 31 ? 9 : 1) { /* byte 4 is masked */
        bytes[bit / 8] ^= 1 << bit % 8;

        uint32_t computed = verbena_icrc_begin(&route, 0, sizeof(bytes) + 4, bytes, sizeof(bytes));

        assert_int_equal(verbena_icrc_solve_id(&solver, sizeof(bytes) + 4, 0, computed, sent), -1);
        bytes[bit / 8] ^= 1 << bit % 8;
    }
}

static void every_cm_field_survives(void **state)
{
    (void)state;
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint8_t bytes[VERBENA_MAD_SIZE], data[VERBENA_CM_PRIVATE_MAX];
        struct verbena_cm_field sent, got;
        struct verbena_cm in, out;

        scramble(&in, sizeof(in));
        scramble(data, sizeof(data));
        in.mad.management_class = 0;
        in.mad.attribute = (uint16_t)(VERBENA_CM_REQ + below(9));
        in.info = in.private_data = data;
        in.info_length = (uint8_t)below(VERBENA_CM_INFO_MAX + 1);
        in.private_length = verbena_cm_private_size(in.mad.attribute) + 1;
        assert_int_equal(verbena_cm_build(bytes, &in), 0);
        in.private_length--;
        assert_int_equal(verbena_cm_build(bytes, &in), VERBENA_MAD_SIZE);
        assert_int_equal(verbena_cm_parse(&out, bytes, sizeof(bytes)), 0);
        assert_true(out.mad.transaction_id == in.mad.transaction_id);
        assert_int_equal(out.private_length, in.private_length);
        assert_memory_equal(out.private_data, data, in.private_length);
        for (size_t i = 0; verbena_cm_field(&in, i, &sent) && verbena_cm_field(&out, i, &got);
             i++) {
            if (sent.gid)
                assert_memory_equal(got.gid, sent.gid, 16);
            else
                assert_true(got.value == (sent.value & UINT64_MAX >> (64 - sent.bits)));
        }
    }
}

/* Random bytes under a sound control field, with the reserved fields cleared. */
static size_t random_segment_headers(uint8_t *bytes)
{
    unsigned opcode = below(VERBENA_RDMAP_ATOMIC_RESPONSE + 1);
    const struct verbena_rdmap_operation *operation = &verbena_rdmap_operations[opcode];

    scramble(bytes, VERBENA_DDP_HEADERS_MAX);
    bytes[0] = (uint8_t)(operation->tagged << 7 | below(2) << 6 | 1);
    bytes[1] = (uint8_t)(0x40 | opcode);
    if (!operation->tagged)
        memcpy(bytes + 6, (uint8_t[]){0, 0, 0, operation->queue}, 4);
    if (opcode == VERBENA_RDMAP_ATOMIC_REQUEST)
        memcpy(bytes + 18, (uint8_t[]){0, 0, 0, (uint8_t)below(16)}, 4);
    if (opcode != VERBENA_RDMAP_TERMINATE)
        return operation->header_length;
    memcpy(bytes + 20, (uint8_t[]){0xe0, 0}, 2);
    return operation->header_length + 2 + (bytes[24] & 0x80 ? 14 : 18) + VERBENA_RDMAP_READ_SIZE;
}

static void every_segment_survives_framing_and_markers(void **state)
{
    static uint8_t plain[4096], marked[4200], scratch[VERBENA_FPDU_MAX];

    (void)state;
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint8_t bytes[2048];
        uint32_t position = 4 * below(1 << 20);
        size_t headers = random_segment_headers(bytes), payload = below(1500);
        struct verbena_ddp segment;
        struct verbena_fpdu fpdu;

        scramble(bytes + headers, payload);
        assert_int_equal(verbena_ddp_parse(&segment, bytes, headers + payload, headers + payload),
                         0);
        assert_int_equal(verbena_ddp_check(&segment), 0);
        assert_int_equal(verbena_fpdu_begin(plain, &segment), 2 + headers);
        memcpy(plain + 2 + headers, segment.payload, segment.payload_length);

        size_t size = 2 + headers + payload;
        uint32_t crc = verbena_crc32c(verbena_crc32c(0, plain, 7), plain + 7, size - 7);

        size += verbena_fpdu_finish(plain + size, size, &crc);
        assert_int_equal(verbena_fpdu_parse(&fpdu, plain, size - 1, true), VERBENA_CUT);
        assert_int_equal(verbena_fpdu_parse(&fpdu, plain, size, true), 0);
        assert_int_equal(fpdu.check, VERBENA_CHECK_GOOD);
        assert_int_equal(verbena_fpdu_mark(marked, plain, size, position, true),
                         verbena_fpdu_marked_size(size, position));
        assert_int_equal(
            verbena_fpdu_parse_marked(&fpdu, marked, sizeof(marked), true, position, scratch), 0);
        assert_int_equal(fpdu.check, VERBENA_CHECK_GOOD);
        assert_int_equal(fpdu.ulpdu_length, headers + payload);
        assert_memory_equal(fpdu.ulpdu, bytes, headers + payload);
    }
}

static void mpa_and_iser_headers_survive(void **state)
{
    (void)state;
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint8_t bytes[VERBENA_MPA_FRAME_MAX], built[VERBENA_MPA_FRAME_MAX];
        size_t length = 4 + below(VERBENA_MPA_PRIVATE_MAX - 3);
        struct verbena_iser_header iser;
        struct verbena_mpa mpa;

        scramble(bytes, sizeof(bytes));
        memcpy(bytes, below(2) ? "MPA ID Req Frame" : "MPA ID Rep Frame", 17);
        memcpy(bytes + 16, (uint8_t[]){(uint8_t)(below(16) << 4), 2, length >> 8, length & 0xff},
               4);
        assert_int_equal(verbena_mpa_parse(&mpa, bytes, below(20 + length)), VERBENA_CUT);
        assert_int_equal(verbena_mpa_parse(&mpa, bytes, sizeof(bytes)), 0);
        assert_int_equal(verbena_mpa_build(built, &mpa), 20 + length);
        assert_memory_equal(built, bytes, 20 + length);

        memcpy(bytes, (uint8_t[]){0x1c, 0, 0, 0}, 4);
        assert_int_equal(verbena_iser_header_parse(&iser, bytes, VERBENA_ISER_HEADER_SIZE), 0);
        assert_memory_equal(built, bytes, verbena_iser_header_build(built, &iser));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_opcode_survives_a_whole_frame),
        cmocka_unit_test(no_flipped_bit_passes_for_another_ipv4_id),
        cmocka_unit_test(every_cm_field_survives),
        cmocka_unit_test(every_segment_survives_framing_and_markers),
        cmocka_unit_test(mpa_and_iser_headers_survive),
    };

    seed = getenv("SEED") ? strtoull(getenv("SEED"), NULL, 0) : 1;
    printf("SEED=%llu\n", (unsigned long long)seed);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
