/* verbena analyze */
#include "inspect/analyze.h"

#include <getopt.h>

#include "cli/cli.h"

static const char help[] =
    "Usage: verbena analyze FILE [--json] [--html FILE] [--fail-on SEVERITY] [FILTER]\n"
    "\n"
    "Report a capture's RDMA connections, their goodput and latency, and what went wrong:\n"
    "loss, timeouts, RNR waits, congestion and errors, apart from what the capture itself\n"
    "missed or doubled. FILE is pcap or pcapng, gzipped or not; - is standard input.\n"
    "\n"
    "Options:\n"
    "  --json                  Print the report as one JSON object.\n"
    "  --html FILE             Also write a self-contained page with timelines and message\n"
    "                          ladders.\n"
    "  --fail-on SEVERITY      Exit with 1 if a finding is at least so bad: info, warning\n"
    "                          or error.\n"
    "\n"
    "FILTER is as for 'verbena dump'. Keep both directions of a connection in it.\n"
    "\n"
    "Examples:\n"
    "  verbena analyze trace.pcap --html report.html\n"
    "  verbena analyze trace.pcap.gz --fail-on warning host 10.0.0.7\n";

#define NEVER (INSPECT_ERROR + 1)

struct request {
    struct inspect_analyze_options options;
    const char *file;
    unsigned fail_on;
    bool help;
};

static unsigned severity_named(const char *name)
{
    unsigned severity = INSPECT_INFO;

    if (!strcasecmp(name, "warn"))
        return INSPECT_WARNING;
    while (severity < NEVER && strcasecmp(name, inspect_severity_name(severity)) != 0)
        severity++;
    return severity;
}

static int parse(struct request *request, int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'J'},
        {"html", required_argument, NULL, 'H'},
        {"fail-on", required_argument, NULL, 'F'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };

    for (int option; (option = getopt_long(argc, argv, ":r:h", options, NULL)) != -1;) {
        if (option == '?' || option == ':')
            return cli_bad_option(option, argv);
        if ((request->help = option == 'h'))
            return CLI_DONE;
        request->options.json |= option == 'J';
        if (option == 'r') /* out of habit from dump */
            request->file = optarg;
        if (option == 'H')
            request->options.html = optarg;
        if (option == 'F' && (request->fail_on = severity_named(optarg)) == NEVER)
            return cli_usage("--fail-on takes info, warning or error, not '%s'", optarg);
    }
    if (!request->file && optind == argc)
        return cli_usage("name the capture to analyze");
    if (!request->file)
        request->file = argv[optind++];
    if (request->options.json && request->options.html && !strcmp(request->options.html, "-"))
        return cli_usage("--html - leaves no room on standard output for --json");
    return CLI_DONE;
}

static int analyze_main(int argc, char **argv)
{
    struct request request = {.fail_on = NEVER};
    struct inspect_problem problem = {0};
    size_t found[NEVER] = {0}, failing = 0;
    int status = parse(&request, argc, argv);

    if (status || request.help)
        return status ? status : cli_help();
    inspect_catch_signals();

    struct inspect_filter *filter = inspect_filter_parse(argv + optind, argc - optind, &problem);
    struct inspect_source *source = filter ? inspect_open_file(request.file, &problem) : NULL;

    if (!source || !inspect_analyze(source, filter, &request.options, found, &problem))
        status = (problem.usage ? cli_usage : cli_fail)("%s", problem.text);
    for (unsigned severity = request.fail_on; severity < NEVER; severity++)
        failing += found[severity];
    if (!status && failing)
        status = cli_fail("%s of severity %s or worse",
                          inspect_count_text(failing, "finding", "findings").text,
                          inspect_severity_name(request.fail_on));
    if (!status && inspect_interrupted)
        status = CLI_FAILED;
    if (source)
        source->close(source);
    inspect_filter_free(filter);
    return status;
}

CLI_COMMAND(.name = "analyze", .summary = "Find loss, congestion and latency in a capture",
            .help = help, .rank = 60, .main = analyze_main);
