/* The BTH and the extended transport headers. */
#include <verbena/wire/ib.h>

#include "wire/ib_codec.h"

int verbena_ib_parse_cut(struct verbena_ib *packet, const void *bytes, size_t captured,
                         size_t length)
{
    struct wire_cursor cursor = wire_cursor(bytes, wire_min(captured, length));
    const uint8_t *bth = wire_take(&cursor, VERBENA_BTH_SIZE);

    WIRE_CLEAR(packet);
    if (!bth)
        return length < VERBENA_BTH_SIZE ? VERBENA_MALFORMED : VERBENA_CUT;
    wire_ib_read_bth(packet, bth);

    const struct verbena_opcode *opcode = &verbena_opcodes[packet->opcode];
    size_t overhead =
        (opcode->name ? opcode->header_length : VERBENA_BTH_SIZE) + packet->pad + VERBENA_ICRC_SIZE;

    if (length < overhead || length > UINT32_MAX)
        return VERBENA_MALFORMED;
    packet->payload_length = (uint32_t)(length - overhead);
    for (unsigned rest = opcode->headers & ~VERBENA_BTH; rest; rest &= rest - 1) {
        const uint8_t *at = wire_take(&cursor, wire_ib_size(rest & -rest));

        if (!at)
            return VERBENA_CUT;
        wire_ib_read_extended(packet, at, rest & -rest);
    }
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

size_t verbena_ib_build(void *out, const struct verbena_ib *packet)
{
    return wire_ib_write(out, packet);
}
