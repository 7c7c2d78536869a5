/*
 * What `verbena cluster` and the devices inside it agree on. Hosts count from 1 and rails from 0.
 * Host H has the address 10.0.R.H on rail R.
 */
#pragma once

#include "common/util/endpoint.h"

#define HOST_CLUSTER_PARENT "/dev/shm"
/* A folder that all hosts of a cluster share. It is a mount point on each, and nowhere else. */
#define HOST_CLUSTER_FOLDER HOST_CLUSTER_PARENT "/.verbena-cluster"
/* In it, for the inode of each host's network namespace, a symbolic link to the host's number. */
#define HOST_CLUSTER_MEMBER HOST_CLUSTER_FOLDER "/net-%ju"

enum {
    HOST_CLUSTER_MAX_HOSTS = 128,
    HOST_CLUSTER_MAX_RAILS = 8,
};

struct host_cluster_port {
    unsigned host, rail; /* host 0: there is no such port */
};

/* The number of this host, or 0 outside a cluster. It leaves errno alone. */
unsigned host_cluster_self(void);

static inline struct in6_addr host_cluster_address(struct host_cluster_port port)
{
    return util_address_from_ipv4((uint8_t[]){10, 0, (uint8_t)port.rail, (uint8_t)port.host});
}

/* 0x0101 for the first host on the first rail, so that no port has LID 1. */
static inline uint16_t host_cluster_lid(struct host_cluster_port port)
{
    return (uint16_t)((port.rail + 1) << 8 | port.host);
}

/* The reverse of those two. They find nothing outside a cluster, and ask the kernel only once. */
struct host_cluster_port host_cluster_port_at(const struct in6_addr *address);
struct host_cluster_port host_cluster_port_of_lid(uint16_t lid);
