/* What both kinds of link share: the poller, the queue of work and the buffers. */
#include "storage/iser/link.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#define SMALLEST 4096U
#define IDLE_MAX (32U << 20)    /* buffers kept for later, since registering is slow */
#define BACKLOG_MAX (32U << 20) /* copied PDUs that the peer has not taken */

int iser_watch_add(int poller, int fd, struct iser_watch *watch)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = watch};

    return epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event) ? -errno : 0;
}

static int milliseconds_until(uint64_t deadline)
{
    if (deadline == 0 || deadline == UTIL_NEVER)
        return deadline ? -1 : 0;
    uint64_t now = util_now();
    return deadline <= now ? 0 : (int)UTIL_MIN((deadline - now) / UTIL_MS + 1, INT_MAX);
}

void iser_watch_wait(int poller, uint64_t deadline)
{
    struct epoll_event events[64];
    int count = epoll_wait(poller, events, UTIL_COUNT(events), milliseconds_until(deadline));

    for (int i = 0; i < count; i++) {
        struct iser_watch *watch = events[i].data.ptr;

        watch->ready(watch);
    }
}

void iser_link_init(struct iser_link *link, const struct iser_link_ops *ops)
{
    link->ops = ops;
    util_list_init(&link->queued);
    util_list_init(&link->posted);
    util_list_init(&link->spare);
}

int iser_link_fail(struct iser_link *link, int error, const char *format, ...)
{
    va_list arguments;

    if (link->error)
        return link->error;
    va_start(arguments, format);
    iser_reason_format(link->reason, sizeof(link->reason), format, arguments);
    va_end(arguments);
    return link->error = error > 0 ? -error : -EIO;
}

/* Buffers */

static unsigned class_of(size_t size)
{
    return (unsigned)__builtin_ctz(util_power_of_two((uint32_t)UTIL_MAX(size, SMALLEST)) /
                                   SMALLEST);
}

static struct iser_buffer **idle_list(struct iser_link *link, size_t size, enum iser_access access)
{
    return &link->idle[access * ISER_BUFFER_CLASSES + class_of(size)];
}

static void destroy(struct iser_link *link, struct iser_buffer *buffer)
{
    if (buffer->region)
        link->ops->deregister_buffer(buffer);
    munmap(buffer->bytes, buffer->size);
    free(buffer);
}

static void destroy_idle(struct iser_link *link)
{
    for (unsigned i = 0; i < UTIL_COUNT(link->idle); i++) {
        while (link->idle[i]) {
            struct iser_buffer *buffer = link->idle[i];

            link->idle[i] = buffer->next;
            destroy(link, buffer);
        }
    }
    link->idle_bytes = 0;
}

/* Pages of its own, so that the peer can see nothing else of the process through it. */
static struct iser_buffer *create(struct iser_link *link, size_t size, enum iser_access access)
{
    struct iser_buffer *buffer = calloc(1, sizeof(*buffer));

    if (!buffer)
        return NULL;
    buffer->size = size;
    buffer->access = access;
    buffer->bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer->bytes == MAP_FAILED) {
        free(buffer);
        return NULL;
    }
    int error = link->ops->register_buffer ? link->ops->register_buffer(link, buffer) : 0;
    if (error) {
        destroy(link, buffer);
        errno = -error;
        return NULL;
    }
    return buffer;
}

struct iser_buffer *iser_link_get_buffer(struct iser_link *link, size_t size,
                                         enum iser_access access)
{
    unsigned class = class_of(size);
    struct iser_buffer **idle = idle_list(link, size, access), *buffer = *idle;

    if (buffer) {
        *idle = buffer->next;
        link->idle_bytes -= buffer->size;
        return buffer;
    }
    buffer = create(link, (size_t)SMALLEST << class, access);
    if (buffer || !link->idle_bytes)
        return buffer;
    /* Idle buffers of other sizes count against the limit on locked memory. */
    destroy_idle(link);
    return create(link, (size_t)SMALLEST << class, access);
}

