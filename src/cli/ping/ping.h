/* Which RDMA paths work between two hosts, on plain verbs. docs/commands/ping.md has the rules. */
#pragma once

#include <stdio.h>

#include "cli/ping/protocol.h"

#define PING_PORT 9792
#define PING_DSCP 26 /* the class that RoCE usually has */
#define PING_SIZES 6

/* From the best. */
enum ping_verdict {
    PING_OK,
    PING_DSCP_REWRITTEN,
    PING_LOSS,
    PING_LARGE_LOST,
    PING_MTU_DIFFERS,
    PING_ONE_WAY,
    PING_PORT_BLOCKED,
    PING_UNREACHABLE,
    PING_NO_ROUTE,
    PING_PORT_DOWN,
    PING_FAILED,
};

/* The probes of one size. */
struct ping_step {
    unsigned size, sent, arrived, answered;
    uint64_t min_ns, max_ns, total_ns;
};

struct ping_path {
    const struct ping_gid *local, *remote;
    bool named; /* between the addresses of the control connection */
    bool near;  /* within one IP subnet */
    /* What was measured. */
    int local_error, remote_error; /* errno values: why that end cannot send */
    bool arrives, returns;         /* anything got there; anything came from there */
    bool tcp_passes;               /* asked only if one of those is false */
    int dscp_there, dscp_back;     /* as received; -1 if unknown */
    struct ping_step steps[PING_SIZES];
    unsigned step_count;
    /* What it means. */
    enum ping_verdict verdict;
    bool needed; /* the two ends are meant to reach each other */
};

struct ping_survey {
    struct sockaddr_storage server;
    unsigned dscp;
    struct ping_gids local, remote;
    struct ping_path paths[PING_MAX_PATHS];
    unsigned path_count, untried_count;
    char problem[512]; /* why the survey could not be made, or "" */
};

/* server.c. Returns only after a failure, having said why. */
void ping_serve(const struct sockaddr_storage *wanted);

/* client.c. Fills in a zeroed survey that has its server and DSCP. */
void ping_measure(struct ping_survey *survey);

/* paths.c. The addresses are the two ends of the control connection. */
void ping_choose_paths(struct ping_survey *survey, const struct in6_addr *ours,
                       const struct in6_addr *theirs);
void ping_judge(struct ping_survey *survey);
bool ping_is_routable(const struct ping_gid *gid); /* its packets are IP that a router forwards */
struct ping_step ping_path_total(const struct ping_path *path);
unsigned ping_largest_size(const struct ping_path *path); /* that was answered, or 0 */

static inline bool ping_connects(const struct ping_path *path)
{
    return path->arrives && path->returns;
}

static inline bool ping_is_broken(const struct ping_path *path)
{
    return path->needed && path->verdict != PING_OK;
}

/* report.c. Returns whether all is well. */
bool ping_report(const struct ping_survey *survey, bool json, FILE *out);
const char *ping_kind_name(const struct ping_gid *gid);
