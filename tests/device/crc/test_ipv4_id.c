/* How many IPv4 ids a receiver would take: the damage that passes the ICRC grows with them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/util/endpoint.h"
#include "common/util/random.h"
#include "device/crc/ipv4_id.h"
#include "wire/bytes.h"

static struct ipv4_ids ids;
static struct verbena_route route;

static enum ipv4_id_verdict arrive(struct ipv4_ids *receiver, uint32_t psn, uint16_t id)
{
    uint8_t packet[32] = {0};

    wire_put32(packet + 8, psn);
    return ipv4_id_judge(receiver, &route, id, packet, sizeof(packet));
}

static unsigned count_good_ids(void)
{
    static struct ipv4_ids copy;
    unsigned good = 0;

    for (unsigned id = 0; id <= UINT16_MAX; id++) {
        copy = ids;
        good += arrive(&copy, 0xabcdef, (uint16_t)id) == IPV4_ID_GOOD;
    }
    return good;
}

static int start(void **unused)
{
    memset(&ids, 0, sizeof(ids));
    route = (struct verbena_route){.source = util_address_from_ipv4("\12\0\0\1"),
                                   .destination = util_address_from_ipv4("\12\0\0\2")};
    return 0;
}

static void any_history_leaves_24_bits(void **unused)
{
    uint64_t seed = 1;

    for (uint32_t psn = 0; psn < 1000; psn++) {
        route.source_port = psn % 5;
        arrive(&ids, psn, (uint16_t)util_seeded(&seed));
    }
    route.source_port = 0;
    assert_in_range(count_good_ids(), IPV4_ID_OWN + 1, 255 - IPV4_ID_STEP);
}

static void a_counter_is_doubted_once_for_each_jump(void **unused)
{
    unsigned doubted = 0;

    for (uint32_t psn = 0; psn < 200000; psn++)
        doubted +=
            arrive(&ids, psn, (uint16_t)(5000 + 3 * psn + psn / 50000 * 7000)) != IPV4_ID_GOOD;
    assert_int_equal(doubted, 4);
}

static void a_window_that_is_resent_passes_whatever_its_ids(void **unused)
{
    uint64_t seed = 2;
    bool taken[1024];

    for (uint32_t psn = 0; psn < UTIL_COUNT(taken); psn++)
        taken[psn] = arrive(&ids, psn, (uint16_t)util_seeded(&seed)) == IPV4_ID_GOOD;
    for (uint32_t psn = 0; psn < UTIL_COUNT(taken); psn++)
        assert_true(taken[psn] || arrive(&ids, psn, (uint16_t)util_seeded(&seed)) == IPV4_ID_GOOD);
}

static void verbena_sends_no_other_ids_than_its_own(void **unused)
{
    ipv4_id_note(&ids, &route, 0);
    assert_int_equal(count_good_ids(), IPV4_ID_OWN);
    assert_int_equal(arrive(&ids, 1, 9000), IPV4_ID_DAMAGED);
    /* Another sender has come by the port. */
    assert_int_equal(arrive(&ids, 2, 9001), IPV4_ID_DOUBTFUL);
    assert_int_equal(arrive(&ids, 3, 9002), IPV4_ID_GOOD);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(any_history_leaves_24_bits, start),
        cmocka_unit_test_setup(a_counter_is_doubted_once_for_each_jump, start),
        cmocka_unit_test_setup(a_window_that_is_resent_passes_whatever_its_ids, start),
        cmocka_unit_test_setup(verbena_sends_no_other_ids_than_its_own, start),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
