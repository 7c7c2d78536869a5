/* Waiting for completions, states and asynchronous events. */
#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "rig.h"

static struct ibv_async_event events[64];
static size_t event_count;

/* Spins briefly and then sleeps between tries, so that many programs can share few CPUs. */
static bool try_again(uint64_t started)
{
    uint64_t waited = util_now() - started;

    if (waited > 50 * UTIL_US)
        usleep(waited > 20 * UTIL_MS ? 1000 : 50);
    return waited < RIG_PATIENCE;
}

struct ibv_wc rig_next(struct ibv_cq *cq)
{
    uint64_t started = util_now();
    struct ibv_wc wc;
    int count;

    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        if (!try_again(started))
            rig_fail("no completion came");
    EQUAL(count, 1);
    return wc;
}

struct ibv_wc rig_expect(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc = rig_next(cq);

    if (wc.wr_id != id || wc.status != status)
        rig_fail("request %" PRIu64 " completed with \"%s\", not %" PRIu64 " with \"%s\"", wc.wr_id,
                 ibv_wc_status_str(wc.status), id, ibv_wc_status_str(status));
    return wc;
}

void rig_expect_state(const struct end *end, enum ibv_qp_state state)
{
    uint64_t started = util_now();

    while (rig_state(end) != state)
        if (!try_again(started))
            rig_fail("the QP is in state %d, not %d", rig_state(end), state);
}

bool rig_readable(int descriptor, uint64_t patience)
{
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, patience / UTIL_MS) == 1;
}

bool rig_has_event(enum ibv_event_type type, const void *object)
{
    while (event_count < UTIL_COUNT(events) && rig_readable(rig.context->async_fd, 0)) {
        OK(ibv_get_async_event(rig.context, &events[event_count]));
        ibv_ack_async_event(&events[event_count++]);
    }
    for (size_t i = 0; i < event_count; i++) {
        if (events[i].event_type == type && (void *)events[i].element.qp == object) {
            events[i] = events[--event_count];
            return true;
        }
    }
    return false;
}

void rig_expect_event(enum ibv_event_type type, const void *object)
{
    uint64_t started = util_now();

    while (!rig_has_event(type, object))
        if (!try_again(started))
            rig_fail("no event \"%s\" came; the last of %zu others was \"%s\"",
                     ibv_event_type_str(type), event_count,
                     event_count ? ibv_event_type_str(events[event_count - 1].event_type) : "");
}

void rig_forget_events(void)
{
    event_count = 0;
}

void rig_settle(void)
{
    struct pair marker = PAIR(.size = 4096);

    for (int round = 0; round < 2; round++) {
        rig_exchange(marker.a, marker.b, 8);
        rig_exchange(marker.b, marker.a, 8);
    }
}

void rig_await_placement(struct end *end)
{
    if (!rig.iwarp)
        return;
    POST(end, RDMA_READ, .id = 902);
    rig_expect(end->send_cq, 902, IBV_WC_SUCCESS);
}
