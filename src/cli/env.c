/* verbena env: a run's settings as variables. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/device.h"
#include "cli/settings.h"

static void print_sh(const char *name, const char *value, void *context UTIL_UNUSED)
{
    if (!value) {
        if (getenv(name))
            printf("unset %s\n", name);
        return;
    }
    printf("export %s='", name);
    for (; *value; value++)
        if (*value == '\'')
            fputs("'\\''", stdout);
        else
            putchar(*value);
    puts("'");
}

/* As docker's --env-file and GitHub's $GITHUB_ENV read it: the rest of the line, unquoted. */
static void print_dotenv(const char *name, const char *value, void *context UTIL_UNUSED)
{
    if (value || getenv(name))
        printf("%s=%s\n", name, value ? value : "");
}

static void find_line_break(const char *name, const char *value, void *found)
{
    if (value && strpbrk(value, "\r\n"))
        *(const char **)found = name;
}

struct request {
    bool dotenv, trace, no_device, has_setting;
};

static int take_option(int code, const char *value, void *context)
{
    struct request *request = context;

    request->trace |= code == 't';
    request->no_device |= code == 'n';
    if (code != 'f')
        return CLI_GO_ON;
    request->dotenv = !strcasecmp(value, "dotenv");
    if (!request->dotenv && strcasecmp(value, "sh") != 0)
        return cli_usage("--format '%s': use sh or dotenv", value);
    return CLI_GO_ON;
}

static int env_main(int argc, char **argv)
{
    static struct config config;
    struct request request = {0};
    const char *broken = NULL;
    struct cli_own_options own = {.options = {{"format", required_argument, NULL, 'f'},
                                              {"trace", no_argument, NULL, 't'},
                                              {"no-device", no_argument, NULL, 'n'}},
                                  .take = take_option,
                                  .context = &request,
                                  .has_setting = &request.has_setting};
    int status = cli_read_settings(argc, argv, &own, &config);

    if (status != CLI_GO_ON)
        return status;
    if (optind < argc)
        return cli_usage("unexpected '%s': to run a program, use 'verbena %s'", argv[optind],
                         request.trace ? "trace" : "run");
    if (request.no_device && (!request.trace || request.has_setting))
        return cli_usage("--no-device needs --trace, and none of the device's options");
    enum config_layer layer = request.trace ? CONFIG_WATCH : CONFIG_NO_LAYER;
    bool on_device =
        !request.no_device && cli_needs_our_device(&config, !request.trace || request.has_setting);

    if (!config_layer_variables(&config, layer, on_device, find_line_break, &broken))
        return cli_fail("%s", config.problem);
    if (request.dotenv && broken)
        return cli_fail("%s holds a line break, which the dotenv format cannot", broken);
    if (!config_layer_variables(&config, layer, on_device, request.dotenv ? print_dotenv : print_sh,
                                NULL))
        return cli_fail("%s", config.problem);
    return CLI_DONE;
}

CLI_COMMAND(
        .name = "env", .summary = "Print the variables that put programs on the device", .rank = 20,
        .main = env_main,
        .help =
            "Usage: verbena env [OPTIONS] [--trace [--no-device]] [--format sh|dotenv]\n\n"
            "Print what 'verbena run' would put in a program's environment, for CI files,\n"
            "containers and mpirun.\n\n"
            "Options:\n"
            "  --format sh|dotenv      Commands for a shell (the default), or NAME=VALUE "
            "lines.\n"
            "  --trace                 Let stat, top, export and why see into programs, on the\n"
            "                          host's adapters if it has any.\n"
            "  --no-device             With --trace: leave Verbena's device out in any "
            "case.\n" CLI_SETTINGS_HELP "\n"
            "Examples:\n"
            "  eval \"$(verbena env --explain)\"\n"
            "  eval \"$(verbena env --trace)\"\n"
            "  verbena env --format dotenv >> \"$GITHUB_ENV\"\n");
