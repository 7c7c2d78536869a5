/*
 * One model for every source: a snapshot of hosts, ports, processes, QPs, endpoints and flows.
 *
 * Unknown is not zero: it is MONITOR_UNKNOWN in a total, NAN in a rate or fact, and "" in a text.
 * Texts are as their source gave them; whoever prints one escapes it. Only the command links this
 * folder, so running out of memory ends the process with a message.
 */
#pragma once

#include <math.h>
#include <stdio.h>

#include "common/counters/layout.h"
#include "common/util/endpoint.h"
#include "common/util/memory.h"

#define MONITOR_UNKNOWN UINT64_MAX
#define MONITOR_NAME 72       /* room for a device's name, or an address and a port */
#define MONITOR_OTHER "other" /* what is summed past a limit */
#define MONITOR_HOST_NAME 256
#define MONITOR_ADDRESSES 8
#define MONITOR_UNSEEN 32
#define MONITOR_LEGS 8
#define MONITOR_LINK_WIDE 8    /* after PFC's eight priorities */
#define MONITOR_ANY_PRIORITY 9 /* PFC, where the driver does not say which priority */
#define MONITOR_PRIORITIES 10

/* Copies a string into an array, cutting it if need be. */
#define MONITOR_SET(array, text) monitor_copy(array, sizeof(array), text)

/* Verbena's own counters in the order of their layout, then those that only hardware has. */
enum monitor_counter {
#define MONITOR_ENUMERATOR(name) MONITOR_##name,
    COUNTERS_FIELDS(MONITOR_ENUMERATOR)
#undef MONITOR_ENUMERATOR
    MONITOR_OWN_COUNTERS,
    MONITOR_retries_exceeded = MONITOR_OWN_COUNTERS,
    MONITOR_link_downs,
    MONITOR_link_recoveries,
    MONITOR_symbol_errors,
    MONITOR_rx_errors,
    MONITOR_rx_discards,
    MONITOR_tx_discards,
    MONITOR_tx_wait_ticks,
    MONITOR_fcs_errors,
    MONITOR_fec_uncorrectable_blocks,
    MONITOR_fec_corrected_bits,
    MONITOR_link_integrity_errors,
    MONITOR_remote_physical_errors,
    MONITOR_buffer_overruns,
    MONITOR_adaptive_timeouts,
    MONITOR_pause_storms,
    MONITOR_pcie_stalled_seconds,
    MONITOR_pcie_errors,
    MONITOR_errors,
    MONITOR_FIRST_BY_PRIORITY, /* these are also kept by priority */
    MONITOR_priority_discards = MONITOR_FIRST_BY_PRIORITY,
    MONITOR_pause_frames_sent,
    MONITOR_pause_frames_received,
    MONITOR_pause_microseconds_sent,
    MONITOR_pause_microseconds_received,
    MONITOR_COUNTERS,
};

enum monitor_counter_kind {
    MONITOR_TRAFFIC,
    MONITOR_ERROR,      /* one of the events that a view's "errors" adds up */
    MONITOR_CONGESTION, /* normal in moderation */
    MONITOR_DETAIL,     /* follows from an error that is counted elsewhere, or is harmless */
    MONITOR_SUMMARY,
};

struct monitor_counter_info {
    const char *key;    /* in JSON */
    const char *metric; /* between a metric's prefix and _total */
    enum monitor_counter_kind kind;
    const char *help;
};

enum monitor_fact {
    MONITOR_UP,
    MONITOR_STATE,
    MONITOR_PHYSICAL_STATE,
    MONITOR_LINK_RATE,
    MONITOR_MTU,
    MONITOR_RDMA_MTU,
    MONITOR_PCIE_LANES,
    MONITOR_PCIE_MAX_LANES,
    MONITOR_PCIE_RATE,
    MONITOR_PROCESS_COUNT,
    MONITOR_QP_COUNT,
    MONITOR_REPORTED_AT,
    MONITOR_PCIE_MAX_RATE,
    MONITOR_BOND_LEGS,
    MONITOR_BOND_LEGS_UP,
    MONITOR_WAS_UP,
    MONITOR_FACTS,
};

struct monitor_fact_info {
    const char *key; /* in JSON, and after a metric's prefix */
    const char *help;
};

