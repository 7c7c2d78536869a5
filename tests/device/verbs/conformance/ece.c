/* Enhanced connection establishment: ibv_query_ece(3), ibv_set_ece(3), rdma_set_local_ece(3). */
#include <rdma/rdma_cma.h>

#include "suite.h"

TEST(a_qp_names_its_vendor_and_accepts_only_options_that_it_has, ECE)
{
    struct end *end = rig_end(SETUP());
    struct ibv_ece offered = {1, 2, 3}; /* UCX leaves it uninitialised */

    OK(ibv_query_ece(end->qp, &offered));
    EQUAL(offered.vendor_id, rig.device.vendor_id);
    EQUAL(offered.comp_mask, 0);

    struct ibv_ece asked = {.vendor_id = offered.vendor_id, .options = UINT32_MAX};

    OK(ibv_set_ece(end->qp, &asked));
    EQUAL(asked.options & ~offered.options, 0);
    asked.comp_mask = 1;
    EQUAL(ibv_set_ece(end->qp, &asked), EINVAL);
}

static struct ibv_ece remote_ece(struct rdma_cm_id *id)
{
    struct ibv_ece ece = {0};

    OK(rdma_get_remote_ece(id, &ece));
    return ece;
}

static struct rdma_conn_param with_qp_of(const struct end *end)
{
    return (struct rdma_conn_param){.qp_num = end->qp->qp_num};
}

TEST(the_cm_carries_each_sides_options_to_the_other, ECE)
{
    struct rdma_conn_param request = with_qp_of(rig_end(SETUP()));
    struct rdma_conn_param reply = with_qp_of(rig_end(SETUP()));
    struct rdma_cm_id *listener, *active = rig_cm_resolve(&listener);

    OK(rdma_set_local_ece(active, &(struct ibv_ece){0x123456, 0x89abcdef}));
    OK(rdma_connect(active, &request));

    struct rdma_cm_id *passive =
        KEEP(rig_cm_expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST), rdma_destroy_id);

    EQUAL(remote_ece(passive).vendor_id, 0x123456);
    EQUAL(remote_ece(passive).options, 0x89abcdef);
    OK(rdma_set_local_ece(passive, &(struct ibv_ece){0x123456, 0x0000cd00}));
    OK(rdma_accept(passive, &reply));
    rig_cm_expect(active->channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
    EQUAL(remote_ece(active).vendor_id, 0x123456);
    EQUAL(remote_ece(active).options, 0x0000cd00);
    OK(rdma_establish(active));
    rig_cm_expect(passive->channel, RDMA_CM_EVENT_ESTABLISHED);
}

TEST(a_peer_of_another_vendor_still_connects, ECE)
{
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1}};
    struct rdma_conn_param reply = with_qp_of(rig_end(SETUP()));
    struct rdma_cm_id *listener, *active = rig_cm_resolve(&listener);

    OK(rdma_create_qp(active, NULL, &init));
    OK(rdma_connect(active, NULL));

    struct rdma_cm_id *passive =
        KEEP(rig_cm_expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST), rdma_destroy_id);

    EQUAL(remote_ece(passive).vendor_id, rig.device.vendor_id);
    OK(rdma_set_local_ece(passive, &(struct ibv_ece){0x0015b3, 0x30000002}));
    OK(rdma_accept(passive, &reply));
    rig_cm_expect(active->channel, RDMA_CM_EVENT_ESTABLISHED);
    rdma_destroy_qp(active);
}
