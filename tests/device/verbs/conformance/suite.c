/* usage: verbs_conformance [PATTERN | -PATTERN]...   (shell patterns for FILE.NAME) */
#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>

#include "suite.h"

#include <cmocka.h>

struct test {
    char name[128];
    void (*run)(void);
};

static struct test tests[512];
static size_t test_count;

void suite_add(const char *file, const char *name, void (*run)(void))
{
    CHECK(test_count < UTIL_COUNT(tests));

    struct test *test = &tests[test_count++];

    file = basename(file);
    snprintf(test->name, sizeof(test->name), "%.*s.%s", (int)strcspn(file, "."), file, name);
    test->run = run;
}

void suite_expect_broken(struct pair pair)
{
    STATE(pair.a, ERR);
    STATE(pair.b, ERR);
    POST(pair.a, SEND, .id = 801);
    SENT(pair.a, 801, WR_FLUSH_ERR);
    POST(pair.b, SEND, .id = 802);
    SENT(pair.b, 802, WR_FLUSH_ERR);
}

void suite_expect_access_error(struct pair pair, struct work work)
{
    RECEIVE(pair.b, .id = 803);
    OK(rig_send(pair.a, work));
    POST(pair.a, SEND, .id = 804, .unsignalled = true);
    EQUAL(SENT(pair.a, work.id, REM_ACCESS_ERR).qp_num, pair.a->qp->qp_num);
    SENT(pair.a, 804, WR_FLUSH_ERR);
    RECEIVED(pair.b, 803, WR_FLUSH_ERR);
    suite_expect_broken(pair);
}

static void fail_test(void)
{
    fail();
}

static void run_one(void **state)
{
    const struct test *test = *state;

    test->run();
    rig_release_all();
}

static int clean_up(void **state)
{
    rig_release_all();
    rig_forget_events();
    return 0;
}

static bool chosen(const char *name, char **patterns)
{
    bool any = false, matched = false;

    for (; *patterns; patterns++) {
        bool excludes = **patterns == '-';
        bool matches = !fnmatch(*patterns + excludes, name, 0);

        if (excludes && matches)
            return false;
        any |= !excludes;
        matched |= matches;
    }
    return matched || !any;
}

int main(int argc, char **argv)
{
    static struct CMUnitTest units[UTIL_COUNT(tests)];
    size_t count = 0;

    for (struct test *test = tests; test < tests + test_count; test++)
        if (chosen(test->name, argv + 1))
            units[count++] = (struct CMUnitTest){test->name, run_one, NULL, clean_up, test};
    CHECK(count);
    rig_open(NULL);
    rig_on_failure = fail_test;

    int failures = _cmocka_run_group_tests("verbs", units, count, NULL, NULL);

    rig_on_failure = NULL;
    if (failures)
        return 1;
    rig_close();
    return 0;
}
