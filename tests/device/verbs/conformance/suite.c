/* usage: verbs_conformance [PATTERN | -PATTERN]...   (shell patterns for FILE.NAME) */
#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>

#include "suite.h"

#include <cmocka.h>

struct test {
    char name[128];
    unsigned needs;
    void (*run)(void);
};

static struct test tests[512];
static size_t test_count;

bool suite_has(unsigned properties)
{
    unsigned present = rig.iwarp ? TERMINATES : ~(unsigned)TERMINATES;

    return !(properties & ~present);
}

void suite_add(const char *file, const char *name, unsigned needs, void (*run)(void))
{
    CHECK(test_count < UTIL_COUNT(tests));

    struct test *test = &tests[test_count++];

    file = basename(file);
    snprintf(test->name, sizeof(test->name), "%.*s.%s", (int)strcspn(file, "."), file, name);
    test->needs = needs;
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

void suite_expect_no_message(struct end *end)
{
    if (suite_has(TERMINATES))
        EQUAL(rig_next(end->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
    else
        rig_settle();
    EMPTY(end->recv_cq);
}

void suite_expect_refused(struct end *end, enum ibv_wr_opcode op, uint64_t id,
                          enum ibv_wc_status status)
{
    bool answered = op == IBV_WR_RDMA_READ || op == IBV_WR_ATOMIC_FETCH_AND_ADD ||
                    op == IBV_WR_ATOMIC_CMP_AND_SWP;
    struct ibv_wc wc = rig_next(end->send_cq);

    EQUAL(wc.wr_id, id);
    EQUAL(wc.qp_num, end->qp->qp_num);
    if (suite_has(RETRIES) || answered || wc.status != IBV_WC_SUCCESS)
        EQUAL(wc.status, status);
    else if (status == IBV_WC_REM_ACCESS_ERR)
        EVENT(QP_ACCESS_ERR, end->qp);
    else if (status == IBV_WC_REM_INV_REQ_ERR)
        EVENT(QP_REQ_ERR, end->qp);
    else
        EVENT(QP_FATAL, end->qp);
}

void suite_expect_access_error(struct pair pair, struct work work)
{
    RECEIVE(pair.b, .id = 803);
    OK(rig_send(pair.a, work));
    /* On iWARP a Send could succeed before the Terminate comes, and a Read cannot. */
    OK(rig_send(pair.a, (struct work){rig.iwarp ? IBV_WR_RDMA_READ : IBV_WR_SEND, .id = 804,
                                      .unsignalled = true}));
    suite_expect_refused(pair.a, work.op, work.id, IBV_WC_REM_ACCESS_ERR);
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

    rig_open(NULL);
    for (struct test *test = tests; test < tests + test_count; test++) {
        if (!chosen(test->name, argv + 1))
            continue;
        if (suite_has(test->needs))
            units[count++] = (struct CMUnitTest){test->name, run_one, NULL, clean_up, test};
        else
            printf("left out on this transport: %s\n", test->name);
    }
    CHECK(count);
    check_on_failure = fail_test;

    int failures = _cmocka_run_group_tests("verbs", units, count, NULL, NULL);

    check_on_failure = NULL;
    if (failures)
        return 1;
    rig_close();
    return 0;
}
