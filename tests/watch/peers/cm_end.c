/*
 * The same through the CM, as on iWARP: the client sends, and the server has posted no receive.
 *
 *     peers_cm_end receive ADDRESS PORT [SERVER]
 */
#include <rdma/rdma_verbs.h>

#include "device/verbs/rig/rig.h"

int main(int argc, char **argv)
{
    CHECK(argc >= 4);
    bool client = argc > 4;
    struct rdma_addrinfo *found,
        hints = {.ai_flags = client ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr attr = {.cap = {2, 2, 1, 1}, .qp_type = IBV_QPT_RC};
    struct rdma_cm_id *first, *id;
    struct rdma_cm_event *event;

    setlinebuf(stdout);
    OK(rdma_getaddrinfo(argv[client ? 4 : 2], argv[3], &hints, &found));
    OK(rdma_create_ep(&first, found, NULL, &attr));
    rdma_freeaddrinfo(found);
    id = first;
    if (client) {
        OK(rdma_connect(id, NULL));
        OK(rdma_post_send(id, NULL, NULL, 0, NULL, 0));
    } else {
        OK(rdma_listen(first, 1));
        puts("listening");
        OK(rdma_get_request(first, &id));
        OK(rdma_accept(id, NULL));
    }
    OK(rdma_get_cm_event(id->channel, &event));
    EQUAL(event->event, RDMA_CM_EVENT_DISCONNECTED);
    OK(rdma_ack_cm_event(event));
    if (id != first)
        rdma_destroy_ep(id);
    rdma_destroy_ep(first);
    return 0;
}
