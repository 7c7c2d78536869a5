/* The BTH and the extended transport headers. */
#include <verbena/wire/ib.h>

#include "wire/bytes.h"

#define LOW_24 0xffffffU

static inline void read_bth(struct verbena_ib *packet, const uint8_t *at)
{
    packet->opcode = at[0];
    packet->solicited = at[1] >> 7;
    packet->migrated = at[1] >> 6 & 1;
    packet->pad = at[1] >> 4 & 3;
    packet->version = at[1] & 0xf;
    packet->pkey = wire_get16(at + 2);
    packet->fecn = at[4] >> 7;
    packet->becn = at[4] >> 6 & 1;
    packet->dest_qp = wire_get32(at + 4) & LOW_24;
    packet->ack_request = at[8] >> 7;
    packet->psn = wire_get32(at + 8) & LOW_24;
    packet->headers = VERBENA_BTH;
}

/* Reads one extended header. Returns false if it is cut. */
static inline bool read_extended(struct verbena_ib *packet, struct wire_cursor *cursor,
                                 unsigned header)
{
    static const uint8_t sizes[] = {VERBENA_BTH_SIZE, 8, 4, 4, 16, 28, 4, 8, 4, 4};
    const uint8_t *at = wire_take(cursor, sizes[__builtin_ctz(header)]);

    if (!at)
        return false;
    packet->headers |= header;
    switch (header) {
    case VERBENA_DETH:
        packet->qkey = wire_get32(at);
        packet->source_qp = wire_get32(at + 4) & LOW_24;
        break;
    case VERBENA_XRCETH:
        packet->xrc_srq = wire_get32(at) & LOW_24;
        break;
    case VERBENA_FETH:
        packet->flush_selectivity = at[3] >> 4 & 3;
        packet->flush_placement = at[3] & 0xf;
        break;
    case VERBENA_RETH:
        packet->address = wire_get64(at);
        packet->rkey = wire_get32(at + 8);
        packet->dma_length = wire_get32(at + 12);
        break;
    case VERBENA_ATOMIC_ETH:
        packet->address = wire_get64(at);
        packet->rkey = wire_get32(at + 8);
        packet->swap_add = wire_get64(at + 12);
        packet->compare = wire_get64(at + 20);
        break;
    case VERBENA_AETH:
        packet->syndrome = at[0];
        packet->msn = wire_get32(at) & LOW_24;
        break;
    case VERBENA_ATOMIC_ACK_ETH:
        packet->original = wire_get64(at);
        break;
    case VERBENA_IMMDT:
        packet->immediate = wire_get32(at);
        break;
    default:
        packet->invalidate_rkey = wire_get32(at);
    }
    return true;
}

int verbena_ib_parse_cut(struct verbena_ib *packet, const void *bytes, size_t captured,
                         size_t length)
{
    struct wire_cursor cursor = wire_cursor(bytes, wire_min(captured, length));
    const uint8_t *bth = wire_take(&cursor, VERBENA_BTH_SIZE);

    WIRE_CLEAR(packet);
    if (!bth)
        return length < VERBENA_BTH_SIZE ? VERBENA_MALFORMED : VERBENA_CUT;
    read_bth(packet, bth);

    const struct verbena_opcode *opcode = &verbena_opcodes[packet->opcode];
    size_t overhead =
        (opcode->name ? opcode->header_length : VERBENA_BTH_SIZE) + packet->pad + VERBENA_ICRC_SIZE;

    if (length < overhead || length > UINT32_MAX)
        return VERBENA_MALFORMED;
    packet->payload_length = (uint32_t)(length - overhead);
    for (unsigned rest = opcode->headers & ~VERBENA_BTH; rest; rest &= rest - 1)
        if (!read_extended(packet, &cursor, rest & -rest))
            return VERBENA_CUT;
    packet->payload = cursor.at;
    packet->payload_captured = (uint32_t)wire_min(cursor.left, packet->payload_length);
    if (captured < length)
        return VERBENA_CUT;
    packet->icrc = wire_get32le(bth + length - VERBENA_ICRC_SIZE);
    return opcode->name ? VERBENA_OK : VERBENA_UNKNOWN;
}

int verbena_ib_parse(struct verbena_ib *packet, const void *bytes, size_t length)
{
    return verbena_ib_parse_cut(packet, bytes, length, length);
}

static inline uint8_t *write_extended(uint8_t *at, const struct verbena_ib *packet, unsigned header)
{
    switch (header) {
    case VERBENA_DETH:
        return wire_put32(wire_put32(at, packet->qkey), packet->source_qp & LOW_24);
    case VERBENA_XRCETH:
        return wire_put32(at, packet->xrc_srq & LOW_24);
    case VERBENA_FETH:
        return wire_put32(at,
                          (packet->flush_selectivity & 3) << 4 | (packet->flush_placement & 0xf));
    case VERBENA_RETH:
        at = wire_put32(wire_put64(at, packet->address), packet->rkey);
        return wire_put32(at, packet->dma_length);
    case VERBENA_ATOMIC_ETH:
        at = wire_put32(wire_put64(at, packet->address), packet->rkey);
        return wire_put64(wire_put64(at, packet->swap_add), packet->compare);
    case VERBENA_AETH:
        return wire_put32(at, (uint32_t)packet->syndrome << 24 | (packet->msn & LOW_24));
    case VERBENA_ATOMIC_ACK_ETH:
        return wire_put64(at, packet->original);
    case VERBENA_IMMDT:
        return wire_put32(at, packet->immediate);
    default:
        return wire_put32(at, packet->invalidate_rkey);
    }
}

size_t verbena_ib_build(void *out, const struct verbena_ib *packet)
{
    uint32_t flags = (uint32_t)packet->solicited << 7 | (uint32_t)packet->migrated << 6 |
                     verbena_ib_pad(packet->payload_length) << 4 | (packet->version & 0xf);
    uint8_t *at = wire_put32(out, (uint32_t)packet->opcode << 24 | flags << 16 | packet->pkey);

    at = wire_put32(at, (uint32_t)packet->fecn << 31 | (uint32_t)packet->becn << 30 |
                            (packet->dest_qp & LOW_24));
    at = wire_put32(at, (uint32_t)packet->ack_request << 31 | (packet->psn & LOW_24));
    for (unsigned rest = verbena_opcodes[packet->opcode].headers & ~VERBENA_BTH; rest;
         rest &= rest - 1)
        at = write_extended(at, packet, rest & -rest);
    return (size_t)(at - (uint8_t *)out);
}
