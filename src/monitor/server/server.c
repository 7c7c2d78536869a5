/*
 * The calling thread takes in sFlow. Another admits new processes, which it may have to wait for.
 * web.c's threads answer requests.
 */
#include "monitor/server/server.h"

#include <linux/sock_diag.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>

#include "common/counters/reader.h"
#include "common/util/clock.h"
#include "common/util/endpoint.h"
#include "common/util/log.h"
#include "common/util/sys.h"
#include "monitor/model/json.h"
#include "monitor/model/metrics.h"
#include "monitor/server/web.h"
#include "monitor/sources/sflow.h"

#define MIN_DESCRIPTORS 32
#define SFLOW_BUFFER (16 << 20)
#define SFLOW_BATCH 64
#define HOUSEKEEPING_SECONDS 5

struct server {
    const struct monitor_server_options *options;
    struct monitor_local *local;
    int signals, seat, sflow_socket;
    pthread_mutex_t sflow_lock;
    struct monitor_sflow *sflow;
};

static double unix_time(void)
{
    return (double)util_clock(CLOCK_REALTIME) / UTIL_SECOND;
}

static void write_sflow_statistics(const struct server *server,
                                   const struct monitor_sflow_statistics *counts, FILE *out)
{
    uint32_t memory[SK_MEMINFO_VARS] = {0};
    socklen_t size = sizeof(memory);

    getsockopt(server->sflow_socket, SOL_SOCKET, SO_MEMINFO, memory, &size);
    const struct {
        const char *name, *help;
        uint64_t value;
    } all[] = {
        {"sflow_datagrams", "Datagrams received.", counts->datagrams},
        {"sflow_malformed_datagrams", "Datagrams dropped as not sFlow 5.", counts->malformed},
        {"sflow_dropped_datagrams", "Datagrams lost to a full socket.", memory[SK_MEMINFO_DROPS]},
        {"sflow_flow_samples", "Sampled packets received.", counts->flow_samples},
        {"sflow_rdma_samples", "Sampled packets that were RoCE.", counts->rdma_samples},
        {"sflow_polled_samples", "Counter samples received.", counts->counter_samples},
        {"sflow_over_limit", "Times that a table had no room.", counts->over_limit},
    };
    for (size_t i = 0; i < UTIL_COUNT(all); i++)
        monitor_metrics_write_counter(all[i].name, all[i].help, all[i].value, out);
}

static void write_metrics(void *context, FILE *out)
{
    struct server *server = context;
    struct monitor_snapshot *snapshot = monitor_local_read(server->local, false);

    if (server->sflow) {
        pthread_mutex_lock(&server->sflow_lock);
        struct monitor_sflow_statistics counts =
            monitor_sflow_read(server->sflow, snapshot, monitor_host_get(snapshot, ""));
        pthread_mutex_unlock(&server->sflow_lock);
        write_sflow_statistics(server, &counts, out);
    }
    monitor_metrics_write(snapshot, out);
    monitor_snapshot_free(snapshot);
}

static void write_details(void *context, FILE *out)
{
    struct server *server = context;
    struct monitor_snapshot *snapshot = monitor_local_read(server->local, true);

    monitor_jobs_find(snapshot);
    monitor_json_write_host(snapshot, out);
    monitor_snapshot_free(snapshot);
}

static struct util_endpoint_text name_of(const struct sockaddr_storage *address)
{
    uint16_t port;
    struct in6_addr ip = util_address_of((const struct sockaddr *)address, &port);

    return util_endpoint_text(&ip, port);
}

static struct util_endpoint_text bound_name(int fd)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof(address);

    getsockname(fd, (struct sockaddr *)&address, &size);
    return name_of(&address);
}

static int open_socket(const struct sockaddr_storage *address, int type)
{
    int fd = socket(address->ss_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int yes = 1, buffer = SFLOW_BUFFER;

    if (fd >= 0 && type == SOCK_STREAM)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    else if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof(buffer)))
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof(buffer));
    if (fd >= 0 && !bind(fd, (const struct sockaddr *)address, sizeof(*address)) &&
        (type != SOCK_STREAM || !listen(fd, SOMAXCONN)))
        return fd;
    int error = errno;
    util_log("cannot listen on %s %s: %s", type == SOCK_STREAM ? "TCP" : "UDP",
             name_of(address).text, strerror(error));
    util_close(&fd);
    return -error;
}

