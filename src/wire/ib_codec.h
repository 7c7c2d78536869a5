/* The layout of the BTH and the extended headers, inline so that a constant opcode folds it. */
#pragma once

#include <verbena/wire/ib.h>

#include "wire/bytes.h"

#define WIRE_LOW_24 0xffffffU

static inline size_t wire_ib_size(unsigned header)
{
    static const uint8_t sizes[] = {VERBENA_BTH_SIZE, 8, 4, 4, 16, 28, 4, 8, 4, 4};

    return sizes[__builtin_ctz(header)];
}

static inline void wire_ib_read_bth(struct verbena_ib *packet, const uint8_t *at)
{
    packet->opcode = at[0];
    packet->solicited = at[1] >> 7;
    packet->migrated = at[1] >> 6 & 1;
    packet->pad = at[1] >> 4 & 3;
    packet->version = at[1] & 0xf;
    packet->pkey = wire_get16(at + 2);
    packet->fecn = at[4] >> 7;
    packet->becn = at[4] >> 6 & 1;
    packet->dest_qp = wire_get32(at + 4) & WIRE_LOW_24;
    packet->ack_request = at[8] >> 7;
    packet->psn = wire_get32(at + 8) & WIRE_LOW_24;
    packet->headers = VERBENA_BTH;
}

static inline void wire_ib_read_extended(struct verbena_ib *packet, const uint8_t *at,
                                         unsigned header)
{
    packet->headers |= header;
    switch (header) {
    case VERBENA_DETH:
        packet->qkey = wire_get32(at);
        packet->source_qp = wire_get32(at + 4) & WIRE_LOW_24;
        break;
    case VERBENA_XRCETH:
        packet->xrc_srq = wire_get32(at) & WIRE_LOW_24;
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
        packet->msn = wire_get32(at) & WIRE_LOW_24;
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
}

/* Reads the headers of a known `opcode`, all of which must be at hand. The payload lies elsewhere.
 */
static inline void wire_ib_read(struct verbena_ib *packet, const uint8_t *at, uint8_t opcode,
                                const uint8_t *payload, uint32_t length)
{
    static const struct verbena_ib blank;
    unsigned headers = verbena_opcodes[opcode].headers;

    *packet = blank;
    wire_ib_read_bth(packet, at);
    packet->opcode = opcode;
    packet->payload = payload;
    packet->payload_length = length;
    at += VERBENA_BTH_SIZE;
#pragma GCC unroll 9
    for (unsigned header = VERBENA_DETH; header <= VERBENA_IETH; header <<= 1) {
        if (headers & header) {
            wire_ib_read_extended(packet, at, header);
            at += wire_ib_size(header);
        }
    }
}

static inline uint8_t *wire_ib_write_extended(uint8_t *at, const struct verbena_ib *packet,
                                              unsigned header)
{
    switch (header) {
    case VERBENA_DETH:
        return wire_put32(wire_put32(at, packet->qkey), packet->source_qp & WIRE_LOW_24);
    case VERBENA_XRCETH:
        return wire_put32(at, packet->xrc_srq & WIRE_LOW_24);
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
        return wire_put32(at, (uint32_t)packet->syndrome << 24 | (packet->msn & WIRE_LOW_24));
    case VERBENA_ATOMIC_ACK_ETH:
        return wire_put64(at, packet->original);
    case VERBENA_IMMDT:
        return wire_put32(at, packet->immediate);
    default:
        return wire_put32(at, packet->invalidate_rkey);
    }
}

/* verbena_ib_build */
static inline size_t wire_ib_write(void *out, const struct verbena_ib *packet)
{
    unsigned headers = verbena_opcodes[packet->opcode].headers;
    uint32_t flags = (uint32_t)packet->solicited << 7 | (uint32_t)packet->migrated << 6 |
                     verbena_ib_pad(packet->payload_length) << 4 | (packet->version & 0xf);
    uint8_t *at = wire_put32(out, (uint32_t)packet->opcode << 24 | flags << 16 | packet->pkey);

    at = wire_put32(at, (uint32_t)packet->fecn << 31 | (uint32_t)packet->becn << 30 |
                            (packet->dest_qp & WIRE_LOW_24));
    at = wire_put32(at, (uint32_t)packet->ack_request << 31 | (packet->psn & WIRE_LOW_24));

#pragma GCC unroll 9
    for (unsigned header = VERBENA_DETH; header <= VERBENA_IETH; header <<= 1)
        if (headers & header)
            at = wire_ib_write_extended(at, packet, header);
    return (size_t)(at - (uint8_t *)out);
}
