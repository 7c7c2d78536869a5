/*
 * The invariant CRC of InfiniBand and RoCE, and InfiniBand's variant CRC.
 *
 *     icrc = verbena_icrc_begin(&route, id, length, headers, header_length);
 *     icrc = verbena_icrc_extend(icrc, payload, payload_length);
 *     verbena_icrc_finish(trailer, icrc, verbena_ib_pad(payload_length));
 */
#pragma once

#include <verbena/wire/route.h>

VERBENA_BEGIN_DECLS

/*
 * Starts the ICRC of a RoCEv2 packet whose UDP payload, from the BTH to the end of the ICRC, is
 * `length` bytes long. `bytes` holds the first `count` of them: the BTH at least, and at most all
 * but the ICRC. IPv4 is taken to have DF set and no options; IPv6 ignores `ip_id`.
 */
uint32_t verbena_icrc_begin(const struct verbena_route *route, uint16_t ip_id, size_t length,
                            const void *bytes, size_t count);

/* Adds the next bytes. Once all before the ICRC are in, the value is the ICRC. */
uint32_t verbena_icrc_extend(uint32_t icrc, const void *bytes, size_t count);

/* Writes `pad` (0 to 3) zero bytes and then the ICRC, extended over them. Returns pad + 4. */
size_t verbena_icrc_finish(void *out, uint32_t icrc, size_t pad);

/* Remembers the work that depends only on a packet's length. Start with a zeroed one. */
struct verbena_icrc_solver {
    uint32_t distance;
    uint32_t factor;
};

/*
 * A UDP socket does not see the IPv4 identification field, which the ICRC covers. Given the ICRC
 * `computed` with `ip_id` for a packet of `length` bytes, returns the identification that would
 * give `received`, or -1 if none would. Of randomly damaged packets, one in 65,536 has a solution.
 */
int32_t verbena_icrc_solve_id(struct verbena_icrc_solver *solver, size_t length, uint16_t ip_id,
                              uint32_t computed, uint32_t received);

/* The same for the UDP source port, which some mirrors rewrite. It holds for IPv6 too. */
int32_t verbena_icrc_solve_port(struct verbena_icrc_solver *solver, size_t length, uint16_t port,
                                uint32_t computed, uint32_t received);

/*
 * The ICRC of a packet whose real headers are at hand. `network` points to the IPv4 or IPv6 header
 * (RoCEv2), the GRH (RoCEv1) or the LRH (InfiniBand), `bth` into the same bytes, and `length`
 * counts from the BTH to the end of the ICRC, so it is at least 16.
 */
uint32_t verbena_icrc_rocev2(const void *network, const void *bth, size_t length);
uint32_t verbena_icrc_rocev1(const void *network, size_t length);
uint32_t verbena_icrc_native(const void *network, const void *bth, size_t length);

/* The VCRC over a native packet from its LRH to its ICRC. It is sent low byte first. */
uint16_t verbena_vcrc(const void *bytes, size_t count);

VERBENA_END_DECLS
