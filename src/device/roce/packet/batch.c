/* Gathers packets into batches, and hands those to the capture and the link. */
#include "device/capture/capture.h"
#include "device/roce/packet/internal.h"
#include "wire/bytes.h"

enum {
    MAX_BATCH = 65535 - 40 - 8,
    MAX_SEGMENTS = IPV4_ID_OWN,
    SEND_AT = 60 * 1024, /* enough to be worth a system call while the rest is prepared */
    SHORT_BATCH = 16 * 1024,
};

void roce_packets_init(struct packet_stage *stage, struct roce_device *roce,
                       void (*send)(struct packet_stage *stage, const struct packet_batch *batches,
                                    uint32_t count))
{
    stage->roce = roce;
    stage->send = send;
    roce_faults_init(stage);
}

static uint32_t segment_length(const struct packet_batch *batch, uint32_t index)
{
    return UTIL_MIN(batch->segment_size, batch->length - index * batch->segment_size);
}

struct packet_batch roce_batch_single_out(const struct packet_batch *batch, uint32_t index)
{
    struct packet_batch single = *batch;

    single.bytes += (size_t)index * batch->segment_size;
    single.length = segment_length(batch, index);
    single.segments = 1;
    /* Changing the ICRC by the difference keeps a corrupted packet corrupted. */
    uint8_t *icrc = single.bytes + single.length - VERBENA_ICRC_SIZE;
    wire_put32le(icrc, wire_get32le(icrc) ^
                           roce_packet_icrc(&batch->target.path, (uint16_t)index, single.bytes,
                                            single.length) ^
                           roce_packet_icrc(&batch->target.path, 0, single.bytes, single.length));
    return single;
}

static void capture_batch(const struct packet_batch *batch)
{
    for (uint32_t i = 0; i < batch->segments; i++)
        capture_sent(&batch->target.path, (uint16_t)i,
                     batch->bytes + (size_t)i * batch->segment_size, segment_length(batch, i));
}

static UTIL_OUT_OF_LINE void send_batches(struct packet_stage *stage)
{
    if (UTIL_UNLIKELY(capture_active)) {
        for (uint32_t i = 0; i < stage->batch_count; i++)
            capture_batch(&stage->batches[i]);
        capture_flush();
    }
    stage->send(stage, stage->batches, stage->batch_count);
    stage->staged_bytes = stage->batch_count = 0;
}

void roce_packets_flush(struct packet_stage *stage)
{
    if (stage->batch_count)
        send_batches(stage);
}

/* A batch costs the kernel as much as 30 KiB in it do, so a short last one waits to be filled. */
static UTIL_OUT_OF_LINE void send_all_but_short(struct packet_stage *stage)
{
    struct packet_batch last = stage->batches[stage->batch_count - 1];
    bool stays = last.length <= SHORT_BATCH;

    stage->batch_count -= stays;
    send_batches(stage);
    if (stays) {
        last.bytes = memmove(stage->staged, last.bytes, last.length);
        stage->batches[stage->batch_count++] = last;
        stage->staged_bytes = last.length;
    }
}

void roce_packets_flush_if_large(struct packet_stage *stage)
{
    if (stage->staged_bytes >= SEND_AT)
        send_all_but_short(stage);
}

uint32_t roce_batch_capacity(const struct packet_target *target, size_t length)
{
    return target->source->batches ? UTIL_MIN(MAX_SEGMENTS, MAX_BATCH / (uint32_t)length) : 1;
}

static bool may_extend(const struct packet_batch *batch, const struct packet_target *target,
                       size_t length)
{
    return length <= batch->segment_size &&
           batch->length == batch->segments * batch->segment_size &&
           batch->segments < roce_batch_capacity(target, batch->segment_size) &&
           batch->target.source == target->source && batch->target.lane == target->lane &&
           roce_same_path(&batch->target.path, &target->path);
}

struct packet_batch *roce_batch_for(struct packet_stage *stage, const struct packet_target *target,
                                    size_t length, uint32_t count)
{
    if (UTIL_UNLIKELY(stage->staged_bytes + count * length > sizeof(stage->staged) ||
                      stage->batch_count == PACKET_MAX_BATCHES))
        send_batches(stage);
    struct packet_batch *batch = &stage->batches[stage->batch_count];

    if (stage->batch_count && may_extend(batch - 1, target, length))
        return batch - 1;
    batch->target = *target;
    batch->bytes = stage->staged + stage->staged_bytes;
    batch->segment_size = (uint32_t)length;
    batch->length = batch->segments = 0;
    return batch;
}

void roce_batch_add(struct packet_stage *stage, struct packet_batch *batch, uint32_t packets,
                    uint32_t bytes)
{
    stage->batch_count += batch->segments == 0;
    stage->staged_bytes += bytes;
    batch->segments += packets;
    batch->length += bytes;
}

void roce_batch_seal(struct packet_stage *stage, struct packet_batch *batch, size_t length)
{
    uint8_t *packet = batch->bytes + batch->length;

    wire_put32le(packet + length - VERBENA_ICRC_SIZE,
                 roce_packet_icrc(&batch->target.path, (uint16_t)batch->segments, packet, length));
    roce_batch_add(stage, batch, 1, (uint32_t)length);
}
