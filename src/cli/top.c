/* verbena top: rates on this host or across a cluster, and the ports that have a fault. */
#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/monitor_options.h"
#include "cli/secret.h"
#include "common/util/clock.h"
#include "common/util/log.h"
#include "monitor/model/json.h"
#include "monitor/model/when.h"
#include "monitor/server/server.h"
#include "monitor/sources/watch.h"
#include "monitor/views/views.h"

#define PROMETHEUS_PORT 9090
#define MAX_EXPORTERS 4096
#define LONGEST_TOKEN 16384

struct settings {
    struct monitor_local_options local;
    struct monitor_watch watch;
    uint64_t count;
    bool plain, json;
};

static int add_exporter(struct monitor_watch *watch, const char *text)
{
    struct monitor_url url;
    const char *problem =
        monitor_url_parse(&url, text, MONITOR_EXPORT_PORT, (const char *[]){"/metrics", NULL});

    if (problem)
        return cli_usage("--exporter '%s': %s", text, problem);
    for (size_t i = 0; i < watch->exporter_count; i++) {
        if (!strcmp(watch->exporters[i].instance, url.instance)) {
            free(url.base);
            return 0;
        }
    }
    watch->exporters = util_resize(watch->exporters, watch->exporter_count + 1, sizeof(url));
    watch->exporters[watch->exporter_count++] = url;
    if (watch->exporter_count > MAX_EXPORTERS)
        return cli_usage("more than %d exporters need --prometheus", MAX_EXPORTERS);
    return 0;
}

/* Takes one or more, parted by commas or blanks. */
static int add_exporters(struct monitor_watch *watch, const char *list)
{
    char *copy = monitor_format("%s", list), *state;
    const char *text = strtok_r(copy, ", \t\r\n", &state);
    int status = text ? 0 : cli_usage("--exporter needs HOST[:PORT] or a URL");

    for (; text && !status; text = strtok_r(NULL, ", \t\r\n", &state))
        status = add_exporter(watch, text);
    free(copy);
    return status;
}

static int prometheus_option(struct monitor_watch *watch)
{
    static const char *const pages[] = {"/api/v1/query", "/api/v1", "/graph", "/query", NULL};

    if (watch->prometheus.base)
        return cli_usage("--prometheus is given twice");
    const char *problem = monitor_url_parse(&watch->prometheus, optarg, PROMETHEUS_PORT, pages);
    return problem ? cli_usage("--prometheus '%s': %s", optarg, problem) : 0;
}

static int ca_option(struct monitor_access *access)
{
    FILE *file = fopen(optarg, "re");

    if (!file)
        return cli_fail("--ca-file: cannot read %s: %s", optarg, strerror(errno));
    fclose(file);
    access->ca_file = optarg;
    return 0;
}

static const char *skip_word(const char *text, const char *word)
{
    text += strspn(text, " \t");
    return strncasecmp(text, word, strlen(word)) ? text : text + strlen(word);
}

/* People also save the whole header, or the token in the quotes that JSON gave it. */
static int token_option(struct monitor_access *access)
{
    static char line[2 * LONGEST_TOKEN];
    int status = cli_read_secret(optarg, line, LONGEST_TOKEN);

    if (status)
        return status;
    const char *token = skip_word(skip_word(skip_word(line, "Authorization:"), "Bearer "), "");
    size_t length = strlen(token);
    if (length >= 2 && strchr("\"'", *token) && token[length - 1] == *token) {
        token++;
        length -= 2;
    }
    for (size_t i = 0; i < length; i++)
        if (token[i] <= ' ' || token[i] > '~' || token[i] == '"')
            length = 0;
    if (!length)
        return cli_fail("%s must hold the token alone: one word of ASCII", optarg);
    free(access->token);
    access->token = monitor_format("%.*s", (int)length, token);
    return 0;
}

