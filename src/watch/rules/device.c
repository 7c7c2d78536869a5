/* Hands each notice of Verbena's device to its rule. It runs with the device's lock. */
#include "common/notice/notice.h"
#include "watch/layer/observer.h"
#include "watch/rules/cq_overflow.h"
#include "watch/rules/memory.h"
#include "watch/rules/origin.h"
#include "watch/rules/peers.h"

static void *find(const void *handle, enum watch_kind kind)
{
    struct watch_object *object = handle ? watch_find(handle, kind) : NULL;

    return object && !object->inherited ? object : NULL;
}

static void report_swapped_key(const struct watch_qp *qp, const struct notice *notice)
{
    const struct watch_mr *mr = find(notice->mr, WATCH_MR);

    if (!mr)
        return;
    const struct rules_stack *posted = rules_rkey_posted_at(rules_local_peer(qp), mr->lkey);

    rules_report(RULE_NOT_PORTABLE, RULE_WARNING,
                 RULES_STACKS({"posted", posted}, {"registered", rules_origin(&mr->object)}),
                 "QP 0x%06x: %s. The two are equal on NVIDIA's, Broadcom's and Intel's adapters, "
                 "but need not be: Amazon's EFA, for one, is given each apart",
                 qp->number, notice->text);
}

/* The mistakes that are found only as a request starts are all Reads'. */
static void report_forgiven(const struct watch_qp *qp, const struct notice *notice)
{
    rules_report_by_text(RULE_NOT_PORTABLE, RULE_WARNING,
                         notice->in_call ? RULES_STACKS({"called", rules_stack_here()})
                                         : RULES_STACKS({"posted", rules_read_posted_at(qp)}),
                         "%s", notice->text);
}

static void on_notice(const struct notice *notice)
{
    struct watch_qp *qp = find(notice->qp, WATCH_QP);
    struct watch_cq *cq = find(notice->cq, WATCH_CQ);

    if (notice->kind == NOTICE_FORGIVEN)
        report_forgiven(qp, notice);
    else if (notice->kind == NOTICE_CQ_OVERRUN && cq)
        rules_cq_overran(cq);
    else if (notice->kind == NOTICE_CRASH)
        rules_crashing();
    else if (notice->kind == NOTICE_STALE_REGION)
        rules_stale_region_used_by_peer(
            notice->qp, notice->mr, notice->address, notice->length,
            qp ? rules_rkey_posted_at(rules_local_peer(qp), notice->rkey) : NULL);
    if (!qp)
        return;
    switch (notice->kind) {
    case NOTICE_READ_DEPTH:
    case NOTICE_TOO_MANY_READS:
        rules_read_depth_noticed(qp, notice);
        break;
    case NOTICE_PATH_MISMATCH:
    case NOTICE_MTU_ABOVE_PORT:
        rules_path_mismatch_noticed(qp, notice);
        break;
    case NOTICE_PEER_HAS_NO_RECEIVE:
    case NOTICE_NO_RECEIVE:
    case NOTICE_DROPPED:
        rules_no_receive_noticed(qp, notice);
        break;
    case NOTICE_SWAPPED_KEY:
        report_swapped_key(qp, notice);
        break;
    default:
        break;
    }
}

static void created(struct watch_object *object)
{
    static struct notice_listener listener;
    const struct notice_device *device =
        object->kind == WATCH_CONTEXT && !listener.notice ? notice_find_device() : NULL;

    if (!device)
        return;
    listener = (struct notice_listener){on_notice, rules_device_touching, rules_under_valgrind()};
    device->listen(&listener);
}

WATCH_OBSERVER(device_observer) = {.created = created};
