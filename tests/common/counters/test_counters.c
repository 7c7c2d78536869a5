#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/counters/reader.h"
#include "common/counters/traced.h"
#include "common/util/endpoint.h"

static struct counters counters;

static struct in6_addr address(uint32_t number)
{
    uint32_t bytes = htonl(0x0a000000 + number);

    return util_address_from_ipv4(&bytes);
}

static struct record_view own_view(void)
{
    return (struct record_view){.memory = counters.memory};
}

static struct counters_set total(const struct record_view *view)
{
    struct counters_set sum;

    counters_view_total(view, &sum);
    return sum;
}

static struct counters_set own_total(void)
{
    struct record_view view = own_view();

    return total(&view);
}

/* Over all of the address's entries. */
static struct counters_set peer_total(const struct in6_addr *wanted)
{
    struct record_view view = own_view();
    struct counters_set sum = {0};
    struct counters_peer peer;

    for (uint32_t i = 0; i < counters.memory->header.peers_used; i++) {
        counters_view_peer(&view, i, &peer);
        if (util_address_equal(&peer.address, wanted))
            counters_add(&sum, &peer.count);
    }
    return sum;
}

static int start_afresh(void **state UTIL_UNUSED)
{
    counters_close(&counters);
    return 0;
}

static void destroyed_qps_leave_their_counts_with_their_peers(void **state UTIL_UNUSED)
{
    struct in6_addr first = address(1), second = address(2);
    struct counters_qp *qp = counters_qp_acquire(&counters, 7, 2);

    counters_qp_connect(&counters, qp, &first, 8);
    COUNTERS_ADD(qp, tx_bytes, 100);
    counters_qp_connect(&counters, qp, &second, 9);
    COUNTERS_ADD(qp, tx_bytes, 30);
    counters_qp_release(&counters, qp);
    assert_int_equal(peer_total(&first).tx_bytes, 100);
    assert_int_equal(peer_total(&second).tx_bytes, 30);
    assert_int_equal(own_total().tx_bytes, 130);
    assert_ptr_equal(counters_qp_acquire(&counters, 10, 2), qp);
    assert_int_equal(qp->count.tx_bytes, 0);
}

static void past_the_limits_counting_stays_safe(void **state UTIL_UNUSED)
{
    for (uint32_t i = 0; i < COUNTERS_MAX_PEERS + 9; i++) {
        struct in6_addr peer = address(i);
        counters_peer(&counters, i % COUNTERS_SHARDS, &peer)->tx_packets++;
    }
    assert_int_equal(peer_total(&in6addr_any).tx_packets, 9 + COUNTERS_SHARDS + 1);
    for (uint32_t i = 0; i < COUNTERS_MAX_QPS; i++)
        counters_qp_acquire(&counters, i, 2);
    struct counters_qp *extra = counters_qp_acquire(&counters, 0, 2);
    COUNTERS_ADD(extra, rx_packets, 1);
    counters_qp_release(&counters, extra);
    assert_int_equal(own_total().rx_packets, 1);
}

static void a_file_size_limit_is_refused_and_not_fatal(void **state UTIL_UNUSED)
{
    struct rlimit usual;

    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, usual.rlim_max});
    int error = counters_open(&counters, "test0", "roce", &in6addr_loopback, 1024);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_true(error < 0);
    assert_int_equal(counters.record.listener, -1);
}

/* Counts before and after it opens, lets a child of its own count too, and stops. */
static void count_and_stop(void)
{
    struct counters_qp *qp = counters_qp_acquire(&counters, 42, 2);

    COUNTERS_ADD(qp, tx_bytes, 5);
    if (counters_open(&counters, "test0", "roce", &in6addr_loopback, 1024))
        _exit(1);
    COUNTERS_ADD(qp, tx_bytes, 6);
    if (fork() == 0) {
        counters_close(&counters);
        COUNTERS_ADD(qp, tx_bytes, 1000);
        counters_qp_release(&counters, qp);
        _exit(0);
    }
    wait(NULL);
    raise(SIGSTOP);
    _exit(0);
}

/* The context names the process that is wanted. */
static void keep(void *context, const struct record_view *view)
{
    struct record_view *wanted = context, found = *view;

    if (found.pid == wanted->pid)
        *wanted = found;
    else
        record_view_close(&found);
}

