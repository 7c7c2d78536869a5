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

    if (!fault_parse(text, false, &spec, &problem))
        fail_msg("%s", problem.text);
    return spec;
}

static struct fault_state faults;

static void configure(const char *text)
{
    struct fault_spec spec = parsed(text);

    fault_configure(&faults, &spec);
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
        struct fault_spec spec = parsed(texts[i]);

        assert_int_equal(spec.loss, FAULT_CERTAIN / 100);
        assert_int_equal(spec.duplicate, FAULT_CERTAIN / 200);
        assert_int_equal(spec.reorder, FAULT_CERTAIN);
        assert_int_equal(spec.corrupt, 0);
        assert_int_equal(spec.delay, 2 * UTIL_MS);
        assert_int_equal(spec.seed, 16);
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
        {"fail=malloc:1", "not a verb"},
        {"\033[2J=1", "'\\x1b[2J=1'"},
    };
    struct fault_spec spec;
    struct fault_problem problem;

    for (size_t i = 0; i < UTIL_COUNT(cases); i++) {
        assert_false(fault_parse(cases[i][0], false, &spec, &problem));
        if (!strstr(problem.text, cases[i][1]))
            fail_msg("%s gave: %s", cases[i][0], problem.text);
    }
}

static void tcp_refuses_what_it_would_hide(void **state)
{
    struct fault_spec spec;
    struct fault_problem problem;

    assert_true(fault_parse("corrupt=1%,delay=1ms,down=1s,loss=0%", true, &spec, &problem));
    assert_false(fault_parse("delay=1ms,reorder=1%", true, &spec, &problem));
    assert_non_null(strstr(problem.text, "'reorder=1%': iWARP runs on TCP"));
}

static void outages_come_in_order(void **state)
{
    struct fault_spec spec = parsed("down=1min,down=5s + 2s");

    assert_int_equal(spec.outage_count, 2);
    assert_int_equal(spec.outages[0].down, 5 * UTIL_SECOND);
    assert_int_equal(spec.outages[0].up, 7 * UTIL_SECOND);
    assert_int_equal(spec.outages[1].down, 60 * UTIL_SECOND);
    assert_true(spec.outages[1].up == UTIL_NEVER);
}

/* Returns a digest of which packets were lost. */
static uint64_t losses(const char *text, unsigned *count)
{
    uint64_t digest = 0;

    configure(text);
    *count = 0;
    for (unsigned i = 0; i < 100000; i++) {
        if (fault_judge_packet(&faults).drop) {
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
    assert_true(losses("loss=2%,dup=5%,seed=7", &count) == digest);
    assert_true(losses("loss=2%,seed=8", &count) != digest);
}

static void only_the_named_calls_fail(void **state)
{
    configure("fail=ibv_reg_mr:3,fail=destroy_qp:2+");
    assert_false(faults.spoils_packets);
    for (int call = 1; call <= 5; call++) {
        assert_int_equal(FAULT_CHECK(&faults, ibv_reg_mr), call == 3 ? -ENOMEM : 0);
        assert_int_equal(FAULT_CHECK(&faults, ibv_destroy_qp), call >= 2 ? -EBUSY : 0);
        assert_int_equal(FAULT_CHECK(&faults, ibv_alloc_pd), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(spellings_give_one_spec),
        cmocka_unit_test(each_mistake_is_named),
        cmocka_unit_test(tcp_refuses_what_it_would_hide),
        cmocka_unit_test(outages_come_in_order),
        cmocka_unit_test(a_seed_repeats_its_losses),
        cmocka_unit_test(only_the_named_calls_fail),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
