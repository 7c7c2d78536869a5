/* Each CRC, against zlib's CRC-32 and a bitwise CRC-32C. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>
#include <zlib.h>

#include "common/util/random.h"
#include "device/crc/crc.h"

static _Alignas(64) uint8_t from[4096 + 64], to[sizeof(from) + 1];
static uint64_t seed = 9;

static uint32_t reference(enum crc_kind kind, uint32_t sum, const uint8_t *bytes, size_t length)
{
    if (kind == CRC_32)
        return crc32(sum, bytes, length);
    sum = ~sum;
    for (size_t bit = 0; bit < 8 * length; bit++)
        sum = sum >> 1 ^ ((sum ^ bytes[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
    return ~sum;
}

static void the_reference_has_the_check_value_of_crc32c(void **unused)
{
    assert_int_equal(reference(CRC_32C, 0, (const uint8_t *)"123456789", 9), 0xe3069283);
}

static void check(enum crc_kind kind, const uint8_t *bytes, size_t length)
{
    uint32_t start = (uint32_t)util_seeded(&seed), expected = reference(kind, start, bytes, length);

    for (int folded = 0; folded <= crc_can_fold(); folded++) {
        __typeof__(crc_blocks) *blocks = folded ? crc_fold : crc_blocks;

        assert_int_equal(blocks(kind, start, NULL, bytes, length), expected);
        memset(to, 0, sizeof(to));
        assert_int_equal(blocks(kind, start, to + 13, bytes, length), expected);
        assert_memory_equal(to + 13, bytes, length);
        assert_int_equal(to[12] | to[13 + length], 0);
    }

    length -= 1 + start % CRC_BLOCK;
    memset(to, 0, sizeof(to));
    assert_int_equal(crc_extend(kind, start, to, bytes, length),
                     reference(kind, start, bytes, length));
    assert_true(memcmp(to, bytes, length) == 0 && to[length] == 0);
}

static void every_length_and_alignment_agrees(void **unused)
{
    for (size_t i = 0; i < sizeof(from); i++)
        from[i] = (uint8_t)util_seeded(&seed);
    for (enum crc_kind kind = CRC_32; kind <= CRC_32C; kind++)

        for (size_t length = CRC_BLOCK; length <= 4096; length += CRC_BLOCK)
            for (size_t shift = 0; shift < 64; shift += 7)
                check(kind, from + shift, length);
}

static void a_change_in_the_last_word_gives_the_change_of_the_sum(void **unused)
{
    uint8_t bytes[12] = "a BTH, say";
    uint32_t before = reference(CRC_32, 0, bytes, sizeof(bytes));
    const uint8_t change[4] = {0x80, 0x12, 0xfe, 0x01};

    for (int i = 0; i < 4; i++)
        bytes[8 + i] ^= change[i];
    assert_int_equal(before ^ crc_of_change(CRC_32, change),
                     reference(CRC_32, 0, bytes, sizeof(bytes)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_has_the_check_value_of_crc32c),
        cmocka_unit_test(every_length_and_alignment_agrees),
        cmocka_unit_test(a_change_in_the_last_word_gives_the_change_of_the_sum),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
