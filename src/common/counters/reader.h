/* Reads processes' counters: untrusted input that changes while it is read. */
#pragma once

#include "common/counters/layout.h"
#include "common/record/finder.h"

/* As record_find. */
int counters_find(const struct record_finder *finder);

/* Takes an exporter's seat, to which new processes bring their counters. Returns a descriptor. */
int counters_seat_open(void);

/* Takes in what has been brought to the seat. Call it when the descriptor is readable. */
void counters_seat_receive(int seat, const struct record_finder *finder);

/*
 * A copy with its strings terminated. False if it is damaged: it names no device or no known
 * origin, or uses more slots than there are.
 */
bool counters_view_header(const struct record_view *view, struct counters_header *header);

void counters_view_cgroup(const struct record_view *view, char text[COUNTERS_CGROUP_SIZE]);

/*
 * All that the process has counted. It is never too high, and is too low only if QPs were destroyed
 * during each of several tries. False if a count is damaged: beyond what any program can reach.
 */
bool counters_view_total(const struct record_view *view, struct counters_set *total);

/*
 * Copies of slots; false for one that is free, damaged or changed hands meanwhile. To count nothing
 * twice, read the peers before the QPs.
 */
bool counters_view_peer(const struct record_view *view, uint32_t index, struct counters_peer *peer);
bool counters_view_qp(const struct record_view *view, uint32_t index, struct counters_qp *qp);
bool counters_view_endpoint(const struct record_view *view, uint32_t index,
                            struct counters_endpoint *endpoint);

static inline void counters_add(struct counters_set *sum, const struct counters_set *set)
{
    for (size_t i = 0; i < COUNTERS_PLACES; i++)
        sum->values[i] += set->values[i];
}
