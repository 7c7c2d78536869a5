/* A link over a reliable queue pair: iSER (RFC 7145), on plain verbs and the RDMA CM. */
#include <errno.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "storage/iser/link.h"

#define BATCH 32
#define SEND_DEPTH (2 * ISER_QUEUE_DEPTH + BATCH)
#define SEND_SLOT 128                          /* both headers; data is sent from where it is */
#define RECEIVE_SLOT (ISER_SEGMENT_RDMA + 384) /* with both headers and an AHS of 256 bytes */
#define RESOLVE_MS 5000
#define RETRIES 7

/* The first byte of the CM's private data (InfiniBand Architecture, annex A12). */
#define NO_ZERO_BASED_ADDRESSES 0x80
#define NO_SEND_WITH_INVALIDATE 0x40

/* Why the InfiniBand CM rejects a request for a port that nobody listens on. */
#define REJECT_INVALID_SERVICE 8

struct rdma {
    struct iser_link link;
    struct iser_watch completions_watch, events_watch;
    int poller;
    struct rdma_event_channel *own_events; /* an initiator's; a target shares its listener's */
    struct rdma_cm_id *id;
    struct ibv_device_attr device;
    struct ibv_pd *pd;
    struct ibv_comp_channel *completions;
    struct ibv_cq *cq;
    struct iser_buffer slots; /* the receive slots, then the send slots */
    unsigned receives, sends_free, next_send;
    int local_access; /* the flags of ISER_LOCAL buffers */
    uint8_t read_depth;
    bool invalidates, hello_seen, disconnected;
};

static struct rdma *rdma_of(struct iser_link *link)
{
    return UTIL_CONTAINER(link, struct rdma, link);
}

static int call_failed(struct rdma *rdma, int error, const char *call)
{
    bool locked = error == ENOMEM && !strcmp(call, "ibv_reg_mr");

    return iser_link_fail(&rdma->link, error, "%s failed: %s%s", call, strerror(error),
                          locked ? " (see 'ulimit -l')" : "");
}

/* Memory */

static int register_memory(struct rdma *rdma, struct iser_buffer *buffer, int access)
{
    struct ibv_mr *region = ibv_reg_mr(rdma->pd, buffer->bytes, buffer->size, access);

    if (!region)
        return errno ? -errno : -ENOMEM;
    buffer->region = region;
    buffer->lkey = region->lkey;
    buffer->rkey = region->rkey;
    return 0;
}

static int register_buffer(struct iser_link *link, struct iser_buffer *buffer)
{
    const int flags[] = {
        [ISER_LOCAL] = rdma_of(link)->local_access,
        [ISER_PEER_READS] = IBV_ACCESS_REMOTE_READ,
        [ISER_PEER_WRITES] = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
    };

    return register_memory(rdma_of(link), buffer, flags[buffer->access]);
}

static void deregister_buffer(struct iser_buffer *buffer)
{
    ibv_dereg_mr(buffer->region);
    buffer->region = NULL;
}

/* Receiving. A receive's wr_id is odd, and holds its slot; a send's points to its work. */

static uint8_t *receive_slot(const struct rdma *rdma, uint64_t wr_id)
{
    return rdma->slots.bytes + wr_id / 2 * RECEIVE_SLOT;
}

static void post_receives(struct rdma *rdma, const uint64_t *wr_ids, unsigned count)
{
    struct ibv_recv_wr requests[BATCH], *bad;
    struct ibv_sge pieces[BATCH];

    if (!count || rdma->link.error)
        return;
    for (unsigned i = 0; i < count; i++) {
        pieces[i] = (struct ibv_sge){(uintptr_t)receive_slot(rdma, wr_ids[i]), RECEIVE_SLOT,
                                     rdma->slots.lkey};
        requests[i] =
            (struct ibv_recv_wr){wr_ids[i], i + 1 < count ? &requests[i + 1] : NULL, &pieces[i], 1};
    }
    int error = ibv_post_recv(rdma->id->qp, requests, &bad);
    if (error)
        call_failed(rdma, abs(error), "ibv_post_recv");
}

