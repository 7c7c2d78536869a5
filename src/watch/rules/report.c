/* Writes findings into the journal, each once. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/util/hash.h"
#include "common/util/sys.h"
#include "common/util/text.h"
#include "watch/layer/journal.h"
#include "watch/layer/observer.h"
#include "watch/rules/frame.h"

enum {
    BUCKETS = 1024
};

/* There is one for a record in the area, which bounds their number. */
struct seen {
    struct seen *next;
    struct key {
        const char *format;
        uint64_t wording; /* or 0 */
        const struct rules_stack *stacks[FINDINGS_MAX_STACKS];
        uint32_t rule, severity;
    } key;
    _Atomic uint64_t *count;
};

/* With rules_frame_lock. */
static struct {
    struct findings_writer writer;
    uint32_t epoch;
    struct seen *buckets[BUCKETS];
    char text[FINDINGS_MAX_TEXT];
} out;

/* Each of these two returns its record's offset, or 0. */

static uint32_t write_module(struct rules_module *module, enum findings_priority priority)
{
    if (!module || module->record.epoch == out.epoch)
        return module ? module->record.offset : 0;
    size_t length = strlen(module->path) + 1;
    struct findings_module_record *record =
        findings_begin(&out.writer, priority, FINDINGS_MODULE, sizeof(*record) + length);

    if (!record)
        return 0;
    record->bias = module->bias;
    record->build_id_size = module->build_id_size;
    memcpy(record->build_id, module->build_id, sizeof(record->build_id));
    memcpy(record->path, module->path, length);
    module->record =
        (struct rules_record){findings_commit(&out.writer, &record->record), out.epoch};
    return module->record.offset;
}

static uint32_t write_stack(const struct rules_stack *stack, enum findings_priority priority)
{
    if (!stack || stack->record.epoch == out.epoch)
        return stack ? stack->record.offset : 0;
    for (uint32_t i = 0; i < stack->depth; i++)
        if (stack->frames[i].module && !write_module(stack->frames[i].module, priority))
            return 0;
    struct findings_stack_record *record =
        findings_begin(&out.writer, priority, FINDINGS_STACK,
                       sizeof(*record) + stack->depth * sizeof(record->frames[0]));

    if (!record)
        return 0;
    for (uint32_t i = 0; i < stack->depth; i++)
        record->frames[i] = (struct findings_frame_record){
            stack->frames[i].offset, write_module(stack->frames[i].module, priority)};
    ((struct rules_stack *)stack)->record =
        (struct rules_record){findings_commit(&out.writer, &record->record), out.epoch};
    return stack->record.offset;
}

static struct seen **bucket_of(const struct key *key)
{
    uint64_t hash = util_mix((uintptr_t)key->format, key->rule);

    for (size_t i = 0; i < FINDINGS_MAX_STACKS && key->stacks[i]; i++)
        hash = util_mix(hash, key->stacks[i]->hash);
    return &out.buckets[hash % BUCKETS];
}

static struct seen *find(const struct key *key)
{
    struct seen *seen = *bucket_of(key);

    while (seen && memcmp(&seen->key, key, sizeof(*key)) != 0)
        seen = seen->next;
    return seen;
}

static void publish(const struct findings_record *record, const struct key *key,
                    _Atomic uint64_t *count)
{
    struct seen **bucket = bucket_of(key), *seen = rules_allocate(sizeof(*seen));

    findings_commit(&out.writer, record);
    if (!seen)
        return;
    *seen = (struct seen){*bucket, *key, count};
    *bucket = seen;
}

/* The text is in out.text. */
static UTIL_COLD void write_finding(const struct key *key, const struct rules_site *sites)
{
    enum findings_priority priority =
        key->severity == RULE_ERROR ? FINDINGS_FOR_ERROR : FINDINGS_FOR_WARNING;
    size_t length = strlen(out.text) + 1, count = 0;
    struct findings_finding_record draft = {0};

    for (; sites && sites->what && count < FINDINGS_MAX_STACKS; sites++) {
        if (!sites->stack)
            continue;
        draft.stacks[count].stack = write_stack(sites->stack, priority);
        snprintf(draft.stacks[count++].what, FINDINGS_MAX_WHAT, "%s", sites->what);
    }
    struct findings_finding_record *record =
        findings_begin(&out.writer, priority, FINDINGS_FINDING, sizeof(*record) + length);

    if (!record) {
        out.writer.area->dropped[key->severity]++;
        return;
    }
    record->count = 1;
    record->rule = key->rule;
    record->severity = key->severity;
    memcpy(record->stacks, draft.stacks, sizeof(draft.stacks));
    memcpy(record->text, out.text, length);
    publish(&record->record, key, &record->count);
}

