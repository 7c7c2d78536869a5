/*
 * libmicrohttpd's one thread talks to the clients and never blocks. A request for a page is
 * suspended until the writer thread has made one, which all that waited for it share.
 *
 * Memory and connections are bounded by giving up whatever has made no progress for longest. To
 * refuse newcomers instead would let slow readers lock out a scraper.
 */
#include "monitor/server/web.h"

#include <microhttpd.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/list.h"
#include "monitor/model/model.h"

#define MAX_CLIENTS 4096
#define MAX_HELD_BYTES (64 << 20) /* in pages, unless the newest two are larger */
#define BLOCK_SIZE (16 << 10)     /* also what the kernel may hold unsent for a client */
#define FEW_CLIENTS 16
#define LARGE_BLOCK_SIZE (128 << 10) /* while they are few: a usual page in one send */
#define CLIENT_PATIENCE_SECONDS 30

struct page {
    struct monitor_web *web;
    struct util_list link; /* in `pages`, while it has its text */
    char *text;
    size_t size;
    unsigned readers;
};

struct client {
    struct util_list link;  /* in `clients`, until it is dropped */
    struct util_list queue; /* in `waiting` or the writer's batch, while it is suspended */
    struct MHD_Connection *connection;
    const struct monitor_route *route; /* what it waits for, or NULL */
    struct page *page;                 /* what it is being sent, or NULL */
};

struct monitor_web {
    const struct monitor_route *routes;
    void *context;
    struct MHD_Daemon *daemon;
    pthread_t writer;
    unsigned client_limit;
    pthread_mutex_t lock; /* guards the rest, and all pages and clients */
    pthread_cond_t wanted;
    struct util_list clients, pages; /* the one that made progress last is last */
    struct util_list waiting;
    unsigned client_count;
    size_t held_bytes;
    bool stopping;
};

static void note_progress(struct util_list *list, struct util_list *link)
{
    if (util_list_empty(link))
        return;
    util_list_remove(link);
    util_list_append(list, link);
}

/* Its readers are cut off when they ask for more. */
static void drop_text(struct page *page)
{
    if (page->text)
        page->web->held_bytes -= page->size;
    util_list_remove(&page->link);
    free(page->text);
    page->text = NULL;
}

static void release_page(struct client *client)
{
    if (client->page && !--client->page->readers) {
        drop_text(client->page);
        free(client->page);
    }
    client->page = NULL;
}

/* The text is NULL if memory ran out. */
static struct page *write_page(struct monitor_web *web, const struct monitor_route *route)
{
    struct page *page = util_allocate(sizeof(*page));
    FILE *out = open_memstream(&page->text, &page->size);

    page->web = web;
    util_list_init(&page->link);
    if (!out)
        return page;
    route->write(web->context, out);
    bool failed = ferror(out);
    if (fclose(out) || failed) {
        free(page->text);
        page->text = NULL;
    }
    return page;
}

static void hold_page(struct monitor_web *web, struct page *page)
{
    if (!page->text)
        return;
    web->held_bytes += page->size;
    while (web->held_bytes > MAX_HELD_BYTES && web->pages.next != web->pages.prev)
        drop_text(util_list_first(&web->pages, struct page, link));
    util_list_append(&web->pages, &page->link);
}

/* Serves the first waiting client, and all that want the same. Drops the lock meanwhile. */
static void serve_batch(struct monitor_web *web)
{
    const struct monitor_route *route = util_list_first(&web->waiting, struct client, queue)->route;
    struct util_list batch;

    util_list_init(&batch);
    util_list_for_each (client, &web->waiting, struct client, queue) {
        if (client->route == route) {
            util_list_remove(&client->queue);
            util_list_append(&batch, &client->queue);
        }
    }
    pthread_mutex_unlock(&web->lock);
    struct page *page = write_page(web, route);
    pthread_mutex_lock(&web->lock);
    hold_page(web, page);
    do {
        struct client *client = util_list_first(&batch, struct client, queue);

        util_list_remove(&client->queue);
        note_progress(&web->clients, &client->link);
        client->page = page;
        page->readers++;
        MHD_resume_connection(client->connection);
    } while (!util_list_empty(&batch));
}

static void *write_pages(void *context)
{
    struct monitor_web *web = context;

    pthread_mutex_lock(&web->lock);
    while (!web->stopping || !util_list_empty(&web->waiting))
        if (util_list_empty(&web->waiting))
            pthread_cond_wait(&web->wanted, &web->lock);
        else
            serve_batch(web);
    pthread_mutex_unlock(&web->lock);
    return NULL;
}

