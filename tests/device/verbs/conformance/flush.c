/* The Flush operation. The rules are those of ibv_wr_post(3) and of Linux's rxe. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/verbs/rig/flush.h"
#include "suite.h"

static struct pair flushing_pair(unsigned qp_rights)
{
    return PAIR(.send_ops = RIG_WITH_FLUSH | IBV_QP_EX_WITH_RDMA_WRITE,
                .access = RIG_REMOTE | qp_rights);
}

static struct ibv_mr *target(struct pair p, unsigned rights)
{
    return rig_mr(rig.pd, p.b->data, 8192, RIG_ACCESS | rights);
}

static struct flush all_of(const struct ibv_mr *mr, uint64_t id, uint8_t type)
{
    return (struct flush){id, mr->rkey, (uintptr_t)mr->addr, mr->length, type, RIG_RANGE};
}

TEST(a_flush_completes_after_the_writes_before_it, FLUSH)
{
    struct pair p = flushing_pair(RIG_FLUSH_RIGHTS);
    struct ibv_mr *mr = target(p, RIG_FLUSH_RIGHTS);

    for (int type = RIG_GLOBAL; type <= (RIG_GLOBAL | RIG_PERSISTENT); type++) {
        rig_fill(p.a->data, 8192, type);
        POST(p.a, RDMA_WRITE, .length = 8192, .unsignalled = true);
        OK(rig_flush(p.a, all_of(mr, type, type)));
        EQUAL(SENT(p.a, type, SUCCESS).opcode, RIG_WC_FLUSH);
        SAME(p.b->data, p.a->data, 8192);
    }
    rig_exchange(p.a, p.b, 8);
}

TEST(flushes_and_reads_share_the_responders_resources, FLUSH)
{
    struct setup setup =
        SETUP(.send_ops = RIG_WITH_FLUSH, .reads = 1, .access = RIG_REMOTE | RIG_FLUSH_RIGHTS);
    struct pair p = rig_pair(setup, setup);
    struct ibv_mr *mr = target(p, RIG_ACCESS_GLOBAL);

    for (uint64_t id = 0; id < 30; id += 3) {
        POST(p.a, RDMA_READ, .id = id, .length = 9000);
        OK(rig_flush(p.a, all_of(mr, id + 1, RIG_GLOBAL)));
        POST(p.a, ATOMIC_FETCH_AND_ADD, .id = id + 2, .length = 8, .operand = 1);
    }
    for (uint64_t id = 0; id < 30; id++)
        SENT(p.a, id, SUCCESS);
    EQUAL(*(uint64_t *)p.b->data, 10);
}

TEST(a_flush_of_the_whole_region_ignores_the_range, FLUSH)
{
    struct pair p = flushing_pair(RIG_FLUSH_RIGHTS);
    struct ibv_mr *mr = target(p, RIG_ACCESS_GLOBAL);

    OK(rig_flush(p.a, (struct flush){1, mr->rkey, 1, 1 << 30, RIG_GLOBAL, RIG_REGION}));
    SENT(p.a, 1, SUCCESS);
    OK(rig_flush(p.a, (struct flush){2, mr->rkey ^ 0x100, 0, 0, RIG_GLOBAL, RIG_REGION}));
    SENT(p.a, 2, REM_ACCESS_ERR);
}

TEST(a_range_must_lie_within_the_region, FLUSH)
{
    struct pair p = flushing_pair(RIG_FLUSH_RIGHTS);
    struct flush flush = all_of(target(p, RIG_ACCESS_GLOBAL), 1, RIG_GLOBAL);

    flush.length++;
    OK(rig_flush(p.a, flush));
    SENT(p.a, 1, REM_ACCESS_ERR);
    suite_expect_broken(p);
}

TEST(each_placement_type_needs_its_right_on_the_region_and_on_the_qp, FLUSH)
{
    for (int type = RIG_GLOBAL; type <= RIG_PERSISTENT; type++) {
        unsigned other = type == RIG_GLOBAL ? RIG_ACCESS_PERSISTENT : RIG_ACCESS_GLOBAL;
        struct pair p = flushing_pair(RIG_FLUSH_RIGHTS), q = flushing_pair(other);

        OK(rig_flush(p.a, all_of(target(p, other), 1, type)));
        SENT(p.a, 1, REM_ACCESS_ERR);
        OK(rig_flush(q.a, all_of(target(q, RIG_FLUSH_RIGHTS), 2, RIG_GLOBAL | RIG_PERSISTENT)));
        SENT(q.a, 2, REM_INV_REQ_ERR);
    }
}

/* The dirty kilobytes of the mapping that starts at `memory`. */
static unsigned long dirty(const void *memory)
{
    FILE *maps = MADE(fopen("/proc/self/smaps", "r"));
    unsigned long total = 0;
    bool inside = false;

    for (char line[512]; fgets(line, sizeof(line), maps);) {
        char *end;
        uintptr_t start = strtoul(line, &end, 16);

        if (*end == '-')
            inside = start == (uintptr_t)memory;
        else if (inside && strstr(line, "_Dirty:"))
            total += strtoul(strchr(line, ':') + 1, NULL, 10);
    }
    fclose(maps);
    return total;
}

