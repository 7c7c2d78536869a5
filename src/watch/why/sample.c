#include <stdlib.h>

#include "watch/why/internal.h"

void why_sample_free(struct why_sample *sample)
{
    for (int kind = 0; kind < SNAPSHOT_KINDS; kind++)
        free(sample->blocks[kind]);
    *sample = (struct why_sample){0};
}

bool why_sample_take(struct why_sample *sample, const struct snapshot_view *view, uint64_t now)
{
    size_t room[SNAPSHOT_KINDS] = {0};
    struct snapshot_block block = {0};
    int step = 0;

    why_sample_free(sample);
    sample->time = now;
    while (view->memory && (step = snapshot_next(view, &block)) > 0) {
        size_t size = snapshot_size_of(block.kind), *count = &sample->counts[block.kind];
        void **blocks = &sample->blocks[block.kind];

        if (block.kind == SNAPSHOT_FREE)
            continue;
        if (*count == room[block.kind]) {
            room[block.kind] = 2 * *count + 1;
            *blocks = util_resize(*blocks, room[block.kind], size);
        }
        *count += snapshot_read(view, block.id, block.kind, (char *)*blocks + *count * size);
    }
    return step == 0;
}

static int compare_ids(const void *id, const void *block)
{
    uint32_t a = *(const uint32_t *)id, b = ((const struct snapshot_block *)block)->id;

    return (a > b) - (a < b);
}

const void *why_sample_find(const struct why_sample *sample, enum snapshot_kind kind, uint32_t id)
{
    return sample->counts[kind] ? bsearch(&id, sample->blocks[kind], sample->counts[kind],
                                          snapshot_size_of(kind), compare_ids)
                                : NULL;
}

bool why_samples_equal(const struct why_sample *a, const struct why_sample *b)
{
    for (int kind = 0; kind < SNAPSHOT_KINDS; kind++)
        if (a->counts[kind] != b->counts[kind] ||
            (a->counts[kind] && memcmp(a->blocks[kind], b->blocks[kind],
                                       a->counts[kind] * snapshot_size_of(kind)) != 0))
            return false;
    return true;
}
