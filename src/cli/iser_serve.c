/* verbena iser serve */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/iser.h"
#include "common/util/endpoint.h"
#include "common/util/log.h"
#include "common/util/text.h"
#include "storage/iser/owner.h"
#include "storage/iser/url.h"

static struct verbena_iser_target *_Atomic serving;

static void stop(int number UTIL_UNUSED)
{
    struct verbena_iser_target *target = serving;

    if (target)
        verbena_iser_target_stop(target);
}

static void print_line(void *context UTIL_UNUSED, const char *line)
{
    util_log("%s", line);
}

struct settings {
    const char *name;
    uint64_t block_size;
    enum iser_scheme scheme;
    struct in6_addr address;
    uint16_t port;
    bool chap;
};

static int check_usage(const struct cli_iser *cli, struct settings *settings)
{
    const char *listen = cli_iser_value(cli, CLI_ISER_LISTEN);
    const char *size = cli_iser_value(cli, CLI_ISER_BLOCK_SIZE);
    struct sockaddr_storage address;
    struct iser_url url;
    char shown[512];

    settings->name = cli_iser_value(cli, CLI_ISER_IQN);
    if (!settings->name)
        return cli_usage("serve needs --iqn NAME, such as iqn.2026-01.com.example:disk");
    if (!iser_name_valid(settings->name))
        return cli_usage("--iqn '%s' is not an iSCSI name, such as iqn.2026-01.com.example:disk",
                         settings->name);
    if (size && (!util_text_number(size, 4096, &settings->block_size) ||
                 settings->block_size < 512 || settings->block_size & (settings->block_size - 1)))
        return cli_usage("--block-size must be 512, 1024, 2048 or 4096, not '%s'", size);

    const struct in6_addr *own = config_address(&cli->config);
    if (!listen && own && !IN6_IS_ADDR_LOOPBACK(own) &&
        !(util_address_is_ipv4(own) && own->s6_addr[12] == IN_LOOPBACKNET))
        return cli_usage("--address (or VERBENA_ADDRESS) %s would offer the disks to the network; "
                         "if you mean that, add --listen %s",
                         util_address_text(own).text, util_endpoint_text(own, ISCSI_PORT).text);
    const char *problem = iser_url_parse(&url, listen ? listen : ":3260");
    if (!problem && (*url.target || *url.credentials.initiator.user))
        problem = "it should be ADDR:PORT alone";
    if (!problem && strspn(url.portal, "0123456789") == strlen(url.portal))
        problem = "write a port as ADDR:PORT or :PORT";
    if (!problem)
        problem = util_endpoint_parse(url.portal, own ? util_address_text(own).text : "127.0.0.1",
                                      ISCSI_PORT, &address);
    if (problem)
        return cli_usage("--listen '%s': %s",
                         iser_url_show(shown, sizeof(shown), listen ? listen : ""), problem);
    settings->scheme = url.scheme;
    settings->address = util_address_of((struct sockaddr *)&address, &settings->port);
    return CLI_DONE;
}

static int take_credentials(const struct cli_iser *cli, struct settings *settings,
                            struct verbena_iser_target *target)
{
    struct iser_credentials chap = {0};
    int status = cli_iser_credentials(cli, "VERBENA_CHAP_", &chap);
    const char *problem = status ? NULL : iser_credentials_check(&chap);

    /* An empty variable in a script must not leave the disks open to everyone. */
    if (!status && cli_iser_value(cli, CLI_ISER_CHAP_USER) && !*chap.initiator.user)
        problem = "--chap-user is empty";
    else if (!status && !problem && !*chap.initiator.user &&
             (getenv("VERBENA_CHAP_USERNAME") || getenv("VERBENA_CHAP_PASSWORD")))
        problem = "VERBENA_CHAP_USERNAME or VERBENA_CHAP_PASSWORD is empty; unset both to serve "
                  "without CHAP";
    if (problem)
        status = cli_usage("%s", problem);
    verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_USER, chap.initiator.user);
    verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_SECRET, chap.initiator.secret);
    verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_TARGET_USER, chap.target.user);
    verbena_iser_target_set_text(target, VERBENA_ISER_CHAP_TARGET_SECRET, chap.target.secret);
    settings->chap = *chap.initiator.secret;
    explicit_bzero(&chap, sizeof(chap));
    return status;
}

static int serve(const struct cli_iser *cli, const struct settings *settings,
                 struct verbena_iser_target *target)
{
    static const char *const schemes[] = {"", "iscsi://", "iser://"};
    static const char *const spoken[] = {"", "iSER", "iSCSI", "iSER and iSCSI"};
    unsigned flags = cli_iser_value(cli, CLI_ISER_READ_ONLY) ? VERBENA_ISER_READ_ONLY : 0,
             protocols;
    bool owner_only = !settings->chap && !cli_iser_value(cli, CLI_ISER_LISTEN);
    char portal[128];

    verbena_iser_target_set_log(target, print_line, NULL);
    for (int i = 0; i < cli->operand_count; i++)
        if (verbena_iser_target_add_file(target, cli->operands[i], (uint32_t)settings->block_size,
                                         flags) < 0)
            return cli_fail("%s", verbena_iser_target_error(target));
    if (cli_iser_value(cli, CLI_ISER_QUIET))
        verbena_iser_target_set_log(target, NULL, NULL);
    if (owner_only)
        iser_target_admit_only_owner(target, config_preloaded());
    snprintf(portal, sizeof(portal), "%s%s", schemes[settings->scheme],
             util_endpoint_text(&settings->address, settings->port).text);
    int port = verbena_iser_target_listen(target, portal, &protocols);
    if (port < 0)
        return cli_fail("%s", verbena_iser_target_error(target));
    serving = target;
    cli_iser_on_signals(stop, false); /* a second signal must not skip the last flush */
    util_log("listening on %s (%s): %s with %d %sLUN%s, %s",
             util_endpoint_text(&settings->address, (uint16_t)port).text, spoken[protocols],
             settings->name, cli->operand_count, flags ? "read-only " : "",
             cli->operand_count == 1 ? "" : "s",
             settings->chap ? "CHAP required"
             : owner_only   ? "no CHAP, only this user and root"
                            : "no CHAP");
    if (owner_only && !config_preloaded())
        util_log("an adapter does not show a peer's user, so iSER logins need --listen or CHAP");
    int error = verbena_iser_target_run(target);
    serving = NULL;
    return error ? cli_fail("%s", verbena_iser_target_error(target)) : CLI_DONE;
}

int cli_iser_serve(struct cli_iser *cli)
{
    struct settings settings = {0};
    int status = check_usage(cli, &settings);

    if (!status && settings.scheme != ISER_SCHEME_ISCSI)
        status = cli_iser_device(cli);
    if (status)
        return status;
    struct verbena_iser_target *target = verbena_iser_target_new(settings.name);
    if (!target)
        return cli_fail("cannot make the target: %s", strerror(errno));
    status = take_credentials(cli, &settings, target);
    if (!status)
        status = serve(cli, &settings, target);
    verbena_iser_target_free(target);
    return status;
}
