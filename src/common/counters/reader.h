/*
 * Reads the counters of the processes in this network namespace: one's own or, as root, all.
 * Their memory is untrusted input that changes while it is read.
 */
#pragma once

#include <sys/types.h>

#include "common/counters/layout.h"

/* One process's counters. They stay readable after it has ended. */
struct counters_view {
    int fd;
    const struct counters_layout *memory;
    uint64_t id;
    pid_t pid; /* 0 if it is outside our pid namespace */
    uid_t uid;
};

struct counters_finder {
    bool (*known)(void *context, uint64_t id);
    void (*found)(void *context, const struct counters_view *view); /* now owns the view */
    void *context;
};

/*
 * Finds the processes that are not yet known, waiting at most a second for those that are slow to
 * answer. Returns how many that we may read could not be read, or a negative errno.
 */
int counters_find(const struct counters_finder *finder);

/* Takes an exporter's seat, to which new processes bring their counters. Returns a descriptor. */
int counters_seat_open(void);

/* Takes in what has been brought to the seat. Call it when the descriptor is readable. */
void counters_seat_receive(int seat, const struct counters_finder *finder);

void counters_view_close(struct counters_view *view);

/* False once the process has closed its device, ended or been killed: its counts are then final. */
bool counters_view_alive(const struct counters_view *view);

/* A copy with its strings terminated and its numbers of used slots within the limits. */
void counters_view_header(const struct counters_view *view, struct counters_header *header);

/*
 * Copies of slots; false for one that is free or changed hands meanwhile. To count nothing twice,
 * read the peers before the QPs.
 */
void counters_view_peer(const struct counters_view *view, uint32_t index,
                        struct counters_peer *peer);
bool counters_view_qp(const struct counters_view *view, uint32_t index, struct counters_qp *qp);
bool counters_view_endpoint(const struct counters_view *view, uint32_t index,
                            struct counters_endpoint *endpoint);
