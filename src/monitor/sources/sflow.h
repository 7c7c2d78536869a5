/* Collects sFlow: switch ports' counters, and RDMA flows from sampled headers. It does no I/O. */
#pragma once

#include "monitor/model/model.h"

struct monitor_sflow;

struct monitor_sflow_statistics {
    uint64_t datagrams, malformed;
    uint64_t flow_samples, counter_samples, rdma_samples;
    uint64_t over_limit; /* agents' datagrams, ports and flows that found their table full */
};

struct monitor_sflow *monitor_sflow_new(void);
void monitor_sflow_free(struct monitor_sflow *collector);

/* Takes one datagram, or none of it if any part is malformed. `now` is a Unix time. */
void monitor_sflow_take(struct monitor_sflow *collector, const void *bytes, size_t length,
                        const struct in6_addr *sender, double now);

/* Forgets the agents, ports and flows that have been silent for a quarter of an hour. */
void monitor_sflow_expire(struct monitor_sflow *collector, double now);

/* Adds the switches' ports, and as `host`'s the flows, drops and operations. */
struct monitor_sflow_statistics monitor_sflow_read(const struct monitor_sflow *collector,
                                                   struct monitor_snapshot *snapshot,
                                                   struct monitor_host *host);
