#include "common/host/cluster.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Outside a cluster any user can make a folder of that name, but cannot mount anything on it. */
static bool folder_is_mounted(void)
{
    struct stat folder, parent;

    return !lstat(HOST_CLUSTER_FOLDER, &folder) && S_ISDIR(folder.st_mode) &&
           !stat(HOST_CLUSTER_PARENT, &parent) && folder.st_dev != parent.st_dev;
}

/* By the namespace, since launchers copy one host's environment to the others. */
unsigned host_cluster_self(void)
{
    char path[sizeof(HOST_CLUSTER_MEMBER) + 20], number[8] = "";
    struct stat network;
    int saved = errno;

    if (folder_is_mounted() && !stat("/proc/self/ns/net", &network)) {
        snprintf(path, sizeof(path), HOST_CLUSTER_MEMBER, (uintmax_t)network.st_ino);
        if (readlink(path, number, sizeof(number) - 1) < 0)
            number[0] = '\0';
    }
    errno = saved;
    return (unsigned)strtoul(number, NULL, 10);
}

static struct host_cluster_port checked(unsigned host, unsigned rail)
{
    static _Atomic enum {
        UNKNOWN,
        OUTSIDE,
        INSIDE
    } where;

    if (!where)
        where = host_cluster_self() ? INSIDE : OUTSIDE;
    if (where == OUTSIDE || host > HOST_CLUSTER_MAX_HOSTS || rail >= HOST_CLUSTER_MAX_RAILS)
        return (struct host_cluster_port){0};
    return (struct host_cluster_port){host, rail};
}

struct host_cluster_port host_cluster_port_at(const struct in6_addr *address)
{
    struct host_cluster_port port = {address->s6_addr[15], address->s6_addr[14]};
    struct in6_addr expected = host_cluster_address(port);

    return util_address_equal(address, &expected) ? checked(port.host, port.rail)
                                                  : (struct host_cluster_port){0};
}

struct host_cluster_port host_cluster_port_of_lid(uint16_t lid)
{
    return checked(lid & 0xff, (lid >> 8) - 1U);
}
