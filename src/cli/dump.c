/* verbena dump */
#include "inspect/dump.h"

#include <getopt.h>
#include <unistd.h>

#include "cli/cli.h"
#include "common/config/config.h"
#include "common/util/text.h"
#include "common/util/units.h"

static const char help[] =
    "Usage: verbena dump (-r FILE | -i SOURCE) [OPTIONS] [FILTER]\n"
    "\n"
    "Print one line for each RoCE, InfiniBand or iWARP packet.\n"
    "\n"
    "Options:\n"
    "  -r FILE                 Read a pcap or pcapng file, compressed or not; - is\n"
    "                          standard input.\n"
    "  -i SOURCE               Capture from a network interface, an RDMA device (verbena0,\n"
    "                          mlx5_0:2) or switches (sflow:ADDR:PORT).\n"
    "  -v                      Show every field, with the expected and the actual ICRC.\n"
    "  -x, -X                  Show the bytes, without or with text; twice, from the link\n"
    "                          layer on.\n"
    "  -c N                    Stop after N packets.\n"
    "  -w FILE                 Save the frames instead of printing them; - is standard\n"
    "                          output.\n"
    "  -C SIZE                 Start a new file after SIZE million bytes (or 64k, 2g).\n"
    "  -G SECONDS              Start a new file so often; -w takes strftime's formats.\n"
    "  -W N                    With -C, reuse N files in a ring; with -G, stop after N.\n"
    "  --pcapng                Save as pcapng even where pcap would do.\n"
    "  --stop-on FILTER        Stop at the first packet that this filter passes.\n"
    "  --stop-after N          With --stop-on, take N more packets first.\n"
    "  --roce-port N           Take UDP to this port for RoCEv2, as well as 4791.\n"
    "  --print                 Print as well as save.\n"
    "  --json                  Print one JSON object a line.\n"
    "  --color WHEN            When to use colour: auto (the default), always or never.\n"
    "  --nano                  Print nanoseconds.\n"
    "  -t                      Print no time; -tt since 1970, -ttt since the last line,\n"
    "                          -tttt with the date, -ttttt since the first line.\n"
    "  -s N                    Capture and save only N bytes of a frame.\n"
    "  -p                      Do not make the interface promiscuous.\n"
    "  -l, -U                  Write out each packet at once.\n"
    "\n"
    "FILTER is libpcap's language (and, or, not, parentheses, udp, vlan, port ...) with\n"
    "these terms:\n"
    "  [src|dst] qp N[-M]       [src|dst] host ADDR     [src|dst] net ADDR/BITS\n"
    "  [src|dst] lid N[-M]      psn N[-M]               dscp N[-M]\n"
    "  op NAME|N                icrc good|bad|unknown   nak  rnr  cnp  ce  cm  mad  pause\n"
    "  frame N[-M]              time T-T                after T  before T\n"
    "  rkey N  stag N           qkey N  pkey N          resend  gap  trimmed\n"
    "  roce  rocev1  rocev2  ib  iwarp                  iser  nvmeof  nfs  smb\n"
    "\n"
    "Examples:\n"
    "  verbena dump -i verbena0\n"
    "  verbena dump -r trace.pcap 'qp 0x11 and (op write or nak)'\n"
    "  verbena dump -i mlx5_0 -c 100000 -w trace.pcap\n"
    "  verbena dump -i eth1 -w ring.pcap -C 100 -W 10 --stop-on nak --stop-after 5000\n";

enum {
    OPTION_JSON = 256,
    OPTION_PRINT,
    OPTION_COLOUR,
    OPTION_NANO,
    OPTION_PCAPNG,
    OPTION_STOP_ON,
    OPTION_STOP_AFTER,
    OPTION_ROCE_PORT,
};

struct request {
    const char *file, *live;
    char *stop_on;
    bool has_stop_after;
    struct inspect_live_options capture;
    struct inspect_dump_options dump;
    bool help;
};

static bool wants_colour(void)
{
    const char *refusal = getenv("NO_COLOR"), *terminal = getenv("TERM");

    return isatty(STDOUT_FILENO) && !(refusal && *refusal) &&
           !(terminal && !strcmp(terminal, "dumb"));
}

