/* memlock: more registered memory than `ulimit -l` allows, counted as the kernel counts it. */
#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/util/units.h"
#include "watch/layer/observer.h"
#include "watch/rules/origin.h"

/* With watch.lock. */
static uint64_t pinned;
static bool warned;

WATCH_DECLARE_OBSERVER(memlock);

/* Whole pages, even those that another region has pinned already. */
static uint64_t bytes_pinned_by(const struct watch_mr *mr)
{
    size_t page = (size_t)getpagesize();

    return rules_pins_pages(mr) ? util_align(mr->address % page + mr->length, page) : 0;
}

static void set_share(struct watch_object *object, uint64_t bytes)
{
    uint64_t *share = watch_room(&memlock, object);

    pinned += bytes - *share;
    *share = bytes;
}

static void recount(struct watch_object *object)
{
    if (object->kind == WATCH_MR && !object->inherited)
        set_share(object, bytes_pinned_by((const struct watch_mr *)object));
}

static void destroyed(struct watch_object *object)
{
    if (object->kind == WATCH_MR && !object->inherited)
        set_share(object, 0);
}

static void after(const struct watch_call *call)
{
    bool refused = call->error == ENOMEM || call->error == EPERM;
    struct rlimit limit;

    if ((call->verb != WATCH_ibv_reg_mr && call->verb != WATCH_ibv_rereg_mr) || !call->reg_mr ||
        (call->error && !refused))
        return;
    uint64_t bytes = bytes_pinned_by(call->reg_mr), total = pinned + (refused ? bytes : 0);
    if (!bytes || getrlimit(RLIMIT_MEMLOCK, &limit) || total <= limit.rlim_cur)
        return;
    /* The region that passed the limit has been named, and an adapter would have stopped there. */
    if (warned && !refused && total - bytes > limit.rlim_cur)
        return;
    warned = true;
    rules_report(RULE_MEMLOCK, RULE_WARNING, RULES_STACKS({"registered", rules_stack_here()}),
                 "with this region of %s the process pins %s, and `ulimit -l` allows %s%s",
                 util_size_text((double)call->reg_mr->length).text,
                 util_size_text((double)total).text, util_size_text((double)limit.rlim_cur).text,
                 refused ? "; the registration failed" : "");
}

static void start(void)
{
    pinned = 0;
    warned = false;
}

WATCH_OBSERVER(memlock) = {
    .room = {[WATCH_MR] = sizeof(uint64_t)},
    .start = start,
    .after = after,
    .created = recount,
    .changed = recount,
    .destroyed = destroyed,
};
