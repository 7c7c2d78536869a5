/* The sources that local.c puts together. Each adds what it can read, and leaves the rest unknown.
 */
#pragma once

#include "monitor/sources/local.h"

/* Files that are kept open from one reading to the next. A zeroed set is empty. */
struct monitor_files {
    struct util_table open;
    size_t limit;
};

/* What a source is asked for, and where the answer goes. */
struct monitor_reading {
    const struct monitor_local_options *options;
    struct monitor_snapshot *snapshot;
    struct monitor_host *host;
    int sysfs; /* the folder */
    struct monitor_files *files;
    bool details;
};

/* Where a driver's counter comes from. */
enum monitor_folder {
    MONITOR_IN_COUNTERS,
    MONITOR_IN_COUNTERS_EXT,
    MONITOR_IN_HW_COUNTERS,
    MONITOR_IN_ETHTOOL,
};

/* sysfs.c */
void monitor_sysfs_read(const struct monitor_reading *reading);
void monitor_sysfs_read_mtu(int sysfs, struct monitor_port *port);

/* files.c. Reads a small file without its trailing blanks. On failure `out` is "". */
bool monitor_read_text(int folder, const char *name, char *out, size_t size);

/* The same, keeping the file open under `key` until a sweep finds it unread since the last. */
bool monitor_files_read(struct monitor_files *files, uint64_t key, int folder, const char *name,
                        char *out, size_t size);
void monitor_files_sweep(struct monitor_files *files);

/* drivers.c. Adding returns NULL for a name that the port has, or past the limit. */
struct monitor_driver_counter *
monitor_driver_counter_add(struct monitor_port *port, enum monitor_folder folder, const char *name);
void monitor_driver_counters_map(struct monitor_port *port);

/* ethtool.c: these ask the kernel about a port's interface, whatever --sysfs says. */
void monitor_interface_read_mtu(struct monitor_port *port);
void monitor_ethtool_read(struct monitor_port *port);

/* netlink.c: the interfaces of the adapters' ports, and their QPs and CM ids. */
void monitor_netlink_read(const struct monitor_reading *reading);

/* programs.c: the processes that use Verbena, and the totals of those that have ended. */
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
