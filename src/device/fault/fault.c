/* The faults in force on a device. */
#include "device/fault/fault.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/log.h"
#include "common/util/random.h"

const struct fault_verb_info *fault_verb_info(enum fault_verb verb)
{
    static const struct fault_verb_info verbs[] = {
#define FAULT_ROW(name, error, scope, place) {#name, error, FAULT_##scope, FAULT_##place},
        FAULT_VERBS(FAULT_ROW)
#undef FAULT_ROW
    };

    return &verbs[verb];
}

static const struct fault_entry *end_of(const struct fault_state *faults)
{
    return faults->entries + faults->count;
}

static void start_sequence(struct fault_state *faults)
{
    if (faults->by_chance && !faults->seeded) {
        faults->seed = (uint32_t)util_random();
        util_explain("--fault: this process uses seed=%" PRIu64, faults->seed);
    }
    faults->sequence = faults->seed;
    faults->has_sequence = true;
}

static void sum_up(struct fault_state *faults)
{
    bool fails_calls = faults->health != FAULT_SOUND;

    faults->spoils_packets = faults->by_chance = false;
    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++) {
        faults->spoils_packets |= fault_is_of_packets(&entry->rule);
        faults->by_chance |= entry->rule.chance != 0;
        fails_calls |= entry->rule.kind == FAULT_FAIL;
    }
    __atomic_store_n(&faults->fails_calls, fails_calls, __ATOMIC_RELAXED);
}

/* Whether adding `rule` ends the entry. A spent one goes too, so that inject never runs out. */
static bool is_ended_by(const struct fault_entry *entry, const struct fault_rule *rule)
{
    if (entry->rule.last && entry->seen >= entry->rule.last)
        return true;
    if (rule->kind == FAULT_CLEAR)
        return !rule->qp || rule->qp == entry->rule.qp;
    /* An outage that is under way ends, or takes the new one's length. */
    if (entry->rule.kind == FAULT_UP)
        return rule->kind == FAULT_UP || (rule->kind == FAULT_DOWN && !rule->time && entry->seen);
    return fault_replaces(rule, &entry->rule);
}

static void add_rule(struct fault_state *faults, struct fault_rule rule, uint64_t now)
{
    unsigned kept = 0;

    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++)
        if (!is_ended_by(entry, &rule))
            faults->entries[kept++] = *entry;
    faults->count = kept;
    if (rule.kind == FAULT_SEED) {
        faults->seed = rule.seed;
        faults->seeded = true;
        faults->has_sequence = false;
        return;
    }
    if (rule.kind == FAULT_CLEAR && !rule.qp)
        rule.kind = FAULT_UP;
    if (!fault_is_event(&rule) && !rule.chance && !rule.first && !rule.time)
        return;
    if (rule.chance && !faults->by_chance)
        faults->has_sequence = false;
    rule.device = (struct fault_word){0};
    faults->entries[faults->count++] = (struct fault_entry){
        .rule = rule,
        .due = fault_is_event(&rule) && now != UTIL_NEVER ? now + rule.time : UTIL_NEVER};
}

bool fault_has_room(const struct fault_state *faults, const struct fault_spec *spec,
                    const char *device)
{
    unsigned count = 0;

    for (const struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++) {
        bool ended = false;

        for (unsigned i = 0; i < spec->count; i++)
            ended |=
                fault_is_for_device(&spec->rules[i], device) && is_ended_by(entry, &spec->rules[i]);
        count += !ended;
    }
    for (unsigned i = 0; i < spec->count; i++)
        count += fault_is_for_device(&spec->rules[i], device);
    return count <= FAULT_MAX_RULES;
}

void fault_add(struct fault_state *faults, const struct fault_spec *spec, const char *device,
               uint64_t now)
{
    for (unsigned i = 0; i < spec->count; i++)
        if (fault_is_for_device(&spec->rules[i], device))
            add_rule(faults, spec->rules[i], now);
    sum_up(faults);
    if (!faults->has_sequence)
        start_sequence(faults);
}

void fault_restart(struct fault_state *faults)
{
    faults->has_sequence = false;
    faults->qps_created = 0;
    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++) {
        if (!fault_is_event(&entry->rule))
            entry->seen = 0;
        if (entry->rule.ordinal)
            entry->rule.qp = 0;
    }
}

void fault_note_qp(struct fault_state *faults, uint32_t number)
{
    faults->qps_created++;
    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++)
        if (entry->rule.ordinal == faults->qps_created)
            entry->rule.qp = number;
}

static bool is_for_qp(const struct fault_rule *rule, uint32_t qp)
{
    return rule->qp ? rule->qp == qp : !rule->ordinal;
}

/* Events */

void fault_start_clock(struct fault_state *faults, uint64_t now)
{
    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++)
        if (fault_is_event(&entry->rule) && entry->due == UTIL_NEVER)
            entry->due = now + entry->rule.time;
}

uint64_t fault_next_time(const struct fault_state *faults)
{
    uint64_t next = UTIL_NEVER;

    for (const struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++)
        next = UTIL_MIN(next, entry->due);
    return next;
}

