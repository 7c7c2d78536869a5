/* Hosts that answer far more slowly than others do. */
#include "common/util/clock.h"
#include "inspect/analysis/internal.h"

enum {
    ANSWERS_MIN = 3,
};

/* So much slower than the pace that is `1 / part` of the way up from the fastest. */
struct rule {
    unsigned paces, part, factor;
    uint64_t least;
};

static const struct rule among_peers = {3, 2, 10, 100 * UTIL_US};
/* Where half of the peers are slow, so is their median. */
static const struct rule among_fast_peers = {2, 3, 100, UTIL_MS};
/* Where a host has too few peers, all paths are compared, though their distances differ. */
static const struct rule among_all = {3, 2, 100, 300 * UTIL_US};

/* How fast a path's destination answers, over all its QPs. */
struct pace {
    struct inspect_flow *flow; /* with the most answers */
    struct inspect_histogram latencies, sizes;
    uint64_t first_time, last_time;
    uint64_t latency, size; /* the medians */
    uint64_t all_answers;   /* that the requester had, from any peer */
};

static int compare_hosts(const struct in6_addr *a, const struct in6_addr *b)
{
    return memcmp(a, b, sizeof(*a));
}

static int by_latency(const void *left, const void *right)
{
    return INSPECT_ORDER(((const struct pace *)left)->latency,
                         ((const struct pace *)right)->latency);
}

static int by_source_and_latency(const void *left, const void *right)
{
    const struct pace *a = left, *b = right;

    return compare_hosts(&a->flow->path->source, &b->flow->path->source) ?: by_latency(a, b);
}

/* A larger message may take longer in proportion. */
static bool is_slower(const struct pace *pace, const struct pace *usual, const struct rule *rule)
{
    double larger = (double)UTIL_MAX(pace->size, usual->size) / (double)UTIL_MAX(usual->size, 1);

    return pace->latency >= usual->latency + rule->least &&
           (double)pace->latency >= rule->factor * UTIL_MAX(larger, 1) * (double)usual->latency;
}

static void note_straggler(struct inspect_analysis *analysis, const struct pace *pace,
                           const struct pace *usual)
{
    struct inspect_flow *flow = pace->flow;

    if (inspect_finding_on(flow->path->reverse, INSPECT_STRAGGLER))
        return;

    /* Requests that wait side by side lose no more time than passes. */
    double sum = (double)pace->latencies.total * (double)(pace->latency - usual->latency);
    uint64_t cost = (uint64_t)UTIL_MIN(sum, (double)(pace->last_time - pace->first_time));
    struct inspect_finding *finding =
        inspect_note(analysis, (struct inspect_note){.id = INSPECT_STRAGGLER,
                                                     .path = flow->path->reverse,
                                                     .flow = flow,
                                                     .frame = flow->peer->first_frame,
                                                     .earlier_frame = flow->first_frame,
                                                     .count = flow->latencies.total,
                                                     .amount = pace->latency,
                                                     .cost = cost / pace->latencies.total *
                                                             flow->latencies.total});

    finding->occurrences = pace->latencies.total;
    finding->cost = cost;
    finding->out_of = pace->all_answers;
    finding->value = (uint32_t)UTIL_MIN(usual->latency, UINT32_MAX);
}

/* The paces are in order of latency. */
static void compare_paces(struct inspect_analysis *analysis, const struct pace *paces, size_t count,
                          const struct rule *rule)
{
    size_t usual = (count - 1) / rule->part;

    for (size_t i = usual + 1; count >= rule->paces && i < count; i++)
        if (is_slower(&paces[i], &paces[usual], rule))
            note_straggler(analysis, &paces[i], &paces[usual]);
}

static void add_flow(struct pace *pace, struct inspect_flow *flow)
{
    pace->first_time = pace->flow ? UTIL_MIN(pace->first_time, flow->first_time) : flow->first_time;
    pace->last_time = UTIL_MAX(pace->last_time, UTIL_MAX(flow->last_time, flow->peer->last_time));
    if (!pace->flow || flow->latencies.total > pace->flow->latencies.total)
        pace->flow = flow;
    inspect_histogram_merge(&pace->latencies, &flow->latencies);
    inspect_histogram_merge(&pace->sizes, &flow->sizes);
}

/* Returns how many paths have enough answers. A host's answers to itself cross no network. */
static size_t find_paces(const struct inspect_analysis *analysis, struct pace *paces)
{
    struct util_table by_path = {0};
    size_t count = 0, kept = 0;

    for (size_t i = 0; i < analysis->flows.count; i++) {
        struct inspect_flow *flow = analysis->flows.items[i];

        if (!flow->latencies.total || !flow->peer || !flow->sizes.total ||
            flow->path == flow->path->reverse)
            continue;

        struct pace *pace = util_table_get(&by_path, flow->path->key);

        if (!pace)
            util_put(&by_path, flow->path->key, pace = &paces[count++]);
        add_flow(pace, flow);
    }
    util_table_clear(&by_path);
    for (struct pace *pace = paces; pace < paces + count; pace++) {
        pace->latency = inspect_histogram_percentile(&pace->latencies, 50);
        pace->size = inspect_histogram_percentile(&pace->sizes, 50);
        free(pace->latencies.buckets);
        free(pace->sizes.buckets);
        if (pace->latencies.total >= ANSWERS_MIN)
            paces[kept++] = *pace;
    }
    return kept;
}

void inspect_find_stragglers(struct inspect_analysis *analysis)
{
    struct pace *paces = util_allocate(analysis->paths.count * sizeof(*paces));
    size_t count = find_paces(analysis, paces), few = 0;

    qsort(paces, count, sizeof(*paces), by_source_and_latency);
    for (size_t start = 0, end = 0; start < count; start = end) {
        uint64_t answers = 0;

        while (end < count &&
               !compare_hosts(&paces[end].flow->path->source, &paces[start].flow->path->source))
            answers += paces[end++].latencies.total;
        for (size_t i = start; i < end; i++)
            paces[i].all_answers = answers;
        compare_paces(analysis, paces + start, end - start, &among_peers);
        compare_paces(analysis, paces + start, end - start, &among_fast_peers);
        for (size_t i = start; end - start < among_peers.paces && i < end; i++)
            paces[few++] = paces[i];
    }
    qsort(paces, few, sizeof(*paces), by_latency);
    if (few)
        compare_paces(analysis, paces, few, &among_all);
    free(paces);
}
