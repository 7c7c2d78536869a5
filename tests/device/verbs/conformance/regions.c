/* Regions with an iova, re-registration, and on-demand paging. */
#include <sys/mman.h>

#include "suite.h"

#define IOVA UINT64_C(0x7000000000000000)
#define ON_DEMAND (RIG_ACCESS | IBV_ACCESS_ON_DEMAND)

static struct ibv_mr *at_iova(struct end *end, uint64_t iova)
{
    return KEEP(ibv_reg_mr_iova(rig.pd, end->data, 10000, iova, RIG_ACCESS), ibv_dereg_mr);
}

TEST(a_peer_addresses_a_region_by_its_iova)
{
    for (uint64_t iova = 0; iova <= IOVA; iova += IOVA) {
        struct pair p = PAIR();
        uint32_t rkey = at_iova(p.b, iova)->rkey;

        POST(p.a, RDMA_WRITE, .id = 1, .address = iova + 100, .length = 9900, .rkey = rkey);
        SENT(p.a, 1, SUCCESS);
        PLACED(p.a);
        SAME(p.b->data + 100, p.a->data, 9900);
        ACCESS_ERROR(p, RDMA_WRITE, .length = 8, .rkey = rkey);
    }
}

TEST(a_local_list_addresses_a_region_by_its_iova)
{
    struct pair p = PAIR();
    struct ibv_sge piece = {IOVA + 100, 5000, at_iova(p.a, IOVA)->lkey};

    POST(p.a, RDMA_WRITE, .id = 1, .list = &piece, .count = 1);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, p.a->data + 100, 5000);
}

TEST(reregistration_moves_a_region)
{
    struct pair p = PAIR();
    struct ibv_mr *mr = rig_mr(rig.pd, p.b->data, 4096, RIG_ACCESS);

    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, p.b->data + 8192, 8192, 0));
    CHECK(mr->addr == p.b->data + 8192 && mr->length == 8192);
    POST(p.a, RDMA_WRITE, .id = 1, .remote = 8192, .length = 8192, .rkey = mr->rkey);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data + 8192, p.a->data, 8192);
    ACCESS_ERROR(p, RDMA_WRITE, .length = 8, .rkey = mr->rkey);
}

TEST(reregistration_changes_the_rights)
{
    struct pair p = PAIR();
    struct ibv_mr *mr =
        rig_mr(rig.pd, p.b->data, 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ));
    POST(p.a, RDMA_READ, .id = 1, .length = 8, .rkey = mr->rkey);
    SENT(p.a, 1, SUCCESS);
    ACCESS_ERROR(p, RDMA_WRITE, .length = 8, .rkey = mr->rkey);
}

TEST(reregistration_changes_the_pd)
{
    struct ibv_pd *pd = rig_pd();
    struct pair p = PAIR();
    struct ibv_mr *mr = rig_mr(pd, p.b->data, 4096, RIG_ACCESS);

    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, rig.pd, NULL, 0, 0));
    CHECK(mr->pd == rig.pd);
    rig_release(pd);
    POST(p.a, RDMA_WRITE, .id = 1, .length = 8, .rkey = mr->rkey);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
}

TEST(reregistration_refuses_bad_input_and_keeps_the_region)
{
    struct pair p = PAIR();

    EQUAL(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, p.b->data, 0, 0),
          IBV_REREG_MR_ERR_INPUT);
    EQUAL(ibv_rereg_mr(p.b->mr, 1 << 20, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
    rig_exchange(p.a, p.b, 100);
}

TEST(on_demand_paging_is_advertised)
{
    struct ibv_device_attr_ex attr;
    uint32_t rc = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE |
                  IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;

    OK(ibv_query_device_ex(rig.context, NULL, &attr));
    EQUAL(attr.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
    EQUAL(attr.odp_caps.per_transport_caps.rc_odp_caps & rc, rc);
}

TEST(an_on_demand_region_follows_the_mapping)
{
    struct pair p = PAIR();
    uint8_t *pages = rig_pages(16384);

    OK(mprotect(pages, 16384, PROT_NONE));

    uint32_t rkey = rig_mr(rig.pd, pages, 16384, ON_DEMAND)->rkey;

    for (uint64_t id = 0; id < 2; id++) {
        CHECK(mmap(pages, 16384, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
                   -1, 0) == pages);
        POST(p.a, RDMA_WRITE, .id = id, .address = (uintptr_t)pages, .length = 16384, .rkey = rkey);
        SENT(p.a, id, SUCCESS);
        PLACED(p.a);
        SAME(pages, p.a->data, 16384);
    }
}

TEST(an_implicit_region_covers_all_memory)
{
    struct pair p = PAIR();
    struct ibv_mr *all = rig_mr(rig.pd, NULL, SIZE_MAX, ON_DEMAND);
    uint8_t stack[3000];

    rig_fill(stack, sizeof(stack), 1);
    POST(p.a, RDMA_WRITE, .id = 1, .mr = all, .local = (uintptr_t)stack, .length = sizeof(stack),
         .rkey = all->rkey);
    SENT(p.a, 1, SUCCESS);
    PLACED(p.a);
    SAME(p.b->data, stack, sizeof(stack));
}

TEST(prefetching_needs_an_on_demand_region_and_a_range_within_it)
{
    uint8_t *pages = rig_pages(8192);
    struct ibv_mr *mr = rig_mr(rig.pd, pages, 4096, ON_DEMAND);
    struct ibv_sge pieces[] = {rig_piece(mr, 0, 4096), rig_piece(mr, 1, 4096),
                               rig_piece(rig_mr(rig.pd, pages, 4096, RIG_ACCESS), 0, 4096)};

    for (size_t i = 0; i < UTIL_COUNT(pieces); i++)
        EQUAL(!ibv_advise_mr(rig.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
                             &pieces[i], 1),
              i == 0);
}
