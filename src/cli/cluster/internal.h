/*
 * Building a cluster. It happens in the cluster's first process, whose end undoes it all, so a step
 * that fails says why and exits.
 */
#pragma once

#include <sched.h>

#include "cli/cluster/cluster.h"

#define CLUSTER_INTERFACE_NAME "eth%u"
#define CLUSTER_BIN HOST_CLUSTER_FOLDER "/bin"
#define CLUSTER_LAUNCHER CLUSTER_BIN "/verbena-on"
/* A symbolic link to one of a host's namespaces. */
#define CLUSTER_NAMESPACE HOST_CLUSTER_FOLDER "/" CLUSTER_HOST_NAME ".%s"
#define CLUSTER_NAMESPACES         \
    {                              \
        "net", "uts", "ipc", "mnt" \
    }

/* steps.c */

struct cluster_text {
    char text[128];
};

struct cluster_text cluster_text(const char *format, ...) UTIL_PRINTF(1, 2);

/* Says that `step` failed with errno. */
void cluster_report(const char *step);

/* Returns a system call's result, unless it is negative. */
int cluster_must(long result, const char *step);

/* Writes a whole file, or a setting of the kernel's. Returns 0, or -1 with errno. */
int cluster_write(const char *path, const char *text);

/* hosts.c */

/* Call it in new mount and network namespaces. The process is left in those of the last host. */
void cluster_build(const struct cluster_plan *plan);

/* rails.c */

struct mnl_socket;

/* Makes a bridge for each rail in the present network namespace, and returns a socket there. */
struct mnl_socket *cluster_make_switch(const struct cluster_plan *plan);

/* Joins the present network namespace to each rail. */
void cluster_plug_in(const struct cluster_plan *plan, struct mnl_socket *to_switch, unsigned host);

/* Waits until every port forwards, and closes the socket. */
void cluster_await_switch(const struct cluster_plan *plan, struct mnl_socket *to_switch);

/* enter.c */

/* Notes the working directory, which a change of mount namespace loses. */
void cluster_keep_directory(void);
