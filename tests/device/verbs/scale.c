/*
 * usage: verbs_scale qps COUNT | region BYTES | message BYTES | idle SECONDS
 *
 * Many QPs, a large region, a large message, or a connection that falls silent.
 */
#include <sched.h>
#include <unistd.h>

#include "rig/rig.h"

#define MESSAGE 3000

static size_t resident_bytes(void)
{
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    size_t pages;

    EQUAL(fscanf(file, "%*u %zu", &pages), 1);
    fclose(file);
    return pages * getpagesize();
}

/* All QPs carry a message at once, and then lie idle. Their queues are as small as can be. */
static void many_qps(size_t count)
{
    struct ibv_cq *cq = rig_cq(2 * count, NULL);
    struct end **ends = (struct end **)rig_pages(count * sizeof(*ends));
    struct pair store = PAIR(.size = count * MESSAGE);

    rig_exchange(store.a, store.b, count * MESSAGE);
    memset(store.b->data, 0, count * MESSAGE);

    size_t before = resident_bytes();

    for (size_t i = 0; i < count; i++) {
        ends[i] = rig_end(SETUP(.depth = 1, .sges = 1, .inline_bytes = 0, .size = 0, .send_cq = cq,
                                .recv_cq = cq));
        if (i % 2)
            rig_join(ends[i - 1], ends[i]);
    }
    for (size_t i = 0; i < count; i++)
        RECEIVE(ends[i ^ 1], .mr = store.b->mr, .local = i * MESSAGE, .length = MESSAGE);
    for (size_t i = 0; i < count; i++)
        POST(ends[i], SEND, .mr = store.a->mr, .local = i * MESSAGE, .length = MESSAGE);
    for (size_t i = 0; i < 2 * count; i++)
        HERE(rig_expect(cq, 0, IBV_WC_SUCCESS));
    SAME(store.b->data, store.a->data, count * MESSAGE);
    printf("bytes per QP: %zu\n", (UTIL_MAX(resident_bytes(), before) - before) / count);
}

static void large_region(size_t size)
{
    struct pair p = rig_pair(SETUP(), SETUP(.size = size));

    for (size_t i = 0; i <= 16; i++) {
        size_t offset = (size - 30000) / 16 * i + (i == 16 ? (size - 30000) % 16 : 0);

        POST(p.a, RDMA_WRITE, .id = 1, .local = i, .remote = offset, .length = 30000);
        POST(p.a, RDMA_READ, .id = 2, .local = 32768, .remote = offset, .length = 30000);
        SENT(p.a, 1, SUCCESS);
        SENT(p.a, 2, SUCCESS);
        SAME(p.b->data + offset, p.a->data + i, 30000);
        SAME(p.a->data + 32768, p.a->data + i, 30000);
    }
}

static void large_message(size_t size)
{
    struct pair p = PAIR(.size = size);

    POST(p.a, RDMA_WRITE, .id = 1, .length = size);
    SENT(p.a, 1, SUCCESS);
    SAME(p.b->data, p.a->data, size);
    memset(p.a->data, 0, size);
    POST(p.a, RDMA_READ, .id = 2, .length = size);
    SENT(p.a, 2, SUCCESS);
    SAME(p.a->data, p.b->data, size);
}

static void idle(size_t seconds)
{
    struct pair p = PAIR();

    rig_exchange(p.a, p.b, 60000);
    for (uint32_t length = 8; length < 20000; length += 499) {
        POST(p.a, RDMA_READ, .length = length, .unsignalled = true);
        POST(p.a, RDMA_WRITE, .id = 1, .local = 20000, .remote = 20000, .length = 8);
        SENT(p.a, 1, SUCCESS);
    }
    printf("idle\n");
    sleep(seconds);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(size_t);
    } modes[] = {
        {"qps", many_qps}, {"region", large_region}, {"message", large_message}, {"idle", idle}};
    cpu_set_t before, after;

    for (size_t i = 0; argc == 3 && i < UTIL_COUNT(modes); i++) {
        if (strcmp(argv[1], modes[i].name) != 0)
            continue;
        OK(sched_getaffinity(0, sizeof(before), &before));
        rig_open(NULL);
        modes[i].run(strtoull(argv[2], NULL, 0));
        OK(sched_getaffinity(0, sizeof(after), &after));
        CHECK(CPU_EQUAL(&before, &after));
        rig_close();
        return 0;
    }
    fprintf(stderr, "usage: %s qps COUNT | region BYTES | message BYTES | idle SECONDS\n", argv[0]);
    return 2;
}
