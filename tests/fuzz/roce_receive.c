/* uses: roce */
/*
 * Datagrams for live RC, UC and UD QPs, from the ICRC check onwards. An input is a row of records:
 * a byte of flags, a length of two bytes, and a packet. The flags choose the QP, and which fields
 * are put right, since no fuzzer guesses a key or an ICRC. The registered memory is a heap block of
 * its own, so that AddressSanitizer sees any access beyond it.
 */
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(bugprone-suspicious-include): a fuzz target is one file
#include "device/roce/endpoint.c"
#include "device/roce/simulation.c"
// NOLINTEND(bugprone-suspicious-include)
#include "device/roce/packet/internal.h"
#include "wire/bytes.h"

enum {
    SIZE = 2048,
    RECORD_HEADER = 3,
    QPS = 3
};
enum {
    WHICH_QP = 3,
    FIX_PSN = 4,
    FIX_KEYS = 8,
    BAD_ICRC = 16,
    IN_SEGMENTS = 32,
    WAIT = 64,
    OTHER_SOURCE = 128
};

static struct simulation_host *const receiver = &simulation_hosts[0];

static bool lose_all(const struct verbena_ib *packet)
{
    return false;
}

static void prepare(struct endpoint *end, enum ibv_qp_type type)
{
    static const enum ibv_wr_opcode outstanding[] = {IBV_WR_SEND, IBV_WR_RDMA_READ,
                                                     IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_WRITE,
                                                     IBV_WR_RDMA_READ};

    endpoint_open(end, 0, type, calloc(1, SIZE), SIZE);
    endpoint_connect(end, 7, &(struct endpoint_settings){IBV_MTU_256, 0xfffffe, 14, 2, 1, 1, 2});
    endpoint_receive(end, 0, 0, 700);
    endpoint_receive(end, 1, SIZE - 60, 60);
    for (size_t i = 0; type == IBV_QPT_RC && i < UTIL_COUNT(outstanding); i++) {
        uint32_t length = outstanding[i] == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 600;

        endpoint_post(end, (struct ibv_send_wr){.opcode = outstanding[i]}, SIZE - length, length);
    }
}

static void put_right(const struct endpoint *end, unsigned flags, uint8_t *bytes, size_t length)
{
    struct verbena_ib packet;

    if (verbena_ib_parse(&packet, bytes, length))
        return;
    packet.dest_qp = end->qp->qp_num;
    packet.pkey = VERBS_PKEY;
    if (flags & FIX_PSN)
        packet.psn = (0xfffffe + packet.psn % 16) & VERBENA_PSN_MASK;
    if (flags & FIX_KEYS) {
        packet.rkey = end->mr->rkey;
        packet.qkey = ENDPOINT_QKEY;
        packet.address = (uintptr_t)end->memory + (int16_t)packet.address;
    }
    verbena_ib_build(bytes, &packet);
}

/* A lone BTH stands for a datagram of several full packets that start with it. */
static void take_train(const struct verbena_route *route, const uint8_t *bth, uint32_t count)
{
    static const uint8_t payload[SIZE];
    const size_t size = 256 + PACKET_BARE_OVERHEAD;
    uint8_t *packets = malloc(count * size);

    roce_train_build(&receiver->stage, &(struct packet_train){route, bth, 0, 256, count}, packets,
                     payload);
    roce_packets_receive(&receiver->stage, route, packets, count * size, size,
                         roce_packets_deliver);
    free(packets);
}

static void deliver_record(const struct endpoint *end, unsigned flags, const uint8_t *data,
                           size_t length)
{
    uint8_t *bytes = memcpy(malloc(length + !length), data, length);
    struct verbena_route route = {simulation_hosts[1].address.address, receiver->address.address};
    route.source.s6_addr[15] ^= !!(flags & OTHER_SOURCE);
    put_right(end, flags, bytes, length);
    if (!(flags & BAD_ICRC) && length >= VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE)
        wire_put32le(bytes + length - VERBENA_ICRC_SIZE,
                     verbena_icrc_begin(&route, 0, length, bytes, length - VERBENA_ICRC_SIZE));
    engine_enter(&receiver->engine);
    if (flags & IN_SEGMENTS && length == PACKET_BARE_OVERHEAD)
        take_train(&route, bytes, 1 + data[length - 1] % (SIZE / 256));
    else
        roce_packets_receive(&receiver->stage, &route, bytes, length,
                             flags & IN_SEGMENTS && length ? data[length - 1] : 0,
                             roce_packets_deliver);
    roce_packets_receive_done(&receiver->stage);
    engine_leave(&receiver->engine);
    free(bytes);
    if (flags & WAIT)
        simulation_run_for(70 * UTIL_MS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const enum ibv_qp_type types[QPS] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    struct endpoint ends[QPS];

    simulation_start(0, &(struct simulation_weather){0});
    simulation_filter = lose_all;
    for (int i = 0; i < QPS; i++)
        prepare(&ends[i], types[i]);
    while (size >= RECORD_HEADER) {
        size_t length = UTIL_MIN((size_t)(data[1] | data[2] << 8), size - RECORD_HEADER);

        deliver_record(&ends[(data[0] & WHICH_QP) % QPS], data[0], data + RECORD_HEADER, length);
        data += RECORD_HEADER + length;
        size -= RECORD_HEADER + length;
    }
    for (int i = 0; i < QPS; i++) {
        endpoint_close(&ends[i]);
        free(ends[i].memory);
    }
    return 0;
}
