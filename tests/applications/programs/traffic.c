#include "traffic.h"

#include <sys/mman.h>

#include "device/verbs/rig/rig.h"

static struct pair pair;
static struct ibv_mr *from, *to;

void traffic_open(void *source, void *target, size_t size)
{
    rig_open(NULL);
    pair = PAIR();
    from = rig_mr(rig.pd, source, size, 0);
    to = rig_mr(rig.pd, target, size, RIG_ACCESS);
}

void traffic_start(void)
{
    POST(pair.a, RDMA_WRITE, .id = 1, .mr = from, .length = (uint32_t)from->length,
         .address = (uintptr_t)to->addr, .rkey = to->rkey);
}

void traffic_finish(void)
{
    SENT(pair.a, 1, SUCCESS);
}

bool traffic_survives_lost_memory(void)
{
    struct end *end = PAIR().a;
    uint8_t *page = rig_pages(4096);
    struct ibv_mr *mr = rig_mr(rig.pd, page, 4096, RIG_ACCESS);

    /* Unlike munmap, this keeps the runtime's other threads from mapping the address again. */
    OK(mprotect(page, 4096, PROT_NONE));
    POST(end, RDMA_WRITE, .length = 64, .address = (uintptr_t)page, .rkey = mr->rkey);
    return rig_next(end->send_cq).status != IBV_WC_SUCCESS;
}
