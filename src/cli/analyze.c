/* verbena analyze */
#include "inspect/analyze.h"

#include <getopt.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "common/util/text.h"

static const char help[] =
    "Usage: verbena analyze FILE... [OPTIONS] [FILTER]\n"
    "\n"
    "Report a capture's RDMA connections, their goodput and latency, and what went wrong:\n"
    "loss, timeouts, RNR waits, congestion and errors, apart from what the capture itself\n"
    "missed or doubled. FILE is pcap or pcapng, compressed or not; - is standard input.\n"
    "\n"
    "Several files are several taps, or the pieces of one rotated capture. Their clocks need\n"
    "not agree. The report then says between which taps each packet was lost.\n"
    "\n"
    "Options:\n"
    "  --json                  Print the report as one JSON object.\n"
    "  --html FILE             Also write a self-contained page with timelines and message\n"
    "                          ladders.\n"
    "  --fail-on SEVERITY      Exit with 1 if a finding is at least so bad: info, warning\n"
    "                          or error.\n"
    "  --link-speed GBITS      The speed of the links in Gbit/s, for the length of a pause.\n"
    "  --roce-port N           Take UDP to this port for RoCEv2, as well as 4791.\n"
    "\n"
    "FILTER is as for 'verbena dump'. Keep both directions of a connection in it.\n"
    "\n"
    "Examples:\n"
    "  verbena analyze trace.pcap --html report.html\n"
    "  verbena analyze sender.pcap switch.pcap receiver.pcap\n"
    "  verbena analyze trace.pcap.gz --fail-on warning host 10.0.0.7\n";

#define NEVER (INSPECT_ERROR + 1)
#define LINK_GBITS_MAX 6400

struct request {
    struct inspect_analyze_options options;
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

/* 0 if it is none. */
static unsigned speed_named(const char *text)
{
    static const char *const units[] = {"", "g", "gb", "gbe", "gbit", "gbps", "gb/s", "gbit/s"};
    char *unit;
    unsigned long gbits = strtoul(text, &unit, 10);

    for (size_t i = 0; gbits <= LINK_GBITS_MAX && i < UTIL_COUNT(units); i++)
        if (!strcasecmp(unit + strspn(unit, " "), units[i]))
            return (unsigned)gbits;
    return 0;
}

/* The filter starts at the first word that does not. A file that is called "tcp" may lie around. */
static bool names_a_file(const char *word)
{
    struct stat status;

    if (!strcmp(word, "-") || strstr(word, ".pcap") || inspect_may_be_capture(word))
        return true;
    if (stat(word, &status))
        return word[0] == '/' || word[0] == '.';
    return strpbrk(word, "./") || S_ISFIFO(status.st_mode);
}

static int add_file(struct inspect_analyze_options *options, const char *path)
{
    if (options->count == INSPECT_FILES_MAX)
        return cli_usage("at most %d files can be analyzed together", INSPECT_FILES_MAX);
    for (unsigned i = 0; i < options->count; i++)
        if (!strcmp(options->paths[i], path))
            return cli_usage("%s is named twice", path);
    options->paths[options->count++] = path;
    return CLI_DONE;
}

static int parse(struct request *request, int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'J'},
        {"html", required_argument, NULL, 'H'},
        {"fail-on", required_argument, NULL, 'F'},
        {"roce-port", required_argument, NULL, 'P'},
        {"link-speed", required_argument, NULL, 'L'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    uint64_t port = 0;

    for (int option; (option = getopt_long(argc, argv, ":r:h", options, NULL)) != -1;) {
        if (option == '?' || option == ':')
            return cli_bad_option(option, argv);
        if ((request->help = option == 'h'))
            return CLI_DONE;
        request->options.json |= option == 'J';
        if (option == 'r' && add_file(&request->options, optarg)) /* out of habit from dump */
            return CLI_USAGE;
        if (option == 'P' &&
            (request->options.roce_port || !util_text_number(optarg, UINT16_MAX, &port) || !port))
            return cli_usage("--roce-port takes one UDP port, 1 to 65535, not '%s'", optarg);
        request->options.roce_port = (uint16_t)port;
        if (option == 'L' && !(request->options.link_gbits = speed_named(optarg)))
            return cli_usage(
                "--link-speed takes whole Gbit/s, 1 to %d, such as 25 or 400G, not '%s'",
                LINK_GBITS_MAX, optarg);
        if (option == 'H')
            request->options.html = optarg;
        if (option == 'F' && (request->fail_on = severity_named(optarg)) == NEVER)
            return cli_usage("--fail-on takes info, warning or error, not '%s'", optarg);
    }
    while (optind < argc && (!request->options.count || names_a_file(argv[optind])))
        if (add_file(&request->options, argv[optind++]))
            return CLI_USAGE;
    if (!request->options.count)
        return cli_usage("name the capture to analyze");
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

    if (!filter || !inspect_analyze(filter, &request.options, found, &problem))
        status = (problem.usage ? cli_usage : cli_fail)("%s", problem.text);
    for (unsigned severity = request.fail_on; severity < NEVER; severity++)
        failing += found[severity];
    if (!status && failing)
        status = cli_fail("%s of severity %s or worse",
                          inspect_count_text(failing, "finding", "findings").text,
                          inspect_severity_name(request.fail_on));
    if (!status && inspect_interrupted)
        status = CLI_FAILED;
    inspect_filter_free(filter);
    return status;
}

CLI_COMMAND(.name = "analyze", .summary = "Find loss, congestion and latency in a capture",
            .help = help, .rank = 60, .main = analyze_main);
