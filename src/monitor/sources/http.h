/* Fetches many URLs at once. */
#pragma once

#include "monitor/model/model.h"

/* What a site's servers ask of a client. A zeroed one asks nothing. */
struct monitor_access {
    const char *ca_file;
    char *token;    /* a bearer token */
    char **headers; /* each "Name: value" */
    size_t header_count;
};

struct monitor_request {
    char *url;  /* the request owns it */
    char *form; /* likewise: URL-encoded parameters, for a GET or, if long, a POST; or NULL */
    const struct monitor_access *access; /* or NULL. Only the URL's own server gets its secrets. */
    bool direct;                         /* not through the proxy that the environment names */
    char problem[160];                   /* "" if the answer came, with status 200 */
    long status;                         /* HTTP's; 0 if there was no answer */
    char *body;                          /* terminated; NULL if there was none */
    size_t length, capacity;
    uint64_t time; /* when the answer began, by util_now */
};

struct monitor_fetch {
    size_t parallel;
    double timeout;                            /* for each request, in seconds */
    void (*done)(void *context, size_t index); /* as each ends; may be NULL */
    void *context;
};

void monitor_http_fetch(struct monitor_request *requests, size_t count,
                        const struct monitor_fetch *how);
void monitor_request_clear(struct monitor_request *request);

/* A server's address as a user gave it, made whole. */
struct monitor_url {
    char *base;                       /* with no slash at its end */
    char instance[MONITOR_HOST_NAME]; /* host, port and path, without credentials */
};

/*
 * Takes HOST[:PORT] or an http or https URL, and cuts off the first of `tails` (NULL ends them)
 * that its path ends in. Returns NULL, or what is wrong. The caller frees url->base.
 */
const char *monitor_url_parse(struct monitor_url *url, const char *text, uint16_t default_port,
                              const char *const *tails);

/* Escapes text for a URL's query. The caller frees the result. */
char *monitor_url_escape(const char *text);
