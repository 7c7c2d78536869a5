/* The folded ICRC, against zlib's CRC-32. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>
#include <zlib.h>

#include "transport/roce/icrc_blocks.h"
#include "util/random.h"

static void every_length_and_alignment_agrees_with_zlib(void **unused)
{
    static uint8_t from[4096 + 64], to[sizeof(from) + 1];
    uint64_t seed = 9;

    for (size_t i = 0; i < sizeof(from); i++)
        from[i] = (uint8_t)util_seeded(&seed);
    for (size_t length = ICRC_BLOCK; length <= 4096; length += ICRC_BLOCK) {
        for (size_t shift = 0; shift < 64; shift++) {
            uint32_t start = (uint32_t)util_seeded(&seed),
                     expected = crc32(start, from + shift, length);

            memset(to, 0, sizeof(to));
            assert_int_equal(roce_icrc_blocks(start, NULL, from + shift, length), expected);
            assert_int_equal(roce_icrc_blocks(start, to + 12, from + shift, length), expected);
            assert_memory_equal(to + 12, from + shift, length);
            assert_int_equal(to[11] | to[12 + length], 0);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_length_and_alignment_agrees_with_zlib)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
