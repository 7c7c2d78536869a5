/* The sources that local.c puts together. Each adds what it can read, and leaves the rest unknown.
 */
#pragma once

#include "monitor/sources/local.h"

/* A port's files, kept open from one reading to the next. It starts zeroed, but for the limit. */
struct monitor_files {
    size_t limit, open_count;
    uint64_t stamp; /* of their folders when they were opened; 0 if nothing may be kept */
    size_t counter_count;
    struct monitor_driver_counter *counters; /* with no values */
    struct monitor_counter_file {
        int fd;
        unsigned folder;
    } * counter_files;
    struct util_table others; /* descriptors, by the key of a name */
    /* Of the present reading: */
    int parents[2]; /* the port's folder and the device's */
    bool only_port;
};

/* What a source is asked for, and where the answer goes. */
struct monitor_reading {
    const struct monitor_local_options *options;
    struct monitor_snapshot *snapshot;
    struct monitor_host *host;
    bool details;
};

/* Where a driver's counter comes from. */
enum monitor_folder {
    MONITOR_IN_COUNTERS,
    MONITOR_IN_COUNTERS_EXT,
    MONITOR_IN_HW_COUNTERS,
    MONITOR_IN_ETHTOOL,
    MONITOR_IN_NET, /* the interface's own folder in sysfs */
};

/* sysfs.c. The first adds empty ports, and asks no driver. `only_port`: its device has no other. */
void monitor_sysfs_list_ports(int sysfs, const struct monitor_reading *reading);
void monitor_sysfs_read_port(int sysfs, struct monitor_files *files, struct monitor_port *port,
                             bool only_port);

/* interface.c: what sysfs has on a port's interface: its MTU, carrier changes and bond. */
void monitor_interface_read(int sysfs, struct monitor_port *port);

/* files.c. Reads a small file without its trailing blanks. On failure `out` is "". */
bool monitor_read_text(int folder, const char *name, char *out, size_t size);

/* The number that a file starts with, or NAN. */
double monitor_read_number(int folder, const char *name);

/* Starts a reading of a port, given its folder and its device's. Closes what may be out of date. */
void monitor_files_begin(struct monitor_files *files, int port, int device, bool only_port);

/* As the two above, for a file that one of those folders has for life. No two may share a name. */
bool monitor_files_text(struct monitor_files *files, int folder, const char *name, char *out,
                        size_t size);
double monitor_files_number(struct monitor_files *files, int folder, const char *name);

/* The port has no counters yet. */
void monitor_files_read_counters(struct monitor_files *files, struct monitor_port *port);
void monitor_files_close(struct monitor_files *files);

/*
 * counters.c. Adding returns NULL past the limit, for a name that the port has, and for an
 * interface's statistic that has no common name. `leg` is "" unless the port is a bond.
 */
struct monitor_driver_counter *monitor_driver_counter_add(struct monitor_port *port,
                                                          enum monitor_folder folder,
                                                          const char *leg, const char *name);

/* A copy to which more can be added. The caller frees it. */
struct monitor_driver_counter *
monitor_driver_counters_copy(const struct monitor_driver_counter *counters, size_t count);

/* Sets the port's common counters, and what it lacks. */
void monitor_driver_counters_map(struct monitor_port *port);

/* A value for each common counter, and then for each priority of those that are kept so. */
#define MONITOR_SLOTS \
    (MONITOR_COUNTERS + (MONITOR_COUNTERS - MONITOR_FIRST_BY_PRIORITY) * MONITOR_PRIORITIES)
#define MONITOR_DRIVER_COUNTERS 512

/* Turns an amount for each of the port's driver counters into the common counters but traffic. */
void monitor_driver_counters_combine(const struct monitor_port *port, const uint64_t *amounts,
                                     uint64_t slots[MONITOR_SLOTS]);
void monitor_port_set_slots(struct monitor_port *port, const uint64_t slots[MONITOR_SLOTS]);

/*
 * ledger.c. Follows ports from one reading to the next: carries their counters through wraps and
 * resets, and sums their errors. A zeroed ledger is empty.
 */
struct monitor_ledger {
    struct util_table ports;
};
void monitor_ledger_follow(struct monitor_ledger *ledger, struct monitor_port *port);
void monitor_ledger_clear(struct monitor_ledger *ledger);

/* ethtool.c: these ask the kernel about a port's interface, whatever --sysfs says. */
void monitor_interface_read_mtu(struct monitor_port *port);
void monitor_ethtool_read(struct monitor_port *port);

/* netlink.c: the interfaces of the ports that the snapshot has, and their QPs and CM ids. */
void monitor_netlink_read(const struct monitor_reading *reading);

/* owners.c. `module` is "" unless the kernel holds the QP. */
uint64_t monitor_process_key(const struct monitor_host *host, const char *device, int pid,
                             const char *module);
uint64_t monitor_qp_key(const struct monitor_host *host, const char *device, uint32_t port,
                        uint32_t number);

/* Fills in an owner, as far as /proc shows the process. */
void monitor_owner_read(struct monitor_owner *owner, const char *device, int pid);

/* cgroup.c. Parsing overwrites the text. */
struct monitor_workload monitor_workload_parse(char *text);
struct monitor_workload monitor_workload_read(int pid);

/* programs.c: the processes that use Verbena or are traced, and the totals of those that have
 * ended. */
struct monitor_programs *monitor_programs_new(const struct monitor_local_options *options);
void monitor_programs_free(struct monitor_programs *programs);
void monitor_programs_admit(struct monitor_programs *programs, int seat);
void monitor_programs_read(struct monitor_programs *programs,
                           const struct monitor_reading *reading);

/* names.c: the words for the numbers that verbs and the kernel share. "" if there is none. */
const char *monitor_qp_type_name(unsigned type);
const char *monitor_qp_state_name(unsigned state);
const char *monitor_port_space_name(unsigned port_space);

/* Writes "ADDRESS:PORT", or "" if the port is 0. */
void monitor_endpoint_name(char out[MONITOR_NAME], const struct in6_addr *address, uint16_t port);