static void answer_hello(struct rdma *rdma, bool usable)
{
    if (rdma->own_events || rdma->hello_seen) {
        iser_link_fail(&rdma->link, EPROTO, "malformed PDU: an unexpected iSER Hello");
        return;
    }
    struct iser_work *work = iser_link_work(&rdma->link, ISER_SEND_HELLO_REPLY);
    if (work) {
        iser_pdu_hello_reply(work->bhs, !usable, rdma->read_depth);
        iser_link_queue(&rdma->link, work);
    }
    rdma->hello_seen = true;
}

static void receive(struct rdma *rdma, const struct ibv_wc *wc)
{
    struct iser_pdu pdu;
    const char *fault;
    enum iser_message kind =
        iser_pdu_from_message(&pdu, receive_slot(rdma, wc->wr_id), wc->byte_len, &fault);

    if (kind == ISER_CONTROL)
        rdma->link.handler->received(rdma->link.owner, &pdu);
    else if (kind == ISER_MALFORMED)
        iser_link_fail(&rdma->link, EPROTO, "malformed PDU: %s", fault);
    else
        answer_hello(rdma, kind == ISER_HELLO);
}

/* A send queue finishes in order, so one completion covers all the work before it. */
static void retire_through(struct rdma *rdma, uint64_t wr_id)
{
    for (bool last = false; !last && !util_list_empty(&rdma->link.posted);) {
        struct iser_work *work = util_list_first(&rdma->link.posted, struct iser_work, node);

        last = (uintptr_t)work == wr_id;
        rdma->sends_free++;
        iser_link_retire(&rdma->link, work);
    }
}

static void completion_failed(struct rdma *rdma, const struct ibv_wc *wc)
{
    if (wc->status == IBV_WC_WR_FLUSH_ERR)
        iser_link_fail(&rdma->link, ECONNRESET, "the connection was lost");
    else if (wc->status == IBV_WC_RETRY_EXC_ERR)
        iser_link_fail(&rdma->link, ECONNRESET,
                       "the connection was lost: the peer does not answer");
    else
        iser_link_fail(&rdma->link, EIO, "a %s completed with an error: %s",
                       wc->wr_id & 1 ? "receive" : "send", ibv_wc_status_str(wc->status));
}

static bool rdma_progress(struct iser_link *link)
{
    struct rdma *rdma = rdma_of(link);
    struct ibv_wc completions[BATCH];
    uint64_t emptied[BATCH];
    unsigned received = 0;

    if (!rdma->cq || link->error)
        return false;
    int count = ibv_poll_cq(rdma->cq, BATCH, completions);
    if (count < 0)
        call_failed(rdma, EIO, "ibv_poll_cq");
    for (const struct ibv_wc *wc = completions; wc < completions + count && !link->error; wc++) {
        if (wc->status != IBV_WC_SUCCESS) {
            completion_failed(rdma, wc);
        } else if (wc->wr_id & 1) {
            receive(rdma, wc);
            emptied[received++] = wc->wr_id;
        } else {
            retire_through(rdma, wc->wr_id);
        }
    }
    post_receives(rdma, emptied, received);
    /* What arrived before the disconnection counts: it may be the reason for it. */
    if (!count && rdma->disconnected)
        iser_link_fail(link, ECONNRESET, "the peer closed the connection");
    return count > 0;
}

static void rdma_arm(struct iser_link *link)
{
    struct rdma *rdma = rdma_of(link);
    int error = rdma->cq ? ibv_req_notify_cq(rdma->cq, 0) : 0;

    if (error)
        call_failed(rdma, abs(error), "ibv_req_notify_cq");
    link->pending = rdma_progress(link);
}

/* Sending */

