/* Snapshots as Prometheus metrics, and back. The names are a promise to users: only add. */
#pragma once

#include "monitor/model/model.h"

#define MONITOR_PORT_PREFIX "verbena_port_"
#define MONITOR_SWITCH_PREFIX "verbena_switch_port_"
#define MONITOR_PEER_PREFIX "verbena_peer_"
#define MONITOR_HOST_INFO "verbena_host_info"
#define MONITOR_FLOW_PREFIX "verbena_sflow_flow_"
#define MONITOR_SFLOW_PREFIX "verbena_sflow_"
#define MONITOR_DROPPED "dropped_packets"

/* After a prefix, for traced programs. */
#define MONITOR_OPERATIONS "operations"
#define MONITOR_READ_PAYLOAD "read_payload_bytes"
#define MONITOR_LATENCY "latency_seconds"

/* The facts that link_info repeats, and their labels. */
#define MONITOR_LINK_INFO_FACTS                                                                 \
    {                                                                                           \
        MONITOR_UP, MONITOR_LINK_RATE, MONITOR_MTU, MONITOR_PCIE_LANES, MONITOR_PCIE_MAX_LANES, \
            MONITOR_PCIE_RATE, MONITOR_PCIE_MAX_RATE, MONITOR_STATE, MONITOR_RDMA_MTU,          \
            MONITOR_BOND_LEGS, MONITOR_BOND_LEGS_UP, MONITOR_WAS_UP                             \
    }
#define MONITOR_LINK_INFO_LABELS                                                                  \
    "up", "rate", "mtu", "lanes", "max_lanes", "speed", "max_speed", "state", "rdma_mtu", "legs", \
        "legs_up", "was_up"
#define MONITOR_LINK_INFO_COUNT 12

/* A counter of a flow. A NULL name or help stands for the catalog's. */
struct monitor_flow_counter {
    enum monitor_counter counter;
    const char *name, *help;
};

/* What is kept by peer, and by sampled flow. Traffic comes first. */
extern const struct monitor_flow_counter monitor_peer_counters[10], monitor_sampled_counters[6];

/* Writes a snapshot of this host in the text format. Unknown values are left out. */
void monitor_metrics_write(const struct monitor_snapshot *snapshot, FILE *out);

/* Writes a counter that has no labels. */
void monitor_metrics_write_counter(const char *name, const char *help, uint64_t value, FILE *out);

/* The labels that a reader heeds. */
enum monitor_label {
    MONITOR_LABEL_DEVICE,
    MONITOR_LABEL_PORT,
    MONITOR_LABEL_INSTANCE,
    MONITOR_LABEL_PEER,
    MONITOR_LABEL_AGENT,
    MONITOR_LABEL_IFINDEX,
    MONITOR_LABEL_SRC,
    MONITOR_LABEL_DST,
    MONITOR_LABEL_DSCP,
    MONITOR_LABEL_ADDRESS,
    MONITOR_LABEL_COUNTER,
    MONITOR_LABEL_NODENAME,
    MONITOR_LABEL_INTERFACE,
    MONITOR_LABEL_MODEL,
    MONITOR_LABEL_LINK_LAYER,
    MONITOR_LABEL_DRIVER,
    MONITOR_LABEL_LACKS,
    MONITOR_LABEL_INPUT,
    MONITOR_LABEL_REASON,
    MONITOR_LABEL_OPERATION,
    MONITOR_LABEL_GID,
    MONITOR_LABEL_LID,
    MONITOR_LABEL_LINK_INFO, /* the first of them */
    MONITOR_LABELS = MONITOR_LABEL_LINK_INFO + MONITOR_LINK_INFO_COUNT,
};

struct monitor_sample {
    const char *name;
    const char *labels[MONITOR_LABELS]; /* NULL where absent */
    double value;
    bool is_rate; /* of the counter that `name` names */
};

/* Keeps `value`, if the label is one that matters. */
void monitor_sample_label(struct monitor_sample *sample, const char *name, const char *value);

/* Puts one of `host`'s samples in its place. Returns false for a metric that has none. */
bool monitor_sample_take(struct monitor_snapshot *snapshot, struct monitor_host *host,
                         const struct monitor_sample *sample);

/* Takes an exporter's whole answer, and overwrites it. Returns how many samples had a place. */
size_t monitor_metrics_read(struct monitor_snapshot *snapshot, struct monitor_host *host,
                            char *text);

/*
 * Gives `take` each series, without a name, of Prometheus's answer to an instant query, and
 * overwrites the answer. Returns false if it is something else.
 */
bool monitor_vector_read(char *text, void (*take)(void *context, struct monitor_sample *sample),
                         void *context);
