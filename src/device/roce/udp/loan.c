#include "device/roce/udp/loan.h"

#include <fcntl.h>
#include <netinet/udp.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/log.h"
#include "common/util/sys.h"
#include "device/roce/udp/udp.h"

enum {
    AREA_SIZE = 2 * 1024 * 1024, /* one huge page, and twice the largest window */
    PAGE = 4096,
    LEAD = 4, /* so that payloads are aligned */
    MAX_LOANS = AREA_SIZE / LOAN_LEAST,
    MAX_AREAS = 4,
    MOST_LENT = 64 * 1024, /* in one batch */
};

/* An area that has lent nothing for this long, being idle or out of proof, is given up. */
#define REVIEW (50 * UTIL_MS)

struct loan {
    struct roce_receipt receipt;
    uint32_t end;
};

/* Positions and counts run freely. */
static struct area {
    struct roce_peer *peer; /* NULL if it is free */
    void *mapping;
    uint8_t *bytes;
    uint32_t written, returned;
    uint32_t lent, settled, lent_at_review;
    struct roce_stores stores;
    struct loan loans[MAX_LOANS];
} areas[MAX_AREAS];

/* Pages reach a socket only by way of a pipe. */
static struct {
    int ends[2];
    struct iovec pieces[LOANS_AT_ONCE];
    unsigned next, count;
} conduit = {.ends = {-1, -1}};
static bool refused; /* by the kernel, or by a sandbox */

static void on_review(struct engine_timer *timer);
static struct engine_timer review = {.expired = on_review};

static void close_pipe(void)
{
    util_close(&conduit.ends[0]);
    util_close(&conduit.ends[1]);
    conduit.next = conduit.count = 0;
}

/* The kernel keeps the pages that it still needs. */
static void give_up(struct area *area)
{
    if (!area->peer)
        return;
    util_syscall(SYS_munmap, (long)area->mapping, 2L * AREA_SIZE, 0, 0, 0);
    area->peer = NULL;
    close_pipe();
}

static void on_review(struct engine_timer *timer)
{
    for (struct area *area = areas; area < areas + MAX_AREAS; area++) {
        if (area->lent == area->lent_at_review && !roce_udp_has_batches())
            give_up(area);
        area->lent_at_review = area->lent;
        if (area->peer)
            engine_timer_set(timer, engine_time + REVIEW);
    }
}

static void UTIL_COLD open_area(struct area *area, struct roce_peer *peer)
{
    int saved = errno;
    void *mapping =
        mmap(NULL, 2L * AREA_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping != MAP_FAILED) {
        *area = (struct area){.peer = peer,
                              .mapping = mapping,
                              .bytes = (uint8_t *)util_align((uintptr_t)mapping, AREA_SIZE)};
        roce_stores_init(&area->stores, AREA_SIZE);
        madvise(mapping, 2L * AREA_SIZE, MADV_DONTFORK);
        madvise(area->bytes, AREA_SIZE, MADV_HUGEPAGE);
        if (!review.armed)
            engine_timer_set(&review, engine_now() + REVIEW);
    }
    errno = saved;
}

/* Fresh pages take time, so a peer gets them only after a stream as long as they are. */
static struct area *area_for(struct roce_peer *peer, uint32_t length)
{
    struct area *spare = NULL;

    for (struct area *area = areas; area < areas + MAX_AREAS; area++) {
        if (area->peer == peer)
            return area;
        if (!area->peer)
            spare = area;
    }
    if (engine_time - peer->streamed_time > REVIEW)
        peer->streamed = 0;
    peer->streamed_time = engine_time;
    peer->streamed += length;
    if (!spare || peer->streamed < AREA_SIZE)
        return NULL;
    peer->streamed = 0;
    open_area(spare, peer);
    return spare->peer ? spare : NULL;
}

uint8_t *roce_loan_borrow(struct roce_peer *peer, const struct roce_burst *burst, uint32_t length,
                          struct roce_stores **stores)
{
    struct roce_receipt receipt;
    struct area *area =
        refused || !roce_receipt_for(burst, &receipt) ? NULL : area_for(peer, length);

