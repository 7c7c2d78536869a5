#include "monitor/sources/http.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"

#define MAX_BODY (64 << 20)
#define MAX_REDIRECTS 8
#define LONGEST_GET 2000 /* of the parameters; proxies refuse URLs from about 4 or 8 KB */

/*
 * A request on its way. Redirects are followed here, since libcurl would hand every header but
 * Authorization to another host, and turn a POST into a GET that has lost its query.
 */
struct transfer {
    struct monitor_request *request;
    char *url; /* the present one; for a GET, with the parameters */
    struct curl_slist *headers;
    uint64_t deadline;
    unsigned redirects;
    bool post, method_changed;
    bool elsewhere; /* a redirect has led to another server */
};

/* The caller frees the part, which is "" if the URL lacks it. */
static char *url_part(CURLU *parsed, CURLUPart which)
{
    char *part = NULL;
    char *copy = monitor_format("%s", curl_url_get(parsed, which, &part, 0) ? "" : part);

    curl_free(part);
    return copy;
}

static size_t receive(char *bytes, size_t size UTIL_UNUSED, size_t count, void *context)
{
    struct monitor_request *request = context;

    if (request->length + count > MAX_BODY)
        return 0;
    if (!request->body)
        request->time = util_now();
    if (request->length + count >= request->capacity) {
        request->capacity = 2 * (request->length + count) + 1;
        request->body = util_resize(request->body, request->capacity, 1);
    }
    memcpy(request->body + request->length, bytes, count);
    request->length += count;
    request->body[request->length] = '\0';
    return count;
}

static void set_access(CURL *easy, struct transfer *transfer, const struct monitor_access *access)
{
    if (access->ca_file)
        curl_easy_setopt(easy, CURLOPT_CAINFO, access->ca_file);
    if (transfer->elsewhere)
        return;
    for (size_t i = 0; i < access->header_count; i++)
        transfer->headers = curl_slist_append(transfer->headers, access->headers[i]);
    if (access->token) {
        char *header = monitor_format("Authorization: Bearer %s", access->token);

        transfer->headers = curl_slist_append(transfer->headers, header);
        free(header);
    }
}

static bool send_request(CURLM *multi, struct transfer *transfer)
{
    struct monitor_request *request = transfer->request;
    int64_t left = (int64_t)(transfer->deadline - util_now()) / (int64_t)UTIL_MS;
    CURL *easy = curl_easy_init();

    free(request->body);
    request->body = NULL;
    request->length = request->capacity = 0;
    curl_slist_free_all(transfer->headers);
    transfer->headers = curl_slist_append(NULL, "Expect:");
    if (request->access)
        set_access(easy, transfer, request->access);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, transfer->headers);
    curl_easy_setopt(easy, CURLOPT_URL, transfer->url);
    if (transfer->post)
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, request->form);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)UTIL_MAX(left, 1));
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    if (request->direct)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
    if (!transfer->elsewhere)
        curl_easy_setopt(easy, CURLOPT_NETRC, (long)CURL_NETRC_OPTIONAL);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "verbena/" VERBENA_VERSION);
    if (!curl_multi_add_handle(multi, easy))
        return true;
    curl_easy_cleanup(easy);
    MONITOR_SET(request->problem, "out of memory");
    return false;
}

/* Goes back to the request's own URL. */
static void choose_method(struct transfer *transfer, bool post)
{
    const struct monitor_request *request = transfer->request;

    free(transfer->url);
    transfer->url = request->form && !post ? monitor_format("%s?%s", request->url, request->form)
                                           : monitor_format("%s", request->url);
    transfer->post = post;
    transfer->elsewhere = false;
}

static bool part_is(CURLU *parsed, CURLUPart which, const char *text)
{
    char *part = url_part(parsed, which);
    bool equal = !strcasecmp(part, text);

    free(part);
    return equal;
}

static bool parts_agree(CURLU *from, CURLU *to, CURLUPart which)
{
    char *first = NULL, *second = NULL;
    bool equal = !curl_url_get(from, which, &first, CURLU_DEFAULT_PORT) &&
                 !curl_url_get(to, which, &second, CURLU_DEFAULT_PORT) &&
                 !strcasecmp(first, second);

    curl_free(first);
    curl_free(second);
    return equal;
}

static void copy_part(CURLU *from, CURLU *to, CURLUPart which)
{
    char *part = url_part(from, which);

    curl_url_set(to, which, *part ? part : NULL, 0);
    free(part);
}

