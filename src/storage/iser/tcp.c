/* A link over a TCP socket: plain iSCSI. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "storage/iser/link.h"

#define PDU_MAX (ISCSI_BHS + 255 * 4 + ISER_SEGMENT_TCP + 2 * ISER_DIGEST)
#define PIECES_MAX 192

struct tcp {
    struct iser_link link;
    struct iser_watch watch;
    int fd, poller;
    bool blocked; /* the poller also tells when the socket can be written */
    size_t sent;  /* of the first queued work */
    size_t start, end;
    uint8_t input[2 * PDU_MAX];
};

static struct tcp *tcp_of(struct iser_link *link)
{
    return UTIL_CONTAINER(link, struct tcp, link);
}

static void set_blocked(struct tcp *tcp, bool blocked)
{
    struct epoll_event event = {EPOLLIN | (blocked ? EPOLLOUT : 0), {.ptr = &tcp->watch}};

    if (tcp->blocked != blocked && epoll_ctl(tcp->poller, EPOLL_CTL_MOD, tcp->fd, &event))
        iser_link_fail(&tcp->link, errno, "cannot watch the socket: %s", strerror(errno));
    tcp->blocked = blocked;
}

static void finish_connecting(struct tcp *tcp)
{
    struct iser_link *link = &tcp->link;
    socklen_t size = sizeof(int), local = sizeof(link->local), peer = sizeof(link->peer);
    int error = 0;

    getsockopt(tcp->fd, SOL_SOCKET, SO_ERROR, &error, &size);
    if (error)
        iser_link_fail(link, error, "cannot connect: %s", strerror(error));
    else if (!getpeername(tcp->fd, (struct sockaddr *)&link->peer, &peer))
        link->connected = !getsockname(tcp->fd, (struct sockaddr *)&link->local, &local);
}

static void take_pdus(struct tcp *tcp)
{
    struct iser_link *link = &tcp->link;

    while (!link->error) {
        struct iser_pdu pdu;
        const char *fault;
        long size = iser_pdu_from_stream(&pdu, tcp->input + tcp->start, tcp->end - tcp->start,
                                         link->digests, &fault);

        if (size < 0)
            iser_link_fail(link, EPROTO, "malformed PDU: %s", fault);
        if (size <= 0)
            break;
        tcp->start += (size_t)size;
        link->handler->received(link->owner, &pdu);
    }
    if (tcp->start == tcp->end || tcp->start >= PDU_MAX) {
        memmove(tcp->input, tcp->input + tcp->start, tcp->end - tcp->start);
        tcp->end -= tcp->start;
        tcp->start = 0;
    }
}

static bool tcp_progress(struct iser_link *link)
{
    struct tcp *tcp = tcp_of(link);

    link->pending = false; /* the poller says so again for as long as bytes wait */
    if (!link->connected) {
        finish_connecting(tcp);
        return link->connected;
    }
    ssize_t count = recv(tcp->fd, tcp->input + tcp->end, sizeof(tcp->input) - tcp->end, 0);
    if (count > 0) {
        tcp->end += (size_t)count;
        take_pdus(tcp);
    } else if (count == 0) {
        iser_link_fail(link, ECONNRESET, "the peer closed the connection");
    } else if (errno != EAGAIN && errno != EINTR) {
        iser_link_fail(link, errno, "the connection was lost: %s", strerror(errno));
    }
    return count > 0;
}

static void tcp_arm(struct iser_link *link)
{
    link->pending = false;
}

/* Digests are fixed here, since they begin between two PDUs that may leave together. */
static void tcp_add_digests(struct iser_link *link, struct iser_work *work)
{
    work->header_length = ISCSI_BHS + (link->digests.header ? ISER_DIGEST : 0);
    if (link->digests.header)
        iser_pdu_header_digest(work->bhs + ISCSI_BHS, work->bhs);
    work->trailer_length =
        (uint8_t)iser_pdu_trailer(work->trailer, work->data, work->length, link->digests.data);
}

static size_t gather(struct tcp *tcp, struct iovec *pieces)
{
    size_t count = 0, skip = tcp->sent;

    util_list_for_each (work, &tcp->link.queued, struct iser_work, node) {
        struct iovec parts[] = {{work->bhs, work->header_length},
                                {work->data, work->length},
                                {work->trailer, work->trailer_length}};

        if (count + UTIL_COUNT(parts) > PIECES_MAX)
            break;
        for (struct iovec *part = parts; part < parts + UTIL_COUNT(parts); part++) {
            if (part->iov_len > skip)
                pieces[count++] =
                    (struct iovec){(char *)part->iov_base + skip, part->iov_len - skip};
            skip -= UTIL_MIN(skip, part->iov_len);
        }
    }
    return count;
}

