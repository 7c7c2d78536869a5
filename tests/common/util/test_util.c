#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "common/util/table.h"
#include "common/util/text.h"
#include "common/util/units.h"

static void a_table_agrees_with_an_array(void **unused)
{
    static char present[3000];
    struct util_table table = {0};
    uint64_t seed = 11;
    unsigned count = 0;

    for (int step = 0; step < 200000; step++) {
        uint64_t key = util_seeded(&seed) % sizeof(present);

        assert_ptr_equal(util_table_get(&table, key), present[key] ? &present[key] : NULL);
        if (present[key])
            assert_ptr_equal(util_table_remove(&table, key), &present[key]);
        else
            assert_int_equal(util_table_put(&table, key, &present[key]), 0);
        present[key] = !present[key];
        count += present[key] ? 1 : -1;
        assert_int_equal(table.count, count);
    }
    util_table_clear(&table);
}

static void text_cannot_drive_a_terminal(void **unused)
{
    static const char *const cases[][2] = {
        {"plain \"text\"", "plain \"text\""},
        {"\033[2J\n\177", "\\x1b[2J\\x0a\\x7f"},
        {"caf\xc3\xa9 \xe2\x82\xac", "caf\xc3\xa9 \xe2\x82\xac"},
        {"\xc2\x9b", "\\xc2\\x9b"},          /* CSI */
        {"\xc0\xaf", "\\xc0\\xaf"},          /* an overlong slash */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"}, /* a surrogate */
        {"cut \xe2\x82", "cut \\xe2\\x82"},
    };
    char out[64];

    for (size_t i = 0; i < UTIL_COUNT(cases); i++)
        assert_string_equal(util_text_printable(out, sizeof(out), cases[i][0], strlen(cases[i][0])),
                            cases[i][1]);
    assert_string_equal(util_text_printable(out, 5, "ab\xe2\x82\xac", 5), "ab");
}

static void numbers_are_whole_and_within_their_limit(void **unused)
{
    static const char *const bad[] = {
        "", "-1", "1x", "1.0", "256", "1 2", "99999999999999999999999"};
    uint64_t value;

    assert_true(util_text_number(" 010\r\n", 255, &value) && value == 10);
    assert_true(util_text_number("0xFF", 255, &value) && value == 255);
    for (size_t i = 0; i < UTIL_COUNT(bad); i++)
        assert_false(util_text_number(bad[i], 255, &value));
}

static void endpoints_are_read_as_people_write_them(void **unused)
{
    static const char *const cases[][2] = {
        {"127.0.0.2", "127.0.0.2:99"}, {" 127.0.0.2:80\n", "127.0.0.2:80"},
        {":0", "127.0.0.1:0"},         {"::1", "[::1]:99"},
        {"[::1]", "[::1]:99"},         {"[::1]:8", "[::1]:8"},
    };
    static const char *const bad[] = {"127.0.0.1:65536", "127.0.0.1:", "127.0.0.1:http", "[::1",
                                      "[::1]8"};
    struct sockaddr_storage parsed;
    uint16_t port;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        assert_null(util_endpoint_parse(cases[i][0], "127.0.0.1", 99, &parsed));
        struct in6_addr address = util_address_of((struct sockaddr *)&parsed, &port);
        assert_string_equal(util_endpoint_text(&address, port).text, cases[i][1]);
    }
    for (size_t i = 0; i < UTIL_COUNT(bad); i++)
        assert_non_null(util_endpoint_parse(bad[i], "127.0.0.1", 99, &parsed));
}

static void units_are_read_and_written(void **unused)
{
    static const char *const times[] = {" ns", " us"};

    assert_int_equal(util_time_unit("ms,", 2), 1000000);
    assert_int_equal(util_time_unit("Minutes", 7), 60000000000);
    assert_int_equal(util_time_unit("ds", 2), 0);
    assert_int_equal(util_time_unit("", 0), 0);
    assert_string_equal(util_size_text(1023).text, "1023 B");
    assert_string_equal(util_size_text(1.5 * 1048576).text, "1.5 MiB");
    assert_string_equal(util_size_text(1048575).text, "1 MiB");
    assert_string_equal(util_scaled_text(999.5, 1000, times, 2).text, "1 us");
    assert_string_equal(util_scaled_text(12345678, 1000, times, 2).text, "12346 us");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_agrees_with_an_array),
        cmocka_unit_test(text_cannot_drive_a_terminal),
        cmocka_unit_test(numbers_are_whole_and_within_their_limit),
        cmocka_unit_test(endpoints_are_read_as_people_write_them),
        cmocka_unit_test(units_are_read_and_written),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
