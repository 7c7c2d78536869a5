/* The threads that sleep on a completion channel: in ibv_get_cq_event, poll, select or epoll. */
#pragma once

#include "watch/layer/objects.h"
#include "watch/rules/rule.h"

enum {
    RULES_SLEEP_DESCRIPTORS = 32
};

struct rules_sleep {
    const char *call; /* NULL while the thread is awake */
    const struct rules_stack *stack;
    uint32_t thread;
    uint64_t since, timeout; /* as the program asked, or UTIL_NEVER */
    unsigned count;
    int descriptors[RULES_SLEEP_DESCRIPTORS];
};

typedef void rules_sleep_visitor(struct watch_channel *channel, const struct rules_sleep *sleep);

/* Visits each channel that would end the sleep, be it through epoll sets. It takes no lock. */
void rules_visit_channels(const struct rules_sleep *sleep, rules_sleep_visitor *visit);

/* Whether a descriptor of the sleep that is no channel is readable. It takes no lock. */
bool rules_has_other_waker(const struct rules_sleep *sleep);

/* rules_visit_channels for every thread that sleeps now. With watch.lock. */
void rules_visit_sleepers(rules_sleep_visitor *visit);

/* The rule's: the calling thread's poll, select or epoll has returned `ready`. With no lock. */
void rules_sleep_ended(const struct rules_sleep *sleep, int ready);