extern const struct monitor_counter_info monitor_counters[MONITOR_COUNTERS];
extern const struct monitor_fact_info monitor_facts[MONITOR_FACTS];

/* How many of a counter's units make its metric's base unit. */
static inline double monitor_counter_scale(int counter)
{
    return counter >= MONITOR_pause_microseconds_sent ? 1e6 : 1;
}

enum monitor_source {
    MONITOR_ADAPTER,
    MONITOR_VERBENA,
    MONITOR_SFLOW,
    MONITOR_TRACE, /* of a flow: traced programs on an adapter */
};

extern const char *const monitor_source_names[4];

/* What everything in a snapshot starts with. */
struct monitor_row {
    uint64_t key; /* the same thing has the same key in the next snapshot */
    struct monitor_host *host;
    bool starts_at_zero; /* if it is new, all its counts are new too */
    uint64_t total[MONITOR_COUNTERS];
    double rate[MONITOR_COUNTERS]; /* per second */
    struct monitor_work *work;     /* NULL unless it has traced programs; see work.h */
};

struct monitor_rows {
    struct monitor_row **items;
    size_t count, capacity;
    struct util_table index;
};

/* A machine with an exporter, or a switch that sends sFlow. Its counts are its ports' sums. */
struct monitor_host {
    struct monitor_row row;
    char name[MONITOR_HOST_NAME];
    char instance[MONITOR_HOST_NAME]; /* where its exporter is */
    char problem[160];                /* why it gave nothing; "" if it is up */
    bool is_switch, hidden;
    bool collects; /* its exporter reports what switches send */
    uint64_t time; /* when it was read, by util_now */
    unsigned ports, suspects;
};

struct monitor_driver_counter {
    char name[64];
    uint64_t value;
    uint8_t folder;
    uint8_t recipe, priority; /* under which drivers.c lists it */
    bool failed;              /* reading it gave an error, as opposed to "N/A" */
    bool mapped;              /* it also stands under a common name */
};

struct monitor_port {
    struct monitor_row row;
    enum monitor_source source;
    char device[MONITOR_NAME]; /* of a switch: its agent's address */
    uint32_t number;           /* of a switch: the ifIndex */
    char link_layer[16], interface[MONITOR_NAME], model[32], firmware[32], pci_address[16];
    char driver[32];
    char lacks[48];              /* what could not be read, as words parted by commas */
    char legs[MONITOR_LEGS][16]; /* a bond's interfaces; "" after the last */
    struct in6_addr addresses[MONITOR_ADDRESSES];
    unsigned address_count;
    struct in6_addr gid; /* an adapter's first, or all zeros */
    uint16_t lid;        /* on InfiniBand, or 0 */
    double fact[MONITOR_FACTS];
    uint64_t stuck; /* a bit for each counter that has stopped at its maximum */
    uint64_t by_priority[MONITOR_COUNTERS - MONITOR_FIRST_BY_PRIORITY][MONITOR_PRIORITIES];
    struct monitor_driver_counter *driver_counters;
    size_t driver_counter_count;
    bool outlined;      /* only the counters of the outline were asked for */
    bool uncabled;      /* down, and taken to be so on purpose */
    double suspicion;   /* 0 to 100 */
    const char *reason; /* its suspect's; NULL unless it is one */
};

enum monitor_extent {
    MONITOR_ONE_PORT,
    MONITOR_RAIL, /* the ports of one name on all hosts */
    MONITOR_CLUSTER,
};

/* All that was found against one port, or against many alike. Its host is NULL if they differ. */
struct monitor_suspect {
    struct monitor_row row;
    enum monitor_extent extent;
    const struct monitor_port *port; /* one of those that it covers; if missing, a peer's */
    unsigned ports;                  /* how many it covers */
    double score;                    /* 0 to 100 */
    char *reason;
};

/* What a process's cgroup says. */
struct monitor_workload {
    char job[24]; /* Slurm's job id or SLUID */
    char pod[40]; /* a Kubernetes pod's UID */
};

static inline bool monitor_workload_known(const struct monitor_workload *workload)
{
    return *workload->job || *workload->pod;
}

/* Who holds a QP or an endpoint. */
struct monitor_owner {
    char device[MONITOR_NAME];
    char command[MONITOR_NAME];
    int pid; /* 0 for the kernel, or if unknown */
    struct monitor_workload workload;
};