    if (!area)
        return NULL;
    uint32_t size = (uint32_t)util_align(LEAD + length, PAGE);
    uint32_t left = AREA_SIZE - area->written % AREA_SIZE;
    uint32_t start = area->written + (size <= left ? 0 : left);

    while (start + size - area->returned > AREA_SIZE) {
        const struct loan *oldest = &area->loans[area->settled % MAX_LOANS];

        if (!roce_is_delivered(&oldest->receipt))
            return NULL;
        area->returned = oldest->end;
        area->settled++;
    }
    *stores = &area->stores;
    area->written = start + size;
    area->loans[area->lent++ % MAX_LOANS] = (struct loan){receipt, area->written};
    return area->bytes + start % AREA_SIZE + LEAD;
}

/* A pipe's size counts whole pages, and a batch starts inside one where they are larger. */
static long open_pipe(void)
{
    long size = LOANS_AT_ONCE * (MOST_LENT + (long)getpagesize() - PAGE);
    long error = util_syscall(SYS_pipe2, (long)conduit.ends, O_NONBLOCK | O_CLOEXEC, 0, 0, 0);

    return error ? error : util_syscall(SYS_fcntl, conduit.ends[0], F_SETPIPE_SZ, size, 0, 0);
}

static long fill_pipe(const struct iovec *pieces, unsigned count)
{
    long length = 0;

    if (conduit.next != conduit.count)
        close_pipe();
    long result = conduit.ends[0] < 0 ? open_pipe() : 0;
    if (result < 0)
        return result;
    for (unsigned i = 0; i < count; i++)
        length += (long)(conduit.pieces[i] = pieces[i]).iov_len;
    conduit.next = 0;
    conduit.count = count;
    result = util_syscall(SYS_vmsplice, conduit.ends[1], (long)pieces, count, SPLICE_F_NONBLOCK, 0);
    return result < 0 ? result : result == length ? 0 : -EMSGSIZE;
}

/* The pipe may hold the piece already, or others that have been dropped meanwhile. */
static long splice_to(int fd, const struct iovec *coming, unsigned count)
{
    bool is_next =
        conduit.next != conduit.count && conduit.pieces[conduit.next].iov_base == coming->iov_base;
    long error = is_next ? 0 : fill_pipe(coming, count);

    if (error)
        return error;
    conduit.next++;
    return util_syscall(SYS_splice, conduit.ends[0], 0, fd, 0, (long)coming->iov_len);
}

/* A signal, or a shortage, costs one copy. Anything else would happen to every batch. */
static void UTIL_COLD note_failure(long result)
{
    close_pipe();
    if (result == -EINTR || result == -EAGAIN || result == -ENOBUFS || result == -ENOMEM ||
        result == -EMFILE || result == -ENFILE)
        return;
    refused = true;
    util_explain("long messages are copied from now on, which is slower: splice failed (%s)",
                 result < 0 ? strerror((int)-result) : "it sent only a part");
}

/* splice takes no address, so an empty message with MSG_MORE opens the datagram. */
long roce_loan_send(int fd, const struct msghdr *message, const struct iovec *coming,
                    unsigned count)
{
    struct msghdr opening = *message;

    if (refused)
        return util_sendmsg(fd, message, 0);
    opening.msg_iovlen = 0;
    long result = util_sendmsg(fd, &opening, MSG_MORE);
    if (result < 0)
        return result;
    result = splice_to(fd, coming, count);
    if (UTIL_LIKELY(result == (long)message->msg_iov->iov_len))
        return result;

    /* A part goes out as it is. An open datagram that is still empty takes the copy below. */
    if (result > 0)
        util_syscall(SYS_setsockopt, fd, SOL_UDP, UDP_CORK, (long)&(int){0}, sizeof(int));
    note_failure(result);
    return util_sendmsg(fd, message, 0);
}

void roce_loan_drop(struct roce_peer *peer)
{
    static struct roce_peer nobody; /* holds the area until the next review */

    for (struct area *area = areas; area < areas + MAX_AREAS; area++)
        if (area->peer == peer)
            area->peer = &nobody;
}

void roce_loans_close(bool inherited)
{
    for (struct area *area = areas; area < areas + MAX_AREAS; area++) {
        if (!inherited)
            give_up(area);
        area->peer = NULL;
    }
    close_pipe();
}