static int take_count(const char *option, const char *what, uint32_t *count)
{
    uint64_t number;

    if (!util_text_number(optarg, INT32_MAX, &number) || !number)
        return cli_usage("%s takes a number of %s, 1 or more, not '%s'", option, what, optarg);
    *count = (uint32_t)number;
    return CLI_DONE;
}

static int take_value(struct request *request, int option)
{
    struct inspect_dump_options *dump = &request->dump;
    uint64_t number;

    switch (option) {
    case 'r':
    case 'i':
        if (request->file || request->live)
            return cli_usage("give one -r FILE or one -i SOURCE");
        *(option == 'r' ? &request->file : &request->live) = optarg;
        return CLI_DONE;
    case 'c':
        if (!util_text_number(optarg, UINT64_MAX, &dump->limit) || !dump->limit)
            return cli_usage("-c takes a number of packets, 1 or more, not '%s'", optarg);
        return CLI_DONE;
    case 's':
        if (!util_text_number(optarg, INSPECT_SNAP_MAX, &number))
            return cli_usage("-s takes a number of bytes up to %d, not '%s'", INSPECT_SNAP_MAX,
                             optarg);
        request->capture.snap = number ? (uint32_t)number : INSPECT_SNAP_MAX;
        return CLI_DONE;
    case 'C':
        if (!(dump->save.file_size = util_parse_size(optarg)))
            return cli_usage("-C takes millions of bytes, or a size such as 512k or 2g, not '%s'",
                             optarg);
        return CLI_DONE;
    case 'G':
        return take_count("-G", "seconds", &dump->save.period);
    case 'W':
        return take_count("-W", "files", &dump->save.files);
    case OPTION_STOP_ON:
        if (request->stop_on || !optarg[strspn(optarg, " \t\r\n")])
            return cli_usage("--stop-on takes one filter, such as 'nak or rnr'");
        request->stop_on = optarg;
        return CLI_DONE;
    case OPTION_STOP_AFTER:
        if (!(request->has_stop_after = util_text_number(optarg, INT64_MAX, &dump->stop_after)))
            return cli_usage("--stop-after takes a number of packets, not '%s'", optarg);
        return CLI_DONE;
    case OPTION_ROCE_PORT:
        if (dump->roce_port || !util_text_number(optarg, UINT16_MAX, &number) || !number)
            return cli_usage("--roce-port takes one UDP port, 1 to 65535, not '%s'", optarg);
        dump->roce_port = (uint16_t)number;
        return CLI_DONE;
    default:
        request->dump.colour = !strcmp(optarg, "auto") ? wants_colour() : !strcmp(optarg, "always");
        if (!request->dump.colour && strcmp(optarg, "auto") != 0 && strcmp(optarg, "never") != 0)
            return cli_usage("--color takes auto, always or never, not '%s'", optarg);
        return CLI_DONE;
    }
}

static int take_option(struct request *request, int option, char **argv)
{
    struct inspect_dump_options *dump = &request->dump;

    if (option == '?' || option == ':')
        return cli_bad_option(option, argv);
    if (option == OPTION_COLOUR || option >= OPTION_STOP_ON ||
        (option < OPTION_JSON && strchr("ricsCGW", option)))
        return take_value(request, option);
    if (option == 'w')
        dump->save.path = optarg;
    if (option == 't' && dump->clock < INSPECT_CLOCK_SINCE_FIRST)
        dump->clock++;
    dump->hex += option == 'x' || option == 'X';
    dump->hex_text |= option == 'X';
    dump->verbose |= option == 'v';
    dump->unbuffered |= option == 'l' || option == 'U';
    dump->json |= option == OPTION_JSON;
    dump->print |= option == OPTION_JSON || option == OPTION_PRINT;
    dump->save.pcapng |= option == OPTION_PCAPNG;
    dump->nanoseconds |= option == OPTION_NANO;
    request->capture.promiscuous &= option != 'p';
    request->help |= option == 'h';
    return CLI_DONE; /* -n and -# ask for what is always so: no names, and frame numbers */
}

