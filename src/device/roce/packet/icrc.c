/* A CRC is linear, so the sum over each packet's headers follows from that over the first's. */
#include "device/roce/packet/internal.h"

#include "device/crc/crc.h"
#include "wire/bytes.h"

enum {
    PSN_AT = 8, /* the BTH's last word: the PSN, and above it the request for an ACK */
};

uint32_t roce_packet_icrc(const struct verbena_route *route, uint16_t id, const uint8_t *packet,
                          size_t length)
{
    size_t bulk = (length - PACKET_BARE_OVERHEAD) / CRC_BLOCK * CRC_BLOCK;
    size_t front = length - VERBENA_ICRC_SIZE - bulk;
    uint32_t sum = verbena_icrc_begin(route, id, length, packet, front);

    return bulk ? crc_blocks(CRC_32, sum, NULL, packet + front, bulk) : sum;
}

static void UTIL_COLD tabulate_ids(uint32_t by_id[2][256])
{
    const struct verbena_route route = {.destination = util_address_from_ipv4("\0\0\0")};
    const uint8_t bth[VERBENA_BTH_SIZE] = {0};
    uint32_t plain = verbena_icrc_begin(&route, 0, PACKET_BARE_OVERHEAD, bth, sizeof(bth));

    for (unsigned half = 0; half < 2; half++)
        for (unsigned byte = 1; byte < 256; byte++)
            by_id[half][byte] =
                byte & (byte - 1)
                    ? by_id[half][byte & (byte - 1)] ^ by_id[half][byte & -byte]
                    : plain ^ verbena_icrc_begin(&route, (uint16_t)(byte << 8 * half),
                                                 PACKET_BARE_OVERHEAD, bth, sizeof(bth));
}

/* The sum over the headers of a packet of the train, were its id and its last word 0. */
struct origin {
    uint32_t sum;
    uint16_t id_mask;
};

static struct origin origin_of(struct packet_stage *stage, const struct packet_train *train)
{
    if (UTIL_UNLIKELY(!stage->sum_by_id[0][1]))
        tabulate_ids(stage->sum_by_id);
    return (struct origin){verbena_icrc_begin(train->route, 0, train->mtu + PACKET_BARE_OVERHEAD,
                                              train->bth, VERBENA_BTH_SIZE) ^
                               crc_of_change(CRC_32, train->bth + PSN_AT),
                           util_address_is_ipv4(&train->route->destination) ? UINT16_MAX : 0};
}

static inline uint32_t header_sum(const struct packet_stage *stage, struct origin origin,
                                  uint32_t id, const uint8_t *last_word)
{
    id &= origin.id_mask;
    return origin.sum ^ stage->sum_by_id[0][id & 0xff] ^ stage->sum_by_id[1][id >> 8] ^
           crc_of_change(CRC_32, last_word);
}

UTIL_OUT_OF_LINE void roce_train_build(struct packet_stage *stage, const struct packet_train *train,
                                       uint8_t *to, const uint8_t *from)
{
    struct origin origin = origin_of(stage, train);
    uint32_t bth[3], first = wire_get32(train->bth + PSN_AT), mtu = train->mtu;

    memcpy(bth, train->bth, sizeof(bth));
    for (uint32_t i = 0; i < train->count; i++, from += mtu) {
        bth[2] = htobe32((first & ~VERBENA_PSN_MASK) | ((first + i) & VERBENA_PSN_MASK));
        uint32_t sum = header_sum(stage, origin, train->id + i, (const uint8_t *)&bth[2]);

        to = mempcpy(to, bth, sizeof(bth));
        wire_put32le(to + mtu, crc_blocks(CRC_32, sum, to, from, mtu));
        to += mtu + VERBENA_ICRC_SIZE;
    }
}

uint32_t roce_train_check(struct packet_stage *stage, const struct packet_train *train, uint8_t *to)
{
    struct origin origin = origin_of(stage, train);
    uint32_t first = wire_get32(train->bth + PSN_AT), mtu = train->mtu, taken = 0;

    for (const uint8_t *bth = train->bth; taken < train->count;
         bth += mtu + PACKET_BARE_OVERHEAD, to += mtu) {
        const uint8_t *payload = bth + VERBENA_BTH_SIZE;
        uint32_t last_word = wire_get32(bth + PSN_AT);

        if (memcmp(bth, train->bth, PSN_AT) != 0 ||
            ((last_word - first - taken) & VERBENA_PSN_MASK) ||
            crc_blocks(CRC_32, header_sum(stage, origin, train->id + taken, bth + PSN_AT), to,
                       payload, mtu) != wire_get32le(payload + mtu))
            break;
        taken++;
        if (last_word & ~VERBENA_PSN_MASK)
            break;
    }
    return taken;
}
