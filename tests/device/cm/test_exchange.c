/* Two InfiniBand CM exchanges over a simulated network that loses, repeats and delays messages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

#include "common/util/random.h"
#include "device/cm/exchange.h"

enum {
    ACTIVE,
    PASSIVE,
    MAX_FLYING = 512,
    MAX_STEPS = 10000,
    SCHEDULES = 20000
};
enum fate {
    DELIVER,
    LOSE,
    REPEAT,
    DELAY,
    FATES
};

/* What the programs do, and when. UTIL_NEVER means that they do not. */
struct script {
    bool datagram, rejects;
    bool data_arrives;  /* the passive side sees data once the active one is connected */
    uint64_t think[2];  /* before answering CONNECT_RESPONSE or the request */
    uint64_t linger[2]; /* from being connected to disconnecting */
};

struct side {
    struct cm_exchange exchange;
    char events[16]; /* one letter each */
    int status;      /* the last event's that was not 0 */
    struct cm_parameters heard;
    uint64_t answer_at, disconnect_at, failed_at;
    uint16_t exit_message; /* its type, or 0 */
};

struct flying {
    uint8_t mad[VERBENA_MAD_SIZE];
    int to;
    uint64_t at;
};

static struct {
    struct script script;
    struct side side[2];
    struct flying flying[MAX_FLYING];
    size_t count;
    uint64_t now, seed;
    unsigned sent[VERBENA_CM_SIDR_REP + 1];
    /* The first `times` messages of this type meet this fate; with no type, fates are random. */
    uint16_t victim;
    enum fate fate;
    unsigned times, percent;
} world;

static const struct cm_parameters offers[2] = {
    {.qp_number = 0x111111,
     .responder_resources = 3,
     .initiator_depth = 5,
     .retry_count = 6,
     .rnr_retry_count = 2,
     .private_length = 3,
     .private_data = "abc"},
    {.qp_number = 0x222222,
     .responder_resources = 4,
     .initiator_depth = 2,
     .rnr_retry_count = 7,
     .private_length = 2,
     .private_data = "de"},
};

static int index_of(const struct cm_exchange *exchange)
{
    return exchange == &world.side[PASSIVE].exchange;
}

static uint64_t after(uint64_t delay)
{
    return delay == UTIL_NEVER ? UTIL_NEVER : world.now + delay;
}

static uint64_t draw(uint64_t limit)
{
    return util_seeded(&world.seed) % limit;
}

static void launch(int to, const uint8_t *mad, uint64_t delay)
{
    assert_true(world.count < MAX_FLYING);
    world.flying[world.count] = (struct flying){.to = to, .at = after(delay)};
    memcpy(world.flying[world.count++].mad, mad, VERBENA_MAD_SIZE);
}

static void on_send(struct cm_exchange *exchange, const uint8_t *mad)
{
    struct verbena_cm message;
    enum fate fate = DELIVER;

    assert_int_equal(verbena_cm_parse(&message, mad, VERBENA_MAD_SIZE), 0);
    if (world.sent[message.mad.attribute]++ < world.times && message.mad.attribute == world.victim)
        fate = world.fate;
    if (draw(100) < world.percent)
        fate = LOSE + draw(FATES - LOSE);
    uint64_t late = world.percent ? draw(1500) * UTIL_MS : 1500 * UTIL_MS;
    if (fate == DELIVER || fate == REPEAT)
        launch(!index_of(exchange), mad, UTIL_MS);
    if (fate == REPEAT)
        launch(!index_of(exchange), mad, UTIL_MS);
    if (fate == DELAY || fate == REPEAT)
        launch(!index_of(exchange), mad, late);
}

static void note(struct side *side, char letter)
{
    assert_true(strlen(side->events) + 1 < sizeof(side->events));
    side->events[strlen(side->events)] = letter;
}

static void on_report(struct cm_exchange *exchange, enum cm_event_type type, int status,
                      const struct cm_parameters *parameters)
{
    static const char letters[] = {
        [CM_EVENT_CONNECT_RESPONSE] = 'R', [CM_EVENT_ESTABLISHED] = 'E',
        [CM_EVENT_DISCONNECTED] = 'D',     [CM_EVENT_TIMEWAIT_EXIT] = 'T',
        [CM_EVENT_REJECTED] = 'J',         [CM_EVENT_UNREACHABLE] = 'U',
    };
    int who = index_of(exchange);
    struct side *side = &world.side[who];

    note(side, letters[type]);
    if (parameters)
        side->heard = *parameters;
    if (status) {
        side->status = status;
        side->failed_at = world.now;
    }
    if (type == CM_EVENT_CONNECT_RESPONSE)
        side->answer_at = after(world.script.think[who]);
    if (type == CM_EVENT_ESTABLISHED)
        side->disconnect_at = after(world.script.linger[who]);
}

