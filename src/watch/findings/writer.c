#include "watch/findings/writer.h"

void *findings_begin(struct findings_writer *writer, enum findings_priority priority,
                     enum findings_kind kind, size_t size)
{
    if (!writer->area)
        return NULL;
    size_t start = sizeof(*writer->area) + writer->area->used;
    size_t limit = writer->size - writer->size / 4 * priority;

    size = util_align(size, 8);
    if (start + size > limit)
        return NULL;
    struct findings_record *record = (void *)((char *)writer->area + start);
    *record = (struct findings_record){kind, (uint32_t)size};
    return record;
}

uint32_t findings_commit(struct findings_writer *writer, const struct findings_record *record)
{
    writer->area->used += record->size;
    return (uint32_t)((const char *)record - (const char *)writer->area);
}