/* A header may be a secret, so no message shows it. */
static int header_option(struct monitor_access *access)
{
    const char *name = optarg + strspn(optarg, " \t");
    size_t length = strcspn(name, ": \t=");
    const char *colon = name + length + strspn(name + length, " \t");
    const char *value = *colon == ':' ? colon + 1 + strspn(colon + 1, " \t") : "";
    size_t value_length = strcspn(value, "\r\n");

    while (value_length && strchr(" \t", value[value_length - 1]))
        value_length--;
    if (!length || !value_length || strcspn(name, "\r\n") < length ||
        value[value_length + strspn(value + value_length, " \t\r\n")])
        return cli_usage("--header takes 'Name: value', on one line");
    access->headers = util_resize(access->headers, access->header_count + 1, sizeof(char *));
    access->headers[access->header_count++] =
        monitor_format("%.*s: %.*s", (int)length, name, (int)value_length, value);
    return 0;
}

static int time_option(struct monitor_watch *watch)
{
    double now = (double)util_clock(CLOCK_REALTIME) / UTIL_SECOND;

    if (!monitor_parse_time(optarg, now, &watch->at) || watch->at <= 0)
        return cli_usage("--at takes a time such as 14:05, '2026-03-01 14:05', "
                         "2026-03-01T13:05:00Z, '15m ago' or a Unix time, not '%s'",
                         optarg);
    /* Allow for a server whose clock is ahead of ours. */
    return watch->at > now + 300 ? cli_usage("--at '%s' is in the future", optarg) : 0;
}

static int take_option(int option, char **argv, struct settings *settings)
{
    struct monitor_watch *watch = &settings->watch;

    switch (option) {
    case 'e':
        return add_exporters(watch, optarg);
    case 'p':
        return prometheus_option(watch);
    case 'H':
        return cli_pattern_option("--hosts", &watch->hosts, true);
    case 'C':
        return ca_option(&watch->access);
    case 'T':
        return token_option(&watch->access);
    case 'X':
        return header_option(&watch->access);
    case 'a':
        return time_option(watch);
    case 'w':
        return cli_duration_option("--window", 1, &watch->window);
    case 't':
        return cli_duration_option("--timeout", 0.1, &watch->timeout);
    case 'i':
        return cli_duration_option("--interval", 0.1, &watch->interval);
    case 'c':
        settings->plain = true;
        return cli_count_option(&settings->count);
    case 'j':
        settings->json = true;
        UTIL_FALLTHROUGH;
    case 'o':
        settings->plain = true;
        return 0;
    default:
        return cli_local_option(option, argv, &settings->local);
    }
}

/* Refuses options that do not go together, and fills in the defaults. */
static int settle(struct settings *settings)
{
    struct monitor_watch *watch = &settings->watch;
    const struct monitor_local_options *local = &settings->local;
    bool server = watch->prometheus.base;

    if (server && watch->exporter_count)
        return cli_usage("give either --prometheus or --exporter");
    if (!server && (watch->at || watch->window))
        return cli_usage("%s needs --prometheus, which keeps the past",
                         watch->at ? "--at" : "--window");
    if ((server || watch->exporter_count) &&
        (local->sysfs || local->include.given || local->exclude.given))
        return cli_usage("--sysfs and --device-* are for this host; give them to the exporters");
    if (!server && !watch->exporter_count &&
        (watch->access.ca_file || watch->access.token || watch->access.header_count))
        return cli_usage("--ca-file, --token-file and --header need --prometheus or --exporter");
    watch->window = watch->window ? watch->window : 120;
    watch->timeout = watch->timeout ? watch->timeout : server ? 15 : 4;
    watch->interval = watch->interval ? watch->interval : server ? 5 : 1;
    return 0;
}

static void print(const struct settings *settings, const struct monitor_snapshot *snapshot)
{
    if (settings->json) {
        monitor_json_write_cluster(snapshot, stdout);
        return;
    }
    char *summary = monitor_watch_summary(&settings->watch, snapshot);
    printf("%s\n\n", summary);
    free(summary);
    for (int view = 0; view < MONITOR_VIEWS; view++)
        if (view != MONITOR_VIEW_ENDPOINTS &&
            (view != MONITOR_VIEW_HOSTS || !settings->watch.local))
            monitor_view_print(view, snapshot, stdout);
}