static void set_exit_message(struct cm_exchange *exchange, const struct verbena_cm *message)
{
    world.side[index_of(exchange)].exit_message = message ? message->mad.attribute : 0;
}

static void arrive(const struct flying *flying)
{
    struct side *side = &world.side[flying->to];
    struct verbena_cm message;

    verbena_cm_parse(&message, flying->mad, VERBENA_MAD_SIZE);
    if (side->exchange.state != CM_EXCHANGE_IDLE) {
        cm_exchange_receive(&side->exchange, &message, world.now);
    } else if (message.mad.attribute == VERBENA_CM_REQ ||
               message.mad.attribute == VERBENA_CM_SIDR_REQ) {
        cm_exchange_requested(&side->exchange, &message);
        side->heard = cm_exchange_offer(&message);
        side->answer_at = after(world.script.think[PASSIVE]);
        note(side, 'Q');
    }
}

static void act(int who)
{
    struct side *side = &world.side[who];

    if (side->answer_at <= world.now) {
        side->answer_at = UTIL_NEVER;
        if (who == ACTIVE) {
            cm_exchange_confirm(&side->exchange);
            side->disconnect_at = after(world.script.linger[who]);
            if (world.script.data_arrives)
                cm_exchange_notify(&world.side[PASSIVE].exchange);
        } else if (world.script.rejects) {
            cm_exchange_reject(&side->exchange, &offers[who], VERBENA_CM_REJ_CONSUMER);
        } else {
            cm_exchange_accept(&side->exchange, &offers[who], world.now);
        }
    }
    if (side->disconnect_at <= world.now) {
        side->disconnect_at = UTIL_NEVER;
        cm_exchange_disconnect(&side->exchange, world.now);
    }
    if (side->exchange.deadline <= world.now)
        cm_exchange_expire(&side->exchange, world.now);
}

static uint64_t next_moment(void)
{
    uint64_t next = UTIL_NEVER;

    for (size_t i = 0; i < world.count; i++)
        next = UTIL_MIN(next, world.flying[i].at);
    for (const struct side *side = world.side; side < world.side + 2; side++)
        next = UTIL_MIN(UTIL_MIN(next, side->exchange.deadline),
                        UTIL_MIN(side->answer_at, side->disconnect_at));
    return next;
}

static void start(struct script script)
{
    static const struct cm_exchange_calls calls = {on_send, on_report, set_exit_message};

    memset(&world, 0, sizeof(world));
    world.script = script;
    for (int who = ACTIVE; who <= PASSIVE; who++)
        world.side[who] = (struct side){
            .exchange = {&calls, 0x1000001 + who, 100 + who, 7 + who, .deadline = UTIL_NEVER},
            .answer_at = UTIL_NEVER,
            .disconnect_at = UTIL_NEVER,
        };
}

static void spoil(uint16_t victim, enum fate fate, unsigned times)
{
    world.victim = victim;
    world.fate = fate;
    world.times = times;
}

static void send_request(void)
{
    struct verbena_cm request = {
        .mad.attribute = world.script.datagram ? VERBENA_CM_SIDR_REQ : VERBENA_CM_REQ,
        .path_mtu = IBV_MTU_1024,
    };

    cm_exchange_connect(&world.side[ACTIVE].exchange, &request, &(struct verbena_cm_ip){0},
                        &offers[ACTIVE], world.now);
}

/* Runs until nothing more can happen. */
static void settle(void)
{
    for (int steps = 0; next_moment() != UTIL_NEVER; steps++) {
        assert_true(steps < MAX_STEPS);
        world.now = next_moment();
        for (size_t i = 0; i < world.count;) {
            struct flying flying = world.flying[i];

            if (flying.at > world.now) {
                i++;
                continue;
            }
            memmove(&world.flying[i], &world.flying[i + 1], (--world.count - i) * sizeof(flying));
            arrive(&flying);
        }
        act(ACTIVE);
        act(PASSIVE);
    }
}

