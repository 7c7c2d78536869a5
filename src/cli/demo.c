/* verbena demo: see it work. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/demo/demo.h"
#include "cli/settings.h"
#include "common/util/clock.h"
#include "common/util/endpoint.h"

static bool run_pair(struct config *config, struct demo_plan plan, struct demo_result *result)
{
    const struct in6_addr *address = config_address(config);

    plan.address = address ? *address : util_address_from_ipv4((uint8_t[]){127, 0, 0, 1});
    if (!config_export(config)) {
        cli_fail("%s", config->problem);
        return false;
    }
    if (demo_run(&plan, result))
        return true;
    cli_fail("the demo failed; 'verbena doctor' and 'verbena demo --explain' may say why");
    return false;
}

static bool dump(char *path)
{
    char *argv[] = {program_invocation_name, (char[]){"dump"}, (char[]){"-r"}, path, NULL};
    pid_t pid;
    int status = -1;

    fflush(stdout);
    if (!posix_spawn(&pid, "/proc/self/exe", NULL, NULL, argv, environ))
        waitpid(pid, &status, 0);
    if (status)
        cli_fail("cannot decode the capture");
    return !status;
}

static bool show_packets(struct config *config)
{
    const struct demo_plan plan = {.write_size = 256, .writes = 1, .rounds = 1};
    struct demo_result result;
    char path[PATH_MAX];

    if (!config->capture[0])
        snprintf(config->capture, sizeof(config->capture), "/proc/self/fd/%d",
                 memfd_create("verbena-demo", 0));
    puts("They connect, write 256 bytes, compare them, read them back and part:\n");
    return config_expand_path(config->capture, path) && run_pair(config, plan, &result) &&
           dump(path);
}

static bool show_speed(struct config *config, const char *link, uint64_t *verified)
{
    const struct demo_plan plan = {.write_size = 64 << 10,
                                   .writes = 60, /* two such regions fit a `ulimit -l` of 8 MiB */
                                   .rounds = 256,
                                   .pings = 5000,
                                   .time_each = 300 * UTIL_MS};
    struct demo_result result;

    if (!run_pair(config, plan, &result))
        return false;
    printf("  %-16s %6.2f GB/s = %6.2f Gb/s %11.2f us\n", link, result.write_rate / 1e9,
           result.write_rate * 8 / 1e9, result.latency * 1e6);
    *verified += result.verified;
    return true;
}

static int show(struct config *config)
{
    bool roce = config->transport == CONFIG_ROCE, wire_only = config->wire || config->fault[0];
    uint64_t verified = 0;

    printf("Two processes talk %s through %s, with no adapter, kernel module or root.\n",
           roce ? "RoCEv2" : "iWARP", config_device_name(config));
    if (!show_packets(config))
        return CLI_FAILED;
    printf("\n  %-16s %25s %14s\n", "Link", "64 KiB writes", "Send latency");
    config->capture[0] = '\0';
    config->wire = true;
    if (!show_speed(config, roce ? "UDP packets" : "TCP", &verified))
        return CLI_FAILED;
    config->wire = false;
    if (roce && !wire_only && !show_speed(config, "shared memory", &verified))
        return CLI_FAILED;
    printf("\nData verified: every byte of %llu MiB arrived intact.\n"
           "The README's rates are perftest's, which never pauses and keeps one buffer in the\n"
           "cache. These are lower, since each round fills 4 MiB and waits for the peer.\n"
           "Next, any verbs program: verbena run -- ibv_devinfo\n",
           (unsigned long long)(verified >> 20));
    return CLI_DONE;
}

static int demo_main(int argc, char **argv)
{
    static struct config config;
    int status = cli_read_settings(argc, argv, NULL, &config);

    if (status != CLI_GO_ON)
        return status;
    if (optind < argc)
        return cli_usage("unexpected '%s'", argv[optind]);
    if (config_path_has_pid(config.capture))
        return cli_usage("--capture: the demo's processes share one file, so leave out %%p");
    status = cli_prepare_run(&config);
    if (status != CLI_GO_ON)
        return status;
    if (!config_relaunch(&config, argv))
        return cli_fail("%s", config.problem);
    /* If whoever started us ignores it, no child's exit status can be had. */
    signal(SIGCHLD, SIG_DFL);
    return show(&config);
}

CLI_COMMAND(.name = "demo", .summary = "Move data between two processes, and show the packets",
            .rank = 30, .main = demo_main,
            .help = "Usage: verbena demo [OPTIONS]\n\n"
                    "Connect two processes over loopback, show the packets of a short exchange,\n"
                    "then measure rate and latency while checking every byte.\n\n"
                    "Options:\n"
                    "  --capture FILE          Keep the packets shown.\n\n"
                    "The other options of 'verbena run' apply too.\n\n"
                    "Examples:\n"
                    "  verbena demo\n"
                    "  verbena demo --transport iwarp\n"
                    "  verbena demo --fault loss=5%\n");