static int check_rotation(const struct inspect_save_options *save)
{
    bool rotates = save->file_size || save->period;

    if (save->files && !rotates)
        return cli_usage("-W counts the files of -C or -G: give one of those");
    if (rotates && (!save->path || !strcmp(save->path, "-")))
        return cli_usage("-C and -G need a file's name after -w");
    if (save->pcapng && !save->path)
        return cli_usage("--pcapng needs -w FILE");
    if (save->period && !strchr(save->path, '%') && (save->files != 1 || save->file_size))
        return cli_usage("with -G each file would replace the last: put the time in the name, "
                         "as in -w trace-%%H%%M%%S.pcap");
    return CLI_DONE;
}

static int parse(struct request *request, int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, OPTION_JSON},
        {"print", no_argument, NULL, OPTION_PRINT},
        {"color", required_argument, NULL, OPTION_COLOUR},
        {"colour", required_argument, NULL, OPTION_COLOUR},
        {"nano", no_argument, NULL, OPTION_NANO},
        {"pcapng", no_argument, NULL, OPTION_PCAPNG},
        {"stop-on", required_argument, NULL, OPTION_STOP_ON},
        {"stop-after", required_argument, NULL, OPTION_STOP_AFTER},
        {"roce-port", required_argument, NULL, OPTION_ROCE_PORT},
        {"interface", required_argument, NULL, 'i'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    const char *save_to;
    int option, status;

    while ((option = getopt_long(argc, argv, ":r:i:w:c:s:C:G:W:vxXtplUn#h", options, NULL)) != -1)
        if ((status = take_option(request, option, argv)) || request->help)
            return status;
    save_to = request->dump.save.path;
    if (!request->file && !request->live)
        return cli_usage("say what to read: -r FILE or -i SOURCE");
    if (save_to && !strcmp(save_to, "-") && request->dump.print)
        return cli_usage("-w - leaves no room on standard output for printing");
    if (save_to && !strcmp(save_to, "-") && isatty(STDOUT_FILENO))
        return cli_usage("-w - would write a binary file to the terminal");
    if (request->has_stop_after && !request->stop_on)
        return cli_usage("--stop-after counts from the packet that --stop-on FILTER matches");
    request->dump.print |= !save_to;
    request->dump.save.snap = request->capture.snap;
    request->dump.save.eager = request->live || request->dump.unbuffered;
    return check_rotation(&request->dump.save);
}

/* Verbena's own device exists only under the preloaded library, so the command starts again there.
 */
static int reach_own_device(struct request *request, char **argv)
{
    static struct config config;
    size_t length = strcspn(request->live, ":");

    if (!config_from_environment(&config))
        return cli_fail("%s", config.problem);
    request->capture.own_device = config_include_device(&config, request->live, length);
    /* Where the library is loaded already, it has yet to read its settings. */
    if (request->capture.own_device &&
        !(config_preloaded() ? config_export(&config) : config_relaunch(&config, argv)))
        return cli_fail("%s", config.problem);
    return CLI_DONE;
}

static int dump_main(int argc, char **argv)
{
    struct request request = {.capture = {.snap = INSPECT_SNAP_MAX, .promiscuous = true},
                              .dump.colour = wants_colour()};
    struct inspect_problem problem = {0};
    struct inspect_source *source = NULL;
    int status = parse(&request, argc, argv);

    if (status || request.help)
        return status ? status : cli_help();
    if (request.live && (status = reach_own_device(&request, argv)))
        return status;
    inspect_catch_signals();

    struct inspect_filter *filter = inspect_filter_parse(argv + optind, argc - optind, &problem);
    const struct inspect_save_options *save = &request.dump.save;

    if (request.live && save->period && save->files && !save->file_size) /* on a quiet link too */
        inspect_interrupt_after((uint64_t)save->period * save->files);
    if (filter && request.stop_on)
        request.dump.stop_on = inspect_filter_parse(&request.stop_on, 1, &problem);
    if (filter && (request.dump.stop_on || !request.stop_on))
        source = request.file ? inspect_open_file(request.file, &problem)
                              : inspect_open_live(request.live, &request.capture, &problem);
    if (!source || !inspect_dump(source, filter, &request.dump, &problem))
        status = (problem.usage ? cli_usage : cli_fail)("%s", problem.text);
    if (source)
        source->close(source);
    inspect_filter_free(filter);
    inspect_filter_free(request.dump.stop_on);
    return status;
}

CLI_COMMAND(.name = "dump", .summary = "Print RDMA packets, from a file or live", .help = help,
            .rank = 50, .main = dump_main);
