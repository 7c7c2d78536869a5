/* What all of src/inspect uses: keys, host names and the reason for a failure. */
#pragma once

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/hash.h"
#include "common/util/memory.h"

/* A function that returns false or NULL has left one line for a person here. */
struct inspect_problem {
    char text[1024];
    bool usage; /* the command line is at fault */
};

bool inspect_fail(struct inspect_problem *problem, const char *format, ...) UTIL_PRINTF(2, 3);

/* Tables know things by a 64-bit hash of their identity, built up with this and util_mix. */
static inline uint64_t inspect_hosts_key(const struct in6_addr *from, const struct in6_addr *to)
{
    uint64_t words[4];

    memcpy(words, from, 16);
    memcpy(words + 2, to, 16);

    /* Four independent multiplications, where a chain of mixes would wait for each other. */
    uint64_t sum = 0;

#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; i++) {
        static const uint64_t factors[] = {0xa0761d6478bd642f, 0xe7037ed1a0b428db,
                                           0x8ebc6af09c88c6e3, 0x589965cc75374cc3};
        uint64_t word = (words[i] ^ words[i] >> 32) * factors[i];

        sum += word ^ word >> 29;
    }
    return util_mix(1, sum);
}

/* A host is an IP address or a GID; a LID or a MAC address stands in one, in a reserved range. */
struct in6_addr inspect_host_of_lid(uint16_t lid);
struct in6_addr inspect_host_of_mac(const uint8_t *mac);

struct inspect_host_text {
    char text[48];
};

/* "10.0.0.1", "fd00::1", "lid:4" or "02:00:00:00:00:01" */
struct inspect_host_text inspect_host_text(const struct in6_addr *host);
