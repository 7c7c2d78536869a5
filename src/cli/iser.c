/* verbena iser: its options, and the choice of a device. */
#include "cli/iser.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/device.h"
#include "cli/secret.h"
#include "cli/settings.h"
#include "common/util/log.h"
#include "storage/iser/url.h"

enum {
    SERVE = 1,
    LS = 2,
    INFO = 4,
    COPY = 8,
    CLIENTS = LS | INFO | COPY,
    ALL = SERVE | CLIENTS
};

static const struct action {
    const char *name, *operands;
    unsigned bit;
    int least, most;
    int (*run)(struct cli_iser *cli);
} actions[] = {
    {"serve", "from 1 to 256 images", SERVE, 1, 256, cli_iser_serve},
    {"ls", "one portal or URL", LS, 1, 1, cli_iser_ls},
    {"info", "one URL", INFO, 1, 1, cli_iser_info},
    {"copy", "a source and a destination", COPY, 2, 2, cli_iser_copy},
};

static const struct {
    struct option option;
    unsigned actions;
} own_options[] = {
    {{"help", no_argument, NULL, 'h'}, ALL},
    {{"iqn", required_argument, NULL, CLI_ISER_IQN}, SERVE},
    {{"listen", required_argument, NULL, CLI_ISER_LISTEN}, SERVE},
    {{"read-only", no_argument, NULL, CLI_ISER_READ_ONLY}, SERVE},
    {{"block-size", required_argument, NULL, CLI_ISER_BLOCK_SIZE}, SERVE},
    {{"chap-user", required_argument, NULL, CLI_ISER_CHAP_USER}, ALL},
    {{"chap-secret-file", required_argument, NULL, CLI_ISER_CHAP_FILE}, ALL},
    {{"chap-target-user", required_argument, NULL, CLI_ISER_TARGET_USER}, ALL},
    {{"chap-target-secret-file", required_argument, NULL, CLI_ISER_TARGET_FILE}, ALL},
    {{"initiator-name", required_argument, NULL, CLI_ISER_INITIATOR_NAME}, CLIENTS},
    {{"timeout", required_argument, NULL, CLI_ISER_TIMEOUT}, CLIENTS},
    {{"quiet", no_argument, NULL, CLI_ISER_QUIET}, SERVE | COPY},
};

void cli_iser_on_signals(void (*handler)(int number), bool once)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = handler, .sa_flags = once ? (int)SA_RESETHAND : 0},
                     before;

    for (size_t i = 0; i < UTIL_COUNT(numbers); i++)
        if (numbers[i] != SIGHUP || sigaction(SIGHUP, NULL, &before) ||
            before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL); /* under nohup, SIGHUP stays ignored */
}

int cli_iser_device(struct cli_iser *cli)
{
    return cli_choose_device(&cli->config, cli->device_wanted, cli->argv);
}

static const struct {
    enum verbena_iser_text_setting setting;
    enum cli_iser_option option;
    const char *variable;
    bool in_file;
} sources[] = {
    {VERBENA_ISER_CHAP_USER, CLI_ISER_CHAP_USER, "USERNAME", false},
    {VERBENA_ISER_CHAP_SECRET, CLI_ISER_CHAP_FILE, "PASSWORD", true},
    {VERBENA_ISER_CHAP_TARGET_USER, CLI_ISER_TARGET_USER, "TARGET_USERNAME", false},
    {VERBENA_ISER_CHAP_TARGET_SECRET, CLI_ISER_TARGET_FILE, "TARGET_PASSWORD", true},
};

int cli_iser_credentials(const struct cli_iser *cli, const char *prefix,
                         struct iser_credentials *chap)
{
    char name[64], secret[2 * ISER_SETTING_MAX];
    int status = CLI_DONE;

    for (size_t i = 0; i < UTIL_COUNT(sources) && !status; i++) {
        const char *value = cli_iser_value(cli, sources[i].option);

        snprintf(name, sizeof(name), "%s%s", prefix, sources[i].variable);
        if (value && sources[i].in_file) {
            status = cli_read_secret(value, secret, ISER_SETTING_MAX);
            value = secret;
        } else if (!value) {
            value = getenv(name);
        }
        if (!status && value && iser_credentials_set(chap, sources[i].setting, value))
            status = cli_usage("a CHAP user or secret holds at most 255 bytes");
    }
    explicit_bzero(secret, sizeof(secret));
    return status;
}

