/* missed-wakeup: sleeping on a channel while a completion waits that will raise no event. */
#include <fcntl.h>
#include <stdio.h>

#include "common/notice/notice.h"
#include "common/util/sys.h"
#include "watch/layer/observer.h"
#include "watch/rules/cq_overflow.h"
#include "watch/rules/origin.h"
#include "watch/rules/sleepers.h"
#include "watch/rules/stall.h"

/* How long another thread gets to poll or arm the CQ: if only the sleeper polls it, and else. */
#define SHORT_PATIENCE UTIL_SECOND
#define LONG_PATIENCE (5 * UTIL_SECOND)
/* A shorter timeout is a way of polling. */
#define SHORTEST_SLEEP (50 * UTIL_MS)

struct cq_state {
    _Atomic uint32_t user; /* the thread that last polled it, took its event or armed it again */
    _Atomic bool shared;   /* more than one has */
    const struct rules_stack *_Atomic armed;
    atomic_bool suspected; /* since it was last polled or armed */

    /* With watch.lock. */
    struct watch_cq *cq;
    struct util_list on_channel;
    /* The thread whose arming raised a late event, until that is read or the CQ is drained. */
    _Atomic uint32_t late_for;
    /* The CQ's counts of polls at that time, and of completions once all that it held are taken. */
    uint64_t polls_when_late;
    _Atomic uint64_t drained_at;
    uint64_t activity;
    bool quiet; /* since the last tick */
    struct rules_stall stall;
};

/* With watch.lock. */
struct channel_state {
    struct util_list cqs;
    struct rules_sleep sleep; /* of a thread that sleeps on it, on this tick */
    bool hopeful;             /* one of its CQs is armed, and has work outstanding */
};

static struct {
    const struct notice_device *device;
    _Atomic unsigned late; /* CQs with `late_for` */
} wakeups;

WATCH_DECLARE_OBSERVER(missed_wakeup);

static struct cq_state *state_of(const struct watch_cq *cq)
{
    return watch_room(&missed_wakeup, &cq->object);
}

static struct channel_state *channel_state_of(const struct watch_channel *channel)
{
    return watch_room(&missed_wakeup, &channel->object);
}

static bool is_followed(const struct watch_cq *cq)
{
    return cq->channel && !cq->unseen && !cq->object.inherited && !cq->object.dying;
}

static const struct notice_device *device_of(const struct watch_cq *cq)
{
    return cq->object.context->device->is_verbena ? wakeups.device : NULL;
}

static void note_user(const struct watch_cq *cq)
{
    struct cq_state *state = state_of(cq);
    uint32_t user = atomic_load_explicit(&state->user, memory_order_relaxed);

    if (user == watch_thread())
        return;
    state->shared = state->shared || user;
    state->user = watch_thread();
}

static bool is_shared(const struct cq_state *state, uint32_t sleeper)
{
    return state->shared || (state->user && state->user != sleeper);
}

struct miss {
    bool armed;
    char text[256];
};

/* Whether the CQ holds completions of which its channel will not tell. */
static bool find_miss(struct watch_cq *cq, const struct rules_sleep *sleep, struct miss *miss)
{
    const struct notice_device *device = device_of(cq);
    enum watch_arming arming = cq->arming;

    /* A program that asks only for solicited completions means to leave the others. */
    if (arming == WATCH_ARMED_SOLICITED || rules_is_readable(cq->channel->fd))
        return false;
    int count =
        device ? (int)device->cq(cq->object.handle).completions : watch_cq_look(cq, NULL, 0);
    if (count <= 0 || rules_is_readable(cq->channel->fd))
        return false;
    miss->armed = arming == WATCH_ARMED;
    snprintf(miss->text, sizeof(miss->text),
             "a thread sleeps in %s on the channel of CQ %u, which holds %d completion%s and %s",
             sleep->call, cq->object.number, count, count == 1 ? "" : "s",
             miss->armed ? "was armed only afterwards"
             : cq->arms  ? "has not been armed again since its last event"
                         : "has never been armed");
    return true;
}

static void report(const struct watch_cq *cq, const struct rules_sleep *sleep,
                   enum rule_severity severity, const char *text, const char *doubt)
{
    rules_report(RULE_MISSED_WAKEUP, severity,
                 RULES_STACKS({"asleep", sleep->stack},
                              RULES_INCIDENTAL("last armed", state_of(cq)->armed),
                              RULES_INCIDENTAL("CQ created", rules_origin(&cq->object))),
                 "%s%s", text, doubt);
    rules_stall_withdraw(&state_of(cq)->stall, RULE_MISSED_WAKEUP);
    state_of(cq)->stall.told = true;
}

