#include "device/roce/final_ack.h"

#include "device/roce/protocol/protocol.h"

static bool UTIL_COLD take_entry(struct broker_acks *acks, struct roce_qp *rq)
{
    rq->final_ack = broker_acks_take(acks);
    if (!rq->final_ack)
        return false;
    acks->entries[rq->final_ack - 1] = (struct broker_ack){
        .local = rq->qp->path.source,
        .remote = rq->qp->path.destination,
        .dest_qp = rq->qp->attr.dest_qp_num,
        .opcode = rq->service | VERBENA_OP_ACK,
        .traffic_class = rq->qp->path.traffic_class,
    };
    return true;
}

bool roce_final_ack_record(const struct broker_lease *lease, struct roce_qp *rq)
{
    if (UTIL_UNLIKELY(!lease->acks || (!rq->final_ack && !take_entry(lease->acks, rq))))
        return false;
    __atomic_store_n(&lease->acks->entries[rq->final_ack - 1].state,
                     broker_ack_state(rq->responder.expected - 1, rq->responder.msn),
                     __ATOMIC_RELEASE);
    return lease->acks_are_safe;
}

void roce_final_ack_erase(const struct broker_lease *lease, struct roce_qp *rq)
{
    if (rq->final_ack && lease->acks)
        broker_acks_release(lease->acks, rq->final_ack);
    rq->final_ack = 0;
}
