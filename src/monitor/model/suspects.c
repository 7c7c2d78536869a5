/* From findings to suspects. What most ports of the cluster or of a rail share is said once. */
#include <stdlib.h>
#include <string.h>

#include "monitor/model/judge.h"

#define LEAST_SHARED 3 /* ports */
#define MOST 0.75      /* of the peers */
#define STANDS_OUT 5   /* times the median of those that share a fault */
#define FULL_PACKET 4200
#define BUSY_PACKETS 100
#define GROWTH 256
#define MEDIAN_ONE " ports; the median one: "

uint64_t monitor_rail_key(const struct monitor_port *port)
{
    return monitor_key_text((uint64_t)port->source << 32 | port->number, port->device);
}

double monitor_packet_rate(const struct monitor_row *row)
{
    return fmax(fmax(row->rate[MONITOR_tx_packets], row->rate[MONITOR_rx_packets]),
                fmax(row->rate[MONITOR_tx_bytes], row->rate[MONITOR_rx_bytes]) / FULL_PACKET);
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;

    return (a > b) - (a < b);
}

double monitor_median(double *values, size_t count)
{
    if (!count)
        return 0;
    qsort(values, count, sizeof(*values), compare_doubles);
    return values[(count - 1) / 2];
}

void monitor_report(struct monitor_judge *judge, struct monitor_port *port,
                    enum monitor_fault fault, double score, double size, char *text)
{
    if (judge->finding_count % GROWTH == 0)
        judge->findings =
            util_resize(judge->findings, judge->finding_count + GROWTH, sizeof(*judge->findings));
    judge->findings[judge->finding_count++] =
        (struct monitor_finding){port, fault, score, size, text};
}

/* Shared findings of as many ports say that number once. */
static char *join(const char *first, const char *second)
{
    const char *lead = strstr(second, MEDIAN_ONE);
    size_t length = lead ? (size_t)(lead - second) + strlen(MEDIAN_ONE) : 0;
    bool alone = !strstr(first + strnlen(first, length), MEDIAN_ONE);

    return monitor_format("%s; %s", first,
                          second + (alone && !strncmp(first, second, length) ? length : 0));
}

/* Adds a finding to the suspect of that key, the worst first. Takes over `text`. */
static struct monitor_suspect *charge(struct monitor_snapshot *snapshot, uint64_t key,
                                      struct monitor_host *host, double score, char *text)
{
    struct monitor_suspect *suspect =
        monitor_row_get(&snapshot->suspects, key, host, sizeof(*suspect));
    char *earlier = suspect->reason;
    bool worst = score > suspect->score;

    suspect->reason = text;
    if (earlier) {
        suspect->reason = worst ? join(text, earlier) : join(earlier, text);
        free(earlier);
        free(text);
    }
    suspect->score = fmax(suspect->score, score);
    suspect->ports = UTIL_MAX(suspect->ports, 1);
    return suspect;
}

void monitor_report_missing_port(struct monitor_judge *judge, struct monitor_host *host,
                                 const struct monitor_port *peer, double score, char *text)
{
    charge(judge->snapshot, monitor_key_number(host->row.key, monitor_rail_key(peer)), host, score,
           text)
        ->port = peer;
}

static uint64_t group_key(const struct monitor_port *port, enum monitor_extent extent)
{
    return extent == MONITOR_RAIL ? monitor_rail_key(port) : port->source;
}

/* Open findings of one fault and group stand together, the smallest first. */
static int compare_findings(const void *left, const void *right, void *extent)
{
    const struct monitor_finding *a = left, *b = right;
    uint64_t keys[] = {group_key(a->port, *(enum monitor_extent *)extent),
                       group_key(b->port, *(enum monitor_extent *)extent)};

    if (!a->text != !b->text)
        return !a->text - !b->text;
    if (a->fault != b->fault)
        return (int)a->fault - (int)b->fault;
    return keys[0] != keys[1] ? (keys[0] < keys[1] ? -1 : 1) : compare_doubles(&a->size, &b->size);
}

/* How many ports of each group could show a fault. */
struct census {
    struct util_table all, busy;
    struct util_table outlined, erring; /* the busy ones known in outline, and those with errors */
};

static void count_in(struct util_table *table, uint64_t key)
{
    util_put(table, key, (void *)((uintptr_t)util_table_get(table, key) + 1));
}

static void take_census(const struct monitor_judge *judge, enum monitor_extent extent,
                        struct census *census)
{
    for (size_t i = 0; i < judge->port_count; i++) {
        const struct monitor_port *port = judge->ports[i];

        count_in(&census->all, group_key(port, extent));
        if (port->fact[MONITOR_UP] == 0 || monitor_packet_rate(&port->row) < BUSY_PACKETS)
            continue;
        count_in(&census->busy, group_key(port, extent));
        if (port->outlined)
            count_in(&census->outlined, group_key(port, extent));
    }
    for (size_t i = 0; i < judge->finding_count; i++)
        if (judge->findings[i].fault == MONITOR_FAULT_ERRORS)
            count_in(&census->erring, group_key(judge->findings[i].port, extent));
}

static size_t count_of(const struct util_table *table, uint64_t key)
{
    return (uintptr_t)util_table_get(table, key);
}

