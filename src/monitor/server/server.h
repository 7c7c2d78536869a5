/* The exporter: serves this host's metrics over HTTP, and collects sFlow. */
#pragma once

#include <sys/socket.h>

#include "monitor/sources/local.h"

#define MONITOR_EXPORT_PORT 9791
#define MONITOR_NO_DETAILS "This exporter serves nothing about single programs without --details.\n"

struct monitor_server_options {
    struct sockaddr_storage listen;
    struct sockaddr_storage sflow; /* AF_UNSPEC for none */
    bool details;                  /* serve /stat */
};

/* Serves until SIGINT or SIGTERM. Returns 0 or, having said why, a negative errno. */
int monitor_serve(struct monitor_local *local, const struct monitor_server_options *options);
