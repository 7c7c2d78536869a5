/* verbena iser ls, info and copy */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/iser.h"
#include "common/util/clock.h"
#include "common/util/log.h"
#include "common/util/text.h"
#include "common/util/units.h"
#include "storage/iser/client.h"
#include "storage/iser/copy.h"
#include "storage/scsi/codes.h"

#define CHAP_VARIABLES "LIBISCSI_CHAP_"

/* Sessions */

static int parse_url(struct iser_url *url, const char *text, bool needs_lun)
{
    const char *problem = iser_client_parse_url(url, text, needs_lun);
    char shown[512];

    if (!problem)
        return CLI_DONE;
    iser_url_show(shown, sizeof(shown), text);
    return cli_usage("the URL '%s' is not valid: %s; write iser://HOST:PORT/IQN/LUN", shown,
                     problem);
}

/* RoCE and iWARP cannot hear each other, and a URL does not say which is meant. */
static void print_failure(void *context, const char *reason, const struct iser_url *unreached,
                          int error)
{
    const struct config *config = context;
    const char *hint = "";

    if (unreached && unreached->scheme == ISER_SCHEME_ISER && config_preloaded() &&
        (error == -ECONNREFUSED || error == -EHOSTUNREACH || error == -ECONNABORTED))
        hint = config->transport == CONFIG_IWARP
                   ? " (over iWARP; a RoCE target needs --transport roce)"
                   : " (over RoCE; an iWARP target needs --transport iwarp)";
    cli_fail("%s%s", reason, hint);
}

static int prepare(struct iser_client *client, struct cli_iser *cli, bool needs_device)
{
    const char *timeout = cli_iser_value(cli, CLI_ISER_TIMEOUT);
    const char *name = cli_iser_value(cli, CLI_ISER_INITIATOR_NAME);
    uint64_t seconds = 30;

    if (timeout && (!util_text_number(timeout, 86400, &seconds) || !seconds))
        return cli_usage("--timeout must be whole seconds, from 1 to 86400, not '%s'", timeout);
    if (name && !iser_name_valid(name))
        return cli_usage("--initiator-name '%s' is not an iSCSI name, such as "
                         "iqn.2026-01.com.example:host",
                         name);
    *client = (struct iser_client){.initiator_name = name,
                                   .timeout_ms = (uint32_t)seconds * 1000,
                                   .failed = print_failure,
                                   .context = &cli->config};
    int status = needs_device ? cli_iser_device(cli) : CLI_DONE;
    return status ? status : cli_iser_credentials(cli, CHAP_VARIABLES, &client->chap);
}

/* ls */

static void print_target(const char *name, const char *address)
{
    printf("%s at %s\n", name, address);
    fflush(stdout);
}

static void print_lun(const struct iser_url *url, const struct verbena_iser_lun_info *info)
{
    printf("  LUN %-3u %-10s %10s %s  %s\n", url->lun, scsi_device_type_name(info->device_type),
           info->size ? util_size_text((double)info->size).text : "-",
           !info->size       ? "  "
           : info->read_only ? "ro"
                             : "rw",
           iser_url_text(url).text);
}

int cli_iser_ls(struct cli_iser *cli)
{
    struct iser_listing listing = {.target = print_target, .lun = print_lun};
    struct iser_client client;
    struct iser_url url;
    int status = parse_url(&url, cli->operands[0], false);

    if (status)
        return status;
    /* A bare portal is asked over TCP, and then over RDMA. An iWARP portal has only the second. */
    listing.may_try_iser = !url.scheme;
    if (!url.scheme)
        url.scheme = cli->config.transport == CONFIG_IWARP ? ISER_SCHEME_ISER : ISER_SCHEME_ISCSI;
    status = prepare(&client, cli, url.scheme == ISER_SCHEME_ISER);
    if (status)
        return status;
    enum iser_list_result result = iser_client_list(&client, &url, &listing);
    if (result == ISER_LIST_TRY_ISER) {
        if (config_preloaded())
            util_log("%s; trying iSER", listing.tcp_result);
        status = cli_iser_keep_credentials(cli, CHAP_VARIABLES, &client.chap);
        if (!status)
            status = cli_iser_device(cli);
        if (status)
            return status;
        url.scheme = ISER_SCHEME_ISER;
        result = iser_client_list(&client, &url, &listing);
    }
    if (result == ISER_LIST_EMPTY)
        util_log("%s lists no target for this initiator", url.portal);
    return result == ISER_LIST_FAILED ? CLI_FAILED : CLI_DONE;
}

/* info */

static void print_info(const struct verbena_iser_lun_info *info)
{
    printf("type:          %s\n", scsi_device_type_name(info->device_type));
    printf("vendor:        %s\nproduct:       %s\n", info->vendor, info->product);
    printf("revision:      %s\nserial:        %s\n", info->revision, info->serial);
    if (!info->block_size)
        return;
    printf("size:          %" PRIu64 " bytes (%s)\n", info->size,
           util_size_text((double)info->size).text);
    printf("blocks:        %" PRIu64 "\n", info->size / info->block_size);
    printf("block size:    %u\n", info->block_size);
    printf("max transfer:  %s\n",
           info->max_transfer ? util_size_text(info->max_transfer).text : "not stated");
    printf("read-only:     %s\n", info->read_only ? "yes" : "no");
    printf("write cache:   %s\n", info->write_cache ? "yes" : "no");
    printf("unmap:         %s\n", info->thin ? "yes" : "no");
}

