/* The InfiniBand and RoCE packets in a frame: checking them, and splitting an offloaded batch. */
#include <verbena/wire/frame.h>
#include <verbena/wire/icrc.h>

#include "wire/bytes.h"

enum {
    PACKET_MIN = VERBENA_BTH_SIZE + VERBENA_ICRC_SIZE,
    PACKET_MAX = VERBENA_IB_HEADERS_MAX + 4096 + VERBENA_ICRC_SIZE,
    /* Payloads can look like headers. This bounds the checksums spent on one frame. */
    CANDIDATES_MAX = 16,
    WITNESSES = 3,
};

static enum verbena_check verdict(bool good)
{
    return good ? VERBENA_CHECK_GOOD : VERBENA_CHECK_BAD;
}

/* Segment i of a batch leaves the host with its own lengths, and with the batch's IPv4 id plus i.
 */
static uint32_t segment_icrc(const struct verbena_frame *frame, uint32_t index,
                             const uint8_t *bytes, uint32_t length)
{
    return verbena_icrc_begin(&frame->route, (uint16_t)(frame->ip_id + index), length, bytes,
                              length - VERBENA_ICRC_SIZE);
}

static bool segment_is_good(const struct verbena_frame *frame, uint32_t size, uint32_t index)
{
    uint32_t start = size * index;

    if (start + PACKET_MIN > frame->captured)
        return false;

    uint32_t length = (uint32_t)wire_min(size, frame->length - start);
    const uint8_t *bytes = frame->payload + start;

    return start + length <= frame->captured &&
           segment_icrc(frame, index, bytes, length) ==
               wire_get32le(bytes + length - VERBENA_ICRC_SIZE);
}

static bool looks_like_bth(const uint8_t *at, const uint8_t *first)
{
    return at[2] == first[2] && at[3] == first[3] && !(at[1] & 0xf) && !(at[4] & 0x3f) &&
           !(at[8] & 0x7f) && verbena_opcodes[at[0]].name;
}

/* Finds the place where a second BTH stands and one of the first few ICRCs then holds; else 0. */
static uint32_t find_segment_size(const struct verbena_frame *frame)
{
    unsigned candidates = 0;

    for (uint32_t size = PACKET_MIN; size <= PACKET_MAX && candidates < CANDIDATES_MAX &&
                                     size + VERBENA_BTH_SIZE <= frame->captured;
         size += 4) {
        if (!looks_like_bth(frame->payload + size, frame->payload))
            continue;
        candidates++;
        for (uint32_t i = 0; i < WITNESSES; i++)
            if (segment_is_good(frame, size, i))
                return size;
    }
    return 0;
}

static void check_segment(const struct verbena_frame *frame, struct verbena_packet *packet)
{
    struct verbena_icrc_solver solver = {0};

    packet->expected_icrc = segment_icrc(frame, packet->index, packet->bytes, packet->length);
    /* Receive offload may have merged packets whatever their ids, and it keeps only the first. */
    if (packet->expected_icrc != packet->ib.icrc && packet->index &&
        frame->layers & VERBENA_LAYER_IPV4 &&
        verbena_icrc_solve_id(&solver, packet->length, 0, packet->expected_icrc, packet->ib.icrc) >=
            0)
        packet->expected_icrc = packet->ib.icrc;
}

static void check_packet(const struct verbena_frame *frame, struct verbena_packet *packet)
{
    packet->ib.icrc = wire_get32le(packet->bytes + packet->length - VERBENA_ICRC_SIZE);
    if (frame->segment_size)
        check_segment(frame, packet);
    else if (frame->protocol == VERBENA_PROTOCOL_ROCEV2)
        packet->expected_icrc = verbena_icrc_rocev2(frame->network, packet->bytes, packet->length);
    else if (frame->protocol == VERBENA_PROTOCOL_ROCEV1)
        packet->expected_icrc = verbena_icrc_rocev1(frame->network, packet->length);
    else
        packet->expected_icrc = verbena_icrc_native(frame->network, packet->bytes, packet->length);
    packet->icrc = verdict(packet->expected_icrc == packet->ib.icrc);
    if (frame->has_vcrc)
        packet->vcrc = verdict(verbena_vcrc(frame->network, frame->lrh.length) ==
                               wire_get16le(frame->network + frame->lrh.length));
}

static void read_packet(const struct verbena_frame *frame, struct verbena_packet *packet)
{
    uint32_t start = (uint32_t)wire_min(frame->next, frame->captured);

    packet->bytes = frame->payload + start;
    packet->length = frame->length - frame->next;
    packet->index = 0;
    if (frame->segment_size) {
        packet->length = (uint32_t)wire_min(packet->length, frame->segment_size);
        packet->index = frame->next / frame->segment_size;
    }
    packet->captured = (uint32_t)wire_min(packet->length, frame->captured - start);
    packet->status =
        verbena_ib_parse_cut(&packet->ib, packet->bytes, packet->captured, packet->length);
    packet->expected_icrc = 0;
    packet->icrc = packet->vcrc = VERBENA_CHECK_UNKNOWN;
    if (packet->captured == packet->length && packet->length >= PACKET_MIN)
        check_packet(frame, packet);
}

bool verbena_frame_next(struct verbena_frame *frame, struct verbena_packet *packet)
{
    if (frame->protocol < VERBENA_PROTOCOL_ROCEV2 || frame->protocol > VERBENA_PROTOCOL_IB ||
        (frame->next && frame->next >= frame->captured))
        return false;
    read_packet(frame, packet);
    if (packet->icrc != VERBENA_CHECK_GOOD && !frame->next &&
        frame->protocol == VERBENA_PROTOCOL_ROCEV2 &&
        (frame->segment_size = find_segment_size(frame)))
        read_packet(frame, packet);
    frame->next += packet->length ? packet->length : 1;
    return true;
}