struct monitor_process {
    struct monitor_row row;
    struct monitor_owner owner;
    int64_t uid; /* -1 if unknown */
    unsigned qps;
    bool traced;
};

/* The processes of one Slurm job or pod on one device. Its owner has no pid and no command. */
struct monitor_job {
    struct monitor_row row;
    struct monitor_owner owner;
    int64_t uid; /* -1 if unknown, or if they differ */
    unsigned processes, qps;
    unsigned counted; /* the processes whose traffic is known */
};

struct monitor_qp {
    struct monitor_row row;
    struct monitor_owner owner;
    uint32_t port, number, peer_qp; /* 0 for an unknown port or peer */
    char type[12], state[8], link[8], peer[INET6_ADDRSTRLEN];
    bool traced, unseen; /* unseen: its program posts to it past the layer */
};

struct monitor_endpoint {
    struct monitor_row row;
    struct monitor_owner owner;
    uint32_t qp;
    char local[MONITOR_NAME], peer[MONITOR_NAME], protocol[8], state[16];
};

/*
 * Totals under a name. As a flow, `src` is "" for the reporting host, whose rx counts are the way
 * back. As a pair, both ends are host names where they are known.
 */
struct monitor_flow {
    struct monitor_row row;
    enum monitor_source source;
    char device[MONITOR_NAME]; /* or the sFlow agent */
    char src[MONITOR_HOST_NAME], dst[MONITOR_HOST_NAME];
    int dscp;                       /* -1 if unknown */
    struct monitor_port *from, *to; /* the ports that have its addresses, or NULL */
};

/* RoCE packets that a switch reports as dropped, counted as the flow's tx_discards. */
struct monitor_drop {
    struct monitor_flow flow;
    uint32_t ifindex, input; /* the port that they were to leave by, or else `input` */
    char reason[32];
};

/* Totals by command, of a device's traced programs, or by sFlow agent and operation. */
struct monitor_group {
    struct monitor_row row;
    char device[MONITOR_NAME], name[MONITOR_NAME];
    uint64_t messages; /* of an operation; of an agent, the samples that it lost */
};

struct monitor_snapshot {
    struct monitor_rows hosts, ports, processes, qps, endpoints;
    struct monitor_rows flows, pairs, commands, operations, agents, drops, suspects;
    struct monitor_rows traced;           /* groups, one for each device */
    struct monitor_rows jobs, job_totals; /* of living processes; with ended ones, for metrics */
    struct monitor_rows vanished; /* adapters' ports that an earlier snapshot had, by name alone */
    double time;                  /* Unix time */
    double seconds;               /* what the rates cover; 0 without rates */
    unsigned unread_processes, unseen_qps;
    char note[256];               /* why a reading failed, or what the user should change */
    char *unseen[MONITOR_UNSEEN]; /* what the verdict does not cover */
    unsigned unseen_count;
};

/* A host that is down may still have ports, for the sake of their addresses. */
static inline bool monitor_row_shown(const struct monitor_row *row)
{
    return !row->host || (!row->host->hidden && (!*row->host->problem || row == &row->host->row));
}

/* One end of a flow: its host's name, or else its address. */
static inline const char *monitor_end_name(const struct monitor_port *port, const char *address)
{
    return port ? port->row.host->name : address;
}

