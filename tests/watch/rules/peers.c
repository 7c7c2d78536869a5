/* The rules that need the peer, with both ends in one process. tests/watch/peers has two. */
#include "cases.h"

static void reads(struct end *end, size_t count, unsigned flags)
{
    for (size_t i = 0; i < count; i++)
        post(end, IBV_WR_RDMA_READ, bytes(end->mr, i * 64, 64), flags);
}

static void successes(struct end *end, int count)
{
    while (count--)
        next_success(end);
}

/* read-depth */

BROKEN(atomics_too_deep, "read-depth", "no-iwarp")
{
    struct pair pair = {.b.peer_reads = 1};
    struct end *a = &pair.a;

    connect_pair(&pair);
    post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, bytes(a->mr, 0, 8), 0);
    post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, bytes(a->mr, 8, 8), IBV_SEND_SIGNALED); /* reported */
    next_completion(a);
    close_pair(&pair);
}

BROKEN(too_deep_on_a_friendly_device, "read-depth", "no-iwarp --friendly")
{
    struct pair pair = {.b.peer_reads = 2};

    connect_pair(&pair);
    reads(&pair.a, 2, IBV_SEND_SIGNALED);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 512, 64), IBV_SEND_SIGNALED); /* reported */
    successes(&pair.a, 3);
    close_pair(&pair);
}

BROKEN(too_deep_where_mpa_does_not_negotiate, "read-depth", "iwarp --mpa=1")
{
    struct pair pair = {.a.reads = 8, .b.peer_reads = 2};
    struct end *a = &pair.a;

    connect_pair(&pair);
    for (size_t i = 0; i < 8; i++)
        post(a, IBV_WR_RDMA_READ, bytes(a->mr, i * 64, 64), IBV_SEND_SIGNALED); /* reported */
    successes(a, 8);
    close_pair(&pair);
}

enum {
    NO_READS = 256 /* 0 in the attributes' 8 bits, since 0 in an end means the default */
};

BROKEN(a_peer_that_allows_no_reads, "read-depth", "no-rxe")
{
    struct pair pair = {.b.peer_reads = NO_READS};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_completion(&pair.a);
    close_pair(&pair);
}

BROKEN(a_read_with_no_depth_of_its_own, "not-portable", "warning no-iwarp no-rxe")
{
    struct pair pair = {.a.reads = NO_READS};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_success(&pair.a);
    close_pair(&pair);
}

BROKEN(too_deep_for_the_terms_of_the_cm, "read-depth", "no-iwarp no-rxe")
{
    struct end a = {.reads = 1, .peer_reads = 1}, b = {0};
    struct rdma_cm_id *listener = find_route(&a);
    struct rdma_conn_param asked = terms_of(&a);

    check(!rdma_connect(a.id, &asked), "rdma_connect"); /* reported */
    b.id = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    make_end(&b, b.id->verbs);
    struct rdma_conn_param granted = {.initiator_depth = 1, .responder_resources = 0};
    check(!rdma_accept(b.id, &granted), "rdma_accept"); /* reported */
    expect(a.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(b.id->channel, RDMA_CM_EVENT_ESTABLISHED);
    aim_at(&a, b.mr);
    reads(&a, 1, IBV_SEND_SIGNALED); /* reported */
    next_completion(&a);
}

LEGAL(the_program_keeps_within_the_depth_itself, "clean")
{
    struct pair pair = {.a.reads = 8, .b.peer_reads = 2};

    connect_pair(&pair);
    for (int i = 0; i < 20; i++) {
        reads(&pair.a, 2, IBV_SEND_SIGNALED);
        successes(&pair.a, 2);
    }
    close_pair(&pair);
}

LEGAL(fences_keep_within_the_depth, "clean")
{
    struct pair pair = {.a.reads = 8, .b.peer_reads = 1};

    connect_pair(&pair);
    reads(&pair.a, 8, IBV_SEND_SIGNALED | IBV_SEND_FENCE);
    successes(&pair.a, 8);
    close_pair(&pair);
}

/* path-mismatch */

BROKEN(first_psn_differs, "path-mismatch", "no-iwarp")
{
    struct pair pair = {.a.first_psn = 100, .b.peer_first_psn = 200};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}

BROKEN(mtu_differs_on_uc, "path-mismatch", "no-iwarp")
{
    struct pair pair = {.a = {.type = IBV_QPT_UC, .mtu = IBV_MTU_256},
                        .b = {.type = IBV_QPT_UC, .mtu = IBV_MTU_512}};

    connect_pair(&pair); /* reported */
    close_pair(&pair);
}

LEGAL(uc_takes_any_first_psn, "no-iwarp")
{
    struct pair pair = {.a = {.type = IBV_QPT_UC, .first_psn = 100}, .b.type = IBV_QPT_UC};

    connect_pair(&pair);
    close_pair(&pair);
}

static void reconnect(struct end *end, const struct end *peer, enum ibv_mtu mtu, uint32_t psn)
{
    check_verb(
        ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE),
        "ibv_modify_qp");
    end->mtu = mtu;
    end->first_psn = end->peer_first_psn = psn;
    connect_by_hand(end, peer);
}

