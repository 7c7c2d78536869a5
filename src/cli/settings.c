#include "cli/settings.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/host/host.h"
#include "common/host/user.h"
#include "device/capture/capture.h"
#include "device/fault/fault.h"

static bool has_device_for(const struct config *config, const struct fault_rule *rule)
{
    for (unsigned i = 0; i < config_device_count(config); i++)
        if (fault_is_for_device(rule, config_device(config, i).name))
            return true;
    return false;
}

int cli_check_settings(struct config *config)
{
    struct fault_spec spec = {0};
    struct fault_problem problem;

    if (!config_check(config))
        return cli_usage("%s", config->problem);
    /* config_check runs in every program too, and so compares only the spelling. */
    if (config_same_file(config->log, config->capture))
        return cli_usage("--log and --capture name the same file, %s", config->log);
    if (config->fault[0] &&
        !fault_parse(config->fault, config->transport == CONFIG_IWARP, &spec, &problem))
        return cli_usage("--fault: %s", problem.text);
    for (const struct fault_rule *rule = spec.rules; rule < spec.rules + spec.count; rule++)
        if (!has_device_for(config, rule))
            return cli_usage("--fault: the run has no device %.*s; its first is %s",
                             (int)rule->device.length, rule->device.text,
                             config_device_name(config));
    return CLI_GO_ON;
}

int cli_read_settings(int argc, char **argv, const struct cli_own_options *own,
                      struct config *config)
{
    struct option options[CONFIG_SETTINGS + CLI_OWN_OPTIONS + 2] = {{"help", no_argument, 0, 'h'}};
    int status = CLI_GO_ON;
    char letters[32];

    snprintf(letters, sizeof(letters), "+:h%s", own && own->letters ? own->letters : "");
    config_options(options + 1);
    if (own)
        memcpy(options + 1 + CONFIG_SETTINGS, own->options, sizeof(own->options));
    if (!config_from_environment(config))
        return cli_usage("%s", config->problem);
    for (int code;
         status == CLI_GO_ON && (code = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (code >= CONFIG_OPTION && own && own->has_setting)
            *own->has_setting = true;
        if (code == 'h')
            status = cli_help();
        else if (code >= CONFIG_OPTION && !config_set_option(config, code, optarg))
            status = cli_usage("%s", config->problem);
        else if (code == '?' || code == ':')
            status = cli_bad_option(code, argv);
        else if (code < CONFIG_OPTION && own)
            status = own->take(code, optarg, own->context);
    }
    return status == CLI_GO_ON ? cli_check_settings(config) : status;
}

static const char *prepare_log(const char *path)
{
    struct stat status;

    /* To open and close a named pipe would tell its reader that the log has ended. */
    if (!stat(path, &status) && S_ISFIFO(status.st_mode))
        return access(path, W_OK) ? strerror(errno) : NULL;
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_NONBLOCK, 0600);
    if (fd < 0)
        return strerror(errno);
    const char *wrong = host_make_private(fd, path);
    close(fd);
    return wrong;
}

static int prepare_file(const char *option, const char *pattern,
                        const char *(*prepare)(const char *path))
{
    char path[PATH_MAX], folder[PATH_MAX];
    const char *wrong = NULL;

    if (!pattern[0])
        return CLI_GO_ON;
    if (!config_expand_path(pattern, path))
        wrong = "the path is too long";
    /* This process may be a launcher that never uses the device, and then needs no file. */
    else if (config_path_has_pid(pattern) && access(path, F_OK))
        wrong = access(dirname(memcpy(folder, path, sizeof(path))), W_OK) ? strerror(errno) : NULL;
    else
        wrong = prepare(path);
    return wrong ? cli_fail("%s: cannot write %s: %s", option, path, wrong) : CLI_GO_ON;
}

int cli_prepare_run(const struct config *config)
{
    for (unsigned i = 0; i < config_device_count(config); i++) {
        struct in6_addr address = config_device(config, i).address;

        if (!IN6_IS_ADDR_UNSPECIFIED(&address) && !host_is_local(&address))
            return cli_fail("%s: no interface that is up has the address %s; 'ip address' lists "
                            "this host's, and any of 127.0.0.0/8 will do within the host",
                            util_address_equal(&address, &config->address) ? "--address"
                                                                           : "--device",
                            util_address_text(&address).text);
    }
    int status = prepare_file("--log", config->log, prepare_log);
    /* A run inside another must keep what that one has recorded. */
    if (status != CLI_GO_ON || !strcmp(config->capture, config->outer_capture))
        return status;
    return prepare_file("--capture", config->capture, capture_prepare);
}
