/* --fault for packets. Packets that are delayed or reordered wait here. */
#include <netinet/ip.h>
#include <stdlib.h>
#include <string.h>

#include "device/roce/classify.h"
#include "device/roce/packet/internal.h"

/* A reordered packet that no other follows goes out after this. */
#define REORDER_LIMIT UTIL_MS

enum {
    MAX_HELD_BYTES = 64 * 1024 * 1024,
    MASKED_BYTE = 4
};

struct held_packet {
    struct util_list node;
    struct packet_target target;
    uint64_t due;
    uint32_t flip, copies;
    size_t length;
    uint8_t packet[];
};

/* `flip` is 1 + the bit to corrupt once the packet has its ICRC, or 0. */
static void send_packet(struct packet_stage *stage, const struct packet_target *target,
                        const uint8_t *packet, size_t length, uint32_t flip)
{
    struct packet_batch *batch = roce_batch_for(stage, target, length, 1);
    uint8_t *place = memcpy(batch->bytes + batch->length, packet, length - VERBENA_ICRC_SIZE);

    roce_batch_seal(stage, batch, length);
    if (flip)
        place[(flip - 1) / 8] ^= (uint8_t)(1U << (flip - 1) % 8);
}

static void discard(struct packet_stage *stage, struct held_packet *held)
{
    util_list_remove(&held->node);
    stage->held_bytes -= held->length;
    free(held);
}

static void send_due(struct packet_stage *stage, uint64_t now)
{
    if (stage->overtaken && stage->overtaken->due + REORDER_LIMIT <= now) {
        util_list_append(&stage->delayed, &stage->overtaken->node);
        stage->overtaken = NULL;
    }
    util_list_for_each (held, &stage->delayed, struct held_packet, node) {
        if (held->due > now)
            break;
        while (held->copies--)
            send_packet(stage, &held->target, held->packet, held->length, held->flip);
        discard(stage, held);
    }
    uint64_t next = stage->overtaken ? stage->overtaken->due + REORDER_LIMIT : UTIL_NEVER;
    if (!util_list_empty(&stage->delayed))
        next = UTIL_MIN(next, util_list_first(&stage->delayed, struct held_packet, node)->due);
    if (!stage->delay_timer.armed || next != stage->delay_timer.deadline)
        engine_timer_set(stage->roce->engine, &stage->delay_timer, next);
}

static void on_timer(struct engine_timer *timer)
{
    struct packet_stage *stage = UTIL_CONTAINER(timer, struct packet_stage, delay_timer);

    send_due(stage, stage->roce->engine->time);
    roce_packets_flush(stage);
}

void roce_faults_init(struct packet_stage *stage)
{
    util_list_init(&stage->delayed);
    stage->delay_timer.expired = on_timer;
}

/* Any bit but those of the one BTH byte that the ICRC leaves out. */
static uint32_t choose_flip(uint32_t random, size_t length)
{
    uint32_t bit = random % (uint32_t)((length - 1) * 8);

    return 1 + (bit / 8 >= MASKED_BYTE ? bit + 8 : bit);
}

void roce_faults_apply(struct packet_stage *stage, struct packet_target target, uint32_t sender,
                       const struct verbena_ib *headers, size_t length)
{
    const uint8_t *packet = stage->unspoiled;
    struct fault_verdict verdict = fault_judge_packet(&stage->roce->device->faults,
                                                      roce_classify(stage->roce, sender, headers));
    uint32_t flip = verdict.corrupt ? choose_flip(verdict.random, length) : 0;

    roce_port_counters(stage->roce)->faults_injected +=
        verdict.drop + verdict.duplicate + verdict.reorder + verdict.corrupt + verdict.mark;
    if (verdict.drop)
        return;
    if (verdict.mark)
        target.path.traffic_class |= IPTOS_ECN_CE;
    if (!verdict.delay && !verdict.reorder && !stage->held_bytes) {
        for (int copy = 0; copy <= verdict.duplicate; copy++)
            send_packet(stage, &target, packet, length, flip);
        return;
    }
    struct held_packet *held =
        stage->held_bytes < MAX_HELD_BYTES ? malloc(sizeof(*held) + length) : NULL;
    if (!held) {
        roce_port_counters(stage->roce)->send_errors++;
        return;
    }
    *held = (struct held_packet){
        {&held->node, &held->node}, target, engine_now(stage->roce->engine) + verdict.delay, flip,
        1 + verdict.duplicate,      length};
    memcpy(held->packet, packet, length);
    stage->held_bytes += length;
    if (verdict.reorder && !stage->overtaken) {
        stage->overtaken = held;
    } else {
        util_list_append(&stage->delayed, &held->node);
        if (stage->overtaken)
            util_list_append(&stage->delayed, &stage->overtaken->node);
        stage->overtaken = NULL;
    }
    send_due(stage, stage->roce->engine->time);
}

void roce_packets_release_delayed(struct packet_stage *stage)
{
    send_due(stage, UTIL_NEVER - REORDER_LIMIT);
    roce_packets_flush(stage);
}

void roce_packets_forget(struct packet_stage *stage)
{
    stage->staged_bytes = stage->batch_count = 0;
    util_list_for_each (held, &stage->delayed, struct held_packet, node)
        discard(stage, held);
    if (stage->overtaken)
        discard(stage, stage->overtaken);
    stage->overtaken = NULL;
    roce_doubts_forget(stage);
}
