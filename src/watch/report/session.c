#include "watch/report/session.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "common/util/log.h"
#include "common/util/memory.h"
#include "common/util/text.h"
#include "watch/findings/suspicion.h"
#include "watch/report/print.h"
#include "watch/report/symbols.h"

enum {
    MOST_GAPS = 64,
    /* An escaped byte takes four. */
    TEXT_SIZE = 4 * FINDINGS_MAX_TEXT,
};

/* A finding of one process. Several records make one if their addresses are of the same lines. */
struct occurrence {
    struct report_kind *kind;
    struct report_json_line line;
    uint64_t own_count, count; /* that the command itself has found; and all, while it adds up */
};

struct process {
    struct findings_reader reader;
    struct util_table occurrences; /* by their kind's key */
    struct util_table records;     /* the same, by the ids of their records */
    struct util_table suspicions;  /* struct findings_entry, by their numbers */
};

static bool is_in_libc(const struct findings_reader *reader, const struct findings_frame *frame)
{
    struct findings_module module;

    return findings_module(reader, frame->module, &module) &&
           !strncmp(basename(module.path), "libc.so", strlen("libc.so"));
}

/*
 * Without libc's frames before main or a thread's function, and _start before those. They are cut
 * unresolved, since to read libc's debugging information takes longer than all the rest.
 */
static uint32_t own_depth(const struct findings_reader *reader, const struct findings_stack *raw)
{
    uint32_t depth = raw->depth;

    if (depth > 1 && depth < FINDINGS_MAX_FRAMES && is_in_libc(reader, &raw->frames[depth - 2]))
        depth--;
    while (depth > 1 && is_in_libc(reader, &raw->frames[depth - 1]))
        depth--;
    return depth;
}

static void resolve(struct report_session *session, const struct collector_process *owner,
                    const struct findings_stack *raw, struct report_stack *stack)
{
    const struct process *process = owner->own;
    const struct findings_frame *end = raw->frames + own_depth(&process->reader, raw);
    struct findings_module found;

    util_text_printable(stack->what, sizeof(stack->what), raw->what, strlen(raw->what));
    for (const struct findings_frame *at = raw->frames; at < end; at++) {
        bool known = findings_module(&process->reader, at->module, &found);
        struct report_module module = {found.path, found.build_id, known ? found.build_id_size : 0,
                                       owner->local_pid};

        report_symbols_resolve(session->symbols, known ? &module : NULL, at->offset, stack);
    }
    report_stack_trim(stack);
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return text ? util_hash(hash, text, strlen(text) + 1) : hash;
}

static uint64_t key_of(const struct report_finding *finding)
{
    uint64_t hash = util_mix(hash_text(UTIL_HASH_START, finding->rule->name), finding->severity);

    hash = rule_hash_wording(hash, finding->text);
    for (unsigned i = 0; i < finding->stack_count; i++) {
        const struct report_stack *stack = &finding->stacks[i];

        for (const struct report_frame *at = stack->frames; at < stack->frames + stack->count; at++)
            hash = at->line ? util_mix(hash_text(hash, at->file), (uint64_t)at->line)
                            : util_mix(hash_text(hash, at->library), at->offset);
        hash = hash_text(hash, stack->what);
    }
    return hash;
}

/* In one piece, so that other processes' output does not get between. */
static void print(const struct report_session *session, const struct report_finding *finding)
{
    char *text;
    size_t length;
    FILE *out = util_need(open_memstream(&text, &length));

    report_print_finding(out, finding);
    fclose(out);
    util_write_all(session->out, text, length);
    free(text);
}

