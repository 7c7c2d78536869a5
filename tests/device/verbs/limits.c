/*
 * usage: verbs_limits enforced | features | lock KIB... | gids
 *
 * enforced  What the device reports, it allows, and not one more. Prints the most inline data.
 * features  Prints the features that work.
 * lock      Registers a region of each size, and prints 0 or the errno; "-" frees the last, and
 *           "odp" makes the rest on-demand.
 * gids      Prints the entries of ibv_query_gid_table.
 */
#include <arpa/inet.h>

#include "device/verbs/rig/flush.h"

static struct ibv_cq *cq;

static bool makes_qp(enum ibv_qp_type type, struct ibv_qp_cap cap, uint64_t send_ops)
{
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = cap,
        .qp_type = type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = rig.pd,
        .send_ops_flags = send_ops,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(rig.context, &attr);

    if (!qp)
        return false;
    CHECK(attr.cap.max_send_wr <= (uint32_t)rig.device.max_qp_wr);
    CHECK(attr.cap.max_recv_wr <= (uint32_t)rig.device.max_qp_wr);
    OK(ibv_destroy_qp(qp));
    /* What it grants can be asked for. */
    return attr.cap.max_inline_data == cap.max_inline_data || makes_qp(type, attr.cap, send_ops);
}

#define RC_WITH(...) makes_qp(IBV_QPT_RC, (struct ibv_qp_cap){__VA_ARGS__}, 0)

static bool makes_cq(int entries, int vector)
{
    struct ibv_cq *made = ibv_create_cq(rig.context, entries, NULL, NULL, vector);

    return made && !ibv_destroy_cq(made);
}

static bool makes_srq(uint32_t max_wr, uint32_t max_sge)
{
    struct ibv_srq_init_attr attr = {.attr = {max_wr, max_sge}};
    struct ibv_srq *srq = ibv_create_srq(rig.pd, &attr);

    CHECK(!srq || attr.attr.max_wr <= (uint32_t)rig.device.max_srq_wr);
    return srq && !ibv_destroy_srq(srq);
}

static bool takes_read_depth(int depth)
{
    struct end *end = rig_end(SETUP(.reads = (uint8_t)depth));
    struct ibv_qp_attr attr;

    end->peer = rig_card(end);
    rig_raise(end, IBV_QPS_INIT);
    int mask = rig_transition(end, IBV_QPS_RTR, &attr);

    return !ibv_modify_qp(end->qp, &attr, mask);
}

/* `try` speaks of `n`. */
#define EXACTLY(limit, try) \
    ({                      \
        int n = (limit);    \
        CHECK(try);         \
        n++;                \
        CHECK(!(try));      \
    })

static void check_enforced(void)
{
    uint32_t inline_data = 0;

    EXACTLY(rig.device.max_qp_wr, RC_WITH(.max_send_wr = n));
    EXACTLY(rig.device.max_qp_wr, RC_WITH(.max_recv_wr = n));
    EXACTLY(rig.device.max_sge, RC_WITH(.max_send_sge = n));
    EXACTLY(rig.device.max_sge, RC_WITH(.max_recv_sge = n));
    EXACTLY(rig.context->num_comp_vectors, makes_cq(1, n - 1));
    CHECK(!makes_cq(rig.device.max_cqe + 1, 0) && errno == EINVAL);
    if (!rig.iwarp)
        EXACTLY(rig.device.max_qp_rd_atom, takes_read_depth(n));
    if (rig.device.max_srq) {
        EXACTLY(rig.device.max_srq_wr, makes_srq(n, 1));
        EXACTLY(rig.device.max_srq_sge, makes_srq(1, n));
    }
    if (rig.device.max_cq < 10000) {
        int left = rig.device.max_cq - (rig.iwarp ? 1 : 5); /* the ends above have two each */

        while (left--)
            rig_cq(1, NULL);
        CHECK(!makes_cq(1, 0) && errno == ENOMEM);
    }
    while (RC_WITH(.max_inline_data = inline_data + 1))
        inline_data++;
    printf("%u\n", inline_data);
}

static bool registers(unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(rig.pd, rig_pages(4096), 4096, access);

    return mr && !ibv_dereg_mr(mr);
}

static bool does_atomics(void)
{
    struct pair p = PAIR();

    return !TRY_POST(p.a, ATOMIC_FETCH_AND_ADD, .length = 8) &&
           rig_next(p.a->send_cq).status == IBV_WC_SUCCESS;
}

