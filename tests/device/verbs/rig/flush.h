/* ibv_wr_flush, with the values of rdma-core 65's verbs.h, for headers that lack it. */
#pragma once

#include "rig.h"

enum {
    RIG_WITH_FLUSH = 1 << 11,
    RIG_WR_FLUSH = 14,
    RIG_WC_FLUSH = 8,
    RIG_ACCESS_GLOBAL = 1 << 8,
    RIG_ACCESS_PERSISTENT = 1 << 9,
    RIG_FLUSH_RIGHTS = RIG_ACCESS_GLOBAL | RIG_ACCESS_PERSISTENT,
    RIG_GLOBAL = 1,
    RIG_PERSISTENT = 2,
    RIG_RANGE = 0,
    RIG_REGION = 1,
};

struct flush {
    uint64_t id;
    uint32_t rkey;
    uint64_t address;
    size_t length;
    uint8_t type, level;
};

/* Posts a signalled Flush, and returns what ibv_wr_complete does. */
static inline int rig_flush(struct end *end, struct flush flush)
{
    void (*wr_flush)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);

    memcpy(&wr_flush, &end->ex->wr_atomic_write + 1, sizeof(wr_flush));
    ibv_wr_start(end->ex);
    end->ex->wr_id = flush.id;
    end->ex->wr_flags = IBV_SEND_SIGNALED;
    wr_flush(end->ex, flush.rkey, flush.address, flush.length, flush.type, flush.level);
    return ibv_wr_complete(end->ex);
}