static struct occurrence *file_finding(struct report_session *session, struct process *process,
                                       const struct report_finding *finding)
{
    uint64_t key = key_of(finding);
    struct occurrence *occurrence = util_table_get(&process->occurrences, key);
    struct report_kind *kind = util_table_get(&session->kinds, key);

    if (occurrence)
        return occurrence;
    if (!kind) {
        kind = util_allocate(sizeof(*kind));
        kind->rule = (enum rule_id)(finding->rule - rule_table);
        kind->severity = finding->severity;
        kind->suppression = report_suppressions_match(&session->suppressions, finding);
        util_put(&session->kinds, key, kind);
    }
    occurrence = util_allocate(sizeof(*occurrence));
    occurrence->kind = kind;
    util_put(&process->occurrences, key, occurrence);
    if (kind->suppression)
        return occurrence;
    /* Whoever has seen the report finds it in the file too. */
    report_json_add(&session->json, &occurrence->line, finding);
    if (kind->severity == RULE_ERROR && rule_is_about_hanging(kind->rule))
        session->collector->hung = true;
    if (!kind->processes++)
        print(session, finding);
    return occurrence;
}

static struct occurrence *add(struct report_session *session, const struct findings_entry *entry,
                              struct collector_process *const owners[])
{
    struct report_finding *finding = util_allocate(sizeof(*finding));
    char text[TEXT_SIZE], program[4 * sizeof(owners[0]->command)];

    finding->rule = &rule_table[entry->rule];
    finding->severity = entry->severity;
    finding->text = util_text_printable(text, sizeof(text), entry->text, strlen(entry->text));
    finding->pid = (int)owners[0]->pid;
    finding->program = util_text_printable(program, sizeof(program), owners[0]->command,
                                           strlen(owners[0]->command));
    for (unsigned i = 0; i < entry->stack_count; i++)
        if (entry->stacks[i].depth)
            resolve(session, owners[i], &entry->stacks[i],
                    &finding->stacks[finding->stack_count++]);
    struct occurrence *occurrence = file_finding(session, owners[0]->own, finding);

    free(finding);
    return occurrence;
}

void report_session_add(struct report_session *session, const struct findings_entry *entry,
                        struct collector_process *const owners[])
{
    add(session, entry, owners)->own_count++;
}

void report_session_gap(struct report_session *session, enum rule_id rule, const char *reason)
{
    struct report_gap **link = &session->gaps;
    char text[TEXT_SIZE];
    unsigned count = 0;

    util_text_printable(text, sizeof(text), reason, strlen(reason));
    for (; *link && strcmp((*link)->reason, text) != 0; count++)
        link = &(*link)->next;
    if (!*link && count == MOST_GAPS)
        return;
    if (!*link) {
        *link = util_allocate(sizeof(**link) + strlen(text) + 1);
        stpcpy((*link)->reason, text);
    }
    (*link)->rules |= 1U << rule;
}

static void take_suspicion(struct process *process, struct findings_entry *entry)
{
    struct findings_suspicion note = {0};

    memcpy(&note, entry->note, UTIL_MIN(entry->note_size, sizeof(note)));
    free(util_table_remove(&process->suspicions, note.number));
    if (!note.text[0])
        return;
    entry->severity = RULE_ERROR;
    snprintf(entry->text, sizeof(entry->text), "%.*s; it was still so when the process ended",
             (int)sizeof(note.text), note.text);
    snprintf(entry->stacks[0].what, sizeof(entry->stacks[0].what), "waiting");
    util_need(util_table_put_copy(&process->suspicions, note.number, entry, sizeof(*entry)));
}

static void take_note(struct report_session *session, struct collector_process *owner,
                      struct findings_entry *entry)
{
    if (rule_is_about_hanging(entry->rule))
        take_suspicion(owner->own, entry);
    else if (entry->rule == RULE_READ_DEPTH || entry->rule == RULE_PATH_MISMATCH)
        report_connections_note(session, owner, entry);
}

static void read_entries(struct report_session *session, struct collector_process *owner)
{
    struct collector_process *const owners[FINDINGS_MAX_STACKS] = {owner, owner, owner, owner};
    struct process *process = owner->own;
    struct findings_entry entry;

    while (findings_next(&process->reader, &entry)) {
        if (entry.kind == FINDINGS_FINDING)
            util_put(&process->records, entry.id, add(session, &entry, owners));
        else if (entry.kind == FINDINGS_NOT_APPLIED)
            report_session_gap(session, entry.rule, entry.text);
        else
            take_note(session, owner, &entry);
    }
}

