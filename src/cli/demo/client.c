/* The end that writes, reads and keeps the time. */
#include <stdlib.h>
#include <string.h>

#include "cli/demo/link.h"
#include "common/util/clock.h"

static struct demo_region connect_to_server(struct rdma_cm_id *id)
{
    struct rdma_conn_param terms = {
        .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};
    struct demo_region region = {0};

    demo_require(!rdma_connect(id, &terms), "rdma_connect");
    memcpy(&region, id->event->param.conn.private_data,
           UTIL_MIN(sizeof(region), id->event->param.conn.private_data_len));
    return region;
}

static void ask(struct demo_link *link, struct demo_message message)
{
    demo_send(link, message);
    struct demo_message answer = demo_receive(link);
    errno = EBADMSG;
    demo_require(!memcmp(&answer, &message, sizeof(answer)), "an answer is not its question");
}

/* Returns the time that it took. */
static uint64_t write_round(struct demo_link *link, struct demo_region region, uint32_t round)
{
    const struct demo_plan *plan = link->plan;
    uint64_t start = util_now();

    for (size_t offset = 0; offset < link->size; offset += plan->write_size) {
        int flags = offset + plan->write_size == link->size ? IBV_SEND_SIGNALED : 0;

        demo_require(!rdma_post_write(link->id, NULL, demo_round_data(link, round) + offset,
                                      plan->write_size, link->pattern_mr, flags,
                                      region.address + offset, region.key),
                     "ibv_post_send");
    }
    /* A write's completion does not say that it has landed, but the answer to a later send does. */
    demo_complete(link->id->send_cq);
    if (plan->writes > 1)
        ask(link, (struct demo_message){DEMO_PING, round});
    return util_now() - start;
}

static void move_data(struct demo_link *link, struct demo_region region, struct demo_result *result)
{
    uint64_t time = 0;
    uint32_t rounds = 0;

    for (; rounds < link->plan->rounds && time <= link->plan->time_each; rounds++) {
        time += write_round(link, region, rounds);
        ask(link, (struct demo_message){DEMO_CHECK, rounds});
    }
    demo_require(!rdma_post_read(link->id, NULL, link->region, link->size, link->region_mr,
                                 IBV_SEND_SIGNALED, region.address, region.key),
                 "ibv_post_send");
    demo_complete(link->id->send_cq);
    demo_check_region(link, rounds - 1);
    result->verified = (uint64_t)(rounds + 1) * link->size;
    result->write_rate = (double)rounds * (double)link->size * UTIL_SECOND / (double)time;
}

static int by_time(const void *a, const void *b)
{
    uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;

    return (first > second) - (first < second);
}

static double measure_latency(struct demo_link *link)
{
    uint64_t *times = calloc(link->plan->pings, sizeof(*times)), total = 0;
    uint32_t count = 0;

    demo_require(times, "calloc");
    for (; count < link->plan->pings && total <= link->plan->time_each; count++) {
        uint64_t start = util_now();

        ask(link, (struct demo_message){DEMO_PING, count});
        total += times[count] = util_now() - start;
    }
    qsort(times, count, sizeof(*times), by_time);
    uint64_t median = times[count / 2];
    free(times);
    return (double)median / 2 / UTIL_SECOND;
}

void demo_measure(const struct demo_plan *plan, uint16_t port, struct demo_result *result)
{
    struct demo_link link;

    demo_link_open(&link, plan, demo_endpoint(plan, port, false));
    move_data(&link, connect_to_server(link.id), result);
    if (plan->pings)
        result->latency = measure_latency(&link);
    demo_send(&link, (struct demo_message){DEMO_DONE, 0});
    demo_link_close(&link);
}
