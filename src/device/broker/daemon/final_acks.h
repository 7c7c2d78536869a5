/* Sends the final ACKs of processes that have ended. No sockets and no clock. */
#pragma once

#include <verbena/wire.h>

#include "common/util/list.h"
#include "device/broker/acks.h"

struct broker_final_acks {
    void (*transmit)(const struct verbena_route *route, const uint8_t *packet, size_t length);
    struct util_list processes; /* initialised by the owner */
};

/* Sends a process's ACKs now, and keeps the mapping until they have been repeated. */
void broker_final_acks_add(struct broker_final_acks *final, const struct broker_acks *acks,
                           uint64_t now);

/* Sends the repeats that are due. Returns when to call again, or UTIL_NEVER. */
uint64_t broker_final_acks_run(struct broker_final_acks *final, uint64_t now);
