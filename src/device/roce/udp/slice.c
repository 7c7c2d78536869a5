/*
 * Slices bursts into packets. The ICRC is that of the copy, so it holds even while the program
 * changes the memory.
 */
#include "device/broker/client.h"
#include "device/fault/fault.h"
#include "device/roce/udp/batch.h"
#include "device/roce/udp/run.h"
#include "wire/bytes.h"

struct slicing {
    struct udp_target target;
    const struct roce_burst *burst;
    uint32_t index, psns; /* the next packet, and how many the burst has */
    const struct iovec *piece;
    size_t taken; /* from that piece */
};

static struct udp_batch *batch_for(const struct udp_target *target, size_t length)
{
    roce_udp_make_space(length);
    return roce_udp_open_batch(target, length) ?: roce_udp_new_batch(target, length);
}

/* Adds the packet that has been written at the batch's end, but for its ICRC. */
static void seal(struct udp_batch *batch, size_t length)
{
    uint8_t *packet = batch->bytes + batch->length;

    wire_put32le(packet + length - VERBENA_ICRC_SIZE,
                 roce_packet_icrc(&batch->route, (uint16_t)batch->segments, packet, length));
    roce_udp_add(batch, 1, (uint32_t)length);
}

void roce_udp_send_packet(const struct udp_target *target, const uint8_t *packet, size_t length,
                          uint32_t flip)
{
    struct udp_batch *batch = batch_for(target, length);
    uint8_t *place = memcpy(batch->bytes + batch->length, packet, length - VERBENA_ICRC_SIZE);

    seal(batch, length);
    if (flip)
        place[(flip - 1) / 8] ^= (uint8_t)(1U << (flip - 1) % 8);
}

/* Returns the next `length` bytes of the payload, which the current piece must hold. */
static const uint8_t *take(struct slicing *slicing, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)slicing->piece->iov_base + slicing->taken;

    slicing->taken += length;
    if (slicing->taken == slicing->piece->iov_len) {
        slicing->piece++;
        slicing->taken = 0;
    }
    return bytes;
}

static size_t left_in_piece(const struct slicing *slicing)
{
    return slicing->piece->iov_len - slicing->taken;
}

static void put_packet(struct slicing *slicing)
{
    static uint8_t unspoiled[ROCE_MAX_PACKET];
    struct verbena_ib part;

    roce_slice(slicing->burst, slicing->index++, 1, &part);
    size_t length = verbena_opcodes[part.opcode].header_length + part.payload_length +
                    verbena_ib_pad(part.payload_length) + VERBENA_ICRC_SIZE;
    struct udp_batch *batch =
        TEMPORARY_DEVICE->faults.spoils_packets ? NULL : batch_for(&slicing->target, length);
    uint8_t *at = batch ? batch->bytes + batch->length : unspoiled;

    at += verbena_ib_build(at, &part);
    for (size_t left = part.payload_length, step; left; left -= step) {
        step = UTIL_MIN(left, left_in_piece(slicing));
        at = mempcpy(at, take(slicing, step), step);
    }
    wire_put32(at, 0); /* the pad, and room for the ICRC */
    if (batch)
        seal(batch, length);
    else
        roce_udp_spoil(&slicing->target, unspoiled, length);
}

static bool has_bare_bth(const struct slicing *slicing, uint32_t index)
{
    uint8_t opcode =
        roce_part_opcode(slicing->burst->packet.opcode, index == 0, index + 1 == slicing->psns);

    return verbena_opcodes[opcode].header_length == VERBENA_BTH_SIZE;
}

/* How many of the next packets have a bare BTH, and a full payload from the current piece. */
static uint32_t count_plain(const struct slicing *slicing)
{
    if (!slicing->piece || TEMPORARY_DEVICE->faults.spoils_packets ||
        !has_bare_bth(slicing, slicing->index))
        return 0;
    uint32_t count = (uint32_t)(left_in_piece(slicing) >> __builtin_ctz(slicing->burst->mtu));

    return count -
           (slicing->index + count == slicing->psns && !has_bare_bth(slicing, slicing->psns - 1));
}

/* Adds such packets to a batch. The first and the last of a burst are each a run of their own. */
static void put_runs(struct slicing *slicing, struct udp_batch *batch, uint32_t count)
{
    uint8_t bth[VERBENA_IB_HEADERS_MAX];
    struct udp_run run = {.route = &batch->route, .bth = bth, .mtu = slicing->burst->mtu};
    struct verbena_ib part;

    for (; count; count -= run.count) {
        uint32_t before_last = slicing->psns - 1 - slicing->index;

        run.count = slicing->index && before_last ? UTIL_MIN(count, before_last) : 1;
        run.id = (uint16_t)batch->segments;
        roce_slice(slicing->burst, slicing->index, 1, &part);
        verbena_ib_build(bth, &part);
        roce_run_build(&run, batch->bytes + batch->length,
                       take(slicing, (size_t)run.count * run.mtu));
        roce_udp_add(batch, run.count, run.count * (run.mtu + RUN_OVERHEAD));
        slicing->index += run.count;
    }
}

/* Fills one batch with some of `count` such packets. */
static UTIL_OUT_OF_LINE void put_plain(struct slicing *slicing, uint32_t count)
{
    const struct udp_target *target = &slicing->target;
    uint32_t length = slicing->burst->mtu + RUN_OVERHEAD, most = roce_udp_segments(target, length);

    count = UTIL_MIN(count, most);
    roce_udp_make_space((size_t)count * length);
    struct udp_batch *batch = roce_udp_open_batch(target, length);

    /* A First with a further header has started that batch, and one shorter packet may end it. */
    if (batch && batch->segment_size != length) {
        put_runs(slicing, batch, 1);
        return;
    }
    batch = batch ?: roce_udp_new_batch(target, length);
    put_runs(slicing, batch, UTIL_MIN(count, most - batch->segments));
}

static UTIL_FLAT void slice_burst(void *argument)
{
    struct slicing *slicing = argument;

    while (slicing->index < slicing->psns) {
        uint32_t plain = count_plain(slicing);

        if (plain)
            put_plain(slicing, plain);
        else
            put_packet(slicing);
    }
}

static bool may_send_to(struct roce_peer *peer)
{
    if (UTIL_LIKELY(!peer->local ||
                    broker_may_send(TEMPORARY_DEVICE->broker, &peer->holder, &peer->address)))
        return true;
    util_explain("sent nothing to %s: another user may hold UDP port %d there",
                 util_address_text(&peer->address).text, VERBENA_ROCE_PORT);
    return false;
}

UTIL_OUT_OF_LINE bool roce_udp_send(struct roce_peer *peer, const struct roce_burst *burst)
{
    uint32_t length = burst->packet.payload_length;
    struct slicing slicing = {
        .target = {roce_udp_source_for(peer, &burst->path->source, burst->flow), *burst->path},
        .burst = burst,
        .psns = roce_psns(length, burst->mtu),
        .piece = length ? burst->data->iov : NULL};

    if (UTIL_UNLIKELY(!slicing.target.source || !TEMPORARY_DEVICE->port_active ||
                      !may_send_to(peer))) {
        TEMPORARY_DEVICE->counters.port->send_errors++;
        return true;
    }
    return verbs_guarded(slice_burst, &slicing);
}
