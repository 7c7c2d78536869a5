/* The text of --fault, and the faults that it gives. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "common/util/clock.h"
#include "device/fault/fault.h"

static struct fault_spec parsed(const char *text)
{
    struct fault_spec spec;
    struct fault_problem problem;

    if (!fault_parse_for(text, &(struct fault_use){0}, &spec, &problem))
        fail_msg("%s", problem.text);
    return spec;
}

static struct fault_state faults;

static void configure(const char *text)
{
    struct fault_spec spec = parsed(text);

    faults = (struct fault_state){0};
    fault_add(&faults, &spec, "verbena0", UTIL_NEVER);
}

/* Returns false if there is no room. */
static bool inject(const char *text, uint32_t qp, uint64_t now)
{
    struct fault_spec spec;
    struct fault_problem problem;

    assert_true(
        fault_parse_for(text, &(struct fault_use){.injected = true, .qp = qp}, &spec, &problem));
    if (!fault_has_room(&faults, &spec, "verbena0"))
        return false;
    fault_add(&faults, &spec, "verbena0", now);
    return true;
}

static bool drops(enum fault_packets kind, uint32_t qp, bool resent)
{
    return fault_judge_packet(&faults, (struct fault_packet){kind, qp, resent}).drop;
}

static void spellings_give_one_spec(void **state)
{
    static const char *const texts[] = {
        "loss=1%,dup=0.5%,reorder=100%,corrupt=0%,delay=2ms,seed=16",
        " Loss = 1 % , DUP=.5%; reorder=100.0%  corrupt=0 delay=2000 us seed=0x10,\r\n",
        "seed=16,delay=0.002s,drop=1.%,duplicate=0.50%,reorder=100%",
        "loss=1%\ndup=0.5%\nreorder=100%\ndelay=2000\xc2\xb5s\nseed=16\n",
    };

    for (size_t i = 0; i < UTIL_COUNT(texts); i++) {
        uint64_t values[FAULT_SEED + 1] = {0};
        struct fault_spec spec = parsed(texts[i]);

        for (unsigned n = 0; n < spec.count; n++)
            values[spec.rules[n].kind] = spec.rules[n].chance ?: spec.rules[n].time;
        assert_int_equal(values[FAULT_DROP], FAULT_CERTAIN / 100);
        assert_int_equal(values[FAULT_DUPLICATE], FAULT_CERTAIN / 200);
        assert_int_equal(values[FAULT_REORDER], FAULT_CERTAIN);
        assert_int_equal(values[FAULT_CORRUPT], 0);
        assert_int_equal(values[FAULT_DELAY], 2 * UTIL_MS);
        assert_int_equal(values[FAULT_SEED], 16);
    }
}

static void each_mistake_is_named(void **state)
{
    static const char *const cases[][2] = {
        {"", "no fault is named"},
        {"los=1%", "'los=1%': no such fault"},
        {"loss", "as in loss=1%"},
        {"loss=", "expected a percentage"},
        {"loss=-1%", "expected a percentage"},
        {"dup=1%,loss=0.01", "'loss=0.01': the number needs a percent sign"},
        {"loss=0,5%", "'loss=0,5%': a comma separates"},
        {"loss=101%", "at most 100%"},
        {"loss=0.00000000001%", "smallest share"},
        {"loss=1%x", "unexpected text"},
        {"loss=1%,loss=2%", "given twice"},
        {"delay=2", "units"},
        {"delay=2parsecs", "units"},
        {"delay=11s", "at most 10s"},
        {"down=99999999999999999999999h", "at most a year"},
        {"seed=seven", "whole number"},
        {"seed=18446744073709551616", "64 bits"},
        {"down=5s+", "expected a time"},
        {"down=5s+0s", "not 0"},
        {"down=5s+2s,down=6s+3s", "another down="},
        {"fail=", "expected a verb"},
        {"fail=ibv_reg_mr", "say which call"},
        {"fail=ibv_reg_mr:0", "counted from 1"},
        {"fail=ibv_create_qp_ex:1", "did you mean ibv_create_qp"},
        {"loss=5", "needs a percent sign"},
        {"drop=0.5", "needs a percent sign"},
        {"drop=1,5%", "a comma separates"},
        {"drop=ack", "say which"},
        {"drop=ack:0", "counted from 1"},
        {"drop=syn:1", "no such kind"},
        {"drop=99999999999999999999", "64 bits"},
        {"ecn=cnp:1", "no part in ECN"},
        {"fatal", "as in fatal=5s"},
        {"up", "is for 'verbena inject'"},
        {"loss=1%@", "after @ comes"},
        {"loss=1%@a@b", "after @ comes"},
        {"loss=1%@qp:0x01002a", "differ in every run"},
        {"down=1s@qp:1", "no one QP"},
        {"fail=ibv_reg_mr:1@qp:1", "no one QP"},
        {"fail=rdma_create_id:1@verbena0", "no device"},
        {"fail=ibv_reg_mr:1:EWHAT", "name of an errno"},
        {"fail=rdma_connect:1:EAGAIN", "cannot be made to fail with"},
        {"fail=rdma_create_qp:1", "name ibv_create_qp"},
        {"fail=malloc:1", "not a verb"},
        {"\033[2J=1", "'\\x1b[2J=1'"},
    };
    struct fault_spec spec;
    struct fault_problem problem;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        assert_false(fault_parse_for(cases[i][0], &(struct fault_use){0}, &spec, &problem));
        if (!strstr(problem.text, cases[i][1]))
            fail_msg("%s gave: %s", cases[i][0], problem.text);
    }
}

