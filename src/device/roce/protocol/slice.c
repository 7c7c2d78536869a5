/* Cutting a message into bursts, and a burst into packets. */
#include "device/roce/link.h"

/* Each row is the ways to carry part of one kind of message, by its place there. */
enum {
    MIDDLE,
    FIRST,
    LAST,
    ONLY
};
enum {
    NOT_DIVISIBLE,
    SEND,
    SEND_IMM,
    SEND_INV,
    WRITE,
    WRITE_IMM,
    READ_RESPONSE
};

#define OP(name) VERBENA_OP_##name

static const uint8_t parts[][4] = {
    [SEND] = {OP(SEND_MIDDLE), OP(SEND_FIRST), OP(SEND_LAST), OP(SEND_ONLY)},
    [SEND_IMM] = {OP(SEND_MIDDLE), OP(SEND_FIRST), OP(SEND_LAST_IMM), OP(SEND_ONLY_IMM)},
    [SEND_INV] = {OP(SEND_MIDDLE), OP(SEND_FIRST), OP(SEND_LAST_INV), OP(SEND_ONLY_INV)},
    [WRITE] = {OP(WRITE_MIDDLE), OP(WRITE_FIRST), OP(WRITE_LAST), OP(WRITE_ONLY)},
    [WRITE_IMM] = {OP(WRITE_MIDDLE), OP(WRITE_FIRST), OP(WRITE_LAST_IMM), OP(WRITE_ONLY_IMM)},
    [READ_RESPONSE] = {OP(READ_RESPONSE_MIDDLE), OP(READ_RESPONSE_FIRST), OP(READ_RESPONSE_LAST),
                       OP(READ_RESPONSE_ONLY)},
};

static const uint8_t row_of[VERBENA_OP_MASK + 1] = {
    [OP(SEND_FIRST)... OP(SEND_LAST)] = SEND,
    [OP(SEND_ONLY)] = SEND,
    [OP(SEND_LAST_IMM)] = SEND_IMM,
    [OP(SEND_ONLY_IMM)] = SEND_IMM,
    [OP(SEND_LAST_INV)] = SEND_INV,
    [OP(SEND_ONLY_INV)] = SEND_INV,
    [OP(WRITE_FIRST)... OP(WRITE_LAST)] = WRITE,
    [OP(WRITE_ONLY)] = WRITE,
    [OP(WRITE_LAST_IMM)] = WRITE_IMM,
    [OP(WRITE_ONLY_IMM)] = WRITE_IMM,
    [OP(READ_RESPONSE_FIRST)... OP(READ_RESPONSE_ONLY)] = READ_RESPONSE,
};

uint8_t roce_part_opcode(uint8_t whole, bool first, bool last)
{
    uint8_t row = row_of[whole & VERBENA_OP_MASK], flags = verbena_opcodes[whole].flags;

    if (row == NOT_DIVISIBLE)
        return whole;
    first = first && (flags & VERBENA_FIRST);
    last = last && (flags & VERBENA_LAST);
    return (whole & VERBENA_SERVICE_MASK) | parts[row][(first ? FIRST : 0) | (last ? LAST : 0)];
}

void roce_slice(const struct roce_burst *burst, uint32_t index, uint32_t psns,
                struct verbena_ib *part)
{
    uint32_t rest = burst->packet.payload_length - index * burst->mtu;
    bool last = rest <= psns * burst->mtu;

    *part = burst->packet;
    if (index || !last) /* a CNP's opcode would be taken for a Send's */
        part->opcode = roce_part_opcode(part->opcode, index == 0, last);
    part->psn = (part->psn + index) & VERBENA_PSN_MASK;
    part->payload_length = last ? rest : psns * burst->mtu;
    part->ack_request &= last;
    part->solicited &= last;
}
