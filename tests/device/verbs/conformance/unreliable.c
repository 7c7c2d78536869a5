/* UC and UD: what is dropped in silence, and what a datagram's receiver learns. */
#include "suite.h"

TEST(a_message_with_no_receive_is_dropped, UNRELIABLE)
{
    for (enum ibv_qp_type type = IBV_QPT_UC; type <= IBV_QPT_UD; type++) {
        struct pair p = PAIR(.type = type);

        POST(p.a, SEND, .id = 1, .length = 77);
        SENT(p.a, 1, SUCCESS);
        rig_settle();
        rig_exchange(p.a, p.b, 100);
    }
}

TEST(a_uc_write_with_a_wrong_key_is_dropped_and_the_next_message_arrives, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UC);

    POST(p.a, RDMA_WRITE, .id = 1, .remote = 1000, .length = 9000, .rkey = p.b->mr->rkey ^ 0x5500);
    SENT(p.a, 1, SUCCESS);
    rig_exchange(p.a, p.b, 100);
    ZERO(p.b->data + 1000, 9000);
}

TEST(uc_finds_its_place_again_at_any_psn, UNRELIABLE)
{
    struct end *a = rig_end(SETUP(.type = IBV_QPT_UC)), *b = rig_end(SETUP(.type = IBV_QPT_UC));

    rig_fill(a->data, 9000, 1);
    rig_connect(b, rig_card(a));
    a->setup.psn += 1000;
    rig_connect(a, rig_card(b));
    rig_exchange(a, b, 9000);
}

TEST(a_message_longer_than_the_receive_does_not_overrun_it, UNRELIABLE)
{
    for (enum ibv_qp_type type = IBV_QPT_UC; type <= IBV_QPT_UD; type++) {
        struct pair p = PAIR(.type = type);
        struct ibv_wc wc;

        RECEIVE(p.b, .id = 1, .length = 100);
        POST(p.a, SEND, .id = 2, .length = type == IBV_QPT_UD ? 101 - RIG_GRH : 101);
        SENT(p.a, 2, SUCCESS);
        rig_settle();
        if (ibv_poll_cq(p.b->recv_cq, 1, &wc))
            EQUAL(wc.status, IBV_WC_LOC_LEN_ERR);
        ZERO(p.b->data + 100, 100);
    }
}

TEST(a_datagram_that_is_too_long_fails_at_most_its_own_receive, UNRELIABLE)
{
    for (int shared = 0; shared < 2; shared++) {
        struct pair p =
            rig_pair(SETUP(.type = IBV_QPT_UD),
                     SETUP(.type = IBV_QPT_UD, .srq = shared ? rig_srq(rig.pd, 4) : NULL));

        RECEIVE(p.b, .id = 1, .length = RIG_GRH + 100);
        RECEIVE(p.b, .id = 2, .length = RIG_GRH + 100);
        POST(p.a, SEND, .length = 101);
        POST(p.a, SEND, .length = 77);

        struct ibv_wc wc = rig_next(p.b->recv_cq);

        if (wc.status == IBV_WC_LOC_LEN_ERR)
            wc = rig_next(p.b->recv_cq);
        EQUAL(wc.status, IBV_WC_SUCCESS);
        EQUAL(wc.byte_len, RIG_GRH + 77);
        STATE(p.b, RTS);
    }
}

TEST(a_datagram_names_its_sender, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);

    RECEIVE(p.b, .id = 1, .length = RIG_GRH + 100);
    POST(p.a, SEND, .id = 2, .length = 100);

    struct ibv_wc wc = RECEIVED(p.b, 1, SUCCESS);
    const uint8_t *ip = p.b->data + 20; /* RoCEv2 puts an IPv4 header in the area's second half */

    EQUAL(wc.src_qp, p.a->qp->qp_num);
    CHECK(wc.wc_flags & IBV_WC_GRH);
    EQUAL(ip[0], 0x45);
    EQUAL(ip[9], IPPROTO_UDP);
    SAME(ip + 12, rig.gid.raw + 12, 4);
    SAME(ip + 16, rig.gid.raw + 12, 4);
}

TEST(an_address_made_from_a_completion_leads_back, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);

    RECEIVE(p.b, .id = 1, .length = RIG_GRH + 100);
    POST(p.a, SEND, .id = 2, .length = 100);

    struct ibv_wc wc = RECEIVED(p.b, 1, SUCCESS);

    p.b->ah = KEEP(ibv_create_ah_from_wc(rig.pd, &wc, (void *)p.b->data, 1), ibv_destroy_ah);
    rig_exchange(p.b, p.a, 100);
}

TEST(a_datagram_with_another_qkey_is_dropped, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);

    RECEIVE(p.b, .id = 1, .length = 200);
    POST(p.a, SEND, .id = 2, .length = 77, .qkey = RIG_QKEY + 1);
    POST(p.a, SEND, .id = 3, .length = 100);
    SENT(p.a, 2, SUCCESS);
    EQUAL(RECEIVED(p.b, 1, SUCCESS).byte_len, RIG_GRH + 100);
}

TEST(a_qkey_with_its_top_bit_set_stands_for_the_qps_own, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);

    RECEIVE(p.b, .id = 1, .length = 200);
    POST(p.a, SEND, .id = 2, .length = 77, .qkey = 0x80000000);
    POST(p.a, SEND, .id = 3, .length = 100);
    EQUAL(RECEIVED(p.b, 1, SUCCESS).byte_len, RIG_GRH + 77);
}

TEST(a_datagram_longer_than_the_mtu_is_not_sent, UNRELIABLE)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);

    rig_exchange(p.a, p.b, rig.mtu);
    RECEIVE(p.b, .id = 1, .length = 10000);
    /* The specification asks for silence; adapters report a length error. */
    if (!TRY_POST(p.a, SEND, .id = 2, .length = rig.mtu + 1)) {
        enum ibv_wc_status status = rig_next(p.a->send_cq).status;

        CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_LOC_LEN_ERR);
    }
    rig_settle();
    EMPTY(p.b->recv_cq);
}

TEST(one_ud_qp_serves_many_peers, UNRELIABLE)
{
    struct end *server = rig_end(SETUP(.type = IBV_QPT_UD));

    for (int i = 0; i < 4; i++) {
        struct end *client = rig_end(SETUP(.type = IBV_QPT_UD));

        rig_fill(client->data, 200, i);
        rig_join(client, server);
        rig_exchange(client, server, 200);
        rig_exchange(server, client, 200);
    }
}

TEST(a_packet_of_another_service_is_dropped, UNRELIABLE)
{
    struct pair rc = PAIR(), ud = PAIR(.type = IBV_QPT_UD);

    ud.a->peer = rig_card(rc.b);
    RECEIVE(rc.b, .id = 1, .length = 200);
    POST(ud.a, SEND, .id = 2, .length = 77);
    SENT(ud.a, 2, SUCCESS);
    POST(rc.a, SEND, .id = 3, .length = 100);
    EQUAL(RECEIVED(rc.b, 1, SUCCESS).byte_len, 100);
}
