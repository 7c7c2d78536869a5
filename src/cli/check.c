/* verbena check: runs a program under the rules, and reports what they find. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/program.h"
#include "cli/settings.h"
#include "cli/watched.h"
#include "common/util/memory.h"
#include "watch/report/print.h"
#include "watch/report/session.h"

enum {
    FOUND_ERROR = 3
};

struct check {
    struct config config;
    struct report_session session;
    const char *json;
    const char **suppression_files;
    size_t suppression_file_count;
    bool has_setting, friendly, no_defaults;
};

static int take_option(int code, const char *value, void *context)
{
    struct check *check = context;

    switch (code) {
    case 'j':
        check->json = value;
        break;
    case 'p':
        check->suppression_files[check->suppression_file_count++] = value;
        if (!report_suppressions_read(&check->session.suppressions, value))
            return cli_usage("--suppress: %s", check->session.suppressions.problem);
        break;
    case 'n':
        check->no_defaults = true;
        break;
    case 's':
        return config_set_seed(&check->config, value) ? CLI_GO_ON
                                                      : cli_usage("%s", check->config.problem);
    case 'c':
        check->config.scramble = check->has_setting = true;
        break;
    case 'f':
        check->friendly = true;
        break;
    default:
        report_print_rules(stdout);
        return CLI_DONE;
    }
    return CLI_GO_ON;
}

static int read_options(struct check *check, int argc, char **argv)
{
    struct config *config = &check->config;
    const struct cli_own_options own = {
        .options = {{"json", required_argument, NULL, 'j'},
                    {"suppress", required_argument, NULL, 'p'},
                    {"no-default-suppressions", no_argument, NULL, 'n'},
                    {"seed", required_argument, NULL, 's'},
                    {"scramble", no_argument, NULL, 'c'},
                    {"friendly", no_argument, NULL, 'f'},
                    {"rules", no_argument, NULL, 'r'}},
        .take = take_option,
        .context = check,
        .has_setting = &check->has_setting,
    };
    int status = cli_read_settings(argc, argv, &own, config);

    if (status != CLI_GO_ON)
        return status;
    if (optind == argc)
        return cli_usage("name a program to check");
    if (check->friendly && (config->scramble || config->seed[0]))
        return cli_usage("--%s is for the worst legal device, which --friendly turns off",
                         config->scramble ? "scramble" : "seed");
    config->worst = !check->friendly;
    if (!check->no_defaults && !report_suppressions_add_shipped(&check->session.suppressions))
        return cli_fail("%s", check->session.suppressions.problem);
    return CLI_GO_ON;
}

/* The file is emptied, so it must be none that the run reads or otherwise writes. */
static int open_json(struct check *check, char **words)
{
    const char *path = check->json;

    if (!path)
        return CLI_GO_ON;
    if (config_same_file(path, check->config.log) || config_same_file(path, check->config.capture))
        return cli_usage("--json: %s is also the file of --log or --capture", path);
    for (size_t i = 0; i < check->suppression_file_count; i++)
        if (config_same_file(path, check->suppression_files[i]))
            return cli_usage("--json: %s is also the file of --suppress", path);
    int status = cli_check_output("--json", path, words);
    if (status != CLI_GO_ON)
        return status;
    int error = report_json_open(&check->session.json, path);
    return error ? cli_fail("--json: cannot write %s: %s", path, strerror(-error)) : CLI_GO_ON;
}

static int open_log(struct check *check)
{
    char path[PATH_MAX];

    if (!check->config.log[0] || !config_expand_path(check->config.log, path))
        return CLI_GO_ON;
    check->session.out = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_CLOEXEC, 0600);
    return check->session.out < 0 ? cli_fail("--log: cannot write %s: %s", path, strerror(errno))
                                  : CLI_GO_ON;
}

static bool is_on_our_device(void)
{
    return strstr(getenv("LD_PRELOAD") ?: "", CONFIG_LIBRARY);
}