static void describe_send(struct rdma *rdma, const struct iser_work *work, struct ibv_send_wr *wr)
{
    uint8_t *slot = rdma->slots.bytes + (size_t)rdma->receives * RECEIVE_SLOT +
                    (size_t)rdma->next_send * SEND_SLOT;
    bool hello = work->kind == ISER_SEND_HELLO_REPLY;

    rdma->next_send = (rdma->next_send + 1) % SEND_DEPTH;
    if (hello) {
        memcpy(slot, work->bhs, ISER_HEADER);
    } else {
        iser_pdu_control_header(slot, work->read, work->write);
        memcpy(slot + ISER_HEADER, work->bhs, ISCSI_BHS);
    }
    wr->sg_list[wr->num_sge++] =
        (struct ibv_sge){(uintptr_t)slot, ISER_HEADER + (hello ? 0 : ISCSI_BHS), rdma->slots.lkey};
    wr->opcode = IBV_WR_SEND;
    if (work->invalidate.valid && rdma->invalidates) {
        wr->opcode = IBV_WR_SEND_WITH_INV;
        wr->invalidate_rkey = work->invalidate.stag;
    }
}

static void describe(struct rdma *rdma, struct iser_work *work, struct ibv_send_wr *wr,
                     struct ibv_sge *pieces)
{
    *wr = (struct ibv_send_wr){.wr_id = (uintptr_t)work, .next = wr + 1, .sg_list = pieces};
    if (work->kind == ISER_RDMA_WRITE || work->kind == ISER_RDMA_READ) {
        bool reads = work->kind == ISER_RDMA_READ;
        const struct iser_tag *tag = reads ? &work->write : &work->read;

        wr->opcode = reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        wr->send_flags = reads ? IBV_SEND_SIGNALED : 0;
        wr->wr.rdma.remote_addr = tag->offset;
        wr->wr.rdma.rkey = tag->stag;
    } else {
        describe_send(rdma, work, wr);
    }
    if (work->length)
        pieces[wr->num_sge++] = (struct ibv_sge){(uintptr_t)work->data, work->length, work->lkey};
}

static void rdma_flush(struct iser_link *link)
{
    struct rdma *rdma = rdma_of(link);

    while (!link->error && rdma->sends_free && !util_list_empty(&link->queued)) {
        struct ibv_send_wr requests[BATCH], *bad;
        struct ibv_sge pieces[BATCH][2];
        unsigned count = 0;

        do {
            struct iser_work *work = util_list_first(&link->queued, struct iser_work, node);

            util_list_remove(&work->node);
            util_list_append(&link->posted, &work->node);
            describe(rdma, work, &requests[count], pieces[count]);
            count++;
        } while (--rdma->sends_free && count < BATCH && !util_list_empty(&link->queued));
        requests[count - 1].next = NULL;
        requests[count - 1].send_flags = IBV_SEND_SIGNALED;
        int error = ibv_post_send(rdma->id->qp, requests, &bad);
        if (error)
            call_failed(rdma, abs(error), "ibv_post_send");
    }
}

/* Setting up and taking down */

static void completions_ready(struct iser_watch *watch)
{
    struct rdma *rdma = UTIL_CONTAINER(watch, struct rdma, completions_watch);
    struct ibv_cq *cq;
    void *context;

    if (!ibv_get_cq_event(rdma->completions, &cq, &context))
        ibv_ack_cq_events(cq, 1);
    rdma->link.pending = true;
}

static int make_slots(struct rdma *rdma)
{
    size_t size = (size_t)rdma->receives * RECEIVE_SLOT + (size_t)SEND_DEPTH * SEND_SLOT;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (bytes == MAP_FAILED)
        return call_failed(rdma, errno, "mmap");
    rdma->slots = (struct iser_buffer){.bytes = bytes, .size = size};
    int error = register_memory(rdma, &rdma->slots, IBV_ACCESS_LOCAL_WRITE);
    if (error)
        return call_failed(rdma, -error, "ibv_reg_mr");
    for (uint64_t wr_id = 1; wr_id < 2 * (uint64_t)rdma->receives; wr_id += 2)
        post_receives(rdma, &wr_id, 1);
    return rdma->link.error;
}