void iser_link_put_buffer(struct iser_link *link, struct iser_buffer **held)
{
    struct iser_buffer *buffer = *held;

    if (!buffer)
        return;
    *held = NULL;
    if (buffer->size > IDLE_MAX) {
        destroy(link, buffer);
        return;
    }
    if (link->idle_bytes + buffer->size > IDLE_MAX)
        destroy_idle(link);
    /* Last in, first out: the buffer that was just used is still in the CPU's cache. */
    struct iser_buffer **idle = idle_list(link, buffer->size, buffer->access);
    buffer->next = *idle;
    *idle = buffer;
    link->idle_bytes += buffer->size;
}

/* Work */

struct iser_work *iser_link_work(struct iser_link *link, enum iser_work_kind kind)
{
    struct iser_work *work;

    if (link->error)
        return NULL;
    if (util_list_empty(&link->spare)) {
        work = malloc(sizeof(*work));
    } else {
        work = util_list_first(&link->spare, struct iser_work, node);
        util_list_remove(&work->node);
    }
    if (work)
        *work = (struct iser_work){.kind = kind};
    else
        iser_link_fail(link, ENOMEM, "out of memory");
    return work;
}

void iser_link_queue(struct iser_link *link, struct iser_work *work)
{
    if (work->kind == ISER_SEND)
        wire_put24(work->bhs + ISCSI_AT_DATA_LENGTH, work->length);
    if (link->ops->add_digests)
        link->ops->add_digests(link, work);
    util_list_append(&link->queued, &work->node);
}

struct iser_work *iser_link_pdu(struct iser_link *link, const uint8_t *bhs, const void *data,
                                uint32_t length)
{
    if (link->backlog > BACKLOG_MAX)
        iser_link_fail(link, ENOBUFS, "the peer keeps sending, but does not read the answers");
    struct iser_work *work = iser_link_work(link, ISER_SEND);
    if (!work)
        return NULL;
    if (length) {
        work->copy = iser_link_get_buffer(link, length, ISER_LOCAL);
        if (!work->copy) {
            iser_link_fail(link, errno, "cannot get a buffer: %s", strerror(errno));
            free(work);
            return NULL;
        }
        work->data = memcpy(work->copy->bytes, data, length);
        work->length = length;
        work->lkey = work->copy->lkey;
    }
    memcpy(work->bhs, bhs, ISCSI_BHS);
    work->charge = sizeof(*work) + (length ? work->copy->size : 0);
    link->backlog += work->charge;
    return work;
}

void iser_link_send(struct iser_link *link, const uint8_t *bhs, const void *data, uint32_t length)
{
    struct iser_work *work = iser_link_pdu(link, bhs, data, length);

    if (work)
        iser_link_queue(link, work);
}

void iser_link_retire(struct iser_link *link, struct iser_work *work)
{
    void *cookie = work->cookie;

    link->backlog -= work->charge;
    iser_link_put_buffer(link, &work->copy);
    util_list_remove(&work->node);
    util_list_append(link->spare.next, &work->node);
    if (cookie)
        link->handler->done(link->owner, cookie);
}

void iser_link_shut(struct iser_link *link)
{
    if (link->closed)
        return;
    iser_link_fail(link, ENOTCONN, "the connection was closed");
    link->closed = true;
    link->pending = false;
    link->ops->shut(link);
    while (!util_list_empty(&link->posted))
        iser_link_retire(link, util_list_first(&link->posted, struct iser_work, node));
    while (!util_list_empty(&link->queued))
        iser_link_retire(link, util_list_first(&link->queued, struct iser_work, node));
}

void iser_link_free(struct iser_link *link)
{
    iser_link_shut(link);
    destroy_idle(link);
    util_list_for_each (work, &link->spare, struct iser_work, node)
        free(work);
    link->ops->free(link);
}
