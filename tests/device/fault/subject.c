/*
 * fault_subject ADDRESS PORT: connects to itself, then sleeps and prints each event and completion.
 * SIGUSR1 makes it try some calls, and SIGUSR2 destroy its objects and end.
 */
#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "harness/check.h"

static struct rdma_event_channel *events;
static struct rdma_cm_id *listener, *client, *server;
static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static char memory[64];

/* Prints how a call that sets errno went. */
static void report(const char *call, bool succeeded)
{
    printf("%s: %s\n", call, succeeded ? "ok" : strerrorname_np(errno));
}

#define CALL(function, ...)           \
    do {                              \
        if (function(__VA_ARGS__)) {  \
            report(#function, false); \
            exit(1);                  \
        }                             \
    } while (0)

static struct rdma_cm_id *expect(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    CALL(rdma_get_cm_event, events, &event);
    CHECK(event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void add_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {64, 64, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_recv_wr wr = {0}, *bad;

    CALL(rdma_create_qp, id, pd, &attr);
    CALL(ibv_post_recv, id->qp, &wr, &bad);
}

static void connect_to_self(struct sockaddr *address)
{
    struct rdma_conn_param param = {.retry_count = 7};

    events = rdma_create_event_channel();
    report("rdma_create_event_channel", events);
    CHECK(events);
    CALL(rdma_create_id, events, &listener, "listener", RDMA_PS_TCP);
    CALL(rdma_bind_addr, listener, address);
    CALL(rdma_listen, listener, 1);
    CALL(rdma_create_id, events, &client, "client", RDMA_PS_TCP);
    CALL(rdma_resolve_addr, client, NULL, address, 30000);
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    CALL(rdma_resolve_route, client, 30000);
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    context = client->verbs;
    CHECK((pd = ibv_alloc_pd(context)));
    CHECK((mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE)));
    CHECK((channel = ibv_create_comp_channel(context)));
    CHECK((cq = ibv_create_cq(context, 256, NULL, channel, 0)));
    CALL(ibv_req_notify_cq, cq, 0);
    add_qp(client);
    CALL(rdma_connect, client, &param);
    server = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    server->context = "server";
    add_qp(server);
    CALL(rdma_accept, server, &param);
    expect(RDMA_CM_EVENT_ESTABLISHED);
    expect(RDMA_CM_EVENT_ESTABLISHED);
}

/* Each of these returns false if no more can come. */

static bool print_async_event(void)
{
    struct ibv_async_event event;

    if (ibv_get_async_event(context, &event)) {
        report("ibv_get_async_event", false);
        return false;
    }
    printf("event %s", ibv_event_type_str(event.event_type));
    if (event.event_type == IBV_EVENT_QP_FATAL)
        printf(" on 0x%06x", event.element.qp->qp_num);
    puts("");
    ibv_ack_async_event(&event);
    return true;
}

static bool print_completions(void)
{
    struct ibv_cq *notified;
    struct ibv_wc wc;
    bool open = !ibv_get_cq_event(channel, &notified, &(void *){NULL});

    if (open)
        ibv_ack_cq_events(notified, 1);
    else
        report("ibv_get_cq_event", false);
    CALL(ibv_req_notify_cq, cq, 0);
    while (ibv_poll_cq(cq, 1, &wc) > 0)
        printf("completion on 0x%06x: %s\n", wc.qp_num, ibv_wc_status_str(wc.status));
    return open;
}

static void print_cm_event(void)
{
    struct rdma_cm_event *event;

    CALL(rdma_get_cm_event, events, &event);
    printf("%s: %s\n", (const char *)event->id->context, rdma_event_str(event->event));
    rdma_ack_cm_event(event);
}

static void print_gids(void)
{
    struct ibv_port_attr port = {0};
    union ibv_gid gid;
    char text[INET6_ADDRSTRLEN];

    printf("gids:");
    ibv_query_port(context, 1, &port);
    for (int i = 0; i < port.gid_tbl_len && !ibv_query_gid(context, 1, i, &gid); i++)
        printf(" %s", inet_ntop(AF_INET6, &gid, text, sizeof(text)));
    puts("");
}

static void try_calls(void)
{
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad;
    struct ibv_device_attr attr;
    int count;
    struct ibv_device **list = ibv_get_device_list(&count);
    struct ibv_mr *another = ibv_reg_mr(pd, memory, sizeof(memory), 0);

    report("ibv_reg_mr", another);
    if (another)
        CALL(ibv_dereg_mr, another);
    report("ibv_query_device", !ibv_query_device(context, &attr));
    report("client's ibv_post_send", !ibv_post_send(client->qp, &wr, &bad));
    report("server's ibv_post_send", !ibv_post_send(server->qp, &wr, &bad));
    report("rdma_set_option",
           !rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){0}, 1));
    report("sysfs", !access(context->device->ibdev_path, F_OK));
    printf("devices: %d\n", count);
    ibv_free_device_list(list);
    print_gids();
    puts("tried");
}

static void destroy(void)
{
    report("ibv_destroy_qp", !ibv_destroy_qp(client->qp) && !ibv_destroy_qp(server->qp));
    report("ibv_dereg_mr", !ibv_dereg_mr(mr));
    report("ibv_destroy_cq", !ibv_destroy_cq(cq));
    report("ibv_dealloc_pd", !ibv_dealloc_pd(pd));
    report("rdma_destroy_id",
           !rdma_destroy_id(client) && !rdma_destroy_id(server) && !rdma_destroy_id(listener));
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    struct signalfd_siginfo info = {0};
    sigset_t signals;

    CHECK(argc == 3 && inet_pton(AF_INET, argv[1], &address.sin_addr) == 1);
    address.sin_port = htons((uint16_t)strtoul(argv[2], NULL, 10));
    setlinebuf(stdout);
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigaddset(&signals, SIGUSR2);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    connect_to_self((struct sockaddr *)&address);
    printf("ready 0x%06x 0x%06x\n", client->qp->qp_num, server->qp->qp_num);

    struct pollfd sources[] = {{context->async_fd, POLLIN, 0},
                               {channel->fd, POLLIN, 0},
                               {events->fd, POLLIN, 0},
                               {signalfd(-1, &signals, 0), POLLIN, 0}};

    /* A signal comes last, so all that happened before it has been printed by then. */
    while (info.ssi_signo != SIGUSR2) {
        if (poll(sources, 4, -1) < 0)
            continue;
        if (sources[0].revents)
            sources[0].fd = print_async_event() ? sources[0].fd : -1;
        else if (sources[1].revents)
            sources[1].fd = print_completions() ? sources[1].fd : -1;
        else if (sources[2].revents)
            print_cm_event();
        else if (read(sources[3].fd, &info, sizeof(info)) > 0 && info.ssi_signo == SIGUSR1)
            try_calls();
    }
    destroy();
    return 0;
}
