/*
 * The final ACKs of a process: for each reliable QP, the ACK for all that it has executed. They lie
 * in memory that is shared with the broker, which sends them when the process ends, and with the
 * peers for which ACKs are delayed (roce/handover.h).
 */
#pragma once

#include <netinet/in.h>

#include "common/util/base.h"

enum {
    BROKER_MAX_ACKS = 1 << 16
};

/* Each has its own cache line, since threads write theirs for every message. */
struct broker_ack {
    _Alignas(64) struct in6_addr local;
    struct in6_addr remote;
    uint64_t state; /* from broker_ack_state, or 0 for none. It is stored last. */
    uint32_t dest_qp, next_free;
    uint8_t opcode, traffic_class;
};

struct broker_acks {
    uint32_t used;       /* no entry lies beyond */
    uint32_t first_free; /* 1 + an index, or 0 */
    struct broker_ack entries[BROKER_MAX_ACKS];
};

/* One word, so that a process that is killed leaves no half of it. */
static inline uint64_t broker_ack_state(uint32_t psn, uint32_t msn)
{
    return UINT64_C(1) << 63 | (uint64_t)msn << 32 | psn;
}

/* Makes the memory, and in *fd its sealed file. Returns NULL if it cannot. */
struct broker_acks *broker_acks_create(int *fd);

/* Maps another process's file, or returns NULL. */
const struct broker_acks *broker_acks_map(int fd);
void broker_acks_unmap(const struct broker_acks *acks);

/* Returns 1 + the index of an entry with no state, or 0 if all are taken. */
uint32_t broker_acks_take(struct broker_acks *acks);
void broker_acks_release(struct broker_acks *acks, uint32_t entry);