/* Takes out the one or two words of an option that has this value. */
static void drop_option(char **argv, const char *value)
{
    char **to = argv;

    for (char **word = argv; *word; word++) {
        if (*word == value)
            to--;
        else if (!strchr(*word, '=') || strchr(*word, '=') + 1 != value)
            *to++ = *word;
    }
    *to = NULL;
}

int cli_iser_keep_credentials(struct cli_iser *cli, const char *prefix,
                              const struct iser_credentials *chap)
{
    const char *values[] = {chap->initiator.user, chap->initiator.secret, chap->target.user,
                            chap->target.secret};
    char name[64];

    for (size_t i = 0; i < UTIL_COUNT(sources); i++) {
        const char *path = cli_iser_value(cli, sources[i].option);

        if (!path || !sources[i].in_file)
            continue;
        snprintf(name, sizeof(name), "%s%s", prefix, sources[i].variable);
        if (setenv(name, values[i], 1))
            return cli_fail("out of memory");
        drop_option(cli->argv, path);
    }
    return CLI_DONE;
}

static bool is_same_file(const char *pattern, const char *path)
{
    char expanded[PATH_MAX];
    struct stat a, b;

    if (!*pattern || !path || !config_expand_path(pattern, expanded))
        return false;
    if (stat(expanded, &a) || stat(path, &b))
        return config_same_file(pattern, path);
    return a.st_dev == b.st_dev && a.st_ino == b.st_ino &&
           (S_ISREG(a.st_mode) || S_ISBLK(a.st_mode));
}

/* A capture, a log or a copy must not be written over a file that the command also uses. */
static int check_outputs(const struct cli_iser *cli, const struct action *action)
{
    const char *secrets[] = {cli_iser_value(cli, CLI_ISER_CHAP_FILE),
                             cli_iser_value(cli, CLI_ISER_TARGET_FILE)};
    int files = action->bit & (SERVE | COPY) ? cli->operand_count : 0;

    for (int i = 0; i < files + 2; i++) {
        const char *path = i < files ? cli->operands[i] : secrets[i - files], *output = NULL;

        if (action->bit == COPY && i < files && !strcmp(path, "-"))
            path = i ? "/dev/stdout" : "/dev/stdin";
        if (is_same_file(cli->config.capture, path))
            output = "--capture";
        else if (is_same_file(cli->config.log, path))
            output = "--log";
        else if (action->bit == COPY && i >= files && is_same_file(cli->operands[1], path))
            output = "the copy";
        if (output)
            return cli_usage("%s would write to %s, which this command uses; name another file",
                             output, path);
    }
    return CLI_DONE;
}

