/* The accommodations that hide scheduling, with and without their cause, in simulated time. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "device/roce/protocol/protocol.h"
#include "endpoint.h"
#include "simulation.h"

enum {
    TRIES = 4
};

struct conditions {
    uint8_t timeout;
    uint64_t latency; /* each way; 0 loses every packet */
    bool same_host, strict;
};

struct outcome {
    uint64_t duration, hidden;
    unsigned sends;
};

static unsigned sends;

static bool count_sends(const struct verbena_ib *packet)
{
    sends += packet->opcode == VERBENA_OP_SEND_ONLY;
    return true;
}

static bool lose(const struct verbena_ib *packet)
{
    return false;
}

/* Posts a Send for which there is no receive, and runs until it fails. */
static struct outcome fail_a_send(struct conditions conditions)
{
    static uint8_t memory[2][4096];
    struct endpoint a, b;
    struct ibv_wc wc;
    const struct endpoint_settings settings = {
        .mtu = IBV_MTU_1024,
        .timeout = conditions.timeout,
        .retry_cnt = TRIES - 1,
        .rnr_retry = TRIES - 1,
        .min_rnr_timer = 1,
    };

    simulation_start(1, &(struct simulation_weather){.latency = conditions.latency});
    simulation_filter = conditions.latency ? count_sends : lose;
    struct verbs_device *device = simulation_hosts[0].roce.device;
    device->strict = conditions.strict;
    endpoint_open(&a, 0, IBV_QPT_RC, memory[0], sizeof(memory[0]));
    endpoint_open(&b, 1, IBV_QPT_RC, memory[1], sizeof(memory[1]));
    endpoint_connect(&a, b.qp->qp_num, &settings);
    endpoint_connect(&b, a.qp->qp_num, &settings);
    struct roce_qp *requester = verbs_qp(a.qp)->transport_state;
    requester->peer->local = conditions.same_host;

    uint64_t start = simulation_time, hidden = simulation_counters(device).differences_hidden;
    sends = 0;
    endpoint_post(&a, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, 0, 8);
    while (verbs_poll_cq(a.send_cq, 1, &wc) == 0)
        assert_true(simulation_step());
    assert_int_equal(wc.status,
                     conditions.latency ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR);
    struct outcome outcome = {simulation_time - start,
                              simulation_counters(device).differences_hidden - hidden, sends};
    endpoint_close(&a);
    endpoint_close(&b);
    return outcome;
}

/* IBA 9.7.6.1.3: 11 stands for 8.4 ms, and 12 for 16.8 ms. */
static void a_short_timeout_is_lengthened_and_counted_even_if_strict(void **unused)
{
    for (int strict = 0; strict <= 1; strict++) {
        struct outcome outcome = fail_a_send((struct conditions){.timeout = 11, .strict = strict});

        assert_int_equal(outcome.duration, TRIES * (16 * UTIL_MS));
        assert_int_equal(outcome.hidden, TRIES);
    }
}

static void a_longer_timeout_is_kept(void **unused)
{
    struct outcome outcome = fail_a_send((struct conditions){.timeout = 12});

    assert_int_equal(outcome.duration, TRIES * (UINT64_C(4096) << 12));
    assert_int_equal(outcome.hidden, 0);
}

/* Strict, since otherwise late-receive adds tries of its own. */
static struct outcome exhaust_rnr_retry(uint64_t latency, bool same_host)
{
    return fail_a_send((struct conditions){20, latency, same_host, .strict = true});
}

static void a_starved_receiver_gets_32_more_tries(void **unused)
{
    struct outcome outcome = exhaust_rnr_retry(1500 * UTIL_US, true);

    assert_int_equal(outcome.hidden, 32);
    assert_true(outcome.sends >= TRIES + 32);
}

static void a_prompt_or_remote_receiver_gets_none(void **unused)
{
    struct outcome prompt = exhaust_rnr_retry(10 * UTIL_US, true);

    assert_int_equal(prompt.sends, TRIES);
    assert_int_equal(prompt.hidden, 0);
    assert_int_equal(exhaust_rnr_retry(1500 * UTIL_US, false).hidden, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_timeout_is_lengthened_and_counted_even_if_strict),
        cmocka_unit_test(a_longer_timeout_is_kept),
        cmocka_unit_test(a_starved_receiver_gets_32_more_tries),
        cmocka_unit_test(a_prompt_or_remote_receiver_gets_none),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