/* A protection domain for each connection keeps one peer out of another's buffers. */
static int make_queues(struct rdma *rdma)
{
    struct ibv_context *verbs = rdma->id->verbs;
    int error = ibv_query_device(verbs, &rdma->device);

    if (error)
        return call_failed(rdma, abs(error), "ibv_query_device");
    rdma->pd = ibv_alloc_pd(verbs);
    if (!rdma->pd)
        return call_failed(rdma, errno, "ibv_alloc_pd");
    rdma->completions = ibv_create_comp_channel(verbs);
    if (!rdma->completions || fcntl(rdma->completions->fd, F_SETFL, O_NONBLOCK) ||
        iser_watch_add(rdma->poller, rdma->completions->fd, &rdma->completions_watch))
        return call_failed(rdma, errno, "ibv_create_comp_channel");
    rdma->cq = ibv_create_cq(verbs, (int)rdma->receives + SEND_DEPTH, NULL, rdma->completions, 0);
    if (!rdma->cq)
        return call_failed(rdma, errno, "ibv_create_cq");

    struct ibv_qp_init_attr attributes = {
        .send_cq = rdma->cq,
        .recv_cq = rdma->cq,
        .cap = {.max_send_wr = SEND_DEPTH,
                .max_recv_wr = rdma->receives,
                .max_send_sge = 2,
                .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    if (rdma_create_qp(rdma->id, rdma->pd, &attributes))
        return call_failed(rdma, errno, "rdma_create_qp");
    rdma->sends_free = SEND_DEPTH;
    rdma->link.pending = true;
    return make_slots(rdma);
}

static void rdma_shut(struct iser_link *link)
{
    struct rdma *rdma = rdma_of(link);

    if (rdma->own_events)
        epoll_ctl(rdma->poller, EPOLL_CTL_DEL, rdma->own_events->fd, NULL);
    if (rdma->completions)
        epoll_ctl(rdma->poller, EPOLL_CTL_DEL, rdma->completions->fd, NULL);
    if (link->connected)
        rdma_disconnect(rdma->id);
    if (rdma->id && rdma->id->qp)
        rdma_destroy_qp(rdma->id);
}

static void rdma_free(struct iser_link *link)
{
    struct rdma *rdma = rdma_of(link);

    if (rdma->slots.region)
        deregister_buffer(&rdma->slots);
    if (rdma->slots.bytes)
        munmap(rdma->slots.bytes, rdma->slots.size);
    if (rdma->cq)
        ibv_destroy_cq(rdma->cq);
    if (rdma->completions)
        ibv_destroy_comp_channel(rdma->completions);
    if (rdma->pd)
        ibv_dealloc_pd(rdma->pd);
    if (rdma->id)
        rdma_destroy_id(rdma->id);
    if (rdma->own_events)
        rdma_destroy_event_channel(rdma->own_events);
    free(rdma);
}

static struct rdma *create(int poller, unsigned receives)
{
    static const struct iser_link_ops ops = {
        .progress = rdma_progress,
        .arm = rdma_arm,
        .flush = rdma_flush,
        .register_buffer = register_buffer,
        .deregister_buffer = deregister_buffer,
        .shut = rdma_shut,
        .free = rdma_free,
    };
    struct rdma *rdma = calloc(1, sizeof(*rdma));

    if (!rdma)
        return NULL;
    iser_link_init(&rdma->link, &ops);
    rdma->link.rdma = true;
    rdma->completions_watch.ready = completions_ready;
    rdma->poller = poller;
    /* Beyond the commands' own: requests outside the window, and a batch not yet posted again. */
    rdma->receives = receives + 2 * BATCH;
    return rdma;
}

/* The passive side */

static bool is_iwarp(const struct rdma *rdma)
{
    return rdma->id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

static bool can_invalidate(const struct rdma *rdma)
{
    return is_iwarp(rdma) || rdma->device.device_cap_flags &
                                 (IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW_TYPE_2A |
                                  IBV_DEVICE_MEM_WINDOW_TYPE_2B);
}

static void accept_request(struct rdma *rdma, const struct rdma_conn_param *request, uint8_t flags)
{
    struct iser_link *link = &rdma->link;

    rdma->id->context = rdma;
    link->local = rdma->id->route.addr.src_storage;
    link->peer = rdma->id->route.addr.dst_storage;
    link->over_tcp = is_iwarp(rdma);
    link->needs_keepalive = !is_iwarp(rdma);
    memcpy(&link->peer_gid, &rdma->id->route.addr.addr.ibaddr.dgid, sizeof(link->peer_gid));
    /* On iWARP the data of an RDMA Read arrives as a remote write. */
    rdma->local_access = IBV_ACCESS_LOCAL_WRITE | (is_iwarp(rdma) ? IBV_ACCESS_REMOTE_WRITE : 0);
    if (make_queues(rdma)) {
        rdma_reject(rdma->id, NULL, 0);
        return;
    }
    /* Absent private data reads as zeros, so only flags that were plainly sent are believed. */
    rdma->invalidates = can_invalidate(rdma) && flags & NO_ZERO_BASED_ADDRESSES &&
                        !(flags & NO_SEND_WITH_INVALIDATE);
    int depth = UTIL_MIN(request->initiator_depth, rdma->device.max_qp_init_rd_atom);
    rdma->read_depth = (uint8_t)UTIL_MAX(depth, 1);

    uint8_t data[4] = {NO_ZERO_BASED_ADDRESSES | (rdma->invalidates ? 0 : NO_SEND_WITH_INVALIDATE)};
    struct rdma_conn_param answer = {
        .private_data = data,
        .private_data_len = sizeof(data),
        .responder_resources = request->responder_resources > 0,
        .initiator_depth = rdma->read_depth,
        .rnr_retry_count = RETRIES,
    };
    if (rdma_accept(rdma->id, &answer))
        call_failed(rdma, errno, "rdma_accept");
    else
        link->connected = true;
}

int iser_rdma_device_error(int otherwise)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *verbs = devices && *devices ? ibv_open_device(*devices) : NULL;
    int error =
        !verbs && (errno == EMFILE || errno == ENFILE || errno == ENOMEM) ? errno : otherwise;

    if (verbs)
        ibv_close_device(verbs);
    if (devices)
        ibv_free_device_list(devices);
    return error;
}

/* The active side */

static void resolution_failed(struct iser_link *link, int status)
{
    int error = status == -EMFILE || status == -ENFILE || status == -ENOMEM
                    ? -status
                    : iser_rdma_device_error(EHOSTUNREACH);

    iser_link_fail(link, error, "cannot connect: %s",
                   error == EHOSTUNREACH ? "no RDMA device reaches that address" : strerror(error));
}

static void request_connection(struct rdma *rdma)
{
    if (make_queues(rdma))
        return;
    /* A region that ibv_reg_mr made cannot be invalidated. */
    uint8_t data[4] = {NO_ZERO_BASED_ADDRESSES | NO_SEND_WITH_INVALIDATE};
    struct rdma_conn_param request = {
        .private_data = data,
        .private_data_len = sizeof(data),
        .responder_resources = (uint8_t)UTIL_MIN(rdma->device.max_qp_rd_atom, UINT8_MAX),
        .initiator_depth = 1,
        .retry_count = RETRIES,
        .rnr_retry_count = RETRIES,
    };
    if (rdma_connect(rdma->id, &request))
        call_failed(rdma, errno, "rdma_connect");
}

static void handle_event(struct rdma *rdma, enum rdma_cm_event_type type, int status)
{
    struct iser_link *link = &rdma->link;

    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (rdma_resolve_route(rdma->id, RESOLVE_MS))
            call_failed(rdma, errno, "rdma_resolve_route");
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        request_connection(rdma);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        link->connected = true;
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        rdma->disconnected = link->pending = true;
        break;
    case RDMA_CM_EVENT_REJECTED:
        iser_link_fail(link, ECONNREFUSED, "cannot connect: %s",
                       status == REJECT_INVALID_SERVICE || status == -ECONNREFUSED
                           ? "connection refused; no iSER target listens there"
                           : "the peer rejected the connection");
        break;
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
        resolution_failed(link, status);
        break;
    case RDMA_CM_EVENT_UNREACHABLE:
        iser_link_fail(link, EHOSTUNREACH, "cannot connect: no iSER target answers there");
        break;
    case RDMA_CM_EVENT_CONNECT_ERROR:
        iser_link_fail(link, ECONNABORTED, "cannot connect: the RDMA handshake failed: %s",
                       strerror(status < 0 ? -status : EPROTO));
        break;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        iser_link_fail(link, ENODEV, "the RDMA device was removed");
        break;
    default:
        break;
    }
}

void iser_rdma_dispatch(struct rdma_event_channel *channel, int poller,
                        bool (*accepts)(void *context),
                        void (*accepted)(void *context, struct iser_link *link), void *context)
{
    struct rdma_cm_event *taken;

    for (int i = 0; i < BATCH && !rdma_get_cm_event(channel, &taken); i++) {
        struct rdma_cm_event event = *taken;
        bool request = event.event == RDMA_CM_EVENT_CONNECT_REQUEST;
        const uint8_t *data = event.param.conn.private_data;
        uint8_t flags = request && data && event.param.conn.private_data_len ? data[0] : 0;

        rdma_ack_cm_event(taken);
        /* Each command may be followed by one PDU of unsolicited data. */
        struct rdma *rdma = !request                      ? event.id->context
                            : accepts && accepts(context) ? create(poller, 2 * ISER_QUEUE_DEPTH)
                                                          : NULL;
        if (request && rdma) {
            rdma->id = event.id;
            accept_request(rdma, &event.param.conn, flags);
            accepted(context, &rdma->link);
        } else if (request) {
            rdma_reject(event.id, NULL, 0);
            rdma_destroy_id(event.id);
        } else if (rdma && !rdma->link.error) {
            handle_event(rdma, event.event, event.status);
        }
    }
}

struct rdma_event_channel *iser_rdma_channel(void)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();

    if (channel)
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    else if (errno == ENOSYS || errno == ENOENT)
        errno = ENODEV;
    return channel;
}

