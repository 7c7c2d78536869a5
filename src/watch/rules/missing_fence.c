/*
 * missing-fence: each QP keeps the targets of its outstanding Reads and atomics. A fenced request
 * waits for all of them, and later requests wait for it; but inline data is read during the post.
 */
#include "common/util/intervals.h"
#include "watch/layer/observer.h"
#include "watch/rules/memory/requests.h"
#include "watch/rules/rule.h"

/* One SGE's bytes. */
struct target {
    struct util_interval range;
    const struct watch_mr *space; /* the region whose addresses these are; NULL for the host's */
    const struct watch_request *request; /* NULL if it is in no set */
    const struct rules_stack *posted;
    bool fenced;
};

/* With the send queue's lock, like all else here. */
struct targets {
    struct util_interval *sets[2]; /* by `fenced` */
};

struct read {
    struct target first, *further;
};

WATCH_DECLARE_OBSERVER(missing_fence);

/* Sets the range and the space. Returns false if the SGE names no memory. */
static bool locate(const struct watch_queue *queue, const struct ibv_sge *sge, bool is_inline,
                   struct target *target)
{
    const struct watch_mr *mr = is_inline ? NULL : rules_region_of(queue, sge);
    bool in_host = mr && mr->memory == WATCH_MEMORY_HOST;

    target->space = in_host ? NULL : mr;
    target->range.start = in_host ? rules_host_address(mr, sge->addr) : sge->addr;
    target->range.end = target->range.start + sge->length;
    return target->range.start < target->range.end &&
           (is_inline || (mr && mr->memory != WATCH_MEMORY_NULL));
}

static void add_targets(struct targets *targets, const struct watch_queue *queue,
                        const struct watch_request *request)
{
    struct read *read = watch_request_room(&missing_fence, request);
    const struct rules_stack *posted = rules_stack_here();

    if (request->sge_count > 1)
        read->further = rules_allocate((request->sge_count - 1) * sizeof(struct target));
    for (size_t i = 0; i < request->sge_count && (!i || read->further); i++) {
        struct target *target = i ? &read->further[i - 1] : &read->first;

        if (!locate(queue, &request->sges[i], false, target))
            continue;
        target->request = request;
        target->posted = posted;
        util_intervals_add(&targets->sets[false], &target->range);
    }
}

static void fence(struct targets *targets)
{
    for (struct util_interval *range; (range = targets->sets[false]);) {
        util_intervals_remove(&targets->sets[false], range);
        util_intervals_add(&targets->sets[true], range);
        UTIL_CONTAINER(range, struct target, range)->fenced = true;
    }
}

static const struct target *find(struct util_interval *set, const struct target *source)
{
    util_intervals_for_each (target, set, source->range.start, source->range.end, struct target,
                             range)
        if (target->space == source->space)
            return target;
    return NULL;
}

static void check(const struct targets *targets, const struct watch_queue *queue,
                  const struct watch_request *request, bool is_inline)
{
    for (size_t i = 0; i < request->sge_count; i++) {
        struct target source;

        if (!locate(queue, &request->sges[i], is_inline, &source))
            continue;
        const struct target *target = find(targets->sets[false], &source)
                                          ?: find(is_inline ? targets->sets[true] : NULL, &source);
        if (!target)
            continue;
        uintptr_t start = UTIL_MAX(source.range.start, target->range.start);
        uintptr_t end = UTIL_MIN(source.range.end, target->range.end);

        rules_report(RULE_MISSING_FENCE, RULE_ERROR,
                     RULES_STACKS({"posted", rules_stack_here()},
                                  {"earlier request posted", target->posted}),
                     RULES_REQUEST
                     " reads the %zu bytes at %#jx, which %s %ju has yet to write, and %s",
                     RULES_REQUEST_OF(queue, request), end - start, (uintmax_t)start,
                     rules_request_name(target->request), (uintmax_t)target->request->wr_id,
                     is_inline ? "inline data is copied during the post" : "it has no fence");
        return;
    }
}

static void posting(struct watch_queue *queue, struct watch_request *request)
{
    if (queue->kind != WATCH_SEND_QUEUE)
        return;
    struct targets *targets = watch_room(&missing_fence, &queue->qp->object);
    enum rules_use use = rules_use_of(request);

    if (request->flags & IBV_SEND_FENCE)
        fence(targets);
    if (use == RULES_TARGET)
        add_targets(targets, queue, request);
    else if (use != RULES_NO_USE && (targets->sets[false] || targets->sets[true]) &&
             !queue->qp->failed && queue->qp->state != IBV_QPS_ERR)
        check(targets, queue, request, use == RULES_INLINE);
}

static void released(struct watch_queue *queue, struct watch_request *request,
                     enum watch_end end UTIL_UNUSED, const struct watch_completion *by UTIL_UNUSED)
{
    if (queue->kind != WATCH_SEND_QUEUE || queue->qp->object.inherited)
        return;
    struct targets *targets = watch_room(&missing_fence, &queue->qp->object);
    struct read *read = watch_request_room(&missing_fence, request);

    for (size_t i = 0; i < (read->further ? request->sge_count : 1); i++) {
        struct target *target = i ? &read->further[i - 1] : &read->first;

        if (target->request)
            util_intervals_remove(&targets->sets[target->fenced], &target->range);
    }
    if (read->further)
        rules_free(read->further, (request->sge_count - 1) * sizeof(struct target));
}

WATCH_OBSERVER(missing_fence) = {
    .room = {[WATCH_QP] = sizeof(struct targets), [WATCH_REQUEST] = sizeof(struct read)},
    .posting = posting,
    .released = released,
};
