/* --fault on the UDP link. Packets that are delayed or reordered wait here. */
#include <stdlib.h>
#include <string.h>

#include "device/fault/fault.h"
#include "device/roce/udp/udp.h"

/* A reordered packet that no other follows goes out after this. */
#define REORDER_LIMIT UTIL_MS

enum {
    MAX_HELD_BYTES = 64 * 1024 * 1024,
    MASKED_BYTE = 4
};

struct held {
    struct util_list node;
    struct udp_target target;
    uint64_t due;
    uint32_t flip, copies;
    size_t length;
    uint8_t packet[];
};

static struct util_list delayed = {&delayed, &delayed}; /* in the order in which they will leave */
static struct held *overtaken;                          /* waits for the next packet to pass it */
static size_t held_bytes;

static void on_timer(struct engine_timer *unused);
static struct engine_timer timer = {.expired = on_timer};

static void discard(struct held *held)
{
    util_list_remove(&held->node);
    held_bytes -= held->length;
    free(held);
}

static void send_due(uint64_t now)
{
    if (overtaken && overtaken->due + REORDER_LIMIT <= now) {
        util_list_append(&delayed, &overtaken->node);
        overtaken = NULL;
    }
    util_list_for_each (held, &delayed, struct held, node) {
        if (held->due > now)
            break;
        while (held->copies--)
            roce_udp_send_packet(&held->target, held->packet, held->length, held->flip);
        discard(held);
    }
    uint64_t next = overtaken ? overtaken->due + REORDER_LIMIT : UTIL_NEVER;
    if (!util_list_empty(&delayed))
        next = UTIL_MIN(next, util_list_first(&delayed, struct held, node)->due);
    if (next == UTIL_NEVER)
        engine_timer_cancel(TEMPORARY_ENGINE, &timer);
    else if (!timer.armed || next != timer.deadline)
        engine_timer_set(TEMPORARY_ENGINE, &timer, next);
}

static void on_timer(struct engine_timer *unused UTIL_UNUSED)
{
    send_due(TEMPORARY_ENGINE->time);
    roce_udp_flush();
}

/* Any bit but those of the one BTH byte that the ICRC leaves out. */
static uint32_t choose_flip(uint32_t random, size_t length)
{
    uint32_t bit = random % (uint32_t)((length - 1) * 8);

    return 1 + (bit / 8 >= MASKED_BYTE ? bit + 8 : bit);
}

void roce_udp_spoil(const struct udp_target *target, const uint8_t *packet, size_t length)
{
    struct fault_verdict verdict = fault_judge_packet(&TEMPORARY_DEVICE->faults);
    uint32_t flip = verdict.corrupt ? choose_flip(verdict.random, length) : 0;

    TEMPORARY_DEVICE->counters.port->faults_injected +=
        verdict.drop + verdict.duplicate + verdict.reorder + verdict.corrupt;
    if (verdict.drop)
        return;
    if (!verdict.delay && !verdict.reorder && !roce_udp_holds_packets()) {
        for (int copy = 0; copy <= verdict.duplicate; copy++)
            roce_udp_send_packet(target, packet, length, flip);
        return;
    }
    struct held *held = held_bytes < MAX_HELD_BYTES ? malloc(sizeof(*held) + length) : NULL;
    if (!held) {
        TEMPORARY_DEVICE->counters.port->send_errors++;
        return;
    }
    *held = (struct held){
        {&held->node, &held->node}, *target, engine_now(TEMPORARY_ENGINE) + verdict.delay, flip,
        1 + verdict.duplicate,      length};
    memcpy(held->packet, packet, length);
    held_bytes += length;
    if (verdict.reorder && !overtaken) {
        overtaken = held;
    } else {
        util_list_append(&delayed, &held->node);
        if (overtaken)
            util_list_append(&delayed, &overtaken->node);
        overtaken = NULL;
    }
    send_due(TEMPORARY_ENGINE->time);
}

bool roce_udp_holds_packets(void)
{
    return held_bytes;
}

void roce_udp_release_held(void)
{
    send_due(UTIL_NEVER - REORDER_LIMIT);
    roce_udp_flush();
}

void roce_udp_fault_forget(void)
{
    util_list_for_each (held, &delayed, struct held, node)
        discard(held);
    if (overtaken)
        discard(overtaken);
    overtaken = NULL;
}