static void a_reader_sees_a_stopped_process_and_its_end(void **state UTIL_UNUSED)
{
    struct record_view view = {.pid = fork()};
    struct counters_header header;
    struct counters_qp qp;
    struct stat file;

    if (view.pid == 0)
        count_and_stop();
    waitpid(view.pid, NULL, WUNTRACED);
    counters_find(&(struct record_finder){.found = keep, .context = &view});
    bool was_alive = view.memory && record_view_alive(&view);
    kill(view.pid, SIGKILL);
    waitpid(view.pid, NULL, 0);

    assert_true(was_alive);
    assert_false(record_view_alive(&view));
    counters_view_header(&view, &header);
    assert_string_equal(header.device, "test0");
    assert_int_equal(total(&view).tx_bytes, 11);
    assert_true(counters_view_qp(&view, 0, &qp));
    assert_int_equal(qp.number, 42);
    assert_int_equal(qp.count.tx_bytes, 11);
    assert_int_not_equal(mprotect((void *)view.memory, 4096, PROT_WRITE), 0);
    fstat(view.fd, &file);
    assert_true(file.st_blocks * 512 < file.st_size / 4);
    record_view_close(&view);
}

#define THREADS 4
#define ROUNDS 20000

static void *churn(void *finished)
{
    struct in6_addr peer = address(1), group = address(2);

    for (int i = 0; i < ROUNDS; i++) {
        struct counters_qp *qp = counters_qp_acquire(&counters, i, IBV_QPT_RC);

        if (i % 2)
            counters_qp_connect(&counters, qp, &peer, 0);
        else
            counters_datagram(&counters, qp, &group, COUNTERS_SEND, 10);
        counters_posted(qp, COUNTERS_SEND, 10);
        counters_qp_release(&counters, qp);
    }
    __atomic_fetch_add((int *)finished, 1, __ATOMIC_RELEASE);
    return NULL;
}

static void threads_that_destroy_qps_lose_nothing_and_count_nothing_twice(void **state UTIL_UNUSED)
{
    const uint64_t all = UINT64_C(10) * THREADS * ROUNDS;
    struct in6_addr peer = address(1), group = address(2);
    struct record_view view = {.pid = getpid()};
    pthread_t threads[THREADS];
    int finished = 0;

    assert_int_equal(counters_open_traced(&counters, "test0", false), 0);
    counters_find(&(struct record_finder){.found = keep, .context = &view});
    assert_non_null(view.memory);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, churn, &finished), 0);
    while (__atomic_load_n(&finished, __ATOMIC_ACQUIRE) < THREADS)
        assert_true(total(&view).work.sent_bytes <= all);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(total(&view).work.sent_bytes, all);
    assert_int_equal(peer_total(&peer).work.sent_bytes, all / 2);
    assert_int_equal(peer_total(&group).work.sent_bytes, all / 2);
    record_view_close(&view);
}

static enum record_problem open_file(const struct record_kind *written, bool sealed)
{
    static const struct record_kind kind = COUNTERS_KIND;
    struct record_writer record;
    struct record_view view;
    void *memory = mmap(NULL, written->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    record_init(&record);
    assert_int_equal(record_create(&record, written, memory, NULL, 0), 0);
    enum record_problem problem =
        record_view_open(&view, &kind, sealed ? dup(record.memfd) : memfd_create("plain", 0));
    record_view_close(&view);
    record_close(&record);
    munmap(memory, written->size);
    return problem;
}

static void a_file_that_is_no_record_of_this_release_is_told_apart(void **state UTIL_UNUSED)
{
    const struct record_kind good = COUNTERS_KIND;
    struct record_kind older = good, cut = good, foreign = good;

    older.version--;
    older.size = cut.size = 4096;
    foreign.magic++;
    assert_int_equal(open_file(&good, true), RECORD_FINE);
    assert_int_equal(open_file(&older, true), RECORD_OTHER_RELEASE);
    assert_int_equal(open_file(&cut, true), RECORD_DAMAGED);
    assert_int_equal(open_file(&foreign, true), RECORD_DAMAGED);
    assert_int_equal(open_file(&good, false), RECORD_DAMAGED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(destroyed_qps_leave_their_counts_with_their_peers, start_afresh),
        cmocka_unit_test_setup(past_the_limits_counting_stays_safe, start_afresh),
        cmocka_unit_test_setup(threads_that_destroy_qps_lose_nothing_and_count_nothing_twice,
                               start_afresh),
        cmocka_unit_test(a_file_that_is_no_record_of_this_release_is_told_apart),
        cmocka_unit_test_setup(a_file_size_limit_is_refused_and_not_fatal, start_afresh),
        cmocka_unit_test_setup(a_reader_sees_a_stopped_process_and_its_end, start_afresh),
    };

    counters_init(&counters);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
