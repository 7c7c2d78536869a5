/* buffer-changed and missing-fence. */
#undef NDEBUG
#include <assert.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "buffers.h"

BROKEN(unsignalled, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0); /* reported */
    pair.a.buffer[63]++;
    write_and_wait(&pair.a, bytes(pair.a.mr, 64, 64));
    close_pair(&pair);
}

BROKEN(in_a_stream_from_one_buffer, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_sge sge = bytes(pair.a.mr, 0, 4096);
    for (int i = 1; i <= 1024; i++) {
        pair.a.buffer[100] = (char)(i == 1020);
        post(&pair.a, IBV_WR_RDMA_WRITE, sge, i % 8 ? 0 : SIGNALED); /* reported */
        if (i % 8 == 0)
            next_success(&pair.a);
    }
    close_pair(&pair);
}

BROKEN(in_the_second_sge, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_sge sges[] = {bytes(pair.a.mr, 0, 16), bytes(pair.a.mr, 1000, 16)};
    struct ibv_send_wr wr = request(&pair.a, IBV_WR_RDMA_WRITE, sges, SIGNALED);
    wr.num_sge = 2;
    check_verb(post_list(&pair.a, &wr), "posting"); /* reported */
    pair.a.buffer[1008]++;
    next_success(&pair.a);
    close_pair(&pair);
}

BROKEN(one_byte_of_a_large_message, "buffer-changed", "")
{
    enum {
        SIZE = 3000001
    };
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, SIZE);
    aim_at(&pair.a, mapped_region(&pair.b, SIZE));
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, SIZE), SIGNALED); /* reported */
    ((char *)mr->addr)[1234567]++;
    next_success(&pair.a);
}

BROKEN(the_end_of_a_huge_message, "buffer-changed", "no-rxe no-threads")
{
    enum {
        SIZE = (20 << 20) + 5
    };
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, SIZE);
    aim_at(&pair.a, mapped_region(&pair.b, SIZE));
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, SIZE), SIGNALED); /* reported */
    ((char *)mr->addr)[SIZE - 1]++;
    next_success(&pair.a);
}

BROKEN(through_an_iova, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    char *memory = map_at(NULL, PAGE);
    struct ibv_mr *mr = ibv_reg_mr_iova(pair.a.pd, memory, PAGE, PAGE, IBV_ACCESS_LOCAL_WRITE);
    check(mr, "ibv_reg_mr_iova");
    struct ibv_sge sge = {PAGE + 8, 8, mr->lkey};
    post(&pair.a, IBV_WR_RDMA_WRITE, sge, SIGNALED); /* reported */
    memory[8]++;
    next_completion(&pair.a);
}

BROKEN(a_datagram, "buffer-changed", "no-iwarp")
{
    struct pair pair = {.a.type = IBV_QPT_UD, .b.type = IBV_QPT_UD};

    connect_pair(&pair);
    post_receive(&pair.b, bytes(pair.b.mr, 0, 1024));
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), SIGNALED); /* reported */
    pair.a.buffer[0]++;
    next_success(&pair.a);
    close_pair(&pair);
}

/* The program could as well abort here, on finding the wrong bytes. */
BROKEN(and_undone_once_the_peer_has_it, "buffer-changed", "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.b, bytes(pair.b.mr, 0, 64));
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), SIGNALED); /* reported */
    pair.a.buffer[0]++;
    next_success(&pair.b);
    pair.a.buffer[0]--;
    next_success(&pair.a);
    close_pair(&pair);
}

/* As in the pingpongs, one buffer serves the Sends and all the receives. */
BROKEN(in_a_buffer_that_also_receives, "buffer-changed", "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    for (int i = 0; i < 4; i++)
        post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    post(&pair.b, IBV_WR_SEND, bytes(pair.b.mr, 0, 64), SIGNALED);
    next_success(&pair.b);
    next_success(&pair.a);
    pair.a.buffer[63] = 7;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0); /* reported */
    await_byte(pair.b.buffer + 63, 7);
    pair.a.buffer[0]++;
    post(&pair.b, IBV_WR_SEND, bytes(pair.b.mr, 64, 64), SIGNALED);
    next_success(&pair.b);
    next_success(&pair.a);
    close_pair(&pair);
}

/* The child opens no device, and must still know that this one tells of a peer's Writes. */
BROKEN(in_a_child_on_its_parents_context, "buffer-changed", "no-iwarp no-rxe no-threads")
{
    struct pair parents = {0}, pair = {0};

    connect_pair(&parents);
    if (fork()) {
        wait(NULL);
        return;
    }
    make_end(&pair.a, parents.a.context);
    make_end(&pair.b, parents.a.context);
    connect_by_hand(&pair.a, &pair.b);
    connect_by_hand(&pair.b, &pair.a);
    aim_at(&pair.a, pair.b.mr);
    aim_at(&pair.b, pair.a.mr);
    write_and_wait(&pair.b, bytes(pair.b.mr, 0, 64));
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 64, 64), SIGNALED); /* reported */
    pair.a.buffer[64]++;
    next_success(&pair.a);
}

