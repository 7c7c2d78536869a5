/*
 * Which files are pieces of one capture: those that neither overlap in time nor hold the same
 * packets. Time alone cannot tell, since two taps' clocks may be hours apart.
 */
#include "common/util/clock.h"
#include "inspect/taps/survey.h"

/* A capture's queues can put a few frames out of order across the end of a file. */
#define OVERLAP_MAX UTIL_MS
#define RESEND_TIME_MAX (30 * UTIL_SECOND)

struct candidate {
    unsigned earlier, later;
    size_t likeness; /* of the names */
    uint64_t gap;
};

static bool follows(const struct inspect_file *earlier, const struct inspect_file *later)
{
    uint64_t shorter =
        UTIL_MIN(earlier->last_time - earlier->first_time, later->last_time - later->first_time);

    return earlier->last_time <= later->first_time + UTIL_MIN(shorter / 100, OVERLAP_MAX);
}

/* Pieces of one capture share a few packets too: those that were sent again across the break. */
static bool show_same_traffic(struct inspect_samples a, struct inspect_samples b,
                              struct inspect_shared *shared)
{
    size_t count = inspect_find_shared(a, b, true, shared), fewer = UTIL_MIN(a.count, b.count);
    bool both_ways = false;

    if (!count)
        return false;
    for (size_t i = 1; i < count; i++)
        both_ways |= (shared[i].hosts ^ shared[0].hosts) == 1;

    uint64_t apart = (uint64_t)llabs(shared[count / 2].ahead);

    if (both_ways)
        return 4 * count >= fewer || apart > UTIL_SECOND;
    return count > 1 && (2 * count > fewer || (apart > RESEND_TIME_MAX && 100 * count > fewer));
}

/* How many characters two names have in common at their starts and ends. */
static size_t likeness(const char *a, const char *b)
{
    size_t a_length = strlen(a), b_length = strlen(b), most = UTIL_MIN(a_length, b_length);
    size_t start = 0, end = 0;

    while (start < most && a[start] == b[start])
        start++;
    while (start + end < most && a[a_length - 1 - end] == b[b_length - 1 - end])
        end++;
    /* Of host1.pcap0, host1.pcap1 is the next piece rather than host2.pcap0. */
    return 2 * start + end;
}

static int likeliest_first(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return INSPECT_ORDER(b->likeness, a->likeness) ?: INSPECT_ORDER(a->gap, b->gap);
}

/* `apart` has a row for each capture, and says which others it cannot be part of. */
static void join(struct inspect_taps *taps, bool *apart, unsigned a, unsigned b)
{
    size_t count = taps->file_count;
    unsigned kept = taps->files[a].first_time <= taps->files[b].first_time ? a : b;
    unsigned gone = a + b - kept;

    for (size_t i = 0; i < count; i++) {
        apart[kept * count + i] |= apart[gone * count + i];
        apart[i * count + kept] |= apart[i * count + gone];
        if (taps->captures[i] == gone)
            taps->captures[i] = kept;
    }
}

void inspect_find_rotations(struct inspect_taps *taps, const struct inspect_samples *samples)
{
    const struct inspect_file *files = taps->files;
    size_t count = taps->file_count, found = 0, most = 0;
    struct candidate *candidates = util_allocate(count * count / 2 * sizeof(*candidates));
    bool *apart = util_allocate(count * count);

    for (unsigned i = 0; i < count; i++) {
        taps->captures[i] = i;
        most = UTIL_MAX(most, samples[i].count);
    }

    struct inspect_shared *shared = util_resize(NULL, most, sizeof(*shared));

    for (unsigned i = 0; i < count; i++) {
        for (unsigned k = 0; k < i; k++) {
            unsigned a = files[i].first_time < files[k].first_time ? i : k, b = i + k - a;

            if (!files[a].frames || files[a].link != files[b].link ||
                !follows(&files[a], &files[b]) || show_same_traffic(samples[a], samples[b], shared))
                apart[a * count + b] = apart[b * count + a] = true;
            else
                candidates[found++] = (struct candidate){
                    a, b, likeness(files[a].path, files[b].path),
                    files[b].first_time - UTIL_MIN(files[a].last_time, files[b].first_time)};
        }
    }
    qsort(candidates, found, sizeof(*candidates), likeliest_first);
    for (size_t i = 0; i < found; i++) {
        unsigned a = taps->captures[candidates[i].earlier], b = taps->captures[candidates[i].later];

        if (a != b && !apart[a * count + b])
            join(taps, apart, a, b);
    }
    free(shared);
    free(apart);
    free(candidates);
}
