/* UD multicast. */
#include "suite.h"

#define EVERY_QP 0xffffff

static const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 77, 0, 1}};

static int detach(void *end)
{
    return ibv_detach_mcast(((struct end *)end)->qp, &group, 0);
}

static struct end *outsider(void)
{
    struct end *end = rig_end(SETUP(.type = IBV_QPT_UD));

    rig_connect(end, (struct card){.gid = group, .qp = EVERY_QP});
    for (uint64_t id = 1; id <= 2; id++)
        RECEIVE(end, .id = id, .local = 1000 * id, .length = 1000);
    return end;
}

/* rig_release(end) detaches it. */
static struct end *member(void)
{
    struct end *end = outsider();

    OK(ibv_attach_mcast(end->qp, &group, 0));
    return rig_keep(end, detach);
}

TEST(each_member_gets_one_copy_and_others_get_none, UNRELIABLE)
{
    struct end *sender = outsider(), *members[] = {member(), member()};

    OK(ibv_attach_mcast(members[0]->qp, &group, 0));
    rig_fill(sender->data, 300, 1);
    POST(sender, SEND, .id = 5, .length = 300);
    SENT(sender, 5, SUCCESS);
    for (size_t i = 0; i < UTIL_COUNT(members); i++) {
        struct ibv_wc wc = RECEIVED(members[i], 1, SUCCESS);

        EQUAL(wc.byte_len, RIG_GRH + 300);
        EQUAL(wc.src_qp, sender->qp->qp_num);
        SAME(members[i]->data + 1000 + 36, group.raw + 12, 4);
        SAME(members[i]->data + 1000 + RIG_GRH, sender->data, 300);
    }
    rig_settle();
    EMPTY(members[0]->recv_cq);
    EMPTY(sender->recv_cq);
}

TEST(a_member_hears_itself, UNRELIABLE)
{
    struct end *end = member();

    POST(end, SEND, .id = 5, .length = 300);
    RECEIVED(end, 1, SUCCESS);
}

TEST(a_detached_qp_hears_no_more, UNRELIABLE)
{
    struct end *sender = outsider(), *stays = member(), *leaves = member();

    rig_release(leaves);
    CHECK(detach(leaves));
    POST(sender, SEND, .id = 5, .length = 300);
    RECEIVED(stays, 1, SUCCESS);
    EMPTY(leaves->recv_cq);
}

TEST(an_attached_qp_is_not_destroyed, UNRELIABLE)
{
    EQUAL(ibv_destroy_qp(member()->qp), EBUSY);
}

TEST(only_a_ud_qp_attaches_and_only_to_a_group, UNRELIABLE)
{
    EQUAL(ibv_attach_mcast(PAIR().a->qp, &group, 0), EINVAL);
    EQUAL(ibv_attach_mcast(outsider()->qp, &rig.gid, 0), EINVAL);
}
