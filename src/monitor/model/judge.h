/* The steps that turn a snapshot into a verdict. docs/monitoring.md states the rules. */
#pragma once

#include "monitor/sources/local.h"

/* Ports that have the same fault may be reported together. */
enum monitor_fault {
    MONITOR_FAULT_FLAPS,
    MONITOR_FAULT_DAMAGE,
    MONITOR_FAULT_RETRAINS,
    MONITOR_FAULT_UPSTREAM_DAMAGE,
    MONITOR_FAULT_WEAK_SIGNAL,
    MONITOR_FAULT_DISCARDS,
    MONITOR_FAULT_OVERRUNS,
    MONITOR_FAULT_PAUSES,
    MONITOR_FAULT_PAUSED,
    MONITOR_FAULT_PAUSE_TIMEOUT,
    MONITOR_FAULT_PCIE_STALLS,
    MONITOR_FAULT_PCIE_ERRORS,
    MONITOR_FAULT_LOSES,
    MONITOR_FAULT_MISSES,
    MONITOR_FAULT_LATE_ACKS,
    MONITOR_FAULT_EARLY_RESENDS,
    MONITOR_FAULT_RETRIES,
    MONITOR_FAULT_REFUSALS,
    MONITOR_FAULT_LATE_RECEIVES,
    MONITOR_FAULT_ERRORS, /* of a port of which only the outline is known */
    MONITOR_FAULT_DOWN,   /* from here on, idle ports count as peers too */
    MONITOR_FAULT_LEG_DOWN,
    MONITOR_FAULT_PCIE_LINK,
    MONITOR_FAULT_SINGLE, /* singles a port out, so it is never shared */
};

struct monitor_finding {
    struct monitor_port *port;
    enum monitor_fault fault;
    double score;
    double size; /* compares findings of one fault */
    char *text;  /* NULL once it is part of a shared finding */
};

struct monitor_judge {
    struct monitor_snapshot *snapshot;
    struct monitor_port **ports; /* of the hosts that answered, by host */
    size_t port_count;
    struct monitor_finding *findings;
    size_t finding_count;
    bool all_down; /* no host has a port that is up */
};

/* suspects.c: runs the other files' steps, and fills in the snapshot's suspects. */
void monitor_suspects_find(struct monitor_snapshot *snapshot);

/* Takes over `text`. */
void monitor_report(struct monitor_judge *judge, struct monitor_port *port,
                    enum monitor_fault fault, double score, double size, char *text);

/* Reports that `host` lacks the port that another host has as `peer`. Takes over `text`. */
void monitor_report_missing_port(struct monitor_judge *judge, struct monitor_host *host,
                                 const struct monitor_port *peer, double score, char *text);

/* The same for the ports of one name on all hosts. */
uint64_t monitor_rail_key(const struct monitor_port *port);

/* Packets a second in the busier direction; NAN if unknown. */
double monitor_packet_rate(const struct monitor_row *row);

/* Sorts the values, and returns the lower median; 0 if there are none. */
double monitor_median(double *values, size_t count);

/* symptoms.c: what the counters show. */
void monitor_judge_symptoms(struct monitor_judge *judge);

/* paths.c: the host at which the lossy pairs end. `past` goes by totals and not by rates. */
void monitor_judge_pairs(struct monitor_judge *judge, enum monitor_source source, bool past,
                         bool timeouts_are_loss);

/* The same file: the drops that switches report. */
void monitor_judge_drops(struct monitor_judge *judge);

/* peers.c: links that are down, slow or set up otherwise, and stragglers. */
void monitor_judge_links(struct monitor_judge *judge);

/* inventory.c: adapters that a host lacks. */
void monitor_judge_inventory(struct monitor_judge *judge);

/* pairs.c: finds the ports at the flows' ends, and sums the flows between the chosen hosts. */
void monitor_pairs_find(struct monitor_snapshot *snapshot, const struct monitor_pattern *hosts);

/* unseen.c: lists what the verdict does not cover. */
void monitor_unseen_find(struct monitor_snapshot *snapshot);

/* What totals say ranks below all that is happening now. */
#define MONITOR_PAST_WEIGHT 0.35
