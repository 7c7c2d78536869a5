/* verbena iser ls, info and copy */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/iser.h"
#include "iser/copy.h"
#include "iser/url.h"
#include "scsi/codes.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

struct size_text {
    char text[24];
};

static struct size_text size_text(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct size_text out;
    size_t unit = 0;

    for (; bytes >= 1024 && unit + 1 < UTIL_COUNT(units); unit++)
        bytes /= 1024;
    snprintf(out.text, sizeof(out.text), "%.*f %s", bytes != (double)(uint64_t)bytes, bytes,
             units[unit]);
    return out;
}

/* Sessions */

/* What the options and the environment say, for every session of the command. */
struct client {
    struct iser_cli *cli;
    struct iser_credentials chap;
    uint64_t timeout;
};

static int parse_url(struct iser_url *url, const char *text, bool needs_lun)
{
    const char *problem = iser_url_parse(url, text);

    if (!problem && *url->portal == ':')
        problem = "it names no host";
    if (!problem && needs_lun && !url->scheme)
        problem = "it must start with iser:// or iscsi://";
    if (!problem && needs_lun && !url->has_lun)
        problem = *url->target ? "it names no LUN" : "it names no target and no LUN";
    /* What comes before an '@' is secret. */
    const char *shown = strchr(text, '@') ? strrchr(text, '@') : text;
    return problem ? cli_usage("the URL '%s%.*s' is not valid: %s; write iser://HOST:PORT/IQN/LUN",
                               shown == text ? "" : "...", (int)strcspn(shown, "?"), shown, problem)
                   : CLI_DONE;
}

static int prepare(struct client *client, struct iser_cli *cli, bool needs_device)
{
    const char *timeout = iser_cli_value(cli, ISER_CLI_TIMEOUT);
    const char *name = iser_cli_value(cli, ISER_CLI_INITIATOR_NAME);

    *client = (struct client){.cli = cli, .timeout = 30};
    if (timeout && (!util_text_number(timeout, 86400, &client->timeout) || !client->timeout))
        return cli_usage("--timeout must be whole seconds, from 1 to 86400, not '%s'", timeout);
    if (name && !iser_name_valid(name))
        return cli_usage("--initiator-name '%s' is not an iSCSI name, such as "
                         "iqn.2026-01.com.example:host",
                         name);
    int status = needs_device ? iser_cli_device(cli) : CLI_DONE;
    return status ? status : iser_cli_credentials(cli, "LIBISCSI_CHAP_", &client->chap);
}

/* What the URL says about CHAP comes first. Returns NULL, having said why. */
static struct verbena_iser_session *new_session(const struct client *client,
                                                const struct iser_url *url)
{
    struct verbena_iser_session *session = verbena_iser_session_new();
    const struct iser_credentials *chaps[] = {&client->chap, &url->credentials};

    if (!session) {
        cli_fail("cannot make a session: %s", strerror(errno));
        return NULL;
    }
    verbena_iser_set_number(session, VERBENA_ISER_TIMEOUT_MS, (uint32_t)client->timeout * 1000);
    verbena_iser_set_text(session, VERBENA_ISER_INITIATOR_NAME,
                          iser_cli_value(client->cli, ISER_CLI_INITIATOR_NAME));
    for (size_t i = 0; i < UTIL_COUNT(chaps); i++) {
        const char *values[] = {chaps[i]->initiator.user, chaps[i]->initiator.secret,
                                chaps[i]->target.user, chaps[i]->target.secret};

        for (unsigned j = 0; j < UTIL_COUNT(values); j++)
            if (*values[j])
                verbena_iser_set_text(session, VERBENA_ISER_CHAP_USER + j, values[j]);
    }
    return session;
}

/* RoCE and iWARP cannot hear each other, and a URL does not say which is meant. */
static int connection_failed(const struct client *client, const struct iser_url *url,
                             const struct verbena_iser_session *session, int error)
{
    const char *hint = "";

    if (url->scheme == ISER_SCHEME_ISER && config_preloaded() &&
        (error == -ECONNREFUSED || error == -EHOSTUNREACH || error == -ECONNABORTED))
        hint = client->cli->config.transport == CONFIG_IWARP
                   ? " (over iWARP; a RoCE target needs --transport roce)"
                   : " (over RoCE; an iWARP target needs --transport iwarp)";
    return cli_fail("%s%s", verbena_iser_error(session), hint);
}

/* Returns NULL, having said why. */
static struct verbena_iser_session *log_in(const struct client *client, const struct iser_url *url,
                                           const char *text)
{
    struct verbena_iser_session *session = new_session(client, url);
    int result = session ? verbena_iser_login(session, text) : 0;

    if (result >= 0)
        return session;
    connection_failed(client, url, session, result);
    verbena_iser_session_free(session);
    return NULL;
}

