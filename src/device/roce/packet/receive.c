/* Cuts merged datagrams into packets, and checks each ICRC. */
#include "device/capture/capture.h"
#include "device/roce/packet/internal.h"
#include "wire/bytes.h"

enum {
    PAD_BITS = 0x30, /* of the BTH's second byte */
};

void roce_packets_deliver(struct packet_stage *stage, struct roce_arrival *arrival)
{
    roce_receive(stage->roce, arrival);
}

static void note_id(struct packet_stage *stage, const struct verbena_route *route, uint16_t id)
{
    if (util_address_is_ipv4(&route->source))
        ipv4_id_note(&stage->ids, route, id);
}

/* The socket does not show the IPv4 id. Try `*id`, and otherwise solve for it. */
static enum ipv4_id_verdict check_icrc(struct packet_stage *stage,
                                       const struct verbena_route *route, const uint8_t *bytes,
                                       size_t length, uint16_t *id)
{

    uint32_t received = wire_get32le(bytes + length - VERBENA_ICRC_SIZE);
    uint32_t computed = roce_packet_icrc(route, *id, bytes, length);

    if (UTIL_LIKELY(computed == received)) {
        note_id(stage, route, *id);
        return IPV4_ID_GOOD;
    }
    int32_t solved = util_address_is_ipv4(&route->source)
                         ? verbena_icrc_solve_id(&stage->solver, length, *id, computed, received)
                         : -1;
    enum ipv4_id_verdict verdict =
        solved < 0 ? IPV4_ID_DAMAGED
                   : ipv4_id_judge(&stage->ids, route, (uint16_t)solved, bytes, length);

    if (verdict != IPV4_ID_DAMAGED)
        *id = (uint16_t)solved;
    return verdict;
}

void roce_packet_count_dropped(struct packet_stage *stage, const struct verbena_route *route,
                               size_t length)
{
    roce_port_counters(stage->roce)->rx_packets++;
    roce_port_counters(stage->roce)->rx_bytes +=
        roce_outer_bytes(&route->source) - VERBENA_ICRC_SIZE + length;
}

static void UTIL_COLD count_bad(struct packet_stage *stage, uint64_t *counter,
                                const struct verbena_route *route, size_t length)
{
    (*counter)++;
    roce_packet_count_dropped(stage, route, length);
}

static void take_packet(struct packet_stage *stage, const struct verbena_route *route,
                        const uint8_t *bytes, size_t length, uint16_t *id,
                        packet_receiver *receiver)
{
    bool whole = length >= PACKET_BARE_OVERHEAD;
    enum ipv4_id_verdict verdict =
        whole ? check_icrc(stage, route, bytes, length, id) : IPV4_ID_DAMAGED;
    struct roce_arrival arrival;

    if (UTIL_UNLIKELY(capture_active))
        capture_received(route, *id, bytes, length);
    if (UTIL_UNLIKELY(verdict == IPV4_ID_DAMAGED)) {
        count_bad(stage,
                  whole ? &roce_port_counters(stage->roce)->icrc_errors
                        : &roce_port_counters(stage->roce)->malformed_packets,
                  route, length);
        return;
    }
    if (UTIL_UNLIKELY(length % 4 ||
                      verbena_ib_parse(&arrival.packet, bytes, length) == VERBENA_MALFORMED)) {
        count_bad(stage, &roce_port_counters(stage->roce)->malformed_packets, route, length);
        return;
    }
    arrival.route = route;
    arrival.psns = 1;
    arrival.ipv4_id = *id;
    if (UTIL_UNLIKELY(stage->doubt_count))
        roce_doubts_follow(stage, route, *id);
    if (UTIL_LIKELY(verdict == IPV4_ID_GOOD))
        receiver(stage, &arrival);
    else if (length > ROCE_MAX_PACKET)
        count_bad(stage, &roce_port_counters(stage->roce)->malformed_packets, route, length);
    else
        roce_doubt_add(stage, &arrival, bytes, length, receiver);
}

/* Whether a packet of `size` bytes is a Middle that could be full at some MTU. */
static bool may_start_train(const uint8_t *bth, size_t size)
{
    const struct verbena_opcode *opcode = &verbena_opcodes[bth[0]];
    size_t mtu = size - PACKET_BARE_OVERHEAD;

    return (opcode->flags & (VERBENA_PAYLOAD | VERBENA_FIRST | VERBENA_LAST)) == VERBENA_PAYLOAD &&
           opcode->header_length == VERBENA_BTH_SIZE && mtu >= 256 && mtu <= ROCE_MAX_MTU &&
           !(mtu & (mtu - 1)) && !(bth[1] & PAD_BITS);
}

/* Delivers the sound Middles at the start of `count` packets as one burst. Returns their number. */
static uint32_t take_train(struct packet_stage *stage, const struct verbena_route *route,
                           const uint8_t *bytes, size_t size, size_t count, uint16_t id,
                           packet_receiver *receiver)
{

    if (count < 2 || capture_active || !may_start_train(bytes, size))
        return 0;
    uint32_t mtu = (uint32_t)size - PACKET_BARE_OVERHEAD;
    struct packet_train train = {route, bytes, id, mtu,
                                 (uint32_t)UTIL_MIN(count, sizeof(stage->joined) / mtu)};
    uint32_t taken = roce_train_check(stage, &train, stage->joined);
    struct roce_arrival arrival = {.route = route, .psns = taken, .ipv4_id = id};

    if (!taken)
        return 0;
    if (UTIL_UNLIKELY(stage->doubt_count))
        roce_doubts_follow(stage, route, id);
    note_id(stage, route, id);
    note_id(stage, route, (uint16_t)(id + taken - 1));
    verbena_ib_parse(&arrival.packet, bytes + (taken - 1) * size, size);
    arrival.packet.psn = (arrival.packet.psn - (taken - 1)) & VERBENA_PSN_MASK;
    arrival.packet.payload = stage->joined;
    arrival.packet.payload_length = taken * mtu;
    receiver(stage, &arrival);
    return taken;
}

static bool is_request_and_ack(const uint8_t *first, const uint8_t *second)
{
    return (verbena_opcodes[first[0]].flags & VERBENA_REQUEST) &&
           verbena_opcodes[second[0]].kind == VERBENA_KIND_ACK;
}

void roce_packets_receive(struct packet_stage *stage, const struct verbena_route *route,
                          const uint8_t *bytes, size_t length, size_t segment_size,
                          packet_receiver *receiver)
{
    size_t size = segment_size && segment_size < length ? segment_size : length;
    uint16_t id = 0;

    if (!stage->roce->device->port_active)
        return;
    /*
     * A delayed ACK follows the reply to its message in one batch. It is taken first, so that
     * completions come in the order that programs know from adapters.
     */
    if (length > size && length <= 2 * size && is_request_and_ack(bytes, bytes + size)) {
        take_packet(stage, route, bytes + size, length - size, &(uint16_t){1}, receiver);
        length = size;
    }
    size_t offset = 0;
    do {
        size_t left = length - offset;
        uint32_t taken =
            left > size ? take_train(stage, route, bytes + offset, size, left / size, id, receiver)
                        : 0;

        if (!taken) {
            take_packet(stage, route, bytes + offset, UTIL_MIN(size, left), &id, receiver);
            taken = 1;
        }
        id += taken;
        offset += taken * size;
    } while (offset < length);
}

void roce_packets_receive_done(struct packet_stage *stage)
{
    if (UTIL_UNLIKELY(stage->doubt_count))
        roce_doubts_review(stage);
    if (UTIL_UNLIKELY(capture_active))
        capture_flush();
    roce_receive_done(stage->roce);
}
