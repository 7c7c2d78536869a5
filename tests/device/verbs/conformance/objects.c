/* Queries, creation within the advertised limits, and the order of destruction. */
#include <sys/mman.h>

#include "suite.h"

TEST(the_device_has_one_active_ethernet_port)
{
    struct ibv_port_attr port;

    EQUAL(rig.device.phys_port_cnt, 1);
    EQUAL(rig.port.state, IBV_PORT_ACTIVE);
    EQUAL(rig.port.link_layer, IBV_LINK_LAYER_ETHERNET);
    CHECK(rig.port.active_mtu <= rig.port.max_mtu);
    CHECK(rig.device.node_guid);
    EQUAL(rig.device.node_guid, ibv_get_device_guid(rig.context->device));
    EQUAL(ibv_query_port(rig.context, 2, &port), EINVAL);
}

TEST(the_extended_query_agrees_with_the_plain_one)
{
    struct ibv_device_attr_ex attr;

    OK(ibv_query_device_ex(rig.context, NULL, &attr));
    EQUAL(attr.orig_attr.node_guid, rig.device.node_guid);
    EQUAL(attr.orig_attr.max_qp_wr, rig.device.max_qp_wr);
    EQUAL(attr.orig_attr.device_cap_flags, rig.device.device_cap_flags);
}

TEST(every_gid_index_answers_and_the_queries_agree)
{
    struct ibv_gid_entry entry, table[1024];
    union ibv_gid gid;
    ssize_t count = ibv_query_gid_table(rig.context, table, UTIL_COUNT(table), 0);

    for (int i = 0; i < rig.port.gid_tbl_len; i++)
        OK(ibv_query_gid(rig.context, 1, i, &gid));
    CHECK(count > 0);
    for (ssize_t i = 0; i < count; i++) {
        OK(ibv_query_gid(rig.context, 1, table[i].gid_index, &gid));
        OK(ibv_query_gid_ex(rig.context, 1, table[i].gid_index, &entry, 0));
        SAME(gid.raw, table[i].gid.raw, 16);
        SAME(gid.raw, entry.gid.raw, 16);
        EQUAL(entry.gid_type, rig.iwarp ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2);
    }
    CHECK(ibv_query_gid_ex(rig.context, 1, rig.port.gid_tbl_len, &entry, 0));
}

TEST(the_default_partition_key_comes_first)
{
    __be16 key;

    OK(ibv_query_pkey(rig.context, 1, 0, &key));
    EQUAL(key, 0xffff);
    EQUAL(ibv_get_pkey_index(rig.context, 1, key), 0);
    CHECK(ibv_query_pkey(rig.context, 1, rig.port.pkey_tbl_len, &key));
}

TEST(a_pd_in_use_is_not_freed)
{
    struct ibv_pd *pd = rig_pd();
    struct ibv_mr *mr = rig_mr(pd, rig_pages(4096), 4096, 0);

    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    rig_release(mr);

    struct ibv_srq *srq = rig_srq(pd, 4);

    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    rig_release(srq);
    rig_end(SETUP(.pd = pd, .size = 0));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
}

TEST(what_a_qp_uses_is_not_destroyed)
{
    struct ibv_comp_channel *channel = rig_channel();
    struct ibv_cq *cq = rig_cq(8, channel);
    struct ibv_srq *srq = rig_srq(rig.pd, 4);
    struct pair p = rig_pair(SETUP(), SETUP(.recv_cq = cq, .srq = srq));

    EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
    EQUAL(ibv_destroy_cq(cq), EBUSY);
    EQUAL(ibv_destroy_cq(p.b->send_cq), EBUSY);
    EQUAL(ibv_destroy_srq(srq), EBUSY);
    rig_exchange(p.a, p.b, 100);
}