static void receive_sflow(struct server *server)
{
    static uint8_t datagram[65536];
    double now = unix_time();

    for (int i = 0; i < SFLOW_BATCH; i++) {
        struct sockaddr_storage from;
        socklen_t size = sizeof(from);
        ssize_t length = recvfrom(server->sflow_socket, datagram, sizeof(datagram), 0,
                                  (struct sockaddr *)&from, &size);
        if (length < 0)
            return;
        struct in6_addr sender = util_address_of((struct sockaddr *)&from, NULL);
        pthread_mutex_lock(&server->sflow_lock);
        monitor_sflow_take(server->sflow, datagram, length, &sender, now);
        pthread_mutex_unlock(&server->sflow_lock);
    }
}

/* Waits for `fd` or the time for housekeeping. False once a signal, which stays pending, came. */
static bool await(const struct server *server, int fd)
{
    struct pollfd watched[] = {{server->signals, POLLIN, 0}, {fd, POLLIN, 0}};

    poll(watched, UTIL_COUNT(watched), HOUSEKEEPING_SECONDS * 1000);
    return !watched[0].revents;
}

static void *admit_processes(void *context)
{
    const struct server *server = context;

    while (await(server, server->seat))
        monitor_local_admit(server->local, server->seat);
    return NULL;
}

static void collect_sflow(struct server *server)
{
    for (uint64_t tidied = util_now(); await(server, server->sflow_socket);) {
        if (!server->sflow)
            continue;
        receive_sflow(server);
        if (util_now() - tidied < HOUSEKEEPING_SECONDS * UTIL_SECOND)
            continue;
        tidied = util_now();
        pthread_mutex_lock(&server->sflow_lock);
        monitor_sflow_expire(server->sflow, unix_time());
        pthread_mutex_unlock(&server->sflow_lock);
    }
}

/* Takes over `listener`. */
static int run(struct server *server, int listener)
{
    static const char signpost[] = "This is verbena export. Its metrics are at /metrics.\n";
    const struct monitor_route routes[] = {
        {"/metrics", "text/plain; version=0.0.4; charset=utf-8", write_metrics, NULL, 200},
        server->options->details
            ? (struct monitor_route){"/stat", "application/json", write_details, NULL, 200}
            : (struct monitor_route){"/stat", .text = MONITOR_NO_DETAILS, .status = 404},
        {"/health", .text = "ok\n", .status = 200},
        {"/healthz", .text = "ok\n", .status = 200},
        {"/-/healthy", .text = "ok\n", .status = 200},
        {"/", .text = signpost, .status = 200},
        {NULL, .text = signpost, .status = 404},
    };
    struct util_endpoint_text name = bound_name(listener);
    pthread_t admitter;

    struct monitor_web *web = monitor_web_start(listener, routes, server);
    int error = web ? -pthread_create(&admitter, NULL, admit_processes, server) : -EAGAIN;
    /* Programs that are already running must be known before they end. */
    monitor_snapshot_free(monitor_local_read(server->local, false));
    if (error) {
        util_log("cannot start the threads that serve %s", name.text);
    } else {
        util_log("serving metrics on http://%s/metrics", name.text);
        if (server->sflow)
            util_log("collecting sFlow on %s", bound_name(server->sflow_socket).text);
        collect_sflow(server);
        pthread_join(admitter, NULL);
    }
    if (web)
        monitor_web_stop(web);
    return error;
}

int monitor_serve(struct monitor_local *local, const struct monitor_server_options *options)
{
    struct server server = {options, local, -1, -1, -1, PTHREAD_MUTEX_INITIALIZER, NULL};
    sigset_t ending;

    if (sysconf(_SC_OPEN_MAX) < MIN_DESCRIPTORS) {
        util_log("cannot serve with a limit of %ld open files: raise 'ulimit -n' to at least %d",
                 sysconf(_SC_OPEN_MAX), MIN_DESCRIPTORS);
        return -EMFILE;
    }
    if (options->sflow.ss_family != AF_UNSPEC) {
        server.sflow_socket = open_socket(&options->sflow, SOCK_DGRAM);
        if (server.sflow_socket < 0)
            return server.sflow_socket;
        server.sflow = monitor_sflow_new();
    }
    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &ending, NULL);
    server.signals = signalfd(-1, &ending, SFD_CLOEXEC);
    server.seat = counters_seat_open();
    if (server.seat < 0)
        util_log("%d exporters of this user run here already, so this one counts a "
                 "program only if a scrape finds it running",
                 COUNTERS_EXPORT_SEATS);

    int listener = open_socket(&options->listen, SOCK_STREAM);
    int result = listener < 0 ? listener : run(&server, listener);
    if (server.sflow)
        monitor_sflow_free(server.sflow);
    util_close(&server.sflow_socket);
    util_close(&server.seat);
    util_close(&server.signals);
    return result;
}