static struct key key_of(enum rule_id rule, enum rule_severity severity,
                         const struct rules_site *sites, const char *format)
{
    struct key key = {.format = format, .rule = rule, .severity = severity};
    size_t count = 0;

    for (const struct rules_site *site = sites; site && site->what; site++)
        if (site->stack && !site->incidental && count < FINDINGS_MAX_STACKS)
            key.stacks[count++] = site->stack;
    return key;
}

/* Counts a repeat. */
static bool is_to_be_written(const struct key *key)
{
    struct seen *seen = find(key);

    if (seen)
        ++*seen->count;
    return !seen && out.writer.area;
}

void rules_report(enum rule_id rule, enum rule_severity severity, const struct rules_site *sites,
                  const char *format, ...)
{
    struct key key = key_of(rule, severity, sites, format);
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_frame_lock);

    if (!is_to_be_written(&key))
        return;
    UTIL_FORMAT(out.text, format);
    write_finding(&key, sites);
}

void rules_report_by_text(enum rule_id rule, enum rule_severity severity,
                          const struct rules_site *sites, const char *format, ...)
{
    struct key key = key_of(rule, severity, sites, format);
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_frame_lock);

    UTIL_FORMAT(out.text, format);
    key.wording = rule_hash_wording(UTIL_HASH_START, out.text);
    if (is_to_be_written(&key))
        write_finding(&key, sites);
}

void rules_not_applied(enum rule_id rule, const char *format, ...)
{
    struct key key = {.format = format, .rule = rule, .severity = UINT32_MAX};
    UTIL_KEEP_ERRNO;
    WATCH_HOLD(&rules_frame_lock);

    if (find(&key))
        return;
    UTIL_FORMAT(out.text, format);
    size_t length = strlen(out.text) + 1;
    struct findings_not_applied_record *record = findings_begin(
        &out.writer, FINDINGS_FOR_ERROR, FINDINGS_NOT_APPLIED, sizeof(*record) + length);

    if (!record)
        return;
    record->rule = rule;
    memcpy(record->reason, out.text, length);
    publish(&record->record, &key, NULL);
}

static bool write_note(enum findings_priority priority, enum rule_id rule,
                       const struct rules_stack *stack, const void *bytes, size_t size)
{
    WATCH_HOLD(&rules_frame_lock);
    uint32_t offset = write_stack(stack, priority);
    struct findings_note_record *record =
        size > FINDINGS_MAX_NOTE
            ? NULL
            : findings_begin(&out.writer, priority, FINDINGS_NOTE, sizeof(*record) + size);

    if (!record)
        return false;
    record->rule = rule;
    record->stack = offset;
    record->size = (uint32_t)size;
    memcpy(record->bytes, bytes, size);
    findings_commit(&out.writer, &record->record);
    return true;
}

bool rules_note(enum rule_id rule, const struct rules_stack *stack, const void *bytes, size_t size)
{
    return write_note(FINDINGS_FOR_NOTE, rule, stack, bytes, size);
}

bool rules_closing_note(enum rule_id rule, const void *bytes, size_t size)
{
    return write_note(FINDINGS_FOR_ERROR, rule, NULL, bytes, size);
}

static void start(void)
{
    WATCH_HOLD(&rules_frame_lock);

    if (watch_journal.memory)
        out.writer = (struct findings_writer){(void *)watch_journal.memory->findings,
                                              sizeof(watch_journal.memory->findings)};
    out.epoch++;
}

/* The area and its counts are the parent's. */
static void after_fork(bool in_child)
{
    if (!in_child)
        return;
    rules_frame_lock = (struct watch_lock){0};
    out.writer.area = NULL;
    memset(out.buckets, 0, sizeof(out.buckets));
}

WATCH_OBSERVER(report_observer) = {.order = -2, .start = start, .after_fork = after_fork};