/* Declares `item`, a pointer to `type`. The body may add rows. */
#define monitor_each(type, item, rows)                                                     \
    for (size_t item##_i = 0, item##_once = 1; item##_once; item##_once = 0)               \
        for (__typeof__(type) *(item);                                                     \
             item##_i < (rows)->count && ((item) = (void *)(rows)->items[item##_i], true); \
             item##_i++)

char *monitor_format(const char *format, ...) UTIL_PRINTF(1, 2); /* the caller frees it */
void monitor_copy(char *to, size_t size, const char *text);

/* Every process, exporter and client that we deal with takes a descriptor. */
void monitor_raise_descriptor_limit(void);

/* Extend a key. */
uint64_t monitor_key_bytes(uint64_t key, const void *bytes, size_t size);
uint64_t monitor_key_text(uint64_t key, const char *text);
uint64_t monitor_key_number(uint64_t key, uint64_t number);

/* The row with this key. A new one is zeroed to `size`, with every count unknown. */
void *monitor_row_get(struct monitor_rows *rows, uint64_t key, struct monitor_host *host,
                      size_t size);
void *monitor_row_find(const struct monitor_rows *rows, uint64_t key);
void monitor_row_rekey(struct monitor_rows *rows, struct monitor_row *row, uint64_t key);

/* Adds to a total or a rate that may be unknown; an unknown amount adds nothing. */
void monitor_add_total(uint64_t *total, uint64_t amount);
void monitor_add_rate(double *rate, double amount);
void monitor_row_add(struct monitor_row *sum, const struct monitor_row *row);

/* `counter` is MONITOR_tx_bytes or MONITOR_rx_bytes. Where only payload is known, that stands in.
 */
enum monitor_counter monitor_bytes_counter(const struct monitor_row *row,
                                           enum monitor_counter counter);

/* MONITOR_errors or, where that is unknown, the sum of the counters of kind MONITOR_ERROR. */
uint64_t monitor_error_total(const struct monitor_row *row);
double monitor_error_rate(const struct monitor_row *row);

struct monitor_snapshot *monitor_snapshot_new(void);
void monitor_snapshot_free(struct monitor_snapshot *snapshot); /* takes NULL */

/* Records something that was not seen, such as a failed query. A repeated text is kept once. */
void monitor_unseen_add(struct monitor_snapshot *snapshot, const char *format, ...)
    UTIL_PRINTF(2, 3);
void monitor_unseen_add_qps(struct monitor_snapshot *snapshot); /* says `unseen_qps` */

struct monitor_host *monitor_host_find(const struct monitor_snapshot *snapshot,
                                       const char *instance);

struct monitor_port *monitor_port_find(const struct monitor_snapshot *snapshot,
                                       const struct monitor_host *host, const char *device,
                                       uint32_t number);

/* Each finds its row, or adds it. */
struct monitor_host *monitor_host_get(struct monitor_snapshot *snapshot, const char *instance);
struct monitor_port *monitor_port_get(struct monitor_snapshot *snapshot, struct monitor_host *host,
                                      const char *device, uint32_t number);
struct monitor_port *monitor_switch_port_get(struct monitor_snapshot *snapshot, const char *agent,
                                             uint32_t ifindex);
struct monitor_drop *monitor_drop_get(struct monitor_snapshot *snapshot, struct monitor_host *host,
                                      const char *agent, const char *src, const char *dst,
                                      uint32_t ifindex, uint32_t input, const char *reason);
struct monitor_flow *monitor_flow_get(struct monitor_rows *rows, struct monitor_host *host,
                                      const char *device, const char *src, const char *dst,
                                      int dscp);
struct monitor_group *monitor_group_get(struct monitor_rows *rows, struct monitor_host *host,
                                        const char *device, const char *name);
struct monitor_job *monitor_job_get(struct monitor_rows *rows, struct monitor_host *host,
                                    const char *device, const struct monitor_workload *workload);

/* Fills in `jobs`. Call it once, after the rates. */
void monitor_jobs_find(struct monitor_snapshot *snapshot);

/* A traced QP's peer: its address, or "lid:12". */
struct util_endpoint_text monitor_peer_name(const struct in6_addr *address);

/* Ignores one that the port has, or that names no host: unspecified or link-local. */
void monitor_port_add_address(struct monitor_port *port, const struct in6_addr *address);

/* "mlx5_0/1", or a switch port's name. */
const char *monitor_port_label(const struct monitor_port *port, char *out, size_t size);

/* The largest RDMA MTU that fits an Ethernet interface's MTU; NAN if that is unknown. */
double monitor_roce_mtu(double interface_mtu);

/* A stuck counter has no rate, unless errors have just filled it: they were at least so many. */
void monitor_forget_stuck_rates(struct monitor_row *row, uint64_t stuck);

/* Fills in the rates, and what has vanished. A counter that was reset has no rate. */
void monitor_compute_rates(struct monitor_snapshot *now, const struct monitor_snapshot *before);

/* The same for processes and QPs alone. */
void monitor_compute_detail_rates(struct monitor_snapshot *now,
                                  const struct monitor_snapshot *before);