static ssize_t read_block(void *context, uint64_t offset, char *out, size_t room)
{
    struct client *client = context;
    struct page *page = client->page;
    struct monitor_web *web = page->web;
    ssize_t length = MHD_CONTENT_READER_END_WITH_ERROR;

    pthread_mutex_lock(&web->lock);
    if (page->text) {
        length = (ssize_t)UTIL_MIN(room, page->size - offset);
        memcpy(out, page->text + offset, length);
        note_progress(&web->pages, &page->link);
        note_progress(&web->clients, &client->link);
    }
    pthread_mutex_unlock(&web->lock);
    return length;
}

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *type,
                               struct MHD_Response *response)
{
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            type ? type : "text/plain; charset=utf-8");
    if (status == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static const struct monitor_route *find_route(const struct monitor_web *web, const char *method,
                                              const char *path)
{
    static const struct monitor_route refusal = {.text = "Only GET and HEAD are served.\n",
                                                 .status = MHD_HTTP_METHOD_NOT_ALLOWED};
    const struct monitor_route *route = web->routes;

    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return &refusal;
    while (route->path && strcmp(route->path, path) != 0)
        route++;
    return route;
}

static struct client *client_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version UTIL_UNUSED,
                              const char *upload UTIL_UNUSED, size_t *upload_size,
                              void **request_state)
{
    struct monitor_web *web = context;
    struct client *client = client_of(connection);
    const struct monitor_route *route = find_route(web, method, path);

    /* An answer before the end of the request would cost the client its connection. */
    if (!*request_state || *upload_size) {
        *request_state = client;
        *upload_size = 0;
        return MHD_YES;
    }
    if (!route->write)
        return respond(connection, route->status, route->type,
                       MHD_create_response_from_buffer(strlen(route->text), (void *)route->text,
                                                       MHD_RESPMEM_PERSISTENT));
    pthread_mutex_lock(&web->lock);
    const struct page *page = client->page;
    size_t block = web->client_count <= FEW_CLIENTS ? LARGE_BLOCK_SIZE : BLOCK_SIZE;
    bool waits = !page && !web->stopping;
    client->route = waits ? route : NULL;
    if (waits) {
        MHD_suspend_connection(connection);
        util_list_append(&web->waiting, &client->queue);
        pthread_cond_signal(&web->wanted);
    }
    pthread_mutex_unlock(&web->lock);
    if (!page)
        return waits ? MHD_YES : MHD_NO;
    return respond(connection, MHD_HTTP_OK, route->type,
                   MHD_create_response_from_callback(page->size, UTIL_MIN(block, page->size + 1),
                                                     read_block, client, NULL));
}

static void end_request(void *context, struct MHD_Connection *connection,
                        void **request_state UTIL_UNUSED,
                        enum MHD_RequestTerminationCode why UTIL_UNUSED)
{
    struct monitor_web *web = context;

    pthread_mutex_lock(&web->lock);
    release_page(client_of(connection));
    pthread_mutex_unlock(&web->lock);
}

/* Drops the client that has been still for longest: if possible, not one that waits for us. */
static void drop_a_client(struct monitor_web *web)
{
    struct util_list *link = web->clients.next;

    while (link != &web->clients && UTIL_CONTAINER(link, struct client, link)->route)
        link = link->next;
    struct client *client =
        UTIL_CONTAINER(link != &web->clients ? link : web->clients.next, struct client, link);
    util_list_remove(&client->link);
    web->client_count--;
    shutdown(
        MHD_get_connection_info(client->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        SHUT_RDWR);
}

static void track_client(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_ConnectionNotificationCode event)
{
    struct monitor_web *web = context;
    struct client *client = *state;

    pthread_mutex_lock(&web->lock);
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        if (web->client_count == web->client_limit)
            drop_a_client(web);
        *state = client = util_allocate(sizeof(*client));
        client->connection = connection;
        util_list_append(&web->clients, &client->link);
        web->client_count++;
    } else {
        web->client_count -= !util_list_empty(&client->link);
        util_list_remove(&client->link);
        release_page(client);
        free(client);
    }
    pthread_mutex_unlock(&web->lock);
}

struct monitor_web *monitor_web_start(int listener, const struct monitor_route *routes,
                                      void *context)
{
    struct monitor_web *web = util_allocate(sizeof(*web));
    int unsent = BLOCK_SIZE;

    *web = (struct monitor_web){
        .routes = routes,
        .context = context,
        /* The other descriptors are for reading the host, which must not run short. */
        .client_limit = (unsigned)UTIL_MIN(sysconf(_SC_OPEN_MAX) / 8, MAX_CLIENTS),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .wanted = PTHREAD_COND_INITIALIZER,
    };
    util_list_init(&web->clients);
    util_list_init(&web->pages);
    util_list_init(&web->waiting);
    setsockopt(listener, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof(unsent));
    if (pthread_create(&web->writer, NULL, write_pages, web)) {
        close(listener);
        free(web);
        return NULL;
    }
    /* The one connection more is the newcomer for which another is dropped. */
    web->daemon = MHD_start_daemon(
        MHD_USE_EPOLL_INTERNAL_THREAD | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, answer, web,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT, web->client_limit + 1,
        MHD_OPTION_CONNECTION_TIMEOUT, CLIENT_PATIENCE_SECONDS, MHD_OPTION_NOTIFY_CONNECTION,
        track_client, web, MHD_OPTION_NOTIFY_COMPLETED, end_request, web, MHD_OPTION_END);
    if (web->daemon)
        return web;
    monitor_web_stop(web);
    return NULL;
}

void monitor_web_stop(struct monitor_web *web)
{
    pthread_mutex_lock(&web->lock);
    web->stopping = true;
    pthread_cond_signal(&web->wanted);
    pthread_mutex_unlock(&web->lock);
    /* The daemon cannot be stopped while a request is suspended. */
    pthread_join(web->writer, NULL);
    if (web->daemon)
        MHD_stop_daemon(web->daemon);
    free(web);
}
