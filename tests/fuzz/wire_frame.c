/* uses: wire */
/* Whole frames of every link type, with their batches and sFlow samples. */
#include <stdlib.h>
#include <verbena/wire.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void touch(const void *bytes, size_t count)
{
    static volatile uint8_t sink;

    if (count)
        sink = ((const uint8_t *)bytes)[0] ^ ((const uint8_t *)bytes)[count - 1];
    (void)sink;
}

static void walk_packets(struct verbena_frame *frame)
{
    struct verbena_packet packet;

    touch(frame->payload, frame->captured);
    while (verbena_frame_next(frame, &packet)) {
        touch(packet.bytes, packet.captured);
        touch(packet.ib.payload, packet.ib.payload_captured);
        if (packet.captured > packet.length ||
            packet.ib.payload_captured > packet.ib.payload_length)
            abort();
    }
}

static void walk_samples(const uint8_t *bytes, size_t count)
{
    struct verbena_sflow_sample sample;
    struct verbena_sflow datagram;
    struct verbena_frame frame;

    verbena_sflow_parse(&datagram, bytes, count);
    while (verbena_sflow_next(&datagram, &sample) > 0) {
        touch(sample.port_name, sample.port_name_length);
        verbena_frame_parse(&frame, sample.link, sample.header, sample.header_length,
                            sample.frame_length);
        walk_packets(&frame);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const int links[] = {1, 0, 101, 113, 197, 242, 247, 276};
    struct verbena_frame frame;

    for (size_t i = 0; i < sizeof(links) / sizeof(links[0]); i++) {
        verbena_frame_parse(&frame, links[i], data, size, size + size % 3 * 700);
        walk_packets(&frame);
        if (frame.protocol == VERBENA_PROTOCOL_SFLOW)
            walk_samples(frame.payload, frame.captured);
    }
    walk_samples(data, size);
    return 0;
}
