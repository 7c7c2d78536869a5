/* What the commands share. Each command is one file that ends in CLI_COMMAND. */
#pragma once

#include "common/util/base.h"

enum cli_status {
    CLI_DONE = 0,
    CLI_FAILED = 1,
    CLI_USAGE = 2,
};

struct cli_command {
    const char *name;
    const char *summary; /* one line, for `verbena --help` */
    const char *help;    /* usage, options and examples, for `verbena NAME --help` */
    int rank;            /* its place in `verbena --help` */
    /* argv[0] is the command's name. Returns the exit status. */
    int (*main)(int argc, char **argv);
};

/* Adds a command: CLI_COMMAND(.name = "dump", ...); */
#define CLI_COMMAND(...)                                     \
    static const struct cli_command command = {__VA_ARGS__}; \
    static const struct cli_command *const command_entry     \
        __attribute__((used, section("cli_commands"))) = &command

/* Prints the running command's help and returns CLI_DONE. */
int cli_help(void);

/* Print one line on standard error, and return CLI_FAILED or CLI_USAGE. */
int cli_fail(const char *format, ...) UTIL_PRINTF(1, 2);
int cli_usage(const char *format, ...) UTIL_PRINTF(1, 2);

/*
 * Reports what getopt_long returned for a bad option, and returns CLI_USAGE. The option string must
 * start with ':' (after a '+', if any).
 */
int cli_bad_option(int result, char **argv);
