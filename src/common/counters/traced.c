#include "common/counters/traced.h"

#include <errno.h>
#include <infiniband/verbs.h>

#include "common/counters/internal.h"

int counters_open_traced(struct counters *counters, const char *device_name, bool on_verbena)
{
    if (counters->record.listener >= 0)
        return 0;
    struct counters_layout *memory = counters_memory(counters);
    if (!memory)
        return -ENOMEM;
    memory->header.origin = on_verbena ? COUNTERS_FROM_LAYER_ON_DEVICE : COUNTERS_FROM_LAYER;
    return counters_show(counters, device_name);
}

static void add(uint64_t *counter, uint64_t amount)
{
    __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

void counters_failed(struct counters_qp *qp, unsigned status)
{
    struct counters_work *work = &qp->count.work;

    if (status == IBV_WC_SUCCESS || status == IBV_WC_WR_FLUSH_ERR)
        return;
    add(&work->completion_errors, 1);
    if (status == IBV_WC_RETRY_EXC_ERR)
        add(&work->retries_exceeded, 1);
    if (status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_ACCESS_ERR ||
        status == IBV_WC_REM_OP_ERR)
        add(&work->naks_received, 1);
}

/* Slots that are COUNTERS_SHARDS apart share their entries, so these adds are atomic. */
void counters_datagram(struct counters *counters, const struct counters_qp *qp,
                       const struct in6_addr *peer, enum counters_operation operation,
                       uint64_t bytes)
{
    unsigned shard = (uintptr_t)qp / sizeof(*qp) % COUNTERS_SHARDS;
    struct counters_work *work = &counters_peer(counters, shard, peer)->work;

    add(&work->operations[operation], 1);
    add(operation == COUNTERS_READ ? &work->read_bytes : &work->sent_bytes, bytes);
}
