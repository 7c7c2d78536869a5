#include "cli/watched.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/device.h"
#include "cli/doctor/doctor.h"
#include "cli/program.h"
#include "cli/settings.h"
#include "common/host/host.h"
#include "common/util/log.h"
#include "watch/journal/journal.h"

static bool brings_our_device(char **words)
{
    return !strcmp(basename(words[0]), "verbena") && words[1] &&
           (!strcmp(words[1], "run") || !strcmp(words[1], "cluster"));
}

int cli_prepare_watching(struct config *config, bool ours, enum config_layer layer, char **words)
{
    char program[PATH_MAX];

    /* The attempt fails, and says why. */
    if (!config_find_program(words[0], program) || access(program, X_OK))
        return cli_become_program(words);
    bool on_device = cli_needs_our_device(config, ours || brings_our_device(words));

    journal_decline(basename(words[0]));
    if (!config_export_layer(config, layer) || (on_device && !config_export(config)))
        return cli_fail("%s", config->problem);
    if (!on_device)
        return CLI_GO_ON;
    struct in6_addr wanted[CONFIG_MAX_DEVICES];
    unsigned count = config_addresses(config, wanted);

    if (host_export_shares(count, wanted))
        return cli_fail("out of memory");
    return cli_prepare_program(config, words);
}

static void say_problem(const struct doctor_finding *finding)
{
    if (finding->verdict == DOCTOR_PROBLEM)
        util_log("the program could not be watched: %s; %s", finding->text, finding->remedy);
}

int cli_watch(struct collector *collector)
{
    struct doctor doctor = {.report = say_problem};
    char program[PATH_MAX];

    collector->become = cli_become_program;
    if (collector_run(collector))
        return CLI_FAILED;
    if (!collector->started)
        return cli_end_as(collector->status);
    if (collector->processes)
        return CLI_GO_ON;
    if (config_find_program(collector->words[0], program))
        doctor_check_program(&doctor, collector->words[0]);
    if (!doctor.problems)
        util_log(
            "%s used no RDMA device; if one of its children did, that was out of sight: static, "
            "set-uid, or started with a new environment, as by sudo or ssh",
            collector->words[0]);
    return CLI_GO_ON;
}
