/* verbena doctor: what would stop Verbena here. */
#include <stdio.h>
#include <string.h>

#include "cli/doctor/doctor.h"
#include "cli/settings.h"
#include "common/util/text.h"

static void print_finding(const struct doctor_finding *finding)
{
    static const char *const verdicts[] = {"ok", "warning", "PROBLEM"};
    char text[2 * PATH_MAX];

    printf("%-8s %-9s %s\n", verdicts[finding->verdict], finding->subject,
           util_text_printable(text, sizeof(text), finding->text, strlen(finding->text)));
    if (finding->remedy)
        printf("%18s remedy: %s\n", "", finding->remedy);
}

static int doctor_main(int argc, char **argv)
{
    static struct config config;
    struct doctor doctor = {.config = &config, .report = print_finding};
    int status = cli_read_settings(argc, argv, NULL, &config);

    if (status != CLI_GO_ON)
        return status;
    if (doctor_run_trial(&config))
        return CLI_DONE;
    doctor_check_device(&doctor);
    doctor_check_host(&doctor);
    doctor_check_connection(&doctor);
    if (optind < argc)
        doctor_check_program(&doctor, argv[optind]);
    if (doctor.problems)
        printf("\n%u problem%s.\n", doctor.problems, doctor.problems == 1 ? "" : "s");
    else
        puts("\nNothing stands in the way.");
    return doctor.problems ? CLI_FAILED : CLI_DONE;
}

CLI_COMMAND(.name = "doctor", .summary = "Find out what would stop Verbena here", .rank = 40,
            .main = doctor_main,
            .help = "Usage: verbena doctor [OPTIONS] [--] [PROGRAM [ARGUMENT...]]\n\n"
                    "Check this host, and PROGRAM if given, for whatever would stop 'verbena run'\n"
                    "or slow it down, and give a remedy for each. PROGRAM is read, never run.\n"
                    "The exit status is 1 if there is a problem; warnings do not count.\n\n"
                    "Options:\n"
                    "  --transport roce|iwarp  The wire protocol (default roce, which is RoCEv2).\n"
                    "  --address ADDR          Use only this local address.\n\n"
                    "These matter most, but the other options of 'verbena run' apply too.\n\n"
                    "Examples:\n"
                    "  verbena doctor\n"
                    "  verbena doctor --transport iwarp ./my-server\n");
