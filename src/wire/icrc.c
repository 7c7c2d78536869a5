/* The ICRC: CRC-32 over a packet in which the fields that a switch may change are all ones. */
#include <isa-l/crc.h>
#include <verbena/wire/ib.h>
#include <verbena/wire/icrc.h>

#include "wire/bytes.h"

enum {
    LRH_SIZE = 8,
    GRH_SIZE = 40,
    IPV4_SIZE = 20,
    IPV4_MAX = 60,
    UDP_SIZE = 8,
    /* A short packet is gathered behind its masked headers, so that it takes one call of ISA-L. */
    GATHER_MAX = 128,
};

#define CRC32_POLYNOMIAL 0xedb88320U /* reflected: bit 31 is x^0 */
#define CRC32_ONE 0x80000000U

uint32_t verbena_icrc_extend(uint32_t icrc, const void *bytes, size_t count)
{
    return count ? crc32_gzip_refl(icrc, bytes, count) : icrc;
}

/* Sums the masked headers between `start` and `at`, which has GATHER_MAX bytes of room, and the
 * rest. */
static inline uint32_t sum_from_bth(uint32_t icrc, const uint8_t *start, uint8_t *at,
                                    const uint8_t *bth, size_t count)
{
    size_t gathered = VERBENA_BTH_SIZE;

    memcpy(at, bth, VERBENA_BTH_SIZE);
    at[4] = 0xff;
    if (count <= GATHER_MAX) {
        for (; gathered + 4 <= count; gathered += 4)
            memcpy(at + gathered, bth + gathered, 4);
    }
    icrc = crc32_gzip_refl(icrc, start, (size_t)(at - start) + gathered);
    return verbena_icrc_extend(icrc, bth + gathered, count - gathered);
}

uint32_t verbena_icrc_begin(const struct verbena_route *route, uint16_t ip_id, size_t length,
                            const void *bytes, size_t count)
{
    uint8_t masked[LRH_SIZE + GRH_SIZE + UDP_SIZE + GATHER_MAX];
    uint32_t udp_length = (uint32_t)(UDP_SIZE + length) & 0xffff;
    uint8_t *at = wire_put64(masked, UINT64_MAX);

    if (IN6_IS_ADDR_V4MAPPED(&route->destination)) {
        at = wire_put32(at, 0x45ff0000 | ((IPV4_SIZE + udp_length) & 0xffff));
        at = wire_put32(at, (uint32_t)ip_id << 16 | 0x4000);
        at = wire_put32(at, 0xff00ffff | IPPROTO_UDP << 16);
        at = wire_put_bytes(at, &route->source.s6_addr[12], 4);
        at = wire_put_bytes(at, &route->destination.s6_addr[12], 4);
    } else {
        at = wire_put32(at, 0x6fffffff);
        at = wire_put32(at, udp_length << 16 | IPPROTO_UDP << 8 | 0xff);
        at = wire_put_bytes(at, &route->source, 16);
        at = wire_put_bytes(at, &route->destination, 16);
    }
    at = wire_put32(at, (uint32_t)route->source_port << 16 | route->destination_port);
    at = wire_put32(at, udp_length << 16 | 0xffff);
    return sum_from_bth(0, masked, at, bytes, count);
}

size_t verbena_icrc_finish(void *out, uint32_t icrc, size_t pad)
{
    static const uint8_t zeros[4];

    wire_put32le(wire_put_bytes(out, zeros, pad & 3), verbena_icrc_extend(icrc, zeros, pad & 3));
    return (pad & 3) + VERBENA_ICRC_SIZE;
}

/* A GRH and an IPv6 header have one layout. */
static uint8_t *mask_grh(uint8_t *at, const uint8_t *grh)
{
    memcpy(at, grh, GRH_SIZE);
    wire_put32(at, wire_get32(grh) | 0x0fffffff);
    at[7] = 0xff;
    return at + GRH_SIZE;
}

uint32_t verbena_icrc_rocev2(const void *network, const void *bth, size_t length)
{
    uint8_t masked[LRH_SIZE + IPV4_MAX + UDP_SIZE + GATHER_MAX];
    const uint8_t *ip = network, *udp = (const uint8_t *)bth - UDP_SIZE;
    uint8_t *at = wire_put64(masked, UINT64_MAX);
    size_t fixed = ip[0] >> 4 == 4 ? IPV4_SIZE : GRH_SIZE;
    uint32_t icrc = 0;

    if (fixed == IPV4_SIZE) {
        memcpy(at, ip, IPV4_SIZE);
        at[1] = at[8] = at[10] = at[11] = 0xff;
        at += IPV4_SIZE;
    } else {
        at = mask_grh(at, ip);
    }
    if (udp > ip + fixed) { /* options or extension headers */
        icrc = crc32_gzip_refl(0, masked, (size_t)(at - masked));
        icrc = verbena_icrc_extend(icrc, ip + fixed, (size_t)(udp - ip) - fixed);
        at = masked;
    }
    at = wire_put64(at, wire_get64(udp) | 0xffff);
    return sum_from_bth(icrc, masked, at, bth, length - VERBENA_ICRC_SIZE);
}