static uint64_t activity_of(const struct watch_cq *cq)
{
    return cq->polls + cq->arms + cq->events_got;
}

static void follow(struct watch_cq *cq, const struct channel_state *channel, uint64_t now)
{
    const struct rules_sleep *sleep = &channel->sleep;
    struct cq_state *state = state_of(cq);
    struct miss miss;

    if (state->stall.told)
        return;
    /* Many programs wake for one CQ, such as that of receives, and then empty the others too. */
    if (!find_miss(cq, sleep, &miss) || (!miss.armed && channel->hopeful && !cq->arms)) {
        rules_stall_end(&state->stall, RULE_MISSED_WAKEUP);
        return;
    }
    bool excused = !miss.armed && channel->hopeful, shared = is_shared(state, sleep->thread);
    enum rules_stage stage = rules_stall_go_on(
        &state->stall, sleep->thread, now, cq->polls && !shared ? SHORT_PATIENCE : LONG_PATIENCE);

    /* A thread that was found to have ended or blocked may have seen to the CQ just before. */
    if (activity_of(cq) != state->activity)
        return;
    if (stage == RULES_SUSPECT && !excused && !shared) {
        state->suspected = true;
        rules_stall_suspect(&state->stall, RULE_MISSED_WAKEUP, sleep->stack, miss.text);
    }
    if (stage != RULES_OVERDUE && stage != RULES_HOPELESS)
        return;
    if (excused)
        report(cq, sleep, RULE_WARNING, miss.text, "; only another CQ's event will wake it");
    else if (shared && stage == RULES_OVERDUE)
        report(cq, sleep, RULE_WARNING, miss.text,
               "; another thread that uses the CQ has left it alone for 5 s");
    else
        report(cq, sleep, RULE_ERROR, miss.text, "");
}

/* At once, since the process may end before the next tick. */
static void clear_suspicion(struct cq_state *state)
{
    if (UTIL_LIKELY(!state->suspected))
        return;
    WATCH_HOLD(&watch.lock);
    state->suspected = false;
    rules_stall_end(&state->stall, RULE_MISSED_WAKEUP);
}

static void mark_channel(struct watch_channel *channel, const struct rules_sleep *sleep)
{
    channel_state_of(channel)->sleep = *sleep;
}

static bool gives_hope(const struct watch_cq *cq)
{
    return cq->arming != WATCH_NOT_ARMED && rules_cq_owed(cq);
}

static void tick(uint64_t now)
{
    bool any_quiet = false;

    watch_for_each (channel, WATCH_CHANNEL, struct watch_channel) {
        channel_state_of(channel)->sleep.call = NULL;
        channel_state_of(channel)->hopeful = false;
    }
    watch_for_each (cq, WATCH_CQ, struct watch_cq) {
        struct cq_state *state = state_of(cq);
        uint64_t activity = activity_of(cq);

        state->quiet = is_followed(cq) && activity == state->activity;
        state->activity = activity;
        any_quiet = any_quiet || state->quiet;
        if (!state->quiet && !cq->object.inherited)
            rules_stall_end(&state->stall, RULE_MISSED_WAKEUP);
        if (is_followed(cq) && gives_hope(cq))
            channel_state_of(cq->channel)->hopeful = true;
    }
    if (!any_quiet)
        return;
    rules_visit_sleepers(mark_channel);
    watch_for_each (cq, WATCH_CQ, struct watch_cq)
        if (state_of(cq)->quiet && channel_state_of(cq->channel)->sleep.call)
            follow(cq, channel_state_of(cq->channel), now);
}

/* A timeout hides the mistake, and can be over before the next tick. */
static void judge_timeout(struct watch_channel *channel, const struct rules_sleep *sleep)
{
    WATCH_HOLD(&watch.lock);
    struct miss miss;

    util_list_for_each (state, &channel_state_of(channel)->cqs, struct cq_state, on_channel)
        if (is_followed(state->cq) && gives_hope(state->cq))
            return;
    util_list_for_each (state, &channel_state_of(channel)->cqs, struct cq_state, on_channel) {
        struct watch_cq *cq = state->cq;
        uint64_t activity = activity_of(cq);

        /* On an armed CQ, the event may be on its way. */
        if (!is_followed(cq) || cq->arming != WATCH_NOT_ARMED || state->stall.told ||
            is_shared(state, sleep->thread))
            continue;
        if (find_miss(cq, sleep, &miss) && rules_company_of(sleep->thread) != RULES_ACTIVE &&
            activity_of(cq) == activity)
            report(cq, sleep, RULE_ERROR, miss.text, "; only the timeout woke it");
    }
}

/* Late events. */

static void forget_late_event(struct cq_state *state)
{
    wakeups.late -= state->late_for != 0;
    state->late_for = 0;
}

