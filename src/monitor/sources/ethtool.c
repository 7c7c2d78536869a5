/* What only the network interface's statistics have: pause, discards and the link's errors. */
#include <ctype.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "common/util/sys.h"
#include "monitor/sources/sources.h"

/* The kernel ignores the length that we give it, so leave room for more than any driver has. */
#define MAX_STATISTICS (1 << 20)
#define NAMES_SIZE (sizeof(struct ethtool_gstrings) + (size_t)MAX_STATISTICS * ETH_GSTRING_LEN)
#define VALUES_SIZE (sizeof(struct ethtool_stats) + (size_t)MAX_STATISTICS * sizeof(uint64_t))

/* Most of a driver's thousands of statistics are: rx0_, tx_0_, rx_queue_0_ or [0]. */
static bool is_of_a_queue(const char *name)
{
    return name[0] == '[' || isdigit((unsigned char)name[2]) || isdigit((unsigned char)name[3]) ||
           !strncmp(name + 2, "_queue_", 7);
}

static bool ask(int fd, const char *interface, void *command)
{
    struct ifreq request = {.ifr_data = command};

    MONITOR_SET(request.ifr_name, interface);
    return !ioctl(fd, SIOCETHTOOL, &request);
}

static void read_statistics(struct monitor_port *port, const char *interface, const char *leg)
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
    if (ask(fd, interface, names) && ask(fd, interface, values) && names->len == values->n_stats) {
        for (size_t i = 0; i < names->len; i++) {
            char name[ETH_GSTRING_LEN + 1] = "";

            memcpy(name, names->data + i * ETH_GSTRING_LEN, ETH_GSTRING_LEN);
            struct monitor_driver_counter *counter =
                is_of_a_queue(name)
                    ? NULL
                    : monitor_driver_counter_add(port, MONITOR_IN_ETHTOOL, leg, name);
            if (counter)
                counter->value = values->data[i];
        }
    }
    util_close(&fd);
    munmap(room, NAMES_SIZE + VALUES_SIZE);
}

void monitor_ethtool_read(struct monitor_port *port)
{
    if (!*port->legs[0])
        read_statistics(port, port->interface, "");
    for (int i = 0; i < MONITOR_LEGS && *port->legs[i]; i++)
        read_statistics(port, port->legs[i], port->legs[i]);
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
