/*
 * A connection that carries PDUs: a TCP socket, or a queue pair, which can do RDMA as well.
 *
 * Work is queued, goes out at the next flush and finishes in order. A link that fails only notes
 * why; its owner sees `error` and shuts it. Callbacks come from progress, flush and shut.
 */
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include "common/util/clock.h"
#include "common/util/list.h"
#include "storage/iser/pdu.h"
#include "storage/iser/reason.h"

#define ISER_QUEUE_DEPTH 128   /* SCSI commands in flight on one connection */
#define ISER_BUFFER_CLASSES 19 /* powers of two, from 4 KiB to 1 GiB */

/* How long a queue pair is polled after its last work before its thread goes to sleep. */
#define ISER_SPIN (50 * UTIL_US)

/* What an epoll instance's entries point to. */
struct iser_watch {
    void (*ready)(struct iser_watch *watch);
};

int iser_watch_add(int poller, int fd, struct iser_watch *watch);

/* Calls the watches that are ready, having waited until `deadline`. 0 does not wait. */
void iser_watch_wait(int poller, uint64_t deadline);

/* What the peer may do with a buffer. */
enum iser_access {
    ISER_LOCAL,
    ISER_PEER_READS,
    ISER_PEER_WRITES,
    ISER_ACCESS_KINDS
};

/* Memory that a link can send from and receive into. */
struct iser_buffer {
    struct iser_buffer *next;
    uint8_t *bytes;
    size_t size;
    enum iser_access access;
    void *region;
    uint32_t lkey, rkey;
};

enum iser_work_kind {
    ISER_SEND,
    ISER_SEND_HELLO_REPLY,
    ISER_RDMA_WRITE,
    ISER_RDMA_READ
};

struct iser_work {
    struct util_list node;
    enum iser_work_kind kind;
    uint8_t bhs[ISCSI_BHS + ISER_DIGEST];
    uint8_t *data; /* stays in place until the work is done */
    uint32_t length, lkey;
    /* A Send advertises them. RDMA Write goes to `read`, and RDMA Read comes from `write`. */
    struct iser_tag read, write;
    struct iser_tag invalidate; /* a Send invalidates it, if the peer allows that */
    void *cookie;               /* for the handler's `done`, unless NULL */

    /* The link's own. */
    struct iser_buffer *copy;
    size_t charge;
    uint8_t header_length, trailer_length, trailer[3 + ISER_DIGEST];
};

struct iser_link_handler {
    void (*received)(void *owner, const struct iser_pdu *pdu);
    /* The work has succeeded, unless the link has an error. */
    void (*done)(void *owner, void *cookie);
};

struct iser_link;

struct iser_link_ops {
    /* Handles what has arrived, and returns whether there was anything. */
    bool (*progress)(struct iser_link *link);
    /* Requests an event from the poller, and clears `pending` unless more came meanwhile. */
    void (*arm)(struct iser_link *link);
    /* Optional: computes the digests of a PDU as it is queued. */
    void (*add_digests)(struct iser_link *link, struct iser_work *work);
    void (*flush)(struct iser_link *link);
    /* Optional: register and deregister a buffer. */
    int (*register_buffer)(struct iser_link *link, struct iser_buffer *buffer);
    void (*deregister_buffer)(struct iser_buffer *buffer);
    /* After this neither the device nor the peer touches any buffer. */
    void (*shut)(struct iser_link *link);
    void (*free)(struct iser_link *link);
};

struct iser_link {
    const struct iser_link_ops *ops;
    const struct iser_link_handler *handler;
    void *owner;
    bool rdma;
    bool needs_keepalive; /* a dead peer is noticed only by sending it something */
    bool connected;
    bool pending; /* progress must be called, without an event from the poller */
    bool closed;
    int error;
    char reason[ISER_REASON_MAX];
    struct sockaddr_storage local, peer;
    bool over_tcp; /* `local` and `peer` are the ends of a TCP connection, as on iWARP too */
    struct in6_addr peer_gid; /* otherwise, at a target: where the QP sends its packets */
    struct iser_digests digests;

    struct util_list queued, posted, spare; /* of struct iser_work */
    struct iser_buffer *idle[ISER_ACCESS_KINDS * ISER_BUFFER_CLASSES];
    size_t idle_bytes, backlog;
};

void iser_link_init(struct iser_link *link, const struct iser_link_ops *ops);

/* Notes the first failure only. Returns the link's error, which is negative. */
int iser_link_fail(struct iser_link *link, int error, const char *format, ...) UTIL_COLD
    UTIL_PRINTF(3, 4);

/* Ends the connection and finishes all work. Buffers in use stay valid until iser_link_free. */
void iser_link_shut(struct iser_link *link);
void iser_link_free(struct iser_link *link);

static inline bool iser_link_drained(const struct iser_link *link)
{
    return util_list_empty(&link->queued) && util_list_empty(&link->posted);
}

/* A buffer of at least `size` bytes; NULL, with errno set, if none can be had. */
struct iser_buffer *iser_link_get_buffer(struct iser_link *link, size_t size,
                                         enum iser_access access);
/* Gives *buffer back unless it is NULL, and clears it. */
void iser_link_put_buffer(struct iser_link *link, struct iser_buffer **buffer);

/* Cleared work to fill in and queue. If there is no memory it fails the link, and returns NULL. */
struct iser_work *iser_link_work(struct iser_link *link, enum iser_work_kind kind);
void iser_link_queue(struct iser_link *link, struct iser_work *work);

/* Work that sends a copy of a PDU, ready to queue; or NULL, as above. */
struct iser_work *iser_link_pdu(struct iser_link *link, const uint8_t *bhs, const void *data,
                                uint32_t length);
/* Queues such work at once. */
void iser_link_send(struct iser_link *link, const uint8_t *bhs, const void *data, uint32_t length);

/* For the kinds of link: this work has finished. */
void iser_link_retire(struct iser_link *link, struct iser_work *work);

/* tcp.c and rdma.c. All return NULL without memory, and otherwise a link, which may have failed. */
struct iser_link *iser_tcp_connect(int poller, const struct sockaddr_storage *address);
struct iser_link *iser_tcp_adopt(int poller, int fd);
struct iser_link *iser_rdma_connect(int poller, const struct sockaddr_storage *address);

struct rdma_event_channel;

/* A channel that does not block; NULL with errno set, to ENODEV on a host without RDMA. */
struct rdma_event_channel *iser_rdma_channel(void);

/*
 * librdmacm reports a device that it cannot open as an address that no device has or reaches.
 * Returns the errno of the resource that opening one lacks, or `otherwise`.
 */
int iser_rdma_device_error(int otherwise);

/* Hands the channel's events to their links. A request that `accepts` allows goes to `accepted`. */
void iser_rdma_dispatch(struct rdma_event_channel *channel, int poller,
                        bool (*accepts)(void *context),
                        void (*accepted)(void *context, struct iser_link *link), void *context);