static void run_and_expect(const char *active, const char *passive)
{
    send_request();
    settle();
    assert_string_equal(world.side[ACTIVE].events, active);
    assert_string_equal(world.side[PASSIVE].events, passive);
}

static const struct script stays = {.linger = {UTIL_NEVER, UTIL_NEVER}};
static const struct script leaves = {.linger = {5 * UTIL_SECOND, UTIL_NEVER}};

static void both_sides_agree_on_the_qp(void **state)
{
    const struct cm_exchange *active = &world.side[ACTIVE].exchange;
    const struct cm_exchange *passive = &world.side[PASSIVE].exchange;

    start(stays);
    run_and_expect("R", "QE");
    assert_int_equal(active->remote_qp, 0x222222);
    assert_int_equal(passive->remote_qp, 0x111111);
    assert_int_equal(active->send_psn, passive->receive_psn);
    assert_int_equal(passive->send_psn, active->receive_psn);
    /* The REP decides the depths, and each side sets the other's RNR retries. */
    assert_int_equal(active->initiator_depth, 4);
    assert_int_equal(active->responder_resources, 2);
    assert_int_equal(passive->initiator_depth, 2);
    assert_int_equal(passive->responder_resources, 4);
    assert_int_equal(active->rnr_retry_count, 7);
    assert_int_equal(passive->rnr_retry_count, 2);
    assert_int_equal(passive->retry_count, 6);
    assert_string_equal((char *)world.side[PASSIVE].heard.private_data, "abc");
    assert_string_equal((char *)world.side[ACTIVE].heard.private_data, "de");
    assert_int_equal(world.side[ACTIVE].exit_message, VERBENA_CM_DREQ);
    assert_int_equal(world.side[PASSIVE].exit_message, VERBENA_CM_DREQ);
}

static void each_message_may_be_lost_repeated_or_delayed(void **state)
{
    struct script slow = leaves;

    slow.think[ACTIVE] = slow.think[PASSIVE] = 500 * UTIL_MS;
    for (int type = VERBENA_CM_REQ; type <= VERBENA_CM_SIDR_REP; type++) {
        for (unsigned variant = 0; variant < 3 * (FATES - LOSE); variant++) {
            bool datagram = type >= VERBENA_CM_SIDR_REQ, rejects = type == VERBENA_CM_REJ;

            start(type == VERBENA_CM_MRA ? slow : leaves);
            world.script.datagram = datagram;
            world.script.rejects = rejects;
            spoil(type, LOSE + variant / 3, 1 + variant % 3);
            run_and_expect(datagram  ? "E"
                           : rejects ? "J"
                                     : "RDT",
                           datagram || rejects ? "Q" : "QEDT");
            assert_true(world.sent[type] > 0);
            assert_int_equal(world.side[ACTIVE].status, rejects ? VERBENA_CM_REJ_CONSUMER : 0);
            assert_int_equal(world.side[ACTIVE].exit_message | world.side[PASSIVE].exit_message, 0);
        }
    }
}

static void data_that_overtakes_the_rtu_establishes_once(void **state)
{
    for (enum fate fate = LOSE; fate < FATES; fate++) {
        start(leaves);
        world.script.data_arrives = true;
        spoil(VERBENA_CM_RTU, fate, UINT32_MAX);
        run_and_expect("RDT", "QEDT");
    }
}

static void a_dreq_that_overtakes_the_rtu_still_establishes(void **state)
{
    start(leaves);
    world.script.linger[ACTIVE] = 0;
    spoil(VERBENA_CM_RTU, LOSE, UINT32_MAX);
    run_and_expect("RDT", "QEDT");
}

static void crossed_disconnects_end_both_sides_once(void **state)
{
    for (int type = VERBENA_CM_DREQ; type <= VERBENA_CM_DREP; type++) {
        for (enum fate fate = DELIVER; fate < FATES; fate++) {
            start((struct script){.linger = {UTIL_SECOND + UTIL_MS, UTIL_SECOND}});
            spoil(type, fate, 2);
            run_and_expect("RDT", "QEDT");
            assert_true(world.sent[VERBENA_CM_DREQ] >= 2);
            assert_int_equal(world.side[ACTIVE].status | world.side[PASSIVE].status, 0);
        }
    }
}