static void log_out(struct verbena_iser_session *session)
{
    if (session)
        verbena_iser_logout(session);
    verbena_iser_session_free(session);
}

static const char *type_name(uint8_t type)
{
    static const char *const names[32] = {
        [0x00] = "disk",    [0x01] = "tape",       [0x05] = "optical",
        [0x08] = "changer", [0x0c] = "controller", [0x0d] = "enclosure",
    };

    return type < UTIL_COUNT(names) && names[type] ? names[type] : "other";
}

/* ls */

static int list_lun(struct verbena_iser_session *session, struct iser_url url, uint32_t lun)
{
    struct verbena_iser_lun_info info;
    int error = verbena_iser_lun_info(session, lun, &info, sizeof(info));

    if (error == -ENXIO && !url.has_lun) /* a placeholder at LUN 0 */
        return CLI_DONE;
    if (error)
        return cli_fail("%s", verbena_iser_error(session));
    url.has_lun = true;
    url.lun = lun;
    printf("  LUN %-3u %-10s %10s %s  %s\n", lun, type_name(info.device_type),
           info.size ? size_text((double)info.size).text : "-",
           !info.size       ? "  "
           : info.read_only ? "ro"
                            : "rw",
           iser_url_text(&url).text);
    return CLI_DONE;
}

static int list_luns(struct verbena_iser_session *session, const struct iser_url *url)
{
    static uint32_t luns[SCSI_LUN_MAX + 1];
    int status = CLI_DONE;

    luns[0] = url->lun;
    int count = url->has_lun ? 1 : verbena_iser_luns(session, luns, UTIL_COUNT(luns));
    if (count < 0)
        return cli_fail("%s", verbena_iser_error(session));
    for (int i = 0; i < count; i++)
        status |= list_lun(session, *url, luns[i]);
    return status;
}

struct listing {
    const struct client *client;
    struct iser_url url;
    int status;
};

/* A target's LUNs are listed once, through the portal that is known to be within reach. */
static void list_target(void *context, const char *name, const char *address)
{
    struct listing *listing = context;
    struct iser_url *url = &listing->url;

    printf("%s at %s\n", name, address);
    if (!strncmp(url->target, name, ISER_NAME_MAX))
        return;
    snprintf(url->target, sizeof(url->target), "%s", name);
    fflush(stdout);
    if (strpbrk(name, "/@?%")) { /* it would change the URL's meaning */
        listing->status = cli_fail("'%s' is not an iSCSI name", name);
        return;
    }
    struct verbena_iser_session *session = log_in(listing->client, url, iser_url_text(url).text);
    listing->status |= session ? list_luns(session, url) : CLI_FAILED;
    log_out(session);
}

/* Returns an exit status; or -1, in silence, if `may_retry` and the portal had nothing to say. */
static int discover(const struct client *client, const struct iser_url *url, bool may_retry)
{
    struct listing listing = {client, *url, CLI_DONE};
    struct verbena_iser_session *session = new_session(client, url);

    if (!session)
        return CLI_FAILED;
    int count = verbena_iser_discover(session, iser_url_text(url).text, list_target, &listing);
    if (may_retry && count <= 0 && count != -EACCES && count != -EINVAL && count != -ETIMEDOUT)
        listing.status = -1;
    else if (count < 0)
        listing.status = connection_failed(client, url, session, count);
    else if (!count)
        util_log("%s lists no target for this initiator", url->portal);
    if (listing.status < 0 && config_preloaded())
        util_log("%s; trying iSER", count ? verbena_iser_error(session) : "iSCSI lists no target");
    verbena_iser_session_free(session);
    return listing.status;
}

int iser_cli_ls(struct iser_cli *cli)
{
    struct client client;
    struct iser_url url;
    int status = parse_url(&url, cli->operands[0], false);

    if (status)
        return status;
    /* A bare portal is asked over TCP, and then over RDMA. An iWARP portal has only the second. */
    bool bare = !url.scheme;
    if (bare)
        url.scheme = cli->config.transport == CONFIG_IWARP ? ISER_SCHEME_ISER : ISER_SCHEME_ISCSI;
    status = prepare(&client, cli, url.scheme == ISER_SCHEME_ISER);
    if (status)
        return status;
    if (*url.target) {
        struct verbena_iser_session *session = log_in(&client, &url, iser_url_text(&url).text);

        if (session)
            printf("%s at %s\n", url.target, url.portal);
        status = session ? list_luns(session, &url) : CLI_FAILED;
        log_out(session);
        return status;
    }
    status = discover(&client, &url, bare && url.scheme == ISER_SCHEME_ISCSI);
    if (status >= 0)
        return status;
    url.scheme = ISER_SCHEME_ISER;
    status = iser_cli_device(cli);
    return status ? status : discover(&client, &url, false);
}

