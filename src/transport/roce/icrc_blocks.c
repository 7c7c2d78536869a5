/*
 * ISA-L 2.30 multiplies 128 bits at a time unless the CPU has AVX-512, and has no call that copies
 * too. Where 256-bit carry-less multiplication exists, this folds a payload down to 16 bytes at
 * twice its speed, and leaves those to it.
 */
#include "transport/roce/icrc_blocks.h"

#include <isa-l/crc.h>
#include <string.h>
#include <verbena/wire.h>

#include "util/clock.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WIDE __attribute__((target("avx2,pclmul,vpclmulqdq")))

/* To move 128 bits forward by n bytes: x^(8n + 32) and x^(8n - 32) modulo CRC-32's polynomial,
 * reflected. */
static const uint64_t by_128[2] = {0x1e88ef372, 0x14a7fe880};
static const uint64_t by_96[2] = {0x0df068dc2, 0x18cb44e58};
static const uint64_t by_64[2] = {0x154442bd4, 0x1c6e41596};
static const uint64_t by_32[2] = {0x0f1da05aa, 0x15a546366};
static const uint64_t by_16[2] = {0x1751997d0, 0x0ccaa009e};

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

static inline WIDE uint32_t fold(uint32_t icrc, uint8_t *to, const uint8_t *from, size_t length)
{
    __m256i a = take(to, from, 0) ^ _mm256_setr_epi32((int)~icrc, 0, 0, 0, 0, 0, 0, 0);
    __m256i b = take(to, from, 32), c = take(to, from, 64), d = take(to, from, 96);
    uint8_t rest[16];

    for (size_t at = ICRC_BLOCK; at < length; at += ICRC_BLOCK) {
        a = forward(a, by_128) ^ take(to, from, at);
        b = forward(b, by_128) ^ take(to, from, at + 32);
        c = forward(c, by_128) ^ take(to, from, at + 64);
        d = forward(d, by_128) ^ take(to, from, at + 96);
    }
    d ^= forward(a, by_96) ^ forward(b, by_64) ^ forward(c, by_32);
    _mm_storeu_si128((__m128i *)rest,
                     _mm256_castsi256_si128(forward(d, by_16)) ^ _mm256_extracti128_si256(d, 1));
    return verbena_icrc_extend(UINT32_MAX, rest, sizeof(rest));
}

/* Two copies of the loop, so that neither tests `to`. */
static WIDE uint32_t fold_wide(uint32_t icrc, uint8_t *to, const uint8_t *from, size_t length)
{
    return to ? fold(icrc, to, from, length) : fold(icrc, NULL, from, length);
}
#endif

static uint32_t sum_by_isal(uint32_t icrc, uint8_t *to, const uint8_t *from, size_t length)
{
    return verbena_icrc_extend(icrc, to ? memcpy(to, from, length) : from, length);
}

static uint32_t sum_by_table(uint32_t icrc, uint8_t *to, const uint8_t *from, size_t length)
{
    return crc32_gzip_refl_base(icrc, to ? memcpy(to, from, length) : (uint8_t *)from, length);
}

typedef uint32_t method(uint32_t icrc, uint8_t *to, const uint8_t *from, size_t length);

static uint64_t time_of(method *sum)
{
    static const uint8_t sample[8 * ICRC_BLOCK];
    uint64_t best = UTIL_NEVER;

    for (int run = 0; run < 5; run++) {
        uint64_t start = util_now();

        sum(0, NULL, sample, sizeof(sample));
        uint64_t taken = util_now() - start;
        best = UTIL_MIN(best, taken);
    }
    return best;
}

/* An emulated CPU offers the multiplication too, but there a plain table is several times faster.
 */
static UTIL_COLD method *choose(void)
{
    method *multiplying = sum_by_isal;

#ifdef __x86_64__
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2"))
        multiplying = fold_wide;
#endif
    return time_of(sum_by_table) < time_of(multiplying) ? sum_by_table : multiplying;
}

uint32_t roce_icrc_blocks(uint32_t icrc, void *to, const void *from, size_t length)
{
    static method *sum;

    if (UTIL_UNLIKELY(!sum))
        sum = choose();
    return sum(icrc, to, from, length);
}
