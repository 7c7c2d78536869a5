/* What only the network interface's statistics have: pause, and mlx5's RDMA traffic by vport. */
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "common/util/sys.h"
#include "monitor/sources/sources.h"

#define LINK_WIDE (MONITOR_PRIORITIES - 1)

/* The kernel ignores the length that we give it, so leave room for more than any driver has. */
#define MAX_STATISTICS (1 << 20)
#define NAMES_SIZE (sizeof(struct ethtool_gstrings) + (size_t)MAX_STATISTICS * ETH_GSTRING_LEN)
#define VALUES_SIZE (sizeof(struct ethtool_stats) + (size_t)MAX_STATISTICS * sizeof(uint64_t))

/* A # stands for the priority. A name without one is link-wide pause. */
static const struct {
    const char *pattern;
    enum monitor_counter counter;
} pause_names[] = {
    /* mlx5 */
    {"tx_prio#_pause", MONITOR_pause_frames_sent},
    {"rx_prio#_pause", MONITOR_pause_frames_received},
    {"tx_prio#_pause_duration", MONITOR_pause_microseconds_sent},
    {"rx_prio#_pause_duration", MONITOR_pause_microseconds_received},
    {"tx_global_pause", MONITOR_pause_frames_sent},
    {"rx_global_pause", MONITOR_pause_frames_received},
    {"tx_global_pause_duration", MONITOR_pause_microseconds_sent},
    {"rx_global_pause_duration", MONITOR_pause_microseconds_received},
    /* mlx4 */
    {"tx_pause_prio_#", MONITOR_pause_frames_sent},
    {"rx_pause_prio_#", MONITOR_pause_frames_received},
    /* bnxt_en */
    {"tx_pfc_ena_frames_pri#", MONITOR_pause_frames_sent},
    {"rx_pfc_ena_frames_pri#", MONITOR_pause_frames_received},
    {"pfc_pri#_tx_duration_us", MONITOR_pause_microseconds_sent},
    {"pfc_pri#_rx_duration_us", MONITOR_pause_microseconds_received},
    {"tx_pause_frames", MONITOR_pause_frames_sent},
    {"rx_pause_frames", MONITOR_pause_frames_received},
    /* ice */
    {"tx_priority_#_xoff.nic", MONITOR_pause_frames_sent},
    {"rx_priority_#_xoff.nic", MONITOR_pause_frames_received},
    {"link_xoff_tx.nic", MONITOR_pause_frames_sent},
    {"link_xoff_rx.nic", MONITOR_pause_frames_received},
};

/* The priority that `name` has under `pattern`, or -1. */
static int match(const char *pattern, const char *name)
{
    int priority = LINK_WIDE;

    for (; *pattern; pattern++, name++) {
        if (*pattern == '#' && *name >= '0' && *name <= '7')
            priority = *name - '0';
        else if (*pattern != *name)
            return -1;
    }
    return *name ? -1 : priority;
}

static void take_statistic(struct monitor_port *port, const char *name, uint64_t value)
{
    if (strstr(name, "_vport_rdma_")) {
        struct monitor_driver_counter *counter =
            monitor_driver_counter_add(port, MONITOR_IN_ETHTOOL, name);
        if (counter)
            counter->value = value;
        return;
    }
    for (size_t i = 0; i < UTIL_COUNT(pause_names); i++) {
        enum monitor_counter counter = pause_names[i].counter;
        int priority = match(pause_names[i].pattern, name);

        if (priority >= 0) {
            port->pause[counter - MONITOR_FIRST_PAUSE][priority] = value;
            monitor_add_total(&port->row.total[counter], value);
            return;
        }
    }
}

static bool ask(int fd, const char *interface, void *command)
{
    struct ifreq request = {.ifr_data = command};

    MONITOR_SET(request.ifr_name, interface);
    return !ioctl(fd, SIOCETHTOOL, &request);
}

void monitor_ethtool_read(struct monitor_port *port)
{
    char *room = mmap(NULL, NAMES_SIZE + VALUES_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (room == MAP_FAILED)
        return;
    struct ethtool_stats *values = (void *)room;
    struct ethtool_gstrings *names = (void *)(room + VALUES_SIZE);
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    values->cmd = ETHTOOL_GSTATS;
    names->cmd = ETHTOOL_GSTRINGS;
    names->string_set = ETH_SS_STATS;
    /* The numbers differ if the interface's queues were changed between the two calls. */
    if (ask(fd, port->interface, names) && ask(fd, port->interface, values) &&
        names->len == values->n_stats) {
        for (size_t i = 0; i < names->len; i++) {
            char name[ETH_GSTRING_LEN + 1];

            MONITOR_SET(name, (const char *)names->data + i * ETH_GSTRING_LEN);
            take_statistic(port, name, values->data[i]);
        }
    }
    util_close(&fd);
    munmap(room, NAMES_SIZE + VALUES_SIZE);
}

void monitor_interface_read_mtu(struct monitor_port *port)
{
    struct ifreq request = {0};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    MONITOR_SET(request.ifr_name, port->interface);
    if (!ioctl(fd, SIOCGIFMTU, &request))
        port->fact[MONITOR_MTU] = request.ifr_mtu;
    util_close(&fd);
}
