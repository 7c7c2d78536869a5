#include "cli/demo/link.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/util/endpoint.h"
#include "common/util/log.h"
#include "common/util/random.h"

enum {
    ROUND_SHIFT = 64,
    SPARE_REQUESTS = 4,
};

void demo_require(bool done, const char *what)
{
    if (done)
        return;
    util_log("demo: %s: %s", what, strerror(errno));
    _exit(EXIT_FAILURE);
}

struct rdma_cm_id *demo_endpoint(const struct demo_plan *plan, uint16_t port, bool passive)
{
    struct sockaddr_storage address;
    socklen_t length = util_socket_address(&address, &plan->address, port);
    struct rdma_addrinfo where = {
        .ai_flags = passive ? RAI_PASSIVE : 0,
        .ai_family = address.ss_family,
        .ai_qp_type = IBV_QPT_RC,
        .ai_port_space = RDMA_PS_TCP,
    };
    struct ibv_qp_init_attr attr = {
        .cap = {plan->writes + SPARE_REQUESTS, SPARE_REQUESTS, 1, 1, sizeof(struct demo_message)},
        .qp_type = IBV_QPT_RC,
    };
    struct rdma_cm_id *id;

    *(passive ? &where.ai_src_addr : &where.ai_dst_addr) = (struct sockaddr *)&address;
    *(passive ? &where.ai_src_len : &where.ai_dst_len) = length;
    demo_require(!rdma_create_ep(&id, &where, NULL, &attr), "rdma_create_ep");
    return id;
}

static void post_receive(struct demo_link *link)
{
    demo_require(!rdma_post_recv(link->id, NULL, &link->inbox, sizeof(link->inbox), link->inbox_mr),
                 "ibv_post_recv");
}

void demo_link_open(struct demo_link *link, const struct demo_plan *plan, struct rdma_cm_id *id)
{
    size_t size = (size_t)plan->write_size * plan->writes;
    size_t pattern_size = util_align(size + (size_t)plan->rounds * ROUND_SHIFT, sizeof(uint64_t));
    uint64_t *words = malloc(pattern_size), seed = 1;

    *link = (struct demo_link){
        .plan = plan, .id = id, .size = size, .pattern = (uint8_t *)words, .region = malloc(size)};
    demo_require(words && link->region, "malloc");
    for (size_t i = 0; i < pattern_size / sizeof(*words); i++)
        words[i] = util_seeded(&seed);
    memset(link->region, 0xff, size);
    link->inbox_mr = rdma_reg_msgs(id, &link->inbox, sizeof(link->inbox));
    link->pattern_mr = rdma_reg_msgs(id, link->pattern, pattern_size);
    link->region_mr =
        ibv_reg_mr(id->pd, link->region, size,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
    demo_require(link->inbox_mr && link->pattern_mr && link->region_mr, "ibv_reg_mr");
    post_receive(link);
}

void demo_link_close(struct demo_link *link)
{
    rdma_disconnect(link->id);
    rdma_dereg_mr(link->inbox_mr);
    rdma_dereg_mr(link->pattern_mr);
    rdma_dereg_mr(link->region_mr);
    rdma_destroy_ep(link->id);
    free(link->pattern);
    free(link->region);
}

uint8_t *demo_round_data(const struct demo_link *link, uint32_t round)
{
    return link->pattern + (size_t)(round % link->plan->rounds) * ROUND_SHIFT;
}

void demo_check_region(const struct demo_link *link, uint32_t round)
{
    errno = EBADMSG;
    demo_require(!memcmp(link->region, demo_round_data(link, round), link->size),
                 "the data that arrived is not what was sent");
}

void demo_complete(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count = 0;

    while (!count)
        count = ibv_poll_cq(cq, 1, &wc);
    demo_require(count > 0, "ibv_poll_cq");
    if (wc.status != IBV_WC_SUCCESS) {
        util_log("demo: a work request failed: %s", ibv_wc_status_str(wc.status));
        _exit(EXIT_FAILURE);
    }
}

void demo_send(struct demo_link *link, struct demo_message message)
{
    demo_require(!rdma_post_send(link->id, NULL, &message, sizeof(message), NULL,
                                 IBV_SEND_INLINE | IBV_SEND_SIGNALED),
                 "ibv_post_send");
    demo_complete(link->id->send_cq);
}

struct demo_message demo_receive(struct demo_link *link)
{
    demo_complete(link->id->recv_cq);
    struct demo_message message = link->inbox;
    post_receive(link);
    return message;
}