/* Returns NULL, or why the redirect is not followed. */
static const char *take_redirect(struct transfer *transfer, CURLU *from, CURLU *to)
{
    bool was_secure = part_is(from, CURLUPART_SCHEME, "https");
    bool secure = part_is(to, CURLUPART_SCHEME, "https");

    if (++transfer->redirects > MAX_REDIRECTS)
        return "too many redirects";
    if (!secure && (was_secure || !part_is(to, CURLUPART_SCHEME, "http")))
        return "a redirect away from https or http, which is not followed";
    /* A host that sends its clients on to its own https port is the same server. */
    transfer->elsewhere |= !parts_agree(from, to, CURLUPART_HOST) ||
                           (secure == was_secure && !parts_agree(from, to, CURLUPART_PORT));
    if (!transfer->elsewhere) {
        copy_part(from, to, CURLUPART_USER);
        copy_part(from, to, CURLUPART_PASSWORD);
    }
    free(transfer->url);
    transfer->url = url_part(to, CURLUPART_URL);
    return NULL;
}

static bool follow(struct transfer *transfer, const char *location)
{
    CURLU *from = curl_url(), *to = curl_url();
    const char *problem = curl_url_set(from, CURLUPART_URL, transfer->url, 0) ||
                                  curl_url_set(to, CURLUPART_URL, location, 0)
                              ? "a redirect to something that is no URL"
                              : take_redirect(transfer, from, to);

    if (problem)
        MONITOR_SET(transfer->request->problem, problem);
    curl_url_cleanup(from);
    curl_url_cleanup(to);
    return !problem;
}

/* Whether the answer calls for another try, for which `transfer` is then set up. */
static bool wants_again(struct transfer *transfer, CURL *easy)
{
    long status = transfer->request->status;
    char *location = NULL;

    curl_easy_getinfo(easy, CURLINFO_REDIRECT_URL, &location);
    if (location)
        return follow(transfer, location);
    bool wrong_method = transfer->post ? status == 403 || status == 405 || status == 501
                                       : status == 414 || status == 431;
    if (!wrong_method || !transfer->request->form || transfer->method_changed)
        return false;
    transfer->method_changed = true;
    choose_method(transfer, !transfer->post);
    return true;
}

static const char *advice_for(const struct transfer *transfer)
{
    const struct monitor_request *request = transfer->request;

    if (!request->access || (request->status != 401 && request->status != 403))
        return "";
    if (transfer->elsewhere)
        return ", after a redirect to another server, which gets no credentials: give its URL";
    return request->access->token ? ": the token is refused"
                                  : ": it wants credentials, such as --token-file or --header";
}

static void judge(struct transfer *transfer, CURL *easy, CURLcode result, double timeout)
{
    struct monitor_request *request = transfer->request;
    long error = 0;

    curl_easy_getinfo(easy, CURLINFO_OS_ERRNO, &error);
    if (result == CURLE_OPERATION_TIMEDOUT)
        snprintf(request->problem, sizeof(request->problem), "no answer in %gs", timeout);
    else if (result == CURLE_WRITE_ERROR)
        snprintf(request->problem, sizeof(request->problem), "an answer of over %d MiB",
                 MAX_BODY >> 20);
    else if (result == CURLE_COULDNT_CONNECT && error)
        MONITOR_SET(request->problem, strerror((int)error));
    else if (result == CURLE_PEER_FAILED_VERIFICATION)
        MONITOR_SET(request->problem, "its certificate has expired, is for another name, or is "
                                      "from a CA that --ca-file does not hold");
    else if (result == CURLE_SSL_CACERT_BADFILE)
        MONITOR_SET(request->problem,
                    "--ca-file, or else the system's CA file, holds no certificate in PEM form");
    else if (result)
        MONITOR_SET(request->problem, curl_easy_strerror(result));
    else if (request->status != 200)
        snprintf(request->problem, sizeof(request->problem), "HTTP status %ld%s", request->status,
                 advice_for(transfer));
    else if (!request->body)
        MONITOR_SET(request->problem, "an empty answer");
}

/* Returns the request that a message ends, or NULL if it goes on. */
static struct monitor_request *finish(CURLM *multi, const CURLMsg *message, double timeout)
{
    CURL *easy = message->easy_handle;
    CURLcode result = message->data.result;
    char *private;

    curl_easy_getinfo(easy, CURLINFO_PRIVATE, &private);
    struct transfer *transfer = (void *)private;
    struct monitor_request *request = transfer->request;
    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &request->status);
    bool again = !result && wants_again(transfer, easy);
    if (!again && !*request->problem)
        judge(transfer, easy, result, timeout);
    curl_multi_remove_handle(multi, easy);
    curl_easy_cleanup(easy);
    return again && send_request(multi, transfer) ? NULL : request;
}

