/* fork: a fork that may leave an adapter with pages which the parent has lost. */
#include <stdlib.h>

#include "common/util/units.h"
#include "watch/layer/observer.h"
#include "watch/rules/origin.h"

/* With watch.lock. A child inherits both, as it does libibverbs' own. */
static struct {
    bool prepared, registered;
} history;

static void after(const struct watch_call *call)
{
    /* After a registration it is too late, whatever the call returns on this kernel. */
    if (call->verb == WATCH_ibv_fork_init && !call->error && !history.registered)
        history.prepared = true;
    if (call->verb != WATCH_ibv_reg_mr || call->error || history.registered)
        return;
    history.registered = true;
    /* libibverbs goes by their presence, whatever their values. */
    history.prepared = history.prepared || getenv("RDMAV_FORK_SAFE") || getenv("IBV_FORK_SAFE");
}

static void before_fork(void)
{
    const struct watch_mr *first = NULL;
    uint64_t bytes = 0;
    unsigned count = 0;

    if (history.prepared)
        return;
    watch_for_each (mr, WATCH_MR, struct watch_mr) {
        if (mr->object.inherited || !rules_pins_pages(mr))
            continue;
        first = first ?: mr;
        bytes += mr->length;
        count++;
    }
    if (first)
        rules_report(
            RULE_FORK, RULE_WARNING,
            RULES_STACKS({"forked", rules_stack_here()},
                         RULES_INCIDENTAL("first region registered", rules_origin(&first->object))),
            "the process forks with %s registered in %u region%s, and did not call "
            "ibv_fork_init before its first registration",
            util_size_text((double)bytes).text, count, count == 1 ? "" : "s");
}

WATCH_OBSERVER(forking) = {.after = after, .before_fork = before_fork};
