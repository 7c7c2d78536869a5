#include "storage/iser/client.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "storage/scsi/codes.h"

/* A URL for the library: a name may need three bytes for each of its own. */
struct address {
    char text[ISER_SETTING_MAX + 3 * ISER_NAME_MAX + 64];
};

static bool fail(const struct iser_client *client, const char *reason, int error)
{
    client->failed(client->context, reason, NULL, error);
    return false;
}

const char *iser_client_parse_url(struct iser_url *url, const char *text, bool needs_lun)
{
    const char *problem = iser_url_parse(url, text);

    if (problem)
        return problem;
    if (*url->portal == ':')
        return "it names no host";
    if (needs_lun && !url->scheme)
        return "it must start with iser:// or iscsi://";
    if (needs_lun && !url->has_lun)
        return *url->target ? "it names no LUN" : "it names no target and no LUN";
    return NULL;
}

/* "iser:/host" is a slip, not a file. */
bool iser_client_means_url(const char *text)
{
    return iser_url_like(text) || !strncasecmp(text, "iser:", 5) || !strncasecmp(text, "iscsi:", 6);
}

/* Sessions */

/* All that a login needs of the URL, but for its credentials. */
static struct address address_of(const struct iser_url *url)
{
    struct address out;
    char *at = out.text + sprintf(out.text, "%s://%s/",
                                  url->scheme == ISER_SCHEME_ISER ? "iser" : "iscsi", url->portal);

    for (const char *c = url->target; *c; c++)
        at += sprintf(at, "%%%02x", (uint8_t)*c);
    sprintf(at, "%s", url->header_digest ? "?header_digest=crc32c" : "");
    return out;
}

static struct verbena_iser_session *new_session(const struct iser_client *client,
                                                const struct iser_url *url)
{
    struct verbena_iser_session *session = verbena_iser_session_new();
    const struct iser_credentials *chaps[] = {&client->chap, &url->credentials};

    if (!session) {
        char reason[128];
        int error = errno;

        snprintf(reason, sizeof(reason), "cannot make a session: %s", strerror(error));
        fail(client, reason, -error);
        return NULL;
    }
    verbena_iser_set_number(session, VERBENA_ISER_TIMEOUT_MS, client->timeout_ms);
    verbena_iser_set_text(session, VERBENA_ISER_INITIATOR_NAME, client->initiator_name);
    for (size_t i = 0; i < UTIL_COUNT(chaps); i++) {
        const char *values[] = {chaps[i]->initiator.user, chaps[i]->initiator.secret,
                                chaps[i]->target.user, chaps[i]->target.secret};

        for (unsigned j = 0; j < UTIL_COUNT(values); j++)
            if (*values[j])
                verbena_iser_set_text(session, VERBENA_ISER_CHAP_USER + j, values[j]);
    }
    return session;
}

struct verbena_iser_session *iser_client_log_in(const struct iser_client *client,
                                                const struct iser_url *url)
{
    struct verbena_iser_session *session = new_session(client, url);
    int result = session ? verbena_iser_login(session, address_of(url).text) : 0;

    if (result >= 0)
        return session;
    client->failed(client->context, verbena_iser_error(session), url, result);
    verbena_iser_session_free(session);
    return NULL;
}

void iser_client_log_out(struct verbena_iser_session *session)
{
    if (session)
        verbena_iser_logout(session);
    verbena_iser_session_free(session);
}

/* Listing */

struct walk {
    const struct iser_client *client;
    const struct iser_listing *listing;
    struct iser_url url;
    bool whole; /* nothing has failed */
};

static bool list_lun(const struct walk *walk, struct verbena_iser_session *session, uint32_t lun)
{
    struct verbena_iser_lun_info info;
    struct iser_url url = walk->url;
    int error = verbena_iser_lun_info(session, lun, &info, sizeof(info));

    if (error == -ENXIO && !url.has_lun) /* a placeholder at LUN 0 */
        return true;
    if (error)
        return fail(walk->client, verbena_iser_error(session), error);
    url.has_lun = true;
    url.lun = lun;
    walk->listing->lun(&url, &info);
    return true;
}

static bool list_luns(const struct walk *walk, struct verbena_iser_session *session)
{
    if (walk->url.has_lun)
        return list_lun(walk, session, walk->url.lun);
    uint32_t *luns = calloc(SCSI_LUN_MAX + 1, sizeof(*luns));
    if (!luns)
        return fail(walk->client, "out of memory", -ENOMEM);
    int count = verbena_iser_luns(session, luns, SCSI_LUN_MAX + 1);
    bool whole = count >= 0 || fail(walk->client, verbena_iser_error(session), count);
    for (int i = 0; i < UTIL_MIN(count, SCSI_LUN_MAX + 1); i++)
        whole &= list_lun(walk, session, luns[i]);
    free(luns);
    return whole;
}

/* A target's LUNs are listed once, through the portal that is known to be within reach. */
static void list_discovered(void *context, const char *name, const char *address)
{
    struct walk *walk = context;
    struct iser_url *url = &walk->url;

    walk->listing->target(name, address);
    if (!strncmp(url->target, name, ISER_NAME_MAX))
        return;
    snprintf(url->target, sizeof(url->target), "%s", name);
    if (strpbrk(name, "/@?%")) { /* it would change the meaning of the URLs that are listed */
        char reason[sizeof(url->target) + 32];

        snprintf(reason, sizeof(reason), "'%s' is not an iSCSI name", url->target);
        walk->whole = fail(walk->client, reason, -EINVAL);
        return;
    }
    struct verbena_iser_session *session = iser_client_log_in(walk->client, url);
    walk->whole &= session && list_luns(walk, session);
    iser_client_log_out(session);
}

/* After these the portal is known to be there, or another protocol would fare no better. */
static bool is_final(int error)
{
    return error == -EACCES || error == -EINVAL || error == -ETIMEDOUT;
}

static enum iser_list_result list_portal(struct walk *walk, struct iser_listing *listing)
{
    const struct iser_client *client = walk->client;
    struct verbena_iser_session *session = new_session(client, &walk->url);
    enum iser_list_result result = ISER_LIST_FAILED;

    if (!session)
        return result;
    int count = verbena_iser_discover(session, address_of(&walk->url).text, list_discovered, walk);
    if (count > 0) {
        result = walk->whole ? ISER_LIST_DONE : ISER_LIST_FAILED;
    } else if (listing->may_try_iser && walk->url.scheme == ISER_SCHEME_ISCSI && !is_final(count)) {
        snprintf(listing->tcp_result, sizeof(listing->tcp_result), "%s",
                 count ? verbena_iser_error(session) : "iSCSI lists no target");
        result = ISER_LIST_TRY_ISER;
    } else if (count) {
        client->failed(client->context, verbena_iser_error(session), &walk->url, count);
    } else {
        result = ISER_LIST_EMPTY;
    }
    verbena_iser_session_free(session);
    return result;
}

enum iser_list_result iser_client_list(const struct iser_client *client, const struct iser_url *url,
                                       struct iser_listing *listing)
{
    struct walk walk = {client, listing, *url, true};

    if (!*url->target)
        return list_portal(&walk, listing);
    struct verbena_iser_session *session = iser_client_log_in(client, url);
    if (session)
        listing->target(url->target, url->portal);
    bool whole = session && list_luns(&walk, session);
    iser_client_log_out(session);
    return whole ? ISER_LIST_DONE : ISER_LIST_FAILED;
}
