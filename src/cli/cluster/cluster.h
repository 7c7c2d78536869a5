/*
 * Hosts made of namespaces. All share one user namespace, in which the user keeps their uid, and
 * one PID namespace, whose first process holds the others open and takes everything with it.
 */
#pragma once

#include "common/host/cluster.h"

#define CLUSTER_PRIVATE_FOLDER HOST_CLUSTER_PARENT /* each host has its own */
#define CLUSTER_HOST_NAME "host%u"

struct cluster_plan {
    unsigned hosts, rails;
    /* Runs in a process of the cluster that is on no host yet. It execs, or returns a status. */
    int (*command)(const struct cluster_plan *plan);
    void *context;
};

/*
 * Makes the cluster, runs the command and ends all that is left. Meanwhile signals are passed on to
 * the command, and they stay blocked. Returns its wait status, or -1 after saying what failed.
 */
int cluster_run(const struct cluster_plan *plan);

/* The rest is for processes of a cluster. */

unsigned cluster_count_hosts(void);

/* The number of the host with that name or address, or 0. */
unsigned cluster_find_host(const char *name);

/* Moves this process there, in the same directory. Returns 0 or a negative errno. */
int cluster_enter(unsigned host);

/*
 * cluster_save_variable records one of the variables that put programs on the device.
 * cluster_restore_variables sets those that a caller has removed. Both return 0 or a negative
 * errno.
 */
int cluster_save_variable(const char *name, const char *value);
int cluster_restore_variables(void);

/* Adds `verbena` and `verbena-on` to PATH, and names the latter to MPI's launchers. */
void cluster_offer_launcher(void);
