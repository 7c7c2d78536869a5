/* The faults in force on a device. */
#include "device/fault/fault.h"

#include <inttypes.h>

#include "common/util/log.h"
#include "common/util/random.h"

static const struct {
    const char *name;
    int error;
} verbs[] = {
#define FAULT_ROW(name, error) {#name, error},
    FAULT_VERBS(FAULT_ROW)
#undef FAULT_ROW
};

const char *fault_verb_name(enum fault_verb verb)
{
    return verbs[verb].name;
}

static bool is_by_chance(const struct fault_spec *spec)
{
    return spec->loss || spec->duplicate || spec->reorder || spec->corrupt;
}

static void start_sequence(struct fault_state *faults)
{
    if (is_by_chance(&faults->spec) && !faults->spec.seeded) {
        faults->spec.seed = (uint32_t)util_random();
        util_explain("--fault: this process uses seed=%" PRIu64, faults->spec.seed);
    }
    faults->sequence = faults->spec.seed;
    faults->has_sequence = true;
}

void fault_restart(struct fault_state *faults)
{
    faults->has_sequence = false;
    for (size_t i = 0; i < FAULT_VERB_COUNT; i++)
        faults->calls[i] = 0;
}

void fault_configure(struct fault_state *faults, const struct fault_spec *spec)
{
    faults->spec = *spec;
    fault_restart(faults);
    start_sequence(faults);
    faults->spoils_packets = is_by_chance(spec) || spec->delay;
    faults->fails_calls = spec->failure_count > 0;
}

static bool happens(struct fault_state *faults, uint32_t chance)
{
    return util_seeded(&faults->sequence) % FAULT_CERTAIN < chance;
}

/* Every packet takes the same draws, so adding one kind of fault does not move the others. */
struct fault_verdict fault_judge_packet(struct fault_state *faults)
{
    struct fault_verdict verdict = {.delay = faults->spec.delay};

    if (!faults->has_sequence)
        start_sequence(faults);
    verdict.drop = happens(faults, faults->spec.loss);
    verdict.duplicate = happens(faults, faults->spec.duplicate);
    verdict.reorder = happens(faults, faults->spec.reorder);
    verdict.corrupt = happens(faults, faults->spec.corrupt);
    verdict.random = (uint32_t)util_seeded(&faults->sequence);
    return verdict.drop ? (struct fault_verdict){.drop = true} : verdict;
}

int fault_count_call(struct fault_state *faults, enum fault_verb verb)
{
    uint64_t call = __atomic_add_fetch(&faults->calls[verb], 1, __ATOMIC_RELAXED);

    for (unsigned i = 0; i < faults->spec.failure_count; i++) {
        const struct fault_failure *failure = &faults->spec.failures[i];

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
