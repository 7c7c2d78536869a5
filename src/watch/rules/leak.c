/* leak: objects that are left when their device is closed or the process exits. */
#include <stdio.h>
#include <stdlib.h>

#include "watch/layer/observer.h"
#include "watch/rules/origin.h"

static struct {
    bool hooked;
    _Atomic int status; /* that was given to exit */
} ending;

static bool is_programs(const struct watch_object *object)
{
    return !object->inherited && !object->by_library && !object->dying;
}

static void report_each(const struct watch_context *context, const char *when)
{
    for (enum watch_kind kind = WATCH_KINDS; kind--;)
        util_list_for_each (object, &watch.objects[kind], struct watch_object, node)
            if (is_programs(object) &&
                (!context || (object->context == context && kind != WATCH_CONTEXT)))
                rules_report(RULE_LEAK, RULE_WARNING,
                             RULES_STACKS({"created", rules_origin(object)}), "%s is left when %s",
                             rules_name_of(object).text, when);
}

/* A program that gives up seldom tidies up, and its failure is what the reader is looking for. */
static void report_together(int status)
{
    const struct watch_object *newest = NULL;
    unsigned count = 0;

    for (enum watch_kind kind = 0; kind < WATCH_KINDS; kind++) {
        util_list_for_each (object, &watch.objects[kind], struct watch_object, node) {
            count += is_programs(object);
            if (is_programs(object) && (!newest || object->serial > newest->serial))
                newest = object;
        }
    }
    if (newest)
        rules_report(RULE_LEAK, RULE_WARNING,
                     RULES_STACKS({"the newest created", rules_origin(newest)}),
                     "the process exits with status %d and leaves %u object%s, of which the newest "
                     "is %s",
                     status, count, count == 1 ? "" : "s", rules_name_of(newest).text);
}

static void exiting(void)
{
    if (ending.status)
        report_together(ending.status);
    else
        report_each(NULL, "the process exits");
}

static void before(const struct watch_call *call)
{
    if (call->verb == WATCH_ibv_close_device && call->object && !call->object->by_library)
        report_each((const struct watch_context *)call->object, "its device is closed");
}

static void note_status(int status, void *unused UTIL_UNUSED)
{
    ending.status = status;
}

static void start(void)
{
    if (!ending.hooked)
        ending.hooked = !on_exit(note_status, NULL);
}

WATCH_OBSERVER(leak) = {.start = start, .before = before, .exiting = exiting};