uint32_t verbena_icrc_rocev1(const void *network, size_t length)
{
    uint8_t masked[LRH_SIZE + GRH_SIZE + GATHER_MAX];
    uint8_t *at = mask_grh(wire_put64(masked, UINT64_MAX), network);

    return sum_from_bth(0, masked, at, (const uint8_t *)network + GRH_SIZE,
                        length - VERBENA_ICRC_SIZE);
}

uint32_t verbena_icrc_native(const void *network, const void *bth, size_t length)
{
    uint8_t masked[LRH_SIZE + GATHER_MAX];
    const uint8_t *lrh = network;

    /* Routers replace the LRH of a global packet; switches change only its virtual lane. */
    if (bth != lrh + LRH_SIZE)
        return verbena_icrc_rocev1(lrh + LRH_SIZE, length);
    memcpy(masked, lrh, LRH_SIZE);
    masked[0] |= 0xf0;
    return sum_from_bth(0, masked, masked + LRH_SIZE, bth, length - VERBENA_ICRC_SIZE);
}

/* One bit, and four bits, of the polynomial 0x100b, reflected. */
#define VCRC_BIT(value) ((value) >> 1 ^ ((value)&1) * 0xd008)
#define VCRC_NIBBLE(value) VCRC_BIT(VCRC_BIT(VCRC_BIT(VCRC_BIT(value))))

uint16_t verbena_vcrc(const void *bytes, size_t count)
{
    static const uint16_t bits[4] = {VCRC_NIBBLE(1), VCRC_NIBBLE(2), VCRC_NIBBLE(4),
                                     VCRC_NIBBLE(8)};
    const uint8_t *at = bytes;
    uint16_t nibbles[16] = {0};
    unsigned crc = 0xffff;

    for (unsigned i = 1; i < 16; i++)
        nibbles[i] = nibbles[i & (i - 1)] ^ bits[__builtin_ctz(i)];
    for (size_t i = 0; i < count; i++) {
        crc ^= at[i];
        crc = crc >> 4 ^ nibbles[crc & 0xf];
        crc = crc >> 4 ^ nibbles[crc & 0xf];
    }
    return (uint16_t)~crc;
}

/* The product of two polynomials, modulo that of CRC-32. */
static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;

    for (; a; a <<= 1) {
        product ^= b & (0 - (a >> 31));
        b = b >> 1 ^ (CRC32_POLYNOMIAL & (0 - (b & 1)));
    }
    return product;
}

/*
 * A CRC is linear: a change in a 16-bit field that starts `distance` bytes before the ICRC changes
 * it by that change times x^(8 * distance). Dividing gives the change back, if it fits in the
 * field.
 */
static int32_t solve(struct verbena_icrc_solver *solver, uint32_t distance, uint16_t field,
                     uint32_t difference)
{
    /* x^(-8 * 2^i) */
    static const uint32_t inverse_powers[] = {
        0x6567cb95, 0xd7125358, 0x5b358fd3, 0x2e9bb40b, 0x12a59a49, 0x8df9403d,
        0x5139de12, 0xba340226, 0x29c45641, 0x12fbc105, 0xecd30c55, 0x3755ebd8,
        0x24ee460c, 0x23783fcf, 0x479933fc, 0xa39442a5, 0x9ea0056d};

    if (!difference)
        return field;
    if (solver->distance != distance) {
        solver->distance = distance;
        solver->factor = CRC32_ONE;
        for (unsigned i = 0; i < WIRE_COUNT(inverse_powers); i++)
            if (distance >> i & 1)
                solver->factor = multiply(solver->factor, inverse_powers[i]);
    }

    uint32_t change = multiply(difference, solver->factor);

    return change > 0xffff ? -1 : field ^ __builtin_bswap16((uint16_t)change);
}

int32_t verbena_icrc_solve_id(struct verbena_icrc_solver *solver, size_t length, uint16_t ip_id,
                              uint32_t computed, uint32_t received)
{
    size_t distance = IPV4_SIZE - 4 + UDP_SIZE + length - VERBENA_ICRC_SIZE;

    return solve(solver, (uint32_t)distance, ip_id, computed ^ received);
}

int32_t verbena_icrc_solve_port(struct verbena_icrc_solver *solver, size_t length, uint16_t port,
                                uint32_t computed, uint32_t received)
{
    return solve(solver, (uint32_t)(UDP_SIZE + length - VERBENA_ICRC_SIZE), port,
                 computed ^ received);
}
