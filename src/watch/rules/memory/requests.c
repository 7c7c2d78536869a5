#include "watch/rules/memory/requests.h"

#include <string.h>

static const struct operation {
    const char *name;
    enum rules_use use;
    bool writes_remotely;
} operations[] = {
    [IBV_WR_SEND] = {"Send", RULES_SOURCE, false},
    [IBV_WR_SEND_WITH_IMM] = {"Send", RULES_SOURCE, false},
    [IBV_WR_SEND_WITH_INV] = {"Send", RULES_SOURCE, false},
    [IBV_WR_TSO] = {"Send", RULES_SOURCE, false},
    [IBV_WR_RDMA_WRITE] = {"Write", RULES_SOURCE, true},
    [IBV_WR_RDMA_WRITE_WITH_IMM] = {"Write", RULES_SOURCE, true},
    [IBV_WR_RDMA_READ] = {"Read", RULES_TARGET, false},
    [IBV_WR_ATOMIC_CMP_AND_SWP] = {"atomic", RULES_TARGET, true},
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = {"atomic", RULES_TARGET, true},
    [WATCH_WR_ATOMIC_WRITE] = {"atomic Write", RULES_NO_USE, true},
};

static struct operation operation_of(const struct watch_request *request)
{
    if (request->opcode == WATCH_WR_RECV)
        return (struct operation){"receive", RULES_TARGET, false};
    return request->opcode < UTIL_COUNT(operations) ? operations[request->opcode]
                                                    : (struct operation){0};
}

enum rules_use rules_use_of(const struct watch_request *request)
{
    enum rules_use use = operation_of(request).use;

    return use == RULES_SOURCE && request->flags & IBV_SEND_INLINE ? RULES_INLINE : use;
}

bool rules_writes_remotely(const struct watch_request *request)
{
    return operation_of(request).writes_remotely;
}

const char *rules_request_name(const struct watch_request *request)
{
    return operation_of(request).name ?: "request";
}

struct watch_mr *rules_region_of(const struct watch_queue *queue, const struct ibv_sge *sge)
{
    const struct watch_object *holder = queue->qp ? &queue->qp->object : &queue->srq->object;
    struct watch_mr *mr = sge->length ? watch_find_mr(holder->context, sge->lkey, false) : NULL;

    if (UTIL_UNLIKELY(mr && mr->object.inherited))
        for (enum rule_id rule = RULE_BUFFER_CHANGED; rule <= RULE_MISSING_FENCE; rule++)
            rules_not_applied(rule, "to regions that a process registered before it forked");
    if (!mr || mr->object.inherited || sge->addr < mr->iova || sge->length > mr->length ||
        sge->addr - mr->iova > mr->length - sge->length)
        return NULL;
    return mr;
}