struct fault_rule fault_take_event(struct fault_state *faults)
{
    struct fault_entry *entry = faults->entries;

    for (uint64_t due = fault_next_time(faults); entry->due != due;)
        entry++;
    struct fault_rule event = entry->rule;

    if (event.kind == FAULT_DOWN && event.length)
        *entry = (struct fault_entry){
            .rule.kind = FAULT_UP, .seen = 1, .due = entry->due + event.length};
    else
        memmove(entry, entry + 1,
                (size_t)(faults->entries + --faults->count - entry) * sizeof(*entry));
    return event;
}

void fault_set_health(struct fault_state *faults, enum fault_health health)
{
    __atomic_store_n(&faults->health, (uint8_t)health, __ATOMIC_RELAXED);
    sum_up(faults);
}

/* Packets */

static bool hits(struct fault_entry *entry, struct fault_packet packet, uint64_t draw)
{
    const struct fault_rule *rule = &entry->rule;
    bool any = rule->packets == FAULT_ANY_PACKET;

    if (!any && rule->packets != packet.kind)
        return false;
    if (!rule->first)
        return draw % FAULT_CERTAIN < rule->chance;
    /* How many ACKs and CM messages go out depends on timing, so they would shift the count. */
    bool counts = !packet.uncounted && (!any || packet.kind <= FAULT_RESPONSE);

    entry->seen += counts;
    return rule->last == UINT64_MAX ? entry->seen >= rule->first
                                    : counts && entry->seen == rule->first;
}

/* Every packet takes the same draws, so adding one kind of fault does not move the others. */
struct fault_verdict fault_judge_packet(struct fault_state *faults, struct fault_packet packet)
{
    uint64_t draws[FAULT_ECN + 1], delay = 0;
    bool hit[FAULT_ECN + 1] = {false};

    if (!faults->has_sequence)
        start_sequence(faults);
    for (int kind = 0; kind < FAULT_ECN; kind++)
        draws[kind] = util_seeded(&faults->sequence);
    uint64_t random = util_seeded(&faults->sequence);

    draws[FAULT_ECN] = util_seeded(&(uint64_t){random});
    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++) {
        const struct fault_rule *rule = &entry->rule;

        if (!fault_is_of_packets(rule) || !is_for_qp(rule, packet.qp))
            continue;
        if (rule->kind == FAULT_DELAY)
            delay = UTIL_MAX(delay, rule->time);
        else
            hit[rule->kind] |= hits(entry, packet, draws[rule->kind]);
    }
    if (hit[FAULT_DROP])
        return (struct fault_verdict){.drop = true};
    return (struct fault_verdict){
        .duplicate = hit[FAULT_DUPLICATE],
        .reorder = hit[FAULT_REORDER],
        .corrupt = hit[FAULT_CORRUPT],
        .mark = hit[FAULT_ECN] && packet.kind != FAULT_CNP && packet.kind != FAULT_CM,
        .random = (uint32_t)random,
        .delay = delay,
    };
}

/* Calls */

/* libibverbs then takes the kernel's EIO for success, and frees its own memory. */
static bool may_destroy_after_removal(void)
{
    const char *value =
        getenv("RDMAV_ALLOW_DISASSOC_DESTROY") ?: getenv("MLX4_DEVICE_FATAL_CLEANUP");

    return value && strcmp(value, "0") != 0;
}

static int check_health(const struct fault_state *faults, enum fault_verb verb)
{
    const struct fault_verb_info *info = fault_verb_info(verb);

    if (faults->health == FAULT_FAILED && info->place == FAULT_IN_ADAPTER)
        return util_refuse(EIO, "%s: the device has had a fatal error", info->name);
    if (faults->health != FAULT_REMOVED || info->place == FAULT_IN_LIBRARY)
        return 0;
    if (info->place != FAULT_DESTROYS)
        return util_refuse(verb == FAULT_ibv_open_device ? ENODEV : EIO,
                           "%s: the device has been removed", info->name);
    return may_destroy_after_removal()
               ? 0
               : util_refuse(EIO,
                             "%s: the device has been removed, and its objects with it; with "
                             "RDMAV_ALLOW_DISASSOC_DESTROY=1 in the environment this succeeds",
                             info->name);
}

int fault_count_call(struct fault_state *faults, enum fault_verb verb, uint32_t qp)
{
    int error = check_health(faults, verb);

    for (struct fault_entry *entry = faults->entries; entry < end_of(faults); entry++) {
        const struct fault_rule *rule = &entry->rule;

        if (rule->kind != FAULT_FAIL || rule->verb != verb || !is_for_qp(rule, qp) ||
            ++entry->seen < rule->first || entry->seen > rule->last || error)
            continue;
        error = entry->seen > rule->first
                    ? -rule->error
                    : util_refuse(rule->error, "%s: call %" PRIu64 " fails%s, as --fault asks",
                                  fault_verb_info(verb)->name, entry->seen,
                                  rule->last > rule->first ? ", and so will every later one" : "");
    }
    return error;
}
