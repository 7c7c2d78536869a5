/* verbena on: moves to another host of the cluster, and becomes the program. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cluster/cluster.h"
#include "cli/program.h"
#include "cli/settings.h"
#include "common/util/memory.h"

/* Those of ssh's options that say how to connect, and so change nothing here. */
#define SSH_OPTIONS "46AaCKkqTtvXxYyB:b:c:E:e:F:I:i:J:l:m:o:p:S:"
#define SHELL_CHARACTERS " \t\n\"'\\$`;&|<>()*?[{~="

struct request {
    const char *host;
    char **words;
    bool shell, plain, no_input;
};

/* Reads options up to the next other word. */
static int read_options(int argc, char **argv, struct request *request)
{
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'}, {"shell", no_argument, NULL, 's'}, {0}};

    for (int code; (code = getopt_long(argc, argv, "+:hn" SSH_OPTIONS, options, NULL)) != -1;) {
        if (code == 'h')
            return cli_help();
        if (code == '?' || code == ':')
            return cli_bad_option(code, argv);
        request->shell |= code == 's';
        request->no_input |= code == 'n';
    }
    return CLI_GO_ON;
}

/* As with ssh, options may stand on both sides of the host. */
static int read_request(int argc, char **argv, struct request *request)
{
    int status = read_options(argc, argv, request);

    if (status != CLI_GO_ON)
        return status;
    if (optind == argc)
        return cli_usage("name a host and a program");
    argc -= optind;
    argv += optind;
    optind = 0;
    const char *at = strrchr(argv[0], '@');

    request->host = at ? at + 1 : argv[0];
    status = read_options(argc, argv, request);
    request->words = argv + optind;
    request->plain = !strcmp(argv[optind - 1], "--");
    return status;
}

static bool is_shell_word(const char *word)
{
    static const char *const words[] = {
        "!",   ".",  ":",   "case", "cd",   "command", "eval",  "exec",  "exit",  "export",
        "for", "if", "set", "trap", "type", "ulimit",  "umask", "unset", "until", "while"};

    for (size_t i = 0; i < UTIL_COUNT(words); i++)
        if (!strcmp(word, words[i]))
            return true;
    return strpbrk(word, SHELL_CHARACTERS);
}

/* Launchers write for the shell that ssh would start. Their first word is then no program's. */
static bool needs_shell(const struct request *request)
{
    char path[PATH_MAX];

    return request->shell || (!request->plain && is_shell_word(request->words[0]) &&
                              !config_find_program(request->words[0], path));
}

static int become_shell(char **words)
{
    char *line;
    size_t size;
    FILE *out = util_need(open_memstream(&line, &size));

    for (char **word = words; *word; word++)
        fprintf(out, "%s%s", word == words ? "" : " ", *word);
    fclose(out);
    int status = cli_become_program((char *[]){(char[]){"/bin/sh"}, (char[]){"-c"}, line, NULL});

    free(line);
    return status;
}

static int on_main(int argc, char **argv)
{
    struct request request = {0};
    int status = read_request(argc, argv, &request);

    if (status != CLI_GO_ON)
        return status;
    if (!request.words || !request.words[0])
        return cli_usage("name a program to run on %s", request.host);
    if (!host_cluster_self())
        return cli_fail("'verbena on' works only inside a cluster; start one with 'verbena cluster "
                        "-- bash'");
    unsigned host = cluster_find_host(request.host);

    if (!host)
        return cli_fail("unknown host '%s': this cluster has host1 to " CLUSTER_HOST_NAME,
                        request.host, cluster_count_hosts());
    int error = cluster_enter(host);

    if (!error && !config_preloaded())
        error = cluster_restore_variables();
    if (error)
        return cli_fail("cannot move to %s: %s; a program before this one may have given up its "
                        "user or its capabilities",
                        request.host, strerror(-error));
    if (request.no_input && !freopen("/dev/null", "r", stdin))
        return cli_fail("-n: cannot open /dev/null");
    cluster_offer_launcher();
    return needs_shell(&request) ? become_shell(request.words) : cli_become_program(request.words);
}

CLI_COMMAND(.name = "on", .summary = "Run a program on another host of the cluster", .rank = 15,
            .main = on_main,
            .help =
                "Usage: verbena on [OPTIONS] HOST [--] PROGRAM [ARGUMENT...]\n\n"
                "Inside 'verbena cluster', run a program on that host, in the same directory and\n"
                "with the same environment. Signals, terminal and exit status are the program's.\n"
                "It can stand in for ssh: a command line for a shell is run by one, and ssh's\n"
                "options for connecting are ignored.\n\n"
                "Options:\n"
                "  --shell  Always join the words and give them to sh, as ssh does.\n"
                "  -n       Take standard input from /dev/null.\n\n"
                "Examples:\n"
                "  verbena on host2 ibv_rc_pingpong &\n"
                "  verbena on host2 'ip address | grep inet'\n"
                "  mpirun --mca plm_rsh_agent 'verbena on' -H host1,host2 ./job\n");