TEST(a_persistent_flush_writes_a_mapped_file_back, FLUSH)
{
    struct pair p = flushing_pair(RIG_FLUSH_RIGHTS);
    int fd = open("/var/tmp", O_TMPFILE | O_RDWR, 0600);

    CHECK(fd >= 0);
    OK(ftruncate(fd, 65536));
    uint8_t *file = mmap(NULL, 65536, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    CHECK(file != MAP_FAILED);
    struct ibv_mr *mr = rig_mr(rig.pd, file, 65536, RIG_ACCESS | RIG_FLUSH_RIGHTS);

    /* A file system in memory keeps its pages dirty, so the program's own msync is the measure. */
    OK(msync(file, 65536, MS_SYNC));
    bool cleans = dirty(file) == 0;

    POST(p.a, RDMA_WRITE, .length = 65536, .address = (uintptr_t)file, .rkey = mr->rkey,
         .unsignalled = true);
    OK(rig_flush(p.a, all_of(mr, 1, RIG_PERSISTENT)));
    SENT(p.a, 1, SUCCESS);
    CHECK(!cleans || dirty(file) == 0);
    SAME(file, p.a->data, 65536);
    rig_release(mr);
    OK(munmap(file, 65536));
    OK(close(fd));
}

TEST(a_flush_that_makes_no_sense_is_not_posted, FLUSH)
{
    struct pair p = flushing_pair(RIG_FLUSH_RIGHTS);
    struct ibv_qp_init_attr_ex unreliable = {
        .send_cq = p.a->send_cq,
        .recv_cq = p.a->recv_cq,
        .qp_type = IBV_QPT_UC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = rig.pd,
        .send_ops_flags = RIG_WITH_FLUSH,
    };

    EQUAL(rig_flush(p.a, (struct flush){.type = 0}), EINVAL);
    EQUAL(rig_flush(p.a, (struct flush){.type = 4}), EINVAL);
    EQUAL(rig_flush(p.a, (struct flush){.type = RIG_GLOBAL, .level = 2}), EINVAL);
    EQUAL(rig_flush(p.a, (struct flush){.type = RIG_GLOBAL, .length = 1UL << 32}), EINVAL);
    EQUAL(rig_send(p.a, (struct work){.op = (enum ibv_wr_opcode)RIG_WR_FLUSH}), EINVAL);
    REFUSED(ibv_create_qp_ex(rig.context, &unreliable), EOPNOTSUPP);
    rig_exchange(p.a, p.b, 8);
}

TEST(iwarp_has_no_flush, TERMINATES)
{
    REFUSED(ibv_reg_mr(rig.pd, rig_pages(4096), 4096, RIG_ACCESS_GLOBAL), EOPNOTSUPP);
}
