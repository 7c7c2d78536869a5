/*
 * usage: preload_small_stack [SECONDS]. Does everything from the first RDMA call to a disconnect in
 * a thread with a 16 KiB stack. If that still waits after SECONDS, the status is 1; 2 if it spins.
 */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <unistd.h>

#include "device/verbs/rig/rig.h"

static char sent[100000], received[sizeof(sent)];

static struct rdma_cm_id *await_event(struct rdma_event_channel *channel,
                                      enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    OK(rdma_get_cm_event(channel, &event));
    EQUAL(event->event, type);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

static struct ibv_mr *equip(struct rdma_cm_id *id, void *buffer)
{
    OK(rdma_create_qp(id, NULL,
                      &(struct ibv_qp_init_attr){.cap = {2, 1, 1, 1}, .qp_type = IBV_QPT_RC}));
    return MADE(rdma_reg_msgs(id, buffer, sizeof(sent)));
}

/* Has a request fail, which --explain tells from deep in the data path. */
static UTIL_OUT_OF_LINE void fail_beneath_a_large_frame(struct rdma_cm_id *id)
{
    char frame[3072];
    struct ibv_wc wc;

    OK(rdma_post_read(id, NULL, frame, sizeof(frame), &(struct ibv_mr){.lkey = 1},
                      IBV_SEND_SIGNALED, 0, 0));
    do
        EQUAL(rdma_get_send_comp(id, &wc), 1);
    while (wc.status == IBV_WC_SUCCESS);
}

static void *converse(void *unused UTIL_UNUSED)
{
    struct rdma_event_channel *server = MADE(rdma_create_event_channel());
    struct rdma_event_channel *client = MADE(rdma_create_event_channel());
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_id *listener, *active;
    struct ibv_wc wc;

    OK(rdma_create_id(server, &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
    OK(rdma_listen(listener, 1));
    CHECK(rdma_listen(listener, 1) < 0); /* a line for --explain */
    OK(rdma_create_id(client, &active, NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(active, NULL, rdma_get_local_addr(listener), 1000));
    await_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
    OK(rdma_resolve_route(active, 1000));
    await_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct ibv_mr *source = equip(active, sent);
    OK(rdma_connect(active, NULL));
    struct rdma_cm_id *passive = await_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    OK(rdma_post_recv(passive, NULL, received, sizeof(received), equip(passive, received)));
    OK(rdma_accept(passive, NULL));
    await_event(client, RDMA_CM_EVENT_ESTABLISHED);
    rig_fill(sent, sizeof(sent), 1);
    OK(rdma_post_send(active, NULL, sent, sizeof(sent), source, 0));
    EQUAL(rdma_get_recv_comp(passive, &wc), 1);
    SAME(received, sent, sizeof(sent));
    fail_beneath_a_large_frame(active);
    rdma_disconnect(active);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_attr_t attributes;
    pthread_t thread;

    OK(pthread_attr_init(&attributes));
    OK(pthread_attr_setstacksize(&attributes, (size_t)sysconf(_SC_THREAD_STACK_MIN)));
    OK(pthread_create(&thread, &attributes, converse, NULL));
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += argc > 1 ? strtol(argv[1], NULL, 10) : 60;
    if (pthread_timedjoin_np(thread, NULL, &limit))
        _exit(clock() < CLOCKS_PER_SEC / 4 ? 1 : 2);
    puts("passed");
    return 0;
}
