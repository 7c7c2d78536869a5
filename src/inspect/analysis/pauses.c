/* Pause frames: for how long they stopped a link, and which host sent them. */
#include "inspect/analysis/internal.h"

enum {
    PRIORITIES = 8,
    QUANTUM_BITS = 512,
    SLOWEST_GBITS = 10,
};

/* A capture does not say how fast its link is, and a quantum is the time of 512 bits. */
struct inspect_pausing {
    uint64_t since[PRIORITIES], total[PRIORITIES];
    uint16_t quanta[PRIORITIES]; /* of the latest frame */
    bool assumes_speed;
};

/* A pause lasts until it runs out or the next frame replaces it. A resume shows that it had not. */
static void end_pause(const struct inspect_analysis *analysis, struct inspect_pausing *pausing,
                      unsigned priority, uint64_t time, bool resumed)
{
    unsigned gbits = analysis->link_gbits ?: resumed ? SLOWEST_GBITS : INSPECT_ASSUMED_GBITS;
    uint64_t longest = (uint64_t)pausing->quanta[priority] * QUANTUM_BITS / gbits;
    uint64_t elapsed = inspect_elapsed(pausing->since[priority], time);

    pausing->assumes_speed |= longest && (!resumed || elapsed > longest);
    pausing->total[priority] += UTIL_MIN(elapsed, longest);
}

void inspect_see_pause(struct inspect_analysis *analysis, const struct inspect_event *event)
{
    const struct verbena_pause *pause = &event->frame->pause;
    struct inspect_path *path = inspect_path_of(analysis, event);
    struct inspect_note note = {
        .id = INSPECT_PAUSES, .path = path, .frame = event->number, .other = pause->per_priority};

    if (path && !path->pausing)
        path->pausing = util_allocate(sizeof(*path->pausing));
    for (unsigned i = 0; i < PRIORITIES; i++) {
        if (!(pause->priorities >> i & 1))
            continue;
        note.value |= pause->quanta[i] ? 1U << i : 0;
        note.amount += pause->quanta[i];
        if (!path)
            continue;
        end_pause(analysis, path->pausing, i, event->time, !pause->quanta[i]);
        path->pausing->since[i] = event->time;
        path->pausing->quanta[i] = pause->quanta[i];
    }
    if (!note.value) /* it only resumes */
        return;
    analysis->pauses++;
    inspect_timeline_add(analysis->timeline, INSPECT_SERIES_PAUSES,
                         inspect_elapsed(analysis->origin, event->time), 1);
    if (path)
        inspect_note(analysis, note)->value |= note.value;
}

static uint64_t mac_key(const struct in6_addr *host)
{
    return inspect_hosts_key(host, host);
}

/* An address that several hosts of one IP version send from is a router's, and names none. */
static void map_macs(const struct inspect_analysis *analysis, struct util_table *hosts)
{
    for (size_t i = 0; i < analysis->paths.count; i++) {
        struct inspect_path *path = analysis->paths.items[i];
        struct in6_addr mac = inspect_host_of_mac(path->source_mac);
        const struct in6_addr *known = util_table_get(hosts, mac_key(&mac));

        if (!memcmp(path->source_mac, (uint8_t[6]){0}, sizeof(path->source_mac)))
            continue;
        if (!known)
            util_put(hosts, mac_key(&mac), &path->source);
        else if (IN6_IS_ADDR_V4MAPPED(known) == IN6_IS_ADDR_V4MAPPED(&path->source) &&
                 !IN6_ARE_ADDR_EQUAL(known, &path->source))
            util_put(hosts, ~mac_key(&mac), path);
    }
}

void inspect_judge_pauses(struct inspect_analysis *analysis)
{
    struct util_table hosts = {0};

    if (!analysis->pauses)
        return;
    map_macs(analysis, &hosts);
    for (size_t i = 0; i < analysis->paths.count; i++) {
        struct inspect_path *path = analysis->paths.items[i];
        struct inspect_finding *finding = inspect_finding_on(path, INSPECT_PAUSES);

        if (!finding)
            continue;
        for (unsigned priority = 0; priority < PRIORITIES; priority++) {
            end_pause(analysis, path->pausing, priority, analysis->last_time, false);
            finding->cost = UTIL_MAX(finding->cost, path->pausing->total[priority]);
        }
        finding->assumes_speed = path->pausing->assumes_speed;
        if (!util_table_get(&hosts, ~mac_key(&path->source)))
            finding->host = util_table_get(&hosts, mac_key(&path->source)) ?: finding->host;
    }
    util_table_clear(&hosts);
}
