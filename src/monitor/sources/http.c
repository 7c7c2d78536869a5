#include "monitor/sources/http.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"

#define MAX_BODY (64 << 20)

static size_t receive(char *bytes, size_t size UTIL_UNUSED, size_t count, void *context)
{
    struct monitor_request *request = context;

    if (request->length + count > MAX_BODY)
        return 0;
    if (!request->body)
        request->time = util_now();
    if (request->length + count >= request->capacity) {
        request->capacity = 2 * (request->length + count) + 1;
        request->body = monitor_resize(request->body, request->capacity, 1);
    }
    memcpy(request->body + request->length, bytes, count);
    request->length += count;
    request->body[request->length] = '\0';
    return count;
}

static bool start(CURLM *multi, struct monitor_request *request, double timeout)
{
    CURL *easy = curl_easy_init();

    curl_easy_setopt(easy, CURLOPT_URL, request->url);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, request);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)(timeout * 1000));
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    if (request->direct)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_NETRC, (long)CURL_NETRC_OPTIONAL);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "verbena/" VERBENA_VERSION);
    if (!curl_multi_add_handle(multi, easy))
        return true;
    curl_easy_cleanup(easy);
    MONITOR_SET(request->problem, "out of memory");
    return false;
}

static void judge(struct monitor_request *request, CURL *easy, CURLcode result, double timeout)
{
    long status = 0, error = 0;

    curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(easy, CURLINFO_OS_ERRNO, &error);
    request->status = status;
    if (result == CURLE_OPERATION_TIMEDOUT)
        snprintf(request->problem, sizeof(request->problem), "no answer in %gs", timeout);
    else if (result == CURLE_WRITE_ERROR)
        snprintf(request->problem, sizeof(request->problem), "an answer of over %d MiB",
                 MAX_BODY >> 20);
    else if (result == CURLE_COULDNT_CONNECT && error)
        MONITOR_SET(request->problem, strerror((int)error));
    else if (result)
        MONITOR_SET(request->problem, curl_easy_strerror(result));
    else if (status != 200)
        snprintf(request->problem, sizeof(request->problem), "HTTP status %ld", status);
    else if (!request->body)
        MONITOR_SET(request->problem, "an empty answer");
}

/* Returns the request that a message ends. */
static struct monitor_request *finish(CURLM *multi, const CURLMsg *message, double timeout)
{
    CURL *easy = message->easy_handle;
    char *request;

    curl_easy_getinfo(easy, CURLINFO_PRIVATE, &request);
    judge((void *)request, easy, message->data.result, timeout);
    curl_multi_remove_handle(multi, easy);
    curl_easy_cleanup(easy);
    return (void *)request;
}

void monitor_http_fetch(struct monitor_request *requests, size_t count,
                        const struct monitor_fetch *how)
{
    CURLM *multi = curl_multi_init();
    size_t started = 0, active = 0;
    int running, queued;

    while (started < count || active) {
        bool any_ended = false;

        while (started < count && active < how->parallel)
            active += start(multi, &requests[started++], how->timeout);
        curl_multi_perform(multi, &running);
        for (const CURLMsg *message; (message = curl_multi_info_read(multi, &queued));) {
            struct monitor_request *request = finish(multi, message, how->timeout);

            active--;
            any_ended = true;
            if (how->done)
                how->done(how->context, request - requests);
        }
        if (active && !any_ended)
            curl_multi_poll(multi, NULL, 0, 1000, NULL);
    }
    curl_multi_cleanup(multi);
}

void monitor_request_clear(struct monitor_request *request)
{
    free(request->url);
    free(request->body);
    request->url = request->body = NULL;
}

/* The caller frees the part, which is "" if the URL lacks it. */
static char *url_part(CURLU *parsed, CURLUPart which)
{
    char *part = NULL;
    char *copy = monitor_format("%s", curl_url_get(parsed, which, &part, 0) ? "" : part);

    curl_free(part);
    return copy;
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