BROKEN(and_then_destroyed, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0); /* reported */
    pair.a.buffer[0]++;
    close_pair(&pair);
}

BROKEN(and_then_exit, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0); /* reported */
    pair.a.buffer[0]++;
}

/* The parent waits, so that the run's status does not depend on how the child ends. */
static bool in_a_child(void)
{
    if (!fork())
        return !setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    wait(NULL);
    return false;
}

static void change_a_posted_buffer(void)
{
    static struct pair pair;

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0);
    pair.a.buffer[0]++;
}

BROKEN(and_then_an_exit_at_once, "buffer-changed", "no-threads --friendly")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    _exit(0);
}

BROKEN(and_then_quick_exit, "buffer-changed", "no-threads --friendly")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    quick_exit(0);
}

BROKEN(and_then_abort, "buffer-changed", "no-threads")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    abort();
}

BROKEN(and_then_a_failed_assertion, "buffer-changed", "no-threads --friendly")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    assert(!getpid());
}

BROKEN(and_then_exec, "buffer-changed", "no-threads --friendly")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    execlp("true", "true", NULL);
}

BROKEN(and_then_a_crash, "buffer-changed", "no-threads --friendly")
{
    if (!in_a_child())
        return;
    change_a_posted_buffer(); /* reported */
    *(volatile char *)mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
}

LEGAL(exec_gets_its_words_and_environment, "no-threads")
{
    execle("/bin/sh", "sh", "-c", "test $0$1$WORD = abc", "a", "b", NULL,
           (char *[]){"WORD=c", NULL});
    err(1, "execle");
}

LEGAL(exec_passes_the_signal_mask_on, "no-threads --friendly")
{
    struct pair pair = {0};
    sigset_t faults;

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0);
    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    sigprocmask(SIG_SETMASK, &faults, NULL);
    execlp("sed", "sed", "-n", "/^SigBlk:.*400$/q0; $q1", "/proc/self/status", NULL);
    err(1, "execlp");
}

BROKEN(after_a_change_of_rights, "buffer-changed", "--friendly")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), SIGNALED); /* reported */
    change_rights(pair.a.mr);
    pair.a.buffer[0]++;
    next_completion(&pair.a);
}

BROKEN(and_then_a_hang, "buffer-changed", "hangs")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0); /* reported */
    pair.a.buffer[0]++;
    sleep(PATIENCE_S);
}

BROKEN(before_the_reply, "buffer-changed", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    expect_reply(&pair);
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), 0); /* reported */
    pair.a.buffer[0]++;
    reply(&pair);
    close_pair(&pair);
}

BROKEN(after_the_reply, "buffer-changed", "warning")
{
    struct pair pair = {0};

    connect_pair(&pair);
    expect_reply(&pair);
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), 0); /* reported */
    reply(&pair);
    pair.a.buffer[0]++;
    close_pair(&pair);
}

BROKEN(after_a_reply_by_write, "buffer-changed", "warning")
{
    struct pair pair = {0};

    connect_pair(&pair);
    pair.a.buffer[0] = pair.b.buffer[1000] = 1;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 1), 0); /* reported */
    await_byte(pair.b.buffer, 1);
    pair.b.remote_address += 1000;
    write_and_wait(&pair.b, bytes(pair.b.mr, 1000, 1));
    await_byte(pair.a.buffer + 1000, 1);
    pair.a.buffer[0]++;
    close_pair(&pair);
}

BROKEN(that_is_also_a_posted_receive, "buffer-changed", "no-rxe")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), SIGNALED); /* reported */
    pair.a.buffer[0]++;
    next_success(&pair.a);
    close_pair(&pair);
}

LEGAL(inline_data_reused_at_once, "clean")
{
    struct pair pair = {.a.inline_size = 16};

    connect_pair(&pair);
    for (int i = 1; i <= 8; i++) {
        post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 16), IBV_SEND_INLINE | SIGNALED);
        pair.a.buffer[0]++;
    }
    for (int i = 1; i <= 8; i++)
        next_success(&pair.a);
    close_pair(&pair);
}

LEGAL(neighbouring_bytes, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 1, 62), SIGNALED);
    pair.a.buffer[0] = pair.a.buffer[63] = 1;
    next_success(&pair.a);
    close_pair(&pair);
}

LEGAL(after_a_later_completion, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), 0);
    write_and_wait(&pair.a, bytes(pair.a.mr, 64, 64));
    pair.a.buffer[0]++;
    close_pair(&pair);
}

LEGAL(a_reply_into_the_buffer_that_was_sent, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    pair.b.buffer[0] = 1;
    post_receive(&pair.a, bytes(pair.a.mr, 0, 64));
    post_receive(&pair.b, bytes(pair.b.mr, 64, 64));
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), 0);
    reply(&pair);
    await_byte(pair.a.buffer, 1);
    close_pair(&pair);
}