/* Returns an exit status, or CLI_GO_ON. */
static int parse(struct cli_iser *cli, const struct action *action, int argc, char **argv)
{
    struct option options[UTIL_COUNT(own_options) + CONFIG_SETTINGS + 1] = {0};
    size_t count = 0;

    for (size_t i = 0; i < UTIL_COUNT(own_options); i++)
        if (own_options[i].actions & action->bit)
            options[count++] = own_options[i].option;
    config_options(options + count);
    for (int code; (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (code == 'h')
            return cli_help();
        if (code < CLI_ISER_IQN)
            return cli_bad_option(code, argv);
        if (code < CONFIG_OPTION)
            cli->values[code - CLI_ISER_IQN] = optarg ? optarg : "";
        else if (!config_set_option(&cli->config, code, optarg))
            return cli_usage("%s", cli->config.problem);
        cli->device_wanted |= code >= CONFIG_OPTION;
    }
    cli->operands = argv + optind;
    cli->operand_count = argc - optind;
    if (cli->operand_count < action->least || cli->operand_count > action->most)
        return cli_usage("%s takes %s", action->name, action->operands);
    int status = check_outputs(cli, action);
    return status ? status : cli_check_settings(&cli->config);
}

/* Returns a copy of the arguments, and takes the secrets out of those that ps shows. */
static char **hide_secrets(int argc, char **argv)
{
    size_t size = ((size_t)argc + 1) * sizeof(*argv);

    for (int i = 0; i < argc; i++)
        size += strlen(argv[i]) + 1;
    char **copy = calloc(1, size);
    if (!copy)
        return NULL;
    char *next = (char *)(copy + argc + 1);
    for (int i = 0; i < argc; i++) {
        copy[i] = next;
        next = stpcpy(next, argv[i]) + 1;
        iser_url_hide_secrets(argv[i]);
    }
    return copy;
}

static int iser_main(int argc, char **argv)
{
    static struct cli_iser cli;

    if (argc < 2)
        return cli_usage("name one of serve, ls, info and copy");
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help"))
        return cli_help();
    /* Both become failed writes. */
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    argv = cli.argv = hide_secrets(argc, argv);
    if (!argv)
        return cli_fail("out of memory");
    if (!config_from_environment(&cli.config))
        return cli_usage("%s", cli.config.problem);
    for (const struct action *action = actions; action < actions + UTIL_COUNT(actions); action++) {
        if (strcmp(action->name, argv[1]) != 0)
            continue;
        int status = parse(&cli, action, argc - 1, argv + 1);
        return status == CLI_GO_ON ? action->run(&cli) : status;
    }
    return cli_usage("the first word must be serve, ls, info or copy, not '%s'", argv[1]);
}

CLI_COMMAND(
        .name = "iser", .summary = "Serve disks over iSER, and list, describe and copy them",
        .rank = 100, .main = iser_main,
        .help =
            "Usage: verbena iser serve IMAGE... --iqn NAME [--listen ADDR:PORT] [OPTIONS]\n"
            "       verbena iser ls [OPTIONS] PORTAL|URL\n"
            "       verbena iser info [OPTIONS] URL\n"
            "       verbena iser copy [OPTIONS] SOURCE DESTINATION\n"
            "\n"
            "Serve, list, describe and copy disks with iSCSI over RDMA.\n"
            "A URL is iser://HOST[:PORT]/NAME/LUN, or iscsi://... for TCP.\n"
            "On a host with no RDMA device, Verbena's own is used.\n"
            "\n"
            "Options:\n"
            "  --chap-user NAME, --chap-secret-file FILE\n"
            "                          What the initiator proves itself with.\n"
            "  --chap-target-user NAME, --chap-target-secret-file FILE\n"
            "                          What the target proves itself with, for mutual CHAP.\n"
            "  --transport roce|iwarp  Use Verbena's device, on any host. So does every other\n"
            "                          option of 'verbena run'.\n"
            "\n"
            "Options of serve:\n"
            "  --iqn NAME              The target's name. The images are LUN 0, 1 and so on.\n"
            "  --listen ADDR:PORT      Where to serve (default 127.0.0.1:3260). With iser:// or\n"
            "                          iscsi:// before it, answer that protocol alone. Without\n"
            "                          it or CHAP, only your own user and root are admitted.\n"
            "  --read-only             Refuse writes.\n"
            "  --block-size BYTES      The size of a block: 512, 1024, 2048 or 4096.\n"
            "  --quiet                 Print no line for each login and failure.\n"
            "\n"
            "Options of ls, info and copy:\n"
            "  --initiator-name NAME   Our iSCSI name.\n"
            "  --timeout SECONDS       The wait for the login and for each command (default 30).\n"
            "  --quiet                 Print no progress (copy only).\n"
            "\n"
            "ls, info and copy also read LIBISCSI_CHAP_USERNAME, LIBISCSI_CHAP_PASSWORD and\n"
            "LIBISCSI_CHAP_TARGET_USERNAME and _PASSWORD; serve reads VERBENA_CHAP_ instead.\n"
            "\n"
            "Examples:\n"
            "  verbena iser serve disk.img --iqn iqn.2026-01.com.example:disk\n"
            "  verbena iser ls 127.0.0.1\n"
            "  verbena iser copy iser://127.0.0.1/iqn.2026-01.com.example:disk/0 backup.img\n");