LEGAL(the_ends_reconnect_one_after_the_other, "clean no-iwarp")
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    for (uint32_t round = 1; round <= 4; round++) {
        reconnect(a, b, round % 2 ? IBV_MTU_256 : IBV_MTU_512, round * 1000);
        reconnect(b, a, a->mtu, a->first_psn);
        post_receive(b, bytes(b->mr, 0, 2000));
        post(a, IBV_WR_SEND, bytes(a->mr, 0, 2000), IBV_SEND_SIGNALED);
        next_success(a);
        next_success(b);
    }
    close_pair(&pair);
}

/* The notes that describe connections run out of room, and an error must still find some. */
BROKEN(after_more_connections_than_are_compared, "missing-fence", "no-iwarp no-rxe no-threads slow")
{
    struct pair pair = {0};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    for (uint32_t psn = 0; psn < 20000; psn++) {
        reconnect(a, b, 0, psn);
        reconnect(b, a, 0, psn);
    }
    post(a, IBV_WR_RDMA_READ, bytes(a->mr, 0, 64), 0);                  /* reported */
    post(a, IBV_WR_RDMA_WRITE, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_success(a);
    close_pair(&pair);
}

/* no-receive */

BROKEN(posted_before_the_peer_is_connected, "no-receive", "no-iwarp")
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    check_verb(ibv_modify_qp(b->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE),
               "ibv_modify_qp");
    reconnect(a, b, 0, 0);
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    connect_by_hand(b, a);
    next_completion(a);
    close_pair(&pair);
}

BROKEN(one_receive_too_few, "no-receive", "")
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    post_receive(b, bytes(b->mr, 0, 64));
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), 0);
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_completion(a);
    close_pair(&pair);
}

BROKEN(immediate_data_needs_a_receive, "no-receive", "no-iwarp")
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a;

    connect_pair(&pair);
    post(a, IBV_WR_RDMA_WRITE_WITH_IMM, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_completion(a);
    close_pair(&pair);
}

BROKEN(the_srq_is_empty, "no-receive", "")
{
    struct pair pair = {.a.no_rnr_retry = true, .b.shared_receives = true};
    struct end *a = &pair.a;

    connect_pair(&pair);
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), 0); /* reported */
    post(a, IBV_WR_RDMA_READ, bytes(a->mr, 64, 64), IBV_SEND_SIGNALED);
    next_completion(a);
    close_pair(&pair);
}

BROKEN(a_datagram_is_dropped, "no-receive", "warning no-iwarp no-rxe")
{
    struct pair pair = {.a.type = IBV_QPT_UD, .b.type = IBV_QPT_UD};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair); /* reported */
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), 0);
    /* One to itself, which arrives after the first. */
    a->peer_qp = b->peer_qp;
    post_receive(a, bytes(a->mr, 1000, 200));
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), 0);
    next_success(a);
    close_pair(&pair);
}

LEGAL(a_late_receive_with_endless_retries, "clean no-iwarp")
{
    struct pair pair = {0};
    struct end *a = &pair.a, *b = &pair.b;
    struct ibv_wc wc;

    connect_pair(&pair);
    post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED);
    for (int i = 0; i < 1000; i++)
        check(!poll_once(a, &wc), "the Send waits");
    post_receive(b, bytes(b->mr, 0, 64));
    next_success(a);
    next_success(b);
    close_pair(&pair);
}

LEGAL(each_receive_comes_first, "clean")
{
    struct pair pair = {.a.no_rnr_retry = true};
    struct end *a = &pair.a, *b = &pair.b;

    connect_pair(&pair);
    for (int i = 0; i < 100; i++) {
        post_receive(b, bytes(b->mr, 0, 64));
        post(a, IBV_WR_RDMA_WRITE, bytes(a->mr, 0, 0), 0);
        post(a, IBV_WR_SEND, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED);
        next_success(a);
        next_success(b);
    }
    close_pair(&pair);
}

/* What the device forgives */

BROKEN(lkey_for_rkey, "not-portable", "warning no-rxe")
{
    struct pair pair = {0};
    struct end *a = &pair.a;

    connect_pair(&pair);
    a->rkey = pair.b.mr->lkey;
    post(a, IBV_WR_RDMA_READ, bytes(a->mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    if (next_completion(a).status != IBV_WC_SUCCESS)
        abort();
    close_pair(&pair);
}

BROKEN(rkey_for_lkey, "not-portable", "warning no-rxe")
{
    struct pair pair = {0};
    struct end *a = &pair.a;

    connect_pair(&pair); /* reported */
    post(a, IBV_WR_RDMA_WRITE, (struct ibv_sge){(uintptr_t)a->buffer, 64, a->mr->rkey},
         IBV_SEND_SIGNALED);
    if (next_completion(a).status != IBV_WC_SUCCESS)
        abort();
    close_pair(&pair);
}

BROKEN(read_sink_lacks_remote_write, "not-portable", "warning iwarp")
{
    struct pair pair = {0};
    struct end *a = &pair.a;

    connect_pair(&pair);
    struct ibv_mr *mr = ibv_reg_mr(a->pd, a->buffer, 64, IBV_ACCESS_LOCAL_WRITE);
    post(a, IBV_WR_RDMA_READ, bytes(mr, 0, 64), IBV_SEND_SIGNALED); /* reported */
    next_success(a);
    ibv_dereg_mr(mr);
    close_pair(&pair);
}