/* The other end of a connection may be in any process. */
static void compare_ends(struct report_session *session)
{
    uint64_t now = util_now();

    util_table_for_each (slot, &session->running)
        read_entries(session, slot->value);
    report_connections_judge(session, now);
}

static void recount(struct report_session *session, const struct process *process)
{
    util_table_for_each (slot, &process->occurrences)
        ((struct occurrence *)slot->value)->count = ((struct occurrence *)slot->value)->own_count;
    util_table_for_each (slot, &process->records)
        ((struct occurrence *)slot->value)->count +=
            findings_count(&process->reader, (uint32_t)slot->key);
    util_table_for_each (slot, &process->occurrences) {
        struct occurrence *occurrence = slot->value;

        report_json_recount(&session->json, &occurrence->line, occurrence->count);
    }
}

static void began(void *context, struct collector_process *owner)
{
    struct report_session *session = context;
    struct process *process = owner->own = util_allocate(sizeof(*process));

    process->reader.area = owner->reader.memory->findings;
    process->reader.size = sizeof(owner->reader.memory->findings);
    util_put(&session->running, owner->number, owner);
}

static void tick(void *context, struct collector_process *owner)
{
    struct report_session *session = context;

    read_entries(session, owner);
    if (session->connections.count)
        compare_ends(session);
    recount(session, owner->own);
}

static void note_qp(void *context, struct collector_process *owner UTIL_UNUSED,
                    const struct journal_statistics *qp)
{
    struct report_session *session = context;
    char name[64], listed[sizeof(name) + 4], all[sizeof(session->devices) + 4];
    size_t used = strlen(session->devices);

    session->qps++;
    util_text_printable(name, sizeof(name), qp->info.device, strlen(qp->info.device));
    snprintf(listed, sizeof(listed), " %s,", name);
    snprintf(all, sizeof(all), " %s,", session->devices);
    if (!strstr(all, listed) && used + strlen(listed) < sizeof(session->devices))
        stpcpy(stpcpy(session->devices + used, used ? ", " : ""), name);
}

static void ended(void *context, struct collector_process *owner)
{
    struct report_session *session = context;
    struct process *process = owner->own;

    compare_ends(session);
    report_connections_forget(session, owner);
    util_table_remove(&session->running, owner->number);
    util_table_for_each (slot, &process->suspicions)
        if (!owner->running)
            report_session_add(session, slot->value, &owner);
    recount(session, process);
    util_table_for_each (slot, &process->occurrences) {
        struct occurrence *occurrence = slot->value;

        occurrence->kind->count += occurrence->count;
        if (occurrence->kind->suppression)
            occurrence->kind->suppression->used += occurrence->count;
        report_json_finish(&session->json, &occurrence->line);
    }
    session->dropped[RULE_ERROR] += findings_dropped(&process->reader, RULE_ERROR);
    session->dropped[RULE_WARNING] += findings_dropped(&process->reader, RULE_WARNING);
    session->damaged += process->reader.damaged;
    session->bypassed += journal_total(&owner->reader, JOURNAL_VENDOR_CALLS) > 0;
    session->overwhelmed += journal_total(&owner->reader, JOURNAL_UNFOLLOWED) > 0;
    util_table_free_all(&process->occurrences);
    util_table_free_all(&process->suspicions);
    util_table_clear(&process->records);
    free(process);
}

void report_session_attach(struct report_session *session, struct collector *collector)
{
    session->symbols = report_symbols_new();
    session->collector = collector;
    collector->context = session;
    collector->began = began;
    collector->qp = note_qp;
    collector->tick = tick;
    collector->ended = ended;
}

void report_session_free(struct report_session *session)
{
    while (session->gaps) {
        struct report_gap *gap = session->gaps;

        session->gaps = gap->next;
        free(gap);
    }
    util_table_free_all(&session->kinds);
    util_table_clear(&session->running);
    report_connections_free(&session->connections);
    report_symbols_free(session->symbols);
    report_suppressions_free(&session->suppressions);
}