/* On a host with adapters, the program may still start `verbena run` or `verbena cluster`. */
static int export_worst(const struct config *config)
{
    if (is_on_our_device() || !config->worst)
        return CLI_GO_ON;
    if (setenv("VERBENA_WORST", "1", 1) ||
        (config->seed[0] && setenv("VERBENA_SEED", config->seed, 1)))
        return cli_fail("out of memory");
    return CLI_GO_ON;
}

static bool summarize(const struct check *check)
{
    const struct config *config = &check->config;
    char conditions[128] = "";

    if (is_on_our_device() && config->worst)
        snprintf(conditions, sizeof(conditions), " (the worst legal device, %s%s%s)",
                 config->seed[0] ? "seed " : "no seed", config->seed,
                 config->scramble ? ", scrambling Writes" : "");
    else if (config->seed[0])
        snprintf(conditions, sizeof(conditions), " (seed %s, which adapters ignore)", config->seed);
    return report_summarize(&check->session, conditions);
}

static int run(struct check *check, char **words)
{
    struct collector collector = {.words = words};
    int status = cli_prepare_watching(&check->config, check->has_setting, CONFIG_CHECK, words);

    status = status == CLI_GO_ON ? export_worst(&check->config) : status;
    status = status == CLI_GO_ON ? open_log(check) : status;
    status = status == CLI_GO_ON ? open_json(check, words) : status;
    if (status != CLI_GO_ON)
        return status;
    report_session_attach(&check->session, &collector);
    status = cli_watch(&collector);
    if (status != CLI_GO_ON)
        return status;
    bool found_error = summarize(check);
    int error = report_json_close(&check->session.json);

    if (error)
        cli_fail("--json: %s lacks findings: %s", check->json, strerror(-error));
    if (collector.status)
        return cli_end_as(collector.status);
    if (found_error)
        return FOUND_ERROR;
    /* A run that was cut short has not passed. */
    if (collector.interruption)
        return cli_end_as(W_EXITCODE(0, collector.interruption));
    return error || report_lost_processes(&check->session) ? CLI_FAILED : CLI_DONE;
}

static int check_main(int argc, char **argv)
{
    static struct check check = {.session = {.out = STDERR_FILENO, .json.fd = -1}};

    check.suppression_files = util_allocate((size_t)argc * sizeof(*check.suppression_files));
    int status = read_options(&check, argc, argv);

    if (status == CLI_GO_ON)
        status = run(&check, argv + optind);
    report_session_free(&check.session);
    free(check.suppression_files);
    return status;
}

CLI_COMMAND(
        .name = "check", .summary = "Find mistakes in a program's use of verbs", .rank = 11,
        .main = check_main,
        .help =
            "Usage: verbena check [OPTIONS] [--] PROGRAM [ARGUMENT...]\n\n"
            "Run a program, and its children, and report each mistake in their use of verbs with\n"
            "its function, file and line. It uses this host's adapters or, if there are none or a\n"
            "device's option is given, Verbena's device, which then does the worst that is legal.\n"
            "The exit status is the program's if that is not 0, and else 3 after an error.\n\n"
            "Options:\n"
            "  --json FILE             Also write the findings to FILE, one JSON object a line.\n"
            "  --suppress FILE         Leave out the findings that FILE names. May be repeated.\n"
            "  --no-default-suppressions\n"
            "                          Do not apply the suppressions that come with Verbena.\n"
            "  --seed N                Also vary the order between QPs, in a repeatable way.\n"
            "  --scramble              Also place a Write's bytes out of order.\n"
            "  --friendly              Use the device as `run` gives it, not the worst legal one.\n"
            "  --rules                 List the rules, and exit.\n\n"
            "The device's options:\n" CLI_SETTINGS_HELP "\n"
            "Examples:\n"
            "  verbena check -- ./my-program\n"
            "  verbena check --json findings.json --suppress known.supp -- make test\n"
            "  verbena check --transport iwarp --seed 7 -- ./my-program\n");