TEST(remote_changes_need_local_write)
{
    uint8_t *page = rig_pages(4096);

    REFUSED(ibv_reg_mr(rig.pd, page, 4096, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(rig.pd, page, 4096, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    rig_mr(rig.pd, page, 4096, IBV_ACCESS_REMOTE_READ);
}

TEST(optional_access_flags_are_accepted)
{
    rig_mr(rig.pd, rig_pages(4096), 4096, RIG_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
}

TEST(memory_that_is_not_mapped_is_not_registered)
{
    uint8_t *pages = rig_pages(12288);

    OK(munmap(pages + 4096, 4096));
    REFUSED(ibv_reg_mr(rig.pd, pages, 12288, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    CHECK(!ibv_reg_mr(rig.pd, pages, SIZE_MAX - 100, 0));
}

TEST(read_only_memory_is_registered_for_reading_alone)
{
    uint8_t *page = rig_pages(4096);

    OK(mprotect(page, 4096, PROT_READ));
    REFUSED(ibv_reg_mr(rig.pd, page, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    rig_mr(rig.pd, page, 4096, IBV_ACCESS_REMOTE_READ);
}

TEST(a_cq_is_made_up_to_the_limit)
{
    CHECK(rig_cq(100, NULL)->cqe >= 100);
    CHECK(rig_cq(rig.device.max_cqe, NULL)->cqe >= rig.device.max_cqe);
    REFUSED(ibv_create_cq(rig.context, rig.device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(rig.context, 0, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(rig.context, 1, NULL, NULL, rig.context->num_comp_vectors), EINVAL);
}

static struct ibv_qp *try_qp(struct ibv_qp_cap cap)
{
    struct ibv_cq *cq = rig_cq(1, NULL);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC};

    return ibv_create_qp(rig.pd, &init);
}

TEST(a_qp_is_made_up_to_the_limits)
{
    uint32_t depth = rig.device.max_qp_wr, sges = rig.device.max_sge;

    KEEP(try_qp((struct ibv_qp_cap){depth, depth, 1, 1, 0}), ibv_destroy_qp);
    KEEP(try_qp((struct ibv_qp_cap){1, 1, sges, sges, 0}), ibv_destroy_qp);
    REFUSED(try_qp((struct ibv_qp_cap){depth + 1, 1, 1, 1, 0}), EINVAL);
    REFUSED(try_qp((struct ibv_qp_cap){1, depth + 1, 1, 1, 0}), EINVAL);
    REFUSED(try_qp((struct ibv_qp_cap){1, 1, sges + 1, 1, 0}), EINVAL);
    REFUSED(try_qp((struct ibv_qp_cap){1, 1, 1, sges + 1, 0}), EINVAL);
    REFUSED(try_qp((struct ibv_qp_cap){1, 1, 1, 1, 1U << 20}), EINVAL);
}

TEST(a_qp_has_at_least_what_was_asked)
{
    struct end *end = rig_end(SETUP(.depth = 5, .sges = 3, .inline_bytes = 33));

    CHECK(end->cap.max_send_wr >= 5 && end->cap.max_recv_wr >= 5);
    CHECK(end->cap.max_send_sge >= 3 && end->cap.max_recv_sge >= 3);
    CHECK(end->cap.max_inline_data >= 33);
    CHECK(end->qp->qp_num > 1 && end->qp->qp_num < 0xffffff);
    CHECK(end->qp->qp_context == end && end->qp->pd == rig.pd);
    EQUAL(end->qp->state, IBV_QPS_RESET);
}

TEST(an_address_needs_a_grh_a_port_and_a_source, UNRELIABLE)
{
    struct ibv_ah_attr route = {.port_num = 1};

    REFUSED(ibv_create_ah(rig.pd, &route), EINVAL);
    route = rig_route(rig.gid);
    route.port_num = 2;
    REFUSED(ibv_create_ah(rig.pd, &route), EINVAL);
    route = rig_route(rig.gid);
    route.grh.sgid_index = 255;
    CHECK(!ibv_create_ah(rig.pd, &route));
}

TEST(what_the_device_lacks_is_refused)
{
    struct ibv_wq_init_attr wq = {
        .wq_type = IBV_WQT_RQ, .max_wr = 1, .max_sge = 1, .pd = rig.pd, .cq = rig_cq(1, NULL)};

    REFUSED(ibv_alloc_dm(rig.context, &(struct ibv_alloc_dm_attr){.length = 64}), EOPNOTSUPP);
    REFUSED(ibv_create_counters(rig.context, &(struct ibv_counters_init_attr){0}), EOPNOTSUPP);
    REFUSED(ibv_create_wq(rig.context, &wq), EOPNOTSUPP);
    REFUSED(ibv_reg_dmabuf_mr(rig.pd, 0, 4096, 0, -1, 0), EOPNOTSUPP);
}

TEST(a_second_context_is_a_peer_like_any_other)
{
    struct rig first = rig;
    struct end *a = rig_end(SETUP());

    rig.context = KEEP(ibv_open_device(first.context->device), ibv_close_device);
    rig.pd = rig_pd();

    struct end *b = rig_end(SETUP());

    rig = first;
    rig_fill(a->data, 5000, 1);
    rig_join(a, b);
    rig_exchange(a, b, 5000);
}

TEST(calls_that_succeed_leave_errno_alone)
{
    errno = ENOTTY;

    struct pair p = PAIR();

    rig_exchange(p.a, p.b, 5000);
    rig_release_all();
    EQUAL(errno, ENOTTY);
}