static int report(const struct settings *settings)
{
    const struct monitor_watch *watch = &settings->watch;
    bool failed = false;
    uint64_t last = util_now();
    struct monitor_snapshot *snapshot =
        watch->prometheus.base ? NULL : monitor_watch_read(watch, NULL, "", &failed);

    for (uint64_t i = 0; (!settings->count || i < settings->count) && !fflush(stdout); i++) {
        struct monitor_snapshot *before = snapshot;

        if (before)
            monitor_sleep(watch->interval - (double)(util_now() - last) / UTIL_SECOND);
        last = util_now();
        snapshot = monitor_watch_read(watch, before, "", &failed);
        monitor_snapshot_free(before);
        if (!failed || !watch->prometheus.base)
            print(settings, snapshot);
        if (*snapshot->note)
            util_log("%s", snapshot->note);
    }
    monitor_snapshot_free(snapshot);
    return failed ? CLI_FAILED : CLI_DONE;
}

static int top_main(int argc, char **argv)
{
    static const struct option options[] = {
        CLI_LOCAL_OPTIONS,
        {"exporter", required_argument, NULL, 'e'},
        {"prometheus", required_argument, NULL, 'p'},
        {"ca-file", required_argument, NULL, 'C'},
        {"token-file", required_argument, NULL, 'T'},
        {"header", required_argument, NULL, 'X'},
        {"hosts", required_argument, NULL, 'H'},
        {"at", required_argument, NULL, 'a'},
        {"window", required_argument, NULL, 'w'},
        {"timeout", required_argument, NULL, 't'},
        {"interval", required_argument, NULL, 'i'},
        {"count", required_argument, NULL, 'c'},
        {"once", no_argument, NULL, 'o'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    static struct settings settings = {.count = 1};
    struct monitor_watch *watch = &settings.watch;
    int status = 0;

    for (int option;
         !status && (option = getopt_long(argc, argv, ":i:c:h", options, NULL)) != -1;) {
        if (option == 'h')
            return cli_help();
        status = take_option(option, argv, &settings);
    }
    for (; !status && optind < argc; optind++)
        status = watch->exporter_count ? add_exporters(watch, argv[optind])
                                       : cli_usage("unexpected argument '%s'", argv[optind]);
    if (status || (status = settle(&settings)))
        return status;

    setlocale(LC_CTYPE, "");
    monitor_raise_descriptor_limit();
    if (!watch->prometheus.base && !watch->exporter_count &&
        !(watch->local = monitor_local_open(&settings.local)))
        return CLI_FAILED;
    if (settings.plain || !isatty(STDOUT_FILENO) || !isatty(STDIN_FILENO))
        return report(&settings);
    /* Exit handlers would pull libraries from under a request that is still on its way. */
    _exit(monitor_screen_run(watch) ? CLI_DONE : CLI_FAILED);
}

CLI_COMMAND(
        .name = "top", .summary = "Watch RDMA traffic live, on this host or across a cluster",
        .rank = 80, .main = top_main,
        .help =
            "Usage: verbena top [OPTIONS]\n"
            "\n"
            "Show rates by host, port, pair of hosts, process and QP, rank the faults, causes\n"
            "first, and say what was not seen. Press ? for the keys. Piped, it prints one report.\n"
            "\n"
            "Options:\n"
            "  --exporter URL...       Read these exporters (HOST[:PORT] will do).\n"
            "  --prometheus URL        Read all that this server scrapes.\n"
            "  --ca-file FILE          Trust the CA certificates in FILE (PEM).\n"
            "  --token-file FILE       Send the bearer token in FILE.\n"
            "  --header HEADER         Also send 'Name: value'. It may be repeated.\n"
            "  --hosts LIST            Show only these: Slurm's node[1-12], or a whole-name "
            "regex.\n"
            "  --at TIME               Show a past time: 14:05, '15m ago', 2026-03-01T13:05Z.\n"
            "  --window TIME           What Prometheus's rates cover (default 2m).\n"
            "  -i, --interval TIME     The time between refreshes (default 1s; Prometheus 5s).\n"
            "  --timeout TIME          The wait for one answer (default 4s; Prometheus 15s).\n"
            "  --once                  Print one report as plain text.\n"
            "  -c, --count N           Print N reports (0 for no end).\n"
            "  --json                  Print each report as one line of JSON.\n" CLI_LOCAL_HELP "\n"
            "Examples:\n"
            "  verbena top\n"
            "  verbena top --exporter node1 node2 node3\n"
            "  verbena top --prometheus http://prometheus:9090 --hosts 'gpu.*' --at 14:05\n");