static bool joins_group(void)
{
    union ibv_gid group = rig_parse_gid("239.1.2.3");
    struct end *end = rig_end(SETUP(.type = IBV_QPT_UD));

    return !ibv_attach_mcast(end->qp, &group, 0) && !ibv_detach_mcast(end->qp, &group, 0);
}

static bool has_windows(void)
{
    struct ibv_mw *mw = ibv_alloc_mw(rig.pd, IBV_MW_TYPE_1);

    return mw && !ibv_dealloc_mw(mw);
}

static bool has_timestamps(void)
{
    struct ibv_cq_init_attr_ex attr = {.cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_cq_ex *made = ibv_create_cq_ex(rig.context, &attr);

    return made && !ibv_destroy_cq(ibv_cq_ex_to_cq(made));
}

/* A feature that works must be advertised, and one that is advertised must work. */
static void report(const char *name, bool works, bool advertised)
{
    if (works != advertised)
        rig_fail("%s %s, and is %sadvertised", name, works ? "works" : "fails",
                 works ? "not " : "");
    if (works)
        printf("%s\n", name);
}

static void print_features(void)
{
    const struct ibv_qp_cap cap = {1, 1, 1, 1};
    struct ibv_modify_cq_attr moderate = {IBV_CQ_ATTR_MODERATE, {2, 2}};
    struct ibv_device_attr_ex ex;
    bool uc = makes_qp(IBV_QPT_UC, cap, 0);
    bool ece = !ibv_query_ece(rig_end(SETUP())->qp, &(struct ibv_ece){0});

    OK(ibv_query_device_ex(rig.context, NULL, &ex));
    report("uc", uc, uc);
    report("ece", ece, ece);
    report("xrc", makes_qp(IBV_QPT_XRC_SEND, cap, 0), rig.device.device_cap_flags & IBV_DEVICE_XRC);
    report("srq", makes_srq(1, 1), rig.device.max_srq);
    report("atomics", does_atomics(), rig.device.atomic_cap != IBV_ATOMIC_NONE);
    report("atomic-write", makes_qp(IBV_QPT_RC, cap, IBV_QP_EX_WITH_ATOMIC_WRITE),
           ex.device_cap_flags_ex >> 40 & 1);
    report("flush", makes_qp(IBV_QPT_RC, cap, RIG_WITH_FLUSH) || registers(RIG_ACCESS_GLOBAL),
           ex.device_cap_flags_ex >> 38 & 1);
    report("windows", has_windows(), rig.device.max_mw);
    report("odp", registers(IBV_ACCESS_ON_DEMAND), ex.odp_caps.general_caps);
    report("multicast", joins_group(), rig.device.max_mcast_grp);
    report("timestamps", has_timestamps(), ex.completion_timestamp_mask);
    report("moderation", !ibv_modify_cq(cq, &moderate), ex.cq_mod_caps.max_cq_count);
}

static void lock(char **sizes)
{
    struct ibv_mr *last = NULL;
    uint8_t *memory = rig_pages(1 << 20);
    unsigned access = 0;

    for (; *sizes; sizes++) {
        if (!strcmp(*sizes, "-")) {
            rig_release(last);
        } else if (!strcmp(*sizes, "odp")) {
            access = IBV_ACCESS_ON_DEMAND;
        } else {
            struct ibv_mr *mr = ibv_reg_mr(rig.pd, memory, strtoul(*sizes, NULL, 10) << 10, access);

            printf("%d\n", mr ? 0 : errno);
            last = mr ? KEEP(mr, ibv_dereg_mr) : last;
        }
    }
}

static void print_gids(void)
{
    struct ibv_gid_entry entries[64], entry;
    ssize_t count = ibv_query_gid_table(rig.context, entries, UTIL_COUNT(entries), 0);
    char text[INET6_ADDRSTRLEN];

    CHECK(count > 0);
    for (ssize_t i = 0; i < count; i++) {
        OK(ibv_query_gid_ex(rig.context, 1, entries[i].gid_index, &entry, 0));
        SAME(&entry, &entries[i], sizeof(entry));
        printf("%u %s v%d\n", entry.gid_index, inet_ntop(AF_INET6, &entry.gid, text, sizeof(text)),
               entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? 1 : 2);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    rig_open(NULL);
    if (!strcmp(argv[1], "enforced") || !strcmp(argv[1], "features"))
        cq = rig_cq(1, NULL);
    if (!strcmp(argv[1], "enforced"))
        check_enforced();
    else if (!strcmp(argv[1], "features"))
        print_features();
    else if (!strcmp(argv[1], "lock"))
        lock(argv + 2);
    else
        print_gids();
    rig_release_all();
    rig_close();
    return 0;
}
