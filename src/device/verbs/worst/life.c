/* The worst device's part in the life of QPs, CQs and regions. */
#include "device/verbs/worst/internal.h"

/* Objects are told apart by their handles, which repeat from run to run as their numbers do not. */
static uint64_t seed_for(const struct verbs_device *device, uint32_t handle)
{
    uint64_t state = device->worst.seed;

    return util_seeded(&state) ^ ((uint64_t)device->index << 32 | handle);
}

int worst_create_qp(struct verbs_qp *qp)
{
    struct worst_qp *worst = qp->worst = calloc(1, sizeof(*worst));

    if (!worst)
        return -ENOMEM;
    worst->qp = qp;
    worst->random = seed_for(qp->device, qp->ibv.handle);
    worst->answer.expired = worst_answer;
    worst_doorbell_init(worst);
    return 0;
}

void worst_free_qp(struct verbs_qp *qp)
{
    worst_abandon(qp->worst);
    free(qp->worst);
}

void worst_enter(struct verbs_qp *qp, enum ibv_qp_state state)
{
    if (state != IBV_QPS_RESET && state != IBV_QPS_SQE && state != IBV_QPS_ERR)
        return;
    worst_doorbell_stop(qp->worst);
    if (state == IBV_QPS_SQE)
        return;
    /* The program may take its buffers back without polling for what has arrived in them. */
    engine_timer_cancel(qp->engine, &qp->worst->answer);
    worst_abandon(qp->worst);
    worst_show_all(verbs_cq(qp->ibv.send_cq));
    worst_show_all(worst_recv_cq(qp));
}

void worst_orphan(struct verbs_qp *qp, bool forked)
{
    if (forked) {
        worst_doorbell_stop(qp->worst);
        return;
    }
    worst_ring(qp);
    worst_enter(qp, IBV_QPS_ERR);
}

int worst_create_cq(struct verbs_cq *cq, const struct verbs_device *device)
{
    struct worst_cq *worst = cq->worst = calloc(1, sizeof(*worst));

    if (!worst)
        return -ENOMEM;
    util_list_init(&worst->withheld);
    worst_poll_init(worst, seed_for(device, device->last_handle + 1));
    return 0;
}

void worst_free_cq(struct verbs_cq *cq)
{
    worst_show_all(cq);
    worst_trim_spare_blocks(cq->object.device, 0);
    free(cq->worst);
    cq->worst = NULL;
}

static void show_all_of(struct util_list *contexts, const struct verbs_mr *mr)
{
    util_list_for_each (ucontext, contexts, struct verbs_ucontext, node)
        util_list_for_each (cq, &ucontext->objects[VERBS_CQ], struct verbs_cq, object.node)
            if (mr->withheld)
                worst_show_range(cq, mr->key.memory, mr->key.length);
}

void worst_release_mr(struct verbs_mr *mr)
{
    if (!mr->withheld)
        return;
    show_all_of(&mr->object.device->contexts, mr);
    show_all_of(&mr->object.device->abandoned, mr);
}
