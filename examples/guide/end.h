/* One end of a connection, made with librdmacm. The guide's second chapter goes through it. */
#pragma once

#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include "check.h"

enum {
    SEND_DEPTH = 4,
    RECEIVE_DEPTH = 8,
    READ_DEPTH = 4,
    TIMEOUT_MS = 30000
};

struct end {
    bool server, disconnected;
    struct rdma_event_channel *events;
    struct rdma_cm_id *id; /* id->verbs is the device, and id->qp the queue pair */
    struct ibv_pd *pd;
    struct ibv_comp_channel *completions;
    struct ibv_cq *cq;
    char peer_data[56];           /* the private data of the peer's request or reply */
    struct rdma_ud_param peer_qp; /* with RDMA_PS_UDP, where the client must send */
};

/* Waits for the next event, which must be of that type, and returns the id that it concerns. */
static inline struct rdma_cm_id *expect(struct end *end, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    check(!rdma_get_cm_event(end->events, &event), "rdma_get_cm_event");
    if (event->event != type)
        errx(1, "%s, status %d", rdma_event_str(event->event), event->status);

    /* Acknowledging an event frees it, so copy what is needed first. */
    struct rdma_cm_id *id = event->id;
    size_t length = event->param.conn.private_data_len;
    if (length > sizeof(end->peer_data))
        length = sizeof(end->peer_data);
    if (length)
        memcpy(end->peer_data, event->param.conn.private_data, length);
    if (id->ps == RDMA_PS_UDP)
        end->peer_qp = event->param.ud;
    rdma_ack_cm_event(event);
    return id;
}

/* Takes one client. Its request comes with an id of its own, on the device that it reached. */
static inline void await_client(struct end *end, struct sockaddr *address)
{
    struct rdma_cm_id *listener = end->id;

    check(!rdma_bind_addr(listener, address), "rdma_bind_addr");
    check(!rdma_listen(listener, 1), "rdma_listen");
    puts("listening");
    end->id = expect(end, RDMA_CM_EVENT_CONNECT_REQUEST);
    check(!rdma_destroy_id(listener), "rdma_destroy_id");
}

/* Finds the device that leads to the server, and then the path. */
static inline void find_server(struct end *end, struct sockaddr *address)
{
    check(!rdma_resolve_addr(end->id, NULL, address, TIMEOUT_MS), "rdma_resolve_addr");
    expect(end, RDMA_CM_EVENT_ADDR_RESOLVED);
    check(!rdma_resolve_route(end->id, TIMEOUT_MS), "rdma_resolve_route");
    expect(end, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static inline void make_queues(struct end *end)
{
    struct ibv_context *device = end->id->verbs;

    end->pd = ibv_alloc_pd(device);
    check(end->pd, "ibv_alloc_pd");
    end->completions = ibv_create_comp_channel(device);
    check(end->completions, "ibv_create_comp_channel");
    end->cq = ibv_create_cq(device, SEND_DEPTH + RECEIVE_DEPTH, NULL, end->completions, 0);
    check(end->cq, "ibv_create_cq");

    struct ibv_qp_init_attr attr = {
        .qp_type = end->id->ps == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC,
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .cap.max_send_wr = SEND_DEPTH,
        .cap.max_recv_wr = RECEIVE_DEPTH,
        .cap.max_send_sge = 1,
        .cap.max_recv_sge = 1,
    };
    check(!rdma_create_qp(end->id, end->pd, &attr), "rdma_create_qp");
}

/* Goes as far as a QP that takes receives and is not yet connected. */
static inline struct end open_end(bool server, const char *host, const char *port,
                                  enum rdma_port_space space)
{
    struct end end = {.server = server, .events = rdma_create_event_channel()};
    struct addrinfo *found;

    setlinebuf(stdout);
    check(end.events, "rdma_create_event_channel");
    check(!rdma_create_id(end.events, &end.id, NULL, space), "rdma_create_id");
    int error = getaddrinfo(host, port, NULL, &found);
    if (error)
        errx(1, "%s, port %s: %s", host, port, gai_strerror(error));
    if (server)
        await_client(&end, found->ai_addr);
    else
        find_server(&end, found->ai_addr);
    freeaddrinfo(found);
    make_queues(&end);
    return end;
}

/* The same, from the command line. */
static inline struct end start(int argc, char **argv, enum rdma_port_space space)
{
    if (argc != 4 || (strcmp(argv[1], "server") != 0 && strcmp(argv[1], "client") != 0))
        errx(2, "usage: %s server|client SERVER-ADDRESS PORT", argv[0]);
    return open_end(!strcmp(argv[1], "server"), argv[2], argv[3], space);
}

/* Connects or accepts, and hands the peer a few bytes on the way. */
static inline void establish(struct end *end, const void *data, uint8_t length)
{
    struct rdma_conn_param param = {
        .private_data = data,
        .private_data_len = length,
        .initiator_depth = READ_DEPTH,     /* Reads and atomics that we have in flight */
        .responder_resources = READ_DEPTH, /* and that the peer may have */
        .retry_count = 6,
        .rnr_retry_count = 0, /* these programs post every receive in time */
    };

    if (end->server)
        check(!rdma_accept(end->id, &param), "rdma_accept");
    else
        check(!rdma_connect(end->id, &param), "rdma_connect");
    if (!end->server || end->id->ps != RDMA_PS_UDP)
        expect(end, RDMA_CM_EVENT_ESTABLISHED);
}

/* Both sides disconnect, each once. On iWARP the later call may find nothing left to close. */
static inline void disconnect(struct end *end)
{
    if (!end->disconnected)
        rdma_disconnect(end->id);
    end->disconnected = true;
}

/* The client ends the connection, and the server waits for that. */
static inline void hang_up(struct end *end)
{
    if (!end->server)
        disconnect(end);
    expect(end, RDMA_CM_EVENT_DISCONNECTED);
    disconnect(end);
}

/* The caller has deregistered its memory. */
static inline void close_end(struct end *end)
{
    rdma_destroy_qp(end->id);
    check_verb(ibv_destroy_cq(end->cq), "ibv_destroy_cq");
    check_verb(ibv_destroy_comp_channel(end->completions), "ibv_destroy_comp_channel");
    check_verb(ibv_dealloc_pd(end->pd), "ibv_dealloc_pd");
    check(!rdma_destroy_id(end->id), "rdma_destroy_id");
    rdma_destroy_event_channel(end->events);
}
