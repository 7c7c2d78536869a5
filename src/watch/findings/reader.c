#include "watch/findings/reader.h"

#include <string.h>

static size_t end_of(const struct findings_reader *reader)
{
    const struct findings_header *header = reader->area;

    if (reader->size < sizeof(*header))
        return 0;
    uint64_t used = header->used;
    return sizeof(*header) + UTIL_MIN(used, reader->size - sizeof(*header));
}

static const char *at(const struct findings_reader *reader, size_t offset)
{
    return (const char *)reader->area + offset;
}

/* Copies the first `size` bytes of a record. Returns its whole size, or 0 if it has not that many.
 */
static size_t copy_record(const struct findings_reader *reader, uint64_t id, void *copy,
                          size_t size)
{
    const struct findings_record *record = copy;
    size_t end = end_of(reader);

    if (id < sizeof(struct findings_header) || id % 8 || id > end || size > end - id)
        return 0;
    memcpy(copy, at(reader, id), size);
    return record->size >= size && record->size <= end - id && record->size % 8 == 0 ? record->size
                                                                                     : 0;
}

static void copy_text(char *to, size_t size, const char *from, size_t available)
{
    size_t length = strnlen(from, UTIL_MIN(available, size - 1));

    memcpy(to, from, length);
    to[length] = '\0';
}

static void read_stack(const struct findings_reader *reader, uint32_t id,
                       struct findings_stack *stack)
{
    struct findings_record record;
    struct findings_frame_record frame;
    size_t size = copy_record(reader, id, &record, sizeof(record));

    stack->depth = 0;
    if (!size || record.kind != FINDINGS_STACK)
        return;
    for (size_t next = sizeof(record);
         next + sizeof(frame) <= size && stack->depth < FINDINGS_MAX_FRAMES;
         next += sizeof(frame)) {
        memcpy(&frame, at(reader, id + next), sizeof(frame));
        stack->frames[stack->depth++] =
            (struct findings_frame){frame.offset, (uint32_t)frame.module};
    }
}

static bool read_finding(const struct findings_reader *reader, struct findings_entry *entry)
{
    const size_t text = offsetof(struct findings_finding_record, text);
    struct findings_finding_record finding;
    size_t size = copy_record(reader, entry->id, &finding, text);

    if (!size || finding.severity > RULE_WARNING)
        return false;
    entry->rule = finding.rule;
    entry->severity = finding.severity;
    copy_text(entry->text, sizeof(entry->text), at(reader, entry->id + text), size - text);
    for (size_t i = 0; i < FINDINGS_MAX_STACKS && finding.stacks[i].what[0]; i++) {
        struct findings_stack *stack = &entry->stacks[entry->stack_count++];

        copy_text(stack->what, sizeof(stack->what), finding.stacks[i].what, FINDINGS_MAX_WHAT);
        read_stack(reader, finding.stacks[i].stack, stack);
    }
    return true;
}

static bool read_not_applied(const struct findings_reader *reader, struct findings_entry *entry)
{
    const size_t text = offsetof(struct findings_not_applied_record, reason);
    struct findings_not_applied_record record;
    size_t size = copy_record(reader, entry->id, &record, text);

    if (!size)
        return false;
    entry->rule = record.rule;
    copy_text(entry->text, sizeof(entry->text), at(reader, entry->id + text), size - text);
    return true;
}

static bool read_note(const struct findings_reader *reader, struct findings_entry *entry)
{
    struct findings_note_record note;
    size_t size = copy_record(reader, entry->id, &note, sizeof(note));

    if (!size || note.size > size - sizeof(note) || note.size > sizeof(entry->note))
        return false;
    entry->rule = note.rule;
    entry->note_size = note.size;
    memcpy(entry->note, at(reader, entry->id + sizeof(note)), note.size);
    read_stack(reader, note.stack, &entry->stacks[entry->stack_count++]);
    return true;
}

bool findings_next(struct findings_reader *reader, struct findings_entry *entry)
{
    static bool (*const readers[])(const struct findings_reader *, struct findings_entry *) = {
        [FINDINGS_FINDING] = read_finding,
        [FINDINGS_NOT_APPLIED] = read_not_applied,
        [FINDINGS_NOTE] = read_note,
    };

    while (!reader->damaged && sizeof(struct findings_header) + reader->position < end_of(reader)) {
        size_t id = sizeof(struct findings_header) + reader->position;
        struct findings_record record;
        size_t size = copy_record(reader, id, &record, sizeof(record));

        reader->position += size;
        reader->damaged = !size || !record.kind || record.kind >= UTIL_COUNT(readers);
        if (reader->damaged || !readers[record.kind])
            continue;
        *entry = (struct findings_entry){.kind = record.kind, .id = (uint32_t)id};
        if (readers[record.kind](reader, entry) && (unsigned)entry->rule < RULE_COUNT)
            return true;
        reader->damaged = true;
    }
    return false;
}

uint64_t findings_count(const struct findings_reader *reader, uint32_t id)
{
    struct findings_record record;

    if (copy_record(reader, id, &record, sizeof(record)) < sizeof(struct findings_finding_record))
        return 0;
    return ((const struct findings_finding_record *)at(reader, id))->count;
}

bool findings_module(const struct findings_reader *reader, uint32_t id,
                     struct findings_module *module)
{
    const size_t path = offsetof(struct findings_module_record, path);
    struct findings_module_record record;
    size_t size = copy_record(reader, id, &record, path);

    if (!size || record.record.kind != FINDINGS_MODULE ||
        record.build_id_size > FINDINGS_MAX_BUILD_ID)
        return false;
    module->bias = record.bias;
    module->build_id_size = record.build_id_size;
    memcpy(module->build_id, record.build_id, sizeof(module->build_id));
    copy_text(module->path, sizeof(module->path), at(reader, id + path), size - path);
    return true;
}

uint64_t findings_dropped(const struct findings_reader *reader, enum rule_severity severity)
{
    const struct findings_header *header = reader->area;

    return end_of(reader) ? header->dropped[severity] : 0;
}