static void silence_ends_in_a_timeout(void **state)
{
    start(stays);
    spoil(VERBENA_CM_REQ, LOSE, UINT32_MAX);
    run_and_expect("U", "");
    assert_int_equal(world.side[ACTIVE].status, -ETIMEDOUT);
    assert_int_equal(world.side[ACTIVE].failed_at, CM_EXCHANGE_PATIENCE);
    /* The REQ promises at most 15 retries. */
    assert_in_range(world.sent[VERBENA_CM_REQ], 8, 16);

    start(stays);
    spoil(VERBENA_CM_RTU, LOSE, UINT32_MAX);
    run_and_expect("RDT", "QU");

    start(leaves);
    spoil(VERBENA_CM_DREP, LOSE, UINT32_MAX);
    run_and_expect("RDT", "QEDT");
    assert_int_equal(world.side[ACTIVE].status, -ETIMEDOUT);
}

static void an_mra_buys_a_slow_program_a_minute_and_no_more(void **state)
{
    for (int who = ACTIVE; who <= PASSIVE; who++) {
        start(stays);
        world.script.think[who] = 60 * UTIL_SECOND;
        run_and_expect("R", "QE");
    }
    start(stays);
    world.script.think[PASSIVE] = UTIL_NEVER;
    run_and_expect("U", "QJ");
    assert_int_equal(world.side[PASSIVE].status, VERBENA_CM_REJ_TIMEOUT);
}

static void abandoning_tells_the_peer(void **state)
{
    start(stays);
    send_request();
    cm_exchange_abandon(&world.side[ACTIVE].exchange, world.now);
    settle();
    assert_string_equal(world.side[PASSIVE].events, "QJ");

    for (int who = ACTIVE; who <= PASSIVE; who++) {
        start(stays);
        run_and_expect("R", "QE");
        cm_exchange_abandon(&world.side[who].exchange, world.now);
        settle();
        assert_non_null(strstr(world.side[!who].events, "DT"));
    }
}

static void a_message_for_another_connection_changes_nothing(void **state)
{
    static const uint8_t room[VERBENA_CM_PRIVATE_MAX];

    start(stays);
    run_and_expect("R", "QE");
    struct cm_exchange *passive = &world.side[PASSIVE].exchange;
    struct verbena_cm wrong_id = {
        .mad.attribute = VERBENA_CM_DREQ, .local_id = 5, .qp = 0x222222, .private_data = room};
    struct verbena_cm wrong_qp = wrong_id;

    wrong_qp.local_id = passive->remote_id;
    wrong_qp.qp++;
    cm_exchange_receive(passive, &wrong_id, world.now);
    cm_exchange_receive(passive, &wrong_qp, world.now);
    assert_int_equal(passive->state, CM_EXCHANGE_ESTABLISHED);
}

static void random_schedules_connect_and_disconnect_once(void **state)
{
    for (uint64_t seed = 1; seed <= SCHEDULES; seed++) {
        start(stays);
        world.seed = seed;
        world.percent = 1 + draw(40);
        world.script.data_arrives = draw(2);
        for (int who = ACTIVE; who <= PASSIVE; who++) {
            world.script.think[who] = draw(2) * draw(400) * UTIL_MS;
            world.script.linger[who] = draw(2) * draw(300) * UTIL_MS;
        }
        send_request();
        settle();
        if (strcmp(world.side[ACTIVE].events, "RDT") != 0 ||
            strcmp(world.side[PASSIVE].events, "QEDT") != 0 || world.side[ACTIVE].exit_message ||
            world.side[PASSIVE].exit_message)
            fail_msg("seed %d: the events were %s and %s", (int)seed, world.side[ACTIVE].events,
                     world.side[PASSIVE].events);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_sides_agree_on_the_qp),
        cmocka_unit_test(each_message_may_be_lost_repeated_or_delayed),
        cmocka_unit_test(data_that_overtakes_the_rtu_establishes_once),
        cmocka_unit_test(a_dreq_that_overtakes_the_rtu_still_establishes),
        cmocka_unit_test(crossed_disconnects_end_both_sides_once),
        cmocka_unit_test(silence_ends_in_a_timeout),
        cmocka_unit_test(an_mra_buys_a_slow_program_a_minute_and_no_more),
        cmocka_unit_test(abandoning_tells_the_peer),
        cmocka_unit_test(a_message_for_another_connection_changes_nothing),
        cmocka_unit_test(random_schedules_connect_and_disconnect_once),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
