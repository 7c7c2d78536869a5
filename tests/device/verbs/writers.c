/*
 * usage: verbs_writers threads|processes WORKERS PAIRS one|several BYTES MILLISECONDS
 *
 * Each worker streams RDMA Writes within pairs of QPs of its own, which have one CQ or four each.
 * For threads, the main thread makes them all, on one context and PD. It prints the Writes that all
 * complete in a second, and the threads and descriptors that the first worker's process has by
 * then.
 */
#include <dirent.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig/rig.h"

enum {
    MAX_WORKERS = 64,
    MAX_PAIRS = 64,
    DEPTH = 64,
    SIGNAL_EVERY = 16,
};

struct worker {
    _Alignas(128) struct pair pairs[MAX_PAIRS];
    double rate;
    unsigned threads, descriptors;
};

static struct {
    pthread_barrier_t start;
    struct worker workers[MAX_WORKERS];
} * shared;

static unsigned pair_count;
static bool one_cq;
static uint32_t bytes;
static uint64_t duration;

static unsigned count_entries(const char *path)
{
    DIR *folder = MADE(opendir(path));
    unsigned count = 0;

    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static void prepare(struct worker *worker)
{
    for (unsigned i = 0; i < pair_count; i++) {
        struct ibv_cq *cq = one_cq ? rig_cq(DEPTH, NULL) : NULL;

        worker->pairs[i] = PAIR(.depth = DEPTH, .size = bytes, .send_cq = cq, .recv_cq = cq);
    }
}

/* Fills the send queue, and returns how many Writes have completed. */
static unsigned step(const struct end *end, unsigned *outstanding)
{
    struct ibv_sge piece = rig_piece(end->mr, 0, bytes);
    struct ibv_send_wr *bad, wr = {.sg_list = &piece,
                                   .num_sge = 1,
                                   .opcode = IBV_WR_RDMA_WRITE,
                                   .wr.rdma = {end->peer.address, end->peer.rkey}};
    struct ibv_wc wcs[DEPTH / SIGNAL_EVERY];

    while (*outstanding < DEPTH) {
        wr.send_flags = ++*outstanding % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED;
        CHECK(ibv_post_send(end->qp, &wr, &bad) == 0);
    }
    int count = ibv_poll_cq(end->send_cq, UTIL_COUNT(wcs), wcs);

    CHECK(count >= 0);
    for (int i = 0; i < count; i++)
        EQUAL(wcs[i].status, IBV_WC_SUCCESS);
    *outstanding -= (unsigned)count * SIGNAL_EVERY;
    return (unsigned)count * SIGNAL_EVERY;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    unsigned outstanding[MAX_PAIRS] = {0};
    uint64_t completed = 0;

    pthread_barrier_wait(&shared->start);
    uint64_t start = util_now(), now = start;

    for (; now - start < duration; now = util_now())
        for (unsigned i = 0; i < 8 * pair_count; i++)
            completed += step(worker->pairs[i % pair_count].a, &outstanding[i % pair_count]);
    worker->rate = (double)completed * UTIL_SECOND / (double)(now - start);
    worker->threads = count_entries("/proc/self/task");
    worker->descriptors = count_entries("/proc/self/fd");
    pthread_barrier_wait(&shared->start);
    for (unsigned i = 0; i < pair_count; i++) {
        for (; outstanding[i]; outstanding[i] -= SIGNAL_EVERY)
            SENT(worker->pairs[i].a, 0, SUCCESS);
        PLACED(worker->pairs[i].a);
        SAME(worker->pairs[i].b->data, worker->pairs[i].a->data, bytes);
    }
    return NULL;
}

static void run_threads(unsigned count)
{
    pthread_t threads[MAX_WORKERS];

    rig_open(NULL);
    for (unsigned i = 0; i < count; i++)
        prepare(&shared->workers[i]);
    for (unsigned i = 0; i < count; i++)
        OK(pthread_create(&threads[i], NULL, work, &shared->workers[i]));
    for (unsigned i = 0; i < count; i++)
        OK(pthread_join(threads[i], NULL));
    rig_close();
}

static void run_processes(unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        if (fork())
            continue;
        rig_open(NULL);
        prepare(&shared->workers[i]);
        work(&shared->workers[i]);
        rig_close();
        exit(0);
    }
    for (int status; count; count--)
        CHECK(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv)
{
    pthread_barrierattr_t between_processes;
    double rate = 0;

    CHECK(argc == 7);
    unsigned count = (unsigned)strtoul(argv[2], NULL, 0);

    pair_count = (unsigned)strtoul(argv[3], NULL, 0);
    one_cq = strcmp(argv[4], "one") == 0;
    bytes = (uint32_t)strtoul(argv[5], NULL, 0);
    duration = strtoull(argv[6], NULL, 0) * UTIL_MS;
    CHECK(count >= 1 && count <= MAX_WORKERS && pair_count >= 1 && pair_count <= MAX_PAIRS);
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->start, &between_processes, count);
    (strcmp(argv[1], "threads") == 0 ? run_threads : run_processes)(count);
    for (unsigned i = 0; i < count; i++)
        rate += shared->workers[i].rate;
    printf("%.0f %u %u\n", rate, shared->workers[0].threads, shared->workers[0].descriptors);
    return 0;
}
