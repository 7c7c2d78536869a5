/* verbena ping: which RDMA paths work between two hosts. */
#include "cli/ping/ping.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/device.h"
#include "cli/settings.h"
#include "common/util/text.h"

struct request {
    struct config config;
    bool serve, json, our_device;
    const char *listen, *dscp;
};

static int parse(int argc, char **argv, struct request *request)
{
    struct option options[CONFIG_SETTINGS + 6] = {
        [CONFIG_SETTINGS] = {"serve", no_argument, NULL, 's'},
        {"listen", required_argument, NULL, 'l'},
        {"dscp", required_argument, NULL, 'd'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
    };

    config_options(options);
    if (!config_from_environment(&request->config))
        return cli_usage("%s", request->config.problem);
    for (int code; (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (code == 'h')
            return cli_help();
        if (code == '?' || code == ':')
            return cli_bad_option(code, argv);
        if (code >= CONFIG_OPTION && !config_set_option(&request->config, code, optarg))
            return cli_usage("%s", request->config.problem);
        request->our_device |= code >= CONFIG_OPTION;
        request->serve |= code == 's';
        request->json |= code == 'j';
        request->listen = code == 'l' ? optarg : request->listen;
        request->dscp = code == 'd' ? optarg : request->dscp;
    }
    if (argc - optind != !request->serve)
        return cli_usage("give either --serve or one HOST");
    if (request->serve ? request->dscp : request->listen)
        return cli_usage(request->serve ? "--dscp is for the client" : "--listen needs --serve");
    return cli_check_settings(&request->config);
}

static void stop(int number UTIL_UNUSED)
{
    _exit(CLI_DONE);
}

static int serve(struct request *request, char **argv)
{
    const char *text = request->listen ? request->listen : "";
    struct sockaddr_storage address;
    char port[32];

    /* A number alone is a port, though the resolver would take it for an address. */
    snprintf(port, sizeof(port), ":%s", text);
    const char *problem = util_endpoint_parse(
        *text && !text[strspn(text, "0123456789")] ? port : text, "::", PING_PORT, &address);
    if (problem)
        return cli_usage("--listen '%s': %s", text, problem);
    int status = cli_choose_device(&request->config, request->our_device, argv);
    if (status)
        return status;
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    ping_serve(&address);
    return CLI_FAILED;
}

static void explain_no_path(struct ping_survey *survey)
{
    const struct ping_gid *ours = survey->local.items, *theirs = survey->remote.items;

    snprintf(survey->problem, sizeof(survey->problem),
             "the two hosts have no GIDs of one type and IP version: this one has %s on %s (%s), "
             "and the server %s on %s (%s)",
             ping_kind_name(ours), ours->device, util_address_text(&ours->address).text,
             ping_kind_name(theirs), theirs->device, util_address_text(&theirs->address).text);
}

static int measure(struct request *request, const char *host, char **argv)
{
    static struct ping_survey survey;
    uint64_t dscp = PING_DSCP;

    if (request->dscp && !util_text_number(request->dscp, 63, &dscp))
        return cli_usage("--dscp takes a number from 0 to 63, which is a quarter of the traffic "
                         "class, not '%s'",
                         request->dscp);
    survey.dscp = (unsigned)dscp;
    const char *problem = util_endpoint_parse(host, NULL, PING_PORT, &survey.server);
    int status =
        problem ? CLI_DONE : cli_choose_device(&request->config, request->our_device, argv);
    if (status)
        return status;
    char shown[256];
    if (problem)
        snprintf(survey.problem, sizeof(survey.problem), "cannot find '%s': %s",
                 util_text_printable(shown, sizeof(shown), host, strlen(host)), problem);
    else
        ping_measure(&survey);
    if (!*survey.problem && !survey.path_count)
        explain_no_path(&survey);
    ping_judge(&survey);
    if (ping_report(&survey, request->json, stdout))
        return CLI_DONE;
    return *survey.problem ? cli_fail("%s", survey.problem) : CLI_FAILED;
}

static int ping_main(int argc, char **argv)
{
    static struct request request;
    int status = parse(argc, argv, &request);

    if (status != CLI_GO_ON)
        return status;
    return request.serve ? serve(&request, argv) : measure(&request, argv[optind], argv);
}

CLI_COMMAND(.name = "ping",
            .summary = "Find which RDMA paths work between two hosts, or why none does", .rank = 95,
            .main = ping_main,
            .help =
                "Usage: verbena ping --serve [--listen ADDR:PORT]\n"
                "       verbena ping [--dscp N] [--json] HOST[:PORT]\n"
                "\n"
                "Try each device, GID and size between this host and one that runs --serve.\n"
                "End with what to use, or with the cause. On a host with no RDMA device, or with\n"
                "any option of 'verbena run', Verbena's own is used.\n"
                "\n"
                "Options:\n"
                "  --serve                 Answer other hosts, until interrupted.\n"
                "  --listen ADDR:PORT      Where to (default: every address, TCP port 9792).\n"
                "  --dscp N                The DSCP that the probes carry (default 26).\n"
                "  --json                  Print the result as one line of JSON.\n"
                "\n"
                "Examples:\n"
                "  verbena ping --serve\n"
                "  verbena ping node2\n");
