/* verbena env: a run's settings as variables. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

static int take_format(int code UTIL_UNUSED, const char *value, void *dotenv)
{
    *(bool *)dotenv = !strcasecmp(value, "dotenv");
    if (!*(bool *)dotenv && strcasecmp(value, "sh") != 0)
        return cli_usage("--format '%s': use sh or dotenv", value);
    return CLI_GO_ON;
}

static int env_main(int argc, char **argv)
{
    static struct config config;
    bool dotenv = false;
    const char *broken = NULL;
    struct cli_own_options own = {{{"format", required_argument, NULL, 'f'}}, take_format, &dotenv};
    int status = cli_read_settings(argc, argv, &own, &config);

    if (status != CLI_GO_ON)
        return status;
    if (optind < argc)
        return cli_usage("unexpected '%s': to run a program, use 'verbena run'", argv[optind]);
    if (!config_variables(&config, find_line_break, &broken))
        return cli_fail("%s", config.problem);
    if (dotenv && broken)
        return cli_fail("%s holds a line break, which the dotenv format cannot", broken);
    if (!config_variables(&config, dotenv ? print_dotenv : print_sh, NULL))
        return cli_fail("%s", config.problem);
    return CLI_DONE;
}

CLI_COMMAND(.name = "env", .summary = "Print the variables that put programs on the device",
            .rank = 20, .main = env_main,
            .help = "Usage: verbena env [OPTIONS] [--format sh|dotenv]\n\n"
                    "Print what 'verbena run' would put in a program's environment, for CI files,\n"
                    "containers and mpirun.\n\n"
                    "Options:\n"
                    "  --format sh|dotenv      Commands for a shell (the default), or NAME=VALUE "
                    "lines.\n" CLI_SETTINGS_HELP "\n"
                    "Examples:\n"
                    "  eval \"$(verbena env --explain)\"\n"
                    "  verbena env --format dotenv >> \"$GITHUB_ENV\"\n");
