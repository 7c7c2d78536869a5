/* A command's sessions: logging in with its settings, and listing what a portal offers. */
#pragma once

#include <verbena/iser.h>

#include "storage/iser/url.h"

struct iser_client {
    struct iser_credentials chap; /* what a URL says comes first */
    const char *initiator_name;   /* NULL for the default */
    uint32_t timeout_ms;
    /*
     * Is told of every failure. `unreached` is the URL if a connection or login to it has failed,
     * and else NULL; `error` is a negative errno.
     */
    void (*failed)(void *context, const char *reason, const struct iser_url *unreached, int error);
    void *context;
};

/* As iser_url_parse, for a URL to connect to. */
const char *iser_client_parse_url(struct iser_url *url, const char *text, bool needs_lun);

/* Whether the text is meant as a URL and not as a file, even if it is not a valid one. */
bool iser_client_means_url(const char *text);

/* Returns NULL after a failure. */
struct verbena_iser_session *iser_client_log_in(const struct iser_client *client,
                                                const struct iser_url *url);

/* Also frees the session, which may be NULL. */
void iser_client_log_out(struct verbena_iser_session *session);

struct iser_listing {
    /* Called for each address of a target. The target's LUNs follow the first. */
    void (*target)(const char *name, const char *address);
    void (*lun)(const struct iser_url *url, const struct verbena_iser_lun_info *info);
    bool may_try_iser;     /* the portal has been given without a protocol */
    char tcp_result[1024]; /* after ISER_LIST_TRY_ISER, what TCP has led to */
};

enum iser_list_result {
    ISER_LIST_DONE,
    ISER_LIST_FAILED, /* in whole or in part */
    ISER_LIST_EMPTY,
    ISER_LIST_TRY_ISER, /* TCP found no target, and iSER is still to be tried */
};

/* Lists the LUN that the URL names, or else its target's LUNs, or else all that its portal has. */
enum iser_list_result iser_client_list(const struct iser_client *client, const struct iser_url *url,
                                       struct iser_listing *listing);