static size_t count_peers(const struct census *census, uint64_t key, enum monitor_fault fault,
                          size_t reported)
{
    size_t busy = count_of(&census->busy, key), outlined = count_of(&census->outlined, key);

    if (fault >= MONITOR_FAULT_DOWN)
        return count_of(&census->all, key);
    /* Where most outlined ports have errors too, the others are a fair sample of them. */
    if (fault != MONITOR_FAULT_ERRORS && reported <= busy - outlined &&
        (double)count_of(&census->erring, key) >= MOST * (double)outlined)
        return busy - outlined;
    return fault == MONITOR_FAULT_ERRORS ? outlined : busy;
}

/* Makes one suspect of a group's findings, and leaves open those that stand out even so. */
static void merge(struct monitor_judge *judge, struct monitor_finding *group, size_t count,
                  size_t peers, enum monitor_extent extent)
{
    const struct monitor_finding typical = group[(count - 1) / 2];
    struct monitor_host *host = typical.port->row.host;
    char *text =
        monitor_format("%zu of %zu" MEDIAN_ONE "%s", count, UTIL_MAX(peers, count), typical.text);
    bool shown = false;
    double sum = 0;

    for (size_t i = 0; i < count; i++) {
        sum += group[i].size;
        shown |= !group[i].port->row.host->hidden;
        host = group[i].port->row.host == host ? host : NULL;
    }
    for (struct monitor_finding *finding = group; finding < group + count; finding++) {
        /* Among a few, a port whose link spoils everybody's traffic has half of all events. */
        if (finding->size > STANDS_OUT * typical.size ||
            (finding->size > 1.5 * typical.size && finding->size > 0.4 * sum))
            continue;
        free(finding->text);
        finding->text = NULL;
    }
    if (!shown) {
        free(text);
        return;
    }
    uint64_t key = monitor_key_number(group_key(typical.port, extent), host ? host->row.key : 0);
    struct monitor_suspect *suspect = charge(judge->snapshot, key, host, typical.score, text);

    suspect->extent = extent;
    suspect->port = typical.port;
    suspect->ports = UTIL_MAX(suspect->ports, (unsigned)count);
}

static void share(struct monitor_judge *judge, enum monitor_extent extent)
{
    struct monitor_finding *end = judge->findings + judge->finding_count, *next;
    struct census census = {0};

    take_census(judge, extent, &census);
    qsort_r(judge->findings, judge->finding_count, sizeof(*end), compare_findings, &extent);
    for (struct monitor_finding *first = judge->findings; first < end && first->text;
         first = next) {
        uint64_t key = group_key(first->port, extent);

        for (next = first; next < end && next->text && next->fault == first->fault &&
                           group_key(next->port, extent) == key;)
            next++;
        size_t count = next - first, peers = count_peers(&census, key, first->fault, count);
        if (first->fault != MONITOR_FAULT_SINGLE && count >= LEAST_SHARED &&
            (double)count >= MOST * (double)peers)
            merge(judge, first, count, peers, extent);
    }
    util_table_clear(&census.all);
    util_table_clear(&census.busy);
    util_table_clear(&census.outlined);
    util_table_clear(&census.erring);
}

static int compare_by_score(const void *left, const void *right)
{
    const struct monitor_finding *a = left, *b = right;

    return a->score != b->score ? compare_doubles(&b->score, &a->score)
                                : (int)a->fault - (int)b->fault;
}

static int compare_by_host(const void *left, const void *right)
{
    const struct monitor_port *a = *(void *const *)left, *b = *(void *const *)right;
    uint64_t first = a->row.host->row.key, second = b->row.host->row.key;

    return (first > second) - (first < second);
}

void monitor_suspects_find(struct monitor_snapshot *snapshot)
{
    struct monitor_judge judge = {.snapshot = snapshot};

    monitor_judge_drops(&judge); /* may add a switch's port */
    judge.ports = util_resize(NULL, snapshot->ports.count, sizeof(*judge.ports));
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (!*port->row.host->problem)
            judge.ports[judge.port_count++] = port;
    qsort(judge.ports, judge.port_count, sizeof(*judge.ports), compare_by_host);
    if (snapshot->seconds)
        monitor_judge_symptoms(&judge);
    monitor_judge_links(&judge);
    monitor_judge_inventory(&judge);
    if (judge.finding_count >= LEAST_SHARED) {
        share(&judge, MONITOR_CLUSTER);
        share(&judge, MONITOR_RAIL);
    }
    if (judge.finding_count)
        qsort(judge.findings, judge.finding_count, sizeof(*judge.findings), compare_by_score);
    for (size_t i = 0; i < judge.finding_count; i++) {
        const struct monitor_finding *finding = &judge.findings[i];
        struct monitor_port *port = finding->port;

        if (!finding->text)
            continue;
        struct monitor_suspect *suspect =
            charge(snapshot, port->row.key, port->row.host, finding->score, finding->text);
        suspect->port = port;
        port->reason = suspect->reason;
        port->suspicion = suspect->score;
    }
    monitor_each (struct monitor_suspect, suspect, &snapshot->suspects)
        if (suspect->row.host)
            suspect->row.host->suspects++;
    free(judge.findings);
    free(judge.ports);
}