static void judge_late_event(struct watch_cq *cq, const struct rules_stack *asleep)
{
    struct cq_state *state = state_of(cq);
    bool polled = state->polls_when_late != cq->polls;

    if (state->late_for == watch_thread() && cq->completions < state->drained_at)
        rules_report(RULE_MISSED_WAKEUP, RULE_WARNING,
                     RULES_STACKS({"asleep", asleep}, {"armed", state->armed}),
                     "CQ %u was armed while it held a completion, and was not polled %sbefore the "
                     "thread slept; only the late event that NVIDIA's adapters raise woke it",
                     cq->object.number, polled ? "until empty " : "");
    forget_late_event(state);
}

static void judge_waking(struct watch_channel *channel, const struct rules_sleep *sleep)
{
    WATCH_HOLD(&watch.lock);

    util_list_for_each (state, &channel_state_of(channel)->cqs, struct cq_state, on_channel)
        if (state->late_for == sleep->thread)
            judge_late_event(state->cq, sleep->stack);
}

void rules_sleep_ended(const struct rules_sleep *sleep, int ready)
{
    /* A loop that has left completions for its next round may wake itself, with a timer, say. */
    if (ready > 0 && wakeups.late && !rules_has_other_waker(sleep))
        rules_visit_channels(sleep, judge_waking);
    else if (!ready && sleep->timeout >= SHORTEST_SLEEP)
        rules_visit_channels(sleep, judge_timeout);
}

static void armed(struct watch_cq *cq, int error)
{
    struct cq_state *state = state_of(cq);

    if (error || !is_followed(cq))
        return;
    state->armed = rules_stack_here();
    clear_suspicion(state);
    /* One thread often sets up what another then uses. */
    if (cq->events_got)
        note_user(cq);
    /* First, or what another thread polls meanwhile would count twice. */
    uint64_t taken = cq->completions;
    struct notice_cq truth = {0};

    if (device_of(cq))
        truth = device_of(cq)->cq(cq->object.handle);
    if (truth.armed || !truth.late_event)
        return;
    WATCH_HOLD(&watch.lock);
    state->polls_when_late = cq->polls;
    state->drained_at = taken + truth.completions;
    wakeups.late += !state->late_for;
    state->late_for = watch_thread();
}

static void after(const struct watch_call *call)
{
    if (call->verb != WATCH_ibv_get_cq_event || call->error || !call->result)
        return;
    struct watch_cq *cq = (struct watch_cq *)call->result;

    note_user(cq);
    if (state_of(cq)->late_for &&
        !(util_syscall(SYS_fcntl, cq->channel->fd, F_GETFL, 0, 0, 0) & O_NONBLOCK))
        judge_late_event(cq, rules_stack_here());
    forget_late_event(state_of(cq));
}

static void polled(struct watch_cq *cq, int wanted UTIL_UNUSED, int got UTIL_UNUSED)
{
    struct cq_state *state = state_of(cq);

    if (!cq->channel)
        return;
    note_user(cq);
    clear_suspicion(state);
    /* Until then, the end of every sleep in the process costs a walk of its descriptors. */
    if (state->late_for && cq->completions >= state->drained_at) {
        WATCH_HOLD(&watch.lock);
        forget_late_event(state);
    }
}

static void created(struct watch_object *object)
{
    struct watch_cq *cq = (struct watch_cq *)object;

    if (object->kind == WATCH_CHANNEL)
        util_list_init(&channel_state_of((struct watch_channel *)object)->cqs);
    if (object->kind != WATCH_CQ || !cq->channel)
        return;
    state_of(cq)->cq = cq;
    util_list_append(&channel_state_of(cq->channel)->cqs, &state_of(cq)->on_channel);
}

static void destroyed(struct watch_object *object)
{
    if (object->kind == WATCH_CQ && state_of((struct watch_cq *)object)->cq)
        util_list_remove(&state_of((struct watch_cq *)object)->on_channel);
    if (object->kind != WATCH_CQ || object->inherited)
        return;
    forget_late_event(state_of((struct watch_cq *)object));
    rules_stall_end(&state_of((struct watch_cq *)object)->stall, RULE_MISSED_WAKEUP);
}

static void start(void)
{
    wakeups.device = notice_find_device();
    wakeups.late = 0;
}

WATCH_OBSERVER(missed_wakeup) = {
    .room = {[WATCH_CQ] = sizeof(struct cq_state), [WATCH_CHANNEL] = sizeof(struct channel_state)},
    .start = start,
    .after = after,
    .created = created,
    .destroyed = destroyed,
    .tick = tick,
    .polled = polled,
    .armed = armed,
};