static void events_ready(struct iser_watch *watch)
{
    struct rdma *rdma = UTIL_CONTAINER(watch, struct rdma, events_watch);

    iser_rdma_dispatch(rdma->own_events, rdma->poller, NULL, NULL, NULL);
}

struct iser_link *iser_rdma_connect(int poller, const struct sockaddr_storage *address)
{
    struct rdma *rdma = create(poller, ISER_QUEUE_DEPTH);

    if (!rdma)
        return NULL;
    struct iser_link *link = &rdma->link;
    link->peer = *address;
    rdma->events_watch.ready = events_ready;
    rdma->own_events = iser_rdma_channel();
    if (!rdma->own_events && errno == ENODEV)
        iser_link_fail(link, ENODEV, "this host has no RDMA device; 'verbena run' provides one");
    else if (!rdma->own_events || iser_watch_add(poller, rdma->own_events->fd, &rdma->events_watch))
        call_failed(rdma, errno, "rdma_create_event_channel");
    else if (rdma_create_id(rdma->own_events, &rdma->id, rdma, RDMA_PS_TCP))
        call_failed(rdma, errno, "rdma_create_id");
    else if (rdma_resolve_addr(rdma->id, NULL, (struct sockaddr *)&link->peer, RESOLVE_MS))
        iser_link_fail(link, errno, "cannot connect: %s", strerror(errno));
    return link;
}
