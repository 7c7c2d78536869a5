/* The end that owns the memory, checks it and echoes messages. */
#include <unistd.h>

#include "cli/demo/link.h"

void demo_serve(const struct demo_plan *plan, int port_fd)
{
    struct rdma_cm_id *listener = demo_endpoint(plan, 0, true), *id;
    struct demo_link link;

    demo_require(!rdma_listen(listener, 1), "rdma_listen");
    uint16_t port = ntohs(rdma_get_src_port(listener));
    demo_require(write(port_fd, &port, sizeof(port)) == sizeof(port), "write");
    demo_require(!rdma_get_request(listener, &id), "rdma_get_request");
    demo_link_open(&link, plan, id);

    struct demo_region region = {(uintptr_t)link.region, link.region_mr->rkey};
    struct rdma_conn_param terms = {
        .private_data = &region,
        .private_data_len = offsetof(struct demo_region, key) + sizeof(region.key),
        .responder_resources = 1,
        .initiator_depth = 1,
        .rnr_retry_count = 7,
    };
    demo_require(!rdma_accept(id, &terms), "rdma_accept");
    for (struct demo_message message; (message = demo_receive(&link)).kind != DEMO_DONE;) {
        if (message.kind == DEMO_CHECK)
            demo_check_region(&link, message.round);
        demo_send(&link, message);
    }
    demo_link_close(&link);
    rdma_destroy_ep(listener);
}
