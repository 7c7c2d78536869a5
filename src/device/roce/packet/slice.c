/*
 * Slices bursts into packets. The ICRC is that of the copy, so it holds even while the program
 * changes the memory.
 */
#include "device/fault/fault.h"
#include "device/roce/packet/internal.h"
#include "wire/bytes.h"

struct slicing {
    struct packet_stage *stage;
    struct packet_target target;
    const struct roce_burst *burst;
    bool has_faults;
    uint32_t index, psns; /* the next packet, and how many the burst has */
    const struct iovec *piece;
    size_t taken; /* from that piece */
};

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
    struct packet_stage *stage = slicing->stage;
    struct verbena_ib part;

    roce_slice(slicing->burst, slicing->index++, 1, &part);
    size_t length = verbena_opcodes[part.opcode].header_length + part.payload_length +
                    verbena_ib_pad(part.payload_length) + VERBENA_ICRC_SIZE;
    struct packet_batch *batch =
        slicing->has_faults ? NULL : roce_batch_for(stage, &slicing->target, length, 1);
    uint8_t *at = batch ? batch->bytes + batch->length : stage->unspoiled;

    at += verbena_ib_build(at, &part);
    for (size_t left = part.payload_length, step; left; left -= step) {
        step = UTIL_MIN(left, left_in_piece(slicing));
        at = mempcpy(at, take(slicing, step), step);
    }
    wire_put32(at, 0); /* the pad, and room for the ICRC */
    if (batch)
        roce_batch_seal(stage, batch, length);
    else
        roce_faults_apply(stage, slicing->target, slicing->burst->flow, &part, length);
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
    if (!slicing->piece || slicing->has_faults || !has_bare_bth(slicing, slicing->index))
        return 0;
    uint32_t count = (uint32_t)(left_in_piece(slicing) >> __builtin_ctz(slicing->burst->mtu));

    return count -
           (slicing->index + count == slicing->psns && !has_bare_bth(slicing, slicing->psns - 1));
}

/* Adds such packets to a batch. The first and the last of a burst are each a train of their own. */
static void put_trains(struct slicing *slicing, struct packet_batch *batch, uint32_t count)
{
    uint8_t bth[VERBENA_IB_HEADERS_MAX];
    struct packet_train train = {
        .route = &batch->target.path, .bth = bth, .mtu = slicing->burst->mtu};
    struct verbena_ib part;

    for (; count; count -= train.count) {
        uint32_t before_last = slicing->psns - 1 - slicing->index;

        train.count = slicing->index && before_last ? UTIL_MIN(count, before_last) : 1;
        train.id = (uint16_t)batch->segments;
        roce_slice(slicing->burst, slicing->index, 1, &part);
        verbena_ib_build(bth, &part);
        roce_train_build(slicing->stage, &train, batch->bytes + batch->length,
                         take(slicing, (size_t)train.count * train.mtu));
        roce_batch_add(slicing->stage, batch, train.count,
                       train.count * (train.mtu + PACKET_BARE_OVERHEAD));
        slicing->index += train.count;
    }
}

/* Fills one batch with some of `count` such packets. */
static UTIL_OUT_OF_LINE void put_plain(struct slicing *slicing, uint32_t count)
{
    const struct packet_target *target = &slicing->target;
    uint32_t length = slicing->burst->mtu + PACKET_BARE_OVERHEAD,
             most = roce_batch_capacity(target, length);

    count = UTIL_MIN(count, most);
    struct packet_batch *batch = roce_batch_for(slicing->stage, target, length, count);

    /* If a First with a further header has started that batch, one shorter packet may end it. */
    put_trains(slicing, batch,
               batch->segment_size != length ? 1 : UTIL_MIN(count, most - batch->segments));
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

bool roce_packets_send(struct packet_stage *stage, struct packet_source *source,
                       const struct roce_burst *burst)
{
    uint32_t length = burst->packet.payload_length;
    struct slicing slicing = {
        .stage = stage,
        .target = {source, *burst->path, verbs_lane_of(burst->packet.dest_qp)},
        .burst = burst,
        .has_faults = stage->roce->device->faults.spoils_packets,
        .psns = roce_psns(length, burst->mtu),
        .piece = length ? burst->data->iov : NULL};

    if (UTIL_UNLIKELY(!source || !stage->roce->device->port_active)) {
        roce_port_counters(stage->roce)->send_errors++;
        return true;
    }
    slicing.target.path.source_port = source->port;
    slicing.target.path.destination_port = VERBENA_ROCE_PORT;
    slicing.target.path.flow_label = 0; /* the kernel chooses it */
    return verbs_guarded(slice_burst, &slicing);
}
