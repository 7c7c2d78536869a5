#include "device/broker/daemon/final_acks.h"

#include <stdlib.h>

#include "common/util/clock.h"

/* Nobody would answer a retry, and an ACK can overtake the responses that a ring still holds. */
static const uint64_t repeat_after[] = {UTIL_MS, 8 * UTIL_MS, 32 * UTIL_MS};

struct process {
    struct util_list node;
    const struct broker_acks *acks;
    uint64_t ended;
    unsigned repeats;
};

static void send_ack(const struct broker_final_acks *final, const struct broker_ack *ack)
{
    uint8_t packet[VERBENA_IB_HEADERS_MAX + VERBENA_ICRC_SIZE];
    struct verbena_route route = {.source = ack->local,
                                  .destination = ack->remote,
                                  .source_port = VERBENA_ROCE_PORT,
                                  .destination_port = VERBENA_ROCE_PORT,
                                  .traffic_class = ack->traffic_class};
    struct verbena_ib headers = {.opcode = ack->opcode,
                                 .migrated = true,
                                 .pkey = VERBENA_PKEY_DEFAULT,
                                 .dest_qp = ack->dest_qp,
                                 .psn = ack->state & VERBENA_PSN_MASK,
                                 .syndrome = VERBENA_AETH_ACK | VERBENA_AETH_NO_CREDITS,
                                 .msn = ack->state >> 32 & VERBENA_PSN_MASK};
    size_t covered = verbena_ib_build(packet, &headers), length = covered + VERBENA_ICRC_SIZE;

    verbena_icrc_finish(packet + covered, verbena_icrc_begin(&route, 0, length, packet, covered),
                        0);
    final->transmit(&route, packet, length);
}

static void send_all(const struct broker_final_acks *final, const struct broker_acks *acks)
{
    for (uint32_t i = 0; i < acks->used && i < BROKER_MAX_ACKS; i++)
        if (acks->entries[i].state)
            send_ack(final, &acks->entries[i]);
}

void broker_final_acks_add(struct broker_final_acks *final, const struct broker_acks *acks,
                           uint64_t now)
{
    struct process *process = malloc(sizeof(*process));

    send_all(final, acks);
    if (!process) {
        broker_acks_unmap(acks);
        return;
    }
    *process = (struct process){.acks = acks, .ended = now};
    util_list_append(&final->processes, &process->node);
}

uint64_t broker_final_acks_run(struct broker_final_acks *final, uint64_t now)
{
    uint64_t next = UTIL_NEVER;

    util_list_for_each (process, &final->processes, struct process, node) {
        if (now >= process->ended + repeat_after[process->repeats]) {
            send_all(final, process->acks);
            process->repeats++;
        }
        if (process->repeats < UTIL_COUNT(repeat_after)) {
            next = UTIL_MIN(next, UTIL_MAX(now, process->ended + repeat_after[process->repeats]));
            continue;
        }
        util_list_remove(&process->node);
        broker_acks_unmap(process->acks);
        free(process);
    }
    return next;
}
