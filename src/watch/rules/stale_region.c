/* stale-region: a region keeps the holes that calls have made in it, and no request may use one. */
#include "watch/layer/observer.h"
#include "watch/rules/memory.h"
#include "watch/rules/memory/owned.h"

enum {
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC |
                    IBV_ACCESS_MW_BIND,
};

/* A region's holes do not overlap: each has the call that first took its pages. */
struct hole {
    struct util_interval range;
    const char *call;
    const struct rules_stack *stack;
};

static struct hole *find_hole(const struct rules_region *region, uintptr_t start, uintptr_t end)
{
    return util_interval_owner(util_intervals_next(region->holes, start, end, NULL),
                               offsetof(struct hole, range));
}

static void make_holes(struct rules_region *region, const struct rules_taking *taking)
{
    uintptr_t start = UTIL_MAX(taking->start, region->range.start);
    uintptr_t end = UTIL_MIN(taking->end, region->range.end);

    while (start < end) {
        const struct hole *next = find_hole(region, start, end);
        uintptr_t stop = next ? next->range.start : end;
        struct hole *hole = start < stop ? rules_allocate(sizeof(*hole)) : NULL;

        if (hole) {
            *hole = (struct hole){{.start = start, .end = stop}, taking->call, taking->stack};
            util_intervals_add(&region->holes, &hole->range);
            region->has_holes = true;
        }
        start = next ? next->range.end : end;
    }
}

void rules_pages_lost(const struct rules_taking *taking)
{
    rules_for_each_region (region, taking->start, taking->end) {
        if (region->serial > taking->serial)
            continue;
        make_holes(region, taking);
        if (region->mr->access & REMOTE_ACCESS && !region->mr->object.context->device->is_verbena)
            rules_not_applied(RULE_STALE_REGION,
                              "an adapter does not tell which regions another process uses");
    }
}

void rules_forget_holes(struct rules_region *region)
{
    for (struct hole *hole; (hole = find_hole(region, 0, UINTPTR_MAX));) {
        util_intervals_remove(&region->holes, &hole->range);
        rules_free(hole, sizeof(*hole));
    }
    region->has_holes = false;
}

static void check_use(const struct watch_queue *queue, const struct watch_request *request,
                      const struct watch_mr *mr, uint64_t address, uint64_t length, bool remote)
{
    if (!mr || UTIL_LIKELY(!rules_region(mr)->has_holes))
        return;
    WATCH_HOLD(&rules_memory.lock);
    const struct rules_region *region = rules_region(mr);
    uintptr_t start = rules_host_address(mr, address);
    const struct hole *hole = length ? find_hole(region, start, start + length) : NULL;

    if (!hole)
        return;
    rules_report(RULE_STALE_REGION, RULE_ERROR,
                 RULES_STACKS({"posted", rules_stack_here()}, {"unmapped", hole->stack},
                              {"registered", region->registered}),
                 RULES_REQUEST " uses the %ju bytes at %#jx through %s 0x%08x, but %s has taken "
                               "the region's pages there",
                 RULES_REQUEST_OF(queue, request), (uintmax_t)length, (uintmax_t)start,
                 remote ? "rkey" : "lkey", remote ? mr->rkey : mr->lkey, hole->call);
}

/* Verbena's device tells of this itself, for any peer. */
static void check_local_peer(const struct watch_queue *queue, const struct watch_request *request)
{
    if (!rules_writes_remotely(request) && request->opcode != IBV_WR_RDMA_READ)
        return;
    const struct watch_qp *peer =
        queue->qp->object.context->device->is_verbena ? NULL : rules_local_peer(queue->qp);

    if (peer)
        check_use(queue, request, watch_find_mr(peer->object.context, request->rkey, true),
                  request->remote_address, request->length, true);
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    enum rules_use use = rules_use_of(request);

    if (use == RULES_SOURCE || use == RULES_TARGET)
        for (struct ibv_sge *sge = request->sges; sge < request->sges + request->sge_count; sge++)
            check_use(queue, request, rules_region_of(queue, sge), sge->addr, sge->length, false);
    check_local_peer(queue, request);
}

/* The device also sees pages go in ways that we do not, so there may be no hole. */
void rules_stale_region_used_by_peer(struct ibv_qp *qp, struct ibv_mr *handle, uint64_t address,
                                     uint64_t length, const struct rules_stack *posted)
{
    const struct watch_mr *mr = watch_find(handle, WATCH_MR);

    if (!mr || mr->object.inherited)
        return;
    WATCH_HOLD(&rules_memory.lock);
    const struct rules_region *region = rules_region(mr);
    const struct hole *hole = find_hole(region, address, address + length);

    rules_report(RULE_STALE_REGION, RULE_ERROR,
                 RULES_STACKS({"posted", posted}, {"unmapped", hole ? hole->stack : NULL},
                              {"registered", region->registered}),
                 "the peer of QP 0x%06x uses the %ju bytes at %#jx through rkey 0x%08x, but %s has "
                 "taken the region's pages there",
                 qp ? qp->qp_num : 0, (uintmax_t)length, (uintmax_t)address, mr->rkey,
                 hole ? hole->call : "the program");
}

WATCH_OBSERVER(stale_region) = {.posting = posting};