/* info */

static void print_info(const struct verbena_iser_lun_info *info)
{
    printf("type:          %s\n", type_name(info->device_type));
    printf("vendor:        %s\nproduct:       %s\n", info->vendor, info->product);
    printf("revision:      %s\nserial:        %s\n", info->revision, info->serial);
    if (!info->block_size)
        return;
    printf("size:          %" PRIu64 " bytes (%s)\n", info->size,
           size_text((double)info->size).text);
    printf("blocks:        %" PRIu64 "\n", info->size / info->block_size);
    printf("block size:    %u\n", info->block_size);
    printf("max transfer:  %s\n",
           info->max_transfer ? size_text(info->max_transfer).text : "not stated");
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
           values[1] ? "" : "no ", size_text(values[3]).text, size_text(values[4]).text);
}

int iser_cli_info(struct iser_cli *cli)
{
    struct verbena_iser_lun_info info;
    struct client client;
    struct iser_url url;
    int status = parse_url(&url, cli->operands[0], true);

    if (!status)
        status = prepare(&client, cli, url.scheme == ISER_SCHEME_ISER);
    if (status)
        return status;
    struct verbena_iser_session *session = log_in(&client, &url, cli->operands[0]);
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
    log_out(session);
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

static struct size_text rate(const struct meter *meter, uint64_t bytes)
{
    return size_text((double)bytes * UTIL_SECOND / (double)(util_now() - meter->start + 1));
}

static bool show_progress(void *context, uint64_t done, uint64_t total)
{
    struct meter *meter = context;
    uint64_t now = util_now();
    char line[128];

    if (!meter->quiet &&
        now - meter->shown >= (meter->terminal ? 100 * UTIL_MS : 2 * UTIL_SECOND)) {
        snprintf(line, sizeof(line), "%3d%%  %s of %s, %s/s", (int)(100.0 * done / total),
                 size_text((double)done).text, size_text((double)total).text,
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
    iser_cli_on_signals(interrupt);
    bool good = iser_copy(copy);
    if (meter.terminal && meter.shown != meter.start)
        fputs("\r\033[K", stderr);
    if (!good)
        return cli_fail("%s%s", copy->error,
                        copy->written ? "; the destination may hold a part of the copy" : "");
    if (!quiet)
        util_log("100%%  copied %" PRIu64 " bytes (%s) in %.2f s, %s/s", copy->size,
                 size_text((double)copy->size).text, (double)(util_now() - now) / UTIL_SECOND,
                 rate(&meter, copy->size).text);
    return CLI_DONE;
}

int iser_cli_copy(struct iser_cli *cli)
{
    struct iser_copy copy = {.from.name = cli->operands[0], .to.name = cli->operands[1]};
    struct iser_copy_end *ends[] = {&copy.from, &copy.to};
    struct iser_url urls[2] = {0};
    struct iser_url_text names[2];
    struct client client;
    int status = CLI_DONE;

    /* "iser:/host" is a slip, not a file. */
    for (int i = 0; i < 2 && !status; i++)
        if (iser_url_like(ends[i]->name) || !strncasecmp(ends[i]->name, "iser:", 5) ||
            !strncasecmp(ends[i]->name, "iscsi:", 6))
            status = parse_url(&urls[i], ends[i]->name, true);
    if (!status && !urls[0].scheme && !urls[1].scheme)
        status = cli_usage("the source or the destination must be an iser:// or iscsi:// URL");
    if (!status && !strcmp(copy.to.name, "-") && isatty(STDOUT_FILENO))
        status = cli_usage("standard output is a terminal; name a file, or redirect it");
    if (!status)
        status = prepare(&client, cli,
                         urls[0].scheme == ISER_SCHEME_ISER || urls[1].scheme == ISER_SCHEME_ISER);
    for (int i = 0; i < 2 && !status; i++) {
        if (!urls[i].scheme)
            continue;
        names[i] = iser_url_text(&urls[i]);
        *ends[i] = (struct iser_copy_end){names[i].text, log_in(&client, &urls[i], ends[i]->name),
                                          urls[i].lun};
        status = ends[i]->session ? CLI_DONE : CLI_FAILED;
    }
    if (!status)
        status = run_copy(&copy, iser_cli_value(cli, ISER_CLI_QUIET));
    log_out(copy.from.session);
    log_out(copy.to.session);
    if (interrupted && status)
        raise(interrupted); /* so that a shell's loop ends too */
    return status;
}