static void tcp_refuses_what_it_would_hide(void **state)
{
    struct fault_spec spec;
    struct fault_problem problem;

    assert_true(fault_parse_for("corrupt=1%,delay=1ms,down=1s,loss=0%",
                                &(struct fault_use){.over_tcp = true}, &spec, &problem));
    assert_false(fault_parse_for("delay=1ms,reorder=1%", &(struct fault_use){.over_tcp = true},
                                 &spec, &problem));
    assert_non_null(strstr(problem.text, "'reorder=1%': iWARP runs on TCP"));
}

static void expect_event(uint64_t seconds, enum fault_kind kind)
{
    assert_int_equal(fault_next_time(&faults), seconds * UTIL_SECOND);
    assert_int_equal(fault_take_event(&faults).kind, kind);
}

static void events_come_in_order(void **state)
{
    configure("down=1min,down=5s + 2s,fatal=6s,remove=1s@verbena1");
    assert_true(fault_next_time(&faults) == UTIL_NEVER);
    fault_start_clock(&faults, 100 * UTIL_SECOND);
    expect_event(105, FAULT_DOWN);
    expect_event(106, FAULT_FATAL);
    expect_event(107, FAULT_UP);
    expect_event(160, FAULT_DOWN);
    assert_true(fault_next_time(&faults) == UTIL_NEVER);
}

static void a_new_down_outlasts_the_outage_under_way(void **state)
{
    configure("down=0s+5s");
    fault_start_clock(&faults, 0);
    expect_event(0, FAULT_DOWN);
    inject("down", 0, UTIL_SECOND);
    expect_event(1, FAULT_DOWN);
    assert_true(fault_next_time(&faults) == UTIL_NEVER);
}

static void only_first_transmissions_of_data_count(void **state)
{
    configure("drop=3");
    assert_false(drops(FAULT_CM, 0, false) || drops(FAULT_SEND, 1, false));
    assert_false(drops(FAULT_ACK, 1, false) || drops(FAULT_SEND, 1, true));
    assert_false(drops(FAULT_RESPONSE, 1, false) || drops(FAULT_CNP, 1, false));
    assert_true(drops(FAULT_WRITE, 2, false));
    assert_false(drops(FAULT_WRITE, 2, true) || drops(FAULT_WRITE, 2, false));

    configure("drop=ack:2+");
    assert_false(drops(FAULT_ACK, 1, false) || drops(FAULT_ACK, 1, true));
    assert_true(drops(FAULT_ACK, 1, false) && drops(FAULT_ACK, 1, true));
    assert_false(drops(FAULT_SEND, 1, false));
}

static void a_fault_stays_on_its_qp(void **state)
{
    configure("loss=100%@qp:2");
    fault_note_qp(&faults, 70);
    assert_false(drops(FAULT_SEND, 70, false) || drops(FAULT_CM, 0, false));
    fault_note_qp(&faults, 80);
    assert_true(drops(FAULT_SEND, 80, false));
    inject("loss=100%", 70, 0);
    inject("clear", 80, 0);
    assert_true(drops(FAULT_SEND, 70, false) && !drops(FAULT_SEND, 80, false));
    inject("loss=0%", 70, 0);
    assert_false(faults.spoils_packets);
}

static void spent_faults_make_room(void **state)
{
    configure("seed=1");
    for (int i = 0; i < 10 * FAULT_MAX_RULES; i++)
        assert_true(inject("drop=1", 0, 0) && drops(FAULT_SEND, 1, false));
    for (int i = 0; i <= FAULT_MAX_RULES; i++)
        assert_int_equal(inject("drop=9", 0, 0), i < FAULT_MAX_RULES);
    assert_true(inject("clear", 0, 0));
    assert_false(faults.spoils_packets);
}

/* Returns a digest of which packets were lost. */
static uint64_t losses(const char *text, unsigned *count)
{
    uint64_t digest = 0;

    configure(text);
    *count = 0;
    for (unsigned i = 0; i < 100000; i++) {
        if (drops(FAULT_SEND, 1, false)) {
            ++*count;
            digest = digest * 31 + i;
        }
    }
    return digest;
}

static void a_seed_repeats_its_losses(void **state)
{
    unsigned count;
    uint64_t digest = losses("loss=2%,seed=7", &count);

    assert_in_range(count, 1800, 2200);
    assert_true(losses("loss=2%,dup=5%,ecn=9%,seed=7", &count) == digest);
    assert_true(losses("loss=2%,seed=8", &count) != digest);
}

static void only_the_named_calls_fail(void **state)
{
    configure("fail=ibv_reg_mr:3,fail=destroy_qp:2+,fail=rdma_connect:4+:etimedout");
    assert_false(faults.spoils_packets);
    for (int call = 1; call <= 5; call++) {
        assert_int_equal(fault_count_call(&faults, FAULT_ibv_reg_mr, 0), call == 3 ? -ENOMEM : 0);
        assert_int_equal(fault_count_call(&faults, FAULT_ibv_destroy_qp, 0),
                         call >= 2 ? -EBUSY : 0);
        assert_int_equal(fault_count_call(&faults, FAULT_ibv_alloc_pd, 0), 0);
        assert_int_equal(fault_count_call(&faults, FAULT_rdma_connect, 0),
                         call >= 4 ? -ETIMEDOUT : 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(spellings_give_one_spec),
        cmocka_unit_test(each_mistake_is_named),
        cmocka_unit_test(tcp_refuses_what_it_would_hide),
        cmocka_unit_test(events_come_in_order),
        cmocka_unit_test(a_new_down_outlasts_the_outage_under_way),
        cmocka_unit_test(only_first_transmissions_of_data_count),
        cmocka_unit_test(a_fault_stays_on_its_qp),
        cmocka_unit_test(spent_faults_make_room),
        cmocka_unit_test(a_seed_repeats_its_losses),
        cmocka_unit_test(only_the_named_calls_fail),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
