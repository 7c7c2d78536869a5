/* verbena why: says what a program is waiting for. */
#include "watch/why/why.h"

#include <getopt.h>

#include "cli/cli.h"
#include "common/util/text.h"

static int why_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, 0, 'j'}, {"help", no_argument, 0, 'h'}, {0}};
    struct why_report report;
    bool json = false;
    uint64_t pid;

    for (int code; (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (code == 'h')
            return cli_help();
        if (code != 'j')
            return cli_bad_option(code, argv);
        json = true;
    }
    if (optind != argc - 1)
        return cli_usage("give one process id; 'verbena stat' lists the programs that use RDMA");
    if (!util_text_number(argv[optind], INT32_MAX, &pid) || !pid)
        return cli_usage("'%s' is not a process id", argv[optind]);
    int status = why_examine(&report, (pid_t)pid) ? CLI_DONE : cli_fail("%s", report.problem);

    if (status == CLI_DONE)
        (json ? why_print_json : why_print_text)(&report, stdout);
    why_report_free(&report);
    return status;
}

CLI_COMMAND(.name = "why", .summary = "Say what a program is waiting for", .rank = 24,
            .main = why_main,
            .help =
                "Usage: verbena why PID [--json]\n\n"
                "Look into a program that runs under 'verbena run', 'trace' or 'check', even\n"
                "while it spins or is stopped. Print its QPs' outstanding requests, its CQs and\n"
                "its events, and then a verdict. PID may also be a thread of the program, or a\n"
                "process that started it.\n\n"
                "Options:\n"
                "  --json  Print one JSON object, with every QP and CQ.\n\n"
                "Examples:\n"
                "  verbena why 4321\n"
                "  verbena why $(pidof -s ibv_rc_pingpong) --json\n");
