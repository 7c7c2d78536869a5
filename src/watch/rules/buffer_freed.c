/* buffer-freed: the program gives back bytes that a request owns. */
#include "watch/rules/memory/owned.h"

#define FREED "%s gave back the %zu bytes at %#jx while " RULES_REQUEST " owned them%s"

static void judge(struct rules_hold *hold, void *context)
{
    const struct rules_taking *taking = context;
    struct rules_owner *owner = hold->owner;
    const struct util_interval *range = &hold->span->range;
    uintptr_t start = UTIL_MAX(range->start, taking->start),
              end = UTIL_MIN(range->end, taking->end);
    bool is_receive = owner->queue->kind != WATCH_SEND_QUEUE;
    const char *doubt = "";

    if (hold->serial > taking->serial)
        return;
    if (owner->answered)
        doubt = ". It had been sent and the QP has received something since, so only a resend "
                "would read them";
    else if (is_receive && !hold->region)
        doubt = ". Their region is deregistered, so a message would fail the QP and harm no memory";

    /* No message can come before a QP is connected, or when an SRQ's QPs have gone. */
    bool harmless = is_receive && !rules_is_receiving(owner->queue);
    if (harmless || (is_receive && !hold->region)) {
        owner->freed = taking->stack;
        owner->freed_deregistered = !hold->region;
    }
    /* One free of a pool is one mistake, from however many places its buffers were posted. */
    if (!harmless)
        rules_report(
            RULE_BUFFER_FREED, *doubt ? RULE_WARNING : RULE_ERROR,
            RULES_STACKS({"freed", taking->stack}, RULES_INCIDENTAL("posted", owner->posted)),
            FREED, taking->call, end - start, (uintmax_t)start,
            RULES_REQUEST_OF(owner->queue, owner->request), doubt);
    rules_drop(hold);
}

void rules_buffers_freed(const struct rules_taking *taking)
{
    rules_visit_holds(taking->start, taking->end, judge, (void *)taking);
}

/* With no region, only a message that came before the free can have succeeded. */
void rules_freed_request_completed(const struct rules_owner *owner, enum ibv_wc_status status)
{
    if (status == IBV_WC_WR_FLUSH_ERR || (status == IBV_WC_SUCCESS && owner->freed_deregistered))
        return;
    rules_report(RULE_BUFFER_FREED, RULE_ERROR,
                 RULES_STACKS({"freed", owner->freed}, {"posted", owner->posted},
                              RULES_INCIDENTAL("polled", rules_stack_here())),
                 "a message came for " RULES_REQUEST ", whose buffer the program had given back",
                 RULES_REQUEST_OF(owner->queue, owner->request));
}