static void retire_sent(struct tcp *tcp)
{
    while (!util_list_empty(&tcp->link.queued)) {
        struct iser_work *work = util_list_first(&tcp->link.queued, struct iser_work, node);
        size_t size = (size_t)work->header_length + work->length + work->trailer_length;

        if (tcp->sent < size)
            break;
        tcp->sent -= size;
        iser_link_retire(&tcp->link, work);
    }
}

static void tcp_flush(struct iser_link *link)
{
    struct tcp *tcp = tcp_of(link);

    if (!link->connected)
        return;
    while (!link->error && !util_list_empty(&link->queued)) {
        struct iovec pieces[PIECES_MAX];
        struct msghdr message = {.msg_iov = pieces, .msg_iovlen = gather(tcp, pieces)};
        ssize_t count = sendmsg(tcp->fd, &message, MSG_NOSIGNAL);

        if (count < 0) {
            if (errno != EAGAIN && errno != EINTR)
                iser_link_fail(link, errno, "the connection was lost: %s", strerror(errno));
            break;
        }
        tcp->sent += (size_t)count;
        retire_sent(tcp);
    }
    if (!link->error)
        set_blocked(tcp, !util_list_empty(&link->queued));
}

static void tcp_shut(struct iser_link *link)
{
    struct tcp *tcp = tcp_of(link);

    if (tcp->fd < 0)
        return;
    epoll_ctl(tcp->poller, EPOLL_CTL_DEL, tcp->fd, NULL);
    close(tcp->fd);
}

static void tcp_free(struct iser_link *link)
{
    free(tcp_of(link));
}

static void wake(struct iser_watch *watch)
{
    UTIL_CONTAINER(watch, struct tcp, watch)->link.pending = true;
}

static void tune(int fd)
{
    /* A peer that vanishes is given up after a minute. */
    static const int options[][3] = {
        {IPPROTO_TCP, TCP_NODELAY, 1},   {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, 30}, {IPPROTO_TCP, TCP_KEEPINTVL, 10},
        {IPPROTO_TCP, TCP_KEEPCNT, 3},
    };

    for (size_t i = 0; i < UTIL_COUNT(options); i++)
        setsockopt(fd, options[i][0], options[i][1], &options[i][2], sizeof(int));
}

/* Takes over a socket that does not block; -1 makes a link that has failed with errno. */
static struct tcp *create(int poller, int fd)
{
    static const struct iser_link_ops ops = {
        .progress = tcp_progress,
        .arm = tcp_arm,
        .add_digests = tcp_add_digests,
        .flush = tcp_flush,
        .shut = tcp_shut,
        .free = tcp_free,
    };
    int error = fd < 0 ? errno : 0;
    struct tcp *tcp = calloc(1, sizeof(*tcp));

    if (!tcp) {
        close(fd);
        return NULL;
    }
    iser_link_init(&tcp->link, &ops);
    tcp->link.over_tcp = true;
    tcp->watch.ready = wake;
    tcp->fd = fd;
    tcp->poller = poller;
    if (!error)
        error = -iser_watch_add(poller, fd, &tcp->watch);
    if (error)
        iser_link_fail(&tcp->link, error, "cannot make a socket: %s", strerror(error));
    else
        tune(fd);
    return tcp;
}

struct iser_link *iser_tcp_adopt(int poller, int fd)
{
    struct tcp *tcp = create(poller, fd);

    if (!tcp)
        return NULL;
    finish_connecting(tcp);
    if (!tcp->link.connected)
        iser_link_fail(&tcp->link, ECONNRESET, "the peer closed the connection");
    return &tcp->link;
}

struct iser_link *iser_tcp_connect(int poller, const struct sockaddr_storage *address)
{
    struct tcp *tcp =
        create(poller, socket(address->ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

    if (!tcp)
        return NULL;
    tcp->link.peer = *address;
    if (tcp->link.error)
        return &tcp->link;
    if (connect(tcp->fd, (const struct sockaddr *)address, sizeof(*address)) &&
        errno != EINPROGRESS)
        iser_link_fail(&tcp->link, errno, "cannot connect: %s", strerror(errno));
    set_blocked(tcp, true);
    return &tcp->link;
}
