/* The faults in force in this process. */
#include "device/fault/fault.h"

#include <inttypes.h>

#include "common/util/log.h"
#include "common/util/random.h"

bool fault_spoils_packets;
bool fault_fails_calls;

static const struct {
    const char *name;
    int error;
} verbs[] = {
#define FAULT_ROW(name, error) {#name, error},
    FAULT_VERBS(FAULT_ROW)
#undef FAULT_ROW
};

static struct fault_spec active;
static uint64_t sequence;
static bool has_sequence; /* a child starts its own at its first packet: most only exec */
static uint64_t calls[FAULT_VERB_COUNT];

const char *fault_verb_name(enum fault_verb verb)
{
    return verbs[verb].name;
}

static bool is_by_chance(const struct fault_spec *spec)
{
    return spec->loss || spec->duplicate || spec->reorder || spec->corrupt;
}

static void start_sequence(void)
{
    if (is_by_chance(&active) && !active.seeded) {
        active.seed = (uint32_t)util_random();
        util_explain("--fault: this process uses seed=%" PRIu64, active.seed);
    }
    sequence = active.seed;
    has_sequence = true;
}

void fault_restart(void)
{
    has_sequence = false;
    for (size_t i = 0; i < FAULT_VERB_COUNT; i++)
        calls[i] = 0;
}

void fault_configure(const struct fault_spec *spec)
{
    active = *spec;
    fault_restart();
    start_sequence();
    fault_spoils_packets = is_by_chance(spec) || spec->delay;
    fault_fails_calls = spec->failure_count > 0;
}

static bool happens(uint32_t chance)
{
    return util_seeded(&sequence) % FAULT_CERTAIN < chance;
}

/* Every packet takes the same draws, so adding one kind of fault does not move the others. */
struct fault_verdict fault_judge_packet(void)
{
    struct fault_verdict verdict = {.delay = active.delay};

    if (!has_sequence)
        start_sequence();
    verdict.drop = happens(active.loss);
    verdict.duplicate = happens(active.duplicate);
    verdict.reorder = happens(active.reorder);
    verdict.corrupt = happens(active.corrupt);
    verdict.random = (uint32_t)util_seeded(&sequence);
    return verdict.drop ? (struct fault_verdict){.drop = true} : verdict;
}

int fault_count_call(enum fault_verb verb)
{
    uint64_t call = __atomic_add_fetch(&calls[verb], 1, __ATOMIC_RELAXED);

    for (unsigned i = 0; i < active.failure_count; i++) {
        const struct fault_failure *failure = &active.failures[i];

        if (failure->verb != verb || call < failure->first || call > failure->last)
            continue;
        if (call > failure->first)
            return -verbs[verb].error;
        return util_refuse(verbs[verb].error, "%s: call %" PRIu64 " fails%s, as --fault asks",
                           verbs[verb].name, call,
                           failure->last > call ? ", and so will every later one" : "");
    }
    return 0;
}