LEGAL(a_peers_write_into_the_buffer_that_was_sent, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    pair.b.buffer[0] = 1;
    post_receive(&pair.b, bytes(pair.b.mr, 64, 64));
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 0, 64), SIGNALED);
    next_success(&pair.b);
    write_and_wait(&pair.b, bytes(pair.b.mr, 0, 1));
    await_byte(pair.a.buffer, 1);
    next_success(&pair.a);
    close_pair(&pair);
}

LEGAL(after_the_qp_was_flushed, "no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), SIGNALED);
    move_to(&pair.a, IBV_QPS_ERR);
    pair.a.buffer[0]++;
    next_completion(&pair.a);
    close_pair(&pair);
}

LEGAL(a_buffer_that_is_protected_in_a_stream, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_mr *mr = mapped_region(&pair.a, PAGE);
    for (int i = 0; i < 200; i++)
        write_and_wait(&pair.a, bytes(mr, 0, 64));
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED);
    check(!mprotect(mr->addr, PAGE, PROT_NONE), "mprotect");
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 64, 64), SIGNALED);
    next_completion(&pair.a);
    next_completion(&pair.a);
}

/* No wrapper sees another process cut the file. An adapter would send the pinned pages. */
LEGAL(a_buffer_that_goes_unseen_in_a_stream, "no-threads")
{
    struct pair pair = {0};
    int file = memfd_create("buffer", 0), start[2];

    check(file >= 0 && !ftruncate(file, PAGE) && !pipe(start), "making a file");
    if (!fork())
        _exit(read(start[0], &(char){0}, 1) != 1 || ftruncate(file, 0));
    connect_pair(&pair);
    struct ibv_mr *mr = register_memory(
        &pair.a, mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), PAGE);
    for (int i = 0; i < 200; i++)
        write_and_wait(&pair.a, bytes(mr, 0, 64));
    check(write(start[1], "", 1) == 1 && wait(NULL) > 0, "cutting the file");
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(mr, 0, 64), SIGNALED);
    next_completion(&pair.a);
}

LEGAL(a_request_outside_its_region, "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    try_post(&pair.a, IBV_WR_RDMA_WRITE, (struct ibv_sge){8, 64, pair.a.mr->lkey}, SIGNALED);
    next_completion(&pair.a);
    close_pair(&pair);
}

/* missing-fence */

BROKEN(part_of_a_read, "missing-fence", "")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post_receive(&pair.b, bytes(pair.b.mr, 1024, 64));
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), IBV_SEND_FENCE); /* reported */
    post(&pair.a, IBV_WR_SEND, bytes(pair.a.mr, 63, 8), SIGNALED);            /* reported */
    next_success(&pair.a);
    close_pair(&pair);
}

BROKEN(an_atomics_result_in_one_list, "missing-fence", "no-iwarp")
{
    struct pair pair = {0};

    connect_pair(&pair);
    struct ibv_sge sge = bytes(pair.a.mr, 0, 8);
    struct ibv_send_wr first = request(&pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, 0);
    struct ibv_send_wr second = request(&pair.a, IBV_WR_RDMA_WRITE, &sge, SIGNALED);
    first.next = &second;
    check_verb(post_list(&pair.a, &first), "posting"); /* reported */
    next_success(&pair.a);
    close_pair(&pair);
}

BROKEN(inline_data_despite_a_fence, "missing-fence", "")
{
    const unsigned flags = IBV_SEND_INLINE | IBV_SEND_FENCE | SIGNALED;
    struct pair pair = {.a.inline_size = 16};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 16), 0);      /* reported */
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 16), flags); /* reported */
    next_success(&pair.a);
    close_pair(&pair);
}

LEGAL(a_fenced_write_from_a_reads_buffer, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    memset(pair.b.buffer, 7, 64);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), 0);
    pair.a.remote_address += 64;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 0, 64), IBV_SEND_FENCE | SIGNALED);
    next_success(&pair.a);
    await_byte(pair.b.buffer + 127, 7);
    close_pair(&pair);
}

LEGAL(a_fence_on_a_request_between, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    memset(pair.b.buffer, 7, 64);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), 0);
    pair.a.remote_address += 64;
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 64, 64), IBV_SEND_FENCE);
    write_and_wait(&pair.a, bytes(pair.a.mr, 0, 64));
    close_pair(&pair);
}

LEGAL(a_write_after_the_reads_completion, "clean")
{
    struct pair pair = {0};

    connect_pair(&pair);
    post(&pair.a, IBV_WR_RDMA_READ, bytes(pair.a.mr, 0, 64), SIGNALED);
    post(&pair.a, IBV_WR_RDMA_WRITE, bytes(pair.a.mr, 64, 64), 0);
    next_success(&pair.a);
    write_and_wait(&pair.a, bytes(pair.a.mr, 0, 64));
    close_pair(&pair);
}
