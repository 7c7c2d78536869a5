/* verbena export: this host's counters, and switches' sFlow, as Prometheus metrics. */
#include <stdlib.h>
#include <verbena/wire.h>

#include "cli/cli.h"
#include "cli/monitor_options.h"
#include "common/util/endpoint.h"
#include "monitor/model/metrics.h"
#include "monitor/server/server.h"

struct settings {
    struct monitor_local_options local;
    struct monitor_server_options server;
    bool once, details, no_details;
};

static int address_option(const char *name, const char *text, uint16_t default_port,
                          struct sockaddr_storage *address)
{
    /* A number alone is a port, though the resolver would take it for an address. */
    char *spelt =
        monitor_format("%s%s", *text && !text[strspn(text, "0123456789")] ? ":" : "", text);
    const char *problem = util_endpoint_parse(spelt, "127.0.0.1", default_port, address);

    free(spelt);
    return problem ? cli_usage("%s '%s': %s", name, text, problem) : 0;
}

static int take_option(int option, char **argv, struct settings *settings)
{
    switch (option) {
    case 'l':
        return address_option("--listen", optarg, MONITOR_EXPORT_PORT, &settings->server.listen);
    case 's':
        return address_option("--sflow", optarg, VERBENA_SFLOW_PORT, &settings->server.sflow);
    case 'n':
        settings->local.host_name = optarg;
        return *optarg && strlen(optarg) < MONITOR_HOST_NAME
                   ? 0
                   : cli_usage("--host-name takes 1 to %d bytes", MONITOR_HOST_NAME - 1);
    case 'd':
        settings->details = true;
        return 0;
    case 'D':
        settings->no_details = true;
        return 0;
    case 'o':
        settings->once = true;
        return 0;
    default:
        return cli_local_option(option, argv, &settings->local);
    }
}

static int run(const struct settings *settings)
{
    struct monitor_local *local = monitor_local_open(&settings->local);
    int error = 0;

    if (!local)
        return CLI_FAILED;
    if (settings->once) {
        struct monitor_snapshot *snapshot = monitor_local_read(local, false);

        monitor_metrics_write(snapshot, stdout);
        monitor_snapshot_free(snapshot);
    } else {
        error = monitor_serve(local, &settings->server);
    }
    monitor_local_close(local);
    return error ? CLI_FAILED : CLI_DONE;
}

static int export_main(int argc, char **argv)
{
    static const struct option options[] = {
        CLI_LOCAL_OPTIONS,
        {"listen", required_argument, NULL, 'l'},
        {"sflow", required_argument, NULL, 's'},
        {"host-name", required_argument, NULL, 'n'},
        {"details", no_argument, NULL, 'd'},
        {"no-details", no_argument, NULL, 'D'},
        {"once", no_argument, NULL, 'o'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    static struct settings settings;
    int status =
        address_option("--listen", "127.0.0.1", MONITOR_EXPORT_PORT, &settings.server.listen);

    for (int option; !status && (option = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (option == 'h')
            return cli_help();
        status = take_option(option, argv, &settings);
    }
    if (status)
        return status;
    if (optind < argc)
        return cli_usage("unexpected argument '%s'", argv[optind]);
    if (settings.once && settings.server.sflow.ss_family != AF_UNSPEC)
        return cli_usage("--sflow needs time to collect, which --once does not give it");
    settings.server.details = settings.local.by_command = settings.details && !settings.no_details;
    return run(&settings);
}

CLI_COMMAND(.name = "export", .summary = "Serve RDMA counters and switches' sFlow to Prometheus",
            .rank = 90, .main = export_main,
            .help =
                "Usage: verbena export [OPTIONS]\n"
                "\n"
                "Serve Prometheus metrics at /metrics and a health check at /health. As root it\n"
                "counts every user's programs, in totals by port and by peer host.\n"
                "\n"
                "Options:\n"
                "  --listen ADDR:PORT      Where to serve (default 127.0.0.1:9791).\n"
                "  --sflow ADDR:PORT       Also collect switches' sFlow (usual port 6343).\n"
                "  --host-name NAME        The name that the cluster view shows.\n"
                "  --details               Also serve programs' names, pids, users, jobs, pods,\n"
                "                          endpoints and QPs, to whoever reaches the port.\n"
                "  --no-details            Do not: the default. It overrides --details.\n"
                "  --once                  Print the metrics and exit.\n" CLI_LOCAL_HELP "\n"
                "Examples:\n"
                "  verbena export --once\n"
                "  verbena export --listen 0.0.0.0:9791 --sflow 0.0.0.0:6343\n");
