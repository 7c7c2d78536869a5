/* Finds the command, and prints what all commands print alike. */
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "common/util/log.h"

/* The linker gathers every CLI_COMMAND between these. */
extern const struct cli_command *const __start_cli_commands[] __attribute__((weak));
extern const struct cli_command *const __stop_cli_commands[] __attribute__((weak));

static const struct cli_command *running;

int cli_help(void)
{
    fputs(running->help, stdout);
    return CLI_DONE;
}

int cli_fail(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    util_vlog(format, arguments);
    va_end(arguments);
    return CLI_FAILED;
}

int cli_usage(const char *format, ...)
{
    char reason[1024];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(reason, sizeof(reason), format, arguments);
    va_end(arguments);
    util_log("%s (see 'verbena %s%s--help')", reason, running ? running->name : "",
             running ? " " : "");
    return CLI_USAGE;
}

/* Whether the bad letter has more after it in `word`, which optind has then not yet passed. */
static bool is_inside(const char *word)
{
    if (!word || word[0] != '-' || word[1] == '-' || optopt > UCHAR_MAX)
        return false;
    const char *letter = strchr(word + 1, optopt);
    return letter && letter[1];
}

int cli_bad_option(int result, char **argv)
{
    const char *word = argv[optind - 1];

    if (result == ':')
        return cli_usage("%s needs a value", word);
    if (optopt && (strncmp(word, "--", 2) != 0 || !strchr(word, '=') || is_inside(argv[optind])))
        return cli_usage("unknown option -%c", optopt);
    if (optopt)
        return cli_usage("%.*s takes no value", (int)strcspn(word, "="), word);
    return cli_usage("unknown option %s", word);
}

/* The command of the lowest rank above `rank`, or NULL. */
static const struct cli_command *command_after(int rank)
{
    const struct cli_command *next = NULL;

    for (const struct cli_command *const *c = __start_cli_commands; c < __stop_cli_commands; c++)
        if ((*c)->rank > rank && (!next || (*c)->rank < next->rank))
            next = *c;
    return next;
}

static int overview(void)
{
    puts("Usage: verbena COMMAND [OPTIONS]\n\nRDMA in user space that you can see into.\n\n"
         "Commands:");
    for (const struct cli_command *c = command_after(0); c; c = command_after(c->rank))
        printf("  %-9s %s\n", c->name, c->summary);
    puts("\nExamples:\n"
         "  verbena demo\n"
         "  verbena run -- ibv_devinfo\n\n"
         "'verbena COMMAND --help' describes a command; 'verbena --version' prints the version.");
    return CLI_DONE;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2)
        return cli_usage("name a command");
    bool help = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help");
    if (help && argc == 2)
        return overview();
    if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V")) {
        puts("verbena " VERBENA_VERSION);
        return CLI_DONE;
    }
    const char *name = argv[help ? 2 : 1];
    for (running = command_after(0); running; running = command_after(running->rank))
        if (!strcmp(running->name, name))
            return help ? cli_help() : running->main(argc - 1, argv + 1);
    return cli_usage("unknown command '%s'", name);
}

int main(int argc, char **argv)
{
    int status = dispatch(argc, argv);

    if ((fflush(stdout) || ferror(stdout)) && status == CLI_DONE)
        return cli_fail("cannot write the output: %s", strerror(errno));
    return status;
}
