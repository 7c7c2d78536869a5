/*
 * ISA-L 2.30 multiplies 128 bits at a time unless the CPU has AVX-512, and has no call that copies
 * too. On the CPUs between, which multiply 256 bits at a time, folding here is twice as fast.
 */
#include "device/crc/crc.h"

#include <pthread.h>
#include <string.h>
#include <verbena/wire.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* Polynomials are reflected: bit 31 is x^0. */
#define ONE 0x80000000U

enum {
    BY_16,
    BY_32,
    BY_64,
    BY_96,
    BY_128,
    DISTANCES
};

struct crc {
    uint64_t forward[DISTANCES][2]; /* to move 128 bits on by n bytes: x^(8n + 32), x^(8n - 32) */
    uint32_t table[8][256];         /* what a byte adds when so many others follow it */
};

static struct {
    pthread_once_t once;
    bool ready, folds;
    struct crc of[2];
} crcs;

static uint32_t by_library(enum crc_kind kind, uint32_t sum, uint8_t *to, const uint8_t *from,
                           size_t length)
{
    const void *bytes = to ? memcpy(to, from, length) : from;

    return kind == CRC_32 ? verbena_icrc_extend(sum, bytes, length)
                          : verbena_crc32c(sum, bytes, length);
}

#ifdef __x86_64__
#define WIDE __attribute__((target("avx2,pclmul,vpclmulqdq")))

/* This one and `fold` work on the register, which is the complement of a sum. */
static inline uint32_t add_word(const struct crc *crc, uint32_t value, uint64_t word)
{
    const uint32_t(*table)[256] = crc->table;
    uint32_t low = (uint32_t)word ^ value, high = (uint32_t)(word >> 32);

    return table[7][low & 0xff] ^ table[6][low >> 8 & 0xff] ^ table[5][low >> 16 & 0xff] ^
           table[4][low >> 24] ^ table[3][high & 0xff] ^ table[2][high >> 8 & 0xff] ^
           table[1][high >> 16 & 0xff] ^ table[0][high >> 24];
}

static inline WIDE __m256i forward(__m256i bits, const uint64_t by[2])
{
    __m256i factors = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)by));

    return _mm256_clmulepi64_epi128(bits, factors, 0x00) ^
           _mm256_clmulepi64_epi128(bits, factors, 0x11);
}

static inline WIDE __m256i take(uint8_t *to, const uint8_t *from, size_t at)
{
    __m256i bits = _mm256_loadu_si256((const __m256i *)(from + at));

    __asm__("" : "+x"(bits)); /* one load serves both the copy and the sum */
    if (to)
        _mm256_storeu_si256((__m256i *)(to + at), bits);
    return bits;
}

static inline __attribute__((always_inline)) WIDE uint32_t fold(const struct crc *crc,
                                                                uint32_t value, uint8_t *to,
                                                                const uint8_t *from, size_t length)
{
    const uint64_t step[2] = {crc->forward[BY_128][0], crc->forward[BY_128][1]};
    __m256i a = take(to, from, 0) ^ _mm256_setr_epi32((int)value, 0, 0, 0, 0, 0, 0, 0);
    __m256i b = take(to, from, 32);
    __m256i c = take(to, from, 64);
    __m256i d = take(to, from, 96);

    for (size_t at = CRC_BLOCK; at < length; at += CRC_BLOCK) {
        a = forward(a, step) ^ take(to, from, at);
        b = forward(b, step) ^ take(to, from, at + 32);
        c = forward(c, step) ^ take(to, from, at + 64);
        d = forward(d, step) ^ take(to, from, at + 96);
    }
    d ^= forward(a, crc->forward[BY_96]) ^ forward(b, crc->forward[BY_64]) ^
         forward(c, crc->forward[BY_32]);
    __m128i rest =
        _mm256_castsi256_si128(forward(d, crc->forward[BY_16])) ^ _mm256_extracti128_si256(d, 1);

    return add_word(crc, add_word(crc, 0, (uint64_t)_mm_extract_epi64(rest, 0)),
                    (uint64_t)_mm_extract_epi64(rest, 1));
}

/* Two copies of the loop, so that neither tests `to`. */
static WIDE uint32_t by_folding(const struct crc *crc, uint32_t sum, uint8_t *to,
                                const uint8_t *from, size_t length)
{
    if (!to)
        return ~fold(crc, ~sum, NULL, from, length);
    return ~fold(crc, ~sum, to, from, length);
}
#endif

bool crc_can_fold(void)
{
#ifdef __x86_64__
    return __builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}

static uint32_t times_x(uint32_t polynomial, uint32_t value, unsigned power)
{
    while (power--)
        value = value >> 1 ^ (value & 1 ? polynomial : 0);
    return value;
}

static void tabulate(struct crc *crc, uint32_t polynomial)
{
    static const unsigned distances[DISTANCES] = {16, 32, 64, 96, 128};

    for (unsigned byte = 0; byte < 256; byte++)
        crc->table[0][byte] = times_x(polynomial, byte, 8);
    for (unsigned row = 1; row < 8; row++)
        for (unsigned byte = 0; byte < 256; byte++)
            crc->table[row][byte] =
                crc->table[row - 1][byte] >> 8 ^ crc->table[0][crc->table[row - 1][byte] & 0xff];
    for (unsigned i = 0; i < DISTANCES; i++) {
        uint32_t lower = times_x(polynomial, ONE, 8 * distances[i] - 32);

        crc->forward[i][0] = (uint64_t)times_x(polynomial, lower, 64) << 1;
        crc->forward[i][1] = (uint64_t)lower << 1;
    }
}

static void prepare(void)
{
    tabulate(&crcs.of[CRC_32], 0xedb88320);
    tabulate(&crcs.of[CRC_32C], 0x82f63b78);
#ifdef __x86_64__
    crcs.folds = crc_can_fold() && !__builtin_cpu_supports("avx512f");
#endif
    __atomic_store_n(&crcs.ready, true, __ATOMIC_RELEASE);
}

static inline const struct crc *crc_for(enum crc_kind kind)
{
    if (UTIL_UNLIKELY(!__atomic_load_n(&crcs.ready, __ATOMIC_ACQUIRE)))
        pthread_once(&crcs.once, prepare);
    return &crcs.of[kind];
}

uint32_t crc_fold(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length)
{
#ifdef __x86_64__
    return by_folding(crc_for(kind), sum, to, from, length);
#else
    return by_library(kind, sum, to, from, length);
#endif
}

uint32_t crc_blocks(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length)
{
    crc_for(kind);
    return crcs.folds ? crc_fold(kind, sum, to, from, length)
                      : by_library(kind, sum, to, from, length);
}

uint32_t crc_extend(enum crc_kind kind, uint32_t sum, void *to, const void *from, size_t length)
{
    size_t bulk = length / CRC_BLOCK * CRC_BLOCK;

    if (bulk)
        sum = crc_blocks(kind, sum, to, from, bulk);
    return by_library(kind, sum, to ? (uint8_t *)to + bulk : NULL, (const uint8_t *)from + bulk,
                      length - bulk);
}

uint32_t crc_of_change(enum crc_kind kind, const uint8_t change[4])
{
    const struct crc *crc = crc_for(kind);

    return crc->table[3][change[0]] ^ crc->table[2][change[1]] ^ crc->table[1][change[2]] ^
           crc->table[0][change[3]];
}
