/* verbena stat: this host's ports, processes, QPs and endpoints. */
#include <locale.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/monitor_options.h"
#include "common/util/log.h"
#include "monitor/model/json.h"
#include "monitor/model/when.h"
#include "monitor/views/views.h"

struct settings {
    struct monitor_local_options local;
    double interval;
    uint64_t count;
    bool json;
};

static void print(struct monitor_snapshot *snapshot, bool json)
{
    monitor_jobs_find(snapshot);
    if (json) {
        monitor_json_write_host(snapshot, stdout);
        return;
    }
    if (!monitor_view_print(MONITOR_VIEW_PORTS, snapshot, stdout))
        puts("No RDMA device: there is no adapter, and no program of yours runs on Verbena.");
    monitor_view_print(MONITOR_VIEW_JOBS, snapshot, stdout);
    monitor_view_print(MONITOR_VIEW_PROCESSES, snapshot, stdout);
    monitor_view_print(MONITOR_VIEW_QPS, snapshot, stdout);
    monitor_view_print(MONITOR_VIEW_ENDPOINTS, snapshot, stdout);
    monitor_each (struct monitor_port, port, &snapshot->ports)
        if (!strcmp(port->lacks, MONITOR_NO_ANSWER))
            util_log("not seen: counters of %s/%u, as its driver does not answer", port->device,
                     port->number);
    for (unsigned i = 0; i < snapshot->unseen_count; i++)
        util_log("not seen: %s", snapshot->unseen[i]);
    if (*snapshot->note)
        util_log("%s", snapshot->note);
}

static int report(const struct settings *settings)
{
    struct monitor_local *local = monitor_local_open(&settings->local);

    if (!local)
        return CLI_FAILED;
    struct monitor_snapshot *snapshot = monitor_local_read(local, true);
    if (!settings->interval)
        print(snapshot, settings->json);
    for (uint64_t i = 0; settings->interval && (!settings->count || i < settings->count); i++) {
        struct monitor_snapshot *before = snapshot;

        monitor_sleep(settings->interval);
        snapshot = monitor_local_read(local, true);
        monitor_compute_rates(snapshot, before);
        monitor_snapshot_free(before);
        print(snapshot, settings->json);
        if (fflush(stdout))
            break;
    }
    monitor_snapshot_free(snapshot);
    monitor_local_close(local);
    return CLI_DONE;
}

static int stat_main(int argc, char **argv)
{
    static const struct option options[] = {
        CLI_LOCAL_OPTIONS,
        {"interval", required_argument, NULL, 'i'},
        {"count", required_argument, NULL, 'c'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    static struct settings settings = {.count = 1};

    for (int option; (option = getopt_long(argc, argv, ":i:c:h", options, NULL)) != -1;) {
        int status = 0;

        if (option == 'h')
            return cli_help();
        if (option == 'j')
            settings.json = true;
        else if (option == 'i')
            status = cli_duration_option("--interval", 0.1, &settings.interval);
        else if (option == 'c')
            status = cli_count_option(&settings.count);
        else
            status = cli_local_option(option, argv, &settings.local);
        if (status)
            return status;
    }
    if (optind < argc)
        return cli_usage("unexpected argument '%s'", argv[optind]);
    if (settings.count != 1 && !settings.interval)
        settings.interval = 1;
    setlocale(LC_CTYPE, "");
    return report(&settings);
}

CLI_COMMAND(.name = "stat", .summary = "Show this host's RDMA ports, processes, QPs and endpoints",
            .rank = 70, .main = stat_main,
            .help =
                "Usage: verbena stat [OPTIONS]\n"
                "\n"
                "Show the ports, jobs, processes, queue pairs and CM endpoints of adapters and\n"
                "of Verbena's devices. On an adapter, a program's traffic shows if it runs under\n"
                "'verbena trace'. Root sees every user's programs. '-' means unknown.\n"
                "\n"
                "Options:\n"
                "  -i, --interval TIME     Show rates over TIME instead of totals.\n"
                "  -c, --count N           Report N intervals (default 1; 0 for no end).\n"
                "  --json                  Print each report as one line of JSON.\n" CLI_LOCAL_HELP
                "\n"
                "Examples:\n"
                "  verbena stat\n"
                "  verbena stat --interval 2s --count 0\n"
                "  verbena stat --json | jq '.qps[] | {qp, command, peer, tx_bytes}'\n");