static void print_session(struct verbena_iser_session *session)
{
    static const char *const keys[] = {"RDMAExtensions", "ImmediateData", "HeaderDigest",
                                       "FirstBurstLength", "MaxBurstLength"};
    uint32_t values[UTIL_COUNT(keys)] = {0};

    for (size_t i = 0; i < UTIL_COUNT(keys); i++)
        verbena_iser_negotiated(session, keys[i], &values[i]);
    printf("session:       %s%s, %simmediate data, first burst %s, burst %s\n",
           values[0] ? "iSER" : "iSCSI", values[2] ? " with header digests" : "",
           values[1] ? "" : "no ", util_size_text(values[3]).text, util_size_text(values[4]).text);
}

int cli_iser_info(struct cli_iser *cli)
{
    struct verbena_iser_lun_info info;
    struct iser_client client;
    struct iser_url url;
    int status = parse_url(&url, cli->operands[0], true);

    if (!status)
        status = prepare(&client, cli, url.scheme == ISER_SCHEME_ISER);
    if (status)
        return status;
    struct verbena_iser_session *session = iser_client_log_in(&client, &url);
    if (!session)
        return CLI_FAILED;
    if (verbena_iser_lun_info(session, url.lun, &info, sizeof(info))) {
        status = cli_fail("%s: %s", iser_url_text(&url).text, verbena_iser_error(session));
    } else {
        printf("target:        %s\nportal:        %s\nLUN:           %u\n", url.target, url.portal,
               url.lun);
        print_info(&info);
        print_session(session);
    }
    iser_client_log_out(session);
    return status;
}

/* copy */

static volatile sig_atomic_t interrupted;

static void interrupt(int number)
{
    interrupted = number;
}

struct meter {
    uint64_t start, shown;
    bool quiet, terminal;
};

static struct util_quantity rate(const struct meter *meter, uint64_t bytes)
{
    return util_size_text((double)bytes * UTIL_SECOND / (double)(util_now() - meter->start + 1));
}

static bool show_progress(void *context, uint64_t done, uint64_t total)
{
    struct meter *meter = context;
    uint64_t now = util_now();
    char line[128];

    if (!meter->quiet &&
        now - meter->shown >= (meter->terminal ? 100 * UTIL_MS : 2 * UTIL_SECOND)) {
        snprintf(line, sizeof(line), "%3d%%  %s of %s, %s/s", (int)(100.0 * done / total),
                 util_size_text((double)done).text, util_size_text((double)total).text,
                 rate(meter, done).text);
        if (meter->terminal)
            fprintf(stderr, "\r%s\033[K", line);
        else
            util_log("%s", line);
        meter->shown = now;
    }
    return !interrupted;
}

static int run_copy(struct iser_copy *copy, bool quiet)
{
    uint64_t now = util_now();
    struct meter meter = {now, now, quiet, isatty(STDERR_FILENO)};

    copy->progress = show_progress;
    copy->context = &meter;
    cli_iser_on_signals(interrupt, true);
    bool good = iser_copy(copy);
    if (meter.terminal && meter.shown != meter.start)
        fputs("\r\033[K", stderr);
    if (!good)
        return cli_fail("%s%s", copy->error,
                        copy->written ? "; the destination may hold a part of the copy" : "");
    if (!quiet)
        util_log("100%%  copied %" PRIu64 " bytes (%s) in %.2f s, %s/s", copy->size,
                 util_size_text((double)copy->size).text, (double)(util_now() - now) / UTIL_SECOND,
                 rate(&meter, copy->size).text);
    return CLI_DONE;
}

int cli_iser_copy(struct cli_iser *cli)
{
    struct iser_copy copy = {.from.name = cli->operands[0], .to.name = cli->operands[1]};
    struct iser_copy_end *ends[] = {&copy.from, &copy.to};
    struct iser_url urls[2] = {0};
    struct iser_client client;
    int status = CLI_DONE;

    for (int i = 0; i < 2 && !status; i++)
        if (iser_client_means_url(ends[i]->name))
            status = parse_url(&urls[i], ends[i]->name, true);
    if (!status && !urls[0].scheme && !urls[1].scheme)
        status = cli_usage("the source or the destination must be an iser:// or iscsi:// URL");
    if (!status && !strcmp(copy.to.name, "-") && isatty(STDOUT_FILENO))
        status = cli_usage("standard output is a terminal; name a file, or redirect it");
    if (!status)
        status = prepare(&client, cli,
                         urls[0].scheme == ISER_SCHEME_ISER || urls[1].scheme == ISER_SCHEME_ISER);
    if (!status)
        status = iser_copy_log_in(&copy, &client, urls)
                     ? run_copy(&copy, cli_iser_value(cli, CLI_ISER_QUIET))
                     : CLI_FAILED;
    iser_copy_log_out(&copy);
    if (interrupted && status)
        raise(interrupted); /* so that a shell's loop ends too */
    return status;
}
