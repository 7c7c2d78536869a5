/* verbena cluster: runs a command on the first of several hosts that it makes. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cluster/cluster.h"
#include "cli/program.h"
#include "cli/settings.h"
#include "common/util/text.h"
#include "device/capture/capture.h"

struct job {
    struct config config;
    char **words;
};

static int take_count(int code, const char *value, void *context)
{
    struct cluster_plan *plan = context;
    unsigned most = code == 'n' ? HOST_CLUSTER_MAX_HOSTS : HOST_CLUSTER_MAX_RAILS;
    uint64_t count;

    if (!util_text_number(value, most, &count) || !count)
        return cli_usage("--%s '%.200s': give a number from 1 to %u",
                         code == 'n' ? "hosts" : "rails", value, most);
    *(code == 'n' ? &plan->hosts : &plan->rails) = (unsigned)count;
    return CLI_GO_ON;
}

/* Whether the path, which need not exist, leads into the folder that each host has its own of. */
static bool is_private(const char *path)
{
    char rest[PATH_MAX], real[PATH_MAX], folder[PATH_MAX];

    if (!config_expand_path(path, rest) || !realpath(CLUSTER_PRIVATE_FOLDER, folder))
        return false;
    while (!realpath(rest, real)) {
        char *slash = strrchr(rest, '/');

        if (!slash)
            return false;
        *slash = '\0';
    }
    size_t length = strlen(folder);

    return !strncmp(real, folder, length) && (!real[length] || real[length] == '/');
}

static int check_paths(const struct config *config)
{
    const struct {
        const char *what, *path;
    } paths[] = {{"--capture", config->capture},
                 {"--log", config->log},
                 {"the working directory", "."},
                 {"Verbena", "/proc/self/exe"}};

    for (size_t i = 0; i < UTIL_COUNT(paths); i++)
        if (is_private(paths[i].path))
            return cli_fail("%s is in " CLUSTER_PRIVATE_FOLDER ", and each host of a cluster has "
                            "its own, which ends with it; use another folder",
                            paths[i].what);
    return CLI_GO_ON;
}

/* The settings are the same on every host, since launchers copy them from one to another. */
static int fit_settings(struct config *config, struct cluster_plan *plan)
{
    unsigned devices = config_device_count(config);

    for (unsigned i = 0; i < devices; i++) {
        struct in6_addr address = config_device(config, i).address;

        if (!IN6_IS_ADDR_UNSPECIFIED(&address))
            return cli_usage("%s makes no sense for a cluster, whose hosts each have their own",
                             util_address_equal(&address, &config->address)
                                 ? "--address"
                                 : "an address in --device");
    }
    if (!plan->rails)
        plan->rails = UTIL_MIN(devices, HOST_CLUSTER_MAX_RAILS);
    if (!config->devices && devices < plan->rails)
        config->devices = plan->rails;
    return cli_check_settings(config);
}

static void save_variable(const char *name, const char *value, void *error)
{
    if (value && !*(int *)error)
        *(int *)error = cluster_save_variable(name, value);
}

static int run_command(const struct cluster_plan *plan)
{
    struct job *job = plan->context;
    struct config *config = &job->config;
    bool file_for_each = strstr(config->capture, "%h") || strstr(config->log, "%h");
    int error = 0;

    if (!config_variables(config, save_variable, &error) || !config_export(config))
        return cli_fail("%s", config->problem);
    for (unsigned host = file_for_each ? plan->hosts : 1; host > 0; host--) {
        if (error || (error = cluster_enter(host)))
            return cli_fail("cannot start on " CLUSTER_HOST_NAME ": %s", host, strerror(-error));
        int status = cli_prepare_program(config, job->words);

        if (status != CLI_GO_ON)
            return status;
    }
    cluster_offer_launcher();
    return cli_become_program(job->words);
}

/* A process that the cluster's end has killed may have left half a record. */
static void finish_capture(const struct config *config)
{
    char path[PATH_MAX];

    if (config_expand_path(config->capture, path) && !access(path, F_OK) && !capture_open(path))
        capture_finish();
}

static int cluster_main(int argc, char **argv)
{
    static struct job job;
    struct cluster_plan plan = {.hosts = 2, .command = run_command, .context = &job};
    struct cli_own_options own = {.options = {{"hosts", required_argument, NULL, 'n'},
                                              {"rails", required_argument, NULL, 'r'}},
                                  .take = take_count,
                                  .context = &plan};
    int status = cli_read_settings(argc, argv, &own, &job.config);

    if (status != CLI_GO_ON)
        return status;
    if (optind == argc)
        return cli_usage("name a command to run on the first host, such as bash");
    if (host_cluster_self())
        return cli_fail("this is a host of a cluster already, and clusters do not nest");
    if ((status = fit_settings(&job.config, &plan)) != CLI_GO_ON ||
        (status = check_paths(&job.config)) != CLI_GO_ON)
        return status;
    job.words = argv + optind;
    status = cluster_run(&plan);
    if (status < 0)
        return CLI_FAILED;
    finish_capture(&job.config);
    return cli_end_as(status);
}

CLI_COMMAND(.name = "cluster", .summary = "Run a command among several hosts, with no privilege",
            .rank = 14, .main = cluster_main,
            .help =
                "Usage: verbena cluster [--hosts N] [--rails N] [OPTIONS] [--] COMMAND...\n\n"
                "Make hosts named host1, host2 and so on, each with a device on each rail. Run\n"
                "COMMAND on host1, then end them all. 'verbena on' runs a program on another.\n\n"
                "Options:\n"
                "  --hosts N               How many hosts (default 2, at most 128).\n"
                "  --rails N               How many separate networks (default 1, at most "
                "8).\n" CLI_SETTINGS_HELP "\n"
                "An address, in --address or --device, is refused: each host has its own.\n\n"
                "Examples:\n"
                "  verbena cluster -- bash\n"
                "  verbena cluster --hosts 4 -- mpiexec -hosts host1,host2,host3,host4 ./job\n"
                "  verbena cluster --rails 2 --capture all.pcap -- ./failover-test\n");
