/* An adapter's network interface, from /sys/class/net. */
#include <fcntl.h>
#include <string.h>

#include "common/util/sys.h"
#include "monitor/sources/sources.h"

static int open_interface(int sysfs, const char *name)
{
    char path[MONITOR_NAME + 16];

    snprintf(path, sizeof(path), "class/net/%s", name);
    return openat(sysfs, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* The changes include returns, so half of them may step when the carrier returns: a last resort. */
static void read_carrier(int folder, struct monitor_port *port, const char *leg)
{
    static const struct {
        const char *name;
        unsigned per_flap;
    } files[] = {{"carrier_down_count", 1}, {"carrier_changes", 2}};

    for (size_t i = 0; i < UTIL_COUNT(files); i++) {
        double value = monitor_read_number(folder, files[i].name);
        struct monitor_driver_counter *counter =
            value <= UINT32_MAX
                ? monitor_driver_counter_add(port, MONITOR_IN_NET, leg, files[i].name)
                : NULL;

        if (counter)
            counter->value = (uint64_t)value / files[i].per_flap;
        if (counter && counter->value)
            return;
    }
}

/* Whether a leg has this RDMA device or, for "", any. */
static bool has_device(int leg, const char *name)
{
    char path[MONITOR_NAME + 32];

    snprintf(path, sizeof(path), "device/infiniband/%s", name);
    return !faccessat(leg, path, F_OK, 0);
}

static bool is_up(int leg)
{
    char state[32];

    if (!monitor_read_text(leg, "bonding_slave/mii_status", state, sizeof(state)) &&
        !monitor_read_text(leg, "operstate", state, sizeof(state)))
        return monitor_read_number(leg, "carrier") != 0;
    return !strstr(state, "down");
}

/* Returns false if the interface is neither a bond nor in one. */
static bool read_bond(int sysfs, int interface, struct monitor_port *port)
{
    char names[MONITOR_LEGS * sizeof(*port->legs) + 1], mode[32], *state;
    bool is_master = monitor_read_text(interface, "bonding/slaves", names, sizeof(names));
    double sum = 0, fastest = 0;
    int count = 0, up = 0;

    if (!is_master && !monitor_read_text(interface, "master/bonding/slaves", names, sizeof(names)))
        return false;
    monitor_read_text(interface, is_master ? "bonding/mode" : "master/bonding/mode", mode,
                      sizeof(mode));
    for (const char *name = strtok_r(names, " ", &state); name && count < MONITOR_LEGS;
         name = strtok_r(NULL, " ", &state)) {
        int leg = open_interface(sysfs, name);

        /* Unless the adapter joins the legs, each has an RDMA device of its own. */
        if (!has_device(leg, "") || has_device(leg, port->device)) {
            double speed = monitor_read_number(leg, "speed") * 1e6 / 8;

            MONITOR_SET(port->legs[count], name);
            count++;
            read_carrier(leg, port, name);
            /* The RDMA port gives the rate of one leg. */
            speed = speed > 0 ? speed : port->fact[MONITOR_LINK_RATE];
            if (is_up(leg)) {
                up++;
                sum += speed;
                fastest = fmax(fastest, speed);
            }
        }
        util_close(&leg);
    }
    port->fact[MONITOR_BOND_LEGS] = count;
    port->fact[MONITOR_BOND_LEGS_UP] = up;
    if (sum > 0)
        port->fact[MONITOR_LINK_RATE] = strstr(mode, "active-backup") ? fastest : sum;
    return count;
}

void monitor_interface_read(int sysfs, struct monitor_port *port)
{
    int folder = open_interface(sysfs, port->interface);

    port->fact[MONITOR_MTU] = monitor_read_number(folder, "mtu");
    if (!strcmp(port->link_layer, "Ethernet"))
        port->fact[MONITOR_RDMA_MTU] = monitor_roce_mtu(port->fact[MONITOR_MTU]);
    if (!read_bond(sysfs, folder, port))
        read_carrier(folder, port, "");
    util_close(&folder);
}
