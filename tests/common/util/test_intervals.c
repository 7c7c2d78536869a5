#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/util/intervals.h"
#include "common/util/random.h"

struct member {
    struct util_interval range;
    bool present;
};

static struct member members[100000];

static void a_set_agrees_with_an_array(void **unused)
{
    enum {
        COUNT = 300
    };
    struct util_interval *set = NULL;
    uint64_t seed = 3;

    for (int round = 0; round < 20000; round++) {
        struct member *chosen = &members[util_seeded(&seed) % COUNT];
        uintptr_t start = util_seeded(&seed) % 500, end = start + 1 + util_seeded(&seed) % 40;
        unsigned overlapping = 0, equal = 0;

        if (chosen->present) {
            util_intervals_remove(&set, &chosen->range);
        } else {
            chosen->range.start = util_seeded(&seed) % 500;
            chosen->range.end =
                chosen->range.start + 1 + util_seeded(&seed) % (round % 9 ? 9 : 300);
            util_intervals_add(&set, &chosen->range);
        }
        chosen->present ^= true;
        for (const struct member *each = members; each < members + COUNT; each++) {
            overlapping += each->present && each->range.start < end && start < each->range.end;
            equal += each->present && each->range.start == start && each->range.end == end;
        }
        util_intervals_for_each (each, set, start, end, struct member, range) {
            assert_true(each->present && each->range.start < end && start < each->range.end);
            overlapping--;
        }
        assert_int_equal(overlapping, 0);
        assert_int_equal(util_intervals_find(set, start, end) != NULL, equal != 0);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static unsigned depth(const struct util_interval *node)
{
    if (!node)
        return 0;
    unsigned low = depth(node->child[0]), high = depth(node->child[1]);
    return 1 + UTIL_MAX(low, high);
}

static void ascending_intervals_make_a_shallow_tree(void **unused)
{
    struct util_interval *set = NULL;

    for (size_t i = 0; i < UTIL_COUNT(members); i++) {
        members[i].range = (struct util_interval){.start = i * 64, .end = i * 64 + 64};
        util_intervals_add(&set, &members[i].range);
    }
    assert_in_range(depth(set), 17, 64);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_set_agrees_with_an_array),
        cmocka_unit_test(ascending_intervals_make_a_shallow_tree),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