static bool start(CURLM *multi, struct transfer *transfer, struct monitor_request *request,
                  double timeout)
{
    transfer->request = request;
    transfer->deadline = util_now() + (uint64_t)(timeout * UTIL_SECOND);
    choose_method(transfer, request->form && strlen(request->form) > LONGEST_GET);
    return send_request(multi, transfer);
}

void monitor_http_fetch(struct monitor_request *requests, size_t count,
                        const struct monitor_fetch *how)
{
    CURLM *multi = curl_multi_init();
    struct transfer *transfers = util_allocate(count * sizeof(*transfers));
    size_t started = 0, active = 0;
    int running, queued;

    while (started < count || active) {
        bool any_ended = false;

        for (; started < count && active < how->parallel; started++)
            active += start(multi, &transfers[started], &requests[started], how->timeout);
        curl_multi_perform(multi, &running);
        for (const CURLMsg *message; (message = curl_multi_info_read(multi, &queued));) {
            struct monitor_request *request = finish(multi, message, how->timeout);

            active -= request != NULL;
            any_ended = true;
            if (request && how->done)
                how->done(how->context, request - requests);
        }
        if (active && !any_ended)
            curl_multi_poll(multi, NULL, 0, 1000, NULL);
    }
    curl_multi_cleanup(multi);
    for (size_t i = 0; i < count; i++) {
        curl_slist_free_all(transfers[i].headers);
        free(transfers[i].url);
    }
    free(transfers);
}

void monitor_request_clear(struct monitor_request *request)
{
    free(request->url);
    free(request->body);
    free(request->form);
    request->url = request->form = request->body = NULL;
}

static void cut_tail(char *path, const char *const *tails)
{
    size_t length = strlen(path);

    while (length && path[length - 1] == '/')
        path[--length] = '\0';
    for (; *tails; tails++) {
        if (length >= strlen(*tails) && !strcmp(path + length - strlen(*tails), *tails)) {
            path[length - strlen(*tails)] = '\0';
            return;
        }
    }
}

static void settle(struct monitor_url *url, CURLU *parsed, const char *const *tails)
{
    char *host = url_part(parsed, CURLUPART_HOST), *port = url_part(parsed, CURLUPART_PORT);
    char *path = url_part(parsed, CURLUPART_PATH);

    cut_tail(path, tails);
    snprintf(url->instance, sizeof(url->instance), "%s%s%s%s", host, *port ? ":" : "", port, path);
    curl_url_set(parsed, CURLUPART_PATH, *path ? path : "/", 0);
    curl_url_set(parsed, CURLUPART_QUERY, NULL, 0);
    curl_url_set(parsed, CURLUPART_FRAGMENT, NULL, 0);
    url->base = url_part(parsed, CURLUPART_URL);
    cut_tail(url->base, (const char *[]){NULL});
    free(host);
    free(port);
    free(path);
}

const char *monitor_url_parse(struct monitor_url *url, const char *text, uint16_t default_port,
                              const char *const *tails)
{
    text += strspn(text, " \t");
    size_t length = strlen(text);
    while (length && strchr(" \t\r\n", text[length - 1]))
        length--;
    bool bare = !strstr(text, "://");
    if (!bare && strncasecmp(text, "http://", 7) != 0 && strncasecmp(text, "https://", 8) != 0)
        return "only http and https are spoken";

    char *whole = monitor_format("%s%s%.*s", bare ? "http://" : "", *text == ':' ? "127.0.0.1" : "",
                                 (int)length, text);
    CURLU *parsed = curl_url();
    bool valid = length && !curl_url_set(parsed, CURLUPART_URL, whole, 0);
    if (valid) {
        char *port = url_part(parsed, CURLUPART_PORT), *usual = monitor_format("%u", default_port);

        if (bare && !*port)
            curl_url_set(parsed, CURLUPART_PORT, usual, 0);
        settle(url, parsed, tails);
        free(port);
        free(usual);
    }
    curl_url_cleanup(parsed);
    free(whole);
    return valid ? NULL : "it is neither HOST[:PORT] nor a URL";
}

char *monitor_url_escape(const char *text)
{
    char *escaped = curl_easy_escape(NULL, text, 0);
    char *copy = monitor_format("%s", escaped ? escaped : "");

    curl_free(escaped);
    return copy;
}
